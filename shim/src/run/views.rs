//! What the daemon sees of each configuration volume: the live files, or those of the pod's start.

mod files;

use std::{
    fs, io,
    os::fd::{AsFd, BorrowedFd},
    path::{self, Path, PathBuf},
};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use nodebaton_core::handoff::hook::RunReason;

use self::files::Files;
use crate::{
    log::Log,
    marker::Marker,
    options::Volume,
    required::Required,
    volume::{FIRST, LIVE, STARTED, VIEWS, read_live},
};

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

pub(super) struct Views {
    views: Vec<View>,
    updates: Option<Inotify>,
}

struct View {
    files: Files,
    start_file: PathBuf,
    marker: Marker,
    required: Required,
    /// What this node knows. The marker overrules it.
    source: Source,
    watches: Vec<WatchDescriptor>,
}

impl Views {
    pub(super) fn new(volumes: &[Volume], unit: &str, log: &mut Log) -> Result<Self, ViewError> {
        let mut views = Self {
            views: Vec::new(),
            updates: None,
        };
        for volume in volumes {
            let dir = &volume.dir;
            let failed = |error| ViewError(dir.clone(), error);
            let mut view = View {
                files: Files {
                    // The view is mounted elsewhere, where a relative link would lead nowhere.
                    dir: path::absolute(dir).map_err(failed)?,
                    view: dir.join(VIEWS).join(unit),
                },
                start_file: dir.join(STARTED).join(unit),
                marker: volume.marker.clone(),
                required: volume.required.clone(),
                source: Source::Live,
                watches: Vec::new(),
            };
            let watch = [Some(&*dir.join(LIVE)), volume.marker.dir.as_deref()]
                .into_iter()
                .flatten()
                .try_for_each(|it| views.watch(it).map(|watch| view.watches.push(watch)));
            fs::metadata(dir.join(FIRST))
                .and_then(|_| fs::create_dir_all(&view.files.view))
                .and_then(|()| view.choose_source(false))
                .map_err(failed)?;
            if let Err(error) = watch {
                log.warn_once(format!(
                    "cannot watch {dir:?} ({error}), so the daemon may miss updates; raise the node's fs.inotify limits"
                ));
            }
            views.views.push(view);
        }
        Ok(views)
    }

    /// An update of `dir` then ends the shim's sleep.
    pub(super) fn watch(&mut self, dir: &Path) -> nix::Result<WatchDescriptor> {
        let updates = match &self.updates {
            Some(updates) => updates,
            None => (self.updates).insert(Inotify::init(
                InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC,
            )?),
        };
        // The kubelet's only rename in a volume is that of its link.
        updates.add_watch(dir, AddWatchFlags::IN_MOVED_TO)
    }

    pub(super) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.updates.as_ref().map(AsFd::as_fd)
    }

    /// A failure is only logged, since a daemon with the wrong files may still serve.
    pub(super) fn prepare_start(&mut self, why: RunReason, log: &mut Log) {
        for view in &mut self.views {
            let result =
                (view.choose_source(why == RunReason::Rollback)).and_then(|()| view.note_start());
            view.report(result, log);
        }
    }

    /// Returns whether a watched directory has changed.
    pub(super) fn follow_updates(&mut self, log: &mut Log) -> bool {
        let mut has_changed = false;
        while let Some(Ok(events)) = self.updates.as_ref().map(Inotify::read_events) {
            has_changed = true;
            for view in &mut self.views {
                if events.iter().any(|event| view.watches.contains(&event.wd)) {
                    let result = view.follow_update();
                    view.report(result, log);
                }
            }
        }
        has_changed
    }
}

impl View {
    fn report(&self, result: io::Result<()>, log: &mut Log) {
        if let Err(error) = result {
            log.warn_once(ViewError(self.files.dir.clone(), error).to_string());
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
                    Err(_) => self.files.shown().map_or_else(first, Ok),
                }
            }),
            _ => first(),
        };
        self.files.show(&copy?)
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
