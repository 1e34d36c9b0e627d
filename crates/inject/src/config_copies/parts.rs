//! Splits a projected volume into one volume for each source, and joins those again.
//!
//! The files in a projected volume do not show which source they come from. So a shim could not tell the
//! release's files, which a rollback takes back, from a renewed token, or see that one object has been deleted.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    checksum::{Checksums, sources},
    json_path::{self, containers_mut, items_mut},
    model::Volume,
};

/// How the parts' names begin.
pub(crate) const PREFIX: &str = "nodebaton-part-";

/// By the name of the projected volume.
pub(crate) type Record = BTreeMap<String, Split>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Split {
    /// The volumes, in the order of the sources.
    pub(super) parts: Vec<String>,
    /// The `subPath`s that only one source can have, which is outside the release, with that source's position.
    /// They are mounted from there, so that a container that restarts gets a renewed file.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) live_paths: BTreeMap<String, usize>,
}

impl Split {
    /// `None` if the volume has one source. `number` tells its parts from those of the pod's other volumes.
    pub(super) fn of(
        volume: &Volume,
        number: usize,
        sub_paths: BTreeSet<&str>,
        checksums: &Checksums,
        earlier: &Record,
    ) -> Option<Self> {
        let all = Some(volume.sources()).filter(|it| it.len() > 1)?;
        let only_source = |path: &str| {
            let was_live =
                (earlier.get(&volume.name)).is_some_and(|it| it.live_paths.contains_key(path));
            let may_have = |at: &usize| match paths(&all[*at], checksums) {
                Some(paths) => paths.iter().any(|it| overlap(it, path)),
                // An object of the release that this input lacks is as it was.
                None => !(was_live && checksums.covers(&all[*at])),
            };
            match Vec::from_iter((0..all.len()).filter(may_have))[..] {
                [at] if !checksums.covers(&all[at]) => Some((path.to_owned(), at)),
                _ => None,
            }
        };
        Some(Self {
            parts: Vec::from_iter((0..all.len()).map(|at| format!("{PREFIX}{number}-{at}"))),
            live_paths: sub_paths.into_iter().filter_map(only_source).collect(),
        })
    }
}

/// The files of a source, unless they cannot be known.
fn paths<'a>(source: &'a Volume, checksums: &'a Checksums) -> Option<Vec<&'a str>> {
    match sources(source).next() {
        Some((id, files)) if files.items.is_empty() => Some(
            checksums
                .keys
                .get(&id)?
                .iter()
                .map(String::as_str)
                .collect(),
        ),
        Some((_, files)) => Some(files.items.iter().map(|it| &*it.path).collect()),
        None => {
            let fields = source.other.values().next()?;
            let items = fields["items"].as_array();
            let items = items.map_or(std::slice::from_ref(fields), Vec::as_slice);
            items.iter().map(|it| it["path"].as_str()).collect()
        }
    }
}

/// Whether one path is the other, or lies in it.
fn overlap(one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(|it| it.split('/').filter(|it| !matches!(*it, "" | ".")));
    one.zip(other).all(|(one, other)| one == other)
}

/// Puts the parts in place of each volume. The volume stays before them if a skipped container still mounts it.
pub(crate) fn split(pod: &mut Value, record: &Record) {
    let mounts = containers_mut(pod).flat_map(|it| items_mut(it, "volumeMounts"));
    let mounted = Vec::from_iter(mounts.map(|it| it["name"].clone()));
    for (name, split) in record {
        let Some((volumes, at)) = find(pod, name) else {
            continue;
        };
        let mut shared = volumes[at]["projected"].clone();
        let sources = Vec::from_iter(
            items_mut(&mut shared, "sources")
                .iter_mut()
                .map(Value::take),
        );
        let parts = split.parts.iter().zip(sources).map(|(part, source)| {
            shared["sources"] = json!([source]);
            json!({"name": part, "projected": shared})
        });
        let stays = mounted.iter().any(|it| it == name);
        volumes.splice(at + usize::from(stays)..at + 1, parts);
    }
}

/// The reverse of [`split`], also for the mounts of live paths. An edit of a part goes into the volume.
pub(crate) fn join(pod: &mut Value, record: &Record) {
    for (name, split) in record {
        let is_part = |it: &Value| split.parts.iter().any(|part| it["name"] == *part);
        for mount in containers_mut(pod).flat_map(|it| items_mut(it, "volumeMounts")) {
            if is_part(mount) {
                mount["name"] = json!(name);
            }
        }
        let volumes = items_mut(pod, "volumes");
        if !volumes.iter().any(|it| it["name"] == *name) {
            let parts = volumes.iter_mut().filter(|it| is_part(it));
            let parts = parts.filter_map(|it| it.get_mut("projected"));
            let sources = Value::from_iter(parts.flat_map(|it| items_mut(it, "sources").to_vec()));
            if let Some(first) = volumes.iter_mut().find(|it| is_part(it)) {
                first["name"] = json!(name);
                json_path::set(first, &["projected", "sources"], sources);
            }
        }
        json_path::remove_items(pod, "volumes", is_part);
    }
}

fn find<'a>(pod: &'a mut Value, name: &str) -> Option<(&'a mut Vec<Value>, usize)> {
    let volumes = pod.get_mut("volumes")?.as_array_mut()?;
    let at = volumes.iter().position(|it| it["name"] == name)?;
    Some((volumes, at))
}
