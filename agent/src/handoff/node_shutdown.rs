//! Reports on pods in their kubelet's place, during and after a graceful node shutdown.
//!
//! The kubelet would report each pod as ended. The chart's admission policy holds that report back for
//! a pod with [`KEEP_THROUGH_SHUTDOWN`], whose successor would be of a bad release, and for a new pod
//! with the shim. So an agent must say that such a pod is not Ready, and when the report may pass.
//! Both the node's own agent and the leader do that, since either may be gone.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
};
use nodebaton_k8s::{
    Backoff, CallError, call, list,
    nodes::{Debounce, Nodes},
    own_node,
    owner::daemon_set_of,
    shims,
    watch::Mirror,
};
use nodebaton_proto::names::KEEP_THROUGH_SHUTDOWN;
use serde_json::{Value, json};
use tokio::{sync::watch::Receiver, time::sleep};

use super::{Link, pods::LocalPod};

/// So the loss of a whole rack does not add a burst of reads to its fencing.
const DELAY_PER_NODE: Duration = Duration::from_millis(100);
/// The kubelet may tell the agent to stop before the Node shows why.
const STOP_DELAY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
enum NodeState {
    ShuttingDown,
    /// Kubernetes marks a silent node's pods as not Ready only if the node was Ready before.
    Silent,
    /// A kubelet that has stopped or rejected a pod never runs it again, so the pod must now be replaced.
    /// One that has started anew overwrites the mark, and keeps the pod.
    Ready,
}

impl NodeState {
    fn of(ready: Option<bool>, shuts_down: bool) -> Option<Self> {
        match ready {
            Some(true) => Some(Self::Ready),
            Some(false) => shuts_down.then_some(Self::ShuttingDown),
            None => Some(Self::Silent),
        }
    }

    /// For a pod's condition `Ready`, where the chart's policies read it.
    fn reason(self) -> &'static str {
        match self {
            Self::ShuttingDown => "NodeShutdown",
            Self::Silent => "NodeNotReady",
            Self::Ready => "NodeReadyAgain",
        }
    }

    fn must_mark(self, pod: &Pod) -> bool {
        let mut conditions = pod.status.iter().flat_map(|it| &it.conditions).flatten();
        let Some(ready) = conditions.find(|it| it.type_ == "Ready") else {
            let has_shim = pod.spec.as_ref().is_some_and(shims::is_mentioned);
            return self == Self::Ready && has_shim && daemon_set_of(pod).is_some();
        };
        is_kept(pod)
            && ready.reason.as_deref() != Some(self.reason())
            && match self {
                Self::ShuttingDown => true,
                Self::Silent => ready.status == "True",
                Self::Ready => ready.status != "True",
            }
    }
}

pub(super) fn is_kept(pod: &Pod) -> bool {
    pod.annotations().contains_key(KEEP_THROUGH_SHUTDOWN)
}

/// Ends when the agent is told to stop.
pub(super) fn follow_own_node(
    link: &Link,
    mut pods: Receiver<Mirror<LocalPod>>,
) -> impl Future<Output = ()> + use<> {
    let (client, name) = (link.clients.calls.clone(), link.node_name.clone());
    let (mut node, stop, last_pods) = (link.node.clone(), link.shutdown.clone(), pods.clone());
    let has_kept = |pods: &Mirror<LocalPod>| pods.iter().flatten().any(|(_, it)| it.is_kept);
    let follow = async move {
        let (mut done, mut backoff) = (None, Backoff::default());
        loop {
            let state = own_node::current(&mut node)
                .and_then(|it| NodeState::of(it.ready, it.shuts_down))
                .filter(|_| has_kept(&pods.borrow_and_update()));
            if let Some(state) = state.filter(|_| state != done)
                && !mark_pods(&client, &name, state, is_kept).await
            {
                backoff.wait().await;
                continue;
            }
            done = state;
            backoff.reset();
            tokio::select! {
                Ok(()) = node.changed() => {}
                Ok(()) = pods.changed() => {}
                else => return,
            }
        }
    };
    let stopped = async move {
        stop.cancelled().await;
        if has_kept(&last_pods.borrow()) {
            sleep(STOP_DELAY).await;
        }
    };
    async {
        tokio::select! { () = follow => {}, () = stopped => {} }
    }
}

pub(super) async fn follow_all_nodes(client: &Client, mut nodes: Nodes) {
    let (mut debounce, mut backoff) = (Debounce::default(), Backoff::default());
    // By node, the state for which its pods were marked.
    let mut done = BTreeMap::new();
    // The nodes that have not been Ready since a shutdown. The pods of no other Ready node are read.
    let mut shut_down = BTreeSet::new();
    loop {
        let (mut states, earlier) = (BTreeMap::new(), std::mem::take(&mut shut_down));
        for (name, node) in nodes.borrow_and_update().iter().flatten() {
            let state = NodeState::of(node.facts.ready, node.shuts_down);
            if state == Some(NodeState::ShuttingDown) || earlier.contains(name) {
                shut_down.insert(name.clone());
            }
            let state = state.filter(|it| *it != NodeState::Ready || shut_down.contains(name));
            states.extend(state.map(|it| (name.clone(), it)));
        }
        done.retain(|name, _| states.contains_key(name));
        for (node, state) in &states {
            if done.get(node) != Some(state) {
                if mark_pods(client, node, *state, |_| true).await {
                    done.insert(node.clone(), *state);
                }
                sleep(DELAY_PER_NODE).await;
            }
        }
        shut_down.retain(|name| done.get(name) != Some(&NodeState::Ready));
        if done != states {
            backoff.wait().await;
        } else if debounce.changed(&mut nodes).await.is_ok() {
            backoff.reset();
        } else {
            return;
        }
    }
}

/// False if it must be tried again.
async fn mark_pods(
    client: &Client,
    node: &str,
    state: NodeState,
    may_change: fn(&Pod) -> bool,
) -> bool {
    let pick = |pod| (may_change(&pod) && state.must_mark(&pod)).then_some(pod.metadata);
    let mark_all = async {
        let mut result = Ok(());
        for pod in list::pods_on(client, node, pick).await? {
            let now = format!("{:.0}", jiff::Timestamp::now());
            let unready = json!({"type": "Ready", "status": "False", "reason": state.reason(), "lastTransitionTime": now});
            // The kubelet may have reported since.
            let patch = json!({"metadata": {"resourceVersion": pod.resource_version}, "status": {"conditions": [unready]}});
            let api = Api::namespaced(client.clone(), &pod.namespace.unwrap_or_default());
            result = result.and(patch_pod(&api, &pod.name.unwrap_or_default(), patch).await);
        }
        result
    };
    let result = mark_all.await;
    if let Some(error) = result.as_ref().err().filter(|it| !it.is_outdated()) {
        tracing::warn!(node, %error, "cannot mark the pods that a shutdown stops; retrying");
    }
    result.is_ok()
}

/// Annotations go through the status too, so that the agent needs no right that could change a pod's image.
pub(super) async fn patch_pod(api: &Api<Pod>, name: &str, patch: Value) -> Result<(), CallError> {
    let (options, patch) = (PatchParams::default(), Patch::Strategic(patch));
    match call(api.patch_status(name, &options, &patch)).await {
        Err(CallError::Refused(status)) if status.code == 404 => Ok(()),
        result => result.map(drop),
    }
}

#[cfg(test)]
mod tests {
    use super::{NodeState::*, *};

    fn pod(program: &str, is_kept: bool, ready: Option<&str>) -> Pod {
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "web", "uid": "1", "controller": true});
        let annotations = is_kept.then(|| json!({KEEP_THROUGH_SHUTDOWN: "true"}));
        let conditions = ready.map(|it| [json!({"type": "Ready", "status": it})]);
        serde_json::from_value(json!({
            "metadata": {"ownerReferences": [owner], "annotations": annotations},
            "spec": {"containers": [{"name": "web", "command": [program]}]},
            "status": {"conditions": conditions},
        }))
        .unwrap()
    }

    #[test]
    fn only_a_pod_whose_report_may_be_held_back_is_marked() {
        for (pod, expected) in [
            (
                pod("nginx", true, Some("True")),
                &[ShuttingDown, Silent][..],
            ),
            (pod("nginx", true, Some("False")), &[ShuttingDown, Ready]),
            (pod("nodebaton-shim", false, None), &[Ready]),
            (pod("nodebaton-shim", false, Some("True")), &[]),
            (pod("nodebaton-shim", false, Some("False")), &[]),
            (pod("nginx", false, None), &[]),
        ] {
            let states = [ShuttingDown, Silent, Ready].into_iter();
            let found = Vec::from_iter(states.filter(|it| it.must_mark(&pod)));
            assert_eq!(found, expected, "{pod:?}");
        }
    }
}
