//! What the daemon sees of each configuration volume: the live files, or those of the pod's start.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::symlink,
    },
    path::{self, Path, PathBuf},
};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use nodebaton_core::handoff::hook::RunReason;

use crate::{
    log::Log,
    marker::Marker,
    options::Volume,
    volume::{DATA, FIRST, LIVE, STARTED, VIEWS, live_files, names_in},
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
    dir: PathBuf,
    unit: String,
    marker: Marker,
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
        for Volume { dir, marker } in volumes {
            let failed = |error| ViewError(dir.clone(), error);
            let mut view = View {
                // The view is mounted elsewhere, where a relative link would lead nowhere.
                dir: path::absolute(dir).map_err(failed)?,
                unit: unit.into(),
                marker: marker.clone(),
                source: Source::Live,
                watches: Vec::new(),
            };
            let watch = [Some(&*dir.join(LIVE)), marker.dir.as_deref()]
                .into_iter()
                .flatten()
                .try_for_each(|it| views.watch(it).map(|watch| view.watches.push(watch)));
            fs::metadata(dir.join(FIRST))
                .and_then(|_| fs::create_dir_all(view.path()))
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
    fn path(&self) -> PathBuf {
        self.dir.join(VIEWS).join(&self.unit)
    }

    fn start_file(&self) -> PathBuf {
        self.dir.join(STARTED).join(&self.unit)
    }

    fn report(&self, result: io::Result<()>, log: &mut Log) {
        if let Err(error) = result {
            log.warn_once(ViewError(self.dir.clone(), error).to_string());
        }
    }

    fn choose_source(&mut self, is_rollback: bool) -> io::Result<()> {
        self.source = match fs::read(self.start_file()) {
            Ok(note) if is_rollback || !note.is_empty() => {
                let live = self.digest(&live_files(&self.dir))?;
                let skips_update = (is_rollback || note == UPDATE_IS_LATE.as_bytes())
                    && live == self.digest(&self.dir.join(FIRST))?;
                Source::First { live, skips_update }
            }
            _ => Source::Live,
        };
        self.link()
    }

    fn note_start(&self) -> io::Result<()> {
        let note = match self.source {
            Source::First {
                skips_update: true, ..
            } => UPDATE_IS_LATE,
            Source::First { .. } => ROLLED_BACK,
            Source::Live => "",
        };
        fs::write(self.start_file(), note)
    }

    fn follow_update(&mut self) -> io::Result<()> {
        if self.source != Source::Live {
            self.source = (self.source).after_update(self.digest(&live_files(&self.dir))?);
            self.note_start()?;
        }
        self.link()
    }

    /// Of the entries that are copied. Those that are linked are the same in both sources.
    fn digest(&self, files: &Path) -> io::Result<u64> {
        let (first, mut digest) = (self.dir.join(FIRST), 0);
        for name in names_in(files)? {
            if !first.join(&name).is_symlink() {
                digest ^= digest_entry(&files.join(name))?;
            }
        }
        Ok(digest)
    }

    /// Updates the links in the kubelet's order, which daemons that watch the directory expect.
    fn link(&self) -> io::Result<()> {
        let files = match self.source {
            Source::Live if !self.marker.is_set() => live_files(&self.dir),
            _ => self.dir.join(FIRST),
        };
        let view = self.path();
        let partial = view.join("..data_tmp");
        let _ = fs::remove_file(&partial);
        symlink(&files, &partial)?;
        fs::rename(partial, view.join(DATA))?;
        let (wanted, present) = (names_in(&files)?, names_in(&view)?);
        for name in wanted.iter().filter(|name| !present.contains(name)) {
            symlink(Path::new(DATA).join(name), view.join(name))?;
        }
        for name in (present.iter()).filter(|name| *name != DATA && !wanted.contains(name)) {
            // Anything else is the mount point of a nested volume.
            if view.join(name).is_symlink() {
                fs::remove_file(view.join(name))?;
            }
        }
        Ok(())
    }
}

fn digest_entry(path: &Path) -> io::Result<u64> {
    let mut hasher = DefaultHasher::new();
    path.file_name().hash(&mut hasher);
    if path.is_dir() {
        let mut entries = 0;
        for name in names_in(path)? {
            entries ^= digest_entry(&path.join(name))?;
        }
        entries.hash(&mut hasher);
    } else {
        fs::read(path)?.hash(&mut hasher);
    }
    Ok(hasher.finish())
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
