//! The connections that a listener has brought, as the kernel lists them.

use std::{
    fs,
    io::{self, Read},
    net::SocketAddr,
};

use nix::libc::{
    AF_INET, AF_INET6, AF_NETLINK, IPPROTO_TCP, NETLINK_SOCK_DIAG, NLM_F_DUMP, NLM_F_REQUEST,
};
use socket2::{Socket, Type};

/// The numbers and layouts are those of sock_diag(7), `<linux/inet_diag.h>` and `<linux/tcp.h>`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u8 = 2;
const ESTABLISHED: u8 = 1;
const SYN_RECV: u8 = 3;
const CLOSE_WAIT: u8 = 8;
const HEADER: usize = 16;
const MESSAGE: usize = 72;
/// The kernel times data in ticks, so an answer and the next request can seem simultaneous.
const A_FEW_TICKS_MS: u32 = 20;
/// A client that has connected and said nothing for this long is not about to.
const SILENT_CLIENT_MS: u32 = 250;
/// A daemon's first words may be a TLS handshake, session tickets or `100 Continue`, and no answer.
const OPENING_SEGMENTS: u32 = 4;

pub(super) struct Connection {
    /// The kernel never gives it to another socket.
    pub(super) cookie: u64,
    pub(super) state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// It is in some listener's queue.
    Unaccepted,
    /// A request is on its way, or has not been answered in full.
    Busy,
    Idle,
}

/// The TCP connections to the port of `listener`.
pub(super) fn tcp(listener: SocketAddr) -> io::Result<Vec<Connection>> {
    let protocol = Some(NETLINK_SOCK_DIAG.into());
    let mut kernel = Socket::new(AF_NETLINK.into(), Type::DGRAM, protocol)?;
    kernel.send(&request(listener))?;
    let (mut found, mut buffer) = (Vec::new(), vec![0; 8192]);
    loop {
        let length = kernel.read(&mut buffer)?;
        let mut rest = &buffer[..length];
        while let Some(size) = number(rest, 0) {
            let (message, next) = (rest.split_at_checked(size as usize))
                .filter(|(message, _)| message.len() >= HEADER)
                .ok_or(io::ErrorKind::InvalidData)?;
            if !message[4..].starts_with(&SOCK_DIAG_BY_FAMILY.to_ne_bytes()) {
                return Ok(found);
            }
            found.extend(connection(&message[HEADER..]));
            rest = next;
        }
    }
}

/// The inodes of the accepted connections to a Unix socket of this name. The kernel lists each in
/// its client's network namespace, so those from another are not seen.
pub(super) fn unix(name: &str) -> io::Result<Vec<u64>> {
    let table = fs::read("/proc/self/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    let accepted = table.lines().filter_map(|line| {
        let mut fields = line.strip_suffix(name)?.split_whitespace().skip(5);
        match (fields.next()?, fields.next()?.parse().ok()?, fields.next()) {
            ("03", inode @ 1.., None) => Some(inode),
            _ => None,
        }
    });
    Ok(accepted.collect())
}

fn connection(message: &[u8]) -> Option<Connection> {
    let cookie = u64::from_ne_bytes(*message.get(44..)?.first_chunk()?);
    let (unread, unacknowledged) = (number(message, 56)?, number(message, 60)?);
    let state = match (message[1], number(message, 68)?) {
        (SYN_RECV, _) => State::Busy,
        (_, 0) => State::Unaccepted,
        _ if unread + unacknowledged > 0 || awaits_answer(tcp_info(message)?)? => State::Busy,
        _ => State::Idle,
    };
    Some(Connection { cookie, state })
}

/// Whether the client spoke last.
fn awaits_answer(info: &[u8]) -> Option<bool> {
    let (sent_ago, received_ago) = (number(info, 44)?, number(info, 52)?);
    Some(match (number(info, 152)?, number(info, 156)?) {
        (0, 0) => received_ago < SILENT_CLIENT_MS,
        (_, 0) => true,
        (_, ..=OPENING_SEGMENTS) if sent_ago < SILENT_CLIENT_MS => true,
        _ if sent_ago == received_ago => sent_ago < A_FEW_TICKS_MS,
        _ => received_ago < sent_ago,
    })
}

fn tcp_info(message: &[u8]) -> Option<&[u8]> {
    let mut rest = message.get(MESSAGE..)?;
    loop {
        let length = usize::from(u16::from_ne_bytes(*rest.first_chunk()?)).max(4);
        if rest.get(2..4)? == u16::from(INET_DIAG_INFO).to_ne_bytes() {
            return rest.get(4..length);
        }
        rest = rest.get(length.next_multiple_of(4)..)?;
    }
}

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn request(listener: SocketAddr) -> Vec<u8> {
    let family = match listener {
        SocketAddr::V4(_) => AF_INET,
        SocketAddr::V6(_) => AF_INET6,
    };
    let states: u32 = 1 << ESTABLISHED | 1 << SYN_RECV | 1 << CLOSE_WAIT;
    let (sequence_and_sender, any_peer) = ([0; 8], [0; 46]);
    [
        &(MESSAGE as u32).to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &((NLM_F_REQUEST | NLM_F_DUMP) as u16).to_ne_bytes(),
        &sequence_and_sender,
        &[
            family as u8,
            IPPROTO_TCP as u8,
            1 << (INET_DIAG_INFO - 1),
            0,
        ],
        &states.to_ne_bytes(),
        &listener.port().to_be_bytes(),
        &any_peer,
    ]
    .concat()
}
