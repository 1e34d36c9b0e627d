//! Trouble that makes healthy nodes look dead (F6).

use std::time::Duration;

use nodebaton_tests::{
    fencing::{LONG, WORKER, leader_and_follower, text},
    lab::{Lab, NODES, has_condition},
    wait,
};
use serde_json::json;

use super::{
    amend, arm, automatic_becomes, condition, is_held_back, jobs, leader_reports, policy_gets_event,
};

#[track_caller]
fn wait_for_readiness(lab: &Lab, nodes: &[&str], ready: bool) {
    wait::for_value_within(LONG, &format!("Ready to be {ready} on {nodes:?}"), || {
        let is_so = |node: &&str| has_condition(&lab.get(&["node", node]), "Ready") == ready;
        nodes.iter().all(is_so).then_some(())
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn nothing_is_fenced_when_most_nodes_go_silent_at_once() {
    let lab = Lab::exclusive();
    arm(&lab, json!({"unhealthyFor": "1s"}));
    let (_, follower) = leader_and_follower(&lab);
    let silent = [follower, WORKER];

    silent.iter().for_each(|node| lab.unplug(node));
    let status = automatic_becomes(&lab, "TooManyUnhealthy");
    let message = text(&condition(&status, "AutomaticFencing")["message"]);
    assert!(
        message.starts_with("2 of the policy's 3 nodes"),
        "{message}"
    );
    leader_reports(
        &lab,
        r#"nodebaton_fence_automatic_stopped{policy="rack",reason="TooManyUnhealthy"} 1"#,
    );
    policy_gets_event(&lab, "FencingStopped", "TooManyUnhealthy");
    wait_for_readiness(&lab, &silent, false);
    wait::throughout(Duration::from_secs(5), "there is no job", || {
        jobs(&lab).is_empty()
    });
    for node in silent {
        is_held_back(&lab, node, "TooManyUnhealthy");
    }

    // Alone, a live node of a control plane of two is still not switched off.
    lab.plug(WORKER);
    is_held_back(&lab, follower, "QuorumAtRisk");
    assert!(jobs(&lab).is_empty());
    assert!(silent.iter().all(|node| lab.bmc_record(node).is_empty()));
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn nothing_is_fenced_after_the_api_server_was_down_for_longer_than_unhealthy_for() {
    let lab = Lab::exclusive();
    arm(&lab, json!({"unhealthyFor": "2s"}));
    amend(
        &lab,
        json!({"guards": {"apiGrace": "20s", "maxUnhealthy": "100%"}}),
    );

    lab.stop_api_server();
    // Longer than the node controller's patience, too.
    wait::throughout(Duration::from_secs(16), "every node is on", || {
        NODES.iter().all(|node| lab.is_on(node))
    });
    lab.restart_kubelet(WORKER);
    lab.start_api_server();

    let leader_since =
        lab.get(&["lease", "nodebaton-leader", "-n", "nodebaton"])["spec"]["renewTime"].take();
    wait::until("a leader to write again", || {
        lab.get(&["lease", "nodebaton-leader", "-n", "nodebaton"])["spec"]["renewTime"]
            != leader_since
    });
    automatic_becomes(&lab, "ApiGrace");
    automatic_becomes(&lab, "Active");
    wait_for_readiness(&lab, &NODES, true);
    wait::throughout(Duration::from_secs(4), "there is no job", || {
        jobs(&lab).is_empty()
    });
    assert!(NODES.iter().all(|node| lab.bmc_record(node).is_empty()));
}
