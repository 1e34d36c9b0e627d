//! When a control-plane node may be taken out, by a fence or for maintenance.
//!
//! Only role labels and Ready conditions are used, so the rule holds on any distribution. Where no
//! Node has such a label, as with a hosted control plane, there is nothing to protect.

use std::collections::BTreeMap;

const ETCD: &str = "node-role.kubernetes.io/etcd";
const CONTROL_PLANE: [&str; 3] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/controlplane",
    "node-role.kubernetes.io/master",
];

/// What a Node's labels say that it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Role {
    /// An API server, and an etcd member too unless some Node is labelled as one.
    pub control_plane: bool,
    /// An etcd member. K3s and RKE say so, and can keep the two roles apart.
    pub etcd: bool,
}

impl Role {
    /// Reads a Node's labels.
    pub fn of(labels: &BTreeMap<String, String>) -> Self {
        let has = |key: &str| labels.get(key).is_some_and(|value| value != "false");
        Self {
            control_plane: CONTROL_PLANE.into_iter().any(has),
            etcd: has(ETCD),
        }
    }

    /// Whether the Node is part of the control plane in either way.
    pub fn is_member(self) -> bool {
        self.control_plane || self.etcd
    }
}

/// A Node, as the rule sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Its name.
    pub name: String,
    /// Its role. Nodes with none may be left out.
    pub role: Role,
    /// Whether it is Ready, and not known to be off.
    pub live: bool,
    /// Whether the ledger has a fence or a maintenance for it.
    pub taken: bool,
}

/// Why a node must stay.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Objection {
    /// One control-plane node at a time.
    #[error(
        "the control-plane node {0} is being fenced or is in maintenance, and they go one at a time"
    )]
    Busy(String),
    /// Too few would be left.
    #[error(
        "it would leave {left} of {members} control-plane nodes, and the control plane needs {needed}"
    )]
    Quorum {
        /// Those that are live and not taken, without the target.
        left: usize,
        /// Those that share the target's role.
        members: usize,
        /// A majority of etcd's members, or one API server.
        needed: usize,
    },
}

/// Whether `target` may go: [`is_its_turn`] and [`can_be_spared`] together.
pub fn may_take(members: &[Member], target: &str) -> Result<(), Objection> {
    is_its_turn(members, target)?;
    can_be_spared(members, target)
}

/// Objects if `target` and another node that is taken are both in the control plane.
pub fn is_its_turn(members: &[Member], target: &str) -> Result<(), Objection> {
    let mut members = members.iter().filter(|node| node.role.is_member());
    let is_member = members.clone().any(|node| node.name == target);
    match members.find(|node| node.taken && node.name != target) {
        Some(other) if is_member => Err(Objection::Busy(other.name.clone())),
        _ => Ok(()),
    }
}

/// Objects if the others could not carry on without `target`. Its own readiness does not matter:
/// etcd outlives a kubelet, so skip this only for a node that is known to be off.
pub fn can_be_spared(members: &[Member], target: &str) -> Result<(), Objection> {
    let check = |is_peer: &dyn Fn(Role) -> bool, needed: fn(usize) -> usize| {
        let peers = members.iter().filter(|node| is_peer(node.role));
        let (members, is_one) = (
            peers.clone().count(),
            peers.clone().any(|node| node.name == target),
        );
        let left = peers
            .filter(|node| node.live && !node.taken && node.name != target)
            .count();
        let needed = needed(members);
        match is_one && left < needed {
            true => Err(Objection::Quorum {
                left,
                members,
                needed,
            }),
            false => Ok(()),
        }
    };
    let etcd_is_labelled = members.iter().any(|node| node.role.etcd);
    let votes = |role: Role| role.etcd || (role.control_plane && !etcd_is_labelled);
    check(&votes, |voters| voters / 2 + 1)?;
    check(&|role| role.control_plane, |_| 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One word a node: `c` and `e` are roles, `-` is down and `!` is taken. Names are positions.
    fn cluster(text: &str) -> Vec<Member> {
        let member = |(index, word): (usize, &str)| Member {
            name: index.to_string(),
            role: Role {
                control_plane: word.contains('c'),
                etcd: word.contains('e'),
            },
            live: !word.contains('-'),
            taken: word.contains('!'),
        };
        text.split(' ').enumerate().map(member).collect()
    }

    #[test]
    fn the_first_node_may_go_only_if_the_rest_can_carry_on() {
        for (nodes, may_go) in [
            ("c c c", true),
            ("c- c c", true),
            ("c c- c", false),
            // The API server answers, so one of the two silent nodes still votes.
            ("c- c- c", false),
            ("c c c c c-", true),
            ("c c c c c!", false),
            ("c c", false),
            ("c", false),
            ("w c- c! c", true),
            ("e e e c", true),
            ("e e- e c c c", false),
            ("c c e- e e", true),
            ("c c- e e e", false),
        ] {
            assert_eq!(may_take(&cluster(nodes), "0").is_ok(), may_go, "{nodes}");
        }
    }

    #[test]
    fn each_distribution_s_labels_are_read() {
        for (key, value, is_member) in [
            ("control-plane", "", true),
            ("master", "", true),
            ("controlplane", "true", true),
            ("etcd", "true", true),
            ("etcd", "false", false),
            ("worker", "", false),
        ] {
            let labels = [(format!("node-role.kubernetes.io/{key}"), value.into())].into();
            assert_eq!(Role::of(&labels).is_member(), is_member, "{key}={value}");
        }
    }
}
