//! Reads and watches the Node that this agent runs on.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Node, NodeCondition};
use kube::{Api, ResourceExt, runtime::watcher};
use nodebaton_proto::names;
use tokio::sync::watch::{Receiver, Sender};

use crate::{
    CallError, Clients, call,
    slim::node::SlimNode,
    watch::{self, Mirror},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OwnNode {
    pub being_fenced: bool,
    /// Only those under `nodebaton.io/`.
    pub annotations: BTreeMap<String, String>,
    pub handoffs_paused: bool,
    pub cordoned: bool,
    /// `None` while the control plane does not hear from the kubelet.
    pub ready: Option<bool>,
    pub shuts_down: bool,
}

/// The Node as last seen: `None` before the first list, and while it does not exist.
pub fn current(mirror: &mut Receiver<Mirror<OwnNode>>) -> Option<OwnNode> {
    let nodes = mirror.borrow_and_update();
    nodes.as_ref()?.values().next().cloned()
}

/// The Node as it is now.
pub async fn read(clients: &Clients, name: &str) -> Result<OwnNode, CallError> {
    let node: SlimNode = call(Api::all(clients.calls.clone()).get(name)).await?;
    Ok(OwnNode::of(&node.into()))
}

pub async fn follow(clients: Clients, name: String, mirror: Sender<Mirror<OwnNode>>) {
    let selection = watcher::Config::default().fields(&format!("metadata.name={name}"));
    let summary = |node| Some(OwnNode::of(&node));
    watch::mirror(Api::all(clients.watches), selection, summary, mirror).await;
}

impl OwnNode {
    pub fn of(node: &Node) -> Self {
        let ours = (node.annotations().iter()).filter(|(key, _)| key.starts_with("nodebaton.io/"));
        let mut taints = node.spec.iter().flat_map(|spec| &spec.taints).flatten();
        Self {
            being_fenced: taints.any(|taint| taint.key == names::FENCING_TAINT),
            annotations: ours
                .map(|(key, text)| (key.clone(), text.clone()))
                .collect(),
            handoffs_paused: [node.annotations(), node.labels()]
                .iter()
                .filter_map(|map| map.get(names::PAUSE_HANDOFFS))
                .any(|value| !value.eq_ignore_ascii_case("false")),
            cordoned: is_cordoned(node),
            ready: readiness(node).and_then(|ready| ready.status.to_lowercase().parse().ok()),
            shuts_down: shuts_down(node),
        }
    }
}

pub fn is_cordoned(node: &Node) -> bool {
    (node.spec.as_ref()).is_some_and(|spec| spec.unschedulable == Some(true))
}

/// The condition `Ready`, whatever its status.
pub(crate) fn readiness(node: &Node) -> Option<&NodeCondition> {
    (node.status.iter().flat_map(|it| &it.conditions).flatten()).find(|it| it.type_ == "Ready")
}

/// Whether its kubelet is in a graceful node shutdown. Only the condition's message says so.
pub(crate) fn shuts_down(node: &Node) -> bool {
    let message = readiness(node).and_then(|it| it.message.as_ref());
    message.is_some_and(|it| it.contains("node is shutting down"))
}
