//! HTTP clients that keep asking while something happens to the server.

use std::{
    collections::BTreeMap,
    io,
    net::{SocketAddr, TcpStream},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use super::{
    Lab,
    network::{http_exchange, node_address},
};

/// Short enough to land in any gap, and long enough to leave the cores to the cluster.
const BETWEEN_REQUESTS: Duration = Duration::from_millis(2);
const CONNECT_LIMIT: Duration = Duration::from_secs(5);

/// What the client of one node saw. Every request has a connection of its own.
#[derive(Debug, Default)]
pub struct Traffic {
    /// How often each body came.
    pub answers: BTreeMap<String, u64>,
    /// Connections that could not be made.
    pub refused: u64,
    /// Connections that were made, and brought no answer.
    pub lost: u64,
    pub first_error: Option<String>,
    /// The longest time from a request to the next answer, however many tries that took.
    pub longest_wait: Duration,
}

impl Lab {
    /// Runs `work` with one client for each of `nodes`, and returns their traffic in that order.
    pub fn under_load(&self, nodes: &[&str], port: u16, work: impl FnOnce()) -> Vec<Traffic> {
        let done = &AtomicBool::new(false);
        thread::scope(|scope| {
            let _stop_even_on_panic = Stop(done);
            let clients = Vec::from_iter(nodes.iter().map(|node| {
                let address = SocketAddr::from((node_address(node), port));
                scope.spawn(move || self.in_network(|| keep_asking(address, done)))
            }));
            work();
            done.store(true, Ordering::Relaxed);
            Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()))
        })
    }
}

struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn keep_asking(address: SocketAddr, done: &AtomicBool) -> Traffic {
    let mut traffic = Traffic::default();
    let mut waiting_since = None;
    while !done.load(Ordering::Relaxed) {
        let since = *waiting_since.get_or_insert_with(Instant::now);
        let answer: io::Result<String> = TcpStream::connect_timeout(&address, CONNECT_LIMIT)
            .inspect_err(|_| traffic.refused += 1)
            .and_then(|stream| http_exchange(stream, "/").inspect_err(|_| traffic.lost += 1));
        traffic.longest_wait = traffic.longest_wait.max(since.elapsed());
        match answer {
            Ok(body) => {
                *traffic.answers.entry(body).or_default() += 1;
                waiting_since = None;
            }
            Err(error) => traffic.first_error = traffic.first_error.or(Some(error.to_string())),
        }
        thread::sleep(BETWEEN_REQUESTS);
    }
    traffic
}
