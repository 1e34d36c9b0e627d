//! Decides what is copied of one volume, where the copy lies, and which mounts show it.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{IN_MEMORY, ON_DISK, Reader, mount_path, parts};
use crate::{
    checksum::{Checksums, sources},
    expansion::escape,
    host_disk::HostDisk,
    model::{Mount, Volume},
    optional_references::References,
};

/// What a mount shows.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shown {
    /// The kubelet's volume, as with no shim.
    Live,
    /// The files that the container's shim keeps up to date.
    View,
    /// The copy that the init container has made.
    Boot,
}

/// A volume of which the init container makes a copy.
pub(super) struct Snapshot {
    pub volume: String,
    pub store: &'static str,
    live_paths: BTreeSet<String>,
    /// A source may change with no rollout, and an init container may be waiting for that.
    changes_by_itself: bool,
    parts: Vec<Part>,
}

/// One source.
struct Part {
    /// The pod's volume that has it.
    volume: String,
    directory: String,
    /// The shim's flags for its copy. A source from outside the release has none.
    flags: Vec<String>,
}

impl Part {
    /// With no `optional`, the kubelet goes on requiring the object.
    fn add_flags(
        &mut self,
        source: &Volume,
        checksums: &Checksums,
        optional: Option<&mut References>,
    ) {
        let Some((id, files)) = sources(source).find(|_| checksums.covers(source)) else {
            return;
        };
        let Self {
            volume,
            directory,
            flags,
        } = self;
        let checksum = escape(&checksums.entries(std::slice::from_ref(&id)));
        flags.push(format!("--config={directory}"));
        flags.push(format!("--checksum={directory}={checksum}"));
        if let Some(optional) = optional {
            flags.extend(optional.add_volume(volume, directory, &id, files, checksums));
        }
    }
}

impl Snapshot {
    /// `None` if no mount would show the copy. `number` tells its parts from those of the pod's other volumes.
    pub(super) fn of(
        volume: &Volume,
        number: usize,
        mounts: &[(&Mount, Option<Reader>)],
        live_paths: BTreeSet<String>,
        checksums: &Checksums,
        optional: &mut References,
    ) -> Option<Self> {
        let all = volume.sources();
        // The kubelet too keeps a projected volume in memory.
        let in_memory = all.len() > 1 || all[0].secret.is_some();
        let mut snapshot = Self {
            volume: volume.name.clone(),
            store: if in_memory { IN_MEMORY } else { ON_DISK },
            live_paths,
            changes_by_itself: !all.iter().all(|it| checksums.has_content(it)),
            parts: Vec::new(),
        };
        let live = mounts
            .iter()
            .filter(|(mount, reader)| snapshot.shown(mount.below(), *reader) == Shown::Live);
        let live = Vec::from_iter(live.map(|(mount, _)| mount.below()));
        // The kubelet empties an optional volume whose object is deleted, so no mount may need its files there.
        if !live.is_empty() && live.iter().all(|it| snapshot.live_paths.contains(*it)) {
            let unread = (0..all.len()).filter(|at| checksums.has_content(&all[*at]));
            unread.for_each(|at| optional.add_source(&volume.name, at));
        }
        if live.len() == mounts.len() {
            return None;
        }
        for (at, source) in all.iter().enumerate() {
            let mut part = snapshot.part(number, (all.len() > 1).then_some(at));
            let is_only_for_copies = part.volume != volume.name || live.is_empty();
            part.add_flags(source, checksums, is_only_for_copies.then_some(optional));
            snapshot.parts.push(part);
        }
        Some(snapshot)
    }

    /// A volume's only source has no position, since the volume is not split.
    fn part(&self, number: usize, position: Option<usize>) -> Part {
        let (volume, directory) = match position {
            Some(at) => (
                format!("{}{number}-{at}", parts::PREFIX),
                format!("{}/{at}", self.directory()),
            ),
            None => (self.volume.clone(), self.directory()),
        };
        Part {
            volume,
            directory,
            flags: Vec::new(),
        }
    }

    pub(super) fn shown(&self, sub_path: &str, reader: Option<Reader>) -> Shown {
        match reader {
            None => Shown::Live,
            _ if self.live_paths.contains(sub_path) => Shown::Live,
            _ if !sub_path.is_empty() => Shown::Boot,
            Some(Reader::Once | Reader::SkippedOnce) if !self.changes_by_itself => Shown::Boot,
            Some(Reader::SkippedOnce) => Shown::Live,
            Some(_) => Shown::View,
        }
    }

    pub(super) fn directory(&self) -> String {
        format!("{}/{}", mount_path(self.store), self.volume)
    }

    /// `None` if the volume is not split.
    pub(super) fn part_names(&self) -> Option<Vec<String>> {
        (self.parts.len() > 1).then(|| self.parts.iter().map(|it| it.volume.clone()).collect())
    }

    pub(super) fn flags(&self) -> impl Iterator<Item = String> {
        self.parts.iter().flat_map(|part| {
            let merge = (self.parts.len() > 1).then(|| format!("--part={}", part.directory));
            part.flags.iter().cloned().chain(merge)
        })
    }

    pub(super) fn live_mounts(&self) -> impl Iterator<Item = Value> {
        self.parts.iter().map(|part| {
            let at = format!("{}/live", part.directory);
            json!({"name": part.volume, "mountPath": at, "readOnly": true})
        })
    }

    pub(super) fn disk_mounts(&self, disk: &HostDisk) -> impl Iterator<Item = Value> {
        let copied = self.parts.iter().filter(|it| !it.flags.is_empty());
        copied.map(|part| disk.mount(&part.volume, &format!("{}/disk", part.directory)))
    }
}
