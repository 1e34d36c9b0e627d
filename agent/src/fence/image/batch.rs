//! One Kubernetes Job: making or adopting it, the messages on it, and its removal.

use k8s_openapi::api::batch::v1::Job;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
    runtime::watcher,
};
use nodebaton_proto::time::Moment;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::sync::watch;

use crate::{
    clock,
    cluster::{self, Backoff, CallError, Clients, call},
    daemon::Context,
    fence::{
        remote::{self, Call, Reply},
        runner::Limits,
    },
};

pub(super) const CALL_ANNOTATION: &str = "nodebaton.io/call";
/// The chart lets a Job's pod write this and nothing else.
pub(super) const REPLY_ANNOTATION: &str = "nodebaton.io/reply";

/// Either end's hold on a Job's annotations. Another Job may take the name, so the UID counts.
#[derive(Clone)]
pub(super) struct Mailbox {
    pub(super) clients: Clients,
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) uid: String,
}

/// A Job that this agent uses. Dropping it removes the Job, unless another executor is to adopt it.
pub(super) struct Batch {
    mailbox: Mailbox,
    /// Whether it was made for the run in hand.
    pub(super) is_new: bool,
    claim: Option<watch::Receiver<Moment>>,
    context: Context,
    is_removed: bool,
}

impl Mailbox {
    /// Sends `outgoing` in one annotation and reads `incoming` from the other, until the Job is gone.
    pub(super) async fn exchange<Out: Clone + Serialize, In: DeserializeOwned + PartialEq>(
        &self,
        (own_key, outgoing): (&str, watch::Receiver<Option<Out>>),
        (other_key, incoming): (&str, &watch::Sender<Option<In>>),
    ) {
        let (mirror, mut seen) = watch::channel(None);
        let follow = cluster::watch::mirror(
            Api::<Job>::namespaced(self.clients.watches.clone(), &self.namespace),
            watcher::Config::default().fields(&format!("metadata.name={}", self.name)),
            |job| {
                let is_ours = job.metadata.uid.as_ref() == Some(&self.uid);
                (is_ours && job.metadata.deletion_timestamp.is_none())
                    .then(|| job.annotations().get(other_key).cloned())
            },
            mirror,
        );
        let read = seen.wait_for(|jobs| {
            let text = jobs.iter().flatten().find_map(|(_, text)| text.as_deref());
            let message = text.and_then(|text| serde_json::from_str(text).ok());
            if *incoming.borrow() != message {
                incoming.send_replace(message);
            }
            jobs.as_ref().is_some_and(|jobs| jobs.is_empty())
        });
        let write = remote::pump(outgoing, |message| async move {
            let annotations = json!({own_key: json!(message).to_string()});
            let patch = json!({"metadata": {"uid": self.uid, "annotations": annotations}});
            let (jobs, options) = (self.jobs(), PatchParams::default());
            (call(jobs.patch(&self.name, &options, &Patch::Merge(patch))).await).map(drop)
        });
        tokio::select! {
            () = follow => {}
            _ = read => {}
            () = write => {}
        }
    }

    fn jobs(&self) -> Api<Job> {
        Api::namespaced(self.clients.calls.clone(), &self.namespace)
    }

    /// If this fails, the runner leaves when it has been idle, and Kubernetes removes the Job.
    async fn delete(&self) {
        let options = DeleteParams::background().preconditions(Preconditions {
            uid: Some(self.uid.clone()),
            resource_version: None,
        });
        if let Err(error) = call(self.jobs().delete(&self.name, &options)).await
            && !error.is_outdated()
        {
            tracing::warn!(job = self.name, %error, "cannot remove a fence agent's Job; it will expire");
        }
    }
}

impl Batch {
    /// The error continues "status broke off because".
    pub(super) async fn create_or_adopt(
        context: &Context,
        job: &Job,
        limits: &Limits,
    ) -> Result<Self, String> {
        let jobs = Api::<Job>::namespaced(context.clients.calls.clone(), &context.namespace);
        let (name, deadline) = (job.name_any(), clock::now() + limits.timeout);
        let mut backoff = Backoff::default();
        let (found, is_new) = loop {
            let found = match call(jobs.create(&PostParams::default(), job)).await {
                Err(CallError::Refused(status)) if status.code == 409 => {
                    call(jobs.get(&name)).await.map(|found| (found, false))
                }
                made => made.map(|made| (made, true)),
            };
            let error = match found {
                Ok(found) => break found,
                Err(error) => error,
            };
            let is_final =
                matches!(&error, CallError::Refused(it) if matches!(it.code, 400 | 403 | 422));
            let pause = limits.cancel.run_until_cancelled(backoff.wait());
            if is_final || clock::now() >= deadline || pause.await.is_none() {
                return Err(format!("its Job cannot be created: {error}"));
            }
        };
        if limits.claim.is_some() {
            let verb = if is_new { "made" } else { "adopted" };
            tracing::info!(job = name, "{verb} a Job for a fence agent");
        }
        Ok(Self {
            mailbox: Mailbox {
                clients: context.clients.clone(),
                namespace: context.namespace.clone(),
                name,
                uid: found.uid().unwrap_or_default(),
            },
            is_new,
            claim: limits.claim.clone(),
            context: context.clone(),
            is_removed: false,
        })
    }

    pub(super) fn uid(&self) -> &str {
        &self.mailbox.uid
    }

    /// Returns words that continue "its Job".
    pub(super) async fn exchange(
        &self,
        calls: watch::Receiver<Option<Call>>,
        replies: &watch::Sender<Option<Reply>>,
    ) -> String {
        (self
            .mailbox
            .exchange((CALL_ANNOTATION, calls), (REPLY_ANNOTATION, replies)))
        .await;
        "was deleted".into()
    }

    pub(super) async fn remove(mut self) {
        if self.is_ours() {
            self.mailbox.delete().await;
        }
        self.is_removed = true;
    }

    fn is_ours(&self) -> bool {
        self.claim.as_ref().is_none_or(|expires| {
            clock::now() < *expires.borrow() && !self.context.shutdown.is_cancelled()
        })
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if !self.is_removed
            && self.is_ours()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let mailbox = self.mailbox.clone();
            runtime.spawn(async move { mailbox.delete().await });
        }
    }
}
