//! Whether a device is its node's (F7).

use nodebaton_tests::{
    commands::feed,
    fencing::{
        Job, LONG, WORKER, Workload, Writer, apply_secret, apply_with_login, leader_and_follower,
        policy, resource, set_up_fencing, set_up_unchecked, text,
    },
    lab::{AGENT_NAMESPACE, BUSYBOX_IMAGE, Lab},
    programs, wait,
};
use serde_json::{Value, json};

use super::levels::{
    outlets,
    pdu::{self, Pdu},
};
use crate::automatic::{amend, jobs};

const POLICY: [&str; 4] = ["fencepolicy", "rack", "-n", AGENT_NAMESPACE];

/// Returns all that `nodebaton fence` printed.
#[track_caller]
fn fence(lab: &Lab, arguments: &str, code: i32) -> String {
    let mut command = lab.client(programs::path("nodebaton"));
    let run = feed(command.arg("fence").args(arguments.split(' ')), "");
    let all = run.stdout + &run.stderr;
    assert_eq!(run.code, Some(code), "{all}");
    all
}

/// Of the node's devices, in the order of their names.
#[track_caller]
fn identities_become(lab: &Lab, node: &str, expected: &[&str]) {
    wait::for_value_within(
        LONG,
        &format!("{node}'s devices to be {expected:?}"),
        || {
            let status = lab.get(&POLICY)["status"].take();
            let checks = status["checks"].as_array()?.iter();
            let mut own = Vec::from_iter(
                checks.filter(|it| it["node"] == node && it["checker"] == status["checkers"][0]),
            );
            own.sort_by_key(|it| text(&it["device"]));
            (own.iter()
                .map(|it| text(&it["identity"]))
                .eq(expected.iter().copied()))
            .then_some(())
        },
    );
}

fn swapped_with_worker(other: &str) -> Value {
    let bmc_of = |node: &str| json!({"parameters": {"ipport": node.replace("node-", "623")}});
    json!({"nodes": {WORKER: bmc_of(other), other: bmc_of(WORKER)}})
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn swapped_bmcs_are_found_with_no_power_action_and_no_job_uses_them() {
    let lab = Lab::exclusive();
    let (_, other) = leader_and_follower(&lab);
    let writer = Writer::start(&lab, WORKER);
    let container = json!({"name": "main", "image": BUSYBOX_IMAGE});
    let spec = json!({"nodeName": WORKER, "containers": [container], "volumes": [{"name": "scratch", "emptyDir": {}}]});
    lab.apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bare"}, "spec": spec})
            .to_string(),
    );

    // No check has run, so the job reads the UUID itself.
    set_up_unchecked(&lab, swapped_with_worker(other));
    let status =
        Job::create(&lab, "unchecked", json!({"nodeName": WORKER})).ends("Failed", "Mismatch");
    assert_eq!(status["power"], "Untouched");

    set_up_fencing(&lab, swapped_with_worker(other));
    let table = fence(&lab, "check", 1);
    assert!(
        table.contains("Mismatch") && table.contains(&format!("system UUID of {other}")),
        "{table}"
    );
    let row = lab.kubectl(&[&["get"], &POLICY[..]].concat());
    assert!(row.contains("Mismatch"), "{row}");
    fence(&lab, &format!("verify {WORKER} --yes"), 2);
    fence(&lab, &format!("verify {WORKER} --vouch --yes"), 1);

    amend(
        &lab,
        json!({"automatic": {"unhealthyFor": "1s"}, "guards": {"apiGrace": "1s"}}),
    );
    lab.unplug(WORKER);
    wait::for_value_within(LONG, "the node to be held back", || {
        (lab.get(&POLICY)["status"]["heldBack"][0]["reason"] == "Unverified").then_some(())
    });
    writer.workload.assert_stayed();
    assert_eq!(lab.power_history(), []);

    let levels = policy("rack", json!({}))["spec"]["levels"].take();
    amend(&lab, json!({"levels": levels}));
    writer.moves_without_overlap();
    let job = jobs(&lab)
        .into_iter()
        .find(|it| it["metadata"]["labels"]["nodebaton.io/origin"] == "automatic");
    let status =
        Job::named(&lab, text(&job.unwrap()["metadata"]["name"])).ends("Succeeded", "Fenced");
    let bare = json!([format!("{}/bare", lab.namespace())]);
    assert_eq!(status["power"], "Cycled");
    assert_eq!([&status["lostPods"], &status["lostEmptyDirs"]], [&bare; 2]);
    assert_eq!(lab.bmc_record(WORKER), ["off", "on"]);
    assert_eq!(lab.bmc_record(other), [""; 0]);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn outlets_are_verified_by_a_power_cycle_or_by_name_until_their_address_changes() {
    let lab = Lab::exclusive();
    Pdu::serve(&lab, |pdu| {
        let mut both = policy("rack", json!({}));
        both["spec"]["nodeSelector"] = json!({"matchLabels": {"kubernetes.io/hostname": WORKER}});
        both["spec"]["levels"]
            .as_array_mut()
            .unwrap()
            .push(outlets(&lab, pdu));
        apply_with_login(&lab, &both);
        assert!(fence(&lab, "check", 0).contains("Unverified"));
        identities_become(&lab, WORKER, &["Verified", "Unverified", "Unverified"]);
        amend(&lab, json!({"automatic": {}}));
        assert!(fence(&lab, "check", 1).contains("fence verify"));

        let web = Workload::start(&lab, "web", WORKER, json!({}));
        fence(&lab, &format!("verify {WORKER}"), 2);
        web.assert_stayed();
        fence(&lab, &format!("verify {WORKER} --yes"), 0);
        web.moves();
        assert_eq!(lab.bmc_record(WORKER), ["off", "on"]);
        assert_eq!(pdu.changes().len(), 4);
        identities_become(&lab, WORKER, &["Verified"; 3]);
        wait::until("the node to be back in service", || {
            lab.get(&["node", WORKER])["spec"]["unschedulable"].is_null()
        });

        let login =
            json!({"username": pdu::USER, "password": pdu::PASSWORD, "login_timeout": "20"});
        apply_secret(&lab, &format!("pdu-{WORKER}"), login);
        fence(&lab, "check", 0);

        both["spec"]["levels"][1]["devices"][1]["parameters"]["plug"] = json!("spare");
        amend(&lab, json!({"levels": both["spec"]["levels"]}));
        identities_become(&lab, WORKER, &["Verified", "Verified", "Unverified"]);
        let forged = json!({"nodeName": WORKER, "vouchedBy": "somebody-else"});
        let refusal = lab.try_apply(&resource("FenceJob", "forged", forged).to_string());
        assert!(refusal.unwrap_err().contains("your own name"));
        assert!(
            fence(&lab, &format!("verify {WORKER} --vouch --yes"), 0).contains("admin has vouched")
        );
        identities_become(&lab, WORKER, &["Verified"; 3]);
        assert_eq!(pdu.changes().len(), 4);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_job_whose_outlets_are_another_nodes_frees_nothing_and_puts_the_power_back() {
    let lab = Lab::exclusive();
    Pdu::serve(&lab, |pdu| {
        let (_, target) = leader_and_follower(&lab);
        let mut level = outlets(&lab, pdu);
        for (device, side) in [(0, "a"), (1, "b")] {
            level["devices"][device]["nodes"] =
                json!({target: {"parameters": {"plug": format!("{WORKER}-{side}")}}});
        }
        lab.apply(&resource("FencePolicy", "rack", json!({"levels": [level]})).to_string());
        identities_become(&lab, target, &["Unverified"; 2]);
        let writer = Writer::start(&lab, target);
        lab.unplug(target);

        let order = json!({"nodeName": target, "action": "PowerOff"});
        let status = Job::create(&lab, "first", order.clone()).ends("Failed", "Mismatch");
        assert!(text(&status["message"]).contains(&format!("{WORKER} went down")));
        assert_eq!(status["power"], "Cycled");
        assert!(lab.is_on(WORKER));
        identities_become(&lab, target, &["Mismatch"; 2]);

        Job::create(&lab, "second", order).ends("Failed", "Mismatch");
        assert_eq!(pdu.changes().len(), 4);
        writer.workload.assert_stayed();
    });
}
