//! Projected volumes, which become one volume for each source.

use serde_json::{Value, json};

use crate::{
    deleted_objects::{injected, objects, required},
    support::*,
};

fn volume() -> Value {
    json!({"name": "v", "projected": {"defaultMode": 288, "sources": [
        {"configMap": {"name": "c"}},
        {"secret": {"name": "outside"}},
        {"secret": {"name": "s", "items": [{"key": "b", "path": "auth/b"}]}},
    ]}})
}

fn with_mounts(mounts: Value, inits: Value) -> (Value, String) {
    let volumes = json!([volume(), {"name": "last", "emptyDir": {}}]);
    injected(
        json!({"volumeMounts": mounts}),
        json!({"volumes": volumes, "initContainers": inits}),
    )
}

fn last<const N: usize>(list: &Value) -> &[Value; N] {
    list.as_array().unwrap().last_chunk().unwrap()
}

#[test]
fn only_the_release_s_sources_are_copied_and_each_may_be_deleted() {
    let mounts = json!([{"name": "v", "mountPath": "/v"}]);
    let (set, notes) = with_mounts(
        mounts.clone(),
        json!([{"name": "render", "command": ["render"], "volumeMounts": mounts}]),
    );
    let mut sources = volume()["projected"]["sources"].take();
    sources[0]["configMap"]["optional"] = json!(true);
    sources[2]["secret"]["optional"] = json!(true);
    let part = |at: usize| json!({"name": format!("nodebaton-part-0-{at}"), "projected": {"defaultMode": 288, "sources": [sources[at]]}});
    let [before, parts @ .., _] = last::<5>(&pod(&set)["volumes"]);
    assert_eq!(*parts, [0, 1, 2].map(part));
    assert_ne!(before["name"], "v");
    assert!(!notes.contains("cannot"), "{notes}");

    let inits = pod(&set)["initContainers"].as_array().unwrap();
    for container in inits.iter().chain([&pod(&set)["containers"][0]]) {
        let words = container["command"].as_array().unwrap().iter();
        let places = words.filter_map(|it| it.as_str()?.split_once("=/nodebaton/secret/v/"));
        assert_eq!(
            Vec::from_iter(places.filter(|it| it.1.len() == 1)),
            [
                ("--config", "0"),
                ("--part", "0"),
                ("--part", "1"),
                ("--config", "2"),
                ("--part", "2")
            ]
        );
        assert_eq!(required(container), ["configmap/c=", "secret/s[b]=auth/b"]);
    }
    assert_eq!(
        last::<1>(&inits[1]["volumeMounts"])[0]["subPath"],
        "v/views/render"
    );
}

#[test]
fn a_sub_path_is_live_if_only_an_outside_source_can_have_it() {
    let mounts = json!([
        {"name": "v", "mountPath": "/1", "subPath": "tls.crt"},
        {"name": "v", "mountPath": "/2", "subPath": "a"},
        {"name": "v", "mountPath": "/3", "subPath": "auth"},
        {"name": "v", "mountPath": "/4", "subPathExpr": "$(NODE)"},
    ]);
    let (set, _) = with_mounts(mounts, json!([{"name": "other"}]));
    assert_eq!(
        *last(&pod(&set)["containers"][0]["volumeMounts"]),
        [
            json!({"name": "nodebaton-part-0-1", "mountPath": "/1", "subPath": "tls.crt"}),
            json!({"name": "nodebaton-secret", "mountPath": "/2", "subPath": "v/boot/a", "readOnly": true}),
            json!({"name": "nodebaton-secret", "mountPath": "/3", "subPath": "v/boot/auth", "readOnly": true}),
            json!({"name": "nodebaton-secret", "mountPath": "/4", "subPathExpr": "v/boot/$(NODE)", "readOnly": true}),
        ]
    );
}

#[test]
fn a_skipped_container_keeps_the_whole_volume() {
    let mounts = json!([{"name": "v", "mountPath": "/v"}]);
    let reader = json!({"name": "reader", "restartPolicy": "Always", "volumeMounts": mounts});
    let original = annotated(
        web(
            json!({"volumeMounts": mounts}),
            json!({"initContainers": [reader], "volumes": [volume()]}),
        ),
        &[("reader.nodebaton.io/skip", "true")],
    );
    let output = run(&[], list(&[&original, &objects()[0]]).to_string());
    assert!(
        output
            .stderr
            .contains("cannot start again without configmap/c;")
    );
    let set = output.json()["items"][0].take();
    assert_eq!(last::<4>(&pod(&set)["volumes"])[0], volume());
    assert_eq!(pod(&set)["initContainers"][1], reader);
    assert_eq!(remove(&set), original);
}

#[test]
fn an_edit_of_a_part_outlasts_the_removal() {
    let (set, _) = with_mounts(
        json!([{"name": "v", "mountPath": "/v"}]),
        json!([{"name": "other"}]),
    );
    let edited = |it: &Value| -> Value {
        serde_json::from_str(&it.to_string().replace("outside", "another")).unwrap()
    };
    assert_eq!(pod(&remove(&edited(&set)))["volumes"][0], edited(&volume()));
}
