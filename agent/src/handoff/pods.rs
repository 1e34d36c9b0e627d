//! Watches the node's pods, and keeps the few fields that hand-offs need.

use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::{Api, Client, Resource, runtime::watcher};
use nodebaton_core::handoff::coordinator;
use nodebaton_k8s::{
    owner::daemon_set_of,
    shims::mounted_workloads,
    watch::{self, Mirror},
};
use tokio::sync::watch::Sender;

use super::node_shutdown;

#[derive(Clone, PartialEq)]
pub(super) struct LocalPod {
    pub(super) pod: coordinator::Pod,
    /// What its Events are about: its DaemonSet, which outlasts it, or else itself.
    pub(super) subject: ObjectReference,
    pub(super) is_kept: bool,
}

pub(super) async fn follow(client: Client, node_name: String, mirror: Sender<Mirror<LocalPod>>) {
    let selection = watcher::Config::default().fields(&format!("spec.nodeName={node_name}"));
    watch::mirror(Api::all(client), selection, summarise, mirror).await;
}

fn summarise(pod: Pod) -> Option<LocalPod> {
    let phase = pod.status.as_ref().and_then(|it| it.phase.as_deref());
    if matches!(phase, Some("Succeeded" | "Failed")) {
        return None;
    }
    let is_kept = node_shutdown::is_kept(&pod);
    let mut subject = pod.object_ref(&());
    let daemon_set = daemon_set_of(&pod).cloned();
    let meta = pod.metadata;
    let namespace = meta.namespace?;
    let owner = daemon_set.map(|owner| {
        let key = format!("{namespace}/{}", owner.name);
        subject.api_version = Some(owner.api_version);
        subject.kind = Some(owner.kind);
        subject.name = Some(owner.name);
        subject.uid = Some(owner.uid);
        key
    });
    let mounts = mounted_workloads(&pod.spec?, &namespace);
    // A static pod's shim has a UID that the API server knows only from this annotation.
    let static_uid = meta
        .annotations
        .and_then(|mut all| all.remove("kubernetes.io/config.mirror"));
    let pod = coordinator::Pod {
        uid: static_uid.or(meta.uid)?,
        name: meta.name?,
        created: meta.creation_timestamp?.0,
        terminating: meta.deletion_timestamp.is_some(),
        owner,
        mounts,
    };
    Some(LocalPod {
        pod,
        subject,
        is_kept,
    })
}
