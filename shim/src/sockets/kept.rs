//! One socket that the shim holds open.

use std::{
    io,
    os::fd::{AsFd, RawFd},
};

use nix::{
    libc::POLLRDHUP,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::stat::fstat,
};
use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::{
    address::{Address, Binding},
    file::SocketFile,
};

/// The kernel lowers this to `net.core.somaxconn`.
pub(super) const LONGEST_QUEUE: i32 = i32::MAX;

/// What members tell each other of a socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Description {
    pub(super) binding: Binding,
    /// The inode of its network namespace.
    pub(super) network: u64,
    pub(super) file: Option<SocketFile>,
}

pub(super) struct Kept {
    pub(super) socket: Socket,
    pub(super) inode: u64,
    pub(super) about: Description,
    /// A stream socket may yet turn out to be a client's, so others get it only once it listens.
    pub(super) is_shared: bool,
    /// It was there before this member's daemon started.
    pub(super) is_inherited: bool,
    pub(super) usage: Usage,
    /// The inode of the dead socket that the daemon got in its place when it shut it down.
    pub(super) stand_in: Option<u64>,
}

/// What this member's daemon has to do with a socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Usage {
    /// It has never had it.
    Spare,
    /// It got it through `--listen`.
    Passed,
    /// It got it from `bind`, and this is where it was last seen.
    Bound { pid: u32, fd: RawFd, missed: bool },
    /// It seems to have closed it.
    Left,
}

impl Kept {
    pub(super) fn new(socket: Socket, about: Description) -> io::Result<Self> {
        Ok(Self {
            inode: fstat(&socket)?.st_ino,
            socket,
            about,
            is_shared: true,
            is_inherited: false,
            usage: Usage::Spare,
            stand_in: None,
        })
    }

    /// Binds `socket`. A file that cannot be given a second name is removed again.
    pub(super) fn bind(socket: Socket, binding: Binding, network: u64) -> io::Result<Self> {
        socket.bind(&binding.address.for_kernel()?)?;
        let file = binding.address.path().map(|path| {
            SocketFile::preserve(path).map_err(|error| {
                let _ = std::fs::remove_file(path);
                io::Error::other(format!("its file cannot be given a second name: {error}"))
            })
        });
        let about = Description {
            file: file.transpose()?,
            binding,
            network,
        };
        Self::new(socket, about)
    }

    pub(super) fn binding(&self) -> &Binding {
        &self.about.binding
    }

    pub(super) fn is_in_use(&self) -> bool {
        matches!(self.usage, Usage::Passed | Usage::Bound { .. })
    }

    /// Whether a daemon that asks for `wanted` can be given this socket.
    pub(super) fn serves(&self, wanted: &Binding) -> bool {
        let is_same = match (self.about.file, &wanted.address) {
            (Some(file), Address::Path(path)) => {
                self.binding().kind == wanted.kind && file.belongs_at(path)
            }
            _ => self.binding().serves(wanted),
        };
        is_same && !self.is_spoilt()
    }

    /// Whether it has been shut down or connected.
    pub(super) fn is_spoilt(&self) -> bool {
        // nix does not name POLLRDHUP, and reports a result that has it as `None`.
        let mut state = [PollFd::new(
            self.socket.as_fd(),
            PollFlags::from_bits_retain(POLLRDHUP),
        )];
        let _ = poll(&mut state, PollTimeout::ZERO);
        let is_shut = (state[0].revents()).is_none_or(|it| it.contains(PollFlags::POLLHUP));
        (self.is_shared && is_shut) || self.socket.peer_addr().is_ok()
    }

    pub(super) fn has_clients_waiting(&self) -> bool {
        let mut state = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
        poll(&mut state, PollTimeout::ZERO) == Ok(1)
    }

    pub(super) fn file(&self) -> Option<(SocketFile, &str)> {
        self.about.file.zip(self.binding().address.path())
    }

    /// Closes it for good. Merely dropping it leaves its file to the other members.
    pub(super) fn discard(self) {
        match (self.file(), self.usage) {
            (Some((file, path)), Usage::Spare | Usage::Passed) => file.remove(path),
            // The daemon may have it after all, and its file is its own affair.
            (Some((file, path)), _) => file.remove_second_name(path),
            (None, _) => {}
        }
    }
}
