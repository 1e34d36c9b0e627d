//! Makes the shim save the environment variables that come from ConfigMaps and Secrets, so that a
//! rollback can restore them.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{
    checksum::{Checksums, present},
    expansion::escape,
    findings::Findings,
    host_disk::HostDisk,
    model::{Container, Pod, Variable},
    names::POD_IP_VARIABLE,
    optional_references::References,
    options::Options,
};

pub(crate) const VOLUME: &str = "nodebaton-env";
const DIRECTORY: &str = "/nodebaton/env";

/// The objects in the checksum that the container takes variables from, as `KIND/NAME`.
fn sources(container: &Container, checksums: &Checksums) -> Vec<String> {
    let keys = container.env.iter().flat_map(key_source);
    let whole = (container.env_from.iter())
        .flat_map(|it| present(&it.config_map_ref, &it.secret_ref))
        .map(|(kind, it)| format!("{kind}/{}", it.name));
    let all = BTreeSet::from_iter(keys.chain(whole));
    all.intersection(&checksums.covered).cloned().collect()
}

fn key_source(Variable { value_from, .. }: &Variable) -> impl Iterator<Item = String> {
    present(&value_from.config_map_key_ref, &value_from.secret_key_ref)
        .map(|(kind, it)| format!("{kind}/{}", it.name))
}

/// The init containers whose variables are kept. They run again after a reboot.
pub(crate) fn init_containers<'a>(
    pod: &'a Pod,
    options: Options,
    checksums: &Checksums,
    findings: &mut Findings,
) -> Vec<&'a Container> {
    let mut kept = Vec::new();
    for container in pod.run_once() {
        let (name, ids) = (&container.name, sources(container, checksums).join(", "));
        if ids.is_empty() {
            continue;
        }
        match options.of_container(name).own("skip") {
            Some("true") => findings.note(format!(
                "init container {name} reads its variables from {ids} anew after a reboot, and a rollback cannot undo that"
            )),
            _ => kept.push(container),
        }
    }
    kept
}

/// The shim's flags, if it has anything to keep.
pub(crate) fn flags(
    container: &Container,
    checksums: &Checksums,
    optional: &mut References,
) -> Option<Vec<String>> {
    let entries =
        Some(checksums.entries(&sources(container, checksums))).filter(|it| !it.is_empty())?;
    let mut flags = vec![
        format!("--env={DIRECTORY}/kept"),
        format!("--checksum={DIRECTORY}/kept={}", escape(&entries)),
        format!("--env-live={POD_IP_VARIABLE}"),
    ];
    flags.extend(optional.add_variables(container, &format!("{DIRECTORY}/kept"), checksums));
    let is_live = |it: &&Variable| {
        let source = &it.value_from;
        source.field_ref.field_path.starts_with("status.")
            || key_source(it).any(|id| !checksums.covered.contains(&id))
    };
    let live = container.env.iter().filter(is_live);
    flags.extend(live.map(|it| format!("--env-live={}", escape(&it.name))));
    Some(flags)
}

/// No container sees another's variables.
pub(crate) fn mounts(container: &str, disk: &HostDisk) -> [Value; 2] {
    [
        json!({"name": VOLUME, "mountPath": DIRECTORY, "subPath": container}),
        disk_mount(container, disk, &format!("{DIRECTORY}/disk")),
    ]
}

/// The flag and the mount with which the init container opens the container's part of the disk to its user.
pub(crate) fn for_installer(container: &str, disk: &HostDisk) -> (String, Value) {
    let at = format!("{DIRECTORY}/{container}");
    (format!("--env-disk={at}"), disk_mount(container, disk, &at))
}

/// No volume has a dot in its name.
fn disk_mount(container: &str, disk: &HostDisk, at: &str) -> Value {
    disk.mount(&format!("{container}.env"), at)
}
