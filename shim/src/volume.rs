//! The layout of a configuration volume's directory, which `install` prepares and `run` and `exec` use.
//!
//! The directory lies in an `emptyDir`, which is in memory if the volume has a Secret. It holds:
//!
//! - `live`, the real volume, mounted read-only.
//! - `first`, the copy that `install --config` makes once, with the files' modes and groups.
//! - `boot`, a copy of one of those two, made anew at every `install`. Mounts with a `subPath` use it.
//! - `views/UNIT`, the shim's copy of `live` or `first`, which is mounted where the daemon expects its
//!   files. Its link `..data` is replaced whenever the kubelet replaces its own, so that a daemon which
//!   watches it reloads.
//! - `disk`, a directory of the host with the encrypted copy of `first`. It outlasts the `emptyDir`,
//!   and only `install` mounts it.
//! - `started/UNIT`, the note of a rollback in this pod. The view then stays on the copy until the
//!   volume next changes. The kubelet can take a minute to deliver the bad configuration, so one change
//!   is skipped if the volume still equals the copy.
//! - `started/UNIT.filled`, an empty file which says that another release has filled an object that had no keys.
//!   The view then loses that content if the object is emptied again, or if the template does without it.
//!
//! A projected volume has a numbered subdirectory for each source. That is laid out as above if the source
//! belongs to the release, and has only `live` if not. The volume's own `boot` and `views` merge those parts.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// The volume as the kubelet keeps it.
pub(crate) const LIVE: &str = "live";
/// Its copy from the pod's start.
pub(crate) const FIRST: &str = "first";
/// A copy from the init container's last run, for the mounts that cannot follow a link.
pub(crate) const BOOT: &str = "boot";
/// The host's directory for an encrypted copy. Each volume has one, as do each file of kept variables and the key.
pub(crate) const DISK: &str = "disk";
/// What each unit's daemon sees.
pub(crate) const VIEWS: &str = "views";
/// A file for each unit whose daemon has run in this pod. It is empty unless a rollback is in force.
pub(crate) const STARTED: &str = "started";
/// The extension of a unit's second file in [`STARTED`]. No unit has a dot in its name.
pub(crate) const FILLED: &str = "filled";
/// The link that the kubelet replaces to update all of a volume's files at once.
pub(crate) const DATA: &str = "..data";

/// It changes with each update of the volume.
pub(crate) fn revision(volume: &Path) -> Option<PathBuf> {
    fs::read_link(volume.join(DATA)).ok()
}

/// Calls `read` with the directories that have the volumes' files, and again if an update may have mixed two versions.
pub(crate) fn read_stable<T>(volumes: &[PathBuf], read: impl Fn(&[PathBuf]) -> T) -> T {
    let revisions = || Vec::from_iter(volumes.iter().map(|it| revision(it)));
    loop {
        let before = revisions();
        let files = (volumes.iter().zip(&before))
            .map(|(volume, revision)| volume.join(revision.as_ref().map_or("", |_| DATA)));
        let result = read(&Vec::from_iter(files));
        if revisions() == before {
            return result;
        }
    }
}

/// [`read_stable`] for the kubelet's volume in `dir`.
pub(crate) fn read_live<T>(dir: &Path, read: impl Fn(&Path) -> T) -> T {
    read_stable(&[dir.join(LIVE)], |live| read(&live[0]))
}

/// The note of any unit that is in a rollback.
pub(crate) fn rollback_note(dir: &Path) -> Option<Vec<u8>> {
    let notes = fs::read_dir(dir.join(STARTED)).ok()?.flatten();
    (notes.filter_map(|it| fs::read(it.path()).ok())).find(|it| !it.is_empty())
}
