//! All that is stored about a fence job. It is the FenceJob's status, and whoever resumes a job knows
//! nothing else. The doc comments here are also the CRD's descriptions.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::text::one_line;

/// The longest `message` of a job, in bytes.
pub const LONGEST_MESSAGE: usize = 1024;
/// The most entries in a job's `attempts`.
pub const MOST_ATTEMPTS_KEPT: usize = 64;
const LONGEST_ATTEMPT_MESSAGE: usize = 512;

/// How a fence job stands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "crd", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Record {
    /// Pending, Running, Succeeded, Failed, TimedOut or Cancelled.
    #[serde(default)]
    #[cfg_attr(feature = "crd", schemars(with = "String"))]
    pub phase: Phase,
    /// What the job is doing, what holds it back, or why it ended.
    #[serde(default)]
    #[cfg_attr(feature = "crd", schemars(with = "String"))]
    pub reason: Reason,
    /// The reason in words.
    #[serde(default)]
    #[cfg_attr(feature = "crd", schemars(length(max = LONGEST_MESSAGE)))]
    pub message: String,
    /// The `id` field of this job's log lines.
    #[serde(default)]
    pub id: String,
    /// The Node to fence.
    #[serde(default)]
    pub node_name: String,
    /// That Node's UID. Another Node of the same name is never touched.
    #[serde(rename = "nodeUID", skip_serializing_if = "Option::is_none")]
    pub node_uid: Option<String>,
    /// The FencePolicy that covers the Node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    /// The job's action, or else the policy's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<FenceAction>,
    /// The node whose agent runs the job, or ran it last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub executor: Option<String>,
    /// The executor's claim. It changes at each takeover.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    /// When the first executor began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    /// When the node was first proved off. The deadline no longer applies from then on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proved_at: Option<Timestamp>,
    /// When the node's pods were gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub released_at: Option<Timestamp>,
    /// When the job ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// What each device has said.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "crd", schemars(length(max = 32)))]
    pub devices: Vec<DeviceRecord>,
    /// Runs of fence agents, oldest first. A power action is stored before it starts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "crd", schemars(length(max = MOST_ATTEMPTS_KEPT)))]
    pub attempts: Vec<Attempt>,
    /// The node's boot id at the first power-off.
    #[serde(rename = "bootID", skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<String>,
    /// Present while the node is proved off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proof: Option<Proof>,
    /// How often the node renewed its Lease after a device had said "off".
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "crd", schemars(with = "Option<i32>"))]
    pub signs_of_life: Option<u8>,
    /// How the job will end, while power and taints are still being put right.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ending: Option<Ending>,
}

impl Record {
    /// The record of a job that nobody has looked at yet.
    pub fn new(job_uid: &str, node_name: &str) -> Self {
        Self {
            id: job_id(job_uid),
            node_name: node_name.into(),
            ..Self::default()
        }
    }

    /// Whether the job may have switched the power, or has proof.
    pub(super) fn has_gone_far(&self) -> bool {
        self.proof.is_some() || self.may_have_switched_off()
    }

    pub(super) fn may_have_switched_off(&self) -> bool {
        (self.attempts.iter()).any(|attempt| {
            attempt.action == Operation::Off && attempt.result != Some(RunResult::NotStarted)
        })
    }

    /// Only an executor can end such a job.
    pub(super) fn owes_power_on(&self) -> bool {
        self.action == Some(FenceAction::Reboot) && self.may_have_switched_off()
    }

    pub(super) fn close_open_attempts(&mut self) {
        for attempt in self.attempts.iter_mut().filter(|run| run.result.is_none()) {
            attempt.conclude(RunResult::Interrupted, "its executor was lost");
        }
    }

    pub(super) fn say(&mut self, reason: Reason, message: &str) {
        self.reason = reason;
        self.message = one_line(message, LONGEST_MESSAGE);
    }

    pub(super) fn finish(&mut self, ending: &Ending, wall: Timestamp) {
        self.phase = ending.phase;
        self.say(ending.reason, &ending.message);
        self.finished_at = Some(wall);
        self.ending = None;
        self.close_open_attempts();
    }

    /// Power actions are bounded by the life cycle and never forgotten; old readings make room.
    pub(super) fn add(&mut self, attempt: Attempt) {
        let oldest_reading = (self.attempts.iter()).position(|old| old.action == Operation::Status);
        if let Some(index) = oldest_reading.filter(|_| self.attempts.len() >= MOST_ATTEMPTS_KEPT) {
            self.attempts.remove(index);
        }
        self.attempts.push(attempt);
    }
}

/// The short name by which logs, Events and taints refer to a job.
pub fn job_id(job_uid: &str) -> String {
    let letters = job_uid.chars().filter(char::is_ascii_alphanumeric);
    letters.take(8).collect()
}

// The variants have no doc comments, because schemars would make each a schema of its own.
/// Reboot switches the node on again once its pods and volumes are free. PowerOff leaves it off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "crd", derive(schemars::JsonSchema))]
#[expect(missing_docs)]
pub enum FenceAction {
    #[default]
    Reboot,
    PowerOff,
}

/// The coarse state of a job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// No executor has begun.
    #[default]
    Pending,
    /// An executor has begun.
    Running,
    /// The node was proved off, its pods and volumes are free, and a Reboot has switched it on.
    Succeeded,
    /// The job cannot reach that.
    Failed,
    /// The deadline passed without proof, or the device never answered in time.
    TimedOut,
    /// The job was deleted.
    Cancelled,
}

impl Phase {
    /// Whether nothing more will happen.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

macro_rules! reasons {
    ($($(#[$attribute:meta])* $name:ident,)*) => {
        /// What a job is doing, what holds it back, or why it ended.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum Reason {
            $($(#[$attribute])* $name,)*
        }

        impl Reason {
            /// The name, as it is stored.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                }
            }
        }
    };
}

reasons! {
    /// No FencePolicy covers the node.
    NoPolicy,
    /// More than one does.
    SeveralPolicies,
    /// Another job against the node is active.
    NodeBusy,
    /// The node is itself executing a job.
    NodeIsExecutor,
    /// The ledger is full.
    TooManyJobs,
    /// The ledger is damaged, or from a later release.
    LedgerUnreadable,
    /// No agent may run the job.
    NoExecutor,
    /// The leader has named an executor.
    Admitted,
    /// The executor is loading the device and tainting the node.
    Preparing,
    /// It is asking the device for the power state.
    ReadingPower,
    /// It is switching the node off.
    PoweringOff,
    /// The device says off, but the node's Lease has not been silent for long enough.
    AwaitingSilence,
    /// The node is proved off, and its pods are being deleted.
    ReleasingPods,
    /// The node still has VolumeAttachments.
    AwaitingDetach,
    /// The executor is switching the node on.
    PoweringOn,
    /// The device may yet carry out a command that was cut short.
    Settling,
    /// All went well.
    Fenced,
    /// The job was deleted.
    Deleted,
    /// There was no proof by the job's deadline.
    DeadlineExceeded,
    /// The device's attempts are used up.
    DeviceFailed,
    /// The policy, a Secret or a parameter is wrong.
    InvalidDevice,
    /// The Node does not exist, or is not the one that the job was made for.
    NodeGone,
    /// The device says off and the node goes on renewing its Lease.
    NodeStillAlive,
    /// Something else switched the node on again.
    NodeRestarted,
    /// The node was fenced, but could not be switched on.
    PowerOnFailed,
    /// None was given, or one that a later release wrote.
    #[default]
    #[serde(other)]
    Unknown,
}

/// What one device has said during a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "crd", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct DeviceRecord {
    /// The device's name in the policy.
    pub name: String,
    /// Whether it was on before the job. One that was off is neither switched off nor on.
    pub was_on: bool,
    /// Whether it has said "off". From then on it is never switched off again.
    pub seen_off: bool,
}

/// One run of a fence agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "crd", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Attempt {
    /// The device's name in the policy.
    pub device: String,
    /// status, off or on.
    #[cfg_attr(feature = "crd", schemars(with = "String"))]
    pub action: Operation,
    /// The node that ran it.
    pub executor: String,
    /// When it started.
    pub started_at: Timestamp,
    /// On, Off, Done, Failed, TimedOut, Interrupted or NotStarted. Absent while it runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "crd", schemars(with = "Option<String>"))]
    pub result: Option<RunResult>,
    /// What went wrong, with secrets removed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "crd", schemars(length(max = LONGEST_ATTEMPT_MESSAGE)))]
    pub message: Option<String>,
}

impl Attempt {
    pub(super) fn conclude(&mut self, result: RunResult, summary: &str) {
        let went_well = matches!(result, RunResult::On | RunResult::Off | RunResult::Done);
        self.result = Some(result);
        self.message = (!went_well).then(|| one_line(summary, LONGEST_ATTEMPT_MESSAGE));
    }
}

/// The fence agents' actions that a job uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    /// Read the power state.
    Status,
    /// Switch off.
    Off,
    /// Switch on.
    On,
}

/// How one run of a fence agent ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunResult {
    /// A status run found the power on.
    On,
    /// A status run found the power off.
    Off,
    /// The agent reports that it switched the power.
    Done,
    /// The agent failed. A command may still have reached the device.
    Failed,
    /// The agent, or the device, took too long. A command may still have reached the device.
    TimedOut,
    /// The job was cancelled or its executor was lost. A command may still have reached the device.
    Interrupted,
    /// The agent certainly never ran.
    NotStarted,
}

/// The node's signs of life at the time it was proved off. A change in either voids the proof.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "crd", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Proof {
    /// The boot that was ended.
    #[serde(rename = "bootID")]
    pub boot_id: String,
    /// The last renewal of the node's Lease, by the node's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease_renewed_at: Option<Timestamp>,
}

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
    pub(super) fn new(phase: Phase, reason: Reason, message: &str) -> Self {
        Self {
            phase,
            reason,
            message: one_line(message, LONGEST_MESSAGE),
        }
    }

    pub(super) fn failed(reason: Reason, message: &str) -> Self {
        Self::new(Phase::Failed, reason, message)
    }

    pub(super) fn cancelled() -> Self {
        Self::new(Phase::Cancelled, Reason::Deleted, "the job was deleted")
    }

    /// For an executor, which goes on to put the power right.
    pub(super) fn node_deleted(record: &Record) -> Self {
        let message = format!("the Node {} was deleted", record.node_name);
        Self::failed(Reason::NodeGone, &message)
    }

    /// For a job that ends at once.
    pub(super) fn node_gone(record: &Record) -> Self {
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

    pub(super) fn overdue(record: &Record) -> Self {
        let last = match record.message.as_str() {
            "" => "no leader had seen the job",
            message => message,
        };
        let message = format!(
            "no proof that {} is off by the job's deadline; last: {last}",
            record.node_name
        );
        Self::new(Phase::TimedOut, Reason::DeadlineExceeded, &message)
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}
