//! Marks as optional the references to ConfigMaps and Secrets that a pod has a copy of.
//!
//! The kubelet starts no pod whose object is missing, and a release may delete one that the old pods need,
//! as happens to kustomize's generated objects. The shim takes over the check, and needs to know for each
//! reference how to see that its object is there.

use std::collections::{BTreeMap, BTreeSet};

use nodebaton_core::handoff::checksum::EMPTY;
use serde_json::{Value, json};

use crate::{
    checksum::{Checksums, is_secret, present},
    expansion::escape,
    findings::Findings,
    json_path::{self, containers_mut, items_mut},
    model::{Container, Files},
};

/// A missing object sets no variable, but the image may set one of the same name. So each source is read
/// a second time, under a name that begins with this.
const PREFIX: &str = "NODEBATON_SOURCE_";
const ENV: &str = "env";
const ENV_FROM: &str = "envFrom";

/// By their place in the pod, the `optional` that the references had. A container may read one source twice.
///
/// A place does not name the object, which kustomize renames after the injection.
pub(crate) type Record = BTreeMap<String, Vec<Value>>;

/// The references of one pod that become optional.
pub(crate) struct References {
    /// The objects of the release.
    covered: BTreeSet<String>,
    record: Record,
    /// The second readings: a container's name, the name of its list, and the entry.
    additions: Vec<(String, &'static str, Value)>,
}

impl References {
    pub(crate) fn new(checksums: &Checksums) -> Self {
        Self {
            covered: checksums.covered.clone(),
            record: Record::new(),
            additions: Vec::new(),
        }
    }

    /// Returns the shim's flags for the `volume` that has the object `id` alone, and that it has at `directory`.
    pub(crate) fn add_volume(
        &mut self,
        volume: &str,
        directory: &str,
        id: &str,
        files: &Files,
        checksums: &Checksums,
    ) -> Vec<String> {
        if files.optional {
            return Vec::new();
        }
        self.add_source(volume, 0);
        let items = files.items.iter();
        match files.items.is_empty() {
            false => {
                Vec::from_iter(items.map(|it| flag(directory, &key_of(id, &it.key), &it.path)))
            }
            // A deleted object looks like an emptied one. An empty ConfigMap is more often a place for edits,
            // which must go when they are taken back, and an empty Secret one for a controller's certificate.
            true if checksums.digest(id) != Some(EMPTY) || is_secret(id) => {
                vec![flag(directory, id, "")]
            }
            true => Vec::new(),
        }
    }

    /// For a source whose files no container reads from this volume.
    pub(crate) fn add_source(&mut self, volume: &str, at: usize) {
        self.record
            .insert(format!("volumes/{volume}/{at}"), Vec::new());
    }

    /// Returns the shim's flags for the container whose variables it keeps in `file`.
    pub(crate) fn add_variables(
        &mut self,
        container: &Container,
        file: &str,
        checksums: &Checksums,
    ) -> Vec<String> {
        let keys = container.env.iter().flat_map(|it| {
            let from = &it.value_from;
            present(&from.config_map_key_ref, &from.secret_key_ref)
                .map(|(kind, it)| ((kind, &it.name, Some(&it.key)), it.optional))
        });
        let whole = (container.env_from.iter())
            .flat_map(|it| present(&it.config_map_ref, &it.secret_ref))
            .map(|(kind, it)| ((kind, &it.name, None), it.optional));
        let required = keys.chain(whole).filter(|(_, optional)| !optional);
        let mut flags = Vec::new();
        let sources = BTreeSet::from_iter(required.map(|(source, _)| source));
        let sources = (sources.into_iter())
            .filter(|(kind, name, _)| checksums.covered.contains(&format!("{kind}/{name}")));
        for (at, (kind, name, key)) in sources.enumerate() {
            let (id, prefix) = (format!("{kind}/{name}"), format!("{PREFIX}{at}_"));
            let (object, list, entry) = match key {
                Some(key) => {
                    let from = json!({field(kind, "KeyRef"): {"name": name, "key": key, "optional": true}});
                    (
                        key_of(&id, key),
                        ENV,
                        json!({"name": prefix, "valueFrom": from}),
                    )
                }
                None => {
                    let from = json!({"name": name, "optional": true});
                    (
                        id,
                        ENV_FROM,
                        json!({"prefix": prefix, field(kind, "Ref"): from}),
                    )
                }
            };
            flags.push(flag(file, &object, &prefix));
            (self.record).insert(format!("{}/{prefix}", container.name), Vec::new());
            self.additions.push((container.name.clone(), list, entry));
        }
        flags
    }

    /// Also notes the objects of the release that the kubelet still insists on.
    pub(crate) fn apply(&self, pod: &mut Value, findings: &mut Findings) -> Record {
        for container in containers_mut(pod) {
            for (name, list, entry) in self.additions.iter().rev() {
                if container["name"] == *name {
                    json_path::prepend(container, list, vec![entry.clone()]);
                }
            }
        }
        let (mut record, mut required) = (self.record.clone(), BTreeSet::new());
        visit(
            pod,
            &mut |place, id, reference| match record.get_mut(&place) {
                Some(former) => former.push(json_path::set(reference, &["optional"], true.into())),
                None if reference["optional"] != true && self.covered.contains(&id) => {
                    required.insert(id);
                }
                None => {}
            },
        );
        if !required.is_empty() {
            findings.note(format!(
                "an old pod cannot start again without {}; if a later release drops that, delete it only once the rollout is done",
                Vec::from_iter(required).join(", ")
            ));
        }
        record
    }
}

/// The reverse of [`References::apply`].
pub(crate) fn restore(pod: &mut Value, mut record: Record) {
    visit(pod, &mut |place, _, reference| {
        if let Some(former) = record.get_mut(&place).filter(|it| !it.is_empty()) {
            json_path::set(reference, &["optional"], former.remove(0));
        }
    });
    for container in containers_mut(pod) {
        for list in [ENV, ENV_FROM] {
            json_path::remove_items(container, list, |it| own_prefix(it).is_some());
        }
    }
}

/// If the entry of `env` or `envFrom` is a second reading.
fn own_prefix(entry: &Value) -> Option<&str> {
    let name = entry["name"].as_str().or(entry["prefix"].as_str());
    name.filter(|it| it.starts_with(PREFIX))
}

fn flag(place: &str, object: &str, entry: &str) -> String {
    escape(&format!("--requires={place}={object}={entry}"))
}

fn key_of(id: &str, key: &str) -> String {
    format!("{id}[{key}]")
}

fn field(kind: &str, suffix: &str) -> String {
    format!("{}{suffix}", kind.replace("configmap", "configMap"))
}

/// Gives `act` the place, the object's `KIND/NAME` and the fields of each of the pod's own references.
fn visit(pod: &mut Value, act: &mut dyn FnMut(String, String, &mut Value)) {
    for volume in items_mut(pod, "volumes") {
        let name = volume["name"].as_str().unwrap_or_default().to_owned();
        let parts = match volume["projected"].is_object() {
            true => items_mut(&mut volume["projected"], "sources"),
            false => std::slice::from_mut(volume),
        };
        for (at, part) in parts.iter_mut().enumerate() {
            if let Some((id, fields)) = reference(part) {
                act(format!("volumes/{name}/{at}"), id, fields);
            }
        }
    }
    // A source of variables is known by its second reading, and so keeps its place when others are added.
    for container in containers_mut(pod) {
        let name = container["name"].as_str().unwrap_or_default().to_owned();
        for list in [ENV, ENV_FROM] {
            let (mut places, mut own) = (BTreeMap::new(), Vec::new());
            for entry in items_mut(container, list) {
                let place = own_prefix(entry).map(|it| format!("{name}/{it}"));
                if let Some((id, fields)) = reference(entry) {
                    let source = (id, fields["key"].to_string());
                    match place {
                        Some(place) => drop(places.insert(source, place)),
                        None => own.push((source, fields)),
                    }
                }
            }
            for (source, fields) in own {
                act(
                    places.get(&source).cloned().unwrap_or_default(),
                    source.0,
                    fields,
                );
            }
        }
    }
}

/// The `KIND/NAME` and the fields of the reference in a volume, a projected source, or an entry of `env` or `envFrom`.
fn reference(entry: &mut Value) -> Option<(String, &mut Value)> {
    if entry["valueFrom"].is_object() {
        return reference(&mut entry["valueFrom"]);
    }
    entry.as_object_mut()?.iter_mut().find_map(|(key, fields)| {
        let kind = ["configMap", "secret"]
            .into_iter()
            .find(|it| key.starts_with(it))?;
        let name = fields["name"].as_str().or(fields["secretName"].as_str())?;
        Some((format!("{}/{name}", kind.to_lowercase()), fields))
    })
}
