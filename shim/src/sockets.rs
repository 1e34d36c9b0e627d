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
mod settings;
mod store;

use std::{
    collections::BTreeSet,
    io,
    os::fd::{AsFd, BorrowedFd},
    process::Command,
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
    caller::{Census, Task},
    calls::Interview,
    file::Unlinks,
    keeper::Keeper,
    kept::{Kept, LONGEST_QUEUE, Usage},
    listen::Listen,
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
    /// When the daemon has had its time to bind.
    settles_at: Option<Moment>,
    /// When to see which sockets the daemon still has.
    audit_at: Option<Moment>,
    vacant_since: Option<Moment>,
    installation: Option<Installation>,
    notifier: Option<Notifier>,
    recent: Recent,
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
            settles_at: None,
            audit_at: None,
            vacant_since: None,
            installation: None,
            notifier: None,
            recent: Recent::default(),
            unlinks: None,
        })
    }

    /// Readies the sockets for a daemon. It is the last thing done to `command` before it is spawned.
    pub(crate) fn prepare(
        &mut self,
        command: &mut Command,
        mesh: &mut Mesh,
        has_lock: bool,
    ) -> io::Result<()> {
        self.enter(Stage::Absent);
        self.has_lock = has_lock;
        self.store.catch_up(mesh, &mut self.notices);
        self.store
            .sockets
            .iter_mut()
            .for_each(|kept| kept.is_inherited = true);
        let (network, listens, is_filtered) =
            (self.network, self.listens.clone(), self.filter.is_some());
        let mut keeper = self.keeper(mesh);
        keeper.give_up("the last daemon shut it down", Kept::is_spoilt);
        // Another namespace's listeners are in nobody's way, and may be serving still.
        if has_lock {
            keeper.give_up("it is in another network namespace", |kept| {
                kept.about.file.is_none() && kept.about.network != network
            });
        }
        let passed = listens
            .iter()
            .map(|listen| listen.open(&listens, &mut keeper));
        let passed = passed.collect::<io::Result<Vec<_>>>();
        if !is_filtered && passed.is_ok() {
            keeper.give_up(
                "this daemon has no --listen for it, and its own binds are not answered",
                |kept| !kept.is_in_use(),
            );
        }
        if !listens.is_empty() {
            self.store.touch();
        }
        self.enter(Stage::Starting);
        self.installation = self
            .filter
            .as_ref()
            .map(|it| it.install_in(command))
            .transpose()?;
        self.pass(command, &passed?)
    }

    fn pass(&self, command: &mut Command, inodes: &[u64]) -> io::Result<()> {
        if inodes.is_empty() {
            return Ok(());
        }
        let mut sockets = Vec::new();
        for inode in inodes {
            let kept = self.store.sockets.iter().find(|kept| kept.inode == *inode);
            let socket = &kept.ok_or(io::ErrorKind::NotFound)?.socket;
            // systemd passes blocking sockets, but all copies share the flag with a running daemon's.
            if self.has_lock {
                socket.set_nonblocking(false)?;
            }
            sockets.push(socket.as_fd());
        }
        command.env(
            "LISTEN_FDNAMES",
            Vec::from_iter(self.listens.iter().map(Listen::name)).join(":"),
        );
        sys::activation::pass_sockets(command, &sockets)
    }

    /// Follows [`prepare`](Self::prepare), whether or not the daemon could be spawned.
    pub(crate) fn spawned(&mut self) {
        self.notifier = self.installation.take().and_then(Installation::notifier);
    }

    /// Does what is due, given all that the shim knows.
    pub(crate) fn tend(&mut self, mesh: &mut Mesh, roster: &Roster, stage: Stage, has_lock: bool) {
        let now = clock::now();
        self.has_lock = has_lock;
        self.enter(stage);
        self.settles_at.take_if(|at| now >= *at);
        if self.audit_at.take_if(|at| now >= *at).is_some() {
            self.audit(now);
        }
        let another_runs = roster
            .of_unit(&self.me.unit)
            .filter(|it| it.who.token != self.me.token)
            .any(|it| !matches!(it.phase, Phase::Candidate | Phase::Parked | Phase::Failed));
        if self.effective_stage() == Stage::Serving && has_lock && !another_runs {
            self.close("the daemon does not use it", |kept| !kept.is_in_use());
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

    fn enter(&mut self, stage: Stage) {
        if stage == self.stage {
            return;
        }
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
                self.store
                    .sockets
                    .iter_mut()
                    .for_each(|kept| kept.usage = Usage::Spare);
                self.store.close(false, |kept| {
                    !kept.is_shared || kept.socket.peer_addr().is_ok()
                });
            }
            Stage::Starting => self.notices.said.clear(),
            Stage::Serving => {}
            Stage::Stopping => self.lengthen_queues(),
        }
        let is_changing_hands =
            stage == Stage::Starting || (stage == Stage::Stopping && self.store.has_peers());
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

    /// A daemon that has only just become ready counts as starting.
    fn effective_stage(&self) -> Stage {
        self.settles_at.map_or(self.stage, |_| Stage::Starting)
    }

    /// A daemon's backlog is meant for one that is accepting. The next daemon sets its own.
    fn lengthen_queues(&self) {
        for kept in &self.store.sockets {
            if kept.is_in_use()
                && kept.binding().kind.is_tcp()
                && kept.socket.is_listener().unwrap_or(false)
            {
                let _ = kept.socket.listen(LONGEST_QUEUE);
            }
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
        let mut census = Census::default();
        for kept in &mut self.store.sockets {
            let Usage::Bound { pid, fd, missed } = kept.usage else {
                continue;
            };
            let place = census.locate(kept.inode, pid, fd);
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
                .push((false, format!("closed {}: {why}", list(&closed))));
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
        let is_armed = self.stage == Stage::Serving && self.audit_at.is_none();
        (self.store.sockets.iter().take_while(move |_| is_armed))
            .filter(|kept| matches!(kept.usage, Usage::Bound { .. }))
            .map(|kept| kept.socket.as_fd())
    }

    /// Answers the daemon, once one of the [`descriptors`](Self::descriptors) is readable.
    pub(crate) fn serve(&mut self, mesh: &mut Mesh) {
        let is_unlinked = self.unlinks.as_ref().is_some_and(Unlinks::happened);
        if is_unlinked {
            self.restore_files();
        }
        if self.stage != Stage::Stopping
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
            let (stage, mut recent) = (self.effective_stage(), std::mem::take(&mut self.recent));
            let interview = Interview {
                call: &call,
                notifier: &notifier,
                keeper: &mut self.keeper(mesh),
                recent: &mut recent,
                stage,
            };
            interview.conduct();
            self.recent = recent;
        }
        // It hangs up when the daemon's last process has gone.
        self.notifier = (!state.contains(PollFlags::POLLHUP)).then_some(notifier);
    }

    /// Tells the others of the latest set before they can start a daemon.
    pub(crate) fn hand_over(&mut self, mesh: &mut Mesh) {
        self.store.commit_changes();
        self.store.exchange(mesh, &mut self.notices);
    }

    /// Leaves the sockets to the other members, or closes them if there is none.
    pub(crate) fn leave(&mut self, mesh: &mut Mesh) {
        self.enter(Stage::Absent);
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
        std::mem::take(&mut self.notices.lines)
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

/// Lines for the log. Each thing is said once for each start of the daemon.
#[derive(Default)]
struct Notices {
    lines: Vec<(bool, String)>,
    said: BTreeSet<(String, String)>,
}

impl Notices {
    const MOST: usize = 256;
    const MOST_ON_A_TOPIC: usize = 8;

    fn tell(&mut self, line: String) {
        self.add(false, line.clone(), line);
    }

    fn warn(&mut self, line: String) {
        self.add(true, line.clone(), line);
    }

    /// Warns of one of what may be thousands of like cases.
    fn warn_of(&mut self, topic: &str, line: String) {
        match self.said.iter().filter(|(it, _)| it == topic).count() {
            ..Self::MOST_ON_A_TOPIC => self.add(true, topic.into(), line),
            _ => self.warn(format!("more sockets cannot be kept: {topic}")),
        }
    }

    fn add(&mut self, warning: bool, topic: String, line: String) {
        if self.said.len() < Self::MOST && self.said.insert((topic, line.clone())) {
            self.lines.push((warning, line));
        }
    }
}

fn list(addresses: &[String]) -> String {
    match addresses.split_at_checked(4) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => addresses.join(", "),
    }
}
