//! The API server through a `kubectl proxy` that also writes. Starting kubectl for each of tens of
//! thousands of requests would take an hour, and would hide a time of milliseconds.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
};

use nodebaton_tests::{fencing::LONG, lab::Lab, rig::Process, wait};
use tempfile::TempDir;

pub(super) struct Api {
    socket: PathBuf,
    _proxy: Process,
    _directory: TempDir,
}

impl Api {
    pub(super) fn open(lab: &Lab) -> Self {
        let directory = tempfile::tempdir_in(lab.directory()).unwrap();
        let socket = directory.path().join("api");
        let mut proxy = lab.client("kubectl");
        proxy.args(["proxy", "--unix-socket"]).arg(&socket);
        let proxy = Process::start(proxy, directory.path().join("log"));
        wait::until("kubectl proxy", || UnixStream::connect(&socket).is_ok());
        Self {
            socket,
            _proxy: proxy,
            _directory: directory,
        }
    }

    /// The body of the answer. A `PATCH` is a strategic merge patch.
    pub(super) fn send(&self, method: &str, path: &str, body: &str) -> String {
        (self.try_send(method, path, body)).unwrap_or_else(|it| panic!("{method} {path}: {it}"))
    }

    pub(super) fn try_send(&self, method: &str, path: &str, body: &str) -> Result<String, String> {
        Ok(self.lines(method, path, body)?.collect())
    }

    /// Returns once the watch is established. Each line is an event.
    pub(super) fn watch(&self, query: &str) -> impl Iterator<Item = String> + use<> {
        // With no version it would wait for the server's cache to prove itself current.
        let path = format!("{query}&watch=true&resourceVersion=0");
        self.lines("GET", &path, "").unwrap()
    }

    fn lines(
        &self,
        method: &str,
        path: &str,
        body: &str,
    ) -> Result<impl Iterator<Item = String> + use<>, String> {
        let mut stream = UnixStream::connect(&self.socket).unwrap();
        stream.set_read_timeout(Some(LONG)).unwrap();
        let kind = match method {
            "PATCH" => "strategic-merge-patch+json",
            _ => "json",
        };
        // Version 1.0 has no chunks.
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/{kind}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes()).unwrap();
        let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
        let status = lines.next().unwrap_or_default();
        lines.find(String::is_empty);
        match status.starts_with("HTTP/1.0 2") {
            true => Ok(lines),
            false => Err(format!("{status}: {}", String::from_iter(lines))),
        }
    }
}
