//! A node's Open vSwitch, as its administrator sees it, whoever runs the daemons.

use std::{fmt::Write as _, fs, net::Ipv4Addr, thread};

use super::Host;
use crate::lab::Lab;

/// The only UDP port that [`Switch::add_bridge`] forwards.
pub const RULES_PORT: u16 = 9000;

/// Dropping it ends the test's pods, and removes what they and the test have made on the node.
pub struct Switch<'a> {
    lab: &'a Lab,
    node: &'static str,
    /// The node's interfaces at the start.
    links: String,
}

impl<'a> Switch<'a> {
    pub fn on(lab: &'a Lab, node: &'static str) -> Self {
        let links = lab.on_node(
            node,
            &["sh", "-c", "ip -br link | cut -d' ' -f1 | cut -d@ -f1"],
        );
        Self { lab, node, links }
    }

    /// Runs shell lines on the node, and stops at the first that fails.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.lab.on_node(self.node, &["sh", "-ec", script])
    }

    pub fn try_run(&self, script: &str) -> Result<String, String> {
        self.lab.try_on_node(self.node, &["sh", "-ec", script])
    }

    /// Plugs a host into a bridge. Its MAC address ends as its address in a /24 does.
    pub fn add_host(&self, name: &str, bridge: &str, address: Ipv4Addr) -> Host {
        // The userspace datapath would forward a checksum that was left to the hardware as it is.
        self.run(&format!(
            "ip netns add {name}
            ip link add {name} up type veth peer name eth0 address {} netns {name}
            ip netns exec {name} ethtool --offload eth0 tx off
            ip -n {name} address add {address}/24 dev eth0
            ip -n {name} link set eth0 up
            ovs-vsctl add-port {bridge} {name} -- set Interface {name} external_ids:iface-id={name}",
            Host::mac(address)
        ));
        let pid = |file: &str| fs::read_to_string(self.lab.directory().join(file)).unwrap();
        let (hub, init) = (pid("hub.pid"), pid(&format!("{}/init.pid", self.node)));
        let (hub, init) = (hub.trim(), init.trim());
        let network = format!("/proc/{hub}/root/proc/{init}/root/run/netns/{name}");
        Host::new(&network, address)
    }

    /// Makes `br0` with two hosts and this many rules. The first host reaches [`RULES_PORT`] of the
    /// second, through a rule that comes last in any dump.
    pub fn add_bridge(&self, fail_mode: &str, rules: u16) -> (Host, Host) {
        let (from, to) = (Ipv4Addr::new(10, 9, 0, 1), Ipv4Addr::new(10, 9, 0, 2));
        self.run(&format!(
            "ovs-vsctl add-br br0 -- set Bridge br0 datapath_type=netdev fail_mode={fail_mode}"
        ));
        let hosts = (
            self.add_host("left", "br0", from),
            self.add_host("right", "br0", to),
        );
        let mut text = String::from("table=0,udp,actions=resubmit(,1),resubmit(,2)\n");
        for [high, low] in (2..rules).map(u16::to_be_bytes) {
            writeln!(
                text,
                "table=1,ip,nw_dst=10.1.{high}.{low},actions=output:left"
            )
            .unwrap();
        }
        writeln!(text, "table=2,udp,tp_dst={RULES_PORT},actions=output:right").unwrap();
        let file = format!("{}.rules", self.lab.namespace());
        fs::write(self.lab.shared_directory().join(&file), text).unwrap();
        self.run(&format!(
            "ip -n left neighbour add {to} lladdr {} dev eth0
            ovs-ofctl -O OpenFlow15 --bundle replace-flows br0 /srv/{file}",
            Host::mac(to)
        ));
        hosts
    }

    /// Everything that `br0` holds in memory, as sorted lines.
    #[track_caller]
    pub fn tables(&self) -> Vec<String> {
        sorted_tables("br0", "OpenFlow15", |script| self.run(script))
    }

    /// Reads the file, so that it needs no daemon.
    #[track_caller]
    pub fn has_restore_flag(&self) -> bool {
        let select =
            r#"{"op":"select","table":"Open_vSwitch","where":[],"columns":["other_config"]}"#;
        let query =
            format!("ovsdb-tool query /var/lib/openvswitch/conf.db '[\"Open_vSwitch\",{select}]'");
        self.run(&query).contains("flow-restore-wait")
    }

    /// The ids of the node's processes whose command line starts with `words`.
    pub fn processes(&self, words: &str) -> Vec<u32> {
        let all = self.lab.processes(self.node).into_iter();
        (all.filter_map(|(pid, it)| it.trim_start().starts_with(words).then_some(pid))).collect()
    }
}

impl Drop for Switch<'_> {
    fn drop(&mut self) {
        // The lab prints the pods' logs of a test that has failed, so they must stay until then.
        if !thread::panicking() {
            self.lab
                .kubectl(&["delete", "daemonsets", "--all", "--wait=false"]);
            self.lab
                .kubectl(&["delete", "pods", "--all", "--timeout=120s"]);
        }
        let _ = self.try_run(&format!(
            "for link in $(ip -br link | cut -d' ' -f1 | cut -d@ -f1 | grep -vxF '{}' | grep -v '^veth'); do
              ip link delete $link || true
            done
            for host in $(ip netns list | cut -d' ' -f1 | grep -v '^cni-'); do ip netns delete $host; done
            rm -rf /var/lib/openvswitch /run/openvswitch",
            self.links
        ));
    }
}

/// What `ovs-ofctl` says of a bridge's rules, groups, meters and TLV map, when `run` runs it.
pub fn sorted_tables(bridge: &str, version: &str, run: impl Fn(&str) -> String) -> Vec<String> {
    let dumps = run(&format!(
        "for dump in '--no-stats dump-flows' dump-groups dump-meters dump-tlv-map; do
          ovs-ofctl -O {version} $dump {bridge}
        done"
    ));
    let entries = dumps
        .lines()
        .filter(|it| !it.is_empty() && !it.contains("(xid="));
    let mut lines = Vec::from_iter(entries.map(String::from));
    lines.sort();
    lines
}
