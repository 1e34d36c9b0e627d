//! What the supervisor does between two polls of its state machine: it serves the sockets, and sleeps.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, ppoll};
use nodebaton_core::{
    handoff::{format::Phase, hook::Hook, member::Daemon},
    time::Moment,
};
use nodebaton_lockdir::clock;

use super::{Supervisor, forward, monitor::Monitor};
use crate::sockets::Stage;

/// How soon to look again after a failure, or for a change that a person makes and nobody announces.
const RECHECK_DELAY: Duration = Duration::from_millis(500);

impl Supervisor {
    /// Sleeps until something happens. A shim with no checks and nobody waiting sets no timer.
    pub(super) fn sleep(&mut self) {
        self.update_sockets();
        self.set_warm_up();
        let now = clock::now();
        if let Some(pod_ip) = self.options.pod_ip {
            let input = forward::Input {
                me: self.member.record(),
                snapshot: &self.scan.snapshot,
                pod_ip,
                daemon_runs: self.children.daemon_runs(),
                is_told_to_stop: self.monitor.is_none() || self.hooks.running() == Some(Hook::Stop),
            };
            self.forwarder.update(input, &mut self.log, now);
        }
        let must_recheck = self.scan.is_incomplete || self.member.record().waiting.is_some();
        let deadline: Option<Moment> = [
            self.member.poll_timeout(),
            self.forwarder.poll_timeout(),
            self.views.poll_interval().map(|it| now + it),
            self.monitor.as_ref().and_then(Monitor::poll_timeout),
            (must_recheck || self.children.is_killing()).then(|| now + RECHECK_DELAY),
        ]
        .into_iter()
        .flatten()
        .min();
        // Whatever else ends the wait, the next step is to look at everything.
        while self.wait_for_sockets(deadline) {
            self.sockets.serve(self.membership.peers());
            self.log_sockets();
        }
    }

    /// What ends a sleep.
    fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let sources = [self.signals.as_fd(), self.membership.as_fd()].into_iter();
        let sources = sources
            .chain(self.views.descriptor())
            .chain(self.forwarder.descriptors());
        sources.chain(self.monitor.iter().flat_map(Monitor::descriptors))
    }

    fn update_sockets(&mut self) {
        let phase = self.member.record().phase;
        let is_ending =
            matches!(phase, Phase::HandingOver | Phase::Stopping) || self.member.is_stopping();
        let stage = match (self.children.daemon(None), &self.monitor) {
            (Daemon::Gone(_), _) => Stage::Absent,
            (Daemon::Running(_), Some(monitor)) if !is_ending => match monitor.has_been_ready() {
                true => Stage::Serving,
                false => Stage::Starting,
            },
            _ => Stage::Stopping,
        };
        let down_since = self.member.down_since();
        (self.sockets).update(
            self.membership.peers(),
            &self.scan.snapshot,
            stage,
            down_since,
        );
        self.steer_checks();
        self.log_sockets();
    }

    /// Lets the checks reach this member's own daemon, though another gets the clients.
    pub(super) fn steer_checks(&mut self) {
        if let Some(monitor) = &mut self.monitor {
            let ttls = self.sockets.check_ttls();
            monitor.set_ttl(|port| Some(ttls.iter().find(|(its, _)| *its == port)?.1));
        }
    }

    pub(super) fn log_sockets(&mut self) {
        let record = self.member.record();
        for (level, line) in self.sockets.take_log_lines() {
            (self.log).write(record.handoff.unwrap_or(record.who.token), level, &line);
        }
    }

    /// Sleeps, and returns whether only the sockets need attention. The daemon waits while its
    /// calls are answered, so that is done without reading the directory.
    fn wait_for_sockets(&mut self, deadline: Option<Moment>) -> bool {
        let deadline = deadline
            .into_iter()
            .chain(self.sockets.poll_timeout())
            .min();
        let timeout = deadline.map(|at| at.since(clock::now()));
        if self.membership.peers().has_changes() || timeout.is_some_and(|left| left.is_zero()) {
            return false;
        }
        let sources = self.sources().chain(self.sockets.descriptors());
        let mut sources = Vec::from_iter(sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        let ready = ppoll(&mut sources, timeout.map(Into::into), None);
        let mut others = sources.iter().take(self.sources().count());
        ready.is_ok_and(|count| count > 0) && others.all(|source| source.any() == Some(false))
    }
}
