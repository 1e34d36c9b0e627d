//! Keeps up to date what a container sees of its configuration volumes.

mod files;
mod merged;
mod view;

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nodebaton_core::handoff::hook::RunReason;

use self::{merged::Merged, view::View};
use crate::{
    options::Volumes,
    volume::{LIVE, VIEWS},
};

/// How often to look for updates on a node that has run out of inotify instances or watches.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot use the configuration in {0:?}: {1}; `nodebaton-shim install --config` must prepare it, and it must be writable"
)]
pub(crate) struct ViewError(PathBuf, io::Error);

/// Whose views they are.
#[derive(Clone, Copy)]
pub(crate) enum Container<'a> {
    Unit { lock_dir: &'a Path },
    Sidecar,
    Init,
}

pub(crate) struct Views {
    views: Vec<View>,
    merged: Vec<Merged>,
    updates: Option<Inotify>,
    must_poll: bool,
}

impl Views {
    pub(crate) fn new(
        volumes: &Volumes,
        unit: &str,
        container: Container<'_>,
    ) -> Result<Self, ViewError> {
        let mut views = Self {
            views: Vec::new(),
            merged: Vec::new(),
            updates: None,
            must_poll: false,
        };
        for volume in &volumes.copied {
            views.watch(&volume.dir.join(LIVE));
            volume.marker.dir.iter().for_each(|it| views.watch(it));
            views.views.push(View::new(volume, unit, container)?);
        }
        let view = Path::new(VIEWS).join(unit);
        for (dir, parts) in &volumes.merged {
            parts.iter().for_each(|it| views.watch(&it.join(LIVE)));
            let mut merged = Merged::new(dir, &view, volumes.files_of(parts, &view), container);
            merged.follow_parts()?;
            views.merged.push(merged);
        }
        Ok(views)
    }

    /// An update of `dir` then ends the shim's sleep.
    pub(crate) fn watch(&mut self, dir: &Path) {
        let open = || Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        self.updates = self.updates.take().or_else(open);
        // The kubelet's only rename in a volume is that of its link.
        let add = |it: &Inotify| it.add_watch(dir, AddWatchFlags::IN_MOVED_TO).is_ok();
        self.must_poll |= !self.updates.as_ref().is_some_and(add);
    }

    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.updates.as_ref().map(AsFd::as_fd)
    }

    pub(crate) fn poll_interval(&self) -> Option<Duration> {
        self.must_poll.then_some(POLL_INTERVAL)
    }

    pub(crate) fn prepare_start(&mut self, why: RunReason, warn: &mut dyn FnMut(String)) {
        self.update(|view| view.prepare_start(why == RunReason::Rollback), warn);
    }

    /// Returns whether a watched directory may have changed.
    pub(crate) fn follow_updates(&mut self, warn: &mut dyn FnMut(String)) -> bool {
        let mut may_have_changed = self.must_poll;
        while let Some(Ok(_)) = self.updates.as_ref().map(Inotify::read_events) {
            may_have_changed = true;
        }
        if may_have_changed {
            self.update(View::follow_update, warn);
        }
        may_have_changed
    }

    /// A failure is only logged, since a daemon with the wrong files may still serve.
    fn update(
        &mut self,
        change: impl Fn(&mut View) -> Result<(), ViewError>,
        warn: &mut dyn FnMut(String),
    ) {
        let merges = self.merged.iter_mut().map(Merged::follow_parts);
        for result in self.views.iter_mut().map(change).chain(merges) {
            result.unwrap_or_else(|error| warn(error.to_string()));
        }
    }
}
