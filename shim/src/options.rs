//! The command line.

use std::{env, ffi::OsString, path::PathBuf, str::FromStr, time::Duration};

use lexopt::{Arg, Parser, ValueExt};
use nix::{libc, sys::signal::Signal};
use nodebaton_proto::{
    duration,
    handoff::{
        check::Pace,
        format::{LONGEST_NAME, is_valid_name},
    },
    text::one_line,
};

use crate::{log, run::check::Check, sockets::listen::Listen};

pub(crate) enum Command {
    Run(Box<Run>),
    Probe(Probe),
    Install(Install),
    Print(String),
}

/// Which member is meant.
pub(crate) struct Target {
    pub(crate) dir: PathBuf,
    pub(crate) unit: String,
    pub(crate) id: Option<String>,
}

pub(crate) struct Run {
    pub(crate) target: Target,
    pub(crate) in_pod: bool,
    pub(crate) ready: Option<Check>,
    pub(crate) live: Option<Check>,
    pub(crate) ready_timeout: Duration,
    pub(crate) stop_timeout: Duration,
    pub(crate) stop_signal: Option<i32>,
    pub(crate) pace: Pace,
    pub(crate) check_timeout: Duration,
    pub(crate) listen: Vec<Listen>,
    pub(crate) keep_sockets: bool,
    pub(crate) log_format: log::Format,
    pub(crate) command: Vec<OsString>,
}

pub(crate) struct Probe {
    pub(crate) target: Target,
    pub(crate) wants_ready: bool,
}

pub(crate) struct Install {
    pub(crate) to: PathBuf,
    pub(crate) dir: Option<PathBuf>,
}

pub(crate) fn parse(parser: Parser) -> Result<Command, String> {
    let mut given = Given::read(parser).map_err(|error| one_line(&error.to_string(), 300))?;
    if given.wants_help {
        return Ok(Command::Print(include_str!("usage.txt").into()));
    }
    if given.wants_version {
        return Ok(Command::Print(format!(
            "nodebaton-shim {}\n",
            env!("CARGO_PKG_VERSION")
        )));
    }
    let words = std::mem::take(&mut given.words);
    let command = match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["run"] => Command::Run(Box::new(run(&mut given)?)),
        ["run", ..] => return Err("put the daemon's command after --".into()),
        ["probe", kind @ ("ready" | "live")] => Command::Probe(Probe {
            target: target(&mut given)?,
            wants_ready: kind == "ready",
        }),
        ["probe", ..] => return Err("probe takes one word: ready or live".into()),
        ["install"] => Command::Install(Install {
            to: given.required("to", path)?,
            dir: given.optional("dir", path)?,
        }),
        _ => return Err("the first word must be run, probe or install".into()),
    };
    match given.flags.first() {
        Some((flag, _)) => Err(format!(
            "--{} is not an option of {}",
            one_line(flag, 64),
            words[0]
        )),
        None => Ok(command),
    }
}

fn run(given: &mut Given) -> Result<Run, String> {
    let target = target(given)?;
    let in_pod = env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    if in_pod && target.id.is_none() {
        return Err(
            "--id is required in a pod; set NODEBATON_ID from the field metadata.uid".into(),
        );
    }
    if given.command.is_empty() {
        return Err("the daemon's command is missing; put it after --".into());
    }
    given.optional("mode", |mode| match mode {
        "exclusive" => Ok(()),
        _ => Err("the only mode is exclusive".into()),
    })?;
    let live = given.optional("live", |text| match text.parse()? {
        Check::Notify => Err("notify can only tell readiness; use tcp:, http:// or exec:".into()),
        check => Ok(check),
    })?;
    let listen = given.every("listen", Listen::from_str)?;
    Listen::check_all(&listen).map_err(|problem| format!("--listen: {problem}"))?;
    let seconds = Duration::from_secs;
    Ok(Run {
        target,
        in_pod,
        ready: given.optional("ready", Check::from_str)?,
        live,
        ready_timeout: given
            .optional("ready-timeout", span)?
            .unwrap_or(seconds(30)),
        stop_timeout: given.optional("stop-timeout", span)?.unwrap_or(seconds(30)),
        stop_signal: given.optional("stop-signal", signal)?,
        pace: Pace {
            interval: given
                .optional("check-interval", span)?
                .unwrap_or(seconds(2)),
            failures: given.optional("check-failures", count)?.unwrap_or(3),
        },
        check_timeout: given.optional("check-timeout", span)?.unwrap_or(seconds(2)),
        listen,
        keep_sockets: given.switch("keep-sockets")?,
        log_format: (given.or_from_env("log-format", "NODEBATON_LOG_FORMAT", str::parse)?)
            .unwrap_or(log::Format::Text),
        command: std::mem::take(&mut given.command),
    })
}

fn target(given: &mut Given) -> Result<Target, String> {
    Ok(Target {
        dir: given.required("dir", path)?,
        unit: given.required("unit", name)?,
        id: given.or_from_env("id", "NODEBATON_ID", name)?,
    })
}

/// The flags that take no value.
const SWITCHES: [&str; 1] = ["keep-sockets"];

/// The command line, sorted but not yet understood.
#[derive(Default)]
struct Given {
    words: Vec<String>,
    flags: Vec<(String, String)>,
    command: Vec<OsString>,
    wants_help: bool,
    wants_version: bool,
}

type Reader<T> = fn(&str) -> Result<T, String>;

impl Given {
    fn read(mut parser: Parser) -> Result<Self, lexopt::Error> {
        let mut given = Self::default();
        loop {
            if let Some(mut rest) = parser.try_raw_args()
                && rest.next_if(|word| word == "--").is_some()
            {
                given.command = rest.collect();
            }
            match parser.next()? {
                None => return Ok(given),
                Some(Arg::Long("help") | Arg::Short('h')) => given.wants_help = true,
                Some(Arg::Long("version") | Arg::Short('V')) => given.wants_version = true,
                Some(Arg::Long(flag)) if SWITCHES.contains(&flag) => {
                    given.flags.push((flag.into(), String::new()));
                }
                Some(Arg::Long(flag)) => given.flags.push((flag.into(), parser.value()?.string()?)),
                Some(Arg::Value(word)) => given.words.push(word.string()?),
                Some(Arg::Short(flag)) => {
                    return Err(format!(
                        "-{flag} is not an option; put the daemon's command after --"
                    )
                    .into());
                }
            }
        }
    }

    fn optional<T>(&mut self, flag: &str, read: Reader<T>) -> Result<Option<T>, String> {
        let mut values = self.flags.extract_if(.., |(name, _)| name == flag);
        match (values.next(), values.next()) {
            (Some(_), Some(_)) => Err(format!("--{flag} is given twice; keep one")),
            (value, _) => (value.map(|(_, value)| read(&value)).transpose())
                .map_err(|problem| format!("--{flag}: {problem}")),
        }
    }

    fn every<T>(&mut self, flag: &str, read: Reader<T>) -> Result<Vec<T>, String> {
        (self.flags.extract_if(.., |(name, _)| name == flag))
            .map(|(_, value)| {
                read(&value)
                    .map_err(|problem| format!("--{flag} {:?}: {problem}", one_line(&value, 80)))
            })
            .collect()
    }

    fn switch(&mut self, flag: &str) -> Result<bool, String> {
        Ok(self.optional(flag, |_| Ok(()))?.is_some())
    }

    fn required<T>(&mut self, flag: &str, read: Reader<T>) -> Result<T, String> {
        self.optional(flag, read)?
            .ok_or_else(|| format!("--{flag} is required"))
    }

    fn or_from_env<T>(
        &mut self,
        flag: &str,
        variable: &str,
        read: Reader<T>,
    ) -> Result<Option<T>, String> {
        match (self.optional(flag, read)?, env::var(variable)) {
            (None, Ok(value)) if !value.is_empty() => read(&value)
                .map(Some)
                .map_err(|problem| format!("{variable}: {problem}")),
            (value, _) => Ok(value),
        }
    }
}

fn path(text: &str) -> Result<PathBuf, String> {
    match text {
        "" => Err("the path is empty".into()),
        _ => Ok(text.into()),
    }
}

fn name(text: &str) -> Result<String, String> {
    match is_valid_name(text) {
        true => Ok(text.into()),
        false => Err(format!(
            "{:?} is not a name; use up to {LONGEST_NAME} letters, digits, '-', '_' and '.', starting with a letter or digit",
            one_line(text, 80)
        )),
    }
}

fn span(text: &str) -> Result<Duration, String> {
    match duration::parse(text).map_err(|error| error.to_string())? {
        span if span < Duration::from_millis(1) => Err("it must be at least 1ms".into()),
        span => Ok(span),
    }
}

fn count(text: &str) -> Result<u32, String> {
    (text.parse().ok().filter(|count| *count > 0))
        .ok_or_else(|| "write a whole number from 1 up".into())
}

fn signal(text: &str) -> Result<i32, String> {
    let upper = text.to_ascii_uppercase();
    let bare = upper.strip_prefix("SIG").unwrap_or(&upper);
    let real_time = |offset: &str| libc::SIGRTMIN().checked_add(offset.parse::<u8>().ok()?.into());
    (bare.parse().ok())
        .or_else(|| Some(Signal::from_str(&format!("SIG{bare}")).ok()? as i32))
        .or_else(|| real_time(bare.strip_prefix("RTMIN+")?))
        .filter(|number| (1..=libc::SIGRTMAX()).contains(number))
        .ok_or_else(|| {
            format!(
                "{:?} is not a signal; write TERM, SIGQUIT, RTMIN+3 or a number",
                one_line(text, 32)
            )
        })
}
