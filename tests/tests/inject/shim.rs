//! The commands that `inject` writes, run by the shim itself.

use std::{fs, path::Path};

use nodebaton_tests::{programs, rig::Process, wait};
use serde_json::{Value, json};

use crate::support::*;

/// Runs a container's command in `dir`, as the kubelet would in the pod `id`.
fn start(set: &Value, container: usize, id: &str, dir: &Path) -> Process {
    let shared = dir.join("run");
    fs::create_dir_all(&shared).unwrap();
    let words = pod(set)["containers"][container]["command"]
        .as_array()
        .unwrap();
    let words = words[1..]
        .iter()
        .map(|word| word.as_str().unwrap().replace("$$", "$"));
    let mut command = programs::shim();
    command.args(words.map(|word| word.replace("/nodebaton/run", shared.to_str().unwrap())));
    command.current_dir(dir).env("NODEBATON_ID", id);
    Process::start(command, dir.join(format!("{id}-{container}.log")))
}

#[test]
fn a_pre_stop_precedes_the_signal_and_cannot_abort_a_hand_off() {
    for (ending, grace) in [("true", 600), ("exit 7", 600), ("sleep 600", 2)] {
        let dir = tempfile::tempdir().unwrap();
        let journal = || fs::read_to_string(dir.path().join("journal")).unwrap_or_default();
        let daemon =
            "trap 'echo TERM >>journal; exit' TERM; echo start >>journal; sleep 600 & wait";
        let note = |script: &str| json!({"exec": {"command": ["sh", "-c", script]}});
        let container = json!({
            "command": ["sh", "-c", daemon],
            "lifecycle": {
                "postStart": note("echo ready >>journal"),
                "preStop": note(&format!("echo preStop >>journal; {ending}")),
            },
        });
        let set = inject(&web(
            container,
            json!({"terminationGracePeriodSeconds": grace}),
        ));
        let _old = start(&set, 0, "old", dir.path());
        wait::until("the old daemon", || journal().contains("ready"));
        let _new = start(&set, 0, "new", dir.path());
        wait::until("the hand-off to end", || {
            journal().matches("ready").count() == 2
        });
        assert_eq!(
            journal(),
            "start\nready\npreStop\nTERM\nstart\nready\n",
            "{ending}"
        );
    }
}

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
        "lifecycle": {"postStart": note("postStart")},
    });
    let db = json!({"name": "db", "command": daemon("db"), "startupProbe": exists("db")});
    let socket = format!("sql=unix:{}/db.socket", dir.path().display());
    let set = inject(&annotated(
        with_container(web(container, json!({"hostNetwork": false})), db),
        &[
            ("nodebaton.io/mode", "overlap"),
            ("nodebaton.io/stop-signal", "TERM"),
            ("web.nodebaton.io/needs", "db"),
            ("web.nodebaton.io/hook-drain", "echo drain >>journal"),
            ("web.nodebaton.io/keep-sockets", "true"),
            ("db.nodebaton.io/listen", &socket),
            ("db.nodebaton.io/hook-timeout", "1m"),
            ("db.nodebaton.io/hook-check", "echo check >>journal"),
        ],
    ));

    let shims = [0, 1].map(|index| start(&set, index, "pod", dir.path()));
    let journal = || fs::read_to_string(dir.path().join("journal")).unwrap_or_default();
    wait::until("the postStart hook", || journal().contains("postStart"));
    for mut shim in shims {
        shim.end_with(nix::sys::signal::Signal::SIGTERM);
    }
    let journal = journal();
    assert!(journal.contains("check\n"), "{journal}");
    assert_eq!(
        journal.replace("check\n", ""),
        "db\nweb\npostStart\ndrain\n"
    );
}
