//! A member without the lock: a candidate, parked or failed.

use std::time::Duration;

use super::{Action, Exit, Member, Observation, PATIENCE, State};
use crate::{
    handoff::{
        check::retry_delay,
        format::{Baton, Holder, Outcome, Phase, Reason, Record, Sighting, Token},
        proof::{self, Look, NAMESPACE_TEARDOWN, Verdict},
        roster::Lock,
    },
    report::HandoffResult,
    time::Moment,
};

const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Wait {
    #[default]
    Idle,
    /// This holder has been asked to hand over since then.
    Asking(Token, Moment),
    /// This holder was found dead, and its processes may live.
    Proving {
        dead: Token,
        since: Moment,
        asked_to_stop: bool,
        look_at: Moment,
    },
    /// The lock may be taken.
    InLine {
        baton: Option<Baton>,
        since: Moment,
        try_at: Moment,
    },
}

impl Member {
    pub(super) fn wait(&mut self, wait: Wait, seen: &Observation<'_>) -> Option<Action> {
        if let (true, Wait::InLine { baton, .. }) = (seen.has_lock, &wait) {
            return self.begin_start(baton.clone(), seen);
        }
        if seen.terminating {
            return Some(Action::Exit(Exit::Dismissed));
        }
        if let Some(reason) = seen.roster.refusal(&self.record) {
            self.fail(reason.clone());
        }
        self.state = State::Waiting(Wait::Idle);
        self.record.sighting = None;
        self.record.waiting = None;
        match seen.roster.lock(&self.record.who.unit) {
            Lock::Held(holder) => {
                self.ask(holder, &wait, seen);
                None
            }
            Lock::Abandoned(dead) => self.prove(dead, wait, seen),
            Lock::Free(baton) => self.queue(baton.cloned(), &wait, seen),
        }
    }

    fn ask(&mut self, holder: &Record, wait: &Wait, seen: &Observation<'_>) {
        if self.record.phase != Phase::Candidate {
            return;
        }
        let under_way = holder.phase == Phase::HandingOver && holder.handoff == Some(self.token());
        if !under_way && let Err(reason) = seen.roster.permission(&self.record) {
            return self.explain(self.token(), reason);
        }
        self.explain(
            self.token(),
            format!("asking {} to hand over", holder.who.id).into(),
        );
        // A terminating holder has its pod's grace period, and the kubelet keeps that deadline.
        if holder.leaving {
            return;
        }
        let since = match *wait {
            Wait::Asking(asked, since) if asked == holder.who.token => since,
            _ => seen.now,
        };
        self.state = State::Waiting(Wait::Asking(holder.who.token, since));
        let limit = Duration::from_millis(holder.budget_ms).saturating_add(PATIENCE);
        if self.reached(since + limit, seen.now) {
            let reason = Reason::from(format!(
                "{} did not release the lock within {limit:?}",
                holder.who.id
            ));
            self.record.last = Some(Outcome {
                id: self.token(),
                result: HandoffResult::Aborted,
                gap_ms: 0,
                reason: Some(reason.clone()),
                at: seen.now,
            });
            self.fail(reason);
        }
    }

    fn prove(&mut self, dead: &Holder, wait: Wait, seen: &Observation<'_>) -> Option<Action> {
        let (token, now) = (dead.who.token, seen.now);
        self.record.sighting = seen.look.gone().map(|gone| Sighting { token, gone });
        let (since, asked_to_stop, look_at) = match wait {
            Wait::Proving {
                dead,
                since,
                asked_to_stop,
                look_at,
            } if dead == token => (since, asked_to_stop, look_at),
            Wait::InLine {
                baton: Some(ref baton),
                ..
            } if baton.from.token == token => (baton.down_since, false, now),
            _ => (now, false, now),
        };
        let me = &self.settings;
        let verdict = proof::judge(dead, seen.look, seen.roster, &me.who, me.pid_namespace);
        let (id, unit) = (&dead.who.id, &dead.who.unit);
        let reason = match verdict {
            Verdict::Present => format!("the shim of {id} died; waiting for its processes to end"),
            Verdict::Killed if !self.reached(since + NAMESPACE_TEARDOWN, now) => {
                format!("the container of {id} was killed; waiting for its processes to end")
            }
            Verdict::Unknown => format!(
                "the shim of {id} died unseen; once its processes have ended, delete {unit}.lock"
            ),
            Verdict::Gone | Verdict::Killed => {
                let baton = Baton {
                    from: dead.who.clone(),
                    to: None,
                    reason: Some(format!("the shim of {id} died").into()),
                    down_since: since,
                    at: since,
                };
                return self.queue(Some(baton), &wait, seen);
            }
        };
        self.explain(token, reason.into());

        let due = self.reached(look_at, now);
        let look_at = if due {
            now + retry_delay(now.since(since))
        } else {
            look_at
        };
        self.reached(look_at, now);
        let by_force = self.reached(since + self.settings.stop_timeout, now);
        let signal = seen.look == Look::Present && due && (by_force || !asked_to_stop);
        self.state = State::Waiting(Wait::Proving {
            dead: token,
            since,
            asked_to_stop: asked_to_stop || signal,
            look_at,
        });
        signal.then_some(Action::EndStrays { by_force })
    }

    /// Takes a free lock once those with a better claim have had their chance.
    fn queue(
        &mut self,
        baton: Option<Baton>,
        wait: &Wait,
        seen: &Observation<'_>,
    ) -> Option<Action> {
        if let Some(reason) = &seen.roster.orders.held_back {
            self.explain(self.token(), reason.clone());
            return None;
        }
        let (since, mut try_at) = match wait {
            Wait::InLine {
                baton: known,
                since,
                try_at,
            } if *known == baton => (*since, *try_at),
            _ => (seen.now, seen.now),
        };
        let named = baton.as_ref().and_then(|baton| baton.to);
        let place = seen.roster.place_in_line(&self.record, named);
        let turn = since + PATIENCE * u32::try_from(place).unwrap_or(u32::MAX) + self.backoff(seen);
        let due = self.reached(turn.max(try_at), seen.now);
        if due {
            // The lock can be busy for a moment though its file says free.
            try_at = seen.now + retry_delay(seen.now.since(turn));
        }
        self.state = State::Waiting(Wait::InLine {
            baton,
            since,
            try_at,
        });
        due.then_some(Action::Acquire)
    }

    /// A member that is alone exits when it fails, and its container's restarts have their own delay.
    fn backoff(&self, seen: &Observation<'_>) -> Duration {
        match self.record.failures.checked_sub(2) {
            Some(more) if self.record.phase == Phase::Failed && !self.is_alone(seen.roster) => {
                Duration::from_secs(1 << more.min(8)).min(LONGEST_BACKOFF)
            }
            _ => Duration::ZERO,
        }
    }

    fn explain(&mut self, handoff: Token, reason: Reason) {
        self.record.handoff = Some(handoff);
        self.record.waiting = Some(reason);
    }
}
