//! The FencePolicies, and writes to their status.

use std::sync::Arc;

use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
    runtime::watcher,
};
use nodebaton_proto::fence::{
    admission::{self, only_policy},
    guards::Obstacle,
    resources::{FencePolicy, FencePolicyStatus},
};
use tokio::sync::watch::{self, Receiver};

use crate::{
    cluster::{self, CallError, call, nodes::NodeSummary, watch::Mirror},
    daemon::Context,
};

pub(super) struct Policies {
    api: Api<FencePolicy>,
    pub(super) watched: Receiver<Mirror<Arc<FencePolicy>>>,
}

impl Policies {
    /// The policies, and the task that follows them.
    pub(super) fn new(context: &Context) -> (Self, impl Future<Output = ()> + use<>) {
        let (mirror, watched) = watch::channel(None);
        let follow = cluster::watch::mirror(
            Api::namespaced(context.clients.watches.clone(), &context.namespace),
            watcher::Config::default().page_size(10),
            |mut policy: FencePolicy| {
                // Each of these repeats the whole list of nodes.
                policy.metadata.managed_fields = None;
                (policy.annotations_mut())
                    .remove("kubectl.kubernetes.io/last-applied-configuration");
                Some(Arc::new(policy))
            },
            mirror,
        );
        let api = Api::namespaced(context.clients.calls.clone(), &context.namespace);
        (Self { api, watched }, follow)
    }

    /// As the watch last saw them.
    pub(super) fn cached(&self) -> Vec<Arc<FencePolicy>> {
        (self.watched.borrow().iter().flatten())
            .map(|(_, policy)| policy.clone())
            .collect()
    }

    /// As they are now. A policy can be large, so only one that the watch is behind on is fetched.
    pub(super) async fn current(&self) -> Result<Vec<Arc<FencePolicy>>, CallError> {
        let (cached, mut policies) = (self.cached(), Vec::new());
        for listed in call(self.api.list_metadata(&ListParams::default())).await? {
            let is_it = |policy: &&Arc<FencePolicy>| {
                (&policy.metadata.uid, &policy.metadata.resource_version)
                    == (&listed.metadata.uid, &listed.metadata.resource_version)
            };
            policies.extend(match cached.iter().find(is_it) {
                Some(policy) => Some(policy.clone()),
                None => (call(self.api.get_opt(&listed.name_any())).await?).map(Arc::new),
            });
        }
        Ok(policies)
    }

    /// Writes what `change` makes of the status, if that is news and the spec is as it was read.
    pub(super) async fn report(
        &self,
        read: &FencePolicy,
        change: impl Fn(&mut FencePolicyStatus),
    ) -> Result<(), CallError> {
        match self.write(read, &change).await {
            // After an outage the watch is long behind, just when there is most to say.
            Err(error) if error.is_outdated() => {
                let identity = |it: &FencePolicy| (it.uid(), it.metadata.generation);
                match call(self.api.get_opt(&read.name_any())).await? {
                    Some(fresh) if identity(&fresh) == identity(read) => {
                        self.write(&fresh, &change).await
                    }
                    Some(_) => Err(error),
                    None => Ok(()),
                }
            }
            written => written,
        }
    }

    async fn write(
        &self,
        read: &FencePolicy,
        change: impl FnOnce(&mut FencePolicyStatus),
    ) -> Result<(), CallError> {
        let mut status = read.status.clone().unwrap_or_default();
        change(&mut status);
        if status == read.status.clone().unwrap_or_default() {
            return Ok(());
        }
        let policy = FencePolicy {
            status: Some(status),
            ..read.clone()
        };
        let (name, options) = (policy.name_any(), PostParams::default());
        call(self.api.replace_status(&name, &options, &policy))
            .await
            .map(drop)
    }
}

/// Logs a failure of [`Policies::report`], unless another writer was merely first. Returns whether it did.
pub(super) fn warn_of(error: &CallError, policy: &FencePolicy) -> bool {
    let is_conflict = matches!(error, CallError::Refused(status) if status.code == 409);
    if !is_conflict {
        let policy = policy.name_any();
        tracing::warn!(policy, %error, "cannot write a policy's status; if this lasts, apply this release's CRDs (`nodebaton crds`)");
    }
    !is_conflict
}

pub(super) fn covers(policy: &FencePolicy, name: &str, node: &NodeSummary) -> bool {
    policy
        .spec
        .node_selector
        .selects_by(|key| node.labels.get(key))
        && policy.spec.lists(name)
}

/// What admission needs to know of the policies that select a node.
pub(super) fn selecting<'a>(
    policies: &[Arc<FencePolicy>],
    node: &str,
    label: impl Fn(&str) -> Option<&'a str>,
) -> Vec<admission::Policy> {
    let summarise = |policy: &Arc<FencePolicy>| admission::Policy {
        name: policy.name_any(),
        action: policy.spec.action,
        lists_node: policy.spec.lists(node),
    };
    let selecting = policies
        .iter()
        .filter(|it| it.spec.node_selector.selects_by(&label));
    selecting.map(summarise).collect()
}

/// The one policy that covers a node.
pub(super) fn covering<'a, 'p>(
    policies: &'p [Arc<FencePolicy>],
    node: &str,
    label: impl Fn(&str) -> Option<&'a str>,
) -> Result<&'p FencePolicy, Obstacle> {
    let selecting = selecting(policies, node, label);
    let name = &only_policy(&selecting, node)?.name;
    let policy = policies
        .iter()
        .find(|it| it.metadata.name.as_ref() == Some(name));
    Ok(policy.expect("the name was taken from one of these"))
}
