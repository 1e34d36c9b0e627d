//! A member with the lock: starting, holding or stopping its daemon.

use std::time::Duration;

use super::{Action, Daemon, Exit, Member, Observation, State, millis, waiting::Wait};
use crate::{
    handoff::{
        check::Health,
        format::{Baton, Outcome, Phase, Reason, Refusal, Token},
    },
    report::HandoffResult,
    time::Moment,
};

/// A daemon that served for this long starts its count of failures afresh.
const A_GOOD_WHILE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Start {
    since: Moment,
    down_since: Moment,
    /// What to report once the daemon is ready. A cold start reports nothing.
    ending: Option<(Token, HandoffResult, Option<Reason>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Hold {
    since: Moment,
    unready_since: Option<Moment>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Stop {
    cause: Cause,
    since: Moment,
    down_since: Moment,
    killed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Cause {
    HandOver(Token),
    Leaving,
    Failure(Reason, Exit),
}

impl Member {
    pub(super) fn begin_start(
        &mut self,
        baton: Option<Baton>,
        seen: &Observation<'_>,
    ) -> Option<Action> {
        let returning = self.record.phase == Phase::Parked;
        let baton = baton.filter(|baton| returning || baton.from.id != self.record.who.id);
        let down_since = baton.as_ref().map_or(seen.now, |baton| baton.down_since);
        if seen.terminating {
            self.state = State::Exiting(Exit::Dismissed);
            return Some(Action::Release(self.baton(
                &Cause::Leaving,
                down_since,
                seen.now,
            )));
        }
        let ending = baton.map(|baton| {
            let (id, mut reason) = (baton.handoff(), baton.reason);
            match baton.to {
                Some(token) if token == self.token() => {
                    return (id, HandoffResult::HandedOver, None);
                }
                Some(token) => {
                    let late = Reason::from(match seen.roster.member(token) {
                        Some(_) => "the successor did not take the lock in time",
                        None => "the successor went away before it took the lock",
                    });
                    self.record.refused.push(Refusal {
                        token,
                        reason: late.clone(),
                    });
                    reason = Some(late);
                }
                None => {}
            }
            match returning {
                true => (id, HandoffResult::RolledBack, reason),
                false => (id, HandoffResult::TakenOver, reason),
            }
        });
        self.record.sighting = None;
        self.record.handoff = ending.as_ref().map(|(id, ..)| *id);
        self.enter(
            Phase::Starting,
            ending.clone().and_then(|(.., reason)| reason),
        );
        self.state = State::Starting(Start {
            since: seen.now,
            down_since,
            ending,
        });
        Some(Action::Start)
    }

    pub(super) fn start(&mut self, start: Start, seen: &Observation<'_>) -> Option<Action> {
        if let Some(cause) = cause_to_stop(seen) {
            return self.begin_stop(cause, start.down_since, seen);
        }
        match seen.daemon {
            Daemon::Running(Health::Ready(ready_at)) => {
                if let Some((id, result, reason)) = start.ending {
                    self.record.last = Some(Outcome {
                        id,
                        result,
                        gap_ms: millis(ready_at.since(start.down_since)),
                        reason,
                        at: seen.now,
                    });
                }
                self.enter(Phase::Holding, None);
                self.record.ready = true;
                self.state = State::Holding(Hold {
                    since: seen.now,
                    unready_since: None,
                });
                // Published first, so that this phase is not skipped if a successor is waiting.
                self.wake_at = Some(seen.now);
                None
            }
            Daemon::Running(Health::Unready(why))
                if self.reached(start.since + self.settings.ready_timeout, seen.now) =>
            {
                self.record.ready = false;
                if self.is_alone(seen.roster) {
                    return None;
                }
                self.begin_stop(self.unready_too_long(why), start.down_since, seen)
            }
            _ => None,
        }
    }

    pub(super) fn hold(&mut self, mut hold: Hold, seen: &Observation<'_>) -> Option<Action> {
        if seen.now.since(hold.since) >= A_GOOD_WHILE {
            self.record.failures = 0;
        }
        if let Some(cause) = cause_to_stop(seen) {
            return self.begin_stop(cause, seen.now, seen);
        }
        if let Daemon::Running(Health::Unready(why)) = seen.daemon {
            let since = *hold.unready_since.get_or_insert(seen.now);
            self.record.ready = false;
            self.record.detail = Some(why.clone());
            // The rollout stalls on an unready pod, so nothing else would bring the old one back.
            if self
                .others(seen.roster)
                .any(|other| other.phase == Phase::Parked)
                && self.reached(since + self.settings.ready_timeout, seen.now)
            {
                return self.begin_stop(self.unready_too_long(why), since, seen);
            }
        } else {
            hold.unready_since = None;
            self.record.ready = true;
            self.record.detail = None;
        }
        self.state = State::Holding(hold);
        let successor = self.others(seen.roster).find(|other| {
            other.phase == Phase::Candidate
                && !self
                    .record
                    .refused
                    .iter()
                    .any(|refusal| refusal.token == other.who.token)
                && seen.roster.permission(other).is_ok()
        })?;
        self.begin_stop(Cause::HandOver(successor.who.token), seen.now, seen)
    }

    fn unready_too_long(&self, why: &Reason) -> Cause {
        let limit = self.settings.ready_timeout;
        Cause::Failure(
            format!("the daemon was not ready within {limit:?}: {why}").into(),
            Exit::CheckFailed,
        )
    }

    fn begin_stop(
        &mut self,
        cause: Cause,
        down_since: Moment,
        seen: &Observation<'_>,
    ) -> Option<Action> {
        let baton = self.baton(&cause, down_since, seen.now);
        let noteworthy =
            !self.is_alone(seen.roster) || matches!(cause, Cause::Failure(_, Exit::CheckFailed));
        self.record.handoff = noteworthy.then(|| baton.handoff());
        match &cause {
            Cause::HandOver(_) => self.enter(Phase::HandingOver, None),
            Cause::Leaving | Cause::Failure(..) => {
                self.enter(Phase::Stopping, baton.reason);
                self.record.ready = false;
            }
        }
        let stop = Stop {
            cause,
            since: seen.now,
            down_since,
            killed: false,
        };
        self.state = State::Stopping(stop.clone());
        match seen.daemon {
            Daemon::Running(_) => Some(Action::Stop),
            _ => self.stop(stop, seen),
        }
    }

    pub(super) fn stop(&mut self, stop: Stop, seen: &Observation<'_>) -> Option<Action> {
        let kill = match seen.daemon {
            Daemon::Gone(_) => return Some(self.release(stop, seen)),
            Daemon::Dying(_) => true,
            // With nobody waiting, the kubelet's grace period is the only limit on a termination.
            Daemon::Running(_) if stop.cause == Cause::Leaving && self.is_alone(seen.roster) => {
                false
            }
            Daemon::Running(_) => self.reached(stop.since + self.settings.stop_timeout, seen.now),
        };
        (kill && !stop.killed).then(|| {
            self.state = State::Stopping(Stop {
                killed: true,
                ..stop
            });
            Action::Kill
        })
    }

    fn release(&mut self, stop: Stop, seen: &Observation<'_>) -> Action {
        let baton = self.baton(&stop.cause, stop.down_since, seen.now);
        self.state = State::Waiting(Wait::Idle);
        match stop.cause {
            Cause::HandOver(_) => self.park(),
            Cause::Leaving => {
                // If the container is only being restarted, it comes back to ask again.
                self.enter(Phase::Candidate, None);
                self.record.handoff = None;
                self.state = State::Exiting(Exit::Terminated);
            }
            Cause::Failure(reason, exit) => {
                self.fail(reason);
                if self.is_alone(seen.roster) {
                    self.state = State::Exiting(exit);
                }
            }
        }
        Action::Release(baton)
    }

    fn baton(&self, cause: &Cause, down_since: Moment, now: Moment) -> Baton {
        let id = &self.record.who.id;
        let (to, reason) = match cause {
            Cause::HandOver(token) => (Some(*token), None),
            Cause::Leaving => (None, Some(format!("{id} was told to terminate").into())),
            Cause::Failure(reason, _) => (None, Some(reason.clone())),
        };
        Baton {
            from: self.record.who.clone(),
            to,
            reason,
            down_since,
            at: now,
        }
    }
}

fn cause_to_stop(seen: &Observation<'_>) -> Option<Cause> {
    match seen.daemon {
        _ if seen.terminating => Some(Cause::Leaving),
        Daemon::Dying(how) | Daemon::Gone(how) => {
            Some(Cause::Failure(how.clone(), Exit::DaemonEnded))
        }
        Daemon::Running(Health::Dead(why)) => Some(Cause::Failure(
            format!("the daemon failed its liveness check: {why}").into(),
            Exit::CheckFailed,
        )),
        Daemon::Running(_) => None,
    }
}
