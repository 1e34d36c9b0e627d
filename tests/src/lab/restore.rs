//! Undoing a test, however it ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use nodebaton_proto::names;
use serde_json::{Map, Value, json};

use super::{AGENT_NAMESPACE, Bmc, Lab, NODES, agents::helm, has_condition, nodes};
use crate::wait;

pub(super) const BOOT_LIMIT: Duration = Duration::from_secs(180);

/// The state that an exclusive test found, and notes on what it has changed since.
pub(super) struct Before {
    nodes: Vec<Value>,
    pub(super) power_changes: BTreeMap<&'static str, usize>,
    pub(super) chart_changed: AtomicBool,
    /// Nodes whose agent may be frozen, or in the kubelet's back-off.
    pub(super) signalled: Mutex<BTreeSet<String>>,
    chart_revision: String,
}

impl Before {
    pub(super) fn read(lab: &Lab) -> Self {
        let release = helm(&["get", "metadata", "nodebaton", "--output=json"]);
        Self {
            nodes: lab.list(&["nodes"]),
            power_changes: (NODES.map(|node| (node, nodes::whole_bmc_record(node).len()))).into(),
            chart_changed: AtomicBool::new(false),
            signalled: Mutex::default(),
            chart_revision: serde_json::from_str::<Value>(&release).unwrap()["revision"]
                .to_string(),
        }
    }
}

impl Lab {
    pub(super) fn restore(&self) {
        if let Some(before) = &self.before {
            self.restore_cluster(before);
        }
        if let Some(namespace) = self.namespace.get() {
            // Deleting the namespace alone would leave its pods running into the next test.
            let owners = "daemonsets,statefulsets,deployments,replicasets,jobs";
            self.kubectl(&["delete", owners, "--all", "--wait=false"]);
            self.kubectl(&["delete", "namespace", namespace, "--wait=false"]);
            self.kubectl(&[
                "delete",
                "pods",
                "--all",
                "--grace-period=1",
                "--timeout=120s",
            ]);
        }
    }

    fn restore_cluster(&self, before: &Before) {
        // Jobs are cancelled first, or one might use a mended BMC.
        self.delete_from_agent_namespace(&["fencejobs", "--all", "--wait=false"]);
        for node in NODES {
            self.plug(node);
            self.bmc(node, Bmc::Ok);
            self.power_on(node);
        }
        let signalled = before.signalled.lock().unwrap().clone();
        for node in signalled {
            self.replace_signalled_agent(&node);
        }
        self.wait_for_jobs_to_go();
        self.delete_from_agent_namespace(&["fencepolicies", "--all"]);
        self.delete_from_agent_namespace(&["secrets", "--field-selector=type=Opaque"]);
        for node in &before.nodes {
            self.restore_node(node);
        }
        if before.chart_changed.load(Ordering::Relaxed) {
            helm(&["rollback", "nodebaton", &before.chart_revision]);
        }
        self.wait_for_agents();
    }

    fn delete_from_agent_namespace(&self, what: &[&str]) {
        self.kubectl(&[&["delete", "--namespace", AGENT_NAMESPACE], what].concat());
    }

    /// A new pod is neither frozen nor backing off.
    fn replace_signalled_agent(&self, node: &str) {
        let on_node = format!("--field-selector=spec.nodeName={node}");
        self.delete_from_agent_namespace(&["pods", &on_node, "--grace-period=1", "--timeout=180s"]);
    }

    /// The agents finish cancelling a job, which may still switch a node, before they let it go.
    fn wait_for_jobs_to_go(&self) {
        wait::for_value_within(BOOT_LIMIT, "the deleted fence jobs to go", || {
            let jobs = self.list(&["fencejobs", "--namespace", AGENT_NAMESPACE]);
            jobs.is_empty().then_some(())
        });
    }

    fn restore_node(&self, before: &Value) {
        let name = before["metadata"]["name"].as_str().unwrap();
        self.power_on(name);
        // The Node may still describe the last boot.
        let now = wait::for_value_within(BOOT_LIMIT, &format!("{name} to be Ready"), || {
            let boot_id = self.try_on_node(name, &["cat", "/proc/sys/kernel/random/boot_id"]);
            let node = self.get(&["node", name]);
            let booted = node["status"]["nodeInfo"]["bootID"] == boot_id.ok()?;
            (booted && has_condition(&node, "Ready")).then_some(node)
        });
        let added = now["metadata"]["labels"].as_object().unwrap().keys();
        let mut labels: Map<_, _> = added.map(|key| (key.clone(), Value::Null)).collect();
        labels.extend(before["metadata"]["labels"].as_object().unwrap().clone());
        let patch = json!({
            "metadata": {"labels": labels, "annotations": {names::PAUSE_HANDOFFS: null}},
            "spec": {"taints": null, "unschedulable": null},
        });
        self.kubectl(&[
            "patch",
            "node",
            name,
            "--type=merge",
            "-p",
            &patch.to_string(),
        ]);
    }
}
