//! How `inject` rewrites a DaemonSet, and how `--remove` restores it.

use serde_json::{Value, json};

use crate::support::*;

/// It has everything that an injection replaces.
fn with_every_replaced_field() -> Value {
    let container = json!({
        "command": null,
        "args": ["--", "-v"],
        "env": [{"name": "A", "value": "1"}],
        "ports": [{"name": "http", "containerPort": 80, "hostPort": 80}],
        "readinessProbe": {"httpGet": {"port": "http"}},
        "livenessProbe": {"tcpSocket": {"port": 80}},
        "startupProbe": {"exec": {"command": ["true"]}},
        "lifecycle": {"preStop": {"exec": {"command": ["bye", "$A"]}}, "postStart": {"exec": {"command": ["hi"]}}},
        "resources": {"limits": {"cpu": 0.5, "memory": "1Gi", "example.com/device": 1}},
        "fieldOfALaterRelease": {"big": u64::MAX},
    });
    let pod = json!({
        "initContainers": [{"name": "prepare", "image": "web:1"}],
        "securityContext": {"runAsNonRoot": true},
        "terminationGracePeriodSeconds": 5,
    });
    let mut set = annotated(
        web(container, pod),
        &[
            ("web.nodebaton.io/command", r#"["entry", "--"]"#),
            ("nodebaton.io/stop-timeout", "1m"),
        ],
    );
    set["spec"]["minReadySeconds"] = json!(1);
    set["spec"]["updateStrategy"] = json!({"rollingUpdate": {"maxUnavailable": "10%"}});
    set
}

#[test]
fn a_container_runs_under_the_shim_and_is_probed_through_it() {
    let set = inject(&with_every_replaced_field());
    let (container, shim) = (&pod(&set)["containers"][0], "/nodebaton/bin/nodebaton-shim");
    let command = container["command"].as_array().unwrap();
    assert_eq!(
        command[..4],
        [shim, "run", "--dir=/nodebaton/run", "--unit=web"]
    );
    assert_eq!(command[command.len() - 3..], ["--", "entry", "--"]);
    assert_eq!(container["args"], json!(["--", "-v"]));
    assert_eq!(container["fieldOfALaterRelease"]["big"], u64::MAX);
    for (probe, question) in [("readinessProbe", "ready"), ("livenessProbe", "live")] {
        let command = json!([
            shim,
            "probe",
            question,
            "--dir=/nodebaton/run",
            "--unit=web"
        ]);
        assert_eq!(container[probe]["exec"]["command"], command);
    }
    let announce = [shim, "announce-stop", "--dir=/nodebaton/run", "--unit=web"];
    assert_eq!(
        container["lifecycle"],
        json!({"preStop": {"exec": {"command": announce}}})
    );
    for gone in ["ports", "startupProbe"] {
        assert_eq!(container.get(gone), None);
    }
    assert_flags(
        &set,
        &[
            r#"--hook=drain=["bye","$$A"]"#,
            "--drain-may-fail",
            "--hook-timeout=drain=5s",
            r#"--hook=after=["hi"]"#,
            "--hook-timeout=after=600s",
        ],
    );
    assert_eq!(
        pod(&set)["volumes"][1]["hostPath"]["path"],
        "/run/nodebaton/demo/web"
    );
}

#[test]
fn what_would_stall_the_rollout_is_mended_and_said() {
    let run = run(&[], with_every_replaced_field().to_string());
    for said in [
        "minReadySeconds goes from 1 to 38",
        "goes up to 65",
        "(http)",
        "preStop",
    ] {
        assert!(run.stderr.contains(said), "{}", run.stderr);
    }
    let set = run.json();
    let surge = json!({"maxSurge": "10%", "maxUnavailable": 0});
    assert_eq!(set["spec"]["updateStrategy"]["rollingUpdate"], surge);
    assert_eq!(set["spec"]["minReadySeconds"], 38);
    assert_eq!(pod(&set)["terminationGracePeriodSeconds"], 65);
    let installer = &pod(&set)["initContainers"][0];
    assert_eq!(installer["securityContext"]["runAsNonRoot"], false);
    assert_eq!(
        installer["resources"],
        json!({"limits": {"cpu": 0.5, "memory": "1Gi"}})
    );
}

#[test]
fn injecting_again_changes_nothing_and_remove_restores_the_original() {
    for original in [plain(), with_every_replaced_field()] {
        let once = run(&["--image=example.com/nodebaton:7"], original.to_string()).json();
        assert_eq!(
            pod(&once)["initContainers"][0]["image"],
            "example.com/nodebaton:7"
        );
        assert_eq!(inject(&once), once);
        assert_eq!(remove(&once), original);
        assert_eq!(remove(&original), original);
    }
}

#[test]
fn an_annotation_can_be_changed_on_the_injected_manifest() {
    for change in [
        ("nodebaton.io/stop-timeout", "2s"),
        ("nodebaton.io/skip", "true"),
    ] {
        let later = inject(&annotated(inject(&with_every_replaced_field()), &[change]));
        assert_eq!(
            later,
            inject(&annotated(with_every_replaced_field(), &[change]))
        );
        assert_eq!(pod(&later)["terminationGracePeriodSeconds"], 5);
    }
}

#[test]
fn edits_of_an_injected_manifest_survive() {
    let edit = |mut set: Value| {
        set["spec"]["minReadySeconds"] = json!(300);
        let container = &mut set["spec"]["template"]["spec"]["containers"][0];
        container["image"] = json!("web:2");
        container["livenessProbe"] = json!({"tcpSocket": {"port": 81}});
        container["env"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": "B"}));
        set
    };
    assert_eq!(
        remove(&edit(inject(&with_every_replaced_field()))),
        edit(with_every_replaced_field())
    );
    assert_eq!(
        inject(&edit(inject(&with_every_replaced_field()))),
        inject(&edit(with_every_replaced_field()))
    );
}

#[test]
fn adoption_deletes_first_and_changes_no_handler_s_kind() {
    let adopted = run(&["--adopt"], with_every_replaced_field().to_string()).json();
    let delete_first = json!({"maxSurge": 0, "maxUnavailable": "10%"});
    assert_eq!(
        adopted["spec"]["updateStrategy"]["rollingUpdate"],
        delete_first
    );
    let original = with_every_replaced_field();
    let (before, after) = (
        &pod(&original)["containers"][0],
        &pod(&adopted)["containers"][0],
    );
    for field in ["readinessProbe", "ports"] {
        assert_eq!(after[field], before[field]);
    }
    assert_eq!(after["livenessProbe"], Value::Null);
    assert_eq!(run(&["--adopt"], adopted.to_string()).json(), adopted);
    let said = run(&["--adopt"], original.to_string()).stderr;
    assert!(said.contains("`kubectl replace -f -`"), "{said}");
    assert_eq!(inject(&adopted), inject(&with_every_replaced_field()));
    assert_eq!(remove(&adopted), with_every_replaced_field());
}

#[test]
fn after_adoption_only_the_strategy_changes_if_every_handler_is_a_command() {
    let probe = json!({"exec": {"command": ["true"]}});
    let set = web(
        json!({"readinessProbe": probe, "livenessProbe": probe}),
        json!({}),
    );
    let adopted = run(&["--adopt"], set.to_string()).json();
    assert_eq!(
        adopted["spec"]["template"],
        inject(&set)["spec"]["template"]
    );
}

#[test]
fn with_no_namespace_the_kubelet_picks_the_directory() {
    let mut set = plain();
    set["metadata"] = json!({"name": "web"});
    let mut set = inject(&set);
    for list in ["containers", "initContainers"] {
        let mount = &pod(&set)[list][0]["volumeMounts"][1];
        assert_eq!(mount["subPathExpr"], "$(NODEBATON_NAMESPACE)/web");
    }
    // As it comes back from the cluster. Another template would roll the pods.
    set["metadata"]["namespace"] = json!("demo");
    assert_eq!(inject(&set), set);
}

#[test]
fn each_container_has_its_own_options_and_one_can_be_left_out() {
    let logger = json!({"name": "logger", "image": "logger:1"});
    let set = with_container(plain(), json!({"name": "db", "command": ["db"]}));
    let set = inject(&annotated(
        with_container(set, logger.clone()),
        &[
            ("nodebaton.io/stop-signal", "QUIT"),
            ("nodebaton.io/hook-timeout", "1.5s"),
            ("web.nodebaton.io/needs", "db"),
            ("web.nodebaton.io/keep-sockets", "true"),
            ("db.nodebaton.io/stop-signal", "INT"),
            (
                "db.nodebaton.io/listen",
                "sql=tcp:0.0.0.0:5432, unix:/run/db",
            ),
            ("db.nodebaton.io/hook-save", "dump > /state\n"),
            ("logger.nodebaton.io/skip", "true"),
        ],
    ));
    let web = [
        "--stop-signal=QUIT",
        "--keep-sockets",
        "--hook-timeout=1500ms",
        "--needs=db",
        "--units=web,db",
    ];
    assert_eq!(flags(&set, 0)[2..], web);
    let db = [
        "--stop-signal=INT",
        "--listen=sql=tcp:0.0.0.0:5432",
        "--listen=unix:/run/db",
        "--keep-sockets",
        "--hook-timeout=1500ms",
        "--hook=save=dump > /state",
        "--units=web,db",
    ];
    assert_eq!(flags(&set, 1)[2..], db);
    assert_eq!(pod(&set)["containers"][2], logger);
}

#[test]
fn the_type_of_the_strategy_is_left_out_and_a_suspension_is_no_part_of_the_manifest() {
    let mut original = with_every_replaced_field();
    original["spec"]["updateStrategy"]["type"] = json!("RollingUpdate");
    let injected = inject(&original);
    assert!(injected["spec"]["updateStrategy"]["type"].is_null());

    let mut live = injected.clone();
    live["spec"]["updateStrategy"]["type"] = json!("OnDelete");
    live["metadata"]["labels"]["nodebaton.io/rolled-back"] = json!("true");
    live["metadata"]["annotations"]["nodebaton.io/rolled-back"] = json!("{}");
    assert_eq!(inject(&live), injected);
}
