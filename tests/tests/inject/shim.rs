//! The commands that `inject` writes, run by the shim itself.

use std::fs;

use nodebaton_tests::{programs, rig::Process, wait};
use serde_json::json;

use crate::support::*;

#[test]
fn a_pod_with_every_option_starts_in_order_and_stops() {
    let dir = tempfile::tempdir().unwrap();
    let note =
        |what: &str| json!({"exec": {"command": ["sh", "-c", format!("echo {what} >>journal")]}});
    let daemon = |name| {
        json!([
            "sh",
            "-c",
            format!("echo {name} >>journal; touch {name}; exec sleep 600")
        ])
    };
    let exists = |name| json!({"exec": {"command": ["test", "-e", name]}});
    let container = json!({
        "command": daemon("web"),
        "readinessProbe": exists("web"),
        "livenessProbe": exists("web"),
        "lifecycle": {"postStart": note("postStart"), "preStop": note("preStop")},
    });
    let db = json!({"name": "db", "command": daemon("db"), "startupProbe": exists("db")});
    let socket = format!("sql=unix:{}/db.socket", dir.path().display());
    let set = inject(&annotated(
        with_container(web(container, json!({"hostNetwork": false})), db),
        &[
            ("nodebaton.io/mode", "overlap"),
            ("nodebaton.io/stop-signal", "TERM"),
            ("web.nodebaton.io/needs", "db"),
            ("web.nodebaton.io/keep-sockets", "true"),
            ("db.nodebaton.io/listen", &socket),
            ("db.nodebaton.io/hook-timeout", "1m"),
            ("db.nodebaton.io/hook-check", "echo check >>journal"),
        ],
    ));

    let shared = dir.path().join("run");
    fs::create_dir(&shared).unwrap();
    let shims = [0, 1].map(|index| {
        let words = pod(&set)["containers"][index]["command"]
            .as_array()
            .unwrap();
        let words = words[1..].iter().map(|word| word.as_str().unwrap());
        let mut command = programs::shim();
        command.args(words.map(|word| word.replace("/nodebaton/run", shared.to_str().unwrap())));
        command.current_dir(&dir).env("NODEBATON_ID", "pod");
        Process::start(command, dir.path().join(format!("{index}.log")))
    });
    let journal = || fs::read_to_string(dir.path().join("journal")).unwrap_or_default();
    wait::until("the postStart hook", || journal().contains("postStart"));
    for mut shim in shims {
        shim.end_with(nix::sys::signal::Signal::SIGTERM);
    }
    let journal = journal();
    assert!(journal.contains("check\n"), "{journal}");
    assert_eq!(
        journal.replace("check\n", ""),
        "db\nweb\npostStart\npreStop\n"
    );
}
