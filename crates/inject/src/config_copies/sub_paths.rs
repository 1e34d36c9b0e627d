//! Finds the `subPath` mounts that show a file from outside the release, and so stay on the kubelet's volume.
//!
//! Such a mount cannot follow updates. From the copy it would miss a certificate that a controller delivers
//! or renews after the pod's start, which the kubelet gives to a container when that starts.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use super::Reader;
use crate::{
    checksum::{Checksums, sources},
    findings::Findings,
    model::{Mount, Volume},
};

/// By the name of the volume, for a later injection whose input lacks the objects.
pub(crate) type Record = BTreeMap<String, BTreeSet<String>>;

/// The `subPath`s and `subPathExpr`s of `mounts` that stay on the volume.
pub(super) fn live(
    volume: &Volume,
    mounts: &[(&Mount, Option<Reader>)],
    checksums: &Checksums,
    earlier: &Record,
    findings: &mut Findings,
) -> BTreeSet<String> {
    let (all, mut live) = (volume.sources(), BTreeSet::new());
    let has_content = |source: &&Volume| checksums.has_content(source);
    if all.iter().all(|it| has_content(&it)) {
        return live;
    }
    // An init container that mounts the whole volume may be waiting for a controller to fill an object.
    let may_be_filled = |it: &Volume| !has_content(&it) && sources(it).next().is_some();
    let may_wait = |(mount, reader): &(&Mount, _)| {
        mount.below().is_empty() && matches!(reader, Some(Reader::Once | Reader::SkippedOnce))
    };
    let is_awaited = all.iter().any(may_be_filled) && mounts.iter().any(may_wait);
    let paths = mounts.iter().map(|(mount, _)| mount.below());
    for path in BTreeSet::from_iter(paths.filter(|it| !it.is_empty())) {
        let was_live = (earlier.get(&volume.name)).is_some_and(|it| it.contains(path));
        let has_file = |it: &&Volume| {
            checksums.covers(it) && has_file_at(it, path, checksums).unwrap_or(!was_live)
        };
        let own = Vec::from_iter(all.iter().filter(has_file));
        let is_in_doubt = is_awaited && (path.contains("$(") || !own.iter().any(has_content));
        if own.is_empty() {
            live.insert(path.into());
        } else if is_in_doubt {
            findings.refuse(format!(
                "{path} in volume {} may be a file that a rollback must take back, or one that an init container waits for; mount it from a volume of its own that no init container mounts whole, or name its object in checksum-ignore if a controller fills it",
                volume.name
            ));
        }
    }
    live
}

/// `None` if the source's object is not in the input.
fn has_file_at(source: &Volume, sub_path: &str, checksums: &Checksums) -> Option<bool> {
    let (id, files) = sources(source).next()?;
    let keys = checksums.keys.get(&id)?;
    Some(match files.items.is_empty() {
        true => keys.iter().any(|it| may_show(sub_path, it)),
        false => {
            (files.items.iter()).any(|it| keys.contains(&it.key) && may_show(sub_path, &it.path))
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
