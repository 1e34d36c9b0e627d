//! Lowering and restoring priorities in a real northbound database.

use std::fs;

use nodebaton_tests::{rig::Process, wait};

use crate::support::Node;

struct Site {
    _daemons: Vec<Process>,
    node: Node,
}

impl Site {
    /// Chassis `me` has 121 rows, with more different priorities than one transaction takes.
    fn new() -> Self {
        let node = Node::new();
        let mut daemons = vec![node.start_database("cold-start")];
        node.run("ovs-vsctl --no-wait init -- set Open_vSwitch . external_ids:system-id=me");
        daemons.extend(["nb", "sb"].map(|name| serve(&node, name, "")));
        let mut commands = String::from("ovn-nbctl lr-add r -- ha-chassis-group-add g");
        for n in 0..120 {
            commands += &format!(
                " -- lrp-add r p{n} 02:00:00:00:00:{n:02x} 10.0.{n}.1/24 \
                -- lrp-set-gateway-chassis p{n} me {} -- lrp-set-gateway-chassis p{n} peer 5",
                n / 2
            );
        }
        node.run(&format!(
            "{commands} -- ha-chassis-group-add-chassis g me 32767"
        ));
        node.run("ovn-nbctl set Gateway_Chassis $(ovn-nbctl --bare --columns=_uuid find Gateway_Chassis name=p9-me) external_ids:owner=somebody");
        Self {
            _daemons: daemons,
            node,
        }
    }

    fn rows(&self) -> String {
        self.node.run(
            "for table in Gateway_Chassis HA_Chassis; do
              ovn-nbctl --format=csv --no-headings --columns=chassis_name,priority,external_ids,_uuid list $table
            done | sort",
        )
    }

    fn count(&self, start: &str) -> usize {
        self.rows()
            .lines()
            .filter(|it| it.starts_with(start))
            .count()
    }
}

fn serve(node: &Node, name: &str, options: &str) -> Process {
    node.run(&format!(
        "ovsdb-tool create {name}.db /usr/share/ovn/ovn-{name}.ovsschema"
    ));
    let server = node.spawn(
        "",
        &format!("ovsdb-server --remote=punix:{name}.sock {options} ./{name}.db"),
    );
    let ask = format!("ovsdb-client list-dbs unix:{name}.sock || true");
    wait::until("a central database", || node.run(&ask).contains("OVN_"));
    server
}

#[test]
fn lowering_twice_keeps_the_exact_priorities_and_touches_no_other_chassis() {
    let site = Site::new();
    let before = site.rows();
    for _ in 0..2 {
        site.node.step("handoff", "gateway drain").text();
        assert_eq!((site.count("me,0,"), site.count("peer,5,{}")), (121, 120));
    }
    site.node.step("handoff", "gateway after").text();
    assert_eq!(site.rows(), before);

    site.node.step("final-stop", "gateway drain").text();
    assert_eq!(site.rows(), before);
}

#[test]
fn a_priority_that_somebody_sets_meanwhile_stays() {
    let site = Site::new();
    site.node.step("handoff", "gateway drain").text();
    site.node.run("ovn-nbctl lrp-set-gateway-chassis p8 me 900");
    site.node.step("handoff", "gateway drain").text();
    site.node.run("ovn-nbctl lrp-set-gateway-chassis p6 me 800");
    site.node.step("cold-start", "gateway restore me").text();
    assert_eq!((site.count("me,900,"), site.count("me,800,")), (1, 1));
    assert!(!site.rows().contains("nodebaton"));
}

#[test]
fn a_lost_northbound_database_stops_a_hand_off_but_no_other_start() {
    let site = Site::new();
    let (node, before) = (&site.node, site.rows());
    node.step("handoff", "gateway drain").text();
    fs::rename(node.path("nb.sock"), node.path("away")).unwrap();
    for step in ["gateway check", "gateway drain", "gateway after"] {
        node.step("handoff", step)
            .assert_failed(&["OVN_Northbound at unix:"]);
    }
    node.run("rm pod/*");
    node.step("cold-start", "gateway check").text();
    node.step("cold-start", "gateway after").text();
    let watch = node.spawn("cold-start", "nodebaton-ovs gateway watch");
    wait::until("a complaint", || watch.log().contains("not restored yet"));
    fs::rename(node.path("away"), node.path("nb.sock")).unwrap();
    wait::until("the priorities", || site.rows() == before);
}

#[test]
fn priorities_stay_low_until_the_controller_has_replaced_the_inherited_rules() {
    let site = Site::new();
    let (node, before) = (&site.node, site.rows());
    let _switch = node.start_switch("cold-start");
    node.run("ovs-vsctl add-br br-int");
    node.step("handoff", "gateway drain").text();
    node.step("handoff", "controller start -- true").text();
    node.step("handoff", "gateway after")
        .assert_failed(&["has not installed its rules"]);
    let mut after = node.spawn("handoff", "nodebaton-ovs controller after");
    wait::until("the hook to wait", || {
        after.log().contains("waiting for ovn-controller")
    });
    assert!(after.is_running());

    node.run("ovs-ofctl del-flows br-int");
    assert!(after.wait().success());
    node.step("handoff", "gateway after").text();
    assert_eq!(site.rows(), before);
}

#[test]
fn the_databases_are_reached_over_tls_and_past_a_dead_member() {
    let node = Node::new();
    node.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout tls.key -out tls.crt
        cp tls.crt ca.crt",
    );
    let port = nodebaton_tests::ports::free();
    let tls = format!("--remote=pssl:{port}:127.0.0.1 -p tls.key -c tls.crt -C ca.crt");
    let _north = serve(&node, "nb", &tls);
    node.run(
        "ovn-nbctl ha-chassis-group-add g -- ha-chassis-group-add-chassis g me 0
        ovn-nbctl set HA_Chassis $(ovn-nbctl --bare --columns=_uuid list HA_Chassis) external_ids:nodebaton-saved-priority=7",
    );
    let remotes = format!("unix:dead.sock,ssl:127.0.0.1:{port}");
    node.step(
        "cold-start",
        &format!("gateway --northbound {remotes} --tls-dir . restore me"),
    )
    .text();
    assert_eq!(
        node.run("ovn-nbctl --bare --columns=priority list HA_Chassis"),
        "7"
    );
}

#[test]
fn an_old_pod_follows_a_moved_database_and_a_dead_switch_is_not_kept_waiting() {
    let site = Site::new();
    let (node, before) = (&site.node, site.rows());
    node.step("rollback", "gateway drain").text();
    assert_eq!(site.rows(), before);

    node.run("echo unix:nb.sock >OVN_NB_DB");
    node.step(
        "handoff",
        "gateway --northbound unix:gone --settings-dir . drain",
    )
    .text();
    assert_eq!(site.count("me,0,"), 121);
}
