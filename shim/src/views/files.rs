//! Writes a view as the kubelet writes a volume, since daemons that watch their files expect that.
//!
//! The view has files of its own, because the kubelet empties an optional volume whose object is deleted.

use std::{
    ffi::OsString,
    fs::{self, Permissions},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    path::{self, Path, PathBuf},
};

use nodebaton_core::handoff::checksum;

use crate::{
    file_tree::FileTree,
    volume::{DATA, revision},
};

/// The files of one container's view.
pub(super) struct Files {
    pub(super) view: PathBuf,
    pub(super) has_secret: bool,
    /// An init container may copy its files for another user, and a copy has the mode of its original.
    pub(super) is_for_init: bool,
    /// The files below these directories are linked and not copied.
    pub(super) linked: Vec<PathBuf>,
}

impl Files {
    /// Copies the files into the view unless it has them, and returns what `..data` must point to.
    pub(super) fn copy(&self, tree: &FileTree) -> io::Result<PathBuf> {
        let name = name_for(digest(tree)?);
        if !self.is_whole(&name) {
            fs::create_dir_all(&self.view)?;
            tree.copy(&self.view.join(&name), |from, to| self.copy_entry(from, to))?;
        }
        Ok(name)
    }

    fn copy_entry(&self, from: &Path, to: &Path) -> io::Result<()> {
        let is_linked = self.linked.iter().any(|it| from.starts_with(it));
        if from.is_dir() || (!is_linked && fs::copy(from, to).is_ok()) {
            return self.copy_access(from, to);
        }
        // The copy fails if the file is for another container's user, or if the disk is full.
        let _ = fs::remove_file(to);
        symlink(path::absolute(from)?, to)
    }

    /// A shim that is not root owns its copies. It closes a Secret's to others, because ssh and
    /// PostgreSQL refuse a key of their own user that others can read.
    fn copy_access(&self, from: &Path, to: &Path) -> io::Result<()> {
        let original = fs::metadata(from)?;
        let has_owner = chown(to, Some(original.uid()), Some(original.gid())).is_ok();
        let is_private = || match self.is_for_init {
            true => is_ssh_key(from),
            false => self.has_secret,
        };
        let mode = match original.is_file() && !has_owner && is_private() {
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

    /// A copy is not whole if the kubelet updated the volume while it was made, or after a power cut.
    fn is_whole(&self, copy: &Path) -> bool {
        digest_of(&self.view.join(copy)).is_ok_and(|it| name_for(it) == copy)
    }
}

pub(super) fn is_certificate(path: &Path) -> bool {
    path.to_str().is_some_and(checksum::is_certificate)
}

fn is_ssh_key(path: &Path) -> bool {
    let is_key = |it: String| it.starts_with("-----BEGIN") && it.contains("PRIVATE KEY-----");
    !is_certificate(path) && fs::read_to_string(path).is_ok_and(is_key)
}

pub(super) fn digest_of(dir: &Path) -> io::Result<u64> {
    digest(&FileTree::list(&[dir])?)
}

fn digest(tree: &FileTree) -> io::Result<u64> {
    let mut hasher = DefaultHasher::new();
    for (name, place) in &tree.0 {
        name.hash(&mut hasher);
        match (!place.is_dir()).then(|| fs::read(place)).transpose() {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
            read => read?.hash(&mut hasher),
        }
    }
    Ok(hasher.finish())
}

fn name_for(digest: u64) -> PathBuf {
    format!("..{digest:016x}").into()
}

fn names_in(dir: &Path) -> io::Result<Vec<OsString>> {
    fs::read_dir(dir)?
        .map(|entry| Ok(entry?.file_name()))
        .collect()
}
