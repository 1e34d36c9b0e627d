//! The JSON that agents put in Node annotations. These are reports, never orders or proof: a kubelet
//! can edit its own Node. Later releases may add fields; `v` changes only if a field changes meaning.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The value of `v` in every report.
pub const VERSION: u32 = 1;

/// The value of [`AGENT_ANNOTATION`](crate::names::AGENT_ANNOTATION).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct AgentReport {
    /// The format's version.
    pub v: u32,
    /// The agent's release.
    pub version: String,
    /// When the node's kernel started.
    pub boot_time: Option<Timestamp>,
    /// Whether the agent stands for leader and may read the fence devices' Secrets.
    pub trusted: bool,
    /// Whether it is trusted and has fence agents to run.
    pub can_fence: bool,
}

impl AgentReport {
    /// A report in the current format.
    pub fn new(
        version: &str,
        boot_time: Option<Timestamp>,
        trusted: bool,
        can_fence: bool,
    ) -> Self {
        Self {
            v: VERSION,
            version: version.into(),
            boot_time,
            trusted,
            can_fence,
        }
    }
}
