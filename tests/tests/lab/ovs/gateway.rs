//! Two gateway chassis, and on a third node two machines that reach an outside host through them.

use std::{fs, net::Ipv4Addr, time::Duration};

use nodebaton_tests::{
    lab::{Lab, NODES, node_address},
    ovs::{self, Central, Example, Host, POD_LIMIT, Probes, Switch},
    wait,
};

use super::{CRASH, INTERVAL};

/// Router 1 has Gateway_Chassis and router 2 an HA_Chassis_Group. Router 3 has no gateway but node-1,
/// and for router 4 node-1 is the standby.
const GATEWAYS: &str = "
    lrp-set-gateway-chassis out1 node-1 20 -- lrp-set-gateway-chassis out1 node-2 10
    -- ha-chassis-group-add group -- ha-chassis-group-add-chassis group node-1 32767
    -- ha-chassis-group-add-chassis group node-2 1
    -- lrp-set-gateway-chassis out3 node-1 7
    -- lrp-set-gateway-chassis out4 node-1 3 -- lrp-set-gateway-chassis out4 node-2 4";
const OUTSIDE: Ipv4Addr = Ipv4Addr::new(172, 17, 0, 100);

struct Site<'a> {
    probes: [Probes; 2],
    central: Central<'a>,
    /// The rows of both tables, as they were made.
    priorities: String,
    examples: [Example<'a>; 3],
    switches: [Switch<'a>; 3],
}

impl<'a> Site<'a> {
    fn new(lab: &'a Lab) -> Self {
        let switches = NODES.map(|node| Switch::on(lab, node));
        ovs::load_image(lab);
        let central = Central::deploy(lab);
        let examples = NODES.map(|node| {
            let mut example = Example::new(lab, node);
            example.edit("\"$NODE_IP\"", "172.16.0.${NODE_NAME#node-}");
            example.edit(
                "gateway drain\n",
                "gateway drain\n            - --hook-timeout=2m\n",
            );
            example.release("v1", &[]);
            example
        });
        central.await_ready();
        add_routers(&central);
        for (index, (example, switch)) in examples.iter().zip(&switches).enumerate() {
            example.await_serving("v1");
            add_underlay(switch, index);
        }
        let outside = switches[2].add_host("outside", "br-phy", OUTSIDE);
        let probes = [1, 2].map(|n| {
            let name = format!("vm{n}");
            let machine = switches[2].add_host(&name, "br-int", machine_address(n));
            switches[2].run(&format!("ip -n {name} route add default via 10.0.{n}.1"));
            Probes::start(&machine, &outside, 9000 + u16::from(n), INTERVAL)
        });
        Self {
            priorities: priorities(&central),
            probes,
            central,
            examples,
            switches,
        }
    }

    /// The chassis of the four routers' gateway ports.
    fn places(&self) -> Vec<String> {
        let chassis = self
            .central
            .south("--format=csv --columns=_uuid,name list Chassis");
        let bindings = (self.central).south(
            "--format=csv --no-headings --columns=logical_port,chassis find Port_Binding type=chassisredirect",
        );
        let mut bindings = Vec::from_iter(bindings.lines());
        bindings.sort_unstable();
        let name = |binding: &&str| {
            let uuid = binding.split_once(',')?.1;
            (chassis.lines()).find_map(|it| it.strip_prefix(uuid)?.strip_prefix(','))
        };
        (bindings.iter().map(|it| name(it).unwrap_or("none").into())).collect()
    }

    #[track_caller]
    fn assert_traffic(&self, when: &str) {
        for probes in &self.probes {
            probes.await_passing(when);
        }
    }

    #[track_caller]
    fn assert_as_at_first(&self, when: &str) {
        wait::for_value_within(POD_LIMIT, &format!("the priorities {when}"), || {
            (priorities(&self.central) == self.priorities).then_some(())
        });
        let states =
            "ovs-vsctl --columns=bfd_status find Interface type=geneve | grep -c ' state=up'";
        wait::until(&format!("the tunnels and gateways {when}"), || {
            self.switches[0].try_run(states).as_deref() == Ok("2")
                && self.places() == ["node-1", "node-1", "node-1", "node-2"]
        });
        self.assert_traffic(when);
    }

    fn lowered(&self) -> usize {
        let rows = priorities(&self.central);
        let is_lowered =
            |row: &&str| row.starts_with("node-1,0,") && row.contains("saved-priority");
        rows.lines().filter(is_lowered).count()
    }
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn gateways_move_before_the_switch_stops_and_come_back_after_an_upgrade_and_a_rollback() {
    let lab = Lab::exclusive();
    let site = Site::new(&lab);
    let (example, switch) = (&site.examples[0], &site.switches[0]);
    site.assert_as_at_first("at first");

    // While northd is paused, no gateway can move.
    site.central.northd("pause");
    let daemons = || ["ovs-vswitchd", "ovn-controller"].map(|it| switch.processes(it));
    let before = daemons();
    example.release("v2", &[]);
    wait::for_value_within(POD_LIMIT, "every priority to be lowered", || {
        (site.lowered() == 4).then_some(())
    });
    wait::throughout(Duration::from_secs(2), "the old daemons run", || {
        daemons() == before
    });
    site.assert_traffic("while the hand-off waits");
    site.central.northd("resume");
    example.await_serving("v2");
    assert_eq!(
        priorities(&site.central),
        site.priorities,
        "though the pod is Ready"
    );
    example.await_only("v2");
    site.assert_as_at_first("after an upgrade");

    example.release("v3", &[("ovn-controller", CRASH)]);
    example.await_rollback("v3", "v2");
    let log = example.log("v2", "gateway");
    assert!(
        log.contains("waiting for 2 ports") && log.contains("1 ports stay"),
        "{log}"
    );
    site.assert_as_at_first("after a rollback");
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn priorities_come_back_after_a_power_cut_and_the_last_gateway_is_not_held_up() {
    let lab = Lab::exclusive();
    let site = Site::new(&lab);
    let (example, switch) = (&site.examples[0], &site.switches[0]);
    site.assert_as_at_first("at first");

    let mended = format!("{}.mended", lab.namespace());
    let hang = format!(
        "#!/bin/sh\n[ -e /srv/{mended} ] || exec sleep 3601\nexec /usr/sbin/ovs-vswitchd \"$@\"\n"
    );
    example.release("v2", &[("ovs-vswitchd", &hang)]);
    wait::for_value_within(POD_LIMIT, "the new switch", || {
        switch.processes("sleep 3601").pop()
    });
    assert_eq!(site.places(), ["node-2", "node-2", "node-1", "node-2"]);
    site.assert_traffic("while node-1 has no switch");
    assert!(switch.has_restore_flag());
    lab.power_off("node-1");
    assert_eq!(site.lowered(), 4);

    // Were node-1 not lowered, it would look like a chassis to wait for.
    site.central.north("lrp-set-gateway-chassis out4 node-1 3");
    let states = "ovs-vsctl --columns=bfd_status find Interface type=geneve | grep -c ' state=up'";
    wait::until("node-2 to miss node-1", || {
        site.switches[1].try_run(states).as_deref() == Ok("1")
    });
    site.examples[1].release("v2", &[]);
    site.examples[1].await_serving("v2");
    site.assert_traffic("through the upgraded last gateway");

    fs::write(lab.shared_directory().join(mended), "").unwrap();
    lab.power_on("node-1");
    wait::for_value_within(POD_LIMIT, "the switch to start", || {
        switch.try_run("ip link show br-phy").ok()
    });
    add_underlay(switch, 0);
    site.assert_as_at_first("after a power cut");
    assert!(!switch.has_restore_flag());
}

fn machine_address(router: u8) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, router, 2)
}

fn add_routers(central: &Central<'_>) {
    let mut commands = String::from(
        "ls-add outside -- lsp-add outside wire -- lsp-set-type wire localnet
        -- lsp-set-addresses wire unknown -- lsp-set-options wire network_name=physical",
    );
    for n in 1..=4 {
        let (address, mac) = (machine_address(n), Host::mac(machine_address(n)));
        commands += &format!(
            " -- lr-add router{n} -- ls-add inside{n} -- lsp-add inside{n} vm{n}
            -- set Logical_Switch_Port vm{n} addresses=\"{mac}\\u0020{address}\""
        );
        for (port, switch, mac, network) in [
            (
                format!("in{n}"),
                format!("inside{n}"),
                1,
                format!("10.0.{n}.1"),
            ),
            (
                format!("out{n}"),
                "outside".into(),
                2,
                format!("172.17.0.{n}"),
            ),
        ] {
            commands += &format!(
                " -- lrp-add router{n} {port} 02:01:00:00:0{mac}:0{n} {network}/24
                -- lsp-add {switch} to-{port} -- lsp-set-type to-{port} router
                -- lsp-set-addresses to-{port} router -- lsp-set-options to-{port} router-port={port}"
            );
        }
    }
    central.north(&format!("{commands} -- {GATEWAYS}"));
    let group = central.north("--bare --columns=_uuid list HA_Chassis_Group");
    central.north(&format!(
        "set Logical_Router_Port out2 ha_chassis_group={group}"
    ));
}

/// The userspace datapath sends tunnels through a bridge that has the address. That bridge gets a
/// network of its own, since taking the node's cable would cut off the kubelet.
fn add_underlay(switch: &Switch<'_>, index: usize) {
    let peers = NODES
        .iter()
        .enumerate()
        .filter(|(other, _)| *other != index);
    let peers = Vec::from_iter(peers.map(|(_, node)| node_address(node).to_string())).join(" ");
    switch.run(&format!(
        "ip link add underlay arp off up type vxlan id 1 dstport 4790 nolearning
        for peer in {peers}; do bridge fdb append 00:00:00:00:00:00 dev underlay dst $peer; done
        ovs-vsctl --may-exist add-br br-phy -- set Bridge br-phy datapath_type=netdev \
          -- --may-exist add-port br-phy underlay
        ip address add 172.16.0.{}/24 dev br-phy
        ip link set br-phy up",
        index + 1
    ));
    if index < 2 {
        switch.run("ovs-vsctl set Open_vSwitch . external_ids:ovn-bridge-mappings=physical:br-phy");
    }
}

fn priorities(central: &Central<'_>) -> String {
    let list = "--columns=chassis_name,priority,external_ids,_uuid list";
    let rows = central.north(&format!(
        "--format=csv --no-headings -- {list} Gateway_Chassis -- {list} HA_Chassis"
    ));
    let mut rows = Vec::from_iter(rows.lines());
    rows.sort_unstable();
    rows.join("\n")
}
