//! The directory on the host in which a pod keeps encrypted copies of its configuration.
//!
//! An `emptyDir` would not do, since the kubelet deletes those in a graceful node shutdown.

use nodebaton_core::names::{COPIES_VOLUME, NAMESPACE_VARIABLE};
use serde_json::{Value, json};

use crate::names::ID_VARIABLE;

/// It has a directory `NAMESPACE/DAEMON_SET/POD_UID` for each pod, which the node's agent deletes after the pod.
const HOST_ROOT: &str = "/var/lib/nodebaton/copies";

pub(crate) struct HostDisk {
    /// `None` if the kubelet fills it in.
    pub namespace: Option<String>,
    pub daemon_set: String,
}

impl HostDisk {
    pub(crate) fn volume(&self) -> Value {
        let path = match &self.namespace {
            Some(namespace) => format!("{HOST_ROOT}/{namespace}"),
            None => HOST_ROOT.into(),
        };
        json!({"name": COPIES_VOLUME, "hostPath": {"path": path, "type": "DirectoryOrCreate"}})
    }

    /// Mounts one part of the pod's directory, so that no container sees the copies of another's Secrets.
    pub(crate) fn mount(&self, part: &str, at: &str) -> Value {
        self.mount_below(&format!("/$({ID_VARIABLE})/{part}"), at)
    }

    /// Mounts the directories of all of the DaemonSet's pods.
    pub(crate) fn mount_all(&self, at: &str) -> Value {
        self.mount_below("", at)
    }

    fn mount_below(&self, below: &str, at: &str) -> Value {
        let path = match self.namespace {
            Some(_) => format!("{}{below}", self.daemon_set),
            None => format!("$({NAMESPACE_VARIABLE})/{}{below}", self.daemon_set),
        };
        json!({"name": COPIES_VOLUME, "mountPath": at, "subPathExpr": path})
    }
}
