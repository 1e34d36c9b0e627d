//! The key under which a pod keeps its copies of the configuration on the node's disk.
//!
//! The init container makes it, so no copy waits for the DaemonSet's key, which needs a leader. It lies
//! in memory, and goes to the disk under the DaemonSet's key as soon as any shim of the pod has that.
//! The node never stores the DaemonSet's key: the pod mounts it from the API server, into memory.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::{encrypted, marker::Marker, volume::DISK};

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot keep the key in --key {0:?}, so the copies of the configuration will not outlast a reboot: {1}"
)]
pub(crate) struct KeyError(PathBuf, io::Error);

#[derive(Clone)]
pub(crate) struct PodKey {
    /// It has the directories `memory` and `disk`.
    pub(crate) dir: PathBuf,
    pub(crate) marker: Marker,
}

impl PodKey {
    pub(crate) fn read(&self) -> Option<Vec<u8>> {
        fs::read(self.file()).ok()
    }

    /// Brings back the key that the pod had before a reboot, or makes one.
    pub(crate) fn prepare(&self) -> Result<(), KeyError> {
        if self.read().is_none() {
            let key = self.stored().map_or_else(|| encrypted::random(32), Ok);
            key.and_then(|key| write_readable(&self.file(), &key))
                .map_err(|error| KeyError(self.dir.clone(), error))?;
        }
        self.store()
    }

    /// Does nothing if the disk has it, or while the DaemonSet has no key.
    pub(crate) fn store(&self) -> Result<(), KeyError> {
        match self.marker.key().zip(self.read()) {
            Some((outer, own)) if self.stored().as_ref() != Some(&own) => {
                encrypted::write(&self.disk(), &outer, own)
                    .map_err(|error| KeyError(self.dir.clone(), error))
            }
            _ => Ok(()),
        }
    }

    fn stored(&self) -> Option<Vec<u8>> {
        encrypted::read(&self.disk(), &self.marker.key()?)
    }

    fn file(&self) -> PathBuf {
        self.dir.join("memory/key")
    }

    pub(crate) fn disk(&self) -> PathBuf {
        self.dir.join(DISK)
    }
}

/// The pod's containers may run as any user.
fn write_readable(file: &Path, bytes: &[u8]) -> io::Result<()> {
    let partial = file.with_extension("partial");
    fs::write(&partial, bytes)?;
    fs::set_permissions(&partial, Permissions::from_mode(0o644))?;
    fs::rename(partial, file)
}
