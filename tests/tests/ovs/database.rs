//! Converting the database, and going back.

use std::fs;

use nix::sys::signal::Signal;
use nodebaton_tests::ovs::{SCHEMA, newer_schema};
use serde_json::{Value, json};

use crate::support::Node;

/// A node whose first release has configured a bridge, and has handed its database over.
fn handed_over() -> Node {
    let node = Node::new();
    let mut database = node.start_database("cold-start");
    node.run("ovs-vsctl --no-wait init -- add-br br0 -- set Bridge br0 stp_enable=true");
    node.step("handoff", "database copy").text();
    database.end_with(Signal::SIGTERM);
    node
}

fn use_schema(node: &Node, change: impl FnOnce(&mut Value)) {
    let mut schema = serde_json::from_str(&newer_schema()).unwrap();
    change(&mut schema);
    fs::write(node.path("vswitch.ovsschema"), schema.to_string()).unwrap();
}

/// Runs the second release in a pod of its own, then the first again, and returns its bridges.
fn upgrade_and_go_back(node: &Node, meanwhile: &str, reason: &str) -> String {
    node.run("mv pod old-pod; mkdir pod");
    node.step("handoff", "database check").text();
    let mut database = node.start_database("handoff");
    assert_eq!(node.run("ovsdb-tool db-version conf.db"), "99.0.0");
    node.run(meanwhile);
    database.end_with(Signal::SIGKILL);

    node.run(&format!("rm -r pod; mv old-pod pod; cp {SCHEMA} ."));
    node.step(reason, "database check").text();
    let _database = node.start_database(reason);
    assert_eq!(
        node.run("ovsdb-tool needs-conversion conf.db vswitch.ovsschema; ls pod"),
        "no"
    );
    node.run("ovs-vsctl --format=csv --no-headings --columns=name,stp_enable list Bridge | sort")
}

#[test]
fn a_rollback_keeps_what_was_configured_under_the_newer_schema() {
    let node = handed_over();
    use_schema(&node, |_| {});
    let bridges = upgrade_and_go_back(&node, "ovs-vsctl --no-wait add-br br1", "rollback");
    assert_eq!(bridges, "br0,true\nbr1,false");
}

#[test]
fn a_rollback_uses_the_copy_when_converting_back_would_lose_data_or_fails() {
    let node = handed_over();
    use_schema(&node, |schema| {
        let columns = schema["tables"]["Bridge"]["columns"].as_object_mut();
        columns.unwrap().remove("stp_enable");
    });
    assert_eq!(upgrade_and_go_back(&node, "true", "rollback"), "br0,true");

    let node = handed_over();
    use_schema(&node, |_| {});
    assert_eq!(
        upgrade_and_go_back(&node, "echo junk >conf.db", "cold-start"),
        "br0,true"
    );
}

#[test]
fn a_database_that_does_not_fit_or_is_damaged_is_refused_and_left_alone() {
    let node = handed_over();
    use_schema(&node, |schema| {
        schema["tables"]["Bridge"]["columns"]["name"] = json!({"type": "integer"});
    });
    node.run("rm pod/conf.db");
    for complaint in ["does not fit", "mend it or move it away"] {
        let before = fs::read(node.path("conf.db")).unwrap();
        node.step("handoff", "database check")
            .assert_failed(&[complaint]);
        node.step("cold-start", "database start -- true")
            .assert_failed(&[complaint]);
        assert!(fs::read(node.path("conf.db")).unwrap() == before);
        fs::write(node.path("conf.db"), "junk\n").unwrap();
    }
}

#[test]
fn a_conversion_that_would_drop_rows_in_silence_is_refused() {
    let node = handed_over();
    let mut database = node.start_database("cold-start");
    node.run("ovs-vsctl --no-wait add-br br1");
    let refused = node.step("cold-start", "database start -- true");
    refused.assert_failed(&["another ovsdb-server is running"]);
    database.end_with(Signal::SIGTERM);
    use_schema(&node, |schema| {
        schema["tables"]["Bridge"]["maxRows"] = 1.into()
    });
    node.step("handoff", "database check")
        .assert_failed(&["does not fit"]);
}

#[test]
fn a_cold_start_converts_a_torn_log_and_keeps_a_backup_if_it_drops_a_column() {
    let node = handed_over();
    node.run("rm pod/conf.db; printf 'OVSDB JSON 90 abc\\n{\"Bri' >>conf.db; cp conf.db torn");
    use_schema(&node, |schema| {
        let columns = schema["tables"]["Bridge"]["columns"].as_object_mut();
        columns.unwrap().remove("stp_enable");
    });
    let _database = node.start_database("cold-start");
    assert_eq!(
        node.run("cmp torn conf.db.backup-*; ovs-vsctl list-br"),
        "br0"
    );
}
