//! What came of one run of an agent.

use std::time::Duration;

use nix::sys::signal::Signal;
use nodebaton_proto::{
    fence::protocol::{Action, Power, Redactor, Verdict, verdict},
    text::one_line,
};

use super::{dependencies::CANNOT_RUN, supervisor::Run};

const SUMMARY_LIMIT: usize = 512;
/// The cause of a failure is in an agent's last lines, though seldom in the very last.
const QUOTED_LINES: usize = 3;

#[derive(Clone, Debug)]
pub(crate) struct Outcome {
    pub(in crate::fence) action: &'static str,
    pub(crate) ending: Ending,
    /// Set only by a status action that is done. Nothing else is proof of off.
    pub(crate) power: Option<Power>,
    /// False only if the agent certainly never started.
    pub(crate) may_have_acted: bool,
    pub(crate) elapsed: Duration,
    /// Redacted and bounded, like `stderr`.
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    /// Set only by `identify`, with the bytes in the order in which the BMC gave them.
    pub(crate) system_uuid: Option<[u8; 16]>,
    /// One redacted line on why `identify` got no UUID from a device that should have one.
    pub(crate) uuid_problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Ending {
    Done,
    Failed {
        code: i32,
    },
    /// By a signal that was not ours.
    Signalled {
        signal: i32,
    },
    TimedOut,
    ClaimExpired,
    Cancelled,
    /// The fault is not the agent's or the device's, but this host's.
    Broken(String),
}

impl Ending {
    /// One of a closed set, for metrics and JSON.
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Failed { .. } => "failed",
            Self::Signalled { .. } => "signalled",
            Self::TimedOut => "timed_out",
            Self::ClaimExpired => "claim_expired",
            Self::Cancelled => "cancelled",
            Self::Broken(_) => "broken",
        }
    }
}

impl Outcome {
    pub(super) fn new(action: &'static str, run: Run, redactor: &Redactor) -> Self {
        Self {
            action,
            ending: run.ending,
            power: None,
            may_have_acted: run.started,
            elapsed: run.elapsed,
            stdout: redactor.text(&run.stdout),
            stderr: redactor.text(&run.stderr),
            system_uuid: None,
            uuid_problem: None,
        }
    }

    pub(super) fn of_action(action: Action, run: Run, redactor: &Redactor) -> Self {
        let code = match run.ending {
            Ending::Done => 0,
            Ending::Failed { code } => code,
            _ => return Self::new(action.as_str(), run, redactor),
        };
        let (ending, power) = match verdict(action, code, &run.stdout) {
            Verdict::Done(power) => (Ending::Done, power),
            Verdict::Failed => (Ending::Failed { code }, None),
        };
        Self {
            ending,
            power,
            ..Self::new(action.as_str(), run, redactor)
        }
    }

    /// One redacted line for a status, an Event or a log.
    pub(crate) fn summary(&self) -> String {
        let seconds = self.elapsed.as_secs_f64();
        let what = match (&self.ending, self.power) {
            (Ending::Done, Some(power)) => return format!("the power is {power} ({seconds:.1}s)"),
            (Ending::Done, None) => return format!("{} succeeded ({seconds:.1}s)", self.action),
            (Ending::Failed { code: 0 }, _) => {
                "gave an answer that its exit code denies".to_owned()
            }
            (Ending::Failed { code }, _) => format!("failed with exit code {code}"),
            (Ending::Signalled { signal }, _) => match Signal::try_from(*signal) {
                Ok(Signal::SIGKILL) => {
                    "was killed by SIGKILL, perhaps for lack of memory".to_owned()
                }
                Ok(name) => format!("was killed by {name}"),
                Err(_) => format!("was killed by signal {signal}"),
            },
            (Ending::TimedOut, _) => format!("timed out after {seconds:.1}s"),
            (Ending::ClaimExpired, _) => "was stopped because the claim expired".to_owned(),
            (Ending::Cancelled, _) => "was cancelled".to_owned(),
            (Ending::Broken(why), _) => format!("broke off because {why}"),
        };
        let said = match self.stderr.is_empty() {
            true => &self.stdout,
            false => &self.stderr,
        };
        let mut quoted: Vec<_> = said
            .lines()
            .rev()
            .filter_map(message)
            .take(QUOTED_LINES)
            .collect();
        quoted.reverse();
        // The cause comes first, so that the limit does not cut it off.
        quoted.sort_by_key(|line| !line.starts_with(CANNOT_RUN));
        let colon = if quoted.is_empty() { "" } else { ": " };
        let summary = format!("{} {what}{colon}{}", self.action, quoted.join("; "));
        one_line(&summary, SUMMARY_LIMIT)
    }
}

/// A line without the time that the agents' library puts first, unless it is only advice to use
/// a flag that cannot be passed.
fn message(line: &str) -> Option<&str> {
    let stamped = line.starts_with(|c: char| c.is_ascii_digit());
    let message = line.split_once(" ERROR: ").filter(|_| stamped);
    let message = message.map_or(line, |(_, message)| message);
    (message != "Please use '-h' for usage").then_some(message)
}

#[cfg(test)]
impl Outcome {
    /// That of an off action whose agent wrote `stderr` and exited with `code`.
    pub(in crate::fence) fn of_exit(code: i32, stderr: &str) -> Self {
        use nodebaton_proto::fence::protocol::Capture;

        let mut run = Run {
            ending: Ending::Failed { code },
            started: true,
            elapsed: Duration::ZERO,
            stdout: Capture::new(0),
            stderr: Capture::new(super::OUTPUT_LIMIT),
        };
        run.stderr.push(stderr.as_bytes());
        Self::of_action(Action::Off, run, &Redactor::default())
    }
}
