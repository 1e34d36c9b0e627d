//! Catches the signals that are sent to the shim, and decides which to pass on to its daemon.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    process::{self, ExitCode},
};

use nix::{
    libc::{SI_KERNEL, SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGWINCH},
    sys::{
        prctl,
        signal::{SigSet, SigmaskHow, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
};
use nodebaton_lockdir::sys;

use crate::procfs;

pub(super) struct Signals {
    source: SignalFd,
    original_mask: SigSet,
    stop_signal: Option<i32>,
    termination: Option<Termination>,
    /// The next signal from outside is the image's STOPSIGNAL, whichever that is.
    pub(super) is_stop_announced: bool,
}

#[derive(Clone, Copy)]
struct Termination {
    signal: i32,
    /// A terminal signals its whole foreground group, so the daemon has this one already.
    from_terminal: bool,
}

impl Signals {
    pub(super) fn catch(stop_signal: Option<i32>) -> io::Result<Self> {
        let mut caught = SigSet::all();
        // Job control acts on the process group, which the daemon shares.
        for signal in [
            Signal::SIGTSTP,
            Signal::SIGTTIN,
            Signal::SIGTTOU,
            Signal::SIGCONT,
        ] {
            caught.remove(signal);
        }
        // If a parent left this ignored, the kernel would discard the daemon's exit status.
        sys::restore_default(SIGCHLD);
        Ok(Self {
            original_mask: caught.thread_swap_mask(SigmaskHow::SIG_BLOCK)?,
            source: SignalFd::with_flags(&caught, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?,
            stop_signal,
            termination: None,
            is_stop_announced: false,
        })
    }

    pub(super) fn original_mask(&self) -> SigSet {
        self.original_mask
    }

    pub(super) fn terminating(&self) -> bool {
        self.termination.is_some()
    }

    /// Takes the pending signals, and returns those to pass on at once. The first order to terminate
    /// is not among them: it goes through the state machine.
    pub(super) fn read(&mut self, daemon_serves: bool, hook_runs: bool) -> Vec<i32> {
        let mut passed_on = Vec::new();
        while let Ok(Some(info)) = self.source.read_signal() {
            let signal = info.ssi_signo.cast_signed();
            // The shim's own write to a closed log raises SIGPIPE.
            if signal == SIGCHLD || info.ssi_pid == process::id() {
                continue;
            }
            let from_terminal =
                info.ssi_code == SI_KERNEL && matches!(signal, SIGINT | SIGQUIT | SIGWINCH);
            // Some images stop with SIGQUIT, and some daemons take it as a request for a stack dump.
            let terminates = matches!(signal, SIGTERM | SIGINT)
                || Some(signal) == self.stop_signal
                || (self.is_stop_announced && is_from_outside(info.ssi_pid))
                || (signal == SIGQUIT && !daemon_serves);
            if terminates && self.termination.is_none() && !is_from_hook(info.ssi_pid, hook_runs) {
                self.termination = Some(Termination {
                    signal,
                    from_terminal,
                });
            } else if !from_terminal {
                passed_on.push(signal);
            }
        }
        passed_on
    }

    /// The signal that asks the daemon to stop, unless it has had that one.
    pub(super) fn stop_signal(&self) -> Option<i32> {
        match (self.stop_signal, self.termination) {
            (Some(signal), _) => Some(signal),
            (None, Some(order)) => (!order.from_terminal).then_some(order.signal),
            (None, None) => Some(SIGTERM),
        }
    }
}

/// In the host's PID namespace the runtime has a number, and has ended by the time that it is looked up.
fn is_from_outside(sender: u32) -> bool {
    sender == 0 || process::id() != 1
}

/// A hook that signals process 1, or whatever has the daemon's name, means the daemon.
fn is_from_hook(sender: u32, hook_runs: bool) -> bool {
    // The kernel, and a runtime outside this PID namespace, have the number 0.
    sender != 0 && (process::id() == 1 || (hook_runs && procfs::is_descendant_or_gone(sender)))
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.source.as_fd()
    }
}

/// Ends the shim as its daemon ended. A container's first process cannot signal itself, and gives
/// the code that a shell would.
pub(super) fn exit_by_signal(signal: i32) -> ExitCode {
    // A core file of the shim would overwrite the daemon's.
    let _ = prctl::set_dumpable(false);
    sys::restore_default(signal);
    sys::signal_child(process::id(), signal);
    let _ = SigSet::all().thread_unblock();
    ExitCode::from((128 + signal).to_le_bytes()[0])
}
