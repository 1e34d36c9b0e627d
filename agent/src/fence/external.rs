//! Devices that an executor outside the cluster serves.

use kube::Client;
use nodebaton_proto::fence::protocol::Action;

use super::{
    remote::{self, Subject},
    runner::{Limits, Outcome},
    trouble::Trouble,
};

#[derive(Clone, Debug)]
pub(super) struct Plug {
    pub(super) key: String,
    pub(super) outlet: String,
    pub(super) revision: String,
}

/// The inner error is a mistake that somebody has to mend.
pub(super) async fn load(
    _client: &Client,
    _namespace: &str,
    executor: &str,
    _subject: Subject,
) -> Result<Result<Plug, String>, Trouble> {
    Ok(Err(format!("there is no executor {executor}")))
}

impl Plug {
    pub(super) async fn run(&self, action: Action, _limits: &Limits) -> Outcome {
        remote::not_started(action, "there is no such executor".into())
    }
}
