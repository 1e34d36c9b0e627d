//! Mounts ConfigMaps and Secrets through a copy, so that a rollback starts the old daemon with its old
//! configuration although the kubelet has updated the volume.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use nodebaton_core::names::{COPIES_VOLUME, copy_key_name, marker_name};
use serde_json::{Value, json};

use crate::{
    checksum::{Checksums, sources, volume_ids},
    expansion::escape,
    findings::Findings,
    host_disk::HostDisk,
    image::Images,
    json_path::{self, items_mut},
    model::{Container, DaemonSet, Volume, top_level},
    optional::{self, References},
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

/// What a pod keeps of its configuration.
pub(crate) struct Copies {
    snapshots: Vec<Snapshot>,
    /// The flags of each container that keeps its variables.
    variables: BTreeMap<String, Vec<String>>,
    /// Of those, the init containers that have no command of their own, with their image's.
    pub entrypoints: BTreeMap<String, Vec<String>>,
    pub optional: References,
    disk: HostDisk,
}

/// A volume of which the init container makes a copy.
struct Snapshot {
    volume: String,
    /// Its sources' part of the checksum.
    checksum: String,
    has_secret: bool,
    /// Top-level entries that are linked and not copied, since they change with no rollout.
    live: BTreeSet<String>,
    /// The flags that name the objects which the kubelet no longer requires.
    required: Vec<String>,
}

impl Snapshot {
    fn store(&self) -> &'static str {
        if self.has_secret { IN_MEMORY } else { ON_DISK }
    }

    fn directory(&self) -> String {
        format!("{}/{}", mount_path(self.store()), self.volume)
    }

    /// Whether a mount cannot show the copy. The kubelet would resolve the link to a live entry on the
    /// host, where it leads nowhere.
    fn excludes(&self, sub_path: &str, is_expression: bool, is_unit: bool) -> bool {
        self.live.contains(top_level(sub_path))
            || ((is_expression || (!is_unit && sub_path.is_empty())) && !self.live.is_empty())
    }

    fn flags(&self) -> impl Iterator<Item = String> {
        let (directory, checksum) = (self.directory(), escape(&self.checksum));
        [
            format!("--config={directory}"),
            format!("--checksum={directory}={checksum}"),
        ]
        .into_iter()
        .chain(self.required.clone())
    }

    fn live_mount(&self) -> Value {
        let at = format!("{}/live", self.directory());
        json!({"name": self.volume, "mountPath": at, "readOnly": true})
    }
}

fn mount_path(store: &str) -> String {
    format!("/{}", store.replace('-', "/"))
}

pub(crate) fn plan(
    set: &DaemonSet,
    units: &[Unit],
    checksums: &Checksums,
    earlier: &optional::Record,
    disk: HostDisk,
    images: &mut Images,
    findings: &mut Findings,
) -> Copies {
    let (pod, options) = (&set.spec.template.spec, Options::of_pod(set));
    let wrapped = Vec::from_iter(pod.long_running().filter(|it| unit::is_wrapped(it, units)));
    let mut snapshots = Vec::new();
    for volume in &pod.volumes {
        let parts = || [volume].into_iter().chain(&volume.projected.sources);
        let ids = volume_ids(volume);
        let readers = wrapped.iter().copied().chain(pod.run_once());
        let mut mounts = readers.flat_map(|it| &it.volume_mounts);
        if !mounts.any(|it| it.name == volume.name)
            || !ids.iter().any(|id| checksums.filled.contains(id))
        {
            continue;
        }
        match Option::<Vec<_>>::from_iter(volume.projected.sources.iter().map(|it| live_paths(it, checksums))) {
            Some(paths) => snapshots.push(Snapshot {
                volume: volume.name.clone(),
                checksum: checksums.entries(&ids),
                has_secret: parts().any(|it| it.secret.is_some()),
                live: paths.into_iter().flatten().map(|it| top_level(it).into()).collect(),
                required: Vec::new(),
            }),
            None => findings.note(format!(
                "a rollback cannot undo a change of volume {}, since one of its sources is not in the checksum and names no files; give that source items",
                volume.name
            )),
        }
    }
    let mut optional = References::default();
    for volume in &pod.volumes {
        let Some(snapshot) = snapshots.iter_mut().find(|it| it.volume == volume.name) else {
            continue;
        };
        // The kubelet empties an optional volume whose object is deleted, so nothing may read its files from there.
        let is_safe = |container: &Container| {
            let is_unit = unit::is_wrapped(container, units);
            let has_copy = is_unit || pod.run_once().any(|it| it.name == container.name);
            let mut mounts = container
                .volume_mounts
                .iter()
                .filter(|it| it.name == volume.name);
            mounts.all(|it| {
                snapshot.live.contains(top_level(&it.sub_path))
                    || (has_copy
                        && !snapshot.excludes(&it.sub_path, !it.sub_path_expr.is_empty(), is_unit))
            })
        };
        if pod.all_containers().all(is_safe) {
            let (directory, live) = (snapshot.directory(), &snapshot.live);
            snapshot.required = optional.add_volume(volume, &directory, live, checksums, earlier);
        }
    }
    let inits = variables::init_containers(pod, options, checksums, findings);
    let mut entrypoints = BTreeMap::new();
    for container in inits.iter().filter(|it| it.command.is_empty()) {
        let options = options.of_container(&container.name);
        let command = images.init_command(container, pod, options, findings);
        entrypoints.extend(command.map(|it| (container.name.clone(), it)));
    }
    let variables = (wrapped.iter().copied().chain(inits))
        .filter_map(|it| {
            Some((
                it.name.clone(),
                variables::flags(it, checksums, &mut optional)?,
            ))
        })
        .collect();
    Copies {
        snapshots,
        variables,
        entrypoints,
        optional,
        disk,
    }
}

/// The files of a projected source that must stay live. `None` if they cannot be named.
fn live_paths<'a>(source: &'a Volume, checksums: &Checksums) -> Option<Vec<&'a str>> {
    let mut paths = Vec::new();
    for (_, files) in sources(source).filter(|(id, _)| !checksums.covered.contains(id)) {
        files.items.first()?;
        paths.extend(files.items.iter().map(|item| &*item.path));
    }
    for other in source.other.values() {
        let items = other["items"].as_array();
        for item in items.map_or(std::slice::from_ref(other), Vec::as_slice) {
            paths.push(item["path"].as_str()?);
        }
    }
    Some(paths)
}

impl Copies {
    pub(crate) fn volumes(&self) -> Vec<Value> {
        let has_secret = self.snapshots.iter().any(|it| it.has_secret);
        let mut volumes = Vec::new();
        if self.snapshots.iter().any(|it| !it.has_secret) {
            volumes.push(json!({"name": ON_DISK, "emptyDir": {}}));
        }
        if has_secret {
            volumes.push(json!({"name": IN_MEMORY, "emptyDir": {"medium": "Memory"}}));
        }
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

    pub(crate) fn keeps_variables(&self, container: &str) -> bool {
        self.variables.contains_key(container)
    }

    fn stores(&self) -> impl Iterator<Item = &'static str> {
        BTreeSet::from_iter(self.snapshots.iter().map(Snapshot::store)).into_iter()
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
            let directory = snapshot.directory();
            let live = (snapshot.live.iter())
                .map(|it| format!("--config-live={directory}/{}", escape(it)));
            needs.flags.extend(snapshot.flags().chain(live));
            let disk = (self.disk).mount(&snapshot.volume, &format!("{directory}/disk"));
            needs.mounts.extend([snapshot.live_mount(), disk]);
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

/// What [`redirect`] did to a container.
#[derive(Default)]
pub(crate) struct Redirected {
    pub flags: Vec<String>,
    pub mounts: Vec<Value>,
    /// The `readOnly` that each redirected mount had.
    pub read_only: Vec<Value>,
}

/// Points a container's own mounts at the copies. One that is no `unit` is an init container, which
/// runs again after a reboot and must not then read a bad release's files.
pub(crate) fn redirect(container: &mut Value, unit: Option<&str>, copies: &Copies) -> Redirected {
    let snapshots = &copies.snapshots;
    let text = |mount: &Value, key: &str| mount[key].as_str().unwrap_or_default().to_owned();
    let mounts = items_mut(container, "volumeMounts");
    let paths = Vec::from_iter(mounts.iter().map(|it| text(it, "mountPath")));
    let (mut redirected, mut viewed) = (Redirected::default(), BTreeSet::new());
    for (mount, path) in mounts.iter_mut().zip(&paths) {
        let Some(snapshot) = snapshots.iter().find(|it| mount["name"] == *it.volume) else {
            continue;
        };
        let (volume, key) = (&snapshot.volume, sub_path_key(mount));
        let below = text(mount, key);
        if snapshot.excludes(&below, key == "subPathExpr", unit.is_some()) {
            continue;
        }
        mount[key] = match (&*below, unit) {
            ("", Some(unit)) => {
                viewed.insert(volume);
                format!("{volume}/views/{unit}").into()
            }
            ("", None) => format!("{volume}/boot").into(),
            _ => format!("{volume}/boot/{below}").into(),
        };
        mount["name"] = snapshot.store().into();
        // The runtime must be able to make the mount point of a nested mount.
        let is_nested = |it: &String| it != path && Path::new(it).starts_with(path);
        let read_only = (!paths.iter().any(is_nested)).then_some(true);
        let was = json_path::set(mount, &["readOnly"], read_only.into());
        redirected.read_only.push(was);
    }
    for snapshot in snapshots.iter().filter(|it| viewed.contains(&it.volume)) {
        redirected.flags.extend(snapshot.flags());
        // Only its own part of the store, which also has the copies of other containers' Secrets.
        let own = json!({"name": snapshot.store(), "mountPath": snapshot.directory(), "subPath": snapshot.volume});
        redirected.mounts.extend([own, snapshot.live_mount()]);
    }
    if let Some((name, flags)) = copies
        .variables
        .get_key_value(container["name"].as_str().unwrap_or_default())
    {
        redirected.flags.extend_from_slice(flags);
        redirected
            .mounts
            .extend(variables::mounts(name, &copies.disk));
    }
    // Even a unit with no copy of its own stores the key, since it may be the only shim that stays.
    if !redirected.flags.is_empty() || (unit.is_some() && !copies.is_empty()) {
        copies.add_marker_and_key(&mut redirected, true);
    }
    redirected
}

fn sub_path_key(mount: &Value) -> &'static str {
    match mount["subPathExpr"].as_str() {
        None | Some("") => "subPath",
        Some(_) => "subPathExpr",
    }
}

/// The reverse of [`redirect`], which also takes out the mounts that it asked for.
pub(crate) fn restore(container: &mut Value, read_only: Vec<Value>) {
    let Some(Value::Array(mounts)) = container.get_mut("volumeMounts") else {
        return;
    };
    mounts.retain(|mount| {
        let path = Path::new(mount["mountPath"].as_str().unwrap_or_default());
        !VOLUMES.iter().any(|it| path.starts_with(mount_path(it)))
    });
    let ours = (mounts.iter_mut()).filter(|mount| STORES.iter().any(|it| mount["name"] == *it));
    for (mount, read_only) in ours.zip(read_only.into_iter().chain(std::iter::repeat(true.into())))
    {
        let key = sub_path_key(mount);
        let path = json_path::take(mount, &[key]);
        let (volume, rest) = (path.as_str().and_then(|it| it.split_once('/'))).unwrap_or_default();
        mount["name"] = volume.into();
        json_path::set(mount, &[key], rest.strip_prefix("boot/").into());
        json_path::set(mount, &["readOnly"], read_only);
    }
}
