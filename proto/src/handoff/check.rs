//! When a daemon's checks run, and what their results add up to.

use std::time::Duration;

use super::format::Reason;
use crate::time::Moment;

/// A daemon's health.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Health {
    /// Its readiness check has not passed yet, or has stopped passing.
    Unready(Reason),
    /// Its readiness check passes, and has since this moment.
    Ready(Moment),
    /// Its liveness check has failed.
    Dead(Reason),
}

/// How one check is repeated.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    /// The time between two runs.
    pub interval: Duration,
    /// How many failures in a row count.
    pub failures: u32,
}

/// The results of one check for one start of a daemon.
#[derive(Clone, Debug)]
pub struct Tally {
    pace: Pace,
    started: Moment,
    due: Moment,
    failures: u32,
    has_passed: bool,
    verdict: Result<Moment, Reason>,
}

impl Tally {
    /// For a readiness check, which fails until it has passed.
    pub fn failing(pace: Pace, now: Moment) -> Self {
        Self {
            pace,
            started: now,
            due: now,
            failures: 0,
            has_passed: false,
            verdict: Err("its check has not answered".into()),
        }
    }

    /// For a liveness check, which passes until it has failed.
    pub fn passing(pace: Pace, now: Moment) -> Self {
        let mut tally = Self::failing(pace, now);
        tally.add(Ok(()), now);
        tally
    }

    /// When the check should run next.
    pub fn due(&self) -> Moment {
        self.due
    }

    /// Since when the check has been passing, or why it fails.
    pub fn verdict(&self) -> &Result<Moment, Reason> {
        &self.verdict
    }

    /// Counts one run.
    pub fn add(&mut self, result: Result<(), Reason>, now: Moment) {
        match result {
            Ok(()) => {
                self.failures = 0;
                self.has_passed = true;
                self.verdict = Ok(*self.verdict.as_ref().unwrap_or(&now));
            }
            Err(reason) => {
                self.failures = self.failures.saturating_add(1);
                if self.verdict.is_err() || self.failures >= self.pace.failures {
                    self.verdict = Err(reason);
                }
            }
        }
        self.due = match self.has_passed {
            true => now + self.pace.interval,
            false => now + retry_delay(now.since(self.started)).min(self.pace.interval),
        };
    }
}

/// How long to wait before looking again for something that has been awaited for `waited`. It adds
/// at most an eighth to the wait.
pub fn retry_delay(waited: Duration) -> Duration {
    (waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(500))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PACE: Pace = Pace {
        interval: Duration::from_secs(2),
        failures: 3,
    };

    fn at(millis: u64) -> Moment {
        Moment::from_origin(Duration::from_millis(millis))
    }

    #[test]
    fn a_starting_daemon_is_checked_often_and_a_ready_one_at_the_interval() {
        let mut tally = Tally::failing(PACE, at(0));
        tally.add(Err("refused".into()), at(80));
        assert_eq!(
            (tally.due(), tally.verdict()),
            (at(90), &Err("refused".into()))
        );
        tally.add(Ok(()), at(90));
        assert_eq!((tally.due(), tally.verdict()), (at(2090), &Ok(at(90))));
    }

    #[test]
    fn only_failures_in_a_row_count() {
        let mut tally = Tally::passing(PACE, at(0));
        for passes in [false, false, true, false, false] {
            tally.add(if passes { Ok(()) } else { Err("no".into()) }, at(1));
            assert_eq!(tally.verdict(), &Ok(at(0)));
        }
        tally.add(Err("third".into()), at(2));
        assert_eq!(tally.verdict(), &Err("third".into()));
    }
}
