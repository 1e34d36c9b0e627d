//! Records in an annotation what an injection replaced, and undoes an injection from that record.
//!
//! The DaemonSet and its pod template each carry their own part: `kubectl rollout undo` brings back a
//! template alone, and a change outside the template must not roll the pods.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use nodebaton_proto::names::CHECKSUM;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    config_copies::{self, parts, sub_paths},
    image::ImageConfigs,
    json_path, optional_references,
    pod_patch::{self, Choices},
    replaced::{Change, Replaced},
    strategy,
};

const ANNOTATION: &str = "nodebaton.io/original";
const PLACE: [&str; 3] = ["metadata", "annotations", ANNOTATION];
const VERSION: u32 = 1;
/// An object's annotations may have 256 KiB, and `kubectl apply` keeps a copy of this one in another.
const MAX_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Record {
    v: u32,
    fields: Replaced,
    #[serde(flatten)]
    pod: PodRecord,
}

/// What only the pod template's record has.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodRecord {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub containers: BTreeMap<String, Replaced>,
    /// By container, the `readOnly` of the mounts that now show a copy.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub read_only: BTreeMap<String, Vec<Value>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub optional: optional_references::Record,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub parts: parts::Record,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub live_paths: sub_paths::Record,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub images: ImageConfigs,
    /// False if a release that chose no mode injected it first. The first release did not write it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chooses_mode: Option<bool>,
}

pub(crate) fn write_record(object: &mut Value, fields: Replaced, pod: PodRecord) -> Result<()> {
    let v = VERSION;
    let text = serde_json::json!(Record { v, fields, pod }).to_string();
    if text.len() > MAX_BYTES {
        bail!(
            "its probes, hooks and ports have more than {} KiB, too much for the annotation {ANNOTATION}; move long scripts into a ConfigMap",
            MAX_BYTES >> 10
        );
    }
    json_path::set(object, &PLACE, text.into());
    Ok(())
}

/// What is left of an injection that has been undone.
#[derive(Default)]
pub(crate) struct PreviousInjection {
    pub choices: Choices,
    pub checksum: String,
    pub live_paths: sub_paths::Record,
    pub images: ImageConfigs,
    /// Its mode is exclusive unless an option says otherwise, and its sidecars have no shim.
    pub keeps_old_defaults: bool,
    /// The image that it names may have a shim that lacks today's flags.
    pub has_old_shim: bool,
}

/// Undoes an injection, if there is one.
pub(crate) fn restore(set: &mut Value) -> Result<Option<PreviousInjection>> {
    if let Some(mut record) = take_record(set)? {
        if let Some(change) = record.fields.0.get_mut(strategy::ROLLING_UPDATE) {
            let now = &set["spec"]["updateStrategy"]["rollingUpdate"];
            if *now != change.set
                && let Some(was) = strategy::with_edited_surge(&change.was, now)
            {
                *change = Change {
                    was,
                    set: now.clone(),
                };
            }
        }
        record.fields.undo(set);
    }
    let Some(template) = set.pointer_mut("/spec/template") else {
        return Ok(None);
    };
    let Some(mut record) = take_record(template)? else {
        return Ok(None);
    };
    record.fields.undo(template);
    let checksum = json_path::take(template, &["metadata", "annotations", CHECKSUM]);
    let pod = json_path::place(template, &["spec"]);
    for container in json_path::containers_mut(pod) {
        let name = container["name"].as_str().unwrap_or_default().to_owned();
        if let Some(read_only) = record.pod.read_only.remove(&name) {
            config_copies::restore(container, read_only);
        }
        let replaced = record.pod.containers.remove(&name);
        match (pod_patch::unwrap(container), replaced) {
            (true, Some(replaced)) => replaced.undo(container),
            (false, None) => {}
            _ => {
                bail!(
                    "container {name}: its name or the shim's command was changed after it was injected; undo that, and make the change before injecting"
                );
            }
        }
    }
    optional_references::restore(pod, record.pod.optional);
    parts::join(pod, &record.pod.parts);
    Ok(Some(PreviousInjection {
        live_paths: record.pod.live_paths,
        choices: pod_patch::remove_installer(pod),
        images: record.pod.images,
        keeps_old_defaults: record.pod.chooses_mode != Some(true),
        has_old_shim: record.pod.chooses_mode.is_none(),
        checksum: checksum.as_str().unwrap_or_default().into(),
    }))
}

fn take_record(object: &mut Value) -> Result<Option<Record>> {
    match json_path::take(object, &PLACE) {
        Value::Null => Ok(None),
        text => (text.as_str().and_then(|text| serde_json::from_str(text).ok()))
            .filter(|record: &Record| record.v == VERSION)
            .map(Some)
            .with_context(|| format!(
                "annotation {ANNOTATION} is damaged, or from a later release; start from the manifest as it was before it was injected"
            )),
    }
}
