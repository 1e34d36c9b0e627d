//! The view of a projected volume that `inject` has split into one volume for each source.

use std::{io, path::PathBuf};

use super::{ViewError, files::Files};
use crate::volume::{read_stable, revision};

pub(super) struct Merged {
    files: Files,
    /// The parts' own views, or the kubelet's volumes of those that have no copy.
    parts: Vec<PathBuf>,
    shown_revisions: Vec<Option<PathBuf>>,
}

impl Merged {
    pub(super) fn new(view: PathBuf, parts: Vec<PathBuf>) -> Self {
        Self {
            files: Files {
                view,
                // A part with no copy may be a Secret or a token.
                has_secret: true,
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
            let copy = read_stable(&self.parts, |parts| self.files.copy(parts))?;
            self.files.show(&copy)?;
            self.shown_revisions = revisions;
        }
        Ok(())
    }
}
