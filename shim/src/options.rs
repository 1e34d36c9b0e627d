//! Parses the command line into each command's options.

mod args;
mod configuration;
#[cfg(test)]
mod fuzzing;
mod values;

use std::{
    collections::BTreeMap, env, ffi::OsString, net::IpAddr, path::PathBuf, str::FromStr,
    time::Duration,
};

use lexopt::Parser;
use nodebaton_core::handoff::{check::Schedule, format::Mode, hook::Hook};
use nodebaton_proto::{duration, text::one_line};

use self::{
    args::Args,
    values::{count, header, hook, mode, name, names, owner, path, period, port, signal},
};
pub(crate) use self::{
    configuration::{SavedEnvironment, Volume, Volumes},
    values::Owner,
};
use crate::{
    check::Check,
    log,
    pod_key::PodKey,
    sockets::listen::Listen,
    usage_error::{UsageError, invalid},
};

/// A record lists them, and has a bounded size.
const MAX_NEEDS: usize = 16;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) enum Command {
    Run(Box<Run>),
    Probe(Probe),
    AnnounceStop(Target),
    /// The command is not empty.
    Exec(Box<Exec>),
    Follow(Box<Exec>),
    Install(Box<Install>),
    Sleep(Duration),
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
    pub(crate) ready: Option<TimedCheck>,
    pub(crate) live: Option<TimedCheck>,
    pub(crate) ready_timeout: Duration,
    pub(crate) warm_up: Duration,
    pub(crate) stop_timeout: Duration,
    pub(crate) stop_signal: Option<i32>,
    pub(crate) hooks: BTreeMap<Hook, HookCommand>,
    pub(crate) drain_may_fail: bool,
    pub(crate) mode: Mode,
    /// The pod has a network of its own, so no other pod can answer its checks.
    pub(crate) own_address: bool,
    pub(crate) needs: Vec<String>,
    pub(crate) units: Vec<String>,
    pub(crate) listen: Vec<Listen>,
    pub(crate) keep_sockets: bool,
    pub(crate) forward: Vec<u16>,
    /// It is there if `forward` has a port.
    pub(crate) pod_ip: Option<IpAddr>,
    pub(crate) volumes: Volumes,
    pub(crate) environment: Option<SavedEnvironment>,
    pub(crate) key: Option<PodKey>,
    pub(crate) log_format: log::Format,
    pub(crate) command: Vec<OsString>,
}

impl Run {
    /// The ports of the checks that go over the network.
    pub(crate) fn checked_ports(&self) -> impl Iterator<Item = u16> {
        (self.ready.iter().chain(&self.live)).filter_map(|it| it.check.port())
    }

    /// Whether the shim may keep a listener on this TCP port.
    pub(crate) fn may_keep(&self, port: u16) -> bool {
        self.keep_sockets || self.listen.iter().any(|it| it.tcp_port() == Some(port))
    }
}

pub(crate) struct Exec {
    /// The name of the views, if there are volumes.
    pub(crate) unit: String,
    /// The command is a probe or a hook of the container.
    pub(crate) is_helper: bool,
    pub(crate) is_init: bool,
    pub(crate) volumes: Volumes,
    pub(crate) environment: Option<SavedEnvironment>,
    pub(crate) command: Vec<OsString>,
}

pub(crate) struct TimedCheck {
    pub(crate) check: Check,
    pub(crate) schedule: Schedule,
    pub(crate) timeout: Duration,
}

pub(crate) struct HookCommand {
    pub(crate) words: Vec<String>,
    pub(crate) timeout: Duration,
}

pub(crate) struct Probe {
    pub(crate) target: Target,
    pub(crate) wants_ready: bool,
}

pub(crate) struct Install {
    pub(crate) to: PathBuf,
    pub(crate) dir: Option<PathBuf>,
    pub(crate) with_probe: bool,
    pub(crate) owner: Option<Owner>,
    pub(crate) volumes: Volumes,
    /// Where the pod's other containers will put the encrypted copies of their variables.
    pub(crate) env_disks: Vec<PathBuf>,
    pub(crate) key: Option<PodKey>,
    /// The directory with the copies of all of the DaemonSet's pods, and this pod's id.
    pub(crate) copies: Option<(PathBuf, String)>,
}

pub(crate) fn parse(parser: Parser) -> Result<Command, UsageError> {
    let mut args =
        Args::read(parser).map_err(|error| UsageError(one_line(&error.to_string(), 300)))?;
    if args.wants_help {
        return Ok(Command::Print(include_str!("usage.txt").into()));
    }
    if args.wants_version {
        let version = concat!("nodebaton-shim ", env!("CARGO_PKG_VERSION"), "\n");
        return Ok(Command::Print(version.into()));
    }
    let words = std::mem::take(&mut args.words);
    let command = match Vec::from_iter(words.iter().map(String::as_str))[..] {
        ["run"] => Command::Run(Box::new(run(&mut args)?)),
        ["run", ..] => return Err("put the daemon's command after --".into()),
        ["probe", kind @ ("ready" | "live")] => Command::Probe(Probe {
            target: target(&mut args)?,
            wants_ready: kind == "ready",
        }),
        ["probe", ..] => return Err("probe takes one word: ready or live".into()),
        ["announce-stop"] => Command::AnnounceStop(target(&mut args)?),
        ["exec"] if args.command.is_empty() => return Err("put the command after --".into()),
        ["exec"] => Command::Exec(Box::new(exec(&mut args)?)),
        ["follow"] => Command::Follow(Box::new(exec(&mut args)?)),
        ["install"] => Command::Install(Box::new(install(&mut args)?)),
        ["sleep", time] => {
            Command::Sleep(duration::parse(time).map_err(|error| invalid!("sleep: {error}"))?)
        }
        ["sleep", ..] => return Err("sleep takes one duration, such as 5s".into()),
        _ => {
            return Err(
                "the first word must be run, probe, install, exec, announce-stop or sleep".into(),
            );
        }
    };
    match args.flags.first() {
        Some((flag, _)) => Err(invalid!(
            "--{} is not an option of {}",
            one_line(flag, 64),
            words[0]
        )),
        None => Ok(command),
    }
}

fn exec(args: &mut Args) -> Result<Exec, UsageError> {
    let env_file = args.optional("env", path)?;
    let (volumes, environment, _) = configuration::parse(args, env_file)?;
    Ok(Exec {
        unit: match volumes.copied.is_empty() {
            true => String::new(),
            false => args.required("unit", name)?,
        },
        is_helper: args.switch("helper")?,
        is_init: args.switch("init")?,
        volumes,
        environment,
        command: std::mem::take(&mut args.command),
    })
}

fn install(args: &mut Args) -> Result<Install, UsageError> {
    let to = args.required("to", path)?;
    let (volumes, _, key) = configuration::parse(args, None)?;
    let copies = match args.optional("copies", path)? {
        Some(dir) => {
            let id = args.or_from_env("id", "NODEBATON_ID", name)?;
            Some((
                dir,
                id.ok_or("--copies needs --id; set NODEBATON_ID from the field metadata.uid")?,
            ))
        }
        None => None,
    };
    Ok(Install {
        to,
        dir: args.optional("dir", path)?,
        with_probe: args.switch("with-probe")?,
        owner: args.optional("owner", owner)?,
        volumes,
        env_disks: args.every("env-disk", path)?,
        key,
        copies,
    })
}

fn run(args: &mut Args) -> Result<Run, UsageError> {
    let target = target(args)?;
    let in_pod = env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    if in_pod && target.id.is_none() {
        return Err(
            "--id is required in a pod; set NODEBATON_ID from the field metadata.uid".into(),
        );
    }
    if args.command.is_empty() {
        return Err("the daemon's command is missing; put it after --".into());
    }
    let (ready, live) = checks(args)?;
    let needs = args.every("needs", name)?;
    if needs.contains(&target.unit) || needs.len() > MAX_NEEDS {
        return Err(invalid!(
            "--needs takes other units of the same pod, at most {MAX_NEEDS}"
        ));
    }
    let listen = args.every("listen", Listen::from_str)?;
    Listen::check_all(&listen).map_err(|problem| invalid!("--listen: {problem}"))?;
    let keep_sockets = args.switch("keep-sockets")?;
    let own_address = args.switch("own-address")?;
    let mode = args.optional("mode", mode)?.unwrap_or(Mode::Exclusive);
    let reaches_own_daemon = own_address || keep_sockets || !listen.is_empty();
    let over_network = (ready.iter().chain(&live)).any(|it| matches!(it.check, Check::Network(_)));
    if mode == Mode::Overlap && over_network && !reaches_own_daemon {
        return Err("--mode overlap: the old daemon could answer a tcp: or http:// check; add --keep-sockets, use notify or exec:, or add --own-address if the pod is not on the host's network".into());
    }
    let (forward, pod_ip) = forward(args)?;
    let env_file = args.optional("env", path)?;
    let (volumes, environment, key) = configuration::parse(args, env_file)?;

    Ok(Run {
        target,
        in_pod,
        ready,
        live,
        ready_timeout: (args.optional("ready-timeout", period)?).unwrap_or(DEFAULT_TIMEOUT),
        warm_up: args.optional("warm-up", period)?.unwrap_or_default(),
        stop_timeout: args
            .optional("stop-timeout", period)?
            .unwrap_or(DEFAULT_TIMEOUT),
        stop_signal: args.optional("stop-signal", signal)?,
        hooks: hooks(args)?,
        drain_may_fail: args.switch("drain-may-fail")?,
        mode,
        own_address,
        needs,
        units: args.optional("units", names)?.unwrap_or_default(),
        listen,
        keep_sockets,
        forward,
        pod_ip,
        volumes,
        environment,
        key,
        log_format: (args.or_from_env("log-format", "NODEBATON_LOG_FORMAT", str::parse)?)
            .unwrap_or(log::Format::Text),
        command: std::mem::take(&mut args.command),
    })
}

fn forward(args: &mut Args) -> Result<(Vec<u16>, Option<IpAddr>), UsageError> {
    let mut ports = args.every("forward", port)?;
    ports.sort_unstable();
    ports.dedup();
    if ports.is_empty() {
        return Ok((ports, None));
    }
    match env::var("NODEBATON_POD_IP").map(|text| text.parse()) {
        Ok(Ok(address)) => Ok((ports, Some(address))),
        _ => Err(
            "--forward needs the pod's address; set NODEBATON_POD_IP from the field status.podIP"
                .into(),
        ),
    }
}

fn checks(args: &mut Args) -> Result<(Option<TimedCheck>, Option<TimedCheck>), UsageError> {
    let (kinds, two_seconds) = (["ready", "live"], Duration::from_secs(2));
    let interval = args.keyed("check-interval", &kinds, period, two_seconds)?;
    let timeout = args.keyed("check-timeout", &kinds, period, two_seconds)?;
    let failures = args.keyed("check-failures", &kinds, count, 3)?;
    let timed = |kind, check| TimedCheck {
        check,
        schedule: Schedule {
            interval: interval(kind),
            failures: failures(kind),
        },
        timeout: timeout(kind),
    };
    let mut ready = args.optional("ready", Check::from_str)?;
    let mut live = args.optional("live", |text| match text.parse()? {
        Check::Notify => Err("notify can only tell readiness; use tcp:, http:// or exec:".into()),
        check => Ok(check),
    })?;
    for (kind, name, value) in args.every("check-header", header)? {
        let check = match kind.as_str() {
            "ready" => &mut ready,
            _ => &mut live,
        };
        match check {
            Some(Check::Network(endpoint)) if endpoint.is_http() => {
                endpoint.add_header(name, value)
            }
            _ => {
                return Err(invalid!(
                    "--check-header: --{kind} must be an http:// or https:// check"
                ));
            }
        }
    }
    Ok((
        ready.map(|check| timed("ready", check)),
        live.map(|check| timed("live", check)),
    ))
}

fn hooks(args: &mut Args) -> Result<BTreeMap<Hook, HookCommand>, UsageError> {
    let names = Hook::ALL.map(Hook::as_str);
    let timeout = args.keyed("hook-timeout", &names, period, DEFAULT_TIMEOUT)?;
    let mut hooks = BTreeMap::new();
    for (when, words) in args.every("hook", hook)? {
        let command = HookCommand {
            words,
            timeout: timeout(when.as_str()),
        };
        if hooks.insert(when, command).is_some() {
            return Err(invalid!(
                "--hook {when} is given twice; join the commands with &&"
            ));
        }
    }
    Ok(hooks)
}

fn target(args: &mut Args) -> Result<Target, UsageError> {
    Ok(Target {
        dir: args.required("dir", path)?,
        unit: args.required("unit", name)?,
        id: args.or_from_env("id", "NODEBATON_ID", name)?,
    })
}
