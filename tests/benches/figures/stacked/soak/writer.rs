//! A pod on each node that would corrupt its data if it ever ran twice.

use std::{collections::BTreeSet, fs, path::PathBuf, time::Instant};

use nodebaton_tests::{
    fencing::{LONG, Workload},
    lab::{BUSYBOX_IMAGE, Lab},
    wait,
};
use serde_json::json;

use crate::stacked::{FENCE_LIMIT, remove, runs_elsewhere, seconds_until, successor};

/// A StatefulSet's pod that appends its UID to a file on shared storage, five times a second.
pub(super) struct Writer<'a> {
    lab: &'a Lab,
    pub(super) node: &'static str,
    workload: Workload<'a>,
    file: PathBuf,
}

impl<'a> Writer<'a> {
    pub(super) fn start(lab: &'a Lab, node: &'static str, round: usize) -> Self {
        let name = format!("writer-{node}-r{round}");
        let append = format!(r#"while true; do echo "$POD" >>/data/{name}; sleep 0.2; done"#);
        let storage =
            json!({"path": format!("/srv/{}", lab.namespace()), "type": "DirectoryOrCreate"});
        let spec = json!({
            "containers": [{
                "name": "main",
                "image": BUSYBOX_IMAGE,
                "command": ["sh", "-c", append],
                "env": [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}],
            }],
            "terminationGracePeriodSeconds": 1,
            "volumes": [{"name": "data", "hostPath": storage}],
        });
        let writer = Self {
            lab,
            node,
            workload: Workload::start(lab, &name, node, spec),
            file: lab.shared_directory().join(lab.namespace()).join(name),
        };
        wait::until("the first write", || !writer.turns().is_empty());
        writer
    }

    pub(super) fn was_replaced(&self) -> bool {
        self.workload.current_pod()["metadata"]["uid"] != self.workload.first_uid
    }

    /// The seconds until its pod is deleted, or infinity. It returns once the next pod has had the
    /// chance to write beside it.
    pub(super) fn seconds_until_freed(&self, start: Instant) -> f64 {
        let seconds = seconds_until(start, FENCE_LIMIT, || {
            successor(self.lab, &self.workload).is_some()
        });
        if seconds.is_finite() {
            self.wait_for_successor();
        }
        seconds
    }

    /// While the first pod's node is still unplugged, so that its kubelet cannot have stopped it.
    pub(super) fn wait_for_successor(&self) {
        wait::for_value_within(LONG, "the next pod to write", || {
            (runs_elsewhere(self.lab, &self.workload) && self.turns().len() > 1).then_some(())
        });
    }

    /// Whether a pod wrote again after another had begun.
    pub(super) fn had_a_rival(&self) -> bool {
        let turns = self.turns();
        BTreeSet::from_iter(&turns).len() < turns.len()
    }

    pub(super) fn remove(&self) {
        remove(self.lab, &self.workload);
    }

    fn turns(&self) -> Vec<String> {
        let text = fs::read_to_string(&self.file).unwrap_or_default();
        let mut turns = Vec::from_iter(text.lines());
        turns.dedup();
        turns.into_iter().map(Into::into).collect()
    }
}
