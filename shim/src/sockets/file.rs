//! The files of Unix sockets.
//!
//! Daemons unlink these when they stop and before they bind, and a socket whose last name has gone
//! can never be reached again. So each has a second name, `.NAME.nodebaton`, to restore it from.

use std::{
    fs,
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde::{Deserialize, Serialize};

/// A file's device and inode. A path may mean another file in each pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SocketFile(u64, u64);

impl SocketFile {
    /// Gives the file at `path` its second name.
    pub(super) fn preserve(path: &str) -> io::Result<Self> {
        let _ = fs::remove_file(second_name(path));
        fs::hard_link(path, second_name(path))?;
        Self::at(Path::new(path)).ok_or_else(|| ErrorKind::NotFound.into())
    }

    /// Whether `path` can be made to lead to this file.
    pub(super) fn belongs_at(self, path: &str) -> bool {
        Self::at(&second_name(path)) == Some(self)
    }

    /// Puts the file back, unless another has taken its place. Returns whether it is there.
    pub(super) fn restore(self, path: &str) -> bool {
        if self.belongs_at(path) {
            let _ = fs::hard_link(second_name(path), path);
        }
        Self::at(Path::new(path)) == Some(self)
    }

    pub(super) fn remove(self, path: &str) {
        if Self::at(Path::new(path)) == Some(self) {
            let _ = fs::remove_file(path);
        }
        self.remove_second_name(path);
    }

    pub(super) fn remove_second_name(self, path: &str) {
        if self.belongs_at(path) {
            let _ = fs::remove_file(second_name(path));
        }
    }

    fn at(path: &Path) -> Option<Self> {
        let found = fs::symlink_metadata(path).ok()?;
        Some(Self(found.dev(), found.ino()))
    }
}

fn second_name(path: &str) -> PathBuf {
    let (directory, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
    format!("{directory}.{name}.nodebaton").into()
}

/// Readable when a file has been unlinked beside one of the paths.
pub(super) struct Unlinks(Inotify);

impl Unlinks {
    pub(super) fn watch<'a>(paths: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut directories = paths.filter_map(|path| Path::new(path).parent()).peekable();
        directories.peek()?;
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok()?;
        for directory in directories {
            // Another pod's directory may not be here.
            let _ = inotify.add_watch(directory, AddWatchFlags::IN_DELETE);
        }
        Some(Self(inotify))
    }

    pub(super) fn happened(&self) -> bool {
        self.0.read_events().is_ok()
    }
}

impl AsFd for Unlinks {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
