//! H10: a release that was rolled back stays out until the DaemonSet changes.

use nodebaton_proto::names::{KEEP_THROUGH_SHUTDOWN, ROLLED_BACK};
use nodebaton_tests::{
    commands::{Run, feed},
    lab::{AGENT_NAMESPACE, Lab, NODES},
    programs, wait,
};
use serde_json::{Value, json};

use super::{ONE_NODE, ROLLOUT_LIMIT, Web};

const SHORT_WINDOW: (&str, &str) = ("minReadySeconds: 10", "minReadySeconds: 1");
const LAST_WORDS: (&str, &str) = ("hang) exec sleep 3600", "hang) echo last words; exit 7");

fn nodebaton(lab: &Lab, arguments: &[&str]) -> Run {
    feed(lab.client(programs::path("nodebaton")).args(arguments), "")
}

fn daemon_set(lab: &Lab) -> Value {
    lab.get(&["daemonset", "web"])
}

/// The live object as a GitOps controller's manifest that names the strategy, with this release.
fn apply_server_side(lab: &Lab, broken: &str) {
    let mut spec = daemon_set(lab)["spec"].take();
    spec["updateStrategy"]["type"] = json!("RollingUpdate");
    let container = &mut spec["template"]["spec"]["containers"][0];
    let env = container["env"].as_array_mut().unwrap();
    env.retain(|it| it["name"] != "BROKEN");
    env.push(json!({"name": "BROKEN", "value": broken}));
    let manifest = json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "web"}, "spec": spec,
    });
    let mut kubectl = lab.client("kubectl");
    kubectl.args([
        "apply",
        "--server-side",
        "--field-manager=gitops",
        "--filename=-",
    ]);
    feed(&mut kubectl, manifest.to_string()).text();
}

/// The condition is the leader's last write.
#[track_caller]
fn await_condition(lab: &Lab, words: &str) {
    wait::until(words, || {
        let condition = daemon_set(lab)["status"]["conditions"][0].take();
        (condition["type"] == "Stalled" && condition["status"] == "True")
            && condition["message"].as_str().unwrap().contains(words)
    });
}

#[track_caller]
fn await_resumption(lab: &Lab) {
    wait::until("no trace of the suspension", || {
        let set = daemon_set(lab);
        set["spec"]["updateStrategy"]["type"] == "RollingUpdate"
            && !set["metadata"].to_string().contains(ROLLED_BACK)
            && set["status"]["conditions"][0].is_null()
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_rolled_back_release_stays_out_through_kubelet_restarts_and_a_power_cut() {
    let lab = Lab::exclusive();
    let web = Web::deploy(&lab, &[SHORT_WINDOW, LAST_WORDS]);
    let uids = || Vec::from_iter(web.pods().iter().map(|pod| pod["metadata"]["uid"].clone()));
    let good = uids();
    web.release(&["VERSION=v2", "BROKEN=hang"]);
    let record = web.await_suspension();
    assert!(record["log"].to_string().contains("last words"), "{record}");
    await_condition(&lab, "exited with status 7");
    // A release with no configuration may have dropped what the old pods use.
    let marker = wait::for_value("the marker", || {
        lab.try_get(&["configmap/nodebaton-rolled-back-web"])
    });
    assert_eq!(marker["data"], json!({"checksum": ""}));

    let told = "was rolled back on node-";
    nodebaton(&lab, &["rollout", "status", "web"]).assert_failed(&[told]);
    assert!(nodebaton(&lab, &["status"]).stderr.contains(told));
    assert!(
        nodebaton(&lab, &["doctor", "--skip=leader"])
            .stdout
            .contains(told)
    );
    nodebaton(&lab, &["uninstall", "--dry-run"]).assert_failed(&["/web is suspended"]);
    wait::until("an Event", || !web.events("RolloutSuspended").is_empty());

    NODES.iter().for_each(|node| lab.restart_kubelet(node));
    NODES.iter().for_each(|node| lab.power_off(node));
    NODES.iter().for_each(|node| lab.power_on(node));
    for node in NODES {
        wait::for_value_within(ROLLOUT_LIMIT, &format!("v1 on {node}"), || {
            web.served_by(node).filter(|page| page == "v1")
        });
        lab.wait_for_agent(node);
    }
    assert_eq!(uids(), good);

    web.release(&["VERSION=v3", "BROKEN-"]);
    await_resumption(&lab);
    wait::for_value_within(ROLLOUT_LIMIT, "v3 everywhere", || {
        let serves = |node: &&str| web.served_by(node).as_deref() == Some("v3");
        NODES.iter().all(serves).then_some(())
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_suspension_fights_no_reverter_and_gives_agents_no_say_over_the_template() {
    let lab = Lab::shared();
    let web = Web::deploy(&lab, &[ONE_NODE, SHORT_WINDOW, LAST_WORDS]);
    let agent = format!("--as=system:serviceaccount:{AGENT_NAMESPACE}:nodebaton-trusted");
    let refused = |patch: Value, words| {
        let patch = format!("--patch={patch}");
        let error = lab.try_kubectl(&["patch", "daemonset/web", "--type=merge", &patch, &agent]);
        assert!(
            error.as_ref().is_err_and(|it| it.contains(words)),
            "{error:?}"
        );
    };
    let on_delete = json!({"spec": {"updateStrategy": {"type": "OnDelete"}}});
    refused(on_delete, "may suspend only");

    apply_server_side(&lab, "hang");
    web.await_suspension();
    await_condition(&lab, "is suspended");
    let template = json!({"spec": {"template": {"spec": {"hostPID": true}}}});
    refused(template, "only updateStrategy.type");
    refused(
        json!({"metadata": {"labels": {"a": "b"}}}),
        "only the label",
    );

    for suspensions in [2, 3] {
        // It would fail on a conflict if the leader still owned the field.
        wait::until("the leader to give the field up", || {
            let set = lab.kubectl(&["get", "daemonset/web", "--show-managed-fields", "-o=json"]);
            set.matches("nodebaton-suspension").count() == 1
        });
        apply_server_side(&lab, "hang");
        wait::until("another suspension", || {
            lab.rollback_record(&["web"])["suspensions"] == suspensions
        });
    }
    let rolling = json!({"spec": {"updateStrategy": {"type": "RollingUpdate"}}});
    lab.patch(&["daemonset", "web"], &rolling);
    await_condition(&lab, "is not suspended");
    assert_eq!(
        daemon_set(&lab)["spec"]["updateStrategy"]["type"],
        "RollingUpdate"
    );

    apply_server_side(&lab, "no");
    await_resumption(&lab);
    lab.wait_for_rollout(&["daemonset/web"]);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_release_that_cannot_start_is_suspended() {
    let lab = Lab::shared();
    let web = Web::deploy(&lab, &[ONE_NODE, SHORT_WINDOW]);
    lab.kubectl(&["set", "image", "daemonset/web", "web=localhost/Typo:1"]);
    let record = web.await_suspension();
    assert!(
        record["reason"].to_string().contains("InvalidImageName"),
        "{record}"
    );
    let is_kept = || web.pods()[0]["metadata"]["annotations"][KEEP_THROUGH_SHUTDOWN] == "true";
    wait::until("the good pod to be kept", is_kept);
    lab.kubectl(&["rollout", "undo", "daemonset/web"]);
    await_resumption(&lab);
    wait::until("it to be an ordinary pod again", || !is_kept());
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn the_right_to_write_markers_reaches_no_other_config_map() {
    let lab = Lab::shared();
    let agent = format!("--as=system:serviceaccount:{AGENT_NAMESPACE}:nodebaton-trusted");
    lab.kubectl(&["create", "configmap", "mine"]);
    for request in [
        &["create", "configmap", "other"][..],
        &[
            "create",
            "configmap",
            "nodebaton-rolled-back-a",
            "--from-literal=rules=x",
        ],
        &["delete", "configmap", "mine"],
        &[
            "delete",
            "configmap",
            "kube-root-ca.crt",
            "-n",
            AGENT_NAMESPACE,
            "--dry-run=server",
        ],
    ] {
        let error = lab.try_kubectl(&[request, &[&agent]].concat());
        assert!(
            error
                .as_ref()
                .is_err_and(|it| it.contains("markers of rollbacks")),
            "{error:?}"
        );
    }
}
