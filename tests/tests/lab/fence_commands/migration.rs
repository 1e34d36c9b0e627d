//! Moving from FAR, by the steps in the docs: `fence import`, `fence check`, and a first fence.

use nodebaton_tests::{
    commands::feed,
    fencing::{PASSWORD, WORKER, Workload},
    lab::{AGENT_NAMESPACE, Lab, NODES},
    wait,
};
use serde_json::{Value, json};

use super::{Installed, assert_exits, fence, row};

const FAR_KIND: &[&str] =
    &["crd/fenceagentsremediationtemplates.fence-agents-remediation.medik8s.io"];

fn far_objects() -> String {
    let secret = |name, data| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data});
    let template = json!({
        "apiVersion": "fence-agents-remediation.medik8s.io/v1alpha1",
        "kind": "FenceAgentsRemediationTemplate",
        "metadata": {"name": "rack"},
        "spec": {"template": {"spec": {
            "agent": "fence_ipmilan",
            "sharedparameters": {"--ip": "10.77.0.1", "--lanplus": "", "-C": "3", "--power-wait": "0"},
            "nodeparameters": {"--ipport": {"node-1": "6231", "node-2": "6232", "node-3": "6233"}},
            "sharedSecretName": "login",
            "nodeSecretNames": {WORKER: "worker"},
        }}},
    });
    let objects = [
        template,
        secret(
            "login",
            json!({"--username": "admin", "--password": PASSWORD}),
        ),
        secret("worker", json!({"--password": "outdated"})),
    ];
    json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn an_imported_template_is_checked_mended_and_fences_a_node() {
    let lab = Lab::exclusive();
    let import = || {
        fence(
            &lab,
            &[
                "import",
                "--from-namespace",
                lab.namespace(),
                "--show-secrets",
            ],
        )
    };
    import().assert_refused(&["does not know the kind"]);
    fence(&lab, &["check"]).assert_refused(&["no FencePolicy"]);
    let _kind = Installed::new(&lab, include_str!("migration.yaml"), FAR_KIND);
    wait::until("FAR's objects to be taken", || {
        lab.try_apply(&far_objects()).is_ok()
    });

    let imported = import().text();
    // An administrator who has no fence agents borrows those of a pod.
    let mut in_a_pod = lab.client("kubectl");
    in_a_pod.args([
        "exec",
        "-i",
        "-n",
        AGENT_NAMESPACE,
        "daemonset/nodebaton-trusted",
        "--",
    ]);
    in_a_pod.args(["nodebaton", "fence", "import", "--show-secrets"]);
    assert_eq!(feed(&mut in_a_pod, far_objects()).text(), imported);
    lab.apply(&imported);
    let web = Workload::start(&lab, "web", WORKER, json!({}));

    let table = assert_exits(fence(&lab, &["check"]), 1, &[]);
    assert!(!table.contains("outdated"), "{table}");
    let of_worker = row(&table, "Failed");
    assert_eq!(of_worker[..3], [WORKER, "rack", "far"]);
    assert_eq!(row(&table, "On")[0], "node-1");
    assert_exits(
        fence(&lab, &["check", "node-2", "--cached"]),
        0,
        &["node-2"],
    );

    let secret = ["secret", "nodebaton-rack.node-3", "-n", AGENT_NAMESPACE];
    lab.patch(&secret, &json!({"stringData": {"password": PASSWORD}}));
    let report = fence(&lab, &["check", "-o", "json"]).json();
    for node in NODES {
        let is_on = |it: &Value| it["node"] == node && it["result"] == "On";
        assert!(
            report["checks"].as_array().unwrap().iter().any(is_on),
            "{report:#}"
        );
    }

    assert_exits(fence(&lab, &["node", WORKER, "--yes"]), 0, &["Fenced: "]);
    assert_eq!(lab.bmc_record(WORKER), ["off", "on"]);
    web.moves();
}
