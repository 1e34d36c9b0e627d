//! The agents in our own image.

use nodebaton_tests::{
    commands::feed,
    fencing::{WORKER, set_up_fencing, text},
    lab::{AGENT_NAMESPACE, Lab},
    programs,
};
use serde_json::{Value, json};

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn our_image_says_which_agents_it_cannot_run() {
    let lab = Lab::exclusive();
    let exec = ["exec", "-n", AGENT_NAMESPACE, "daemonset/nodebaton-trusted"];
    let command = ["--", "nodebaton", "fence", "agents", "-o", "json"];
    let list = lab.kubectl(&[&exec[..], &command].concat());
    let list: Value = serde_json::from_str(&list).unwrap();
    let lacking = list["cannotRun"].as_object().unwrap().keys();
    let lacking = Vec::from_iter(lacking.map(|name| name.trim_start_matches("fence_")));
    assert_eq!(
        lacking.join(" "),
        "aliyun amt azure_arm compute crosslink evacuate heuristics_ping ibm_vpc ironic kubevirt \
         mpath openstack powerman sbd scsi vmware",
        "{:#}",
        list["cannotRun"]
    );
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_bmc_that_is_reached_from_a_job_verifies_itself() {
    let lab = Lab::exclusive();
    let agents = lab.get(&["daemonset", "nodebaton-trusted", "-n", AGENT_NAMESPACE]);
    let image = text(&agents["spec"]["template"]["spec"]["containers"][0]["image"]);
    lab.upgrade_chart(&[&format!("--set=fence.jobs.images={{{image}}}")]);
    let nodes = json!({WORKER: {"parameters": {"ipport": "6233"}}});
    let device = json!({"runOn": {"image": image}, "timeout": "3m", "nodes": nodes});
    set_up_fencing(&lab, device);

    let mut check = lab.client(programs::nodebaton().get_program());
    let table = feed(check.args(["fence", "check", "-n", AGENT_NAMESPACE]), "").stdout;
    let is_verified = |row: &str| row.contains(WORKER) && row.contains(" Verified ");
    assert!(table.lines().any(is_verified), "{table}");
    assert_eq!(lab.bmc_record(WORKER), [""; 0]);
}
