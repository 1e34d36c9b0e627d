//! Whether a daemon has accepted a connection, which the kernel completes without it.

use std::{
    io::{self, Read},
    net::{IpAddr, SocketAddr, TcpStream, UdpSocket},
    os::fd::AsFd,
    time::Duration,
};

use nix::{
    libc::{AF_INET, AF_INET6, AF_NETLINK, IPPROTO_TCP, NETLINK_SOCK_DIAG, NLM_F_REQUEST},
    poll::{PollFd, PollFlags, ppoll},
};
use socket2::{Socket, Type};

/// The numbers and layouts are those of sock_diag(7) and `<linux/inet_diag.h>`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u8 = 10;
const REQUEST_LENGTH: u32 = 72;
const TYPE_AT: usize = 4;
const STATE_AT: usize = 17;
const INODE_AT: usize = 84;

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

/// The other end has no inode until it is accepted. `/proc/net/tcp` says so too, but reading that
/// takes seconds on a busy host.
fn is_accepted(connection: &TcpStream) -> io::Result<bool> {
    let (client, server) = (connection.local_addr()?, connection.peer_addr()?);
    if client.ip() != server.ip() && is_foreign(server) {
        // That is another host's listener, not a kept one.
        return Ok(true);
    }
    let mut kernel = Socket::new(
        AF_NETLINK.into(),
        Type::DGRAM.nonblocking(),
        Some(NETLINK_SOCK_DIAG.into()),
    )?;
    kernel.send(&request(server, client))?;
    let mut answer = [0; INODE_AT + 4];
    kernel.read_exact(&mut answer)?;
    // With no such connection, the answer is about the listener.
    Ok(
        answer[TYPE_AT..].starts_with(&SOCK_DIAG_BY_FAMILY.to_ne_bytes())
            && answer[STATE_AT] != TCP_LISTEN
            && answer[INODE_AT..] != [0; 4],
    )
}

/// A connection to a secondary address comes from the primary one, so the two may differ on one host.
fn is_foreign(mut address: SocketAddr) -> bool {
    address.set_port(0);
    UdpSocket::bind(address).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

fn request(local: SocketAddr, remote: SocketAddr) -> Vec<u8> {
    let family = if local.is_ipv4() { AF_INET } else { AF_INET6 };
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let (sequence_and_sender, every_state, any_device, any_cookie) =
        ([0; 8], [0xFF; 4], [0; 4], [0xFF; 8]);
    [
        &REQUEST_LENGTH.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(NLM_F_REQUEST as u16).to_ne_bytes(),
        &sequence_and_sender,
        &[family as u8, IPPROTO_TCP as u8, 0, 0],
        &every_state,
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &padded(local),
        &padded(remote),
        &any_device,
        &any_cookie,
    ]
    .concat()
}
