//! Asking the kernel about TCP sockets. The numbers and layouts are those of sock_diag(7) and
//! `<linux/inet_diag.h>`.

use std::{
    io::{self, Read},
    net::{IpAddr, SocketAddr},
};

use nix::libc::{
    AF_INET, AF_INET6, AF_NETLINK, IPPROTO_TCP, NETLINK_SOCK_DIAG, NLM_F_DUMP, NLM_F_REQUEST,
};
use socket2::{Socket, Type};

const ESTABLISHED: u8 = 1;
pub(crate) const SYN_RECV: u8 = 3;
const CLOSE_WAIT: u8 = 8;
const LISTEN: u8 = 10;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u8 = 2;
const HEADER_LENGTH: usize = 16;
const REQUEST_LENGTH: u32 = 72;
const ATTRIBUTES_AT: usize = 72;

/// The server's end of a TCP connection.
pub(crate) struct Entry {
    pub(crate) state: u8,
    /// The kernel never gives it to another socket.
    pub(crate) cookie: u64,
    pub(crate) is_accepted: bool,
    /// Some bytes have not been read by the server, or not acknowledged by the client.
    pub(crate) has_bytes_queued: bool,
    pub(crate) activity: Option<Activity>,
}

/// The fields of `tcp_info` that tell who has sent data, and when.
pub(crate) struct Activity {
    pub(crate) sent_ms_ago: u32,
    pub(crate) received_ms_ago: u32,
    pub(crate) segments_received: u32,
    pub(crate) segments_sent: u32,
}

/// The open connections to the port of `listener`.
pub(crate) fn connections_to(listener: SocketAddr) -> io::Result<Vec<Entry>> {
    ask(listener, None)
}

pub(crate) fn connection(server: SocketAddr, client: SocketAddr) -> io::Result<Option<Entry>> {
    // With no such connection, the answer is about the listener.
    Ok((ask(server, Some(client))?.pop()).filter(|it| it.state != LISTEN))
}

fn ask(server: SocketAddr, client: Option<SocketAddr>) -> io::Result<Vec<Entry>> {
    let protocol = Some(NETLINK_SOCK_DIAG.into());
    let mut kernel = Socket::new(AF_NETLINK.into(), Type::DGRAM.nonblocking(), protocol)?;
    kernel.send(&request(server, client))?;
    let (mut found, mut buffer) = (Vec::new(), vec![0; 8192]);
    loop {
        let length = kernel.read(&mut buffer)?;
        let mut rest = &buffer[..length];
        while let Some(size) = number(rest, 0) {
            let (message, next) = (rest.split_at_checked(size as usize))
                .filter(|(message, _)| message.len() >= HEADER_LENGTH)
                .ok_or(io::ErrorKind::InvalidData)?;
            if !message[4..].starts_with(&SOCK_DIAG_BY_FAMILY.to_ne_bytes()) {
                return Ok(found);
            }
            found.extend(entry(&message[HEADER_LENGTH..]));
            rest = next;
        }
        // Only a list has a message that marks its end.
        if client.is_some() {
            return Ok(found);
        }
    }
}

fn request(server: SocketAddr, client: Option<SocketAddr>) -> Vec<u8> {
    let family = if server.is_ipv4() { AF_INET } else { AF_INET6 };
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let flags = NLM_F_REQUEST | if client.is_none() { NLM_F_DUMP } else { 0 };
    let states: u32 = 1 << ESTABLISHED | 1 << SYN_RECV | 1 << CLOSE_WAIT;
    let extensions = 1 << (INET_DIAG_INFO - 1);
    let (sequence_and_sender, any_device, any_cookie) = ([0; 8], [0; 4], [0xFF; 8]);
    [
        &REQUEST_LENGTH.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(flags as u16).to_ne_bytes(),
        &sequence_and_sender,
        &[family as u8, IPPROTO_TCP as u8, extensions, 0],
        &states.to_ne_bytes(),
        &server.port().to_be_bytes(),
        &client.map_or(0, |it| it.port()).to_be_bytes(),
        &padded(server),
        &client.map_or([0; 16], padded),
        &any_device,
        &any_cookie,
    ]
    .concat()
}

fn entry(message: &[u8]) -> Option<Entry> {
    Some(Entry {
        state: *message.get(1)?,
        cookie: u64::from_ne_bytes(*message.get(44..)?.first_chunk()?),
        has_bytes_queued: (number(message, 56)?, number(message, 60)?) != (0, 0),
        // It has no inode until then.
        is_accepted: number(message, 68)? != 0,
        activity: activity(message.get(ATTRIBUTES_AT..)?),
    })
}

fn activity(mut attributes: &[u8]) -> Option<Activity> {
    let info = loop {
        let length = usize::from(u16::from_ne_bytes(*attributes.first_chunk()?)).max(4);
        if attributes.get(2..4)? == u16::from(INET_DIAG_INFO).to_ne_bytes() {
            break attributes.get(4..length)?;
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    };
    Some(Activity {
        sent_ms_ago: number(info, 44)?,
        received_ms_ago: number(info, 52)?,
        segments_received: number(info, 152)?,
        segments_sent: number(info, 156)?,
    })
}

fn number(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}
