//! Levels and shared devices, with the real fence_netio against a simulated PDU.

pub(super) mod pdu;

use nodebaton_tests::{
    fencing::{
        Job, LONG, WORKER, Workload, apply_secret, apply_with_login, leader_and_follower, policy,
        resource, text, wait_for_taints,
    },
    lab::{Bmc, Lab, NODES},
    wait,
};
use serde_json::{Value, json};

use self::pdu::Pdu;

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_dead_bmc_falls_back_to_both_outlets_of_a_pdu() {
    let lab = Lab::exclusive();
    Pdu::serve(&lab, |pdu| {
        let mut both = policy("rack", json!({"timeout": "2s", "attempts": 2}));
        both["spec"]["checks"] = json!({"enabled": false});
        let levels = both["spec"]["levels"].as_array_mut().unwrap();
        levels.push(outlets(&lab, pdu));
        apply_with_login(&lab, &both);
        let web = Workload::start(&lab, "web", WORKER, json!({}));
        lab.bmc(WORKER, Bmc::Silent);
        lab.unplug(WORKER);

        let status = Job::create(&lab, WORKER, json!({})).ends("Succeeded", "Fenced");
        assert_eq!(
            pdu.changes(),
            ["node-3-a off", "node-3-b off", "node-3-a on", "node-3-b on"]
        );
        assert_eq!(lab.bmc_record(WORKER), [""; 0]);
        assert_eq!(status["level"], 1);
        let attempts = status["attempts"].as_array().unwrap();
        let on_bmc = Vec::from_iter(attempts.iter().filter(|run| run["device"] == "bmc"));
        assert_eq!(on_bmc.len(), 2, "{status:#}");
        assert_ne!(on_bmc[0]["executor"], on_bmc[1]["executor"]);
        web.moves();
        // They go only at a new boot.
        lab.plug(WORKER);
        wait_for_taints(&lab, WORKER, &[]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn jobs_take_turns_on_a_pdu_and_go_to_the_executor_that_reaches_it() {
    let lab = Lab::exclusive();
    Pdu::serve(&lab, |pdu| {
        // Checks would steer the jobs to the right executor from the start.
        let spec = json!({"levels": [outlets(&lab, pdu)], "checks": {"enabled": false}});
        lab.apply(&resource("FencePolicy", "rack", spec).to_string());
        let (leader, follower) = leader_and_follower(&lab);
        let release =
            |name, node| Job::create(&lab, name, json!({"nodeName": node, "release": true}));

        pdu.stall(true);
        let jobs = [release("first", WORKER), release("second", follower)];
        wait::for_value_within(LONG, "one job to wait for the other", || {
            let waits = |job: &Job<'_>| {
                let status = job.status();
                (status["message"].as_str()).is_some_and(|it| it.contains("is using device"))
                    && status["attempts"].is_null()
            };
            jobs.iter().any(waits).then_some(())
        });
        pdu.stall(false);
        for job in jobs {
            let status = job.ends("Succeeded", "PoweredOn");
            assert!(text(&status["message"]).contains("already on"));
        }
        assert_eq!(pdu.changes(), [""; 0]);

        pdu.refuse(leader);
        let off = Job::create(&lab, WORKER, json!({"action": "PowerOff"}));
        assert_eq!(off.ends("Succeeded", "Fenced")["executor"], follower);
        assert!(!lab.is_on(WORKER));
        let status = release("on", WORKER).ends("Succeeded", "PoweredOn");
        assert_eq!(status["executor"], follower);
        assert_eq!(pdu.changes().len(), 4);
        wait_for_taints(&lab, WORKER, &[]);
    });
}

/// A level that lists no nodes: their names lead to their outlets and to their Secrets.
pub(super) fn outlets(lab: &Lab, pdu: &Pdu<'_>) -> Value {
    for node in NODES {
        let login = json!({"username": pdu::USER, "password": pdu::PASSWORD});
        apply_secret(lab, &format!("pdu-{node}"), login);
    }
    let devices = ["a", "b"].map(|side| {
        json!({
            "name": format!("pdu-{side}"),
            "agent": "fence_netio",
            "secretName": "pdu-{{.NodeName}}",
            "timeout": "3m",
            "parameters": {
                "ip": pdu::ADDRESS,
                "ipport": pdu.port.to_string(),
                "plug": format!("{{{{.NodeName}}}}-{side}"),
                "shell_timeout": "120",
            },
        })
    });
    json!({"devices": devices})
}
