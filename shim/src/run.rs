//! `nodebaton-shim run`: feeds the member's state machine, and does what it says.

mod children;
mod forward;
mod hooks;
mod membership;
mod monitor;
mod signals;
mod sleep;

use std::{
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::process::ExitStatusExt,
    },
    process::{self, ExitCode},
    time::Duration,
};

use nix::{
    libc::{SIGKILL, SIGTERM},
    sys::prctl,
};
use nodebaton_core::handoff::{
    format::{Holder, Identity, Phase, Record},
    hook::RunReason,
    member::{Action, Exit, Input, Listeners, Member, Settings},
    proof::ProcessSearch,
    snapshot::Lock,
    summary::LogLine,
};
use nodebaton_lockdir::{
    clock,
    processes::{self, ProcFs},
    scan::Scan,
};

use self::{
    children::Children, forward::Forwarder, hooks::Hooks, membership::Membership, monitor::Monitor,
    signals::Signals,
};
use crate::{
    environment::{self, EnvironmentError, Launch},
    log::Log,
    options::Run,
    pod_key::PodKey,
    procfs,
    sockets::Sockets,
    views::{Container, ViewError, Views},
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum StartError {
    #[error(transparent)]
    Membership(#[from] membership::JoinError),
    #[error(transparent)]
    View(#[from] ViewError),
    #[error(transparent)]
    Environment(#[from] EnvironmentError),
    #[error("cannot set up the shim: {0}; it needs /proc and Linux 5.1 or later")]
    System(#[from] io::Error),
}

struct Supervisor {
    options: Run,
    member: Member,
    membership: Membership,
    scan: Scan,
    signals: Signals,
    children: Children,
    /// The checks, while a daemon runs.
    monitor: Option<Monitor>,
    hooks: Hooks,
    sockets: Sockets,
    log: Log,
    views: Views,
    forwarder: Forwarder,
    /// The variables to keep once the daemon is ready.
    unsaved: Option<Launch>,
}

pub(crate) fn run(options: Run) -> Result<ExitCode, StartError> {
    let unsaved = match &options.environment {
        Some(saved) => environment::restore(saved)?,
        None => None,
    };
    let mut supervisor = Supervisor::new(options, unsaved)?;
    supervisor.store_key();
    loop {
        if let Some(exit) = supervisor.act() {
            return Ok(supervisor.finish(exit));
        }
        supervisor.sleep();
    }
}

impl Supervisor {
    fn new(mut options: Run, unsaved: Option<Launch>) -> Result<Self, StartError> {
        let signals = Signals::catch(options.stop_signal)?;
        prctl::set_child_subreaper(true).map_err(io::Error::from)?;
        let token = nodebaton_lockdir::new_token();
        let who = Identity {
            unit: options.target.unit.clone(),
            id: (options.target.id.clone()).unwrap_or_else(|| token.to_string()),
            token,
        };
        let mut log = Log::new(options.log_format, who.clone());
        let marking = processes::mark_self(token).inspect_err(|error| {
            log.warn_once(format!(
                "cannot mark the daemon's processes ({error}), so a successor may wait if this shim is killed; leave RLIMIT_LOCKS unlimited"
            ));
        });
        if !options.hooks.is_empty()
            && let Err(error) = procfs::hide_arguments("run")
        {
            log.warn_once(format!("cannot hide the shim's arguments ({error}), so a hook's `pkill -f` may find the shim"));
        }
        let holder = Holder {
            who: who.clone(),
            pid: process::id().cast_signed(),
            pid_namespace: processes::own_namespace()?,
            marked: marking.is_ok(),
            in_pod: options.in_pod,
        };
        let filtered = options.keep_sockets.then(|| &*options.command[0]);
        let checked_ports = options.checked_ports().collect();
        let sockets = Sockets::new(who.clone(), options.listen.clone(), checked_ports, filtered)?;
        let settings = Settings {
            who: who.clone(),
            pid_namespace: holder.pid_namespace,
            ready_timeout: options.ready_timeout,
            stop_timeout: options.stop_timeout,
            hooks: (options.hooks.iter())
                .map(|(hook, command)| (*hook, command.timeout))
                .collect(),
            drain_may_fail: options.drain_may_fail,
            mode: options.mode,
            steers: sockets.can_steer(),
            own_address: options.own_address,
            checks_over_network: options.checked_ports().next().is_some(),
            needs: options.needs.clone(),
            units: options.units.clone(),
        };
        let (mut membership, earlier) = Membership::join(&options.target.dir, holder)?;
        let lock_dir = &options.target.dir;
        let mut views = Views::new(&options.volumes, &who.unit, Container::Unit { lock_dir })?;
        if let Some(dir) = options.key.as_ref().and_then(|it| it.marker.dir.as_ref()) {
            views.watch(dir);
        }
        let member = Member::new(settings, earlier.as_ref(), clock::now());
        membership.register(member.record(), earlier.as_ref())?;
        // A kept socket has a listener already.
        let forwarded = options.forward.iter().filter(|it| !options.may_keep(**it));
        let forwarder = Forwarder::new(forwarded.copied());
        let required = options.environment.as_ref().map(|it| it.required.clone());
        let commands = std::mem::take(&mut options.hooks);
        Ok(Self {
            children: Children::new(signals.original_mask(), required.unwrap_or_default()),
            scan: Scan::default(),
            monitor: None,
            hooks: Hooks::new(commands, options.target.dir.clone(), who),
            views,
            forwarder,
            unsaved,
            sockets,
            options,
            member,
            membership,
            signals,
            log,
        })
    }

    /// Acts until the machine has nothing more to do.
    fn act(&mut self) -> Option<Exit> {
        let was_running = self.children.daemon_runs();
        self.observe_self();
        // When the gap has just begun, the last reading does, unless a change has been announced.
        let has_ended = was_running && !self.children.daemon_runs();
        if !has_ended || self.scan.is_incomplete || self.membership.has_changes() {
            self.observe_directory();
        }
        loop {
            let action = self.decide();
            self.publish();
            self.cancel_unneeded();
            let has_lock = self.membership.lock().is_some();
            (self.sockets).handle_snapshot(&self.scan.snapshot, self.member.record(), has_lock);
            // In the gap, the others' reading would compete with the next daemon's start.
            if !matches!(
                action,
                Some(Action::Release(_) | Action::Acquire | Action::Start(_) | Action::TakeClients)
            ) {
                self.membership.announce();
            }
            // The very next decision may be to stop.
            self.keep_variables();
            match action? {
                Action::Exit(exit) => return Some(exit),
                Action::Acquire => {
                    match self.membership.acquire(&self.scan.snapshot) {
                        // Reading the directory again would only lengthen the gap.
                        Ok(true) => continue,
                        Ok(false) => {}
                        Err(error) => self.log.warn_once(format!("cannot take the lock: {error}")),
                    }
                }
                Action::Start(why) => self.start_daemon(why),
                Action::RunHook(call) => {
                    let dir = self.membership.directory();
                    self.hooks.start(call, dir, &mut self.children, &self.log);
                }
                Action::KeepState(id) => {
                    self.hooks
                        .keep_state(id, self.membership.directory(), &self.log)
                }
                Action::DropState => self
                    .hooks
                    .drop_state(&self.scan.entries, self.membership.directory()),
                Action::Recheck => {
                    if let Some(monitor) = &mut self.monitor {
                        monitor.reset_failures(&mut self.children, clock::now());
                    }
                }
                Action::Reread => {}
                Action::PairListeners => {
                    self.sockets.pair(self.membership.peers());
                    self.steer_checks();
                }
                Action::TakeClients => self.sockets.take_clients(),
                Action::FinishRequests { queue } => {
                    self.sockets.finish_requests(self.membership.peers(), queue);
                    self.steer_checks();
                }
                Action::Stop => {
                    self.monitor = None;
                    self.children.signal_daemon(self.signals.stop_signal());
                }
                Action::Kill => {
                    self.monitor = None;
                    self.children.kill_all();
                }
                Action::Release(release) => {
                    self.sockets.hand_over(self.membership.peers());
                    if let Err(error) = self.membership.release(release) {
                        self.log
                            .warn_once(format!("cannot release the lock cleanly: {error}"));
                    }
                }
                Action::SignalOrphans { by_force } => self.signal_orphans(by_force),
            }
            self.membership.announce();
            self.observe_self();
            self.observe_directory();
        }
    }

    fn keep_variables(&mut self) {
        let record = self.member.record();
        if let Some(launch) = (self.unsaved).take_if(|_| record.ready && record.phase == Phase::Holding)
            && let Some(saved) = &self.options.environment
            // The kubelet may have updated the marker only after it read the variables.
            && !environment::is_foreign(saved)
            && let Err(error) = launch
                .save(saved)
                .and_then(|()| environment::copy_to_disk(saved))
        {
            // The daemon serves all the same.
            self.log.warn_once(error.to_string());
        }
    }

    /// The DaemonSet's key may come long after the pod has started.
    fn store_key(&mut self) {
        if let Some(Err(error)) = self.options.key.as_ref().map(PodKey::store) {
            self.log.warn_once(error.to_string());
        }
    }

    fn observe_self(&mut self) {
        if self.views.follow_updates(&mut |it| self.log.warn_once(it)) {
            self.store_key();
        }
        self.pass_on_signals();
        self.children.reap();
        if let Some((call, status)) = self.hooks.collect(&mut self.children) {
            // A signal that it sent as it ended is still its own. Reading may take a SIGCHLD too.
            self.pass_on_signals();
            self.children.reap();
            self.hooks.handle_exit(call, status, &self.log);
        }
        self.set_warm_up();
        if let Some(monitor) = &mut self.monitor {
            monitor.advance(&mut self.children, clock::now());
        }
    }

    fn pass_on_signals(&mut self) {
        let hook_runs = self.hooks.running().is_some();
        self.signals.is_stop_announced = self.membership.peers().is_stop_announced;
        for signal in self.signals.read(self.monitor.is_some(), hook_runs) {
            self.children.signal_daemon(Some(signal));
        }
    }

    /// A daemon has time for a warm-up only while another serves the clients.
    fn set_warm_up(&mut self) {
        let holder = self.scan.snapshot.holder(&self.options.target.unit);
        let is_beside_another = self.membership.lock().is_none() && holder.is_some();
        if let Some(monitor) = &mut self.monitor {
            monitor.set_warm_up(match is_beside_another {
                true => self.options.warm_up,
                false => Duration::ZERO,
            });
        }
    }

    fn observe_directory(&mut self) {
        match self.membership.scan() {
            Ok(scan) => self.scan = scan,
            Err(error) => {
                self.scan.is_incomplete = true;
                self.log.warn_once(format!("cannot read --dir: {error}"));
            }
        }
    }

    fn decide(&mut self) -> Option<Action> {
        let me = self.member.record();
        // What this shim knows of itself counts, even if it could not publish that.
        let members = &mut self.scan.snapshot.members;
        members.retain(|member| member.who != me.who);
        members.push(me.clone());
        if self.membership.is_write_failing() {
            // The holder cannot know that it is asked, so the time for its answer must not run.
            let paused = &mut self.scan.snapshot.orders.paused;
            paused.get_or_insert_with(|| "waiting until --dir can be written to".into());
        }
        let search = match self.scan.snapshot.lock(&me.who.unit) {
            Lock::Abandoned(dead) if self.membership.lock().is_none() => {
                self.membership.search_for(dead)
            }
            _ => ProcessSearch::Unknown,
        };
        let listeners = Listeners {
            are_paired: self.sockets.are_paired(),
            are_idle: self.sockets.are_idle(),
        };
        let health = self.monitor.as_ref().map(Monitor::health);
        let input = Input {
            snapshot: &self.scan.snapshot,
            has_lock: self.membership.lock().is_some(),
            search,
            daemon: &self.children.daemon(health),
            listeners,
            hook: self.hooks.result(),
            terminating: self.signals.terminating(),
        };
        self.member.poll(input, clock::now())
    }

    fn publish(&mut self) {
        let record = self.member.record();
        let before = self.membership.last_published();
        let ended =
            (record.last.as_ref()).filter(|_| before.is_some_and(|it| it.last != record.last));
        let progress = LogLine::for_progress(before, record);
        for line in progress.into_iter().chain(ended.map(LogLine::for_outcome)) {
            self.log.write(line.id, line.level, &line.text);
        }
        let record = Record {
            address: self.options.pod_ip,
            ..record.clone()
        };
        if let Err(error) = self.membership.publish(&record) {
            self.scan.is_incomplete = true;
            self.log
                .warn_once(format!("cannot write to --dir: {error}"));
        }
    }

    fn cancel_unneeded(&mut self) {
        if !self.member.awaits_hook() {
            self.hooks.kill(&mut self.children, &self.log);
        }
        if !self.member.awaits_requests() {
            self.sockets.forget_requests();
        }
        let record = self.member.record();
        if record.phase.is_idle() && !record.steering.stands_by {
            self.monitor = None;
        }
    }

    fn start_daemon(&mut self, why: RunReason) {
        self.forwarder.release();
        self.views
            .prepare_start(why, &mut |it| self.log.warn_once(it));
        let started = Monitor::new(&self.options, clock::now()).and_then(|monitor| {
            let reason = (hooks::REASON, why.as_str().to_owned());
            let environment = monitor.environment().into_iter().chain([reason]);
            self.monitor = Some(monitor);
            let lock = self.membership.lock().map(|lock| lock.as_fd().as_raw_fd());
            self.children
                .start_daemon(&self.options.command, environment, lock, |command| {
                    self.sockets
                        .prepare(command, self.membership.peers(), lock.is_some())
                })
        });
        self.sockets.spawned();
        self.steer_checks();
        if let Err(error) = started {
            let message = format!("cannot start {:?}: {error}", self.options.command[0]);
            self.children.handle_failed_start(&error, &message);
            self.log.warn_once(message);
        }
    }

    fn signal_orphans(&mut self, by_force: bool) {
        let signal = match by_force {
            true => SIGKILL,
            false => self.options.stop_signal.unwrap_or(SIGTERM),
        };
        if let Lock::Abandoned(dead) = self.scan.snapshot.lock(&self.options.target.unit)
            && let Some(procfs) = ProcFs::own_if_it_shows(dead)
        {
            // If this fails they are waited for, and tried again.
            let _ = procfs.signal_orphans(dead, signal);
        }
    }

    fn finish(mut self, exit: Exit) -> ExitCode {
        self.sockets.leave(self.membership.peers());
        // A daemon that ends at once leaves no sleep in which to say what could not be kept.
        self.log_sockets();
        let status = self.children.daemon_status();
        let failed = exit == Exit::CheckFailed || (exit == Exit::DaemonEnded && !status.success());
        // In a pod even a daemon that exits with 0 is started again.
        let will_restart = failed || (exit == Exit::DaemonEnded && self.options.in_pod);
        self.membership.leave(will_restart);
        self.forwarder.finish(self.options.stop_timeout);
        match (exit, status.code(), status.signal()) {
            (Exit::Dismissed, ..) => ExitCode::SUCCESS,
            (Exit::CheckFailed, ..) => ExitCode::FAILURE,
            (_, _, Some(signal)) => signals::exit_by_signal(signal),
            (_, code, None) => ExitCode::from(code.unwrap_or(1).to_le_bytes()[0]),
        }
    }
}
