//! Lists and copies the files of one or more directories, as if they were one.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

/// Where each file and directory is, by its path in the tree. The root's path is empty.
pub(crate) struct FileTree(pub(crate) BTreeMap<PathBuf, PathBuf>);

impl FileTree {
    /// A later directory's file wins, as a later source's does in a projected volume.
    pub(crate) fn list(dirs: &[impl AsRef<Path>]) -> io::Result<Self> {
        let mut tree = Self(BTreeMap::new());
        for dir in dirs {
            tree.add(PathBuf::new(), dir.as_ref().into())?;
        }
        Ok(tree)
    }

    fn add(&mut self, name: PathBuf, place: PathBuf) -> io::Result<()> {
        if name.as_os_str().is_empty() || place.is_dir() {
            for entry in fs::read_dir(&place)? {
                let entry = entry?;
                self.add(name.join(entry.file_name()), entry.path())?;
            }
        }
        self.0.insert(name, place);
        Ok(())
    }

    /// Replaces `to`. It makes the directories, and then calls `finish` with each original and the path of
    /// its copy. A directory comes after its files, since its mode may forbid writing.
    pub(crate) fn copy(
        &self,
        to: &Path,
        finish: impl Fn(&Path, &Path) -> io::Result<()>,
    ) -> io::Result<()> {
        if to.exists() {
            fs::remove_dir_all(to)?;
        }
        for (name, _) in self.0.iter().filter(|(_, from)| from.is_dir()) {
            fs::create_dir(to.join(name))?;
        }
        (self.0.iter().rev()).try_for_each(|(name, from)| finish(from, &to.join(name)))
    }
}
