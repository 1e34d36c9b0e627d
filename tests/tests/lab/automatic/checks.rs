//! Device checks, and what follows from them.

use std::time::Duration;

use nodebaton_tests::{
    fencing::{
        Job, PASSWORD, WORKER, Workload, apply_secret, fence_taints, leader_and_follower, policy,
        set_up_fencing, text,
    },
    lab::Lab,
    wait,
};
use serde_json::{Value, json};

use super::{
    POLICY, amend, automatic_becomes, condition, is_held_back, items, leader_reports,
    policy_gets_event, status_when,
};

#[track_caller]
fn check_becomes(lab: &Lab, checker: &str, node: &str, result: &str) -> Value {
    let is_it =
        |it: &Value| it["checker"] == checker && it["node"] == node && it["result"] == result;
    let what = format!("{checker} to find {result} for {node}");
    let status = status_when(lab, &what, |status| {
        items(&status["checks"]).iter().any(is_it)
    });
    items(&status["checks"])
        .iter()
        .find(|it| is_it(it))
        .unwrap()
        .clone()
}

#[track_caller]
fn check_again(lab: &Lab, request: &str) -> Value {
    lab.patch(
        &POLICY,
        &json!({"metadata": {"annotations": {"nodebaton.io/probe-requested": request}}}),
    );
    status_when(lab, "fresh checks", |status| {
        status["probeRequest"] == request
    })
}

/// Keeps a node from one BMC until it is dropped.
struct NoRouteToBmc<'a>(&'a Lab, &'a str);

impl<'a> NoRouteToBmc<'a> {
    fn rule(verb: &str) -> [&str; 8] {
        [
            "ip", "rule", verb, "ipproto", "udp", "dport", "6233", "prohibit",
        ]
    }

    fn from(lab: &'a Lab, node: &'a str) -> Self {
        lab.on_node(node, &Self::rule("add"));
        Self(lab, node)
    }
}

impl Drop for NoRouteToBmc<'_> {
    fn drop(&mut self) {
        let _ = self.0.try_on_node(self.1, &Self::rule("del"));
    }
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn checks_find_a_wrong_password_and_steer_a_job_to_who_reaches_the_device() {
    let lab = Lab::exclusive();
    let (leader, follower) = leader_and_follower(&lab);
    let log_in = |password| {
        apply_secret(
            &lab,
            "bmc-login",
            json!({"username": "admin", "password": password}),
        )
    };
    log_in("not-the-password");
    lab.apply(&policy("rack", json!({"timeout": "15s"})).to_string());
    let status = status_when(&lab, "every check to fail", |status| {
        status["summary"]["failing"] == 3
    });
    assert_eq!(condition(&status, "DevicesHealthy")["status"], "False");
    automatic_becomes(&lab, "Off");
    assert!(!status.to_string().contains("not-the-password"));
    leader_reports(
        &lab,
        r#"nodebaton_fence_devices{device="bmc",policy="rack",result="Failed"} 3"#,
    );
    policy_gets_event(&lab, "DeviceCheckFailed", WORKER);

    log_in(PASSWORD);
    let status = check_again(&lab, "mended");
    assert_eq!(condition(&status, "DevicesHealthy")["status"], "True");
    assert_eq!(status["summary"]["verified"], 3);
    check_becomes(&lab, follower, leader, "On");

    amend(&lab, json!({"checks": {"interval": "1s"}}));
    let checks = || {
        lab.http_get(leader, nodebaton_tests::lab::AGENT_PORT, "/metrics")
            .unwrap()
    };
    let count = || -> u32 {
        let line = r#"nodebaton_fence_device_checks_total{result="On"} "#;
        checks()
            .lines()
            .find_map(|it| it.strip_prefix(line)?.parse().ok())
            .unwrap()
    };
    let more_checks = |more| {
        let before = count();
        wait::until("more checks", || count() >= before + more);
        lab.get(&POLICY)["metadata"]["resourceVersion"].take()
    };
    assert_eq!(
        more_checks(6),
        more_checks(6),
        "a result that is no news was written"
    );

    let _cut = NoRouteToBmc::from(&lab, leader);
    check_becomes(&lab, leader, WORKER, "Failed");
    check_becomes(&lab, follower, WORKER, "On");
    let status = Job::create(&lab, WORKER, json!({"action": "PowerOff"})).status_when(
        "a power-off",
        |status| {
            items(&status["attempts"])
                .iter()
                .any(|run| run["action"] == "off")
        },
    );
    assert!(
        items(&status["attempts"])
            .iter()
            .all(|run| run["executor"] == follower),
        "{status:#}"
    );
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn an_address_mistyped_for_a_spare_that_is_off_does_not_release_a_live_node() {
    let lab = Lab::exclusive();
    let (leader, spare) = leader_and_follower(&lab);
    let web = Workload::start(&lab, "web", WORKER, json!({}));
    lab.power_off(spare);
    let spares_bmc = json!({"parameters": {"ipport": spare.replace("node-", "623")}});

    set_up_fencing(
        &lab,
        json!({"nodes": {WORKER: spares_bmc, spare: spares_bmc}}),
    );
    for node in [WORKER, spare] {
        let check = check_becomes(&lab, leader, node, "Invalid");
        assert!(text(&check["message"]).contains("same address"), "{check}");
    }
    set_up_fencing(&lab, json!({"nodes": {WORKER: spares_bmc}}));
    amend(
        &lab,
        json!({"automatic": {"unhealthyFor": "1s"}, "guards": {"apiGrace": "1s", "maxUnhealthy": 2}}),
    );
    check_becomes(&lab, leader, WORKER, "OffWhileAlive");

    // Its pods go on running, its Lease is silent, and the device says off.
    lab.cut_off_from_api(WORKER);
    is_held_back(&lab, WORKER, "Unverified");
    Job::create(&lab, "by-hand", json!({"nodeName": WORKER})).ends("Failed", "Mismatch");
    wait::throughout(Duration::from_secs(2), "the node is untainted", || {
        fence_taints(&lab, WORKER).is_empty()
    });
    web.assert_stayed();
    assert!(lab.bmc_record(spare).is_empty());
}
