//! Points a container's mounts at the copies, and back.

use std::{collections::BTreeSet, path::Path};

use serde_json::{Value, json};

use super::{Copies, Reader, STORES, Shown, VOLUMES, mount_path};
use crate::{
    json_path::{self, items_mut},
    variables,
};

/// What [`redirect`] did to a container.
#[derive(Default)]
pub(crate) struct Redirected {
    pub flags: Vec<String>,
    pub mounts: Vec<Value>,
    /// The `readOnly` that each redirected mount had.
    pub read_only: Vec<Value>,
}

/// Points a container's own mounts at the copies, unless it is skipped.
pub(crate) fn redirect(container: &mut Value, copies: &Copies) -> Option<Redirected> {
    let (name, &reader) = copies.readers.get_key_value(container["name"].as_str()?)?;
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
        mount[key] = match snapshot.shown(&below, Some(reader)) {
            Shown::Live => continue,
            Shown::View => {
                viewed.insert(volume);
                format!("{volume}/views/{name}").into()
            }
            Shown::Boot if below.is_empty() => format!("{volume}/boot").into(),
            Shown::Boot => format!("{volume}/boot/{below}").into(),
        };
        mount["name"] = snapshot.store.into();
        // The runtime must be able to make the mount point of a nested mount.
        let is_nested = |it: &String| it != path && Path::new(it).starts_with(path);
        let read_only = (!paths.iter().any(is_nested)).then_some(true);
        let was = json_path::set(mount, &["readOnly"], read_only.into());
        redirected.read_only.push(was);
    }
    for snapshot in snapshots.iter().filter(|it| viewed.contains(&it.volume)) {
        redirected.flags.extend(snapshot.flags());
        // Only its own part of the store, which also has the copies of other containers' Secrets.
        let own = json!({"name": snapshot.store, "mountPath": snapshot.directory(), "subPath": snapshot.volume});
        redirected.mounts.push(own);
        redirected.mounts.extend(snapshot.live_mounts());
    }
    if reader != Reader::Unit && !viewed.is_empty() {
        redirected.flags.push(format!("--unit={name}"));
        (redirected.flags).extend((reader == Reader::Once).then(|| "--init".into()));
    }
    if let Some(flags) = copies.variables.get(name) {
        redirected.flags.extend_from_slice(flags);
        redirected
            .mounts
            .extend(variables::mounts(name, &copies.disk));
    }
    // Even a unit with no copy of its own stores the key, since it may be the only shim that stays.
    if !redirected.flags.is_empty() || (reader == Reader::Unit && !copies.is_empty()) {
        copies.add_marker_and_key(&mut redirected, true);
    }
    Some(redirected)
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
