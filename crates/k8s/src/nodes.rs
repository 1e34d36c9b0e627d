//! The leader's one watch of all Nodes. It serves to find and count Nodes; each is read afresh
//! before anything is done to it.

use std::{
    collections::{BTreeMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::{Api, ResourceExt, runtime::watcher};
use nodebaton_core::{
    fence::{
        facts,
        heartbeat::{
            NodeId,
            roster::{self, Assignment},
        },
        taints::{FencingTaintValue, OUT_OF_SERVICE, Taints},
    },
    maintenance::{marks::Marks, reboot_report::Reboots},
    quorum::Role,
    time::Moment,
};
use nodebaton_proto::{
    fence::identity::SystemUuid,
    names::{AGENT_ANNOTATION, FENCING_TAINT, HANDOFF_ANNOTATION},
    report::AgentReport,
};
use nodebaton_system::clock;
use tokio::sync::watch::{self, error::RecvError};

use crate::{
    Clients,
    held_back::{self, HeldBack},
    own_node::{is_cordoned, readiness, shuts_down},
    rolled_back::{self, Failure},
    slim::node::SlimNode,
    watch::Mirror,
};

/// A fifth of a second with 5,000 Nodes, and nothing to speak of with fifty.
const PAUSE_PER_NODE: Duration = Duration::from_micros(40);

/// Every Node by name. Readers are woken only when a summary changes.
pub type Nodes = watch::Receiver<Mirror<NodeSummary>>;

/// For a reader that goes through all Nodes, or asks the API server, after each change. A large
/// cluster can change a hundred times a second, so changes that follow closely share one pass.
#[derive(Default)]
pub struct Debounce {
    paused_until: Moment,
}

impl Debounce {
    /// Returns at once for a change that comes after a quiet time. Dropping the future loses none.
    pub async fn changed<T>(
        &mut self,
        nodes: &mut watch::Receiver<Mirror<T>>,
    ) -> Result<(), RecvError> {
        if clock::now() < self.paused_until {
            clock::sleep_until(Some(self.paused_until)).await;
        }
        nodes.changed().await?;
        let count = nodes.borrow().as_ref().map_or(0, BTreeMap::len);
        self.paused_until = clock::now() + PAUSE_PER_NODE * count.try_into().unwrap_or(u32::MAX);
        Ok(())
    }
}

/// Some hundred bytes, where a Node can take 50 KB. Nothing in it changes with a mere heartbeat.
#[derive(Clone, PartialEq)]
pub struct NodeSummary {
    pub facts: facts::Node,
    pub labels: Labels,
    pub role: Role,
    pub cordoned: bool,
    pub shuts_down: bool,
    /// Where its kubelet listens.
    pub kubelet: Option<SocketAddr>,
    pub maintenance: Marks,
    pub reboots: Reboots,
    /// Whether its agent reports that it can run fence agents.
    pub can_fence: bool,
    /// What its agent reports as its `apiLevel`.
    pub api_level: u32,
    pub system_uuid: Option<SystemUuid>,
    /// `None` unless its agent sends heartbeats.
    pub heartbeats: Option<Box<HeartbeatSummary>>,
    /// The failed members that its agent reports.
    pub failures: Box<[Failure]>,
    /// The pods that its agent holds back for one without a shim.
    pub held_back: Box<[HeldBack]>,
}

#[derive(Clone, PartialEq)]
pub struct HeartbeatSummary {
    pub id: NodeId,
    /// By its agent's own word.
    pub is_trusted: bool,
    pub public_key: Option<String>,
    /// The digest of the assignment that the Node has.
    pub assigned: Option<String>,
}

impl HeartbeatSummary {
    fn of(node: &Node, agent: &AgentReport) -> Option<Box<Self>> {
        let public_key = agent.heartbeats.as_ref()?.public_key.as_ref();
        let assignment = (node.annotations().get(roster::ANNOTATION))
            .and_then(|it| serde_json::from_str::<Assignment>(it).ok());
        // The node may have written either, and the leader keeps them for every node.
        let is_short = |text: &String| text.len() <= 64;
        Some(Box::new(Self {
            id: NodeId::of(&node.name_any()),
            is_trusted: agent.trusted,
            public_key: public_key.cloned().filter(is_short),
            assigned: assignment.map(|it| it.digest).filter(is_short),
        }))
    }
}

type Label = Arc<(String, String)>;

/// Sorted by key. Nodes have most labels in common, so each is stored once.
#[derive(Clone, PartialEq)]
pub struct Labels(Arc<[Label]>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        let found = self.0.binary_search_by(|label| label.0.as_str().cmp(key));
        Some(&self.0[found.ok()?].1)
    }
}

#[derive(Default)]
struct LabelPool {
    labels: HashSet<Label>,
    sweep_at: usize,
}

impl LabelPool {
    fn share(&mut self, labels: BTreeMap<String, String>) -> Labels {
        if self.labels.len() > self.sweep_at {
            self.labels.retain(|label| Arc::strong_count(label) > 1);
            self.sweep_at = 2 * self.labels.len();
        }
        let share = |label: (String, String)| {
            self.labels.get(&label).cloned().unwrap_or_else(|| {
                let label = Arc::new(label);
                self.labels.insert(label.clone());
                label
            })
        };
        Labels(labels.into_iter().map(share).collect())
    }
}

pub async fn follow(clients: &Clients, mirror: watch::Sender<Mirror<NodeSummary>>) {
    let mut pool = LabelPool::default();
    crate::watch::mirror(
        Api::all(clients.watches.clone()),
        // A page is held in memory whole.
        watcher::Config::default().page_size(100),
        move |node: SlimNode| Some(summarise(node.into(), &mut pool)),
        mirror,
    )
    .await;
}

fn summarise(node: Node, pool: &mut LabelPool) -> NodeSummary {
    let agent = node.annotations().get(AGENT_ANNOTATION);
    let agent = agent.and_then(|report| serde_json::from_str::<AgentReport>(report).ok());
    NodeSummary {
        facts: node_facts(&node),
        role: Role::of(node.labels()),
        maintenance: Marks::of(&node),
        reboots: Reboots::of(&node),
        cordoned: is_cordoned(&node),
        shuts_down: shuts_down(&node),
        kubelet: kubelet_of(&node),
        api_level: agent.as_ref().map_or(0, |agent| agent.api_level),
        system_uuid: crate::system_uuids::of(&node),
        failures: (node.annotations().get(HANDOFF_ANNOTATION))
            .map_or_else(Box::default, |it| rolled_back::failures(it)),
        heartbeats: agent
            .as_ref()
            .and_then(|agent| HeartbeatSummary::of(&node, agent)),
        held_back: held_back::reported_by(&node),
        can_fence: agent.is_some_and(|agent| agent.can_fence),
        labels: pool.share(node.metadata.labels.unwrap_or_default()),
    }
}

pub fn node_facts(node: &Node) -> facts::Node {
    let status = node.status.as_ref();
    let ready = readiness(node);
    let taints = taints_of(node);
    let ours = taints.iter().find(|taint| taint.key == FENCING_TAINT);
    facts::Node {
        uid: node.uid().unwrap_or_default(),
        created_at: (node.creation_timestamp()).map_or(Timestamp::MIN, |time| time.0),
        boot_id: (status.and_then(|status| status.node_info.as_ref()))
            .map(|info| nodebaton_proto::text::one_line(&info.boot_id, 64))
            .unwrap_or_default(),
        // A node that has yet to report is not one that has fallen silent.
        ready: ready.map_or(Some(false), |ready| match ready.status.as_str() {
            "Unknown" => None,
            status => Some(status == "True"),
        }),
        taints: Taints {
            mark: ours.and_then(|taint| FencingTaintValue::parse(taint.value.as_deref()?)),
            out_of_service: taints.iter().any(|taint| taint.key == OUT_OF_SERVICE),
        },
    }
}

pub(crate) fn taints_of(node: &Node) -> &[Taint] {
    let taints = node.spec.as_ref().and_then(|spec| spec.taints.as_deref());
    taints.unwrap_or_default()
}

fn kubelet_of(node: &Node) -> Option<SocketAddr> {
    let status = node.status.as_ref()?;
    let endpoints = status.daemon_endpoints.as_ref()?;
    let port = endpoints.kubelet_endpoint.as_ref()?.port;
    let address = ["InternalIP", "ExternalIP"].into_iter().find_map(|kind| {
        let mut addresses = status.addresses.iter().flatten();
        addresses.find(|address| address.type_ == kind)
    })?;
    let ip = address.address.parse::<IpAddr>().ok()?.to_canonical();
    // A kubelet reports what it likes. These would lead to the leader's own host or link.
    let is_local = ip.is_loopback()
        || ip.is_unspecified()
        || match ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        };
    (!is_local).then_some(SocketAddr::new(ip, port.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_kubelet_is_looked_for_only_at_an_address_that_can_be_another_host_s() {
        for (address, expected) in [
            ("192.0.2.7", Some("192.0.2.7:10250")),
            ("2001:db8::7", Some("[2001:db8::7]:10250")),
            ("127.0.0.1", None),
            ("::ffff:127.0.0.1", None),
            ("0.0.0.0", None),
            ("fe80::7", None),
            ("node.example", None),
        ] {
            let node = serde_json::from_value(serde_json::json!({"status": {
                "addresses": [{"type": "Hostname", "address": "n1"}, {"type": "InternalIP", "address": address}],
                "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
            }}));
            let found = kubelet_of(&node.unwrap()).map(|it| it.to_string());
            assert_eq!(found.as_deref(), expected, "{address}");
        }
    }

    #[tokio::test]
    async fn a_debounced_reader_sees_a_first_change_at_once_and_the_next_after_a_pause() {
        let all: BTreeMap<_, _> = (0..1000).map(|it| (it.to_string(), ())).collect();
        let (mirror, mut nodes) = watch::channel(None);
        let (mut debounce, start) = (Debounce::default(), clock::now());
        mirror.send_replace(Some(all));
        assert!(debounce.changed(&mut nodes).now_or_never().is_some());
        mirror.send_modify(|_| {});
        // As a `select!` would, whose other branch is ready first.
        if debounce.changed(&mut nodes).now_or_never().is_none() {
            debounce.changed(&mut nodes).await.unwrap();
        }
        assert!(clock::now().since(start) >= PAUSE_PER_NODE * 1000);
        assert!(!nodes.has_changed().unwrap());
    }
}
