//! The view of a projected volume that `inject` has split into one volume for each source.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{Container, ViewError, files::Files};
use crate::{
    file_tree::FileTree,
    volume::{read_stable, revision},
};

pub(super) struct Merged {
    files: Files,
    /// The parts' own views, or the kubelet's volumes of those that have no copy.
    parts: Vec<PathBuf>,
    shown_revisions: Vec<Option<PathBuf>>,
}

impl Merged {
    /// `view` is where a container's view lies in the directory of a volume or of a part.
    pub(super) fn new(
        dir: &Path,
        view: &Path,
        parts: Vec<PathBuf>,
        container: Container<'_>,
    ) -> Self {
        let is_for_init = matches!(container, Container::Init);
        let live = parts
            .iter()
            .filter(|it| !is_for_init && !it.ends_with(view));
        Self {
            files: Files {
                view: dir.join(view),
                // The parts' own views have closed their Secrets already.
                has_secret: false,
                is_for_init,
                // So a token or a certificate keeps its owner, and is renewed with no help from the shim.
                linked: live.cloned().collect(),
            },
            parts,
            shown_revisions: Vec::new(),
        }
    }

    pub(super) fn follow_parts(&mut self) -> Result<(), ViewError> {
        self.update_files()
            .map_err(|error| ViewError(self.files.view.clone(), error))
    }

    fn update_files(&mut self) -> io::Result<()> {
        let revisions = Vec::from_iter(self.parts.iter().map(|it| revision(it)));
        if revisions != self.shown_revisions {
            let copy = read_stable(&self.parts, |parts| {
                self.files.copy(&FileTree::list(parts)?)
            })?;
            self.files.show(&copy)?;
            self.shown_revisions = revisions;
        }
        Ok(())
    }
}
