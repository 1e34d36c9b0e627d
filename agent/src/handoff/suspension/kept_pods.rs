//! Annotates the good pods of a suspended DaemonSet, so that they outlast a [graceful node shutdown](node_shutdown).

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt};
use nodebaton_k8s::{
    Backoff, CallError, call, list, owner::daemon_set_of, slim::daemon_set::RawDaemonSet,
    watch::Mirror,
};
use nodebaton_proto::names::KEEP_THROUGH_SHUTDOWN;
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use super::{DELAY_PER_POD, Watched};
use crate::handoff::node_shutdown::{self, is_kept};

pub(super) async fn run(client: &Client, mut sets: watch::Receiver<Mirror<Watched>>) {
    // The DaemonSets whose pods may have the annotation, each with the version at which all of them had it.
    let (mut annotated, mut backoff) = (BTreeMap::new(), Backoff::default());
    loop {
        let suspended = BTreeMap::from_iter(
            (sets.borrow_and_update().iter().flatten())
                .filter_map(|(key, it)| Some((key.clone(), Some(it.suspended.clone()?)))),
        );
        for key in BTreeSet::from_iter(suspended.keys().chain(annotated.keys()).cloned()) {
            let wanted = suspended.get(&key);
            if wanted == annotated.get(&key) {
                continue;
            }
            match (annotate_pods(client, &key, wanted.is_some()).await, wanted) {
                (Ok(()), Some(version)) => annotated.insert(key, version.clone()),
                (Ok(()), None) => annotated.remove(&key),
                (Err(error), _) => {
                    tracing::warn!(daemon_set = key, %error, "cannot set which pods outlast a shutdown; retrying");
                    annotated.insert(key, None)
                }
            };
        }
        if annotated != suspended {
            backoff.wait().await;
        } else if sets.changed().await.is_ok() {
            backoff.reset();
        } else {
            return;
        }
    }
}

async fn annotate_pods(client: &Client, key: &str, keep: bool) -> Result<(), CallError> {
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    let sets = Api::<RawDaemonSet>::namespaced(client.clone(), namespace);
    let Some(set) = call(sets.get_opt(name)).await? else {
        return Ok(());
    };
    let (api, uid) = (Api::<Pod>::namespaced(client.clone(), namespace), set.uid());
    let pods = list::pods_selected_by(client, &set, |pod| {
        let is_own = daemon_set_of(&pod).is_some_and(|it| Some(&it.uid) == uid.as_ref());
        Some((is_own && is_kept(&pod) != keep).then(|| pod.name_any()))
    });
    // A pod that a webhook guards must not cost the others their annotation.
    let mut result = Ok(());
    for name in pods.await? {
        if let Some(name) = name {
            let patch = json!({"metadata": {"annotations": {KEEP_THROUGH_SHUTDOWN: keep.then_some("true")}}});
            result = result.and(node_shutdown::patch_pod(&api, &name, patch).await);
        }
        sleep(DELAY_PER_POD).await;
    }
    result
}
