//! A power distribution unit that speaks the telnet protocol of a NETIO-230B. Two of its outlets feed
//! the worker, which really loses its power when both are off. Any other name is a spare outlet.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, BufReader, Write},
    net::{IpAddr, TcpListener, TcpStream},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use nodebaton_tests::{
    fencing::WORKER,
    lab::{Lab, node_address},
};

pub(crate) const ADDRESS: &str = "10.77.0.1";
pub(crate) const USER: &str = "operator";
/// It looks like a template, and must arrive as it is.
pub(crate) const PASSWORD: &str = "pdu-{{.NodeName}}";
const POLL: Duration = Duration::from_millis(20);

pub(crate) struct Pdu<'a> {
    lab: &'a Lab,
    pub(crate) port: u16,
    state: Mutex<State>,
    closed: AtomicBool,
}

#[derive(Default)]
struct State {
    off: BTreeSet<String>,
    changes: Vec<String>,
    refused: Option<IpAddr>,
    stalls: bool,
}

/// Ends the server's threads, also when the test fails.
struct Closing<'a>(&'a AtomicBool);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl Pdu<'_> {
    pub(crate) fn serve(lab: &Lab, test: impl FnOnce(&Pdu<'_>)) {
        let listener = lab.in_network(|| TcpListener::bind((ADDRESS, 0))).unwrap();
        listener.set_nonblocking(true).unwrap();
        let pdu = &Pdu {
            lab,
            port: listener.local_addr().unwrap().port(),
            state: Mutex::default(),
            closed: AtomicBool::new(false),
        };
        thread::scope(|scope| {
            let _closing = Closing(&pdu.closed);
            scope.spawn(move || {
                while !pdu.closed.load(Ordering::Relaxed) {
                    match listener.accept() {
                        // A fence agent may be killed in mid-session.
                        Ok((session, _)) => drop(scope.spawn(move || drop(pdu.talk(&session)))),
                        Err(_) => thread::sleep(POLL),
                    }
                }
            });
            test(pdu);
        });
    }

    /// Each change so far, as in "node-3-a off".
    pub(crate) fn changes(&self) -> Vec<String> {
        self.state.lock().unwrap().changes.clone()
    }

    /// Hangs up on this node from now on.
    pub(crate) fn refuse(&self, node: &str) {
        self.state.lock().unwrap().refused = Some(node_address(node).into());
    }

    /// While it stalls, it takes logins and answers nothing else.
    pub(crate) fn stall(&self, stalls: bool) {
        self.state.lock().unwrap().stalls = stalls;
    }

    fn talk(&self, mut session: &TcpStream) -> io::Result<()> {
        if self.state.lock().unwrap().refused == Some(session.peer_addr()?.ip()) {
            return Ok(());
        }
        session.set_read_timeout(Some(Duration::from_secs(30)))?;
        // fence_netio throws away the first thing that it reads from telnet, so it is greeted twice.
        for _ in 0..2 {
            thread::sleep(5 * POLL);
            session.write_all(b"100 HELLO 00000000 - KSHELL V1.5\r\n")?;
        }
        let mut logged_in = false;
        for line in BufReader::new(session).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).replace('\0', "");
            let words: Vec<_> = line.split_whitespace().collect();
            let answer = match words[..] {
                [] => continue,
                ["quit"] => break,
                [.., USER, PASSWORD] => {
                    logged_in = true;
                    "250 OK".into()
                }
                ["port", outlet] if logged_in => format!("250 {}", u8::from(self.is_on(outlet))),
                ["port", outlet, wanted] if logged_in => {
                    self.switch(outlet, wanted == "1");
                    "250 OK".into()
                }
                _ => "505 FORBIDDEN".into(),
            };
            session.write_all(format!("{answer}\r\n").as_bytes())?;
        }
        Ok(())
    }

    fn is_on(&self, outlet: &str) -> bool {
        while self.state.lock().unwrap().stalls && !self.closed.load(Ordering::Relaxed) {
            thread::sleep(POLL);
        }
        !self.state.lock().unwrap().off.contains(outlet)
    }

    fn switch(&self, outlet: &str, on: bool) {
        let mut state = self.state.lock().unwrap();
        let (changed, word) = match on {
            true => (state.off.remove(outlet), "on"),
            false => (state.off.insert(outlet.into()), "off"),
        };
        (state.changes).extend(changed.then(|| format!("{outlet} {word}")));
        let is_off = |side| state.off.contains(&format!("{WORKER}-{side}"));
        match is_off("a") && is_off("b") {
            true => self.lab.power_off(WORKER),
            false => self.lab.power_on(WORKER),
        }
    }
}
