//! Listeners that outlive the daemon.
//!
//! - Every member of a unit holds a copy of each, so they last while any member does.
//! - A daemon starts only once its shim has the latest set, and a kept socket that is in a
//!   daemon's way is closed in every member first.
//! - A socket that no daemon is going to serve is closed, so that its clients are refused.
//! - Nothing here stops a daemon from running: what cannot be kept is logged, and left to it.

mod address;
mod caller;
mod calls;
mod file;
mod filter;
mod keeper;
mod kept;
pub(crate) mod listen;
mod notices;
mod settings;
mod start;
mod store;

use std::{
    collections::HashMap,
    io, mem,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nodebaton_proto::{
    handoff::{
        format::{Identity, Phase},
        roster::PATIENCE,
        roster::Roster,
    },
    time::Moment,
};
use nodebaton_shim::{
    clock,
    mesh::Mesh,
    sys::{
        self,
        seccomp::{Filter, Installation, Notifier},
    },
};

use self::{
    caller::{Census, Memory, Task},
    calls::Interview,
    file::Unlinks,
    keeper::Keeper,
    kept::{Kept, LONGEST_QUEUE, Usage},
    listen::Listen,
    notices::Notices,
    settings::Recent,
    store::Store,
};
use crate::options::Run;

/// How long after it is first ready a daemon may still be binding, and how long it may be without
/// a listener during a reload.
const GRACE: Duration = Duration::from_secs(1);
/// How long sockets wait for a daemon that some member may yet start.
const LONGEST_VACANCY: Duration = PATIENCE.saturating_mul(3);

/// What this member's daemon is doing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Absent,
    Starting,
    Serving,
    Stopping,
}

pub(crate) struct Sockets {
    me: Identity,
    listens: Vec<Listen>,
    filter: Option<Filter>,
    network: u64,
    store: Store,
    notices: Notices,
    stage: Stage,
    has_lock: bool,
    /// The daemon is stopping, and there is no member to take over.
    is_last_stop: bool,
    /// When the daemon has had its time to bind.
    settles_at: Option<Moment>,
    /// When to see which sockets the daemon still has.
    audit_at: Option<Moment>,
    vacant_since: Option<Moment>,
    installation: Option<Installation>,
    notifier: Option<Notifier>,
    recent: Recent,
    binders: HashMap<u32, Memory>,
    unlinks: Option<Unlinks>,
}

impl Sockets {
    pub(crate) fn new(options: &Run, me: Identity) -> io::Result<Self> {
        let mut notices = Notices::default();
        let filter = options
            .keep_sockets
            .then(|| filter::for_daemon(&options.command[0]));
        match &filter {
            Some(Err(why)) => notices.warn(format!("--keep-sockets has no effect: {why}")),
            Some(Ok(filter)) if filter.no_new_privileges => notices.tell(
                "--keep-sockets sets no_new_privs, so setuid programs that the daemon runs gain nothing".into(),
            ),
            _ => {}
        }
        Ok(Self {
            listens: options.listen.clone(),
            filter: filter.and_then(Result::ok),
            // A kernel without network namespaces has only one.
            network: Task::shim().network().unwrap_or_default(),
            store: Store::new(me.token, sys::raise_file_limit()?),
            me,
            notices,
            stage: Stage::Absent,
            has_lock: false,
            is_last_stop: false,
            settles_at: None,
            audit_at: None,
            vacant_since: None,
            installation: None,
            notifier: None,
            recent: Recent::default(),
            binders: HashMap::new(),
            unlinks: None,
        })
    }

    /// Does what is due, given all that the shim knows.
    pub(crate) fn tend(&mut self, mesh: &mut Mesh, roster: &Roster, stage: Stage, has_lock: bool) {
        let now = clock::now();
        self.has_lock = has_lock;
        let was_handing_over = self.is_handing_over();
        self.enter(stage, mesh);
        self.is_last_stop = stage == Stage::Stopping && mesh.peers().next().is_none();
        if self.is_handing_over() && !was_handing_over {
            self.audit_at = None;
            self.lengthen_queues(Kept::is_in_use);
        }
        self.settles_at.take_if(|at| now >= *at);
        if self.audit_at.take_if(|at| now >= *at).is_some() {
            self.audit(now);
        }
        // A set that has just arrived is judged now: nothing else may wake this shim to close what is spare in it.
        self.store.exchange(mesh, &mut self.notices);
        let another_runs = roster
            .of_unit(&self.me.unit)
            .filter(|it| it.who.token != self.me.token)
            .any(|it| !matches!(it.phase, Phase::Candidate | Phase::Parked | Phase::Failed));
        if stage == Stage::Serving && self.settles_at.is_none() && has_lock && !another_runs {
            self.close("the daemon does not use it", |kept| !kept.is_in_use());
        }
        if self.is_last_stop {
            self.close("the daemon has closed it", |kept| kept.usage == Usage::Left);
        }
        let is_vacant = stage == Stage::Absent && !another_runs && !self.store.sockets.is_empty();
        self.vacant_since = is_vacant.then(|| self.vacant_since.unwrap_or(now));
        let is_hopeless =
            (roster.of_unit(&self.me.unit)).all(|it| it.phase == Phase::Failed || it.leaving);
        if self
            .vacant_since
            .take_if(|since| is_hopeless || now >= *since + LONGEST_VACANCY)
            .is_some()
        {
            self.close("no daemon is about to serve it", |_| true);
        }
        self.store.exchange(mesh, &mut self.notices);
    }

    fn is_handing_over(&self) -> bool {
        self.stage == Stage::Stopping && !self.is_last_stop
    }

    fn enter(&mut self, stage: Stage, mesh: &Mesh) {
        if stage == self.stage {
            return;
        }
        if stage == Stage::Absent {
            self.lengthen_queues_after_sudden_end();
        }
        if self.unlinks.is_some() {
            // The last unlink may not have been heard yet.
            self.restore_files();
        }
        self.share_listeners();
        self.store.commit_changes();
        self.settles_at = (stage == Stage::Serving
            && self.stage == Stage::Starting
            && !self.store.sockets.is_empty())
        .then(|| clock::now() + GRACE);
        self.audit_at = self.settles_at;
        self.stage = stage;
        match stage {
            Stage::Absent => {
                (self.notifier, self.recent) = (None, Recent::default());
                self.binders.clear();
                self.store
                    .sockets
                    .iter_mut()
                    .for_each(|kept| (kept.usage, kept.stand_in) = (Usage::Spare, None));
                self.store.close(false, |kept| {
                    !kept.is_shared || kept.socket.peer_addr().is_ok()
                });
            }
            Stage::Starting => self.notices.start_afresh(),
            Stage::Serving | Stage::Stopping => {}
        }
        // The store may not have heard yet of a successor that has only just come.
        let is_changing_hands =
            stage == Stage::Starting || (stage == Stage::Stopping && mesh.peers().next().is_some());
        if is_changing_hands || (stage == Stage::Absent && self.unlinks.is_some()) {
            let paths = self
                .store
                .sockets
                .iter()
                .filter_map(|kept| Some(kept.file()?.1));
            self.unlinks = is_changing_hands.then(|| Unlinks::watch(paths)).flatten();
            self.restore_files();
        } else {
            self.unlinks = None;
        }
    }

    /// The shim cannot tell which socket a `listen` is for once the daemon has changed its user.
    fn share_listeners(&mut self) {
        let mut is_changed = false;
        for kept in &mut self.store.sockets {
            if !kept.is_shared && kept.socket.is_listener().unwrap_or(false) {
                (kept.is_shared, is_changed) = (true, true);
            }
        }
        if is_changed {
            self.store.touch();
        }
    }

    /// A daemon's backlog is meant for one that is accepting. The next daemon sets its own.
    fn lengthen_queues(&self, which: impl Fn(&Kept) -> bool) {
        for kept in self.store.sockets.iter().filter(|kept| which(kept)) {
            if kept.binding().kind.is_tcp() && kept.socket.is_listener().unwrap_or(false) {
                let _ = kept.socket.listen(LONGEST_QUEUE);
            }
        }
    }

    /// A daemon that crashes, or ends before the shim next sleeps, is never seen stopping. Without
    /// the lock it is too late: the next daemon may have set its backlog.
    fn lengthen_queues_after_sudden_end(&self) {
        if self.has_lock && !self.is_handing_over() {
            self.lengthen_queues(Kept::is_in_use);
        }
    }

    fn restore_files(&self) {
        let awaits_a_daemon =
            |kept: &&Kept| self.stage == Stage::Stopping || kept.usage == Usage::Spare;
        for (file, path) in self
            .store
            .sockets
            .iter()
            .filter(awaits_a_daemon)
            .filter_map(Kept::file)
        {
            file.restore(path);
        }
    }

    /// No call tells the shim that the daemon has closed a socket, so it looks, after a `bind` or a client.
    fn audit(&mut self, now: Moment) {
        self.share_listeners();
        let mut census = Census::default();
        for kept in &mut self.store.sockets {
            let Usage::Bound { pid, fd, missed } = kept.usage else {
                continue;
            };
            let place = census.locate(kept.stand_in.unwrap_or(kept.inode), pid, fd);
            // A process that cannot be looked into may have it, and shows that by serving it.
            let is_missing = place.is_none() && (!census.has_gaps || kept.has_clients_waiting());
            let (pid, fd) = place.unwrap_or((pid, fd));
            let is_a_clients = kept.socket.peer_addr().is_ok();
            kept.usage = match is_a_clients || (is_missing && (missed || !kept.is_shared)) {
                true => Usage::Left,
                false => Usage::Bound {
                    pid,
                    fd,
                    missed: is_missing,
                },
            };
            if is_missing {
                self.audit_at = Some(now + GRACE);
            }
        }
        self.store.close(false, |kept| {
            kept.usage == Usage::Left
                && !kept.is_inherited
                && !(kept.is_shared && kept.binding().kind.accepts())
        });
    }

    fn close(&mut self, why: &str, unwanted: impl Fn(&Kept) -> bool) {
        let closed = self.store.close(self.has_lock, unwanted);
        if !closed.is_empty() {
            self.notices
                .lines
                .push((false, format!("closed {}: {why}", notices::list(&closed))));
        }
    }

    pub(crate) fn wake_at(&self) -> Option<Moment> {
        let vacancy_ends = self.vacant_since.map(|since| since + LONGEST_VACANCY);
        [
            self.settles_at,
            self.audit_at,
            vacancy_ends,
            self.store.wake_at(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// What [`serve`](Self::serve) waits for.
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let calls = self.notifier.iter().map(AsFd::as_fd);
        calls
            .chain(self.unlinks.iter().map(AsFd::as_fd))
            .chain(self.watched())
    }

    /// The sockets at which a client would prompt an audit.
    fn watched(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let is_armed =
            (self.stage == Stage::Serving || self.is_last_stop) && self.audit_at.is_none();
        (self.store.sockets.iter().take_while(move |_| is_armed))
            .filter(|kept| matches!(kept.usage, Usage::Bound { .. }))
            // One that does not listen reports a hang-up for ever.
            .filter(|kept| kept.is_shared && !kept.is_spoilt())
            .map(|kept| kept.socket.as_fd())
    }

    /// Answers the daemon, once one of the [`descriptors`](Self::descriptors) is readable.
    pub(crate) fn serve(&mut self, mesh: &mut Mesh) {
        let is_unlinked = self.unlinks.as_ref().is_some_and(Unlinks::happened);
        if is_unlinked {
            self.restore_files();
        }
        if (self.stage != Stage::Stopping || self.is_last_stop)
            && self
                .store
                .sockets
                .iter()
                .any(|kept| matches!(kept.usage, Usage::Bound { .. }))
        {
            self.audit_at.get_or_insert_with(|| clock::now() + GRACE);
        }
        let Some(notifier) = self.notifier.take() else {
            return;
        };
        let mut state = [PollFd::new(notifier.as_fd(), PollFlags::POLLIN)];
        let _ = poll(&mut state, PollTimeout::ZERO);
        let state = state[0].revents().unwrap_or(PollFlags::empty());
        if state.contains(PollFlags::POLLIN)
            && let Ok(call) = notifier.receive()
        {
            let (mut recent, mut binders) =
                (mem::take(&mut self.recent), mem::take(&mut self.binders));
            let interview = Interview {
                call: &call,
                notifier: &notifier,
                stage: self.stage,
                is_starting: self.stage == Stage::Starting || self.settles_at.is_some(),
                keeper: &mut self.keeper(mesh),
                recent: &mut recent,
                binders: &mut binders,
            };
            interview.conduct();
            (self.recent, self.binders) = (recent, binders);
        }
        // It hangs up when the daemon's last process has gone.
        self.notifier = (!state.contains(PollFlags::POLLHUP)).then_some(notifier);
    }

    /// Tells the others of the latest set before they can start a daemon.
    pub(crate) fn hand_over(&mut self, mesh: &mut Mesh) {
        self.lengthen_queues_after_sudden_end();
        self.share_listeners();
        self.store.commit_changes();
        self.store.exchange(mesh, &mut self.notices);
        self.has_lock = false;
    }

    /// Leaves the sockets to the other members, or closes them if there is none.
    pub(crate) fn leave(&mut self, mesh: &mut Mesh) {
        self.enter(Stage::Absent, mesh);
        if !self.store.sockets.is_empty() {
            self.store.settle(mesh, &mut self.notices);
        }
        match self.store.has_peers() {
            true => self.store.sockets.clear(),
            false => self.store.sockets.drain(..).for_each(Kept::discard),
        }
    }

    /// Lines for the log, and whether each is a warning.
    pub(crate) fn take_notices(&mut self) -> Vec<(bool, String)> {
        mem::take(&mut self.notices.lines)
    }

    fn keeper<'a>(&'a mut self, mesh: &'a mut Mesh) -> Keeper<'a> {
        Keeper {
            store: &mut self.store,
            mesh,
            notices: &mut self.notices,
            network: self.network,
            has_lock: self.has_lock,
        }
    }
}
