//! How jobs end, in words.

use serde::{Deserialize, Serialize};

use super::{LONGEST_MESSAGE, Phase, Reason, Record};
use crate::{fence::facts::Terms, text::one_line};

/// A job's final state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "crd", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Ending {
    /// The final phase.
    #[cfg_attr(feature = "crd", schemars(with = "String"))]
    pub phase: Phase,
    /// The final reason.
    #[cfg_attr(feature = "crd", schemars(with = "String"))]
    pub reason: Reason,
    /// The final message.
    #[cfg_attr(feature = "crd", schemars(length(max = LONGEST_MESSAGE)))]
    pub message: String,
}

impl Ending {
    pub(in crate::fence) fn new(phase: Phase, reason: Reason, message: &str) -> Self {
        Self {
            phase,
            reason,
            message: one_line(message, LONGEST_MESSAGE),
        }
    }

    pub(in crate::fence) fn failed(reason: Reason, message: &str) -> Self {
        Self::new(Phase::Failed, reason, message)
    }

    pub(in crate::fence) fn cancelled() -> Self {
        Self::new(Phase::Cancelled, Reason::Deleted, "the job was deleted")
    }

    /// For an executor, which goes on to put the power right.
    pub(in crate::fence) fn node_deleted(record: &Record) -> Self {
        let message = format!("the Node {} was deleted", record.node_name);
        Self::failed(Reason::NodeGone, &message)
    }

    /// For a job that ends at once.
    pub(in crate::fence) fn node_gone(record: &Record) -> Self {
        let node = &record.node_name;
        let message = match (&record.node_uid, record.may_have_switched_off()) {
            (None, _) => format!(
                "no Node named {node} existed when the job was made; set spec.nodeName to a name from `kubectl get nodes`"
            ),
            (Some(_), false) => format!("the Node {node} was deleted; its power was not touched"),
            (Some(_), true) => {
                format!("the Node {node} was deleted; the machine may be off, and is left as it is")
            }
        };
        Self::failed(Reason::NodeGone, &message)
    }

    pub(in crate::fence) fn overdue(record: &Record, terms: &Terms) -> Self {
        let last = match record.message.as_str() {
            "" => "no leader had seen the job",
            message => message,
        };
        let node = &record.node_name;
        let missing = match (terms.release, terms.is_fence()) {
            (true, _) => format!("no word that {node} is on"),
            (_, true) => format!("no proof that {node} is off"),
            _ => format!("nothing was recorded for {node}"),
        };
        let message = format!("{missing} by the job's deadline; last: {last}");
        Self::new(Phase::TimedOut, Reason::DeadlineExceeded, &message)
    }
}
