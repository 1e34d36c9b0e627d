//! Ports on the host's loopback for servers that cannot be told to choose their own.

use std::{
    mem,
    net::TcpStream,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

/// A port below the ephemeral ones that no test of any process gets again while this one lives.
pub fn free() -> u16 {
    let reserve = |port: &u16| {
        let name = SocketAddr::from_abstract_name(format!("nodebaton-port-{port}")).unwrap();
        // Binding it to see would leave it bound in any child that another thread forks meanwhile.
        UnixDatagram::bind_addr(&name).map(mem::forget).is_ok() && !is_taken(*port)
    };
    (31_000..32_768).find(reserve).expect("no port is free")
}

fn is_taken(port: u16) -> bool {
    ["127.0.0.1", "::1"]
        .iter()
        .any(|ip| TcpStream::connect((*ip, port)).is_ok())
}
