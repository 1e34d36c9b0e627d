//! The executor's part: one job's life cycle, under one claim.
//!
//! - **F1** Pods are released only on proof: the device has just said "off", the node's Lease has
//!   been silent, and neither that Lease nor the boot id has changed since. Whoever resumes a job
//!   asks the device again.
//! - **F2** Nothing is ordered without the claim, and no power action without a renewal that was
//!   sent after its intent was stored.
//! - **F4** Whatever was learnt is stored before the next effect. A device that has said "off" is
//!   never switched off again, so a job cycles the power at most once.

mod approach;
mod wind_down;

use std::time::Duration;

use jiff::Timestamp;

use super::{
    facts::{Heartbeat, Job, Node, Now},
    ledger::{Claim, SETTLING_TIME},
    record::{Attempt, DeviceRecord, Ending, Operation, Phase, Reason, Record, RunResult},
    taints::Taints,
};
use crate::{time::Moment, unchanged::Unchanged};

/// How often the Node, its Lease and its volumes are looked at during a wait.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// The pause after a status run that failed.
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// A lost executor's run is not held against the device, but the stored list must stay bounded.
const MOST_RUNS_OF_AN_ACTION: usize = 20;

/// The job, its Node and its kubelet's Lease, all read after the last order was carried out.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    /// A moment before the first of the reads.
    pub asked_at: Moment,
    /// The job.
    pub job: &'a Job,
    /// The Node that has the target's name.
    pub node: Option<&'a Node>,
    /// Its Lease.
    pub heartbeat: Heartbeat,
}

/// What the policy says about the device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceRules {
    /// Its name.
    pub name: String,
    /// How long one run may take.
    pub timeout: Duration,
    /// How often each action is tried.
    pub attempts: u8,
}

/// What the executor is to do next. Writes are conditional on the versions in the [`View`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Order {
    /// Replace the job's status.
    Store(Box<Record>),
    /// Give the Node these taints.
    Taint(Taints),
    /// Read the policy and its Secrets, and call [`Execution::loaded`].
    LoadDevice,
    /// Renew the claim now.
    RenewClaim,
    /// Run the fence agent so that it dies with the claim, and call [`Execution::ran`].
    Run {
        /// Its action.
        operation: Operation,
        /// When to kill it.
        timeout: Duration,
        /// Whether to kill it if the job is deleted.
        cancellable: bool,
    },
    /// Delete the node's pods that do not tolerate the out-of-service taint, and call
    /// [`Execution::pods_are_gone`] if none was missed.
    DeletePods,
    /// List the VolumeAttachments that must go, and call [`Execution::still_attached`].
    ListVolumes,
    /// Look again at this moment, or sooner if the job changes.
    Wait(Moment),
    /// The job has ended: remove its finalizer and its entry in the ledger.
    Discharge,
    /// The job is no longer this executor's. Touch nothing.
    Leave,
}

/// One executor's turn at a job. Take a [`View`], call [`next`](Self::next), carry the order out and
/// report its result, and repeat. An order that failed is simply given again.
#[derive(Clone, Debug)]
pub struct Execution {
    executor: String,
    claim_name: String,
    /// Whether a status with our claim has been stored. From then on no predecessor's write can land.
    established: bool,
    record: Record,
    doing: (Reason, String),
    hindrance: Option<String>,
    /// `Err` says why the device cannot be used.
    device: Option<Result<DeviceRules, String>>,
    /// The device's last answer, unless something has cast doubt on it.
    reading: Option<Reading>,
    /// Status runs that have failed in a row, and when the last of them ended.
    failed_readings: (u8, Moment),
    intent: Option<Intent>,
    /// Until then the device may still carry out our last command.
    settles_at: Moment,
    heartbeat: Unchanged<Option<Timestamp>>,
    /// Whether the Lease has been read since the device said "off".
    listening: bool,
    release: Release,
}

#[derive(Clone, Copy, Debug)]
struct Reading {
    on: bool,
    at: Moment,
}

/// A power action that is in the record and has not been started.
#[derive(Clone, Copy, Debug)]
struct Intent {
    stored_by: Option<Moment>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Release {
    Pods,
    /// The attachments that were last seen, and when.
    Volumes(Option<(Vec<String>, Moment)>),
}

impl Execution {
    /// `claim_name` is what the ledger's entry was taken up with.
    pub fn new(executor: &str, claim_name: &str) -> Self {
        Self {
            executor: executor.into(),
            claim_name: claim_name.into(),
            established: false,
            record: Record::default(),
            doing: (
                Reason::Preparing,
                format!("the agent on {executor} has taken the job up"),
            ),
            hindrance: None,
            device: None,
            reading: None,
            failed_readings: (0, Moment::default()),
            intent: None,
            settles_at: Moment::default(),
            heartbeat: Unchanged::default(),
            listening: false,
            release: Release::Pods,
        }
    }

    /// `now` is a moment after the view was read.
    pub fn next(&mut self, view: View<'_>, claim: Claim, now: Now) -> Order {
        let stored = &view.job.record;
        let ours = stored.claim.as_ref() == Some(&self.claim_name);
        if !claim.holds(now.moment) || (self.established && !ours) {
            return Order::Leave;
        }
        if stored.phase.is_final() {
            return Order::Discharge;
        }
        self.established = ours;
        let order = match ours {
            true if self.record.phase.is_final() => None,
            true => self.decide(view, now),
            false => {
                self.adopt(stored, now);
                None
            }
        };
        self.explain();
        match order {
            Some(order) if self.record == *stored => self.with_fresh_claim(order, claim, view),
            _ => Order::Store(self.record.clone().into()),
        }
    }

    /// The result of [`Order::LoadDevice`]. An error must name what to mend.
    pub fn loaded(&mut self, device: Result<DeviceRules, String>) {
        self.device = Some(device);
    }

    /// The result of [`Order::Run`]. `summary` must hold no secret.
    pub fn ran(&mut self, result: RunResult, summary: &str, started: Timestamp, now: Moment) {
        self.reading = None;
        if self.intent.take().is_some() {
            if let Some(attempt) = self.record.attempts.last_mut() {
                attempt.conclude(result, summary);
            }
            self.failed_readings.0 = 0;
            self.settles_at = now + SETTLING_TIME;
            return;
        }
        match result {
            RunResult::On | RunResult::Off => self.read(result == RunResult::On, now),
            _ => self.failed_readings = (self.failed_readings.0.saturating_add(1), now),
        }
        let mut attempt = self.attempt(Operation::Status, started);
        attempt.conclude(result, summary);
        self.record.add(attempt);
    }

    /// The result of [`Order::DeletePods`].
    pub fn pods_are_gone(&mut self, wall: Timestamp) {
        self.record.released_at.get_or_insert(wall);
        self.release = Release::Volumes(None);
    }

    /// The result of [`Order::ListVolumes`].
    pub fn still_attached(&mut self, volumes: Vec<String>, now: Moment) {
        self.release = Release::Volumes(Some((volumes, now)));
    }

    /// Says, in the job's message, why orders fail; `None` when they work again.
    pub fn hindered(&mut self, why: Option<String>) {
        self.hindrance = why;
    }

    fn adopt(&mut self, stored: &Record, now: Now) {
        self.record = stored.clone();
        self.record.phase = Phase::Running;
        self.record.executor = Some(self.executor.clone());
        self.record.claim = Some(self.claim_name.clone());
        self.record.started_at.get_or_insert(now.wall);
        self.record.close_open_attempts();
    }

    /// `None` when the record is final and has only to be stored.
    fn decide(&mut self, view: View<'_>, now: Now) -> Option<Order> {
        let bound = self.record.node_uid.as_ref();
        if view.node.is_some_and(|node| Some(&node.uid) != bound) {
            // Switching the old machine on could start a second kubelet under the one name.
            self.withdraw_intent();
            return self.finish(&Ending::node_gone(&self.record), now);
        }
        if self.record.ending.is_none() {
            let next = match view.node {
                Some(node) => self.approach(view, node, now),
                None => Err(Ending::node_deleted(&self.record)),
            };
            match next {
                Ok(order) => return Some(order),
                Err(ending) => {
                    self.withdraw_intent();
                    self.record.ending = Some(ending);
                }
            }
        }
        self.wind_down(view.node, now)
    }

    fn explain(&mut self) {
        let (reason, words) = &self.doing;
        match &self.hindrance {
            _ if self.record.phase.is_final() => {}
            Some(why) => self
                .record
                .say(*reason, &format!("{words}; held back: {why}")),
            None => self.record.say(*reason, words),
        }
    }

    fn with_fresh_claim(&mut self, order: Order, claim: Claim, view: View<'_>) -> Order {
        match (&order, &mut self.intent) {
            (Order::Run { .. }, Some(intent)) => {
                match claim.renewed() >= *intent.stored_by.get_or_insert(view.asked_at) {
                    true => order,
                    false => Order::RenewClaim,
                }
            }
            _ => order,
        }
    }

    fn read(&mut self, on: bool, now: Moment) {
        let confirms_last_run = self.record.attempts.last().is_some_and(|last| {
            last.result == Some(RunResult::Done) && (last.action == Operation::On) == on
        });
        if confirms_last_run {
            self.settles_at = now;
        }
        self.reading = Some(Reading { on, at: now });
        self.failed_readings.0 = 0;
        let name = self.device_name();
        match self
            .record
            .devices
            .iter_mut()
            .find(|device| device.name == name)
        {
            Some(device) => device.seen_off |= !on,
            None => self.record.devices.push(DeviceRecord {
                name,
                was_on: on,
                seen_off: !on,
            }),
        }
    }

    /// Puts the intent in the record, which `next` stores before it lets the order through.
    fn intend(&mut self, operation: Operation, now: Now) {
        if self.intent.is_none() {
            self.record.add(self.attempt(operation, now.wall));
            self.intent = Some(Intent { stored_by: None });
        }
    }

    fn withdraw_intent(&mut self) {
        if self.intent.take().is_some() {
            self.record.attempts.pop();
        }
    }

    fn attempt(&self, action: Operation, started_at: Timestamp) -> Attempt {
        Attempt {
            device: self.device_name(),
            action,
            executor: self.executor.clone(),
            started_at,
            result: None,
            message: None,
        }
    }

    /// `None` until the device is loaded.
    fn rules(&self) -> Result<Option<DeviceRules>, String> {
        let Some(rules) = self.device.clone().transpose()? else {
            return Ok(None);
        };
        match self
            .record
            .devices
            .iter()
            .find(|old| old.name != rules.name)
        {
            Some(old) => Err(format!(
                "the policy's device was {} when the job began, and is now {}; create the job again",
                old.name, rules.name
            )),
            None => Ok(Some(rules)),
        }
    }

    fn device_name(&self) -> String {
        let rules = self.device.iter().flatten().next();
        rules.map(|rules| rules.name.clone()).unwrap_or_default()
    }

    /// The last of a power action's runs, if no more may be made.
    fn exhausted(&self, operation: Operation, rules: &DeviceRules) -> Option<&Attempt> {
        let runs = || (self.record.attempts.iter()).filter(|run| run.action == operation);
        let counted = runs().filter(|run| run.result != Some(RunResult::Interrupted));
        let used_up =
            counted.count() >= rules.attempts.into() || runs().count() >= MOST_RUNS_OF_AN_ACTION;
        runs().next_back().filter(|_| used_up)
    }

    /// Waits while the device may still act on our last command.
    fn settle(&mut self, now: Now) -> Option<Order> {
        (now.moment < self.settles_at).then(|| {
            let words = format!(
                "device {} has not confirmed the last command, and is given {SETTLING_TIME:?} to act on it",
                self.device_name()
            );
            self.doing = (Reason::Settling, words);
            Order::Wait(self.settles_at)
        })
    }

    fn finish(&mut self, ending: &Ending, now: Now) -> Option<Order> {
        // The next job against this node must not meet our last command.
        let wait = self.settle(now);
        if wait.is_none() {
            self.record.finish(ending, now.wall);
        }
        wait
    }
}
