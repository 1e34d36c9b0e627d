//! Marks as optional the references to ConfigMaps and Secrets that a pod has a copy of.
//!
//! The kubelet starts no pod whose object is missing, and a release may delete one that the old pods need,
//! as happens to kustomize's generated objects. The shim takes over the check, and needs to know for each
//! reference how to see that its object is there.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    checksum::{Checksums, present, sources},
    expansion::escape,
    findings::Findings,
    json_path::{self, items_mut},
    model::{Container, Volume, top_level},
};

/// A missing object sets no variable, but the image may set one of the same name. So each source is read
/// a second time, under a name that begins with this.
const PREFIX: &str = "NODEBATON_SOURCE_";
/// One key that is still there shows that its object is, and the record of an injection has a limit.
const MAX_KEYS: usize = 8;

/// What the record of an injection has on each reference, by its place in the pod.
///
/// A place does not name the object, which kustomize renames after the injection.
pub(crate) type Record = BTreeMap<String, Former>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Former {
    #[serde(skip_serializing_if = "Value::is_null")]
    optional: Value,
    /// For a later injection whose input lacks the object.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    keys: Vec<String>,
}

/// The references of one pod that become optional.
#[derive(Default)]
pub(crate) struct References {
    record: Record,
    /// The second readings: a container's name, the name of its list, and the entry.
    additions: Vec<(String, &'static str, Value)>,
}

impl References {
    /// Returns the shim's flags for the volume that it has at `directory`. The `live` entries are not copied.
    pub(crate) fn add_volume(
        &mut self,
        volume: &Volume,
        directory: &str,
        live: &BTreeSet<String>,
        checksums: &Checksums,
        earlier: &Record,
    ) -> Vec<String> {
        let parts = match &volume.projected.sources[..] {
            [] => std::slice::from_ref(volume),
            parts => parts,
        };
        let all = (parts.iter().enumerate()).filter_map(|(at, it)| Some((at, sources(it).next()?)));
        let paths = BTreeMap::from_iter(all.clone().map(|(at, (id, files))| {
            let paths = match files.items.is_empty() {
                true => checksums.keys.get(&id).cloned().unwrap_or_default(),
                false => files.items.iter().map(|it| it.path.clone()).collect(),
            };
            (at, paths)
        }));
        let mut flags = Vec::new();
        for (at, (id, files)) in all {
            let is_linked = |path: &String| live.contains(top_level(path));
            if files.optional || !checksums.filled.contains(&id) || paths[&at].iter().any(is_linked)
            {
                continue;
            }
            let (place, mut former) = (format!("volumes/{}/{at}", volume.name), Former::default());
            let required = if !files.items.is_empty() {
                let items = files.items.iter();
                Vec::from_iter(items.map(|it| flag(directory, &key_of(&id, &it.key), &it.path)))
            } else if parts.len() == 1 {
                vec![flag(directory, &id, "")]
            } else {
                let is_own =
                    |key: &&String| paths.iter().all(|it| *it.0 == at || !it.1.contains(*key));
                former.keys = match earlier.get(&place) {
                    Some(earlier) if !checksums.keys.contains_key(&id) => earlier.keys.clone(),
                    _ => paths[&at]
                        .iter()
                        .filter(is_own)
                        .take(MAX_KEYS)
                        .cloned()
                        .collect(),
                };
                Vec::from_iter(former.keys.iter().map(|key| flag(directory, &id, key)))
            };
            if !required.is_empty() {
                self.record.insert(place, former);
                flags.extend(required);
            }
        }
        flags
    }

    /// Returns the shim's flags for the container whose variables it keeps in `file`.
    pub(crate) fn add_variables(
        &mut self,
        container: &Container,
        file: &str,
        checksums: &Checksums,
    ) -> Vec<String> {
        let (name, mut flags) = (&container.name, Vec::new());
        let mut add = |place: String, object: &str| {
            let prefix = format!("{PREFIX}{}_", flags.len());
            flags.push(flag(file, object, &prefix));
            self.record.insert(place, Former::default());
            prefix
        };
        for variable in &container.env {
            let from = &variable.value_from;
            for (kind, it) in present(&from.config_map_key_ref, &from.secret_key_ref) {
                let id = format!("{kind}/{}", it.name);
                if !it.optional && checksums.covered.contains(&id) {
                    let prefix = add(
                        format!("{name}/env/{}", variable.name),
                        &key_of(&id, &it.key),
                    );
                    let source = json!({"name": it.name, "key": it.key, "optional": true});
                    let from = json!({field(kind, "KeyRef"): source});
                    let entry = json!({"name": prefix + &variable.name, "valueFrom": from});
                    self.additions.push((name.clone(), "env", entry));
                }
            }
        }
        for (at, from) in container.env_from.iter().enumerate() {
            for (kind, it) in present(&from.config_map_ref, &from.secret_ref) {
                let id = format!("{kind}/{}", it.name);
                if !it.optional && checksums.filled.contains(&id) {
                    let prefix = add(format!("{name}/envFrom/{at}"), &id);
                    let source = json!({"name": it.name, "optional": true});
                    let entry = json!({"prefix": prefix, field(kind, "Ref"): source});
                    self.additions.push((name.clone(), "envFrom", entry));
                }
            }
        }
        flags
    }

    /// Also notes the objects of the release that the kubelet still insists on.
    pub(crate) fn apply(
        &self,
        pod: &mut Value,
        covered: &BTreeSet<String>,
        findings: &mut Findings,
    ) -> Record {
        let (mut record, mut required) = (self.record.clone(), BTreeSet::new());
        visit(
            pod,
            &mut |place, id, reference| match record.get_mut(&place) {
                Some(former) => {
                    former.optional = json_path::set(reference, &["optional"], true.into())
                }
                None if reference["optional"] != true && covered.contains(&id) => {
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
        each_container(pod, |container| {
            for (name, list, entry) in self.additions.iter().rev() {
                if container["name"] == *name {
                    json_path::prepend(container, list, vec![entry.clone()]);
                }
            }
        });
        record
    }
}

/// The reverse of [`References::apply`].
pub(crate) fn restore(pod: &mut Value, record: &Record) {
    each_container(pod, |container| {
        for (list, key) in [("env", "name"), ("envFrom", "prefix")] {
            let is_ours = |it: &Value| it[key].as_str().is_some_and(|it| it.starts_with(PREFIX));
            json_path::remove_items(container, list, is_ours);
        }
    });
    visit(pod, &mut |place, _, reference| {
        if let Some(former) = record.get(&place) {
            json_path::set(reference, &["optional"], former.optional.clone());
        }
    });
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

fn each_container(pod: &mut Value, mut act: impl FnMut(&mut Value)) {
    for list in ["containers", "initContainers"] {
        items_mut(pod, list).iter_mut().for_each(&mut act);
    }
}

/// Gives `act` the place, the object's `KIND/NAME` and the fields of each reference in the pod.
fn visit(pod: &mut Value, act: &mut dyn FnMut(String, String, &mut Value)) {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut offer = |place: String, parent: Option<&mut Value>, suffix: &str| {
        let fields = parent.and_then(Value::as_object_mut).into_iter().flatten();
        for (key, reference) in fields.filter(|it| it.1.is_object()) {
            if let Some(kind @ ("configMap" | "secret")) = key.strip_suffix(suffix) {
                let name = text(reference.get("secretName").unwrap_or(&reference["name"]));
                act(
                    place.clone(),
                    format!("{}/{name}", kind.to_lowercase()),
                    reference,
                );
            }
        }
    };
    for volume in items_mut(pod, "volumes") {
        let name = text(&volume["name"]);
        let parts = match volume["projected"].is_object() {
            true => items_mut(&mut volume["projected"], "sources"),
            false => std::slice::from_mut(volume),
        };
        for (at, part) in parts.iter_mut().enumerate() {
            offer(format!("volumes/{name}/{at}"), Some(part), "");
        }
    }
    each_container(pod, |container| {
        let name = text(&container["name"]);
        for variable in items_mut(container, "env") {
            let place = format!("{name}/env/{}", text(&variable["name"]));
            offer(place, variable.get_mut("valueFrom"), "KeyRef");
        }
        for (at, source) in items_mut(container, "envFrom").iter_mut().enumerate() {
            offer(format!("{name}/envFrom/{at}"), Some(source), "Ref");
        }
    });
}
