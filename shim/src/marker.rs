//! Tells a pod what another release has changed.
//!
//! A pod cannot tell a bad release's ConfigMap or Secret from an edit by hand. So while a rollout is
//! suspended, the leader publishes that release's checksum in a ConfigMap that each pod mounts. Each new pod
//! also leaves its own in the lock directory, for a rollback, which comes before the suspension. The
//! checksum of the present template is published at all times.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use nodebaton_core::handoff::checksum;
use nodebaton_lockdir::directory::{Directory, entry::Entry};

use crate::volume::DATA;

#[derive(Clone)]
pub(crate) struct Marker {
    /// Where the ConfigMaps are mounted.
    pub(crate) dir: Option<PathBuf>,
    /// This pod's own `KIND/NAME=DIGEST` entries, for the sources in question.
    pub(crate) checksum: String,
}

impl Marker {
    /// Whether the sources hold the content of a release that was rolled back.
    pub(crate) fn is_set(&self) -> bool {
        (self.read("checksum")).is_some_and(|bad| checksum::differs(&self.checksum, &bad))
    }

    /// Whether the DaemonSet's present template has changed the sources, for better or worse.
    pub(crate) fn is_superseded(&self) -> bool {
        (self.read("release")).is_some_and(|now| checksum::differs(&self.checksum, &now))
    }

    /// Whether the DaemonSet's present template comes without one of the sources.
    pub(crate) fn is_dropped(&self) -> bool {
        self.read("release").is_some_and(|now| {
            let is_there = |id| checksum::entries(&now).any(|(other, _)| other == id);
            !checksum::entries(&self.checksum).all(|(id, _)| is_there(id))
        })
    }

    /// Whether the sources have no keys in this pod's release, and so look like deleted ones.
    pub(crate) fn has_no_keys(&self) -> bool {
        checksum::entries(&self.checksum).any(|(_, digest)| digest == checksum::EMPTY)
    }

    /// Whether the sources have no content in this pod's release, so that theirs may come from a controller.
    pub(crate) fn is_blank(&self) -> bool {
        checksum::entries(&self.checksum).any(|(_, digest)| checksum::is_blank(digest))
    }

    /// Whether the release of the pod that last started on this node has changed the sources.
    pub(crate) fn is_changed_by_newest_pod(&self, lock_dir: &Path) -> bool {
        let newest = Directory::open(lock_dir).and_then(|it| it.read(&Entry::Checksum));
        newest.is_ok_and(|it| checksum::differs(&self.checksum, &String::from_utf8_lossy(&it)))
    }

    /// The DaemonSet's key, under which its pods store their own.
    pub(crate) fn key(&self) -> Option<Vec<u8>> {
        self.read("key").map(String::into_bytes)
    }

    fn read(&self, name: &str) -> Option<String> {
        // The kubelet makes a new file's own link only after it has announced the update.
        fs::read_to_string(self.dir.as_ref()?.join(DATA).join(name)).ok()
    }
}

/// Writes what [`Marker::is_changed_by_newest_pod`] reads.
pub(crate) fn announce<'a>(
    lock_dir: &Path,
    all: impl Iterator<Item = &'a Marker>,
) -> io::Result<()> {
    let text = Vec::from_iter(all.map(|it| &*it.checksum)).join(",");
    let scratch = Entry::Scratch(nodebaton_lockdir::new_token());
    Directory::open(lock_dir)?.replace(&Entry::Checksum, &scratch, text.as_bytes())
}
