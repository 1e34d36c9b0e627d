//! Decides whether a container sees the live files of one ConfigMap or Secret, or those of the pod's start.

use std::{
    fs, io,
    path::{self, Path, PathBuf},
};

use nodebaton_core::handoff::checksum;

use super::{
    Container, ViewError,
    files::{Files, digest_of, is_certificate},
};
use crate::{
    file_tree::FileTree,
    options::Volume,
    required_objects::has_file,
    volume::{DATA, FILLED, FIRST, LIVE, STARTED, VIEWS, read_live, revision, rollback_note},
};

/// The text of a unit's file in `started` after a rollback that came before the volume's update.
const UPDATE_IS_LATE: &str = "the next update belongs to a release that was rolled back\n";
/// Its text after any other rollback.
const ROLLED_BACK: &str = "the volume belongs to a release that was rolled back\n";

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
    /// An update that leaves the files as they were, such as one of the marker, is no change.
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

pub(super) struct View {
    volume: Volume,
    files: Files,
    start_file: PathBuf,
    /// `None` if the container is not handed over, and so learns of a rollback from the units' notes.
    lock_dir: Option<PathBuf>,
    /// What this node knows. The marker overrules it.
    source: Source,
    /// Those of the volume and the marker, as last followed.
    revisions: [Option<PathBuf>; 2],
}

impl View {
    pub(super) fn new(
        volume: &Volume,
        unit: &str,
        container: Container<'_>,
    ) -> Result<Self, ViewError> {
        let mut view = Self {
            volume: volume.clone(),
            files: Files {
                view: volume.dir.join(VIEWS).join(unit),
                has_secret: checksum::has_secret(&volume.marker.checksum),
                is_for_init: matches!(container, Container::Init),
                linked: Vec::new(),
            },
            start_file: volume.dir.join(STARTED).join(unit),
            lock_dir: match container {
                Container::Unit { lock_dir } => Some(lock_dir.into()),
                Container::Sidecar | Container::Init => None,
            },
            source: Source::Live,
            revisions: Default::default(),
        };
        view.revisions = view.read_revisions();
        fs::metadata(volume.dir.join(FIRST))
            .and_then(|_| view.choose_source(false))
            .map_err(|error| view.failed(error))?;
        Ok(view)
    }

    pub(super) fn prepare_start(&mut self, is_rollback: bool) -> Result<(), ViewError> {
        let marker = &self.volume.marker;
        // What a blank object holds is a controller's, unless the failed release has put it there.
        let is_changed = |lock_dir| marker.is_changed_by_newest_pod(lock_dir);
        let reverts =
            is_rollback && (!marker.is_blank() || self.lock_dir.as_deref().is_some_and(is_changed));
        (self.choose_source(reverts).and_then(|()| self.note_start()))
            .map_err(|error| self.failed(error))
    }

    pub(super) fn follow_update(&mut self) -> Result<(), ViewError> {
        let now = self.read_revisions();
        if self.revisions == now {
            return Ok(());
        }
        let is_marker_only = self.revisions[0] == now[0];
        self.revisions = now;
        (self.show_update(is_marker_only)).map_err(|error| self.failed(error))
    }

    fn show_update(&mut self, is_marker_only: bool) -> io::Result<()> {
        self.advance_source()?;
        let has_own_content = !is_marker_only && !self.is_foreign();
        let copy = self.prepare_files()?;
        // Otherwise a daemon that watches the link would reload for nothing.
        if !is_marker_only || self.files.shown().as_ref() != Some(&copy) {
            self.files.show(&copy)?;
        }
        if has_own_content {
            // Whatever another release had filled in has now been replaced. Most often there is no such note.
            let _ = fs::remove_file(self.filled_file());
        }
        Ok(())
    }

    fn is_reverted(&self) -> bool {
        self.source != Source::Live || self.volume.marker.is_set()
    }

    /// Whether the live files belong to another release than this pod's.
    fn is_foreign(&self) -> bool {
        self.is_reverted() || self.volume.marker.is_superseded() || self.is_abandoned()
    }

    /// Whether one release has filled the object and a later one does without it, so that none will empty it.
    fn is_abandoned(&self) -> bool {
        self.filled_file().exists() && self.volume.marker.is_dropped()
    }

    fn filled_file(&self) -> PathBuf {
        self.start_file.with_extension(FILLED)
    }

    fn read_revisions(&self) -> [Option<PathBuf>; 2] {
        let marker = self.volume.marker.dir.as_deref().and_then(revision);
        [revision(&self.volume.dir.join(LIVE)), marker]
    }

    fn failed(&self, error: io::Error) -> ViewError {
        ViewError(self.volume.dir.clone(), error)
    }

    fn choose_source(&mut self, is_rollback: bool) -> io::Result<()> {
        let note = match self.lock_dir {
            Some(_) => fs::read(&self.start_file).ok(),
            None => rollback_note(&self.volume.dir),
        };
        self.source = match note {
            Some(note) if is_rollback || !note.is_empty() => {
                let live = self.live_digest()?;
                let skips_update = (is_rollback || note == UPDATE_IS_LATE.as_bytes())
                    && live == digest_of(&self.volume.dir.join(FIRST))?;
                Source::First { live, skips_update }
            }
            _ => Source::Live,
        };
        self.files.show(&self.prepare_files()?)
    }

    fn advance_source(&mut self) -> io::Result<()> {
        if self.source == Source::Live {
            return Ok(());
        }
        self.source = self.source.after_update(self.live_digest()?);
        self.note_start()
    }

    fn note_start(&self) -> io::Result<()> {
        let note = match self.source {
            // An init container would not be there to take its note back.
            _ if self.lock_dir.is_none() => "",
            Source::First {
                skips_update: true, ..
            } => UPDATE_IS_LATE,
            Source::First { .. } => ROLLED_BACK,
            Source::Live => "",
        };
        fs::write(&self.start_file, note)
    }

    fn live_digest(&self) -> io::Result<u64> {
        read_live(&self.volume.dir, digest_of)
    }

    /// Returns what the view's `..data` must point to.
    fn prepare_files(&self) -> io::Result<PathBuf> {
        read_live(&self.volume.dir, |live| self.choose_files(live))
    }

    fn choose_files(&self, live: &Path) -> io::Result<PathBuf> {
        let Volume { dir, marker, .. } = &self.volume;
        let (first, is_reverted) = (dir.join(FIRST), self.is_reverted());
        if marker.has_no_keys() && self.is_foreign() {
            // A rollback must go on even if the disk is full.
            let _ = fs::write(self.filled_file(), "");
        }
        let (is_deleted, is_abandoned) = (self.is_deleted(live), self.is_abandoned());
        // An object that a release has filled is empty again once that release is undone, and only looks deleted.
        let is_undone = self.filled_file().exists() && !is_abandoned;
        // The kubelet too leaves the files of a deleted object, unless it is optional.
        if let Some(shown) = (is_deleted && !is_reverted && !is_undone)
            .then(|| self.files.shown())
            .flatten()
        {
            return Ok(shown);
        }
        let hides_live = is_reverted || is_abandoned;
        let from = if hides_live || is_deleted {
            &first
        } else {
            live
        };
        let copy = FileTree::list(&[from]).and_then(|mut tree| {
            // A release may only repeat a certificate that a controller has issued, as with Helm's `lookup`.
            // The copy may then have none, or an expired one.
            if hides_live && marker.is_blank() {
                let live = FileTree::list(&[live])?.0.into_iter();
                tree.0
                    .extend(live.filter(|(name, place)| is_certificate(name) || place.is_dir()));
            }
            self.files.copy(&tree)
        });
        // A rollback must work on a full disk too, so the view leads to the original if no copy can be made.
        copy.or_else(|_| path::absolute(from))
    }

    /// An empty ConfigMap is not required, so that an edit of it can be taken back. A certificate is no such edit.
    fn is_deleted(&self, live: &Path) -> bool {
        let shows_certificate = || {
            let shown = FileTree::list(&[self.files.view.join(DATA)]);
            shown.is_ok_and(|tree| tree.0.keys().any(|it| is_certificate(it)))
        };
        !self.volume.required.has_all_files(live)
            || (self.volume.marker.is_blank() && !has_file(live, "") && shows_certificate())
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
