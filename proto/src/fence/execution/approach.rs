//! The way to proof and through the release. Each function gives the next order, or how the job ends.

use std::time::Duration;

use super::{DeviceRules, Execution, LOOK_EVERY, Order, RETRY_AFTER, Release, View};
use crate::fence::{
    facts::{Node, Now, RENEWALS_IN_FLIGHT},
    record::{Attempt, Ending, Operation, Phase, Proof, Reason, RunResult},
    taints::Taints,
};

/// No taint or deletion rests on an answer older than this.
const READING_KEEPS: Duration = Duration::from_secs(10);
const VOLUMES_NAMED: usize = 3;

impl Execution {
    pub(super) fn approach(
        &mut self,
        view: View<'_>,
        node: &Node,
        now: Now,
    ) -> Result<Order, Ending> {
        self.listen(view, node, now)?;
        if view.job.cancelled {
            return Err(Ending::cancelled());
        }
        if view.job.is_overdue(&self.record, now.wall) {
            return Err(Ending::overdue(&self.record));
        }
        let rules = self.rules();
        let Some(rules) = rules.map_err(|why| Ending::failed(Reason::InvalidDevice, &why))? else {
            return Ok(Order::LoadDevice);
        };
        let taints = Taints::before_release(&self.record, node);
        if taints != node.taints {
            return Ok(Order::Taint(taints));
        }
        if self.intent.is_some() {
            return Ok(self.run(Operation::Off, &rules, view, now));
        }
        // Waiting for volumes writes nothing, so it needs no new answer.
        let only_waiting = self.release != Release::Pods
            && node.taints == Taints::during_release(&self.record, node);
        let reading = (self.reading)
            .filter(|reading| only_waiting || now.moment.since(reading.at) < READING_KEEPS);
        match reading {
            None => self.read_power(&rules, view, now),
            Some(reading) if !reading.on => self.prove_and_release(view, node, now),
            Some(_) if self.has_restarted(node) => Err(self.restarted()),
            Some(reading) => match self.settle(now) {
                Some(wait) => Ok(wait),
                None if reading.at < self.settles_at => self.read_power(&rules, view, now),
                None => self.switch_off(&rules, view, node, now),
            },
        }
    }

    /// Voids the proof, and the reading behind it, at any sign of life.
    fn listen(&mut self, view: View<'_>, node: &Node, now: Now) -> Result<(), Ending> {
        let renewed_at = view.heartbeat.renewed_at;
        let proof = self.record.proof.as_ref();
        let renewed = (self.heartbeat.observe(renewed_at, now.moment) && self.listening)
            || proof.is_some_and(|proof| proof.lease_renewed_at != renewed_at);
        let booted = proof.is_some_and(|proof| proof.boot_id != node.boot_id);
        self.listening |= self.reading.is_some_and(|reading| !reading.on);
        if renewed || booted {
            self.record.proof = None;
            self.reading = None;
            self.release = Release::Pods;
        }
        if !renewed {
            return Ok(());
        }
        let signs = self.record.signs_of_life.unwrap_or(0).saturating_add(1);
        self.record.signs_of_life = Some(signs);
        if signs <= RENEWALS_IN_FLIGHT {
            return Ok(());
        }
        let message = format!(
            "the device said \"off\", but {} goes on renewing its Lease; the device probably switches another machine, \
             so check that node's parameters in FencePolicy {}",
            self.record.node_name,
            self.record.policy.as_deref().unwrap_or_default()
        );
        Err(Ending::failed(Reason::NodeStillAlive, &message))
    }

    fn read_power(
        &mut self,
        rules: &DeviceRules,
        view: View<'_>,
        now: Now,
    ) -> Result<Order, Ending> {
        let (failures, failed_at) = self.failed_readings;
        let mut words = format!("asking device {} for the power state", rules.name);
        if let Some(last) = self.record.attempts.last().filter(|_| failures > 0) {
            if failures >= rules.attempts {
                return Err(device_failed(last, "did not tell the power state"));
            }
            let why = last.message.as_deref().unwrap_or_default();
            words += &format!("; attempt {failures} of {} failed: {why}", rules.attempts);
        }
        self.doing = (Reason::ReadingPower, words);
        Ok(match failures > 0 && now.moment < failed_at + RETRY_AFTER {
            true => Order::Wait(failed_at + RETRY_AFTER),
            false => self.run(Operation::Status, rules, view, now),
        })
    }

    /// Given that the power is on: whether it has been off since the job began.
    fn has_restarted(&self, node: &Node) -> bool {
        self.record.devices.iter().any(|device| device.seen_off)
            || (self.record.may_have_switched_off()
                && self.record.boot_id.as_ref() != Some(&node.boot_id))
    }

    fn restarted(&mut self) -> Ending {
        self.record.proof = None;
        let message = format!(
            "{} was off and something else has switched it on; it is not switched off twice, so create another job if it must be",
            self.record.node_name
        );
        Ending::failed(Reason::NodeRestarted, &message)
    }

    fn switch_off(
        &mut self,
        rules: &DeviceRules,
        view: View<'_>,
        node: &Node,
        now: Now,
    ) -> Result<Order, Ending> {
        if let Some(last) = self.exhausted(Operation::Off, rules) {
            return Err(device_failed(last, "did not switch the power off"));
        }
        self.record.boot_id = Some(node.boot_id.clone());
        self.intend(Operation::Off, now);
        let words = format!(
            "switching {} off through device {}",
            self.record.node_name, rules.name
        );
        self.doing = (Reason::PoweringOff, words);
        Ok(self.run(Operation::Off, rules, view, now))
    }

    fn run(&self, operation: Operation, rules: &DeviceRules, view: View<'_>, now: Now) -> Order {
        let left = Duration::try_from(view.job.deadline.duration_since(now.wall)).ok();
        let left = left.filter(|_| self.record.proved_at.is_none());
        Order::Run {
            operation,
            timeout: left.map_or(rules.timeout, |left| left.min(rules.timeout)),
            cancellable: true,
        }
    }

    fn prove_and_release(
        &mut self,
        view: View<'_>,
        node: &Node,
        now: Now,
    ) -> Result<Order, Ending> {
        let name = self.record.node_name.clone();
        if self.record.proof.is_none() {
            if !self.is_silent(view, node, now) {
                let words = format!(
                    "the device says \"off\"; waiting until the Lease of {name} has been silent for {:?}, in case that was another machine",
                    view.heartbeat.telling_silence()
                );
                self.doing = (Reason::AwaitingSilence, words);
                return Ok(Order::Wait(now.moment + LOOK_EVERY));
            }
            self.record.proved_at.get_or_insert(now.wall);
            self.record.proof = Some(Proof {
                boot_id: node.boot_id.clone(),
                lease_renewed_at: view.heartbeat.renewed_at,
            });
        }
        let order = match &self.release {
            Release::Pods => {
                self.doing = (
                    Reason::ReleasingPods,
                    format!("{name} is proved off; deleting its pods"),
                );
                Order::DeletePods
            }
            Release::Volumes(None) => Order::ListVolumes,
            Release::Volumes(Some((volumes, _))) if volumes.is_empty() => {
                let message = format!("{name} was proved off, and its pods and volumes are free");
                return Err(Ending::new(Phase::Succeeded, Reason::Fenced, &message));
            }
            Release::Volumes(Some((volumes, listed_at))) => {
                let words = format!(
                    "waiting for {} VolumeAttachment(s) of {name} to go, such as {}; if they stay, mend the CSI driver, or delete this job to stop waiting",
                    volumes.len(),
                    volumes[..volumes.len().min(VOLUMES_NAMED)].join(", ")
                );
                self.doing = (Reason::AwaitingDetach, words);
                match now.moment < *listed_at + LOOK_EVERY {
                    true => Order::Wait(*listed_at + LOOK_EVERY),
                    false => Order::ListVolumes,
                }
            }
        };
        let taints = Taints::during_release(&self.record, node);
        Ok(if taints == node.taints {
            order
        } else {
            Order::Taint(taints)
        })
    }

    /// A device's "off" is believed only of a node that has stopped renewing its Lease.
    fn is_silent(&self, view: View<'_>, node: &Node, now: Now) -> bool {
        let watched = (self.heartbeat.since())
            .is_some_and(|since| view.asked_at.since(since) >= view.heartbeat.telling_silence());
        // The node controller has done the watching, but is slow to notice a return. Comparing
        // clocks only ever rules its word out.
        let known = node.ready.is_none()
            && view.heartbeat.looks_old(now.wall)
            && self.record.signs_of_life.is_none();
        watched || known
    }
}

fn device_failed(last: &Attempt, what: &str) -> Ending {
    let phase = match last.result {
        Some(RunResult::TimedOut) => Phase::TimedOut,
        _ => Phase::Failed,
    };
    let message = format!(
        "device {} {what}; check its address and login with `nodebaton fence run`. Last attempt: {}",
        last.device,
        (last.message.as_deref()).unwrap_or("the agent reported success, but the power stayed on")
    );
    Ending::new(phase, Reason::DeviceFailed, &message)
}
