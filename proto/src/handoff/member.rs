//! One shim's decisions.
//!
//! - Its daemon runs only between [`Action::Acquire`] and [`Action::Release`], and it releases only
//!   when every process of the daemon is reaped.
//! - It is Ready from its daemon's first readiness until it fails or leaves, also while it hands
//!   over, is parked and takes the duty back.
//! - With no other member of its unit it sets no deadline and does not outlive its daemon.

mod serving;
mod waiting;

use std::time::Duration;

use super::{
    check::Health,
    format::{Baton, Identity, Phase, Reason, Record, Token},
    proof::Look,
    roster::Roster,
};
use crate::time::Moment;

/// How long a member that ought to act at once is given, before the others take it for frozen.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// What a shim was started with.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Settings {
    /// Who it is.
    pub who: Identity,
    /// The inode number of its PID namespace.
    pub pid_namespace: u64,
    /// How long its daemon may be unready.
    pub ready_timeout: Duration,
    /// How long its daemon may take to stop.
    pub stop_timeout: Duration,
}

/// All that a shim knows at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Observation<'a> {
    /// The directory.
    pub roster: &'a Roster,
    /// Whether this shim has the lock.
    pub has_lock: bool,
    /// Its own look for a dead holder's processes, if the lock is abandoned.
    pub look: Look,
    /// Its daemon.
    pub daemon: &'a Daemon,
    /// Whether it has been told to terminate.
    pub terminating: bool,
    /// The time.
    pub now: Moment,
}

/// The state of a shim's own daemon.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Daemon {
    /// Its main process runs.
    Running(Health),
    /// Its main process has ended in this way, and others are left.
    Dying(Reason),
    /// It has no process. The last one ended in this way.
    Gone(Reason),
}

/// What the shim must do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Try the lock without waiting, and keep it only if its file is still as the roster shows it.
    Acquire,
    /// Start the daemon.
    Start,
    /// Ask the daemon to stop.
    Stop,
    /// Kill the daemon's processes until none is left.
    Kill,
    /// Write this into the lock file, and unlock.
    Release(Baton),
    /// Ask the dead holder's processes to stop, or kill them, if they can be reached.
    EndStrays {
        /// Kill them.
        by_force: bool,
    },
    /// End the shim.
    Exit(Exit),
}

/// Why a shim ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Exit {
    /// It was told to, and ran no daemon at the time.
    Dismissed,
    /// It was told to, and its daemon has stopped.
    Terminated,
    /// Its daemon ended, and there is no other member.
    DaemonEnded,
    /// Its daemon failed a check, and there is no other member.
    CheckFailed,
}

/// The state machine of one shim.
///
/// Call [`step`](Self::step) whenever anything in the [`Observation`] may have changed, and at
/// [`wake_at`](Self::wake_at). After each call publish [`record`](Self::record) if it changed, then
/// perform the action, if any, and step again.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    settings: Settings,
    record: Record,
    state: State,
    wake_at: Option<Moment>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum State {
    /// A candidate, parked or failed.
    Waiting(waiting::Wait),
    Starting(serving::Start),
    Holding(serving::Hold),
    Stopping(serving::Stop),
    Exiting(Exit),
}

impl Member {
    /// A shim that has just started. `earlier` is the record of its container's last run.
    pub fn new(settings: Settings, earlier: Option<&Record>, now: Moment) -> Self {
        let budget = settings.ready_timeout + settings.stop_timeout;
        let mut member = Self {
            record: Record {
                who: settings.who.clone(),
                born: earlier.map_or(now, |earlier| earlier.born),
                phase: Phase::Candidate,
                ready: false,
                leaving: false,
                detail: None,
                waiting: None,
                handoff: None,
                budget_ms: millis(budget),
                failures: earlier.map_or(0, |earlier| earlier.failures),
                refused: Vec::new(),
                sighting: None,
                last: earlier.and_then(|earlier| earlier.last.clone()),
            },
            settings,
            state: State::Waiting(waiting::Wait::default()),
            wake_at: None,
        };
        match earlier.map(|earlier| (earlier.phase, earlier)) {
            None | Some((Phase::Candidate | Phase::Unknown, _)) => {}
            Some((Phase::HandingOver | Phase::Parked, _)) => member.park(),
            Some((Phase::Failed, earlier)) => member.enter(Phase::Failed, earlier.detail.clone()),
            Some((Phase::Starting | Phase::Holding | Phase::Stopping, _)) => {
                member.fail("its shim was killed while it had the lock".into());
            }
        }
        member
    }

    /// What to publish.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// When to step again if nothing happens.
    pub fn wake_at(&self) -> Option<Moment> {
        self.wake_at
    }

    /// Decides what to do next.
    pub fn step(&mut self, seen: &Observation<'_>) -> Option<Action> {
        self.wake_at = None;
        self.record.leaving = seen.terminating;
        self.record.refused.retain(|refusal| {
            (seen.roster.member(refusal.token)).is_some_and(|other| other.phase == Phase::Candidate)
        });
        match self.state.clone() {
            State::Waiting(wait) => self.wait(wait, seen),
            State::Starting(start) => self.start(start, seen),
            State::Holding(hold) => self.hold(hold, seen),
            State::Stopping(stop) => self.stop(stop, seen),
            State::Exiting(exit) => Some(Action::Exit(exit)),
        }
    }

    /// Whether `deadline` has come. If not, the member wakes for it.
    fn reached(&mut self, deadline: Moment, now: Moment) -> bool {
        if now < deadline {
            self.wake_at = Some(self.wake_at.map_or(deadline, |other| other.min(deadline)));
        }
        now >= deadline
    }

    fn others<'a>(&'a self, roster: &'a Roster) -> impl Iterator<Item = &'a Record> {
        let me = &self.record.who;
        (roster.of_unit(&me.unit)).filter(|other| other.who.token != me.token)
    }

    fn is_alone(&self, roster: &Roster) -> bool {
        self.others(roster).next().is_none()
    }

    fn token(&self) -> Token {
        self.record.who.token
    }

    fn enter(&mut self, phase: Phase, detail: Option<Reason>) {
        self.record.phase = phase;
        self.record.detail = detail;
        self.record.waiting = None;
    }

    fn park(&mut self) {
        self.enter(Phase::Parked, None);
        self.record.ready = true;
    }

    fn fail(&mut self, reason: Reason) {
        self.enter(Phase::Failed, Some(reason));
        self.record.ready = false;
        self.record.failures = self.record.failures.saturating_add(1);
    }
}

fn millis(span: Duration) -> u64 {
    u64::try_from(span.as_millis()).unwrap_or(u64::MAX)
}
