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
fn a_sub_path_shows_the_copy_only_if_it_can_name_a_file_of_the_release() {
    for (key, path, is_copy) in [
        ("subPath", "tls.crt", false),
        ("subPath", "auth/token", false),
        ("subPathExpr", "$(NODE).crt", false),
        ("subPath", "./a", true),
        ("subPath", "ca.pem", true),
        ("subPath", "auth", true),
        ("subPathExpr", "$(NODE)", true),
        ("subPathExpr", "auth/$(NODE)", true),
    ] {
        let mut mount = json!({"name": "v", "mountPath": "/1", key: path});
        let (_, alone) = with_mounts(json!([mount]), json!([{"name": "other"}]));
        assert!(!alone.contains("cannot"), "{alone}");
        let (set, notes) = with_mounts(
            json!([{"name": "v", "mountPath": "/v"}, mount]),
            json!([{"name": "other"}]),
        );
        if is_copy {
            mount = json!({"name": "nodebaton-secret", "mountPath": "/1", key: format!("v/boot/{path}"), "readOnly": true});
        }
        assert_eq!(*last(&pod(&set)["containers"][0]["volumeMounts"]), [mount]);
        assert_eq!(last::<5>(&pod(&set)["volumes"])[0]["name"] == "v", !is_copy);
        assert_eq!(notes, alone);
    }
}

#[test]
fn a_skipped_container_keeps_the_whole_volume() {
    let mounts = json!([{"name": "v", "mountPath": "/v"}]);
    for reader in [
        json!({"name": "reader", "restartPolicy": "Always", "volumeMounts": mounts}),
        json!({"name": "reader", "volumeMounts": mounts}),
    ] {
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
}

#[test]
fn a_patch_of_a_part_outlasts_the_removal_and_leaves_the_order_of_the_sources() {
    let (mut set, _) = with_mounts(
        json!([{"name": "v", "mountPath": "/v"}]),
        json!([{"name": "other"}]),
    );
    let volumes = set["spec"]["template"]["spec"]["volumes"]
        .as_array_mut()
        .unwrap();
    let patched = volumes.remove(volumes.len() - 3);
    volumes.insert(0, patched);
    let edited = |it: &Value| -> Value {
        serde_json::from_str(&it.to_string().replace("outside", "another")).unwrap()
    };
    assert_eq!(pod(&remove(&edited(&set)))["volumes"][0], edited(&volume()));
}
