//! Copies a configuration volume, so that a rollback can start the daemon as it first started.

use std::{
    ffi::OsString,
    fs::{self, File, Metadata},
    io,
    os::unix::fs::{MetadataExt, chown, symlink},
    path::Path,
};

use super::open_to_all;
use crate::{
    encrypted,
    options::Volume,
    required_objects::Missing,
    volume::{BOOT, FIRST, LIVE, STARTED, VIEWS, names_in, read_live},
};

const PARTIAL: &str = ".partial";

#[derive(Debug, thiserror::Error)]
pub(crate) enum CopyError {
    #[error(transparent)]
    Missing(#[from] Missing),
    #[error("{0}; it must be writable, with the volume mounted at its subdirectory live")]
    Io(#[from] io::Error),
}

/// This runs again after a reboot, when the volume may hold an edit, or the files of a bad release.
pub(super) fn prepare(
    volume: &Volume,
    linked: &[OsString],
    key: Option<&[u8]>,
) -> Result<(), CopyError> {
    let Volume { dir, marker, .. } = volume;
    open_to_all(&dir.join(VIEWS))?;
    open_to_all(&dir.join(STARTED))?;
    let (first, boot) = (dir.join(FIRST), dir.join(BOOT));
    let is_first_run =
        !first.exists() && !key.map_or(Ok(false), |key| restore(dir, key, linked))?;
    if is_first_run {
        copy_volume(volume, linked, &first)?;
        if marker.is_set() {
            eprintln!(
                "nodebaton-shim: no copy of {dir:?} was kept, so it has the files of a release that was rolled back"
            );
        }
    }
    if let Some(Err(error)) = key.map(|key| encrypted::save_volume(dir, key)) {
        eprintln!("nodebaton-shim: the copy of {dir:?} will not outlast a reboot: {error}");
    }
    if boot.exists() {
        fs::remove_dir_all(&boot)?;
    }
    if !is_first_run && !marker.is_set() && !has_rolled_back(dir)? {
        match copy_volume(volume, linked, &boot) {
            Err(CopyError::Missing(_)) => {}
            result => return result,
        }
    }
    Ok(copy_directory(&first, &boot, linked)?)
}

fn restore(dir: &Path, key: &[u8], linked: &[OsString]) -> io::Result<bool> {
    let partial = dir.join(PARTIAL);
    if partial.exists() {
        fs::remove_dir_all(&partial)?;
    }
    let is_restored = encrypted::restore_volume(dir, key, &partial)?;
    if is_restored {
        link_live_entries(&partial, linked)?;
        fs::rename(partial, dir.join(FIRST))?;
    }
    Ok(is_restored)
}

fn has_rolled_back(dir: &Path) -> io::Result<bool> {
    for note in fs::read_dir(dir.join(STARTED))? {
        if note?.metadata()?.len() > 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

fn copy_volume(volume: &Volume, linked: &[OsString], to: &Path) -> Result<(), CopyError> {
    let partial = volume.dir.join(PARTIAL);
    read_live(&volume.dir, |live| {
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        copy_directory(live, &partial, linked)
    })?;
    volume.required.check_files(&partial)?;
    Ok(fs::rename(partial, to)?)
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
            // A power cut must not leave a rollback with empty files.
            File::open(&to)?.sync_all()?;
            copy_access(&metadata, &to)?;
        }
    }
    link_live_entries(to, linked)?;
    copy_access(&fs::metadata(from)?, to)
}

fn link_live_entries(to: &Path, linked: &[OsString]) -> io::Result<()> {
    for name in linked {
        let link = to.join(name);
        if !link.is_symlink() {
            symlink(Path::new("..").join(LIVE).join(name), link)?;
        }
    }
    Ok(())
}

fn copy_access(original: &Metadata, copy: &Path) -> io::Result<()> {
    if fs::metadata(copy)?.gid() != original.gid() {
        chown(copy, None, Some(original.gid()))?;
    }
    fs::set_permissions(copy, original.permissions())
}
