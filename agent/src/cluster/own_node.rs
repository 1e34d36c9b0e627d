//! What the agent knows of its own Node.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Node;
use kube::{Api, runtime::watcher};
use nodebaton_proto::names;
use tokio::sync::watch::{Receiver, Sender};

use super::{
    Clients,
    watch::{self, Mirror},
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct OwnNode {
    pub(crate) being_fenced: bool,
    /// Only those under `nodebaton.io/`.
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) handoffs_paused: bool,
}

/// The Node as last seen: `None` before the first list, and while it does not exist.
pub(crate) fn current(mirror: &mut Receiver<Mirror<OwnNode>>) -> Option<OwnNode> {
    let nodes = mirror.borrow_and_update();
    nodes.as_ref()?.values().next().cloned()
}

pub(crate) async fn follow(clients: Clients, name: String, mirror: Sender<Mirror<OwnNode>>) {
    let selection = watcher::Config::default().fields(&format!("metadata.name={name}"));
    let summary = |node| Some(summarise(node));
    watch::mirror(Api::all(clients.watches), selection, summary, mirror).await;
}

fn summarise(node: Node) -> OwnNode {
    let mut annotations = node.metadata.annotations.unwrap_or_default();
    annotations.retain(|key, _| key.starts_with("nodebaton.io/"));
    let labels = node.metadata.labels.unwrap_or_default();
    let taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
    OwnNode {
        being_fenced: taints.iter().any(|taint| taint.key == names::FENCING_TAINT),
        handoffs_paused: [&annotations, &labels]
            .iter()
            .filter_map(|map| map.get(names::PAUSE_HANDOFFS))
            .any(|value| !value.eq_ignore_ascii_case("false")),
        annotations,
    }
}
