//! Decides what is copied of one volume, and where the copy lies.

use serde_json::{Value, json};

use super::{IN_MEMORY, ON_DISK, Reader, mount_path, parts::Split};
use crate::{
    checksum::{Checksums, sources},
    expansion::escape,
    host_disk::HostDisk,
    model::Volume,
    optional_references::References,
};

/// A volume of which the init container makes a copy.
pub(super) struct Snapshot {
    pub volume: String,
    pub store: &'static str,
    /// `None` if it has one source.
    pub split: Option<Split>,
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

impl Snapshot {
    /// `optional` is `None` if a skipped container reads the volume. The kubelet would empty an optional
    /// volume under it when the object is deleted.
    pub(super) fn new(
        volume: &Volume,
        split: Option<Split>,
        checksums: &Checksums,
        mut optional: Option<&mut References>,
    ) -> Self {
        // The kubelet too keeps a projected volume in memory.
        let in_memory = split.is_some() || volume.sources().iter().any(|it| it.secret.is_some());
        let is_filled = |it| sources(it).any(|(id, _)| checksums.filled.contains(&id));
        let mut snapshot = Self {
            volume: volume.name.clone(),
            store: if in_memory { IN_MEMORY } else { ON_DISK },
            split,
            changes_by_itself: !volume.sources().iter().all(is_filled),
            parts: Vec::new(),
        };
        for (at, source) in volume.sources().iter().enumerate() {
            let (name, directory) = match &snapshot.split {
                Some(split) => (&split.parts[at], format!("{}/{at}", snapshot.directory())),
                None => (&volume.name, snapshot.directory()),
            };
            let mut flags = Vec::new();
            if let Some((id, files)) = sources(source).find(|it| checksums.covered.contains(&it.0))
            {
                let checksum = checksums.entries(std::slice::from_ref(&id));
                flags.push(format!("--config={directory}"));
                flags.push(format!("--checksum={directory}={}", escape(&checksum)));
                flags.extend(checksums.empty_flag(&id));
                if let Some(optional) = &mut optional {
                    flags.extend(optional.add_volume(name, &directory, &id, files, checksums));
                }
            }
            snapshot.parts.push(Part {
                volume: name.clone(),
                directory,
                flags,
            });
        }
        snapshot
    }

    pub(super) fn directory(&self) -> String {
        format!("{}/{}", mount_path(self.store), self.volume)
    }

    /// Whether a mount of the whole volume needs a shim that keeps it up to date.
    pub(super) fn has_view_for(&self, reader: Reader) -> bool {
        reader != Reader::Once || self.changes_by_itself
    }

    pub(super) fn flags(&self) -> impl Iterator<Item = String> {
        self.parts.iter().flat_map(|part| {
            let merge = self
                .split
                .as_ref()
                .map(|_| format!("--part={}", part.directory));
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
