//! What the daemon sees of each configuration volume: the live files, or those of the pod's start.

mod files;

use std::{
    fs, io,
    os::fd::{AsFd, BorrowedFd},
    path::{self, Path, PathBuf},
    time::Duration,
};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nodebaton_core::handoff::{checksum, hook::RunReason};

use self::files::Files;
use crate::{
    marker::Marker,
    options::Volume,
    required_objects::Required,
    volume::{FIRST, LIVE, STARTED, VIEWS, read_live, revision},
};

/// How often to look for updates on a node that has run out of inotify instances or watches.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// The text of a unit's file in `started` after a rollback that came before the volume's update.
const UPDATE_IS_LATE: &str = "the next update belongs to a release that was rolled back\n";
/// Its text after any other rollback.
const ROLLED_BACK: &str = "the volume belongs to a release that was rolled back\n";

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot use the configuration in {0:?}: {1}; `nodebaton-shim install --config` must prepare it, and it must be writable"
)]
pub(crate) struct ViewError(PathBuf, io::Error);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    Live,
    /// `live` is the digest of the live files when they were last read.
    First {
        live: u64,
        skips_update: bool,
    },
}

impl Source {
    /// An update that leaves the copied entries as they were, such as a new token, is no change.
    fn after_update(self, now: u64) -> Self {
        match self {
            Self::First { live, .. } if live == now => self,
            Self::First {
                skips_update: true, ..
            } => Self::First {
                live: now,
                skips_update: false,
            },
            _ => Self::Live,
        }
    }
}

pub(crate) struct Views {
    views: Vec<View>,
    updates: Option<Inotify>,
    must_poll: bool,
}

struct View {
    files: Files,
    start_file: PathBuf,
    marker: Marker,
    required: Required,
    /// What this node knows. The marker overrules it.
    source: Source,
    /// Those of the volume and the marker, as last followed.
    revisions: [Option<PathBuf>; 2],
}

impl Views {
    pub(crate) fn new(volumes: &[Volume], unit: &str) -> Result<Self, ViewError> {
        let mut views = Self {
            views: Vec::new(),
            updates: None,
            must_poll: false,
        };
        for volume in volumes {
            let dir = &volume.dir;
            let failed = |error| ViewError(dir.clone(), error);
            let mut view = View {
                files: Files {
                    // The view is mounted elsewhere, where a relative link would lead nowhere.
                    dir: path::absolute(dir).map_err(failed)?,
                    view: dir.join(VIEWS).join(unit),
                    has_secret: checksum::has_secret(&volume.marker.checksum),
                },
                start_file: dir.join(STARTED).join(unit),
                marker: volume.marker.clone(),
                required: volume.required.clone(),
                source: Source::Live,
                revisions: Default::default(),
            };
            views.watch(&dir.join(LIVE));
            volume.marker.dir.iter().for_each(|it| views.watch(it));
            view.revisions = view.read_revisions();
            fs::metadata(dir.join(FIRST))
                .and_then(|_| fs::create_dir_all(&view.files.view))
                .and_then(|()| view.choose_source(false))
                .map_err(failed)?;
            views.views.push(view);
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

    /// A failure is only logged, since a daemon with the wrong files may still serve.
    pub(crate) fn prepare_start(&mut self, why: RunReason, warn: &mut dyn FnMut(String)) {
        for view in &mut self.views {
            let result =
                (view.choose_source(why == RunReason::Rollback)).and_then(|()| view.note_start());
            view.report(result, warn);
        }
    }

    /// Returns whether a watched directory may have changed.
    pub(crate) fn follow_updates(&mut self, warn: &mut dyn FnMut(String)) -> bool {
        let mut may_have_changed = self.must_poll;
        while let Some(Ok(_)) = self.updates.as_ref().map(Inotify::read_events) {
            may_have_changed = true;
        }
        for view in self.views.iter_mut().filter(|_| may_have_changed) {
            let result = view.follow_update();
            view.report(result, warn);
        }
        may_have_changed
    }
}

impl View {
    fn read_revisions(&self) -> [Option<PathBuf>; 2] {
        let marker = self.marker.dir.as_deref().and_then(revision);
        [revision(&self.files.dir.join(LIVE)), marker]
    }

    fn report(&self, result: io::Result<()>, warn: &mut dyn FnMut(String)) {
        if let Err(error) = result {
            warn(ViewError(self.files.dir.clone(), error).to_string());
        }
    }

    fn choose_source(&mut self, is_rollback: bool) -> io::Result<()> {
        self.source = match fs::read(&self.start_file) {
            Ok(note) if is_rollback || !note.is_empty() => {
                let live = self.live_digest()?;
                let skips_update = (is_rollback || note == UPDATE_IS_LATE.as_bytes())
                    && live == self.files.digest(&self.files.dir.join(FIRST))?;
                Source::First { live, skips_update }
            }
            _ => Source::Live,
        };
        self.update_files()
    }

    fn note_start(&self) -> io::Result<()> {
        let note = match self.source {
            Source::First {
                skips_update: true, ..
            } => UPDATE_IS_LATE,
            Source::First { .. } => ROLLED_BACK,
            Source::Live => "",
        };
        fs::write(&self.start_file, note)
    }

    fn follow_update(&mut self) -> io::Result<()> {
        let now = self.read_revisions();
        if self.revisions == now {
            return Ok(());
        }
        self.revisions = now;
        if self.source != Source::Live {
            self.source = (self.source).after_update(self.live_digest()?);
            self.note_start()?;
        }
        self.update_files()
    }

    fn live_digest(&self) -> io::Result<u64> {
        read_live(&self.files.dir, |live| self.files.digest(live))
    }

    fn update_files(&self) -> io::Result<()> {
        let first = || self.files.copy(&self.files.dir.join(FIRST));
        let copy = match self.source {
            Source::Live if !self.marker.is_set() => read_live(&self.files.dir, |live| {
                match self.required.check_files(live) {
                    Ok(()) => self.files.copy(live),
                    // The kubelet too leaves the files of a deleted object, unless it is optional.
                    Err(_) => self.files.shown().unwrap_or_else(first),
                }
            }),
            _ => first(),
        };
        self.files.show(&copy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_that_is_not_the_late_one_ends_a_rollback() {
        let first = |live, skips_update| Source::First { live, skips_update };
        assert_eq!(first(1, true).after_update(1), first(1, true));
        assert_eq!(first(1, true).after_update(2), first(2, false));
        assert_eq!(first(2, false).after_update(2), first(2, false));
        assert_eq!(first(2, false).after_update(3), Source::Live);
    }
}
