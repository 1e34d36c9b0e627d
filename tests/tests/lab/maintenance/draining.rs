//! Drains of nodes that stay up.

use std::{net::SocketAddr, thread, time::Duration};

use nix::sys::signal::Signal;
use nodebaton_tests::{
    csi::Csi,
    fencing::{LONG, WORKER, Workload, leader_and_follower, text},
    lab::{AGENT_NAMESPACE, AGENT_PORT, BUSYBOX_IMAGE, Lab},
    load,
    maintenance::{
        WEB_PORT, budget_web, command, pods_on, reaches, run, serving, slots, start_web,
    },
    wait,
};
use serde_json::json;

use super::{in_background, report, signals, start_stubborn_database, wait_for_signals};

const DRAINING: [&str; 4] = [
    "cordon",
    "label",
    "MaintenanceInProgress",
    "DrainInProgress",
];
const DRAINED: [&str; 4] = ["cordon", "label", "MaintenanceInProgress", "Drained"];

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_drain_keeps_a_budget_while_traffic_flows_and_the_last_requester_ends_it() {
    let lab = Lab::exclusive();
    lab.apply("{apiVersion: v1, kind: Namespace, metadata: {name: medik8s-leases}}");
    let lease = || lab.get(&["lease", "node-node-3", "-n", "medik8s-leases"]);
    start_web(&lab, WORKER, 3, 3);
    budget_web(&lab, 1);

    let plan = run(&lab, "start node-3 --for 45m --dry-run").text();
    assert_eq!(plan.matches("/web allows 1 at a time").count(), 3, "{plan}");
    assert!(plan.contains("belongs to a DaemonSet"), "{plan}");
    assert!(lab.list(&["nodemaintenances"]).is_empty());

    // M1: all is published while every pod is still there.
    lab.kubectl(&["annotate", "node", WORKER, "hold.nodebaton.io/test=not yet"]);
    let mut start = in_background(
        &lab,
        "start",
        command(&lab, "start node-3 --for 45m --reason disk"),
    );
    let held = reaches(&lab, WORKER, "Held");
    assert!(held["expectedEnd"].is_string());
    assert_eq!(report(&lab, WORKER)["expectedEnd"], held["expectedEnd"]);
    assert_eq!(signals(&lab, WORKER), DRAINING);
    assert_eq!(lease()["spec"]["holderIdentity"], "nodebaton-maintenance");
    assert!(
        serving(&lab)
            .iter()
            .map(|pod| &pod["spec"]["nodeName"])
            .eq([WORKER; 3])
    );

    // As a Service would, with the oldest pod first, since a new one may not be listening yet.
    let ask = || {
        // Each request costs the API server a list, and a pod lingers for seconds.
        thread::sleep(Duration::from_millis(50));
        let mut pods = serving(&lab);
        assert!(
            pods.len() >= 2,
            "the budget was broken: {} pods serve",
            pods.len()
        );
        pods.sort_by_key(|pod| text(&pod["metadata"]["creationTimestamp"]).to_owned());
        let address = SocketAddr::new(text(&pods[0]["status"]["podIP"]).parse().unwrap(), WEB_PORT);
        lab.in_network(|| load::http(address))
    };
    let traffic = load::during(1, ask, || {
        lab.kubectl(&["annotate", "node", WORKER, "hold.nodebaton.io/test-"]);
        reaches(&lab, WORKER, "Drained");
    });
    assert!(
        traffic.refused + traffic.lost == 0 && !traffic.answers.is_empty(),
        "{traffic:?}"
    );
    assert!(start.wait().success(), "{}", start.log());
    assert!(
        start
            .log()
            .contains("node-3 is drained, and expected back at"),
        "{}",
        start.log()
    );
    assert!(pods_on(&lab, WORKER).is_empty() && lab.agent_pods(WORKER).len() == 1);
    assert_eq!(signals(&lab, WORKER), DRAINED);

    run(&lab, "start node-3 --for 10m --requester firmware").text();
    run(&lab, "extend node-3 --by 15m").text();
    wait::until("the new estimate", || {
        report(&lab, WORKER)["estimatedDuration"] == "1h"
    });
    let listed = run(&lab, "list").text();
    assert!(
        listed.contains("firmware") && listed.matches(" Drained ").count() == 2,
        "{listed}"
    );
    assert!(run(&lab, "end node-3").text().contains("still has"));
    wait::until("the other's estimate", || {
        report(&lab, WORKER)["estimatedDuration"] == "10m"
    });
    assert_eq!(signals(&lab, WORKER), DRAINED);
    run(&lab, "end node-3").assert_refused(&["firmware", "--requester"]);
    run(&lab, "end node-3 --requester firmware").text();
    wait::until("the slot to be free", || slots(&lab).is_empty());
    assert!(
        signals(&lab, WORKER).is_empty() && report(&lab, WORKER).is_null() && lease().is_null()
    );

    // The right to write medik8s's Leases is no right to forge a heartbeat, and is the trusted agents' alone.
    let account = |name| format!("--as=system:serviceaccount:{AGENT_NAMESPACE}:nodebaton-{name}");
    let delete = [
        "delete",
        "lease",
        "node-1",
        "-n",
        "kube-node-lease",
        "--dry-run=server",
        &account("trusted"),
    ];
    assert!(
        lab.try_kubectl(&delete)
            .unwrap_err()
            .contains("may write only")
    );
    let evict = [
        "auth",
        "can-i",
        "create",
        "pods",
        "--subresource=eviction",
        &account("agent"),
    ];
    assert!(lab.try_kubectl(&evict).is_err());
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn the_leaders_own_node_is_drained_though_the_leader_is_killed_in_mid_drain() {
    let lab = Lab::exclusive();
    let (leader, _) = leader_and_follower(&lab);
    start_web(&lab, leader, 2, 0);
    budget_web(&lab, 0);

    run(&lab, &format!("start {leader} --for 1h --no-wait")).text();
    reaches(&lab, leader, "Quorum");
    assert_eq!(signals(&lab, leader), ["MaintenancePlanned"]);
    run(&lab, &format!("start {leader} --ignore-quorum --no-wait")).text();
    let blocked = reaches(&lab, leader, "Evicting");
    assert_eq!(
        blocked["blockers"][0]["name"],
        format!("{}/web", lab.namespace())
    );
    run(&lab, "start node-3 --no-wait").text();
    reaches(&lab, WORKER, "NoSlot");
    let gauge = format!(
        r#"nodebaton_maintenance_phase{{name="{leader}",node="{leader}",phase="Draining"}} 1"#
    );
    wait::until("the metric", || {
        lab.http_get(leader, AGENT_PORT, "/metrics")
            .unwrap()
            .contains(&gauge)
    });

    lab.signal_agent(leader, Signal::SIGKILL);
    budget_web(&lab, 1);
    let drained = reaches(&lab, leader, "Drained");
    assert!(drained["expectedEnd"].is_string() && drained["expectedEnd"] == blocked["expectedEnd"]);
    assert_eq!(drained["podsTotal"], 2);
    assert!(pods_on(&lab, leader).is_empty());
    assert_eq!(slots(&lab), [leader]);

    run(&lab, &format!("end {leader}")).text();
    wait::for_value_within(LONG, "the next in line", || {
        (slots(&lab) == [WORKER]).then_some(())
    });
    wait_for_signals(&lab, leader, &[]);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_job_a_bare_pod_and_a_volume_that_will_not_detach_are_each_named() {
    let lab = Lab::exclusive();
    let volume = Csi::install(&lab).volume(lab.namespace(), "data");
    let database = start_stubborn_database(&lab, Workload::with_claim("data"));
    volume.hold_detach();
    let pod = |name: &str, script: &str, volumes| {
        let container =
            json!({"name": "main", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", script]});
        let spec = json!({"nodeName": WORKER, "restartPolicy": "Never", "containers": [container], "volumes": volumes});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"role": name}}, "spec": spec})
    };
    let finish = format!("{}-finish", lab.namespace());
    let mut job = pod(
        "job",
        &format!("until test -e /srv/{finish}; do sleep 0.2; done"),
        json!([{"name": "srv", "hostPath": {"path": "/srv"}}]),
    );
    job["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "srv", "mountPath": "/srv"}]);
    lab.apply(&job.to_string());
    lab.apply(
        &pod(
            "bare",
            "sleep 86400",
            json!([{"name": "scratch", "emptyDir": {}}]),
        )
        .to_string(),
    );

    let options = "start node-3 --wait-for-pods role=job --grace-period 1s --detach-timeout 3s";
    let plan = run(&lab, &format!("{options} --dry-run"));
    assert!(
        plan.code == Some(1) && plan.stdout.contains("--force"),
        "{}",
        plan.stdout
    );
    run(&lab, &format!("{options} --no-wait")).text();
    assert_eq!(
        reaches(&lab, WORKER, "WaitingForPods")["blockers"][0]["name"],
        format!("{}/job", lab.namespace())
    );
    std::fs::write(lab.shared_directory().join(finish), "").unwrap();
    run(&lab, "start node-3").assert_failed(&["/bare", "--force", "--delete-emptydir-data"]);
    database.assert_stayed();

    run(&lab, "start node-3 --force --delete-emptydir-data")
        .assert_failed(&["-data is still attached"]);
    wait::throughout(Duration::from_secs(2), "it is not Drained", || {
        report(&lab, WORKER)["phase"] == "Failed"
    });
    assert!(pods_on(&lab, WORKER).is_empty());
    volume.release_detach();
    lab.kubectl(&[
        "wait",
        "--for=condition=Drained",
        "nodemaintenance/node-3",
        "--timeout=120s",
    ]);
    assert!(!volume.attached_to().contains(&WORKER.into()));
    database.moves();
}
