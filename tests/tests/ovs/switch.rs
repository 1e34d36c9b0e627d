//! Saving, restoring and verifying a bridge's tables, and `flow-restore-wait`.

use std::fs;

use nix::sys::signal::Signal;
use nodebaton_tests::{ovs::sorted_tables, rig::Process};

use crate::support::Node;

struct Running {
    switch: Process,
    _database: Process,
    node: Node,
}

impl Running {
    fn with_bridge(settings: &str) -> Self {
        let node = Node::new();
        let (_database, switch) = (
            node.start_database("cold-start"),
            node.start_switch("cold-start"),
        );
        node.run(&format!(
            "ovs-vsctl add-br br0 -- set Bridge br0 external_ids:a=b {settings}"
        ));
        Self {
            switch,
            _database,
            node,
        }
    }

    fn restart(&mut self, reason: &str) {
        self.switch.end_with(Signal::SIGTERM);
        self.switch = self.node.start_switch(reason);
    }

    fn hand_over(&mut self) {
        self.node.step("handoff", "switch save").text();
        self.restart("handoff");
        assert!(self.node.has_restore_flag());
        self.node.step("handoff", "switch restore").text();
        assert!(!self.node.has_restore_flag());
    }

    fn tables(&self, version: &str) -> Vec<String> {
        sorted_tables("br0", version, |script| self.node.run(script))
    }

    fn rules(&self) -> String {
        self.node.run("ovs-ofctl --no-stats dump-flows br0")
    }
}

#[test]
fn every_kind_of_entry_survives_in_every_version_of_openflow() {
    let many = (0..3000).map(|n| format!("table=9,reg0={n},actions=output:1\n"));
    let rules = String::from_iter(many)
        + "cookie=0xfedcba9876543210,priority=65535,idle_timeout=900,hard_timeout=800,send_flow_rem,ip,actions=meter:2,goto_table:3
        table=3,tun_metadata9=7/0xf,actions=move:tun_metadata9[0..7]->reg1[0..7],group:1
        table=4,ct_state=+trk+new,tcp6,actions=ct(commit,zone=5,nat(src=fd00::1),exec(set_field:1->ct_mark))
        table=5,ip,nw_proto=2,actions=controller(userdata=01.02,pause)
        table=6,actions=learn(table=7,eth_dst=eth_src,output:in_port),write_actions(output:2)
        table=8,reg1=1,actions=conjunction(1,1/2)
        table=8,conj_id=1,actions=clone(resubmit(,9))\n";
    for (version, extras) in [
        ("OpenFlow13", ""),
        (
            "OpenFlow14",
            "ofctl add-flow table=10,importance=9,actions=drop",
        ),
        (
            "OpenFlow15",
            "ofctl add-group 'group_id=8,type=select,selection_method=hash,fields(ip_src),bucket=bucket_id:77,weight:3,output:1'",
        ),
    ] {
        let mut running = Running::with_bridge(&format!("protocols={version} fail_mode=secure"));
        fs::write(running.node.path("rules"), &rules).unwrap();
        running.node.run(&format!(
            "ofctl() {{ ovs-ofctl -O {version} $1 br0 \"$2\"; }}
            ofctl add-tlv-map '{{class=0xffff,type=1,len=4}}->tun_metadata9,{{class=0x102,type=0x80,len=8}}->tun_metadata0'
            ofctl add-meter meter=2,kbps,burst,stats,band=type=drop,rate=1000,burst_size=50
            ofctl add-meter meter=3,pktps,band=type=drop,rate=9
            for id in 2 3 4 5 6; do ofctl add-group group_id=$id,type=ff,bucket=watch_port:1,output:1; done
            ofctl add-group group_id=1,type=all,bucket=group:2,bucket=group:4,bucket=group:6
            ovs-ofctl -O {version} --bundle add-flows br0 rules
            {extras}"
        ));
        let before = running.tables(version);
        assert!(before.len() > 3020, "{before:?}");
        running.hand_over();
        let after = running.tables(version);
        let difference = before.iter().zip(&after).find(|(old, new)| old != new);
        assert_eq!(
            (difference, after.len()),
            (None, before.len()),
            "in {version}"
        );
    }
}

#[test]
fn rules_that_only_the_first_openflow_accepts_survive_beside_newer_ones() {
    let mut running = Running::with_bridge("fail_mode=secure");
    running.node.run(
        "ovs-ofctl add-flow br0 table=2,in_port=1,actions=strip_vlan,output:2
        ovs-ofctl -O OpenFlow15 add-meter br0 meter=1,pktps,band=type=drop,rate=9
        ovs-ofctl -O OpenFlow15 add-flow br0 table=2,in_port=2,actions=meter:1,goto_table:3",
    );
    let before = running.tables("OpenFlow15");
    running.hand_over();
    assert_eq!(running.tables("OpenFlow15"), before);

    running
        .node
        .run("ovs-vsctl set Bridge br0 protocols=OpenFlow15");
    let refusal = ["would not take back the rule table=2", "add OpenFlow10"];
    running
        .node
        .step("handoff", "switch save")
        .assert_failed(&refusal);
}

#[test]
fn a_bridge_gains_no_default_rule_and_one_that_has_gone_is_left_out() {
    let mut running = Running::with_bridge("-- add-br other");
    running.node.run("ovs-ofctl del-flows br0");
    running.node.step("handoff", "switch save").text();
    running.node.run("ovs-vsctl del-br other");
    running.restart("handoff");
    assert!(running.rules().contains("NORMAL"));
    running.node.step("handoff", "switch restore").text();
    assert_eq!(running.rules(), "");
}

#[test]
fn a_restore_that_loses_a_rule_fails_with_the_flag_still_set() {
    for (policy, complaint) in [("refuse", "refused a rule"), ("evict", "has 2 of 3 rules")] {
        let mut running = Running::with_bridge("fail_mode=secure");
        running.node.run(
            "for n in 1 2 3; do ovs-ofctl add-flow br0 reg0=$n,idle_timeout=900,actions=drop; done",
        );
        running.node.step("handoff", "switch save").text();
        running.restart("handoff");
        running.node.run(&format!(
            "ovs-vsctl -- --id=@t create Flow_Table flow_limit=2 overflow_policy={policy} -- set Bridge br0 flow_tables:0=@t"
        ));
        running
            .node
            .step("handoff", "switch restore")
            .assert_failed(&["\"br0\"", complaint]);
        assert!(running.node.has_restore_flag());

        // The old pod has nobody to turn to, so it goes on with what it can get.
        running.restart("rollback");
        running.node.step("rollback", "switch after").text();
        assert!(!running.node.has_restore_flag());
        assert_eq!(running.rules().lines().count(), 2);
    }
}

#[test]
fn refusals_on_several_connections_are_all_counted_and_cost_no_other_rule() {
    let mut running = Running::with_bridge("fail_mode=secure");
    let rules = (0..3000).map(|n| format!("table={},reg0={n},actions=drop\n", n % 3));
    let file = running.node.path("rules");
    fs::write(&file, String::from_iter(rules)).unwrap();
    (running.node).run(&format!("ovs-ofctl add-flows br0 {}", file.display()));
    running.node.step("handoff", "switch save").text();
    running.restart("handoff");
    running.node.run(
        "ovs-vsctl -- --id=@t create Flow_Table flow_limit=100 -- set Bridge br0 flow_tables:1=@t",
    );
    running
        .node
        .step("handoff", "switch restore")
        .assert_failed(&["(900 refusals in all)"]);
    assert_eq!(running.rules().lines().count(), 2100);
}

#[test]
fn a_database_that_stops_in_mid_restore_clears_the_flag() {
    let mut running = Running::with_bridge("");
    running.restart("handoff");
    running.switch.end_with(Signal::SIGKILL);
    assert!(running.node.has_restore_flag());
    running.node.step("final-stop", "database before").text();
    assert!(!running.node.has_restore_flag());
}

#[test]
fn the_pods_own_copy_serves_one_rollback_and_no_other_start() {
    let mut running = Running::with_bridge("fail_mode=secure");
    let rules_after = |running: &mut Running, reason| {
        running.restart(reason);
        running.node.step(reason, "switch after").text();
        assert!(!running.node.has_restore_flag());
        running.rules().lines().count()
    };
    let save = |running: &Running| {
        running.node.run("ovs-ofctl add-flow br0 actions=drop");
        running.node.step("handoff", "switch save").text();
    };
    save(&running);
    assert_eq!(rules_after(&mut running, "rollback"), 1);
    assert_eq!(rules_after(&mut running, "rollback"), 0);
    save(&running);
    assert_eq!(rules_after(&mut running, "cold-start"), 0);
    save(&running);
    running.node.step("abort", "switch after").text();
    assert_eq!(rules_after(&mut running, "rollback"), 0);
}

#[test]
fn what_cannot_be_saved_or_read_is_refused() {
    let mut running = Running::with_bridge("protocols=OpenFlow10");
    let node = &running.node;
    node.step("handoff", "switch save")
        .assert_failed(&["\"br0\"", "add OpenFlow13"]);
    fs::write(node.path("state"), "table=0 actions=drop\n").unwrap();
    node.step("handoff", "switch restore")
        .assert_failed(&["not in a format"]);
    running.switch.end_with(Signal::SIGKILL);
    node.step("rollback", "switch save")
        .assert_failed(&["ovs-vswitchd does not answer"]);
}
