//! Mounts ConfigMaps and Secrets through a copy, so that a rollback starts the old daemon with its old
//! configuration although the kubelet has updated the volume.

use std::{collections::BTreeSet, path::Path};

use serde_json::{Value, json};

use super::{
    checksum::{Stamp, present, sources},
    daemon_set::Findings,
    model::{Container, Pod, Volume},
    tree::{self, items_mut},
    unit::Unit,
};

const ON_DISK: &str = "nodebaton-config";
const IN_MEMORY: &str = "nodebaton-secret";
pub(super) const VOLUMES: [&str; 2] = [ON_DISK, IN_MEMORY];

/// A volume of which the init container makes a copy.
pub(super) struct Snapshot {
    volume: String,
    has_secret: bool,
    /// Top-level entries that are linked and not copied, since they change with no rollout.
    live: BTreeSet<String>,
}

impl Snapshot {
    fn store(&self) -> &'static str {
        if self.has_secret { IN_MEMORY } else { ON_DISK }
    }

    fn directory(&self) -> String {
        format!("{}/{}", mount_path(self.store()), self.volume)
    }
}

fn mount_path(store: &str) -> String {
    format!("/{}", store.replace('-', "/"))
}

pub(super) fn plan(
    pod: &Pod,
    units: &[Unit],
    stamp: &Stamp,
    findings: &mut Findings,
) -> Vec<Snapshot> {
    let wrapped = Vec::from_iter(
        pod.long_running()
            .filter(|it| units.iter().any(|unit| unit.name == it.name)),
    );
    let mut snapshots = Vec::new();
    for volume in &pod.volumes {
        let parts = || [volume].into_iter().chain(&volume.projected.sources);
        let ids = Vec::from_iter(parts().flat_map(sources).map(|(id, _)| id));
        let readers = wrapped
            .iter()
            .copied()
            .chain(pod.init_containers.iter().filter(|it| !it.is_sidecar()));
        let mut mounts = readers.flat_map(|it| &it.volume_mounts);
        if !mounts.any(|it| it.name == volume.name)
            || !ids.iter().any(|id| stamp.filled.contains(id))
        {
            continue;
        }
        match Option::<Vec<_>>::from_iter(volume.projected.sources.iter().map(|it| live_paths(it, stamp))) {
            Some(paths) => snapshots.push(Snapshot {
                volume: volume.name.clone(),
                has_secret: parts().any(|it| it.secret.is_some()),
                live: paths.into_iter().flatten().map(|it| top_level(it).into()).collect(),
            }),
            None => findings.notes.push(format!(
                "a rollback cannot undo a change of volume {}, since one of its sources is not in the checksum and names no files; give that source items",
                volume.name
            )),
        }
    }
    for snapshot in snapshots.iter().filter(|it| it.has_secret) {
        findings.notes.push(format!(
            "the copy of volume {} is kept only in memory, so after a reboot an old pod has the latest Secret; give each version a name of its own",
            snapshot.volume
        ));
    }
    for container in wrapped {
        let ids =
            Vec::from_iter(variable_sources(container).filter(|id| stamp.filled.contains(id)));
        if !ids.is_empty() {
            findings.notes.push(format!(
                "container {}: a rollback keeps its old variables from {}, but a restart of the container reads them anew; give each version a name of its own",
                container.name,
                ids.join(", ")
            ));
        }
    }
    snapshots
}

fn variable_sources(container: &Container) -> impl Iterator<Item = String> {
    let keys = (container.env.iter().map(|it| &it.value_from))
        .flat_map(|it| present(&it.config_map_key_ref, &it.secret_key_ref))
        .map(|(kind, it)| format!("{kind}/{}", it.name));
    let whole = (container.env_from.iter())
        .flat_map(|it| present(&it.config_map_ref, &it.secret_ref))
        .map(|(kind, it)| format!("{kind}/{}", it.name));
    BTreeSet::from_iter(keys.chain(whole)).into_iter()
}

/// The files of a projected source that must stay live. `None` if they cannot be named.
fn live_paths<'a>(source: &'a Volume, stamp: &Stamp) -> Option<Vec<&'a str>> {
    let mut paths = Vec::new();
    for (_, files) in sources(source).filter(|(id, _)| !stamp.covered.contains(id)) {
        files.items.first()?;
        paths.extend(files.items.iter().map(|item| &*item.path));
    }
    for other in source.other.values() {
        let items = other["items"]
            .as_array()
            .map_or(std::slice::from_ref(other), Vec::as_slice);
        paths.extend(Option::<Vec<_>>::from_iter(
            items.iter().map(|it| it["path"].as_str()),
        )?);
    }
    Some(paths)
}

fn top_level(path: &str) -> &str {
    (path.split('/').find(|it| !matches!(*it, "" | "."))).unwrap_or_default()
}

pub(super) fn volumes(snapshots: &[Snapshot]) -> impl Iterator<Item = Value> {
    stores(snapshots.iter()).map(|name| match name {
        IN_MEMORY => json!({"name": name, "emptyDir": {"medium": "Memory"}}),
        _ => json!({"name": name, "emptyDir": {}}),
    })
}

fn stores<'a>(snapshots: impl Iterator<Item = &'a Snapshot>) -> impl Iterator<Item = &'static str> {
    BTreeSet::from_iter(snapshots.map(Snapshot::store)).into_iter()
}

/// The copies, and inside them the real volumes.
pub(super) fn mounts<'a>(snapshots: impl Iterator<Item = &'a Snapshot> + Clone) -> Vec<Value> {
    let stores =
        stores(snapshots.clone()).map(|name| json!({"name": name, "mountPath": mount_path(name)}));
    let live = snapshots.map(
        |it| json!({"name": it.volume, "mountPath": it.directory() + "/live", "readOnly": true}),
    );
    stores.chain(live).collect()
}

pub(super) fn install_flags(snapshots: &[Snapshot]) -> Vec<String> {
    let mut flags = Vec::new();
    for snapshot in snapshots {
        let directory = snapshot.directory();
        flags.push(format!("--config={directory}"));
        let live = snapshot
            .live
            .iter()
            .map(|name| super::expansion::literal(name));
        flags.extend(live.map(|name| format!("--config-live={directory}/{name}")));
    }
    flags
}

/// What [`redirect`] did to a container.
#[derive(Default)]
pub(super) struct Redirected {
    pub(super) flags: Vec<String>,
    pub(super) mounts: Vec<Value>,
    /// The `readOnly` that each redirected mount had.
    pub(super) read_only: Vec<Value>,
}

/// Points a container's own mounts at the copies. One that is no `unit` is an init container, which
/// runs again after a reboot and must then read the same files.
pub(super) fn redirect(
    container: &mut Value,
    unit: Option<&str>,
    snapshots: &[Snapshot],
) -> Redirected {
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
        // The kubelet would resolve the link to a live entry on the host, where it leads nowhere.
        if snapshot.live.contains(top_level(&below))
            || ((key == "subPathExpr" || (unit.is_none() && below.is_empty()))
                && !snapshot.live.is_empty())
        {
            continue;
        }
        mount[key] = match (&*below, unit) {
            ("", Some(unit)) => {
                viewed.insert(volume);
                format!("{volume}/views/{unit}").into()
            }
            ("", None) => format!("{volume}/first").into(),
            _ => format!("{volume}/first/{below}").into(),
        };
        mount["name"] = snapshot.store().into();
        // The runtime must be able to make the mount point of a nested mount.
        let has_nested = paths
            .iter()
            .any(|it| it != path && Path::new(it).starts_with(path));
        (redirected.read_only).push(tree::set(
            mount,
            &["readOnly"],
            (!has_nested).then_some(true).into(),
        ));
    }
    let viewed = snapshots.iter().filter(|it| viewed.contains(&it.volume));
    redirected.mounts = self::mounts(viewed.clone());
    let flag = |it: &Snapshot| {
        format!(
            "--{}={}",
            if it.has_secret { "secret" } else { "config" },
            it.directory()
        )
    };
    redirected.flags = viewed.map(flag).collect();
    redirected
}

fn sub_path_key(mount: &Value) -> &'static str {
    match mount["subPathExpr"].as_str() {
        None | Some("") => "subPath",
        Some(_) => "subPathExpr",
    }
}

/// The reverse of [`redirect`], which also takes out the mounts that it asked for.
pub(super) fn restore(container: &mut Value, read_only: Vec<Value>) {
    let Some(mounts) = container
        .get_mut("volumeMounts")
        .and_then(Value::as_array_mut)
    else {
        return;
    };
    mounts.retain(|mount| {
        let path = Path::new(mount["mountPath"].as_str().unwrap_or_default());
        !VOLUMES
            .iter()
            .any(|store| path.starts_with(mount_path(store)))
    });
    let ours = (mounts.iter_mut()).filter(|mount| VOLUMES.iter().any(|it| mount["name"] == *it));
    for (mount, read_only) in ours.zip(read_only.into_iter().chain(std::iter::repeat(true.into())))
    {
        let key = sub_path_key(mount);
        let path = tree::take(mount, &[key]);
        let (volume, rest) = (path.as_str().and_then(|it| it.split_once('/'))).unwrap_or_default();
        mount["name"] = volume.into();
        tree::set(mount, &[key], rest.strip_prefix("first/").into());
        tree::set(mount, &["readOnly"], read_only);
    }
}
