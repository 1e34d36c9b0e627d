//! As much of gRPC as a kubelet's unary calls need.
//!
//! The kubelet names the socket's path as the `:authority` of a registration call, which the `h2`
//! crate refuses. Every message here is far smaller than a frame or a flow-control window.

use std::{
    collections::HashMap,
    io::{self, Read, Write},
    os::unix::net::UnixStream,
};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
/// A flag for compression, and the length.
const MESSAGE_PREFIX: usize = 5;

/// Answers calls until the client hangs up. `answer` gets a method's name and its request.
pub(super) fn serve(
    mut client: UnixStream,
    answer: impl Fn(&str, &[u8]) -> io::Result<Vec<u8>>,
) -> io::Result<()> {
    client.read_exact(&mut [0; PREFACE.len()])?;
    send(&client, SETTINGS, 0, 0, &[])?;
    let mut decoder = loona_hpack::Decoder::new();
    let mut calls = HashMap::<u32, (String, Vec<u8>)>::new();
    loop {
        let mut head = [0; 9];
        client.read_exact(&mut head)?;
        let [a, b, c, kind, flags, stream @ ..] = head;
        let stream = u32::from_be_bytes(stream);
        let mut payload = vec![0; u32::from_be_bytes([0, a, b, c]) as usize];
        client.read_exact(&mut payload)?;
        match kind {
            SETTINGS if flags & ACK == 0 => send(&client, SETTINGS, ACK, 0, &[])?,
            PING if flags & ACK == 0 => send(&client, PING, ACK, 0, &payload)?,
            HEADERS => {
                let headers = decoder.decode(&payload).map_err(io::Error::other)?;
                let (_, path) = headers.iter().find(|(name, _)| name == b":path").unwrap();
                let method = str::from_utf8(path).unwrap().rsplit('/').next().unwrap();
                calls.insert(stream, (method.to_owned(), Vec::new()));
            }
            DATA => {
                calls.get_mut(&stream).unwrap().1.extend(payload);
                if flags & END_STREAM != 0 {
                    let (method, body) = calls.remove(&stream).unwrap();
                    reply(&client, stream, answer(&method, &body[MESSAGE_PREFIX..]))?;
                }
            }
            _ => {}
        }
    }
}

fn reply(client: &UnixStream, stream: u32, result: io::Result<Vec<u8>>) -> io::Result<()> {
    let headers = |flags, fields: [(&str, &str); 2]| {
        let fields = fields.map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        let block = loona_hpack::Encoder::new().encode(fields);
        send(client, HEADERS, END_HEADERS | flags, stream, &block)
    };
    headers(
        0,
        [(":status", "200"), ("content-type", "application/grpc")],
    )?;
    let (status, complaint) = match result {
        Ok(message) => {
            let length = u32::try_from(message.len()).unwrap().to_be_bytes();
            send(
                client,
                DATA,
                0,
                stream,
                &[&[0][..], &length, &message].concat(),
            )?;
            ("0", String::new())
        }
        Err(error) => ("13", error.to_string()),
    };
    headers(
        END_STREAM,
        [("grpc-status", status), ("grpc-message", &complaint)],
    )
}

fn send(mut client: &UnixStream, kind: u8, flags: u8, stream: u32, body: &[u8]) -> io::Result<()> {
    let length = u32::try_from(body.len()).unwrap().to_be_bytes();
    client.write_all(&[&length[1..], &[kind, flags], &stream.to_be_bytes(), body].concat())
}

/// A protobuf message of short strings, each with its field number.
pub(super) fn message(fields: &[(u8, &str)]) -> Vec<u8> {
    let encode = |(number, text): &(u8, &str)| {
        let length = i8::try_from(text.len()).unwrap().cast_unsigned();
        [&[number << 3 | 2, length], text.as_bytes()].concat()
    };
    fields.iter().flat_map(encode).collect()
}

/// The string with this field number. The fields before it must be strings or messages.
pub(super) fn field(mut message: &[u8], number: usize) -> &str {
    loop {
        let (key, length) = (varint(&mut message), varint(&mut message));
        let value = message.split_off(..length).unwrap();
        if key >> 3 == number {
            return str::from_utf8(value).unwrap();
        }
    }
}

fn varint(bytes: &mut &[u8]) -> usize {
    match usize::from(*bytes.split_off_first().unwrap()) {
        last @ ..0x80 => last,
        more => more & 0x7f | varint(bytes) << 7,
    }
}
