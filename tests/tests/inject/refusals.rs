//! What cannot be mended. Nothing reaches standard output, so nothing reaches kubectl.

use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn assert_refused(object: &Value, words: &[&str]) {
    run(&[], object.to_string()).assert_refused(words);
}

#[test]
fn every_obstacle_is_named_in_one_run() {
    let container = json!({
        "command": null,
        "ports": [{"containerPort": 80, "hostPort": 8080}],
        "lifecycle": {"preStop": {"sleep": {"seconds": 5}}, "postStart": {"httpGet": {"port": 80}}},
        "env": [{"name": "NODEBATON_ID"}],
        "volumeMounts": [{"name": "data", "mountPath": "/nodebaton/"}],
    });
    let pod = json!({"hostNetwork": false, "volumes": [{"name": "nodebaton-run"}], "os": {"name": "windows"}});
    let mut set = web(container, pod);
    set["spec"]["updateStrategy"] = json!({"type": "OnDelete"});
    let words = [
        "standard input:1: DaemonSet web: container web: it has no command",
        "web.nodebaton.io/command",
        "hostPort 8080",
        "web.nodebaton.io/hook-drain",
        "web.nodebaton.io/hook-after",
        "variable NODEBATON_ID",
        "mountPath /nodebaton/",
        "volume name nodebaton-run",
        "only on Linux",
        "OnDelete",
    ];
    assert_refused(&set, &words);
}

#[test]
fn a_mistaken_annotation_is_named() {
    for (key, value, said) in [
        ("nodebaton.io/keep-socket", "true", "no such option"),
        ("wbe.nodebaton.io/skip", "true", "no container wbe"),
        ("nodebaton.io/keep-sockets", "yes", "\"true\""),
        ("nodebaton.io/stop-timeout", "30", "not a duration"),
        ("nodebaton.io/stop-signal", "HALT", "TERM"),
        ("nodebaton.io/live", "notify", "exec:CMD"),
        ("nodebaton.io/ready", "https://a", "exec:CMD"),
        ("nodebaton.io/listen", "tcp:80, tcp:host:81", "[IP:]PORT"),
        ("nodebaton.io/ready", "tcp:::1:80", "tcp:HOST:PORT"),
        ("nodebaton.io/ready", "http://localhost:http/", "HOST:PORT"),
        ("nodebaton.io/listen", "my web=tcp:80", "[NAME=]"),
        ("nodebaton.io/listen", "unix:/run/web/", "unix:/PATH"),
        ("nodebaton.io/listen", "a=tcp:80, b=tcp::80", "twice"),
        ("nodebaton.io/listen", &format!("unix:/{:a<107}", ""), "107"),
        ("nodebaton.io/command", "serve -v", "JSON array"),
        ("nodebaton.io/hook-stop", " ", "empty"),
        ("web.nodebaton.io/needs", "db", "no container db"),
        ("web.nodebaton.io/needs", "web", "itself"),
        ("nodebaton.io/original", "{", "damaged"),
    ] {
        assert_refused(&annotated(plain(), &[(key, value)]), &[key, said]);
    }
    let mut set = plain();
    set["metadata"]["annotations"]["nodebaton.io/skip"] = json!("true");
    assert_refused(&set, &["move it to spec.template.metadata.annotations"]);
}

#[test]
fn a_field_of_the_wrong_kind_is_named() {
    assert_refused(
        &web(json!({"command": "serve"}), json!({})),
        &["spec.template.spec.containers[0].command"],
    );
    assert_refused(
        &web(json!({"command": ["sleep", 5]}), json!({})),
        &["command[1]", "quotes"],
    );
    assert_refused(&json!({"kind": "DaemonSet"}), &["containers"]);
    let mut set = plain();
    set["metadata"]["name"] = json!("../web");
    assert_refused(&set, &["metadata.name"]);
}

#[test]
fn a_container_with_no_shim_cannot_keep_a_port_of_the_host() {
    let exporter =
        json!({"name": "exporter", "ports": [{"containerPort": 9100}], "restartPolicy": "Always"});
    let skipped = annotated(
        with_container(plain(), exporter.clone()),
        &[("exporter.nodebaton.io/skip", "true")],
    );
    for set in [
        skipped,
        web(json!({}), json!({"initContainers": [exporter]})),
    ] {
        assert_refused(&set, &["container exporter", "9100"]);
    }
}

fn service(target: Value) -> Value {
    let spec = json!({"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": target}]});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "front"}, "spec": spec})
}

#[test]
fn a_service_must_not_reach_a_parked_pod() {
    let (set, front) = (
        web(json!({}), json!({"hostNetwork": false})),
        service(json!(9100)),
    );
    assert_refused(
        &list(&[&set, &front]),
        &["Service front", "parked", "nodebaton.io/allow-services"],
    );

    let (mut elsewhere, mut for_others) = (front.clone(), front.clone());
    elsewhere["metadata"]["namespace"] = json!("other");
    for_others["spec"]["selector"]["tier"] = json!("db");
    let allowed = annotated(
        set.clone(),
        &[("nodebaton.io/allow-services", "back, front")],
    );
    let exporter = json!({"name": "exporter", "ports": [{"containerPort": 9100}]});
    let exporting = annotated(
        with_container(set.clone(), exporter),
        &[("exporter.nodebaton.io/skip", "true")],
    );
    for pair in [
        [&set, &elsewhere],
        [&set, &for_others],
        [&allowed, &front],
        [&exporting, &front],
    ] {
        assert_eq!(inject(&list(&pair))["items"][1], *pair[1]);
    }
}

#[test]
fn a_service_must_not_name_a_port_that_is_removed() {
    let set = web(
        json!({"ports": [{"name": "http", "containerPort": 8080}]}),
        json!({}),
    );
    for set in [inject(&set), set] {
        assert_refused(
            &list(&[&set, &service(json!("http"))]),
            &["Service front", "targetPort: 8080"],
        );
        inject(&list(&[&set, &service(json!(8080))]));
    }
}

#[test]
fn an_injection_that_was_edited_beyond_recognition_is_not_guessed_at() {
    let mut set = inject(&plain());
    set["spec"]["template"]["spec"]["containers"][0]["name"] = json!("renamed");
    run(&["--remove"], set.to_string()).assert_refused(&["container renamed"]);
}

#[test]
fn a_pre_stop_that_cannot_keep_its_meaning_needs_a_decision() {
    let lifecycle = json!({"preStop": {"exec": {"command": ["bye"]}}});
    let set = web(
        json!({"lifecycle": lifecycle}),
        json!({"hostNetwork": false}),
    );
    let set = annotated(set, &[("nodebaton.io/mode", "overlap")]);
    assert_refused(&set, &["preStop", "overlap", "web.nodebaton.io/hook-drain"]);
    let mended = inject(&annotated(set, &[("web.nodebaton.io/hook-drain", "bye")]));
    assert_flags(&mended, &["--hook=drain=bye"]);
}

#[test]
fn a_stop_signal_that_the_shim_does_not_know_is_refused() {
    let set = web(
        json!({"lifecycle": {"stopSignal": "SIGRTMAX-1"}}),
        json!({}),
    );
    assert_refused(
        &set,
        &["lifecycle.stopSignal", "web.nodebaton.io/stop-signal"],
    );
    inject(&annotated(set, &[("nodebaton.io/stop-signal", "63")]));
}
