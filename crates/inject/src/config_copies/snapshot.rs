//! Decides what is copied of one volume, and where the copy lies.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{IN_MEMORY, ON_DISK, Reader, mount_path};
use crate::{
    checksum::{Checksums, sources},
    expansion::escape,
    findings::Findings,
    model::{Volume, top_level},
};

/// A volume of which the init container makes a copy.
pub(super) struct Snapshot {
    pub volume: String,
    /// Its sources' part of the checksum.
    checksum: String,
    pub has_secret: bool,
    /// Top-level entries that are linked and not copied, since they change with no rollout.
    pub live: BTreeSet<String>,
    /// The flags that name the objects which the kubelet no longer requires.
    pub required: Vec<String>,
}

impl Snapshot {
    pub(super) fn of(
        volume: &Volume,
        checksums: &Checksums,
        findings: &mut Findings,
    ) -> Option<Self> {
        let parts = || [volume].into_iter().chain(&volume.projected.sources);
        let ids = Vec::from_iter(parts().flat_map(sources).map(|(id, _)| id));
        ids.iter().find(|id| checksums.filled.contains(*id))?;
        let live = volume
            .projected
            .sources
            .iter()
            .map(|it| live_paths(it, checksums));
        let Some(live) = Option::<Vec<_>>::from_iter(live) else {
            findings.note(format!(
                "a rollback cannot undo a change of volume {}, since one of its sources is not in the checksum and names no files; give that source items",
                volume.name
            ));
            return None;
        };
        Some(Self {
            volume: volume.name.clone(),
            checksum: checksums.entries(&ids),
            has_secret: parts().any(|it| it.secret.is_some()),
            live: live
                .concat()
                .iter()
                .map(|it| top_level(it).into())
                .collect(),
            required: Vec::new(),
        })
    }

    pub(super) fn store(&self) -> &'static str {
        if self.has_secret { IN_MEMORY } else { ON_DISK }
    }

    pub(super) fn directory(&self) -> String {
        format!("{}/{}", mount_path(self.store()), self.volume)
    }

    /// Whether a mount cannot show the copy. The kubelet would resolve the link to a live entry on the
    /// host, where it leads nowhere.
    pub(super) fn excludes(&self, sub_path: &str, is_expression: bool, reader: Reader) -> bool {
        self.live.contains(top_level(sub_path))
            || ((is_expression || (reader == Reader::Once && sub_path.is_empty()))
                && !self.live.is_empty())
    }

    pub(super) fn flags(&self) -> impl Iterator<Item = String> {
        let (directory, checksum) = (self.directory(), escape(&self.checksum));
        [
            format!("--config={directory}"),
            format!("--checksum={directory}={checksum}"),
        ]
        .into_iter()
        .chain(self.required.clone())
    }

    pub(super) fn live_mount(&self) -> Value {
        let at = format!("{}/live", self.directory());
        json!({"name": self.volume, "mountPath": at, "readOnly": true})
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
