//! Finds the `subPath` mounts that show no file of the release, and so stay on the kubelet's volume.
//!
//! Such a mount cannot follow updates. From the copy it would miss a certificate that a controller delivers
//! or renews after the pod's start, which the kubelet gives to a container when that starts.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use crate::{
    checksum::{Checksums, sources},
    model::Volume,
};

/// By the name of the volume, for a later injection whose input lacks the objects.
pub(crate) type Record = BTreeMap<String, BTreeSet<String>>;

/// Those of `sub_paths` that stay on the volume. A `subPathExpr` counts as one too.
pub(super) fn live<'a>(
    volume: &Volume,
    sub_paths: impl Iterator<Item = &'a str>,
    checksums: &Checksums,
    earlier: &Record,
) -> BTreeSet<String> {
    let is_all_own = volume.sources().iter().all(|it| checksums.has_content(it));
    let stays =
        |it: &&str| !is_all_own && !it.is_empty() && is_live(volume, it, checksums, earlier);
    sub_paths.filter(stays).map(String::from).collect()
}

fn is_live(volume: &Volume, sub_path: &str, checksums: &Checksums, earlier: &Record) -> bool {
    let was_live = (earlier.get(&volume.name)).is_some_and(|it| it.contains(sub_path));
    let all = volume.sources().iter().flat_map(sources);
    let mut own = all.filter(|(id, _)| checksums.covered.contains(id));
    own.all(|(id, files)| match checksums.keys.get(&id) {
        None => was_live,
        Some(keys) if files.items.is_empty() => !keys.iter().any(|it| may_show(sub_path, it)),
        Some(keys) => {
            !(files.items.iter()).any(|it| keys.contains(&it.key) && may_show(sub_path, &it.path))
        }
    })
}

/// Whether it can name the file, or a directory with the file.
fn may_show(sub_path: &str, file: &str) -> bool {
    let [sub_path, file] = [sub_path, file].map(|it| it.trim_start_matches("./"));
    match sub_path.split_once("$(").zip(sub_path.rsplit_once(')')) {
        Some(((start, _), (_, end))) => (Path::new(file).ancestors())
            .filter_map(Path::to_str)
            .any(|it| it.starts_with(start) && it.ends_with(end.trim_end_matches('/'))),
        None => sub_path == "." || Path::new(file).starts_with(sub_path),
    }
}
