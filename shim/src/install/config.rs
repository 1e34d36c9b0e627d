//! Copies a configuration volume, so that a rollback can start the daemon as it first started.

use std::{
    ffi::OsString,
    fs::{self, Metadata},
    io,
    os::unix::fs::{MetadataExt, chown, symlink},
    path::Path,
};

use super::open_to_all;
use crate::volume::{DATA, FIRST, LIVE, STARTED, VIEWS, live_files, names_in};

pub(super) fn prepare(dir: &Path, linked: &[OsString]) -> io::Result<()> {
    // Init containers run again after a reboot, when the volume may hold a later release's files.
    if !dir.join(FIRST).exists() {
        copy_volume(dir, linked)?;
    }
    open_to_all(&dir.join(VIEWS))?;
    open_to_all(&dir.join(STARTED))
}

fn copy_volume(dir: &Path, linked: &[OsString]) -> io::Result<()> {
    let partial = dir.join(".first.partial");
    let revision = || fs::read_link(dir.join(LIVE).join(DATA)).ok();
    loop {
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        let before = revision();
        let copied = copy_directory(&live_files(dir), &partial, linked);
        // An update in the meantime may have mixed two versions.
        if revision() == before {
            return copied.and_then(|()| fs::rename(partial, dir.join(FIRST)));
        }
    }
}

fn copy_directory(from: &Path, to: &Path, linked: &[OsString]) -> io::Result<()> {
    let names = names_in(from)?;
    fs::create_dir(to)?;
    for name in names.iter().filter(|name| !linked.contains(name)) {
        let (from, to) = (from.join(name), to.join(name));
        let metadata = fs::metadata(&from)?;
        if metadata.is_dir() {
            copy_directory(&from, &to, &[])?;
        } else {
            fs::copy(from, &to)?;
            copy_access(&metadata, &to)?;
        }
    }
    for name in linked {
        let link = to.join(name);
        if !link.is_symlink() {
            symlink(Path::new("..").join(LIVE).join(name), link)?;
        }
    }
    copy_access(&fs::metadata(from)?, to)
}

fn copy_access(original: &Metadata, copy: &Path) -> io::Result<()> {
    if fs::metadata(copy)?.gid() != original.gid() {
        chown(copy, None, Some(original.gid()))?;
    }
    fs::set_permissions(copy, original.permissions())
}
