//! Whether a daemon has accepted a connection, which the kernel completes without it.

use std::{
    io,
    net::{SocketAddr, TcpStream, UdpSocket},
    os::fd::AsFd,
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, ppoll};

use crate::sock_diag;

/// Waits until the other end speaks or closes, or the kernel shows that a process has it.
/// A reset is an error, as a listener that closes sends one to all in its queue.
pub(super) fn wait(connection: &TcpStream, limit: Duration) -> io::Result<bool> {
    // Ending a little early lets the reason be heard before the check counts as overdue.
    let mut left = limit * 9 / 10;
    let mut pause = Duration::from_millis(5);
    while !left.is_zero() {
        pause = (pause * 2).min(Duration::from_millis(250)).min(left);
        left -= pause;
        let mut reply = [PollFd::new(connection.as_fd(), PollFlags::POLLIN)];
        if ppoll(&mut reply, Some(pause.into()), None) == Ok(1) {
            // What the daemon said comes before any error.
            return connection.peek(&mut [0]).map(|_| true);
        }
        if is_accepted(connection).unwrap_or(false) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// `/proc/net/tcp` says so too, but reading that takes seconds on a busy host.
fn is_accepted(connection: &TcpStream) -> io::Result<bool> {
    let (client, server) = (connection.local_addr()?, connection.peer_addr()?);
    if client.ip() != server.ip() && is_foreign(server) {
        // That is another host's listener, not a kept one.
        return Ok(true);
    }
    Ok(sock_diag::connection(server, client)?.is_some_and(|it| it.is_accepted))
}

/// A connection to a secondary address comes from the primary one, so the two may differ on one host.
fn is_foreign(mut address: SocketAddr) -> bool {
    address.set_port(0);
    UdpSocket::bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}
