//! The end of a job, however it came: put the taints right, and switch on what a Reboot switched off.
//! The ending is stored first, so a successor comes straight here and never releases or switches off.

use super::{Execution, Order};
use crate::fence::{
    facts::{Node, Now},
    record::{Ending, Operation, Phase, Reason, RunResult},
    taints::Taints,
};

impl Execution {
    pub(super) fn wind_down(&mut self, node: Option<&Node>, now: Now) -> Option<Order> {
        let ending = self.record.ending.clone()?;
        let taint = node.and_then(|node| {
            let taints = Taints::after(&self.record, node);
            (taints != node.taints).then_some(Order::Taint(taints))
        });
        // What refuses the write, such as an admission webhook, may need this very node to be on.
        if taint.is_some() && self.hindrance.is_none() {
            return taint;
        }
        let power = match self.record.owes_power_on() {
            true => self.switch_on(now),
            false => Ok(None),
        };
        let ending = match power {
            Ok(Some(order)) => return Some(order),
            Ok(None) => self.with_power_state(&ending),
            Err(why) => self.left_off(&ending, &why),
        };
        taint.or_else(|| self.finish(&ending, now))
    }

    /// `Ok(None)` once the device says "on".
    fn switch_on(&mut self, now: Now) -> Result<Option<Order>, String> {
        let Some(rules) = self.rules()? else {
            return Ok(Some(Order::LoadDevice));
        };
        // A device that has just agreed is asked at once, and the right answer ends the wait.
        if !self.awaits_confirmation()
            && let Some(wait) = self.settle(now)
        {
            self.failed_readings.0 = 0;
            return Ok(Some(wait));
        }
        // A late command may have overtaken any earlier answer.
        let reading = self.reading.filter(|reading| reading.at >= self.settles_at);
        let operation = match reading {
            _ if self.intent.is_some() => Operation::On,
            Some(reading) if reading.on => return Ok(None),
            None if self.failed_readings.0 == 0 => Operation::Status,
            // A device that cannot tell its state may still obey.
            _ => {
                if let Some(last) = self.exhausted(Operation::On, &rules) {
                    let why = last.message.as_deref();
                    return Err(why.unwrap_or("the device did not confirm it").into());
                }
                self.intend(Operation::On, now);
                Operation::On
            }
        };
        let words = format!(
            "switching {} on through device {}",
            self.record.node_name, rules.name
        );
        self.doing = (Reason::PoweringOn, words);
        Ok(Some(Order::Run {
            operation,
            timeout: rules.timeout,
            cancellable: false,
        }))
    }

    fn awaits_confirmation(&self) -> bool {
        let last = self.record.attempts.last();
        last.is_some_and(|last| last.result == Some(RunResult::Done))
    }

    fn with_power_state(&self, ending: &Ending) -> Ending {
        let power = match &self.record {
            record if record.owes_power_on() => "The power is on again",
            record if record.proof.is_some() && !record.may_have_switched_off() => {
                "The node was off before the job, and stays off"
            }
            record if record.proof.is_some() => "The node stays off",
            record if record.may_have_switched_off() => "The power may be off",
            _ => "The power was not touched",
        };
        Ending::new(
            ending.phase,
            ending.reason,
            &format!("{}. {power}", ending.message.trim_end_matches('.')),
        )
    }

    fn left_off(&self, ending: &Ending, why: &str) -> Ending {
        let message = format!(
            "{} may be off and could not be switched on, so do that by hand ({why}). Before that: {}",
            self.record.node_name, ending.message
        );
        match ending.phase {
            Phase::Succeeded => Ending::failed(Reason::PowerOnFailed, &message),
            phase => Ending::new(phase, ending.reason, &message),
        }
    }
}
