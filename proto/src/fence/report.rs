//! The value of [`FENCE_ANNOTATION`](crate::names::FENCE_ANNOTATION). It is a report, never an order
//! or proof: a kubelet can edit its own Node.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::record::{FenceAction, Phase, PowerEffect, Reason, Record};
use crate::{report::VERSION, text::one_line};

const LONGEST_MESSAGE: usize = 256;

/// The current or last fence job against a node. It leaves the job's steps out, because each write
/// to a Node reaches every watcher in the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct FenceReport {
    /// The format's version.
    pub v: u32,
    /// The `id` field of the job's log lines.
    pub id: String,
    /// The FenceJob's name.
    pub job: String,
    /// Its phase.
    pub phase: Phase,
    /// Its action.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<FenceAction>,
    /// The node that runs it, or ran it last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub executor: Option<String>,
    /// When it began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    /// When it ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// What it did to the power, once it has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power: Option<PowerEffect>,
    /// Why it ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    /// The same in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl FenceReport {
    /// The report of the job named `job`.
    pub fn new(job: &str, record: &Record) -> Self {
        let ended = record.phase.is_final();
        Self {
            v: VERSION,
            id: record.id.clone(),
            job: job.into(),
            phase: record.phase,
            action: record.action,
            executor: record.executor.clone(),
            started_at: record.started_at,
            finished_at: record.finished_at,
            power: record.power,
            reason: ended.then_some(record.reason),
            message: ended.then(|| one_line(&record.message, LONGEST_MESSAGE)),
        }
    }
}
