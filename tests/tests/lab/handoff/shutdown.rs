//! Pods that are kept through a graceful node shutdown. `inject::defaults` follows one through the reboot.

use jiff::{SignedDuration, Timestamp};
use nix::sys::signal::Signal;
use nodebaton_proto::names::KEEP_THROUGH_SHUTDOWN;
use nodebaton_tests::{
    fencing::{WORKER, text},
    lab::{AGENT_NAMESPACE, BUSYBOX_IMAGE, Lab, has_condition},
    wait,
};
use serde_json::{Value, json};

use super::{ONE_NODE, Web};

/// No node takes such a pod, so it starts nothing.
const NOWHERE: &str = r#"--overrides={"spec":{"nodeSelector":{"no":"node"}}}"#;

fn try_status(lab: &Lab, pod: &str, patch: &Value, more: &[&str]) -> Result<String, String> {
    let patch = format!("--patch={patch}");
    let words = ["patch", "pod", pod, "--subresource=status", &patch];
    lab.try_kubectl(&[&words, more].concat())
}

fn only_pod(web: &Web) -> String {
    web.pods()[0]["metadata"]["name"].as_str().unwrap().into()
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn only_a_shutdown_s_end_of_a_kept_pod_is_held_back_and_not_for_ever() {
    let lab = Lab::shared();
    let pod = only_pod(&Web::deploy(&lab, &[ONE_NODE]));
    let end = |reason: &str, minutes_ago| {
        let at = Timestamp::now() - SignedDuration::from_mins(minutes_ago);
        let mut container = lab.get(&["pod", &pod])["status"]["containerStatuses"][0].take();
        let stopped = json!({"exitCode": 143, "finishedAt": format!("{at:.0}")});
        container["state"] = json!({"terminated": stopped});
        let status = json!({"phase": "Failed", "reason": reason, "containerStatuses": [container]});
        try_status(
            &lab,
            &pod,
            &json!({"status": status}),
            &["--dry-run=server"],
        )
    };
    end("Terminated", 0).unwrap();

    let annotation = format!("{KEEP_THROUGH_SHUTDOWN}=true");
    lab.kubectl(&["annotate", "pod", &pod, &annotation]);
    let refusal = end("Terminated", 0).unwrap_err();
    assert!(refusal.contains("keeps this pod"), "{refusal}");
    end("Terminated", 6).unwrap();
    end("Evicted", 0).unwrap();
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_pod_that_a_shutdown_rejects_stays_pending_for_a_minute() {
    let lab = Lab::shared();
    let run = ["run", "new", "--image", BUSYBOX_IMAGE, NOWHERE, "--command"];
    let rest = ["--labels=pod-template-generation=1", "--", "nodebaton-shim"];
    lab.kubectl(&[&run[..], &rest].concat());
    let rejected = json!({"status": {"phase": "Failed", "reason": "NodeShutdown"}});
    let reject = || try_status(&lab, "new", &rejected, &["--dry-run=server"]);
    let refusal = reject().unwrap_err();
    assert!(refusal.contains("keeps this pod Pending"), "{refusal}");
    wait::for_value_within(2 * wait::TIMEOUT, "the report to pass", || reject().ok());
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn the_mark_of_a_shutdown_holds_only_for_a_time_and_for_the_same_containers() {
    let lab = Lab::shared();
    let run = ["run", "kept", "--image", BUSYBOX_IMAGE, NOWHERE];
    let annotation = format!("--annotations={KEEP_THROUGH_SHUTDOWN}=true");
    lab.kubectl(
        &[
            &run[..],
            &["--labels=pod-template-generation=1", &annotation],
        ]
        .concat(),
    );
    let status = |ready: Value, id: &str| {
        let container = json!({"name": "kept", "containerID": id, "image": "", "imageID": "", "ready": false, "restartCount": 0});
        json!({"status": {"conditions": [ready], "containerStatuses": [container]}})
    };
    let may_report = |minutes_ago, id| {
        let at = format!(
            "{:.0}",
            Timestamp::now() - SignedDuration::from_mins(minutes_ago)
        );
        let mark = json!({"type": "Ready", "status": "False", "reason": "NodeShutdown", "lastTransitionTime": at});
        try_status(&lab, "kept", &status(mark, "lab://1"), &[]).unwrap();
        let ready = json!({"type": "Ready", "status": "True", "reason": null});
        let answer = try_status(&lab, "kept", &status(ready, id), &["--dry-run=server"]);
        answer
            .map_err(|it| assert!(it.contains("keeps this pod not Ready"), "{it}"))
            .is_ok()
    };
    assert!(!may_report(0, "lab://1"));
    assert!(may_report(0, "lab://2"));
    assert!(may_report(6, "lab://1"));
    assert!(may_report(-60, "lab://1"));
}

#[track_caller]
fn assert_is_marked(lab: &Lab, pod: &str) {
    let ready = r#"--output=jsonpath={.status.conditions[?(@.type=="Ready")]['status','reason']}"#;
    assert_eq!(
        lab.kubectl(&["get", "pod", pod, ready]),
        "False NodeShutdown"
    );
}

/// A kept pod that the kubelet stops together with the agent, and that outlives it.
fn deploy_critical(lab: &Lab) -> (Web<'_>, String) {
    let critical = (
        "automount",
        "priorityClassName: system-node-critical\n      automount",
    );
    let slow = (
        "exec httpd -f -p 8080 -h /www",
        "trap 'sleep 12' TERM; httpd -f -p 8080 -h /www & wait",
    );
    let web = Web::deploy(lab, &[ONE_NODE, critical, slow]);
    let pod = only_pod(&web);
    lab.kubectl(&[
        "annotate",
        "pod",
        &pod,
        &format!("{KEEP_THROUGH_SHUTDOWN}=true"),
    ]);
    (web, pod)
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn with_no_leader_a_kept_pod_turns_unready_and_the_next_kubelet_starts_it() {
    let lab = Lab::exclusive();
    let (web, pod) = deploy_critical(&lab);
    let is_ready = || has_condition(&lab.get(&["pod", &pod]), "Ready");
    lab.enable_shutdown(WORKER, &pod);
    for node in lab.trusted_nodes() {
        lab.cut_off_from_api(node);
    }
    lab.begin_shutdown(WORKER);
    assert_is_marked(&lab, &pod);
    assert_eq!(web.served_by(WORKER), None);

    lab.trusted_nodes().iter().for_each(|node| lab.plug(node));
    lab.restart_kubelet(WORKER);
    wait::until("the pod to be ready", is_ready);
    assert_eq!(web.served_by(WORKER).unwrap(), "v1");
    lab.wait_for_agent(WORKER);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn the_leader_marks_a_kept_pod_unready_and_has_it_replaced_if_the_shutdown_is_called_off() {
    let lab = Lab::exclusive();
    let (web, pod) = deploy_critical(&lab);
    lab.enable_shutdown(WORKER, &pod);
    lab.signal_agent(WORKER, Signal::SIGSTOP);
    lab.begin_shutdown(WORKER);
    assert_is_marked(&lab, &pod);
    let pending = wait::for_value("the agent's successor", || {
        let mut pods = lab.agent_pods(WORKER).into_iter();
        pods.find(|it| it["status"]["phase"] == "Pending")
    });

    // The policy would hold the two pods for five minutes and for one.
    lab.cancel_shutdown(WORKER);
    wait::until("the daemon", || web.served_by(WORKER).is_some());
    assert_ne!(only_pod(&web), pod);
    lab.wait_for_agent(WORKER);
    let created = |pod: &Value| {
        text(&pod["metadata"]["creationTimestamp"])
            .parse::<Timestamp>()
            .unwrap()
    };
    let held = created(&lab.agent_pods(WORKER)[0]).duration_since(created(&pending));
    assert!(held < SignedDuration::from_mins(1), "{held}");
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn an_untrusted_agent_may_only_mark_its_own_node_s_kept_pod() {
    let lab = Lab::shared();
    let pod = only_pod(&Web::deploy(&lab, &[ONE_NODE]));
    allow_reading(&lab, "nodebaton-agent");
    let agent = lab.agent_pods(WORKER).remove(0);
    let bound = [
        "--bound-object-kind=Pod",
        "--bound-object-name",
        text(&agent["metadata"]["name"]),
    ];
    let create = ["create", "token", "nodebaton-agent", "-n", AGENT_NAMESPACE];
    let (own, other) = (
        lab.kubectl(&[&create[..], &bound].concat()),
        lab.kubectl(&create),
    );
    let change = |token: &str, patch: &Value| {
        let (patch, namespace) = (format!("--patch={patch}"), lab.namespace());
        let words = [
            "patch",
            "pod",
            &pod,
            "-n",
            namespace,
            "--subresource=status",
        ];
        lab.try_kubectl_as(token, &[&words[..], &[&patch, "--dry-run=server"]].concat())
    };
    let is_refused =
        |token, patch: &Value| change(token, patch).is_err_and(|it| it.contains("on its own node"));
    let unready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
    let keep = |value| json!({"metadata": {"annotations": {KEEP_THROUGH_SHUTDOWN: value}}});
    wait::until("the right to read", || is_refused(&own, &unready));
    assert!(is_refused(&own, &keep(Some("true"))));

    lab.patch(&["pod", &pod], &keep(Some("true")));
    change(&own, &unready).unwrap();
    assert!(is_refused(&other, &unready));
    assert!(is_refused(&own, &keep(None)));
    let refusal = change(&own, &json!({"status": {"phase": "Failed"}})).unwrap_err();
    assert!(refusal.contains("may only set"), "{refusal}");
}

/// kubectl reads before it patches, which an agent does not.
fn allow_reading(lab: &Lab, account: &str) {
    lab.kubectl(&[
        "create",
        "role",
        "read",
        "--verb=get",
        "--resource=pods/status",
    ]);
    let account = format!("--serviceaccount={AGENT_NAMESPACE}:{account}");
    lab.kubectl(&["create", "rolebinding", "read", "--role=read", &account]);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_trusted_agent_may_only_keep_a_pod_and_mark_it_unready() {
    let lab = Lab::shared();
    let pod = only_pod(&Web::deploy(&lab, &[ONE_NODE]));
    let agent = format!("--as=system:serviceaccount:{AGENT_NAMESPACE}:nodebaton-trusted");
    allow_reading(&lab, "nodebaton-trusted");
    let change = |pod, patch: &Value| try_status(&lab, pod, patch, &[&agent, "--dry-run=server"]);
    let keep = json!({"metadata": {"annotations": {KEEP_THROUGH_SHUTDOWN: "true"}}});
    let condition = |kind, status| json!({"status": {"conditions": [{"type": kind, "status": status, "reason": "Test"}]}});
    wait::until("the right to read", || change(&pod, &keep).is_ok());
    change(&pod, &condition("Ready", "False")).unwrap();

    for patch in [
        condition("Ready", "True"),
        condition("example.com/gate", "False"),
        json!({"status": {"conditions": null}}),
        json!({"status": {"phase": "Failed"}}),
        json!({"metadata": {"labels": {"app": "other"}}}),
        json!({"metadata": {"annotations": {"example.com/other": "a"}}}),
        json!({"metadata": {"finalizers": ["example.com/stay"]}}),
    ] {
        let refusal = change(&pod, &patch).unwrap_err();
        assert!(refusal.contains("may only set"), "{patch}: {refusal}");
    }
    lab.kubectl(&["run", "plain", "--image", BUSYBOX_IMAGE, NOWHERE]);
    let refusal = change("plain", &keep).unwrap_err();
    assert!(refusal.contains("only a DaemonSet's pod"), "{refusal}");
}
