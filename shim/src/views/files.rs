//! Writes a view as the kubelet writes a volume, since daemons that watch their files expect that.
//!
//! The view has files of its own, because the kubelet empties an optional volume whose object is deleted.

use std::{
    collections::BTreeSet,
    fs::{self, Permissions},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    path::{Path, PathBuf},
};

use crate::volume::{DATA, FIRST, LIVE, names_in, revision};

/// The files of one unit's view.
pub(super) struct Files {
    /// The volume's directory, as an absolute path.
    pub(super) dir: PathBuf,
    pub(super) view: PathBuf,
    pub(super) has_secret: bool,
}

impl Files {
    /// Copies `from` into the view unless it has those files, and returns what `..data` must point to.
    /// That is `from` itself if no copy can be made, since a rollback must work on a full disk too.
    pub(super) fn copy(&self, from: &Path) -> PathBuf {
        self.try_copy(from).unwrap_or_else(|_| from.into())
    }

    fn try_copy(&self, from: &Path) -> io::Result<PathBuf> {
        let name = self.name_for(from)?;
        if !self.is_whole(&name) {
            let to = self.view.join(&name);
            if to.exists() {
                fs::remove_dir_all(&to)?;
            }
            fs::create_dir(&to)?;
            for entry in names_in(from)? {
                match self.is_linked(&entry) {
                    true => symlink(self.dir.join(LIVE).join(&entry), to.join(entry))?,
                    false => self.copy_entry(&from.join(&entry), &to.join(entry))?,
                }
            }
            self.copy_access(from, &to)?;
        }
        Ok(name)
    }

    fn copy_entry(&self, from: &Path, to: &Path) -> io::Result<()> {
        if from.is_dir() {
            fs::create_dir(to)?;
            for name in names_in(from)? {
                self.copy_entry(&from.join(&name), &to.join(name))?;
            }
            return self.copy_access(from, to);
        }
        match fs::copy(from, to) {
            // The file may be for another container.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => symlink(from, to),
            copied => copied.and_then(|_| self.copy_access(from, to)),
        }
    }

    /// A shim that is not root owns its copies. It closes a Secret's to others, because ssh and
    /// PostgreSQL refuse a key of their own user that others can read.
    fn copy_access(&self, from: &Path, to: &Path) -> io::Result<()> {
        let original = fs::metadata(from)?;
        let has_owner = chown(to, Some(original.uid()), Some(original.gid())).is_ok();
        let mode = match self.has_secret && original.is_file() && !has_owner {
            true => original.mode() & 0o700,
            false => original.mode(),
        };
        fs::set_permissions(to, Permissions::from_mode(mode | 0o400))
    }

    /// The name of the copy that the daemon sees.
    pub(super) fn shown(&self) -> Option<PathBuf> {
        revision(&self.view).filter(|it| self.is_whole(it))
    }

    /// Switches to a copy, and deletes the others.
    pub(super) fn show(&self, copy: &Path) -> io::Result<()> {
        let partial = self.view.join("..data_tmp");
        let _ = fs::remove_file(&partial);
        symlink(copy, &partial)?;
        fs::rename(partial, self.view.join(DATA))?;
        let (wanted, present) = (names_in(&self.view.join(copy))?, names_in(&self.view)?);
        for name in wanted.iter().filter(|name| !present.contains(name)) {
            symlink(Path::new(DATA).join(name), self.view.join(name))?;
        }
        let is_stale = |name: &&_| *name != DATA && *name != copy && !wanted.contains(name);
        for name in present.iter().filter(is_stale) {
            let path = self.view.join(name);
            // Anything else is the mount point of a nested volume.
            if path.is_symlink() {
                fs::remove_file(path)?;
            } else if name.as_encoded_bytes().starts_with(b"..") {
                fs::remove_dir_all(path)?;
            }
        }
        Ok(())
    }

    /// Of the entries that are copied. Those that are linked are the same in every copy.
    pub(super) fn digest(&self, files: &Path) -> io::Result<u64> {
        let mut digest = 0;
        for name in names_in(files)?.iter().filter(|it| !self.is_linked(it)) {
            digest ^= digest_entry(&files.join(name))?;
        }
        Ok(digest)
    }

    fn name_for(&self, files: &Path) -> io::Result<PathBuf> {
        // A linked entry may come and go, as that of an optional source does.
        let (mut hasher, names) = (DefaultHasher::new(), BTreeSet::from_iter(names_in(files)?));
        (self.digest(files)?, names).hash(&mut hasher);
        Ok(format!("..{:016x}", hasher.finish()).into())
    }

    /// A copy is not whole if the kubelet updated the volume while it was made, or after a power cut.
    fn is_whole(&self, copy: &Path) -> bool {
        (self.name_for(&self.view.join(copy))).is_ok_and(|name| name == copy)
    }

    fn is_linked(&self, entry: impl AsRef<Path>) -> bool {
        self.dir.join(FIRST).join(entry).is_symlink()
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
        match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            read => read?.hash(&mut hasher),
        }
    }
    Ok(hasher.finish())
}
