//! The agents in our own image.

use nodebaton_tests::lab::{AGENT_NAMESPACE, Lab};
use serde_json::Value;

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
