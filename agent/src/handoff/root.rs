//! Finds the workloads' directories under the root, and hears when anything there changes.

use std::{
    collections::BTreeMap,
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::Duration,
};

use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
    inotify::{AddWatchFlags, InitFlags, Inotify},
};
use nodebaton_proto::{
    handoff::{
        coordinator::{Surroundings, Workload},
        format::{Orders, Reason},
    },
    text::one_line,
    time::Moment,
};
use nodebaton_shim::directory::Directory;
use tokio::net::unix::pipe;

use super::attendance::Attendance;
use crate::clock;

/// What `nodebaton.io/pause-handoffs` is to a Node, for an agent with no cluster.
const PAUSE_FILE: &str = ".pause-handoffs";
/// How often to look when inotify cannot be had, or after a failure.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

pub(super) struct Root {
    path: PathBuf,
    /// Readable when the inotify instance or any workload's sockets are.
    changes: Epoll,
    /// `changes` again, in tokio's one safe wrapper for any descriptor. It is never read.
    wakeups: pipe::Receiver,
    inotify: Option<Inotify>,
    attended: BTreeMap<String, Attendance>,
    retry_at: Option<Moment>,
    troubles: Vec<(String, String)>,
    earlier_troubles: Vec<(String, String)>,
}

impl Root {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let changes = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // Every root container on the node shares one allowance of instances, and it does run out.
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
            .inspect_err(
                |error| tracing::warn!(%error, "no inotify; looking for workloads once a second"),
            )
            .ok();
        if let Some(inotify) = &inotify {
            subscribe(&changes, inotify)?;
        }
        Ok(Self {
            path: path.into(),
            wakeups: pipe::Receiver::from_owned_fd_unchecked(changes.0.try_clone()?)?,
            changes,
            inotify,
            attended: BTreeMap::new(),
            retry_at: None,
            troubles: Vec::new(),
            earlier_troubles: Vec::new(),
        })
    }

    pub(super) async fn changed(&self) {
        let _ = self.wakeups.readable().await;
        // This is how readiness is cleared.
        let _ = self
            .wakeups
            .try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()));
    }

    pub(super) fn wake_at(&self) -> Option<Moment> {
        let workloads = self.attended.values().filter_map(Attendance::wake_at);
        workloads.chain(self.retry_at).min()
    }

    pub(super) fn pause(&self) -> Option<Reason> {
        let file = self.path.join(PAUSE_FILE);
        file.exists()
            .then(|| format!("hand-offs are paused: {} exists", file.display()).into())
    }

    /// Reads every workload that has files or pods, by `NAMESPACE/NAME`.
    pub(super) fn survey(&mut self, around: &Surroundings) -> BTreeMap<String, Workload> {
        self.retry_at = None;
        self.earlier_troubles = std::mem::take(&mut self.troubles);
        // Which file changed does not matter, since everything is read again.
        for _ in 0..256 {
            if self
                .inotify
                .as_ref()
                .is_none_or(|inotify| inotify.read_events().is_err())
            {
                break;
            }
        }
        let found = self.discover(around);
        self.note("", found);
        let mut workloads = BTreeMap::new();
        for (name, mut attendance) in std::mem::take(&mut self.attended) {
            let surveyed = attendance.survey(around);
            self.note(&name, surveyed);
            workloads.insert(name.clone(), attendance.workload().clone());
            self.attended.insert(name, attendance);
        }
        workloads
    }

    pub(super) fn give(&mut self, orders: &BTreeMap<String, Orders>, around: &Surroundings) {
        for (name, orders) in orders {
            let has_pods = around.users(name).next().is_some();
            if let Some(attendance) = self.attended.get_mut(name) {
                let given = attendance.give(orders, has_pods, around);
                self.note(name, given);
            }
        }
    }

    fn discover(&mut self, around: &Surroundings) -> io::Result<()> {
        let (root, mut current) = (Directory::open(&self.path)?, Vec::new());
        self.watch(&root);
        for (namespace, parent) in subdirectories(&root)? {
            self.watch(&parent);
            for (name, dir) in subdirectories(&parent).into_iter().flatten() {
                let name = format!("{namespace}/{name}");
                self.watch(&dir);
                let has_files = dir.entries().is_ok_and(|entries| !entries.is_empty());
                if !has_files && around.users(&name).next().is_none() {
                    continue;
                }
                if !self
                    .attended
                    .get(&name)
                    .is_some_and(|known| known.is_in(&dir))
                {
                    let attendance = Attendance::new(dir)?;
                    subscribe(&self.changes, &attendance)?;
                    self.attended.insert(name.clone(), attendance);
                }
                current.push(name);
            }
        }
        self.attended.retain(|name, _| current.contains(name));
        Ok(())
    }

    fn watch(&mut self, dir: &Directory) {
        let events = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE;
        if (self.inotify.as_ref())
            .is_none_or(|inotify| inotify.add_watch(&dir.path(), events).is_err())
        {
            self.retry_at = Some(clock::now() + LOOK_AGAIN);
        }
    }

    /// Arranges another try after a failure, and logs it unless the last pass had it too.
    fn note(&mut self, workload: &str, result: io::Result<()>) {
        let Err(error) = result else { return };
        self.retry_at = Some(clock::now() + LOOK_AGAIN);
        let trouble = (workload.to_owned(), error.to_string());
        if !self.earlier_troubles.contains(&trouble) {
            tracing::warn!(workload, %error, "cannot use a lock directory");
        }
        self.troubles.push(trouble);
    }
}

/// Opens them one at a time: empty directories stay until the next boot, and may be many.
fn subdirectories(dir: &Directory) -> io::Result<impl Iterator<Item = (String, Directory)>> {
    let names = dir.names()?.into_iter();
    Ok(names
        .filter(|name| one_line(name, usize::MAX) == *name)
        .filter_map(|name| Some((name.clone(), dir.subdirectory(&name).ok()?))))
}

fn subscribe(changes: &Epoll, source: &impl AsFd) -> nix::Result<()> {
    changes.add(source, EpollEvent::new(EpollFlags::EPOLLIN, 0))
}
