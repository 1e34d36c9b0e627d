//! Connections that go silent, an API server that is slow, and the load that we put on it.

use std::time::{Duration, Instant};

use nodebaton_tests::{
    fencing::{
        Job, LONG, WORKER, Workload, apply_with_login, leader_and_follower, policy, resource,
        set_up_unchecked,
    },
    lab::{AGENT_NAMESPACE, ApiClient, DeadWebhook, Lab, TRUSTED_NODES},
    wait,
};
use serde_json::{Value, json};

const TRUSTED_ACCOUNT: &str = "nodebaton-trusted";
/// For some twenty-five writes of ten seconds each.
const SLOW_FENCE: Duration = Duration::from_secs(900);

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn agents_notice_that_their_connections_are_silent_and_fence_over_new_ones() {
    let lab = Lab::exclusive();
    set_up_unchecked(&lab, json!({}));
    leader_and_follower(&lab);
    let noticed = |node| {
        lab.agent_logs(node)
            .matches("has stopped answering")
            .count()
    };
    let before = TRUSTED_NODES.map(noticed);
    for node in TRUSTED_NODES {
        lab.stall_connections(node, ApiClient::Agent);
    }
    let job = Job::create(
        &lab,
        "silent",
        json!({"nodeName": WORKER, "action": "PowerOff"}),
    );
    job.ends("Succeeded", "Fenced");
    for (node, before) in TRUSTED_NODES.into_iter().zip(before) {
        assert!(noticed(node) > before, "{}", lab.agent_logs(node));
    }
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_webhook_that_delays_every_write_delays_a_fence_beyond_its_deadline_without_failing_it() {
    let lab = Lab::exclusive();
    set_up_unchecked(&lab, json!({}));
    let workload = Workload::start(&lab, "web", WORKER, json!({}));
    let webhook = DeadWebhook::install(&lab, TRUSTED_ACCOUNT, "*/*");
    wait::until("a leader with a longer term", || {
        let lease = lab.get(&["lease", "nodebaton-leader", "-n", AGENT_NAMESPACE]);
        lease["spec"]["leaseDurationSeconds"].as_u64() > Some(10)
    });
    let spec = json!({"nodeName": WORKER, "action": "PowerOff", "deadline": "100s"});
    let job = Job::create(&lab, "slow", spec);
    let status = wait::for_value_within(SLOW_FENCE, "the pods to be released", || {
        Some(job.status()).filter(|it| it["releasedAt"].is_string() || it["finishedAt"].is_string())
    });
    assert!(status["releasedAt"].is_string(), "{status:#}");
    drop(webhook);
    job.ends("Succeeded", "Fenced");
    workload.moves();
    assert_eq!(lab.bmc_record(WORKER), ["off"]);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn the_trusted_agents_have_a_flow_schema_that_takes_effect() {
    let lab = Lab::shared();
    wait::until("requests under the schema", || {
        let metrics = lab.kubectl(&["get", "--raw", "/metrics"]);
        metrics.contains(r#"dispatched_requests_total{flow_schema="nodebaton-trusted",priority_level="workload-high"}"#)
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn fifty_waiting_jobs_cost_about_as_many_requests_as_one() {
    let lab = Lab::exclusive();
    let mut paused = policy("rack", json!({}));
    paused["spec"]["checks"] = json!({"enabled": false});
    paused["spec"]["guards"] = json!({"paused": true});
    apply_with_login(&lab, &paused);
    let jobs = || lab.list(&["fencejobs", "-n", AGENT_NAMESPACE]);
    let all_wait_for = |reason: &str| {
        wait::for_value_within(LONG, reason, || {
            (jobs().iter().all(|job| job["status"]["reason"] == reason)).then_some(())
        });
    };
    let create = |numbers: std::ops::Range<usize>| {
        let items = Vec::from_iter(numbers.map(health_check_job));
        lab.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
        all_wait_for("Paused");
    };

    create(0..1);
    let for_one = reads_a_second(&lab);
    create(1..50);
    let for_fifty = reads_a_second(&lab);
    assert!(
        for_fifty < 2.0 * for_one + 5.0,
        "{for_fifty} against {for_one}"
    );

    // Each job hears of a change to what it waits for, and of one to itself.
    lab.kubectl(&["delete", "fencepolicy", "rack", "-n", AGENT_NAMESPACE]);
    all_wait_for("NoPolicy");
    apply_with_login(&lab, &paused);
    all_wait_for("Paused");
    let overriding = [
        "annotate",
        "fencejob",
        "job-25",
        "nodebaton.io/override-guards=true",
    ];
    lab.kubectl(&[&overriding[..], &["-n", AGENT_NAMESPACE]].concat());
    Job::named(&lab, "job-25").ends("Succeeded", "Fenced");
}

/// The guards bind a job of Node Health Check.
fn health_check_job(number: usize) -> Value {
    let spec = json!({"nodeName": WORKER, "action": "PowerOff", "deadline": "30m"});
    let mut job = resource("FenceJob", &format!("job-{number}"), spec);
    // Kubernetes leaves a job alone whose owner is of a kind that it does not know.
    let owner = json!({"apiVersion": "remediation.medik8s.io/v1alpha1", "kind": "NodeHealthCheck", "name": "all", "uid": "1"});
    job["metadata"]["ownerReferences"] = json!([owner]);
    job
}

/// Over the time that the leader takes to renew its Lease five times.
fn reads_a_second(lab: &Lab) -> f64 {
    let count = |verbs: &[&str]| {
        let requests = TRUSTED_NODES
            .iter()
            .flat_map(|node| lab.agent_requests(node));
        requests
            .filter(|verb| verbs.contains(&verb.as_str()))
            .count()
    };
    let renewal = || {
        let before = count(&["update"]);
        wait::until("a renewal", || count(&["update"]) > before);
    };
    // The reads that follow the last job's last write are over by then.
    (0..2).for_each(|_| renewal());
    let (began, before) = (Instant::now(), count(&["get", "list"]));
    (0..5).for_each(|_| renewal());
    (count(&["get", "list"]) - before) as f64 / began.elapsed().as_secs_f64()
}
