//! References that become optional, so that an old pod can start once a release has deleted their objects.

use serde_json::{Value, json};

use crate::support::*;

pub fn objects() -> [Value; 6] {
    let object = |kind, name, data: Value| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "data": data});
    [
        object(
            "ConfigMap",
            "c",
            json!({"a": "1", "both": "1", "ca.pem": ""}),
        ),
        object("Secret", "empty", json!({})),
        object("Secret", "blank", json!({"token": ""})),
        object(
            "ConfigMap",
            "blank",
            json!({"tls.crt": "", "extra.conf": ""}),
        ),
        object("ConfigMap", "empty", json!({})),
        object("Secret", "s", json!({"b": "Mg=="})),
    ]
}

/// Returns the injected DaemonSet and the notes, and checks the way back.
pub fn injected(container: Value, pod: Value) -> (Value, String) {
    let (original, objects) = (web(container, pod), objects());
    let input = list(&Vec::from_iter([&original].into_iter().chain(&objects)));
    let output = run(&[], input.to_string());
    let notes = output.stderr.clone();
    let set = output.json()["items"][0].take();
    assert_eq!(inject(&set), set);
    assert_eq!(remove(&set), original);
    (set, notes)
}

fn with_volume(mut volume: Value, mut pod: Value) -> (Value, String) {
    volume["name"] = json!("v");
    pod["volumes"] = json!([volume]);
    // On the host's network every sidecar gets the shim.
    pod["hostNetwork"] = json!(false);
    injected(json!({"volumeMounts": [mount()]}), pod)
}

fn mount() -> Value {
    json!({"name": "v", "mountPath": "/v"})
}

fn volume(set: &Value) -> &Value {
    pod(set)["volumes"].as_array().unwrap().last().unwrap()
}

/// The objects and entries that a container's `--requires` name.
pub fn required(container: &Value) -> Vec<&str> {
    let words = container["command"].as_array().unwrap().iter();
    let flags = words.filter_map(|it| it.as_str()?.strip_prefix("--requires="));
    flags.map(|it| it.split_once('=').unwrap().1).collect()
}

#[test]
fn the_shim_requires_a_volume_s_object_in_place_of_the_kubelet() {
    let items = json!([{"key": "a", "path": "x/$a"}, {"key": "both", "path": "y"}]);
    for (source, fields, expected) in [
        ("secret", json!({"secretName": "s"}), &["secret/s="][..]),
        (
            "configMap",
            json!({"name": "c", "optional": false, "items": items}),
            &["configmap/c[a]=x/$$a", "configmap/c[both]=y"],
        ),
        ("configMap", json!({"name": "c", "optional": true}), &[]),
    ] {
        let (set, notes) = with_volume(json!({source: fields}), json!({}));
        assert_eq!(volume(&set)[source]["optional"], true);
        assert_eq!(required(&pod(&set)["containers"][0]), expected);
        assert_eq!(required(&pod(&set)["initContainers"][0]), expected);
        assert!(!notes.contains("cannot start again"), "{notes}");
    }
}

#[test]
fn an_empty_object_is_copied_and_an_init_container_can_wait_for_it_to_be_filled() {
    let waiting = json!({"initContainers": [{"name": "wait", "command": ["wait"], "volumeMounts": [mount()]}]});
    for (source, id, expected) in [
        (
            json!({"configMap": {"name": "empty"}}),
            "configmap",
            &[][..],
        ),
        (
            json!({"secret": {"secretName": "empty"}}),
            "secret",
            &["secret/empty="],
        ),
    ] {
        let (set, notes) = with_volume(source, waiting.clone());
        assert!(
            pod(&set)["containers"]
                .to_string()
                .contains(&format!("/v={id}/empty=empty"))
        );
        assert_eq!(required(&pod(&set)["containers"][0]), expected);
        assert!(!notes.contains("cannot start again"), "{notes}");
        let mounts = pod(&set)["initContainers"][1]["volumeMounts"].as_array();
        assert_eq!(mounts.unwrap().last().unwrap()["subPath"], "v/views/wait");
    }
}

#[test]
fn a_placeholder_for_a_certificate_is_mounted_as_it_was_and_any_other_from_the_copy() {
    let mounts = json!([
        {"name": "v", "mountPath": "/1", "subPath": "tls.crt"},
        {"name": "v", "mountPath": "/2", "subPath": "extra.conf"},
    ]);
    let map = json!({"name": "v", "configMap": {"name": "blank"}});
    let (set, _) = injected(json!({"volumeMounts": mounts}), json!({"volumes": [map]}));
    let container = &pod(&set)["containers"][0];
    let [certificate, other] = container["volumeMounts"]
        .as_array()
        .unwrap()
        .last_chunk()
        .unwrap();
    assert_eq!([certificate, volume(&set)], [&mounts[0], &map]);
    assert_eq!(other["subPath"], "v/boot/extra.conf");
    assert!(
        pod(&set)["initContainers"]
            .to_string()
            .contains("configmap/blank=blank-")
    );
}

#[test]
fn a_sub_path_that_may_be_the_release_s_or_a_controller_s_is_refused() {
    let mixed = json!({"sources": [{"configMap": {"name": "c"}}, {"secret": {"name": "outside"}}]});
    for (volume, own) in [
        (
            json!({"name": "v", "secret": {"secretName": "blank"}}),
            json!({"name": "v", "mountPath": "/1", "subPath": "token"}),
        ),
        (
            json!({"name": "v", "projected": mixed}),
            json!({"name": "v", "mountPath": "/1", "subPathExpr": "$(NODE)"}),
        ),
    ] {
        let init = json!({"name": "init", "command": ["wait"], "volumeMounts": [mount()]});
        let container = json!({"volumeMounts": [own]});
        let set = web(
            container.clone(),
            json!({"volumes": [volume], "initContainers": [init]}),
        );
        let input = list(&Vec::from_iter([&set].into_iter().chain(&objects())));
        run(&[], input.to_string()).assert_failed(&["in volume v may be", "checksum-ignore"]);
        let (unawaited, _) = injected(container, json!({"volumes": [volume]}));
        assert!(
            pod(&unawaited)["containers"]
                .to_string()
                .contains("v/boot/")
        );
    }
}

#[test]
fn an_object_that_was_empty_for_the_first_release_is_still_empty() {
    let (set, _) = with_volume(json!({"configMap": {"name": "empty"}}), json!({}));
    let mut earlier = set.clone();
    earlier["spec"]["template"]["metadata"]["annotations"]["nodebaton.io/checksum"] =
        json!("configmap/empty=e3b0c44298fc1c14");
    assert_eq!(inject(&earlier), set);
}

#[test]
fn a_source_that_is_read_both_as_optional_and_as_required_is_required_by_the_shim() {
    let sources = json!([{"configMapRef": {"name": "c", "optional": true}}, {"prefix": "A_", "configMapRef": {"name": "c"}}]);
    let (set, notes) = injected(json!({"envFrom": sources}), json!({}));
    assert_eq!(
        required(&pod(&set)["containers"][0]),
        ["configmap/c=NODEBATON_SOURCE_0_"]
    );
    assert!(!notes.contains("cannot start again"), "{notes}");
}

#[test]
fn what_a_skipped_container_reads_stays_required() {
    let reader = json!({"name": "reader", "restartPolicy": "Always", "volumeMounts": [mount()]});
    let volumes = json!([{"name": "v", "configMap": {"name": "c"}}]);
    let set = web(
        json!({"volumeMounts": [mount()]}),
        json!({"initContainers": [reader], "volumes": volumes}),
    );
    let output = run(
        &["--set=reader.skip=true"],
        list(&[&set, &objects()[0]]).to_string(),
    );
    assert!(
        output
            .stderr
            .contains("cannot start again without configmap/c;")
    );
    let set = output.json()["items"][0].take();
    assert_eq!(
        [volume(&set), &pod(&set)["initContainers"][1]],
        [&volumes[0], &reader]
    );
}

#[test]
fn a_sidecar_keeps_its_configuration_and_costs_the_daemon_nothing() {
    let source = json!([{"configMapRef": {"name": "c"}}]);
    let alone = with_volume(json!({"configMap": {"name": "c"}}), json!({})).0;
    for (mut sidecar, flag) in [
        (json!({"volumeMounts": [mount()]}), "--unit=reader"),
        (json!({"envFrom": source}), "--env=/nodebaton/env/kept"),
    ] {
        sidecar["name"] = json!("reader");
        sidecar["command"] = json!(["read"]);
        sidecar["restartPolicy"] = json!("Always");
        sidecar["readinessProbe"] = json!({"exec": {"command": ["check"]}});
        sidecar["lifecycle"] = json!({"postStart": {"exec": {"command": ["check"]}}});
        let inits = json!({"initContainers": [sidecar, {"name": "later"}]});
        let (set, notes) = with_volume(json!({"configMap": {"name": "c"}}), inits);
        let sidecar = &pod(&set)["initContainers"][1];
        assert_eq!(sidecar["command"][1], "exec");
        assert!(
            sidecar["command"]
                .as_array()
                .unwrap()
                .contains(&json!(flag))
        );
        assert_eq!(required(sidecar).len(), 1);
        for handler in [
            &sidecar["readinessProbe"],
            &sidecar["lifecycle"]["postStart"],
        ] {
            let words = handler["exec"]["command"].as_array().unwrap();
            assert!(words.contains(&json!(flag)));
            assert_eq!(words[words.len() - 3..], ["--helper", "--", "check"]);
        }
        assert!(!notes.contains("cannot start again"), "{notes}");
        assert_eq!(pod(&set)["containers"], pod(&alone)["containers"]);
    }
}

#[test]
fn a_source_that_is_added_after_the_injection_does_not_shift_the_others() {
    let whole = json!({"configMapRef": {"name": "c"}});
    let added = json!({"secretRef": {"name": "s", "optional": true}});
    let (mut set, _) = injected(json!({"envFrom": [whole]}), json!({}));
    let sources = &mut set["spec"]["template"]["spec"]["containers"][0]["envFrom"];
    sources.as_array_mut().unwrap().insert(1, added.clone());
    assert_eq!(
        pod(&remove(&set))["containers"][0]["envFrom"],
        json!([added, whole])
    );
}

#[test]
fn each_source_of_variables_is_read_again_under_a_name_that_no_image_sets() {
    let key = |name, secret| json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": "b"}}});
    let whole = |name| json!({"configMapRef": {"name": name}});
    let (set, notes) = injected(
        json!({"env": [key("B", "s"), key("B", "absent")], "envFrom": [whole("empty"), whole("c")]}),
        json!({}),
    );
    let container = &pod(&set)["containers"][0];
    assert_eq!(
        required(container),
        [
            "configmap/c=NODEBATON_SOURCE_0_",
            "configmap/empty=NODEBATON_SOURCE_1_",
            "secret/s[b]=NODEBATON_SOURCE_2_"
        ]
    );
    let secret = json!({"secretKeyRef": {"name": "s", "key": "b", "optional": true}});
    assert_eq!(
        container["env"][0],
        json!({"name": "NODEBATON_SOURCE_2_", "valueFrom": secret})
    );
    assert!(container["env"].as_array().unwrap().ends_with(&[
        json!({"name": "B", "valueFrom": secret}),
        key("B", "absent"),
    ]));
    let [map, empty] = ["c", "empty"].map(|name| json!({"name": name, "optional": true}));
    assert_eq!(
        container["envFrom"],
        json!([
            {"prefix": "NODEBATON_SOURCE_0_", "configMapRef": map},
            {"prefix": "NODEBATON_SOURCE_1_", "configMapRef": empty},
            {"configMapRef": empty},
            {"configMapRef": map},
        ])
    );
    assert!(container.to_string().contains(",configmap/empty=empty,"));
    assert!(!notes.contains("cannot start again"), "{notes}");
}

#[test]
fn references_are_required_again_after_removal_although_kustomize_has_renamed_their_objects() {
    let original = web(
        json!({"envFrom": [{"configMapRef": {"name": "c"}}], "volumeMounts": [mount()]}),
        json!({"volumes": [{"name": "v", "configMap": {"name": "c"}}]}),
    );
    let set = inject(&list(&[&original, &objects()[0]]))["items"][0].take();
    let renamed = |set: &Value| -> Value {
        serde_json::from_str(&set.to_string().replace(r#""name":"c""#, r#""name":"c-5f""#)).unwrap()
    };
    assert_eq!(remove(&renamed(&set)), renamed(&original));
}
