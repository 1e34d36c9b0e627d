//! Mounts ConfigMaps and Secrets through a copy, so that a rollback starts the old daemon with its old
//! configuration although the kubelet has updated the volume.

mod mounts;
pub(crate) mod parts;
mod snapshot;
pub(crate) mod sub_paths;

use std::collections::{BTreeMap, BTreeSet};

use nodebaton_core::names::{COPIES_VOLUME, copy_key_name, marker_name};
use serde_json::{Value, json};

pub(crate) use self::mounts::{Redirected, redirect, restore};
use self::snapshot::{Shown, Snapshot};
use crate::{
    checksum::Checksums,
    findings::Findings,
    host_disk::HostDisk,
    image::Images,
    json_path,
    model::{Container, DaemonSet, Mount, Volume},
    optional_references::References,
    options::Options,
    unit::{self, Unit},
    variables,
};

const ON_DISK: &str = "nodebaton-config";
const IN_MEMORY: &str = "nodebaton-secret";
const STORES: [&str; 2] = [ON_DISK, IN_MEMORY];
const MARKER: &str = "nodebaton-marker";
const KEY: &str = "nodebaton-key";
pub(crate) const VOLUMES: [&str; 6] = [
    ON_DISK,
    IN_MEMORY,
    MARKER,
    KEY,
    variables::VOLUME,
    COPIES_VOLUME,
];

/// How a container that gets the copies is started.
#[derive(Clone, Copy, PartialEq)]
enum Reader {
    Unit,
    /// One that is not handed over.
    Sidecar,
    /// An init container, which runs again after a reboot and must not then read a bad release's files.
    Once,
    /// One of those that must start with no shim.
    SkippedOnce,
}

/// What a pod keeps of its configuration.
pub(crate) struct Copies {
    readers: BTreeMap<String, Reader>,
    snapshots: Vec<Snapshot>,
    pub live_paths: sub_paths::Record,
    /// The flags of each container that keeps its variables.
    variables: BTreeMap<String, Vec<String>>,
    /// The containers that start through `exec` and have no command of their own, with their image's.
    pub entrypoints: BTreeMap<String, Vec<String>>,
    pub optional: References,
    disk: HostDisk,
}

fn mount_path(store: &str) -> String {
    format!("/{}", store.replace('-', "/"))
}

pub(crate) fn plan(
    set: &DaemonSet,
    units: &[Unit],
    checksums: &Checksums,
    earlier: &sub_paths::Record,
    disk: HostDisk,
    images: &mut Images,
    findings: &mut Findings,
) -> Copies {
    let (pod, options) = (&set.spec.template.spec, Options::of_pod(set));
    let reader = |container: &Container| match container {
        it if unit::is_wrapped(it, units) => Some(Reader::Unit),
        it if pod.run_once().any(|once| once.name == it.name) => {
            match options.of_container(&it.name).own("skip") {
                Some("true") => Some(Reader::SkippedOnce),
                _ => Some(Reader::Once),
            }
        }
        it => (options.of_container(&it.name).get("skip").is_none()).then_some(Reader::Sidecar),
    };
    let readers = BTreeMap::from_iter(
        pod.all_containers()
            .filter_map(|it| Some((it.name.clone(), reader(it)?))),
    );
    let (mut snapshots, mut optional) = (Vec::new(), References::new(checksums));
    let mut live_paths = sub_paths::Record::new();
    let has_own_source = |volume: &&Volume| volume.sources().iter().any(|it| checksums.covers(it));
    for volume in pod.volumes.iter().filter(has_own_source) {
        let mounts = Vec::from_iter(pod.all_containers().flat_map(|container| {
            let (own, reader) = (container.volume_mounts.iter(), readers.get(&container.name));
            own.filter(|it| it.name == volume.name)
                .map(move |it| (it, reader.copied()))
        }));
        let live = sub_paths::live(volume, &mounts, checksums, earlier, findings);
        live_paths.extend((!live.is_empty()).then(|| (volume.name.clone(), live.clone())));
        let number = snapshots.len();
        snapshots.extend(Snapshot::of(
            volume,
            number,
            &mounts,
            live,
            checksums,
            &mut optional,
        ));
    }
    let long_running = pod
        .long_running()
        .filter(|it| readers.contains_key(&it.name));
    let variables = (long_running.chain(variables::init_containers(
        pod, options, checksums, findings,
    )))
    .filter_map(|it| {
        Some((
            it.name.clone(),
            variables::flags(it, checksums, &mut optional)?,
        ))
    })
    .collect();
    let mut copies = Copies {
        readers,
        snapshots,
        live_paths,
        variables,
        entrypoints: BTreeMap::new(),
        optional,
        disk,
    };
    for container in pod
        .init_containers
        .iter()
        .filter(|it| it.command.is_empty())
    {
        if copies.needs_exec(container) {
            let command = images.init_command(
                container,
                pod,
                options.of_container(&container.name),
                findings,
            );
            (copies.entrypoints).extend(command.map(|it| (container.name.clone(), it)));
        }
    }
    copies
}

impl Copies {
    pub(crate) fn volumes(&self) -> Vec<Value> {
        let mut volumes = Vec::from_iter(self.stores().map(|store| match store {
            IN_MEMORY => json!({"name": store, "emptyDir": {"medium": "Memory"}}),
            _ => json!({"name": store, "emptyDir": {}}),
        }));
        if !self.variables.is_empty() {
            volumes.push(json!({"name": variables::VOLUME, "emptyDir": {}}));
        }
        if !self.is_empty() {
            let daemon_set = &self.disk.daemon_set;
            let source = |name| json!({"configMap": {"name": name, "optional": true}});
            let sources = [marker_name(daemon_set), copy_key_name(daemon_set)].map(source);
            // The kubelet keeps a projected volume in memory, and a plain ConfigMap on the disk.
            volumes.push(json!({"name": MARKER, "projected": {"sources": sources}}));
            volumes.push(json!({"name": KEY, "emptyDir": {"medium": "Memory"}}));
            volumes.push(self.disk.volume());
        }
        volumes
    }

    fn is_empty(&self) -> bool {
        self.snapshots.is_empty() && self.variables.is_empty()
    }

    /// Whether the container is no unit, but needs the shim for its variables or its views.
    pub(crate) fn needs_exec(&self, container: &Container) -> bool {
        let Some(&reader) = self.readers.get(&container.name) else {
            return false;
        };
        let has_view = |mount: &Mount| {
            let mut own = self.snapshots.iter().filter(|it| it.volume == mount.name);
            own.any(|it| it.shown(mount.below(), Some(reader)) == Shown::View)
        };
        reader != Reader::Unit
            && (self.variables.contains_key(&container.name)
                || container.volume_mounts.iter().any(has_view))
    }

    pub(crate) fn parts(&self) -> parts::Record {
        let split = |it: &Snapshot| Some((it.volume.clone(), it.part_names()?));
        self.snapshots.iter().filter_map(split).collect()
    }

    fn stores(&self) -> impl Iterator<Item = &'static str> {
        BTreeSet::from_iter(self.snapshots.iter().map(|it| it.store)).into_iter()
    }

    /// What the init container needs to make the copies.
    pub(crate) fn installer(&self) -> Redirected {
        let mut needs = Redirected::default();
        if self.is_empty() {
            return needs;
        }
        let mount = |store| json!({"name": store, "mountPath": mount_path(store)});
        needs.mounts.extend(self.stores().map(mount));
        for snapshot in &self.snapshots {
            needs.flags.extend(snapshot.flags());
            needs.mounts.extend(
                snapshot
                    .live_mounts()
                    .chain(snapshot.disk_mounts(&self.disk)),
            );
        }
        for container in self.variables.keys() {
            let (flag, mount) = variables::for_installer(container, &self.disk);
            needs.flags.push(flag);
            needs.mounts.push(mount);
        }
        self.add_marker_and_key(&mut needs, false);
        let all = mount_path(COPIES_VOLUME);
        needs.flags.push(format!("--copies={all}"));
        needs.mounts.push(self.disk.mount_all(&all));
        needs
    }

    fn add_marker_and_key(&self, needs: &mut Redirected, read_only: bool) {
        let (marker, key) = (mount_path(MARKER), mount_path(KEY));
        (needs.flags).extend([format!("--marker={marker}"), format!("--key={key}")]);
        let mut memory = json!({"name": KEY, "mountPath": format!("{key}/memory")});
        json_path::set(&mut memory, &["readOnly"], read_only.then_some(true).into());
        needs.mounts.extend([
            json!({"name": MARKER, "mountPath": marker, "readOnly": true}),
            memory,
            // No volume or container has a dot in its name.
            self.disk.mount("pod.key", &format!("{key}/disk")),
        ]);
    }
}
