//! The files of Unix sockets.
//!
//! Daemons unlink these when they stop and before they bind, and a socket whose last name has gone
//! can never be reached again. So each has a second name, `.NAME.nodebaton`, to restore it from.
//! The twin for the next daemon has `.NAME.nodebaton2`, and is renamed over the path to get clients.

use std::{
    fs,
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{MetadataExt, lchown},
    },
    path::{Path, PathBuf},
};

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde::{Deserialize, Serialize};
use socket2::{SockAddr, Socket};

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

    /// Binds `socket` under a hidden name beside `path`.
    pub(super) fn bind_twin(socket: &Socket, path: &str) -> io::Result<Self> {
        let [_, name] = hidden_names(path);
        let _ = fs::remove_file(&name);
        socket.bind(&SockAddr::unix(&name)?)?;
        Self::at(&name).ok_or_else(|| ErrorKind::NotFound.into())
    }

    /// Whether `path` can be made to lead to this file.
    pub(super) fn belongs_at(self, path: &str) -> bool {
        self.hidden_name(path).is_some()
    }

    fn hidden_name(self, path: &str) -> Option<PathBuf> {
        (hidden_names(path).into_iter()).find(|name| Self::at(name) == Some(self))
    }

    /// Makes `path` lead to this file in one step, with the owner and mode that it has now.
    pub(super) fn replace_file_at(self, path: &str) -> io::Result<()> {
        let name = self.hidden_name(path).ok_or(ErrorKind::NotFound)?;
        if Self::at(Path::new(path)) == Some(self) {
            return Ok(());
        }
        if let Ok(old) = fs::symlink_metadata(path) {
            // These fail for another user's file, which then keeps what its daemon gave it.
            let _ = fs::set_permissions(&name, old.permissions());
            let _ = lchown(&name, Some(old.uid()), Some(old.gid()));
        }
        let link = name.with_extension("nodebaton-new");
        let _ = fs::remove_file(&link);
        fs::hard_link(name, &link)?;
        fs::rename(link, path)
    }

    /// For a twin that is left alone, so that it is found where any other socket would be.
    pub(super) fn take_first_hidden_name(self, path: &str) {
        if let Some(name) = self.hidden_name(path) {
            let _ = fs::rename(name, second_name(path));
        }
    }

    /// Puts the file back, unless another has taken its place. Returns whether it is there.
    pub(super) fn restore(self, path: &str) -> bool {
        if let Some(name) = self.hidden_name(path) {
            let _ = fs::hard_link(name, path);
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
        if let Some(name) = self.hidden_name(path) {
            let _ = fs::remove_file(name);
        }
    }

    fn at(path: &Path) -> Option<Self> {
        let found = fs::symlink_metadata(path).ok()?;
        Some(Self(found.dev(), found.ino()))
    }
}

fn hidden_names(path: &str) -> [PathBuf; 2] {
    [
        second_name(path),
        second_name(path).with_extension("nodebaton2"),
    ]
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
