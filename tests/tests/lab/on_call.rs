//! For a node that is down, `status` and `doctor` say why, and the command that they print frees it.

use nodebaton_tests::{
    commands::feed,
    doctor,
    fencing::{
        Job, LONG, WORKER, Workload, policy, set_up_fencing, set_up_unchecked, text,
        wait_for_taints,
    },
    lab::{AGENT_NAMESPACE, Bmc, Lab, has_condition},
    maintenance, programs,
    prometheus::each,
    wait,
};
use serde_json::{Value, json};

use crate::automatic::{amend, enable_automatic_fencing, jobs};

fn nodebaton(lab: &Lab, arguments: &[&str]) -> String {
    feed(lab.client(programs::path("nodebaton")).args(arguments), "").text()
}

/// The worker's outage, as `status` has it.
fn outage(lab: &Lab) -> Value {
    let view: Value = serde_json::from_str(&nodebaton(lab, &["status", "-o=json"])).unwrap();
    let worker = each(&view["nodes"]).find(|node| node["name"] == WORKER);
    worker.unwrap()["outage"].clone()
}

/// Waits for this cause, with `words` in its message. Returns the command, which the text of `status`
/// prints too, and so does a `doctor` that fails.
#[track_caller]
fn told(lab: &Lab, cause: &str, words: &str) -> String {
    let outage = wait::for_value_within(LONG, &format!("{cause}: {words}"), || {
        Some(outage(lab)).filter(|it| it["cause"] == cause && text(&it["message"]).contains(words))
    });
    let command = text(&outage["command"]);
    // The cause may be less than a second old.
    let doctor = wait::for_value("doctor to fail", || {
        Some(doctor::run(lab, &["--stuck-after=1s"])).filter(|it| it.code == Some(1))
    });
    let stories = [&["status"][..], &["status", WORKER]].map(|words| nodebaton(lab, words));
    for shown in stories.iter().chain([&doctor.stdout]) {
        println!("{shown}");
        assert!(shown.lines().any(|line| line.trim() == command), "{shown}");
    }
    command.into()
}

#[track_caller]
fn fence_cell(lab: &Lab) -> String {
    let table = nodebaton(lab, &["status"]);
    let row = table.lines().find(|row| row.starts_with(WORKER)).unwrap();
    row.split_whitespace().nth(7).unwrap().into()
}

fn wait_for_ready(lab: &Lab, is_ready: bool) {
    wait::for_value_within(LONG, &format!("Ready to be {is_ready}"), || {
        (has_condition(&lab.get(&["node", WORKER]), "Ready") == is_ready).then_some(())
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_node_that_no_policy_fences_is_freed_and_brought_back_as_advised() {
    let lab = Lab::exclusive();
    set_up_fencing(&lab, json!({}));
    let web = Workload::start(&lab, "web", WORKER, json!({}));
    lab.power_off(WORKER);
    doctor::run_on_terminal(&lab, &told(&lab, "NotAutomatic", "policy rack")).text();
    web.moves();

    // The job was a Reboot, and has succeeded.
    let release = told(&lab, "LeftOff", "is left off");
    assert!(fence_cell(&lab).starts_with("LeftOff("));
    doctor::run_on_terminal(&lab, &release).text();
    wait_for_taints(&lab, WORKER, &[]);
    wait_for_ready(&lab, true);

    let second = Workload::start(&lab, "second", WORKER, json!({}));
    lab.kubectl(&["delete", "fencepolicy/rack", "-n", AGENT_NAMESPACE]);
    let mut misplaced = policy("rack", json!({}));
    misplaced["metadata"]["namespace"] = lab.namespace().into();
    lab.apply(&misplaced.to_string());
    lab.power_off(WORKER);
    let confirm = told(&lab, "NoPolicy", lab.namespace());
    assert_eq!(fence_cell(&lab), "NotFenced");
    let findings = doctor::findings(&doctor::report(&lab));
    assert_eq!(
        findings,
        ["NodeDown", "PolicyInWrongNamespace"]
            .map(Into::into)
            .into()
    );
    doctor::run_on_terminal(&lab, &confirm).text();
    second.moves();
    lab.kubectl(&["delete", "fencepolicy/rack"]);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn jobs_that_time_out_on_a_silent_bmc_lead_to_a_confirmation() {
    let lab = Lab::exclusive();
    enable_automatic_fencing(&lab, json!({"unhealthyFor": "1s"}));
    let impatient = policy("rack", json!({"timeout": "5s", "attempts": 1}));
    let web = Workload::start(&lab, "web", WORKER, json!({}));
    amend(&lab, impatient["spec"].clone());
    lab.bmc(WORKER, Bmc::Silent);
    lab.power_off(WORKER);
    wait_for_ready(&lab, false);
    wait::for_value_within(LONG, "a second job", || {
        assert_eq!(doctor::run(&lab, &["--skip=devices"]).code, Some(1));
        (jobs(&lab).len() >= 2).then_some(())
    });
    let confirm = told(&lab, "JobFailed", "did not tell the power state");
    assert!(confirm.starts_with("nodebaton fence confirm "), "{confirm}");
    web.assert_stayed();
    doctor::run_on_terminal(&lab, &confirm).text();
    web.moves();
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_confirmation_outlasts_a_job_that_has_given_up() {
    let lab = Lab::exclusive();
    set_up_unchecked(&lab, json!({"timeout": "15s", "attempts": 2}));
    let web = Workload::start(&lab, "web", WORKER, json!({}));
    lab.bmc(WORKER, Bmc::Stuck);
    let job = Job::create(&lab, "doomed", json!({"nodeName": WORKER}));
    job.reaches("PoweringOff");
    lab.bmc(WORKER, Bmc::Silent);
    lab.power_off(WORKER);
    let confirm = told(&lab, "JobRunning", "job doomed runs");

    // It owes the node a power-on, and tries the silent BMC for that.
    lab.kubectl(&[
        "delete",
        "fencejob/doomed",
        "--wait=false",
        "-n",
        AGENT_NAMESPACE,
    ]);
    let said = doctor::run_on_terminal(&lab, &confirm).text();
    assert!(said.contains("fencejob/node-3-"), "{said}");
    web.moves();
    assert!(!lab.is_on(WORKER));
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn the_advice_goes_past_the_guard_that_holds_a_node_or_its_job() {
    let lab = Lab::exclusive();
    // With the two trusted nodes that makes a control plane of three, and this its only voter.
    lab.kubectl(&["label", "node", WORKER, "node-role.kubernetes.io/etcd=true"]);
    enable_automatic_fencing(&lab, json!({"unhealthyFor": "1s"}));
    let web = Workload::start(&lab, "web", WORKER, json!({}));
    let order = |flags: &[&str]| {
        let words = [&["fence", "node", WORKER, "--yes", "--no-wait"], flags].concat();
        let name = nodebaton(&lab, &words);
        Job::named(&lab, name.trim().trim_start_matches("fencejob/"))
    };
    lab.unplug(WORKER);
    let command = told(&lab, "HeldBack", "QuorumAtRisk");

    let waiting = order(&["--action=off", "--deadline=1h"]);
    assert_eq!(told(&lab, "JobWaiting", "QuorumAtRisk"), command);
    web.assert_stayed();
    let said = doctor::run_on_terminal(&lab, &command).text();
    assert!(said.contains("leave it off?"), "{said}");
    waiting.ends("Succeeded", "Fenced");
    assert_eq!(jobs(&lab).len(), 1);
    web.moves();

    // A job that would do something else than was asked for makes way for one that does.
    let waiting = order(&["--action=off", "--deadline=1h"]);
    waiting.reaches("QuorumAtRisk");
    let reboot = order(&["--override-guards", "--action=reboot", "--power-on-if-off"]);
    reboot.ends("Succeeded", "Fenced");
    assert_eq!(waiting.get(), Value::Null);
    assert_eq!(lab.bmc_record(WORKER), ["off", "on"]);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_drained_node_may_be_off_unless_a_pod_has_come_since() {
    let lab = Lab::exclusive();
    enable_automatic_fencing(&lab, json!({"unhealthyFor": "1s"}));
    maintenance::run(&lab, &format!("start {WORKER}")).text();
    lab.power_off(WORKER);
    wait_for_ready(&lab, false);
    wait::for_value_within(LONG, "doctor to pass", || {
        (doctor::run(&lab, &[]).code == Some(0)).then_some(())
    });
    assert_eq!(outage(&lab), Value::Null);

    let spec = json!({"nodeName": WORKER, "containers": [{"name": "main", "image": "absent"}]});
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "late"}, "spec": spec});
    lab.apply(&pod.to_string());
    doctor::run_on_terminal(&lab, &told(&lab, "HeldBack", "InMaintenance")).text();
    assert_eq!(lab.get(&["pod", "late"]), Value::Null);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_device_that_may_be_another_machines_is_named_before_a_fence() {
    let lab = Lab::exclusive();
    let fence = |flags: &[&str]| {
        let mut command = lab.client(programs::path("nodebaton"));
        feed(command.args(["fence", "node", WORKER]).args(flags), "")
    };
    set_up_unchecked(&lab, json!({}));
    let said = fence(&[]).stderr;
    let warning = "not verified to be those of node-3: bmc; if an address or plug is wrong";
    assert!(said.contains(warning) && said.contains("--yes"), "{said}");

    let port = |port| json!({"parameters": {"ipport": port}});
    let nodes = json!({"node-1": port("6231"), "node-2": port("6233"), WORKER: port("6232")});
    set_up_fencing(&lab, json!({"nodes": nodes}));
    let web = Workload::start(&lab, "web", WORKER, json!({}));
    wait::for_value_within(LONG, "doctor to find the mismatch", || {
        let report = doctor::report(&lab);
        let is_workers =
            |it: &Value| it["name"] == "DeviceMismatch" && it["objects"][1] == "node/node-3";
        each(&report["findings"]).any(is_workers).then_some(())
    });
    let refused = fence(&["--yes"]);
    assert_eq!(refused.code, Some(2), "{}", refused.stderr);
    assert!(refused.stderr.contains("another machine's (bmc)"));
    assert_eq!(jobs(&lab), [Value::Null; 0]);

    lab.power_off(WORKER);
    doctor::run_on_terminal(&lab, &told(&lab, "NotAutomatic", "policy rack")).text();
    web.moves();
    assert_eq!(lab.power_history(), []);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn with_no_leader_the_advice_needs_no_agent() {
    let lab = Lab::exclusive();
    let web = Workload::start(&lab, "web", WORKER, json!({}));
    lab.uninstall_chart(&["--no-hooks"]).unwrap();
    lab.power_off(WORKER);
    doctor::run_on_terminal(&lab, &told(&lab, "NoLeader", "no agent leads")).text();
    web.moves();
    assert_eq!(outage(&lab), Value::Null);
    lab.kubectl(&[
        "taint",
        "node",
        WORKER,
        "node.kubernetes.io/out-of-service-",
    ]);
}
