//! The shim's child processes. It is their subreaper, so when it has no child, the daemon has no
//! process left anywhere.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    io,
    os::{
        fd::RawFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Command, ExitStatus, Stdio},
};

use nix::{
    libc::SIGKILL,
    sys::signal::{SigSet, Signal, killpg},
    unistd::Pid,
};
use nodebaton_core::handoff::{check::Health, format::Reason, member::Daemon};
use nodebaton_lockdir::{
    processes::ProcFs,
    sys::{self, Reaped},
};

use crate::{procfs, required_objects::Required};

pub(super) struct Children {
    signal_mask: SigSet,
    /// No child gets its variables.
    required: Required,
    /// The daemon's main process, until it is reaped.
    daemon: Option<u32>,
    ending: (ExitStatus, Reason),
    /// Commands that the shim runs for itself, and how those that have ended did.
    helpers: BTreeMap<u32, Option<ExitStatus>>,
    childless: bool,
    killing: bool,
    /// The cgroup's count from before the daemon started.
    oom_kills: Option<u64>,
}

impl Children {
    pub(super) fn new(signal_mask: SigSet, required: Required) -> Self {
        Self {
            signal_mask,
            required,
            daemon: None,
            ending: Default::default(),
            helpers: BTreeMap::new(),
            childless: true,
            killing: false,
            oom_kills: None,
        }
    }

    pub(super) fn start_daemon(
        &mut self,
        words: &[OsString],
        environment: impl IntoIterator<Item = (&'static str, String)>,
        lock: Option<RawFd>,
        add_sockets: impl FnOnce(&mut Command) -> io::Result<()>,
    ) -> io::Result<()> {
        self.helpers.clear();
        self.oom_kills = procfs::oom_kills();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(environment);
        self.required.hide_variables(&mut command);
        sys::prepare_child(&mut command, self.signal_mask, lock);
        add_sockets(&mut command)?;
        self.daemon = Some(self.spawn(command)?);
        Ok(())
    }

    /// Makes a daemon that could not be started look like one that exited, with a shell's codes.
    pub(super) fn handle_failed_start(&mut self, error: &io::Error, message: &str) {
        let code = match error.kind() {
            io::ErrorKind::NotFound => 127,
            _ => 126,
        };
        self.ending = (ExitStatus::from_raw(code << 8), message.into());
    }

    /// Starts a command in a process group of its own, with no input.
    pub(super) fn start_helper(
        &mut self,
        words: &[String],
        set_up: impl FnOnce(&mut Command),
    ) -> io::Result<u32> {
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .process_group(0)
            .stdin(Stdio::null());
        self.required.hide_variables(&mut command);
        set_up(&mut command);
        sys::prepare_child(&mut command, self.signal_mask, None);
        let pid = self.spawn(command)?;
        self.helpers.insert(pid, None);
        Ok(pid)
    }

    fn spawn(&mut self, mut command: Command) -> io::Result<u32> {
        sys::restore_file_limit_in(&mut command);
        let pid = command.spawn()?.id();
        self.childless = false;
        Ok(pid)
    }

    /// How a helper ended, if it has.
    pub(super) fn collect_helper(&mut self, pid: u32) -> Option<ExitStatus> {
        let status = (*self.helpers.get(&pid)?)?;
        self.helpers.remove(&pid);
        Some(status)
    }

    pub(super) fn kill_helper(&mut self, pid: u32) {
        if self.helpers.remove(&pid) == Some(None) {
            let _ = killpg(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL);
        }
    }

    pub(super) fn daemon_pid(&self) -> Option<u32> {
        self.daemon
    }

    pub(super) fn signal_daemon(&self, signal: Option<i32>) {
        if let Some((pid, signal)) = self.daemon.zip(signal) {
            sys::signal_child(pid, signal);
        }
    }

    /// Kills every child from now on, until there is none. Each death makes orphans into children.
    pub(super) fn kill_all(&mut self) {
        self.killing = true;
        self.signal_daemon(Some(SIGKILL));
    }

    pub(super) fn daemon_runs(&self) -> bool {
        self.daemon.is_some()
    }

    pub(super) fn is_killing(&self) -> bool {
        self.killing
    }

    pub(super) fn reap(&mut self) {
        self.childless = loop {
            match sys::reap() {
                Reaped::Childless => break true,
                Reaped::Nothing => break false,
                Reaped::Child(pid, status) if self.daemon == Some(pid) => {
                    self.daemon = None;
                    self.ending = (status, self.explain_ending(status));
                }
                Reaped::Child(pid, status) => {
                    self.helpers
                        .entry(pid)
                        .and_modify(|ended| *ended = Some(status));
                }
            }
        };
        self.killing &= !self.childless;
        if self.killing {
            // A failure here only delays the release: the caller comes back while `is_killing`.
            let _ = ProcFs::own().and_then(|procfs| procfs.signal_own_children(SIGKILL));
        }
    }

    fn explain_ending(&self, status: ExitStatus) -> Reason {
        let ran_out = status.signal() == Some(SIGKILL)
            && !self.killing
            && self
                .oom_kills
                .is_some_and(|before| procfs::oom_kills() > Some(before));
        match ran_out {
            true => "the daemon ran out of memory, and the kernel killed it".into(),
            false => format!("the daemon {}", describe(status)).into(),
        }
    }

    /// The daemon's state, given what its checks say if they still run.
    pub(super) fn daemon(&self, health: Option<Health>) -> Daemon {
        match self.daemon {
            Some(_) => {
                Daemon::Running(health.unwrap_or_else(|| Health::Unready("it is stopping".into())))
            }
            None if self.childless => Daemon::Gone(self.ending.1.clone()),
            None => Daemon::Dying(self.ending.1.clone()),
        }
    }

    pub(super) fn daemon_status(&self) -> ExitStatus {
        self.ending.0
    }
}

pub(super) fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal().map(Signal::try_from)) {
        (Some(code), _) => format!("exited with status {code}"),
        (None, Some(Ok(signal))) => format!("was killed by {signal}"),
        (None, _) => format!("ended with {status}"),
    }
}
