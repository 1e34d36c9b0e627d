//! A child process that does not outlive its test.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
};

use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};

use crate::wait;

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Both outputs are appended to `log`.
    pub fn start(mut command: Command, log: PathBuf) -> Self {
        let file = File::options()
            .create(true)
            .append(true)
            .open(&log)
            .unwrap();
        command
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file);
        Self {
            child: command.process_group(0).spawn().unwrap(),
            log,
        }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// The first child of this process.
    pub fn child(&self) -> Pid {
        child_of(self.pid())
    }

    /// Lets go of a process that has ended, without killing what it left.
    pub fn abandon(self) {
        std::mem::forget(self);
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// Stops it, and waits until all its threads have.
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
        wait::until("a process to stop", || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap();
            threads.all(|thread| {
                fs::read_to_string(thread.unwrap().path().join("status"))
                    .is_ok_and(|status| status.contains("State:\tT"))
            })
        });
    }

    /// What it has open.
    pub fn descriptors(&self) -> Vec<PathBuf> {
        let links = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap();
        (links.filter_map(|link| fs::read_link(link.ok()?.path()).ok())).collect()
    }

    /// The most bytes that it has had resident.
    pub fn peak_memory(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        1024 * (peak.unwrap().trim_end_matches("kB").trim().parse::<u64>()).unwrap()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait::for_value("a process to end", || self.child.try_wait().unwrap())
    }

    #[track_caller]
    pub fn end_with(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = killpg(self.pid(), Signal::SIGKILL);
        let _ = self.child.wait();
    }
}

/// The first child of a process, once it has one.
pub fn child_of(parent: Pid) -> Pid {
    wait::for_value("a child process", || {
        let children = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children")).ok()?;
        children
            .split_whitespace()
            .next()?
            .parse()
            .ok()
            .map(Pid::from_raw)
    })
}

/// Whether a process exists and is no zombie.
pub fn is_alive(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("State:\tZ"))
}
