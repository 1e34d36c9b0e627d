//! Splits a projected volume into one volume for each source, and joins those again.
//!
//! The files in a projected volume do not show which source they come from. So a shim could not tell the
//! release's files, which a rollback takes back, from a renewed token, or see that one object has been deleted.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::json_path::{self, containers_mut, items_mut};

/// How the parts' names begin.
pub(crate) const PREFIX: &str = "nodebaton-part-";

/// By the name of the projected volume, those of its parts in the order of the sources.
pub(crate) type Record = BTreeMap<String, Vec<String>>;

/// Puts the parts in place of each volume. The volume stays before them if a container still mounts it.
pub(crate) fn split(pod: &mut Value, record: &Record) {
    let mounts = containers_mut(pod).flat_map(|it| items_mut(it, "volumeMounts"));
    let mounted = Vec::from_iter(mounts.map(|it| it["name"].clone()));
    for (name, parts) in record {
        let Some((volumes, at)) = find(pod, name) else {
            continue;
        };
        let mut shared = volumes[at]["projected"].clone();
        let sources = Vec::from_iter(
            items_mut(&mut shared, "sources")
                .iter_mut()
                .map(Value::take),
        );
        let parts = parts.iter().zip(sources).map(|(part, source)| {
            shared["sources"] = json!([source]);
            json!({"name": part, "projected": shared})
        });
        let stays = mounted.iter().any(|it| it == name);
        volumes.splice(at + usize::from(stays)..at + 1, parts);
    }
}

/// The reverse of [`split`]. An edit of a part goes into the volume, unless that has stayed.
pub(crate) fn join(pod: &mut Value, record: &Record) {
    for (name, parts) in record {
        let position = |it: &Value| parts.iter().position(|part| it["name"] == *part);
        let Some(at) = items_mut(pod, "volumes")
            .iter()
            .position(|it| position(it).is_some())
        else {
            continue;
        };
        let mut parts = json_path::remove_items(pod, "volumes", |it| position(it).is_some());
        // A patch may have changed their order.
        parts.sort_by_key(position);
        let sources = parts
            .iter()
            .filter_map(|it| it["projected"]["sources"].as_array());
        let mut whole = json!({"name": name, "projected": parts[0]["projected"]});
        json_path::set(
            &mut whole,
            &["projected", "sources"],
            sources.flatten().cloned().collect(),
        );
        if find(pod, name).is_none() {
            let mut volumes = items_mut(pod, "volumes").to_vec();
            volumes.insert(at, whole);
            json_path::set(pod, &["volumes"], volumes.into());
        }
    }
}

fn find<'a>(pod: &'a mut Value, name: &str) -> Option<(&'a mut Vec<Value>, usize)> {
    let volumes = pod.get_mut("volumes")?.as_array_mut()?;
    let at = volumes.iter().position(|it| it["name"] == name)?;
    Some((volumes, at))
}
