//! `helm uninstall` and `nodebaton uninstall`.

use nodebaton_tests::{
    fencing::{
        FENCING, Job, OUT_OF_SERVICE, WORKER, fence_taints, leader_and_follower, resource,
        set_up_unchecked, text, wait_for_taints,
    },
    lab::{AGENT_NAMESPACE, Bmc, Lab, NODES, nginx_manifest_on},
    maintenance, wait,
};
use serde_json::{Value, json};

use super::{helm, hook_rights, nodebaton};
use crate::rollout::{apply_injected, complete};

const NOTHING: [String; 0] = [];

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn an_uninstall_is_refused_during_a_fence_or_maintenance_and_then_leaves_nothing() {
    let lab = Lab::exclusive();
    let (leader, target) = leader_and_follower(&lab);
    let port = lab.unused_port();
    lab.load_nginx();
    apply_injected(&lab, &[], &nginx_manifest_on(&[leader], port, "v1"));
    set_up_unchecked(&lab, json!({"timeout": "10s", "attempts": 10}));
    maintenance::run(&lab, "start node-3").text();
    lab.bmc(target, Bmc::Silent);
    let job = Job::create(&lab, target, json!({"action": "PowerOff"}));
    job.status_when("running", |status| status["phase"] == "Running");
    let running = format!("FenceJob {target} against {target} has not ended");
    nodebaton(&lab, &["uninstall", "--yes"]).assert_refused(&[&running, "holds node-3"]);

    // The hook must find the one trusted node that is on.
    lab.bmc(target, Bmc::Ok);
    job.status_when("success", |status| status["phase"] == "Succeeded");
    lab.uninstall_chart(&[]).unwrap_err();
    let reason = lab.kubectl(&["logs", "job/nodebaton-uninstall", "-n", AGENT_NAMESPACE]);
    for words in ["is refused", &format!("{target} is fenced"), "holds node-3"] {
        assert!(reason.contains(words), "{reason}");
    }
    assert_eq!(fence_taints(&lab, target), [FENCING, OUT_OF_SERVICE]);
    if drops_rights_after_a_failure(&lab) {
        assert_eq!(hook_rights(&lab), "");
    }

    // The agents have not been disturbed.
    lab.power_on(target);
    maintenance::run(&lab, "end node-3").text();
    wait_for_taints(&lab, target, &[]);
    wait::until("the uninstall to be allowed", || {
        nodebaton(&lab, &["uninstall", "--dry-run"]).code == Some(0)
    });
    nodebaton(&lab, &["uninstall"]).assert_refused(&["--yes"]);
    nodebaton(&lab, &["uninstall", "--yes", "-n", "default"])
        .assert_refused(&["in the namespace \"nodebaton\""]);
    complete(&lab);
    lab.kubectl(&["label", "node", leader, "nodebaton.io/pause-handoffs=true"]);
    let orders = format!("/run/nodebaton/{}/nginx/agent.json", lab.namespace());
    wait::until("the pause to reach the workload", || {
        lab.on_node(leader, &["cat", &orders])
            .contains("pause-handoffs")
    });

    lab.uninstall_chart(&[]).unwrap();
    let policy = lab.get(&["fencepolicy", "rack", "-n", AGENT_NAMESPACE]);
    let conditions = policy["status"]["conditions"].as_array().unwrap();
    assert!(conditions.len() >= 2, "{policy}");
    for condition in conditions {
        assert_eq!(condition["reason"], "Uninstalled");
        assert_ne!(condition["status"], "True");
    }
    apply_injected(&lab, &[], &nginx_manifest_on(&[leader], port, "v2"));
    complete(&lab);
    assert_eq!(lab.http_get(leader, port, "/").unwrap(), "v2");
    assert_eq!(traces(&lab), NOTHING);
    assert_eq!(hook_rights(&lab), "");
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn with_no_agent_left_force_removes_all_but_the_taints_of_a_node_that_is_fenced() {
    let lab = Lab::exclusive();
    lab.apply("{apiVersion: v1, kind: Namespace, metadata: {name: medik8s-leases}}");
    maintenance::run(&lab, "start node-3").text();
    lab.uninstall_chart(&["--no-hooks"]).unwrap();
    wait::until("the agents to stop", || {
        NODES.iter().all(|node| lab.agent_pods(node).is_empty())
    });

    lab.kubectl(&["delete", "nodemaintenances", "--all"]);
    let mut job = resource("FenceJob", "node-2", json!({}));
    job["metadata"]["finalizers"] = json!(["nodebaton.io/fence"]);
    lab.apply(&job.to_string());
    let boot = lab.get(&["node", "node-2"])["status"]["nodeInfo"]["bootID"].take();
    for (node, boot) in [
        ("node-1", "earlier".into()),
        ("node-2", text(&boot).replace('-', "")),
    ] {
        let taint = format!("{FENCING}=released.0a1b2c3d.{boot}:NoSchedule");
        let out_of_service = format!("{OUT_OF_SERVICE}=nodeshutdown:NoExecute");
        lab.kubectl(&["taint", "node", node, &taint, &out_of_service]);
    }
    let foreign = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
        "metadata": {"name": "node-node-1", "namespace": "medik8s-leases"}, "spec": {"holderIdentity": "other"}});
    lab.apply(&foreign.to_string());
    let before = traces(&lab);
    for trace in [
        "cordon",
        "exclude-from-remediation",
        "Drained",
        "lease node-node-3",
        "finalizer",
        "ledger",
    ] {
        assert!(
            before.iter().any(|it| it.contains(trace)),
            "{trace}: {before:?}"
        );
    }

    nodebaton(&lab, &["uninstall", "--yes"]).assert_refused(&["node-2 is fenced", "--force"]);
    assert_eq!(traces(&lab), before);
    let forced = nodebaton(&lab, &["uninstall", "--yes", "--force"]);
    assert!(
        forced.stderr.contains("node-2 keeps its taints"),
        "{}",
        forced.stderr
    );
    forced.text();
    assert_eq!(
        traces(&lab),
        [FENCING, OUT_OF_SERVICE].map(|key| format!("node-2 taint {key}"))
    );
    assert!(
        lab.get(&["lease", "node-node-1", "-n", "medik8s-leases"])
            .is_object()
    );
    assert_eq!(
        lab.get(&["node", WORKER])["spec"]["unschedulable"],
        Value::Null
    );
    lab.kubectl(&[
        "taint",
        "node",
        "node-2",
        &format!("{FENCING}-"),
        &format!("{OUT_OF_SERVICE}-"),
    ]);
}

/// Before 3.19, Helm leaves a failed hook's account and roles until the next attempt.
fn drops_rights_after_a_failure(lab: &Lab) -> bool {
    let version = helm(lab, &["version", "--short"]);
    let number = |index| {
        version[1..]
            .split('.')
            .nth(index)
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    (number(0), number(1)) >= (3, 19)
}

/// Whatever an agent may have put on an object that outlasts it.
fn traces(lab: &Lab) -> Vec<String> {
    let mut found = Vec::new();
    for name in NODES {
        let node = lab.get(&["node", name]);
        let maps =
            ["labels", "annotations"].map(|part| node["metadata"][part].as_object().unwrap());
        let keys = maps.into_iter().flat_map(|map| map.keys());
        found.extend(
            keys.filter(|key| !key.contains("kubernetes.io/"))
                .map(|key| format!("{name} {key}")),
        );
        let conditions = node["status"]["conditions"].as_array().unwrap().iter();
        let kinds = conditions
            .map(|it| text(&it["type"]))
            .filter(|it| *it != "Ready" && !it.ends_with("Pressure"));
        found.extend(kinds.map(|kind| format!("{name} condition {kind}")));
        found.extend(
            fence_taints(lab, name)
                .iter()
                .map(|key| format!("{name} taint {key}")),
        );
        found.extend((node["spec"]["unschedulable"] == true).then(|| format!("{name} cordon")));
    }
    for namespace in [AGENT_NAMESPACE, "medik8s-leases"] {
        let leases = lab.list(&["leases", "-n", namespace]).into_iter();
        let ours = leases.filter(|it| it["spec"]["holderIdentity"] != "other");
        found.extend(ours.map(|it| format!("lease {}", text(&it["metadata"]["name"]))));
    }
    let jobs = lab.list(&["fencejobs", "-n", AGENT_NAMESPACE]).into_iter();
    found.extend(
        jobs.filter(|it| it["metadata"]["finalizers"].is_array())
            .map(|_| "finalizer".into()),
    );
    let ledger = lab.get(&["configmap", "nodebaton-ledger", "-n", AGENT_NAMESPACE]);
    found.extend(ledger.is_object().then(|| "ledger".into()));
    found
}
