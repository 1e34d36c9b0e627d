//! `nodebaton rollout status`, on nginx as `nodebaton inject` leaves it.

#![allow(clippy::unwrap_used)]

use std::fs;

use nodebaton_tests::{
    commands::{self, Run, feed},
    lab::{Lab, NODES, nginx_manifest, nginx_manifest_on},
    programs, wait,
};
use serde_json::{Value, json};

pub(crate) fn status(lab: &Lab, arguments: &[&str]) -> Run {
    let mut command = lab.client(programs::path("nodebaton"));
    feed(command.args(["rollout", "status"]).args(arguments), "")
}

/// Waits for the rollout to complete, and returns what was printed on the way.
#[track_caller]
pub(crate) fn complete(lab: &Lab) -> String {
    status(lab, &["daemonset/nginx", "--timeout=4m"]).text()
}

#[track_caller]
pub(crate) fn apply_injected(lab: &Lab, arguments: &[&str], manifest: &str) {
    lab.apply(&commands::inject(arguments, manifest).text());
}

/// Waits until a status that runs out of time gives this as the reason, and returns all that it said.
#[track_caller]
pub(crate) fn await_reason(lab: &Lab, reason: &str) -> String {
    wait::for_value(reason, || {
        let run = status(lab, &["nginx", "--timeout=1s"]);
        run.assert_failed(&["the rollout goes on"]);
        run.stderr.contains(reason).then_some(run.stderr)
    })
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn nginx_is_handed_over_under_load_with_no_connection_refused() {
    let lab = Lab::shared();
    let port = lab.unused_port();
    // With the mode left to `inject`, which chooses overlap.
    let manifest =
        |version| nginx_manifest(port, version).replace("nodebaton.io/mode: exclusive", "");
    lab.load_nginx();
    apply_injected(&lab, &[], &manifest("v1"));
    complete(&lab);

    let mut lines = String::new();
    let traffic = lab.under_load(&NODES, port, || {
        apply_injected(&lab, &[], &manifest("v2"));
        lines = complete(&lab);
    });
    for (node, traffic) in NODES.iter().zip(traffic) {
        assert_eq!(
            (traffic.refused, traffic.lost),
            (0, 0),
            "{node}: {traffic:?}"
        );
        assert_eq!(
            Vec::from_iter(traffic.answers.keys()),
            ["v1", "v2"],
            "{node}"
        );
        assert_eq!(lab.http_get(node, port, "/").unwrap(), "v2");
        assert!(lines.contains(&format!("] {node}: done\n")), "{lines}");
    }
    assert!(
        lines.ends_with("\ndaemonset/nginx is rolled out on 3 nodes\n"),
        "{lines}"
    );
    assert!(!lines.contains('\x1b'), "{lines:?}");
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_rollback_fails_it_at_once_and_does_not_mislead_the_next() {
    let lab = Lab::shared();
    let (node, port) = (NODES[0], lab.unused_port());
    let good = |version| nginx_manifest_on(&[node], port, version);
    let broken = good("v2").replace("events {}", "no such directive;");
    lab.load_nginx();
    apply_injected(&lab, &[], &good("v1"));
    complete(&lab);

    let failed_pod = || {
        let run = status(&lab, &["ds/nginx", "--timeout=4m"]);
        run.assert_failed(&[
            "was rolled back on node-1: unit nginx failed",
            "rollout restart daemonset/nginx",
        ]);
        let (_, rest) = run.stderr.split_once("log lines of pod ").unwrap();
        rest.lines().next().unwrap().to_owned()
    };
    apply_injected(&lab, &[], &broken);
    let first = failed_pod();
    wait::until("the old daemon to be back", || {
        lab.http_get(node, port, "/").is_ok_and(|page| page == "v1")
    });
    wait::until("the failed pod to go", || lab.list(&["pods"]).len() == 1);
    assert_eq!(failed_pod(), first);
    lab.kubectl(&["rollout", "restart", "daemonset/nginx"]);
    assert_ne!(failed_pod(), first);

    lab.kubectl(&["rollout", "undo", "daemonset/nginx", "--to-revision=1"]);
    complete(&lab);
    apply_injected(&lab, &[], &broken);
    failed_pod();
    apply_injected(&lab, &[], &good("v3"));
    complete(&lab);
    assert_eq!(lab.http_get(node, port, "/").unwrap(), "v3");
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn an_undo_is_not_complete_until_the_duty_is_back() {
    let lab = Lab::shared();
    let (node, port) = (NODES[2], lab.unused_port());
    let apply = |version| {
        let drain = "annotations:\n        nodebaton.io/hook-drain: test $VERSION = v1 || until test -e /tmp/go; do sleep 0.1; done";
        let manifest = nginx_manifest_on(&[node], port, version)
            .replace("annotations:", drain)
            .replace(
                "spec:\n  selector",
                "spec:\n  minReadySeconds: 15\n  selector",
            );
        apply_injected(&lab, &[], &manifest);
    };
    lab.load_nginx();
    apply("v1");
    complete(&lab);
    apply("v2");
    await_reason(&lab, "stays for minReadySeconds");

    lab.kubectl(&["rollout", "undo", "daemonset/nginx"]);
    let said = await_reason(&lab, "is taking the duty back from pod ");
    let leaving = said.split_whitespace().last().unwrap();
    // The container may end before the command has been seen to.
    let _ = lab.try_kubectl(&["exec", leaving, "-c", "nginx", "--", "touch", "/tmp/go"]);
    complete(&lab);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn pods_alone_tell_of_a_daemon_set_with_no_shim() {
    let lab = Lab::shared();
    let manifest = nginx_manifest_on(&NODES[2..], lab.unused_port(), "v1");
    status(&lab, &["nginx"]).assert_refused(&["there is no DaemonSet nginx"]);
    lab.load_nginx();
    lab.apply(&manifest);
    let viewer = viewer(&lab);
    let mut command = lab.client("env");
    command.arg(format!("KUBECONFIG={}", viewer.path().display()));
    command.arg(programs::path("nodebaton"));
    let arguments = [
        "rollout",
        "status",
        "nginx",
        "--context=viewer",
        "--timeout=4m",
    ];
    let run = feed(command.args(arguments).args(["-n", lab.namespace()]), "");
    assert!(run.stderr.contains("nodes is forbidden"), "{}", run.stderr);
    assert!(run.text().ends_with("is rolled out on 1 node\n"));

    // This is what inject keeps from happening: the old pod has the port.
    let surge = json!({"spec": {"updateStrategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}});
    lab.kubectl(&["patch", "daemonset/nginx", "--patch", &surge.to_string()]);
    lab.kubectl(&["set", "env", "daemonset/nginx", "VERSION=v2"]);
    let said = await_reason(&lab, "free ports");
    assert!(
        said.contains("node-3: pod nginx-") && said.contains("Pending"),
        "{said}"
    );

    let on_terminal = |variables: &[(&str, &str)]| {
        let mut command = lab.client("script");
        let line = r#"stty cols 200 rows 24; "$NODEBATON" rollout status nginx --timeout=3s"#;
        command.args(["--quiet", "--command", line, "/dev/null"]);
        command
            .env("NODEBATON", programs::path("nodebaton"))
            .env("SHELL", "/bin/sh");
        feed(
            command
                .env("TERM", "xterm")
                .env_remove("NO_COLOR")
                .envs(variables.to_vec()),
            "",
        )
        .stdout
    };
    let (coloured, plain) = (on_terminal(&[]), on_terminal(&[("NO_COLOR", "1")]));
    assert!(
        coloured.contains("] 0/1 nodes") && coloured.contains("\x1b[32m"),
        "{coloured:?}"
    );
    assert!(
        plain.contains("] 0/1 nodes") && !plain.contains("\x1b[0m"),
        "{plain:?}"
    );
}

/// A kubeconfig whose context `viewer` has the rights that the docs list, but for reading Nodes.
fn viewer(lab: &Lab) -> tempfile::NamedTempFile {
    let rights = [
        "--verb=get,list,watch",
        "--resource=daemonsets,controllerrevisions,pods",
    ];
    lab.kubectl(&[&["create", "role", "viewer"], &rights[..]].concat());
    let account = format!("--serviceaccount={}:default", lab.namespace());
    lab.kubectl(&["create", "rolebinding", "viewer", "--role=viewer", &account]);
    let view = lab.kubectl(&["config", "view", "--minify", "--flatten", "--output=json"]);
    let clusters = serde_json::from_str::<Value>(&view).unwrap()["clusters"].take();
    let config = json!({
        "contexts": [{"name": "viewer", "context": {"cluster": clusters[0]["name"], "user": "viewer"}}],
        "users": [{"name": "viewer", "user": {"token": lab.kubectl(&["create", "token", "default"])}}],
        "clusters": clusters,
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, config.to_string()).unwrap();
    file
}
