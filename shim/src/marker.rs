//! Reads what the leader publishes for a DaemonSet's pods, in ConfigMaps that each of them mounts.
//!
//! A pod cannot tell a bad release's ConfigMap or Secret from an edit by hand. So while a rollout is
//! suspended, the leader publishes that release's checksum.

use std::{fs, path::PathBuf};

use nodebaton_core::handoff::checksum;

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

    /// The DaemonSet's key, under which its pods store their own.
    pub(crate) fn key(&self) -> Option<Vec<u8>> {
        self.read("key").map(String::into_bytes)
    }

    fn read(&self, name: &str) -> Option<String> {
        // The kubelet makes a new file's own link only after it has announced the update.
        fs::read_to_string(self.dir.as_ref()?.join(DATA).join(name)).ok()
    }
}
