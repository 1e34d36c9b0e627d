//! A container's probes as the shim's checks.

use serde_json::{Value, json};

use crate::support::*;

fn probed(container: Value) -> Value {
    inject(&web(container, json!({})))
}

#[test]
fn each_kind_of_probe_asks_what_the_kubelet_would() {
    for (probe, check) in [
        (
            json!({"httpGet": {"port": "http"}}),
            "http://[$(NODEBATON_POD_IP)]:8080/",
        ),
        (
            json!({"httpGet": {"host": "127.0.0.1", "port": 81, "path": "a b?c=$(A)#d"}}),
            "http://127.0.0.1:81/a%20b?c=$$(A)",
        ),
        (
            json!({"tcpSocket": {"host": "::1", "port": "http"}}),
            "tcp:[::1]:8080",
        ),
        (
            json!({"exec": {"command": ["sh", "-c", "test $(A) = $(cat f) $$"]}}),
            r#"exec:["sh","-c","test \"a\" = $$(cat f) $$"]"#,
        ),
    ] {
        let set = probed(json!({
            "env": [{"name": "A", "value": "\"a\""}],
            "ports": [{"name": "http", "containerPort": 8080}],
            "readinessProbe": probe,
        }));
        assert_eq!(flags(&set, 0)[0], format!("--ready={check}"));
    }
}

#[test]
fn the_larger_program_is_installed_only_for_https_and_grpc() {
    let headers = json!([{"name": "A", "value": "$(B)"}]);
    for (probe, flag, needs_program) in [
        (
            json!({"httpGet": {"port": 1, "httpHeaders": headers}}),
            "--check-header=ready=A: $$(B)",
            false,
        ),
        (
            json!({"httpGet": {"port": 1, "scheme": "HTTPS"}}),
            "--ready=https://[$(NODEBATON_POD_IP)]:1/",
            true,
        ),
        (
            json!({"grpc": {"port": 1, "service": "db"}}),
            "--ready=grpc://[$(NODEBATON_POD_IP)]:1/db",
            true,
        ),
    ] {
        let set = probed(json!({"readinessProbe": probe}));
        assert_flags(&set, &[flag]);
        assert_eq!(install_flags(&set).contains(&"--with-probe"), needs_program);
    }
}

#[test]
fn timings_carry_over_with_the_kubelets_defaults() {
    let set = probed(json!({
        "readinessProbe": {"tcpSocket": {"host": "a", "port": 1}, "periodSeconds": 4, "timeoutSeconds": 3, "failureThreshold": 2},
        "livenessProbe": {"tcpSocket": {"host": "b", "port": 2}},
    }));
    let expected = [
        "--ready=tcp:a:1",
        "--check-interval=ready=4s",
        "--check-timeout=ready=3s",
        "--check-failures=ready=2",
        "--live=tcp:b:2",
        "--check-interval=live=10s",
        "--check-timeout=live=1s",
        "--check-failures=live=3",
        "--ready-timeout=30s",
        "--stop-timeout=30s",
        "--keep-sockets",
    ];
    assert_eq!(flags(&set, 0), expected);
    assert_eq!(set["spec"]["minReadySeconds"], 19);
}

#[test]
fn a_slow_starter_keeps_its_time() {
    let live = json!({"tcpSocket": {"host": "live", "port": 1}, "initialDelaySeconds": 100});
    let set = probed(json!({"livenessProbe": live}));
    assert_flags(&set, &["--ready=tcp:live:1", "--ready-timeout=130s"]);
    let startup = json!({"tcpSocket": {"host": "up", "port": 1}, "failureThreshold": 60, "initialDelaySeconds": 5});
    let set = probed(json!({"livenessProbe": live, "startupProbe": startup}));
    assert_flags(
        &set,
        &[
            "--ready=tcp:up:1",
            "--live=tcp:live:1",
            "--ready-timeout=605s",
        ],
    );
}

#[test]
fn what_cannot_be_carried_is_refused_with_the_annotation_that_mends_it() {
    for (probe, why) in [
        (json!({"httpGet": {"port": 1, "scheme": "FTP"}}), "FTP"),
        (
            json!({"httpGet": {"port": 1, "httpHeaders": [{"name": "a", "value": "b\nc"}]}}),
            "header",
        ),
        (json!({"tcpSocket": {"port": "nameless"}}), "nameless"),
    ] {
        let set = web(json!({"readinessProbe": probe}), json!({}));
        run(&[], set.to_string()).assert_refused(&[
            "readinessProbe",
            why,
            "web.nodebaton.io/ready",
        ]);
        let mended = annotated(set, &[("web.nodebaton.io/ready", "exec:check")]);
        assert_flags(&inject(&mended), &["--ready=exec:check"]);
    }
}

#[test]
fn overlap_takes_a_network_check_only_if_it_reaches_its_own_daemon() {
    let overlapping = |pod| {
        let set = web(json!({"readinessProbe": {"tcpSocket": {"port": 1}}}), pod);
        annotated(set, &[("nodebaton.io/mode", "overlap")])
    };
    let own = inject(&overlapping(json!({"hostNetwork": false})));
    assert_flags(&own, &["--mode=overlap", "--own-address"]);
    assert_flags(
        &inject(&overlapping(json!({}))),
        &["--mode=overlap", "--keep-sockets"],
    );
    let shared = annotated(
        overlapping(json!({})),
        &[("nodebaton.io/keep-sockets", "false")],
    );
    run(&[], shared.to_string()).assert_refused(&["overlap", "web.nodebaton.io/ready"]);
    let mended = inject(&annotated(shared, &[("nodebaton.io/ready", "notify")]));
    assert!(!flags(&mended, 0).contains(&"--own-address"));
}

#[test]
fn in_overlap_mode_the_probes_delays_become_a_warm_up() {
    for (delay, successes, flags) in [
        (0, 1, ["--warm-up=5s", "--ready-timeout=35s"]),
        (20, 3, ["--warm-up=40s", "--ready-timeout=90s"]),
    ] {
        let probe = json!({"tcpSocket": {"port": 80}, "initialDelaySeconds": delay, "successThreshold": successes});
        assert_flags(
            &inject(&web(json!({"readinessProbe": probe}), json!({}))),
            &flags,
        );
    }
}
