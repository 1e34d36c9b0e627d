//! Copies a configuration volume, so that a rollback can start the daemon as it first started.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
};

use super::open_to_all;
use crate::{
    encrypted,
    file_tree::FileTree,
    options::Volume,
    required_objects::Missing,
    volume::{BOOT, FIRST, STARTED, VIEWS, read_live, read_stable, rollback_note},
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
pub(super) fn prepare(volume: &Volume, key: Option<&[u8]>) -> Result<(), CopyError> {
    let Volume { dir, marker, .. } = volume;
    open_to_all(&dir.join(VIEWS))?;
    open_to_all(&dir.join(STARTED))?;
    let (first, boot) = (dir.join(FIRST), dir.join(BOOT));
    let is_first_run = !first.exists() && !key.map_or(Ok(false), |key| restore(dir, key))?;
    if is_first_run {
        copy_volume(volume, &first)?;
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
    if !is_first_run && !marker.is_set() && rollback_note(dir).is_none() {
        match copy_volume(volume, &boot) {
            Err(CopyError::Missing(_)) => {}
            result => return result,
        }
    }
    Ok(copy(&[first], &boot)?)
}

/// Prepares a projected volume, once its parts have been.
pub(super) fn merge(dir: &Path, parts: &[PathBuf]) -> Result<(), CopyError> {
    open_to_all(&dir.join(VIEWS))?;
    Ok(read_stable(parts, |parts| copy(parts, &dir.join(BOOT)))?)
}

fn restore(dir: &Path, key: &[u8]) -> io::Result<bool> {
    let partial = dir.join(PARTIAL);
    if partial.exists() {
        fs::remove_dir_all(&partial)?;
    }
    let is_restored = encrypted::restore_volume(dir, key, &partial)?;
    if is_restored {
        fs::rename(partial, dir.join(FIRST))?;
    }
    Ok(is_restored)
}

fn copy_volume(volume: &Volume, to: &Path) -> Result<(), CopyError> {
    let partial = volume.dir.join(PARTIAL);
    read_live(&volume.dir, |live| copy(&[live], &partial))?;
    volume.required.check_files(&partial)?;
    Ok(fs::rename(partial, to)?)
}

fn copy(from: &[impl AsRef<Path>], to: &Path) -> io::Result<()> {
    FileTree::list(from)?.copy(to, |from, to| {
        let original = fs::metadata(from)?;
        if !original.is_dir() {
            fs::copy(from, to)?;
            // A power cut must not leave a rollback with empty files.
            File::open(to)?.sync_all()?;
        }
        if fs::metadata(to)?.gid() != original.gid() {
            chown(to, None, Some(original.gid()))?;
        }
        fs::set_permissions(to, original.permissions())
    })
}
