//! A kept listener takes connections with no daemon behind it, which must not pass for readiness.

use nodebaton_proto::handoff::format::Phase;
use nodebaton_tests::{
    ports,
    rig::{Rig, Shim},
};

use crate::support::*;

fn start(rig: &Rig, id: &str, options: &[&str], set_up: &str) -> Shim {
    serving(confined(rig, id), id, set_up).with(options).start()
}

#[test]
fn a_tcp_check_fails_while_nobody_accepts() {
    let port = ports::free();
    let passed = "s = serve(socket(fileno=3))".to_owned();
    for (flag, set_up) in [
        ("--keep-sockets".into(), listen_on(port)),
        (format!("--listen=tcp:127.0.0.1:{port}"), passed),
    ] {
        let (rig, ready) = (Rig::default(), format!("--ready=tcp:127.0.0.1:{port}"));
        let v1 = start(&rig, "v1", &[&flag, &ready], &set_up).until(Phase::Holding);
        let hasty = [&flag, &ready, "--ready-timeout=1s", "--check-timeout=200ms"];
        let v2 = start(&rig, "v2", &hasty, &format!("{set_up}; served.clear()"));
        let failed = v2.reaches(Phase::Failed);
        assert!(
            failed
                .detail
                .unwrap()
                .to_string()
                .contains("was not ready within 1s")
        );
        v1.reaches(Phase::Holding);
    }
}

#[test]
fn a_tcp_check_passes_if_the_daemon_accepts_and_says_nothing() {
    let (rig, port) = (Rig::default(), ports::free());
    let set_up = listen_on(port) + "; held = []; answer = lambda s: held.append(s.accept())";
    start(
        &rig,
        "v1",
        &["--keep-sockets", &format!("--ready=tcp:127.0.0.1:{port}")],
        &set_up,
    )
    .reaches(Phase::Holding);
}

#[test]
fn a_tcp_check_passes_with_deferred_accept() {
    let (rig, port) = (Rig::default(), ports::free());
    let set_up = format!("listen(('::1', {port}), options=[(IPPROTO_TCP, TCP_DEFER_ACCEPT, 600)])");
    start(
        &rig,
        "v1",
        &["--keep-sockets", &format!("--ready=tcp:[::1]:{port}")],
        &set_up,
    )
    .reaches(Phase::Holding);
}

#[test]
fn checks_that_time_out_leave_one_connection_waiting() {
    for scheme in ["http://", "tcp:"] {
        let (rig, port) = (Rig::default(), ports::free());
        let set_up = format!(
            "{}; time.sleep(1.5)
queued = struct.unpack_from('I', s.getsockopt(IPPROTO_TCP, TCP_INFO, 32), 24)[0]
note(f'{{queued}} queued'); name = 'HTTP/1.0 200 OK\\r\\n\\r\\n'",
            listen_on(port)
        );
        let ready = format!("--ready={scheme}127.0.0.1:{port}");
        start(
            &rig,
            "v1",
            &["--keep-sockets", &ready, "--check-timeout=100ms"],
            &set_up,
        )
        .reaches(Phase::Holding);
        assert_eq!(count(&rig, "0 queued v1") + count(&rig, "1 queued v1"), 1);
    }
}
