//! The application behind the proxies. It answers any request, and echoes on a WebSocket.

use std::{
    io::{self, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
};

use super::clients::{MASKED_PING, PONG, WEBSOCKET_ACCEPT, read_message};
use crate::lab::Lab;

/// The address of the lab's own network namespace.
const HUB: &str = "10.77.0.1:0";

/// It serves until the process ends.
pub struct Backend {
    pub(super) address: SocketAddr,
}

impl Backend {
    pub fn start(lab: &Lab) -> Self {
        let listener = lab.in_network(|| TcpListener::bind(HUB).unwrap());
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                thread::spawn(move || serve(&client));
            }
        });
        Self { address }
    }
}

/// Ends with an error when the proxy closes the connection.
fn serve(mut client: &TcpStream) -> io::Result<()> {
    let mut requests = BufReader::new(client);
    while !read_message(&mut requests)?.contains("upgrade: websocket") {
        client.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")?;
    }
    let accepted = format!(
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: {WEBSOCKET_ACCEPT}\r\n\r\n"
    );
    client.write_all(accepted.as_bytes())?;
    loop {
        let mut frame = MASKED_PING;
        requests.read_exact(&mut frame)?;
        if frame != MASKED_PING {
            return Ok(());
        }
        client.write_all(&PONG)?;
    }
}
