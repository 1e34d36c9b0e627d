//! Mounts that let a rollback find its old configuration.

use serde_json::{Value, json};

use crate::support::*;

/// Injects with the ConfigMap `c` and the Secret `s`, and checks the way back.
fn mounted(volume: Value, mounts: Value, annotations: &[(&str, &str)]) -> Value {
    let object = |kind, name, data: Value| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "data": data});
    let original = annotated(
        web(
            json!({"volumeMounts": mounts}),
            json!({"volumes": [volume]}),
        ),
        annotations,
    );
    let set = inject(&list(&[
        &original,
        &object("ConfigMap", "c", json!({"a": "1"})),
        &object("Secret", "s", json!({"b": "Mg=="})),
    ]))["items"][0]
        .take();
    assert_eq!(inject(&set), set);
    assert_eq!(remove(&set), original);
    set
}

fn mounts(set: &Value) -> &[Value] {
    &pod(set)["containers"][0]["volumeMounts"]
        .as_array()
        .unwrap()[2..]
}

#[test]
fn a_config_map_is_seen_through_a_view_and_a_sub_path_through_the_copy() {
    let set = mounted(
        json!({"name": "v", "configMap": {"name": "c"}}),
        json!([
            {"name": "v", "mountPath": "/etc/web", "readOnly": true},
            {"name": "v", "mountPath": "/etc/web/b", "subPath": "a"},
        ]),
        &[],
    );
    assert_eq!(
        mounts(&set),
        [
            json!({"name": "nodebaton-config", "mountPath": "/nodebaton/config/v", "subPath": "v"}),
            json!({"name": "v", "mountPath": "/nodebaton/config/v/live", "readOnly": true}),
            json!({"name": "nodebaton-marker", "mountPath": "/nodebaton/marker", "readOnly": true}),
            json!({"name": "nodebaton-key", "mountPath": "/nodebaton/key/memory", "readOnly": true}),
            json!({"name": "nodebaton-disk", "mountPath": "/nodebaton/key/disk", "subPathExpr": "web/$(NODEBATON_ID)/pod.key"}),
            json!({"name": "nodebaton-config", "mountPath": "/etc/web", "subPath": "v/views/web"}),
            json!({"name": "nodebaton-config", "mountPath": "/etc/web/b", "subPath": "v/boot/a", "readOnly": true}),
        ]
    );
    let checksum = set["spec"]["template"]["metadata"]["annotations"]["nodebaton.io/checksum"]
        .as_str()
        .unwrap();
    let checksum = format!("--checksum=/nodebaton/config/v={checksum}");
    let flags = [
        "--config=/nodebaton/config/v",
        &checksum,
        "--requires=/nodebaton/config/v=configmap/c=",
        "--marker=/nodebaton/marker",
        "--key=/nodebaton/key",
    ];
    assert_flags(&set, &flags);
    assert_eq!(install_flags(&set)[1..6], flags);
}

#[test]
fn a_secret_stays_in_memory() {
    let set = mounted(
        json!({"name": "v", "secret": {"secretName": "s"}}),
        json!([{"name": "v", "mountPath": "/v"}]),
        &[],
    );
    assert_eq!(
        pod(&set)["volumes"][2],
        json!({"name": "nodebaton-secret", "emptyDir": {"medium": "Memory"}})
    );
    assert_flags(&set, &["--config=/nodebaton/secret/v"]);
}

#[test]
fn what_changes_with_no_rollout_is_mounted_as_it_was() {
    for volume in [
        json!({"name": "v", "projected": {"sources": [{"secret": {"name": "s"}}, {"configMap": {"name": "absent"}}]}}),
        json!({"name": "v", "configMap": {"name": "absent"}}),
        json!({"name": "v", "secret": {"secretName": "s"}}),
    ] {
        let own = [json!({"name": "v", "mountPath": "/v"})];
        let set = mounted(
            volume,
            json!(own),
            &[("nodebaton.io/checksum-ignore", "secret/s")],
        );
        assert_eq!(mounts(&set), own);
        assert!(!set.to_string().contains("secret/s="));
    }
}

#[test]
fn an_init_container_reads_the_copy_also_under_a_name_prefix() {
    let render = json!({"name": "render", "volumeMounts": [{"name": "v", "mountPath": "/in"}]});
    let volumes = json!([{"name": "v", "configMap": {"name": "c"}}]);
    let original = web(
        json!({}),
        json!({"initContainers": [render], "volumes": volumes}),
    );
    let metadata = json!({"name": "prod-c", "annotations": {"internal.config.kubernetes.io/previousNames": "c"}});
    let renamed =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a": "1"}});
    let set = inject(&list(&[&original, &renamed]))["items"][0].take();
    assert_eq!(
        pod(&set)["initContainers"][1]["volumeMounts"],
        json!([{"name": "nodebaton-config", "mountPath": "/in", "subPath": "v/boot", "readOnly": true}])
    );
    assert_eq!(install_flags(&set)[1], "--config=/nodebaton/config/v");
    assert_flags(&set, &["--key=/nodebaton/key"]);
    assert_eq!(inject(&set), set);
    assert_eq!(remove(&set), original);
}

#[test]
fn variables_from_a_config_map_are_kept_and_addresses_are_not() {
    let token =
        json!({"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "k"}}});
    let host = json!({"name": "HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}});
    let original = web(
        json!({"env": [host, token], "envFrom": [{"configMapRef": {"name": "c"}}]}),
        json!({}),
    );
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"a": "1"}});
    let set = inject(&list(&[&original, &map]))["items"][0].take();
    assert_flags(
        &set,
        &[
            "--env=/nodebaton/env/kept",
            "--env-live=HOST",
            "--env-live=TOKEN",
        ],
    );
    assert_eq!(inject(&set), set);
    assert_eq!(remove(&set), original);
}

#[test]
fn an_init_container_with_a_command_keeps_its_variables() {
    let init = json!({"name": "init", "command": ["render"], "envFrom": [{"configMapRef": {"name": "c"}}]});
    let original = web(json!({}), json!({"initContainers": [init]}));
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"a": "1"}});
    let set = inject(&list(&[&original, &map]))["items"][0].take();
    let command = pod(&set)["initContainers"][1]["command"]
        .as_array()
        .unwrap();
    assert_eq!(command[1..3], ["exec", "--env=/nodebaton/env/kept"]);
    assert_eq!(command[command.len() - 2..], ["--", "render"]);
    assert_eq!(inject(&set), set);
    assert_eq!(remove(&set), original);
}

#[test]
fn a_pod_s_copies_lie_in_its_namespace_also_if_the_manifest_names_none() {
    let mut original = web(
        json!({"envFrom": [{"configMapRef": {"name": "c"}}]}),
        json!({}),
    );
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"a": "1"}});
    for namespace in ["demo", "$(NODEBATON_NAMESPACE)"] {
        let set = inject(&list(&[&original, &map]))["items"][0].take();
        let named = |list: &Value| {
            let mut items = list.as_array().unwrap().iter();
            items
                .find(|it| it["name"] == "nodebaton-disk")
                .unwrap()
                .clone()
        };
        let root = named(&pod(&set)["volumes"])["hostPath"]["path"].take();
        for container in [&pod(&set)["initContainers"][0], &pod(&set)["containers"][0]] {
            let below = named(&container["volumeMounts"])["subPathExpr"].take();
            assert_eq!(
                format!("{}/{}", root.as_str().unwrap(), below.as_str().unwrap()),
                format!("/var/lib/nodebaton/copies/{namespace}/web/$(NODEBATON_ID)/web.env")
            );
        }
        assert_eq!(remove(&set), original);
        original["metadata"] = json!({"name": "web"});
    }
}

#[test]
fn an_init_container_whose_entrypoint_is_not_known_is_refused_until_it_is_given() {
    let init =
        json!({"name": "init", "image": "init:1", "envFrom": [{"configMapRef": {"name": "c"}}]});
    let set = web(json!({}), json!({"initContainers": [init]}));
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "c"}, "data": {"a": "1"}});
    let with = |option| run(&[option], list(&[&set, &map]).to_string());
    // What is set for all containers is the daemons' command.
    with(r#"--set=command=["serve"]"#).assert_failed(&["init.nodebaton.io/command"]);
    with("--set=init.mode=overlap").assert_failed(&["only the options command and skip"]);
    let set = with(r#"--set=init.command=["render"]"#).json()["items"][0].take();
    let command = pod(&set)["initContainers"][1]["command"]
        .as_array()
        .unwrap();
    assert_eq!(command[command.len() - 2..], ["--", "render"]);
    assert_eq!(inject(&set), set);
}

#[test]
fn what_a_rollback_cannot_bring_back_is_named() {
    let init = json!({"name": "init", "envFrom": [{"secretRef": {"name": "s"}}]});
    let set = web(
        json!({"volumeMounts": [{"name": "v", "mountPath": "/v"}]}),
        json!({"initContainers": [init], "volumes": [{"name": "v", "secret": {"secretName": "s"}}]}),
    );
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "data": {"b": "Mg=="}});
    let said = |arguments| run(arguments, list(&[&set, &secret]).to_string()).stderr;
    let (yaml, patch) = (said(&["--set=init.skip=true"]), said(&["-o", "patch"]));
    assert!(
        yaml.contains("init reads its variables from secret/s anew"),
        "{yaml}"
    );
    assert!(patch.contains("a patch makes no copy"), "{patch}");
}

#[test]
fn a_change_of_any_object_that_had_the_name_rolls_the_pods() {
    let set = web(
        json!({"envFrom": [{"configMapRef": {"name": "c"}}]}),
        json!({}),
    );
    let renamed = |name, value| {
        let metadata = json!({"name": name, "annotations": {"internal.config.kubernetes.io/previousNames": "c"}});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a": value}})
    };
    let with = |inner, outer| {
        inject(&list(&[
            &set,
            &renamed("int-c", inner),
            &renamed("ext-c", outer),
        ]))["items"][0]
            .take()
    };
    assert!(with("1", "1") != with("2", "1") && with("1", "1") != with("1", "2"));
}
