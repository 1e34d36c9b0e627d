//! The way to the API server. Every call has a deadline, and whether to repeat a write that failed
//! is the caller's decision.

pub(crate) mod config;
pub(crate) mod crash_loops;
mod dial;
pub(crate) mod etcd;
pub(crate) mod held_back;
mod http2;
pub(crate) mod lean_lease;
mod lean_node;
pub(crate) mod ledger;
#[cfg(test)]
pub(crate) mod mock;
pub(crate) mod nodes;
pub(crate) mod own_node;
pub(crate) mod owner;
pub(crate) mod raw_daemon_set;
pub(crate) mod rolled_back;
pub(crate) mod shims;
pub(crate) mod system_uuids;
mod transport;
pub(crate) mod versions;
pub(crate) mod watch;

use std::{fmt::Debug, time::Duration};

use anyhow::Context;
use futures_util::FutureExt;
use kube::{Api, Client, Config, Resource, ResourceExt, api::PostParams};
use serde::{Serialize, de::DeserializeOwned};

/// A request may queue for 15 s at a busy API server, and then wait 30 s for a webhook. A dead
/// connection fails its requests long before this.
const CALL_LIMIT: Duration = Duration::from_secs(45);
/// etcd drops the writes that are under way when its leader dies, and says so only after 7 s.
const REPEAT_WRITE_AFTER: Duration = Duration::from_secs(3);

/// Two clients that share their connections.
#[derive(Clone)]
pub(crate) struct Clients {
    /// For single requests, each wrapped in [`call`]. It repeats a read that was lost.
    pub(crate) calls: Client,
    /// For [`watch::follow`].
    pub(crate) watches: Client,
}

impl Clients {
    /// Reads KUBECONFIG or the pod's service account. It does not contact the server.
    pub(crate) async fn from_environment() -> anyhow::Result<Self> {
        let config = config::load(None, None).await.context(
            "no cluster is configured; set KUBECONFIG, or pass --standalone to run without one",
        )?;
        Self::from_config(config)
    }

    /// The cluster that runs this pod, whatever kubeconfig its image or environment has.
    pub(crate) fn in_cluster() -> anyhow::Result<Self> {
        Self::from_config(Config::incluster().context("cannot read the pod's service account")?)
    }

    pub(crate) fn from_config(config: Config) -> anyhow::Result<Self> {
        transport::clients(config)
    }
}

/// Why a request gave no result. After `NoAnswer` or `Transport` a write may still have been applied.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CallError {
    #[error("the API server did not answer within {CALL_LIMIT:?}")]
    NoAnswer,
    #[error("the API server answered {}: {}", .0.code, .0.message)]
    Refused(Box<kube::core::Status>),
    #[error("cannot reach the API server: {0}")]
    Transport(kube::Error),
}

impl CallError {
    /// Whether a conditional write failed because the object has changed or gone since it was read.
    pub(crate) fn is_outdated(&self) -> bool {
        matches!(self, Self::Refused(status) if status.code == 409 || status.code == 404)
    }

    /// Whether a connection had been made, and died under the request.
    pub(crate) fn is_lost_connection(&self) -> bool {
        matches!(self, Self::Transport(kube::Error::Service(error))
            if matches!(error.downcast_ref(), Some(http2::Error::Lost(_))))
    }
}

/// Writes a whole object if it still has the version that it carries, or, if it carries none, if it
/// does not exist. One that is slow is sent twice, so a conflict may be with its own copy.
pub(crate) async fn create_or_replace<K>(api: &Api<K>, object: &K) -> Result<K, CallError>
where
    K: Resource + Clone + Serialize + DeserializeOwned + Debug,
{
    let options = PostParams::default();
    let write = || async {
        match object.resource_version() {
            Some(_) => api.replace(&object.name_any(), &options, object).await,
            None => api.create(&options, object).await,
        }
    };
    call(async {
        tokio::select! {
            biased;
            written = write() => written,
            written = tokio::time::sleep(REPEAT_WRITE_AFTER).then(|()| write()) => written,
        }
    })
    .await
}

/// Whether `text` can be an object's name, and so is safe in a URL, a path or a command.
pub(crate) fn is_object_name(text: &str) -> bool {
    let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    text.len() <= 253
        && text.starts_with(is_plain)
        && text
            .chars()
            .all(|it| is_plain(it) || it == '-' || it == '.')
}

/// Awaits one request under the deadline.
pub(crate) async fn call<T>(
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, CallError> {
    match tokio::time::timeout(CALL_LIMIT, request).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(kube::Error::Api(status))) => Err(CallError::Refused(status)),
        Ok(Err(error)) => Err(CallError::Transport(error)),
        Err(_) => Err(CallError::NoAnswer),
    }
}

/// Delays that double up to a limit, with jitter so that a cluster's agents do not retry in step.
#[derive(Default)]
pub(crate) struct Backoff {
    failures: u32,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(250);
    const LONGEST: Duration = Duration::from_secs(10);

    pub(crate) async fn wait(&mut self) {
        let delay = (Self::FIRST * 2u32.pow(self.failures.min(8))).min(Self::LONGEST);
        self.failures += 1;
        tokio::time::sleep(delay.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }

    pub(crate) fn reset(&mut self) {
        self.failures = 0;
    }
}
