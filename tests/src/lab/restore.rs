//! Undoing a test, however it ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use nodebaton_core::fence::heartbeat::roster;
use nodebaton_proto::names;
use serde_json::{Map, Value, json};

use super::{
    AGENT_NAMESPACE, Bmc, Lab, Watchdog, agents::helm, api_server::in_hub, has_condition, nodes,
};
use crate::wait;

pub(super) const BOOT_LIMIT: Duration = Duration::from_secs(180);

/// The state that an exclusive test found, and notes on what it has changed since.
pub(super) struct Before {
    nodes: Vec<Value>,
    pub(super) power_changes: BTreeMap<&'static str, usize>,
    pub(super) resets: BTreeMap<&'static str, usize>,
    pub(super) reboots: BTreeMap<&'static str, usize>,
    /// Nodes whose cable, BMC or watchdog was touched.
    pub(super) rewired: Mutex<BTreeSet<String>>,
    /// Nodes whose agent may be frozen, or in the kubelet's back-off.
    pub(super) signalled: Mutex<BTreeSet<String>>,
    /// Nodes whose etcd member was stopped.
    pub(super) stopped_etcd: Mutex<BTreeSet<String>>,
    /// Whether connections were steered to one API server.
    pub(super) pinned: AtomicBool,
    /// Noted before the first change of the chart's values.
    pub(super) chart_revision: OnceLock<String>,
    /// Noted before the first attempt to uninstall the chart, which may leave no revision to go back to.
    pub(super) chart_values: OnceLock<String>,
}

impl Before {
    pub(super) fn read(lab: &Lab) -> Self {
        Self {
            nodes: lab.list(&["nodes"]),
            power_changes: (lab.nodes().iter())
                .map(|&node| (node, nodes::whole_bmc_record(node).len()))
                .collect(),
            resets: (lab.nodes().iter())
                .map(|&node| (node, nodes::all_resets(node)))
                .collect(),
            reboots: (lab.nodes().iter())
                .map(|&node| (node, nodes::all_reboots(node)))
                .collect(),
            rewired: Mutex::default(),
            signalled: Mutex::default(),
            stopped_etcd: Mutex::default(),
            pinned: AtomicBool::new(false),
            chart_revision: OnceLock::new(),
            chart_values: OnceLock::new(),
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
        // A hung node counts as on. Once it is off, it is started with the others that are.
        for node in self.nodes().iter().filter(|node| nodes::is_hung(node)) {
            self.power_off(node);
        }
        self.stop_abandoned_watchdogs();
        if self.is_stacked() {
            self.restore_quorum(before);
        }
        self.start_api_server();
        self.end_automatic_fencing();
        if let Some(values) = before.chart_values.get() {
            self.reinstall_chart(values);
        }
        self.end_maintenances();
        // Jobs are cancelled first, or one might use a mended BMC.
        self.delete_any("fencejobs", AGENT_NAMESPACE, "--wait=false");
        let rewired = before.rewired.lock().unwrap().clone();
        for node in rewired {
            self.plug(&node);
            self.bmc(&node, Bmc::Ok);
            self.watchdog(&node, Watchdog::Ok);
            self.change_node("reboot", &node, "ok");
            if self.is_on(&node) {
                self.cancel_shutdown(&node);
            }
        }
        self.power_all_on();
        for node in &before.nodes {
            self.restore_labels(node);
        }
        let signalled = before.signalled.lock().unwrap().clone();
        for node in signalled {
            self.replace_signalled_agent(&node);
        }
        self.wait_for_jobs_to_go();
        self.power_all_on();
        if self.is_stacked() {
            in_hub("await_stacked_control_plane");
        }
        // Every kind of ours is in this category.
        self.delete_from_agent_namespace(&["nodebaton", "--all", "--timeout=180s"]);
        self.delete_from_agent_namespace(&["secrets", "--field-selector=type=Opaque"]);
        for node in &before.nodes {
            self.restore_node(node);
        }
        self.forget_history();
        if let (Some(revision), None) = (before.chart_revision.get(), before.chart_values.get()) {
            helm(&["rollback", "nodebaton", revision]);
        }
        self.wait_for_agents();
        // An agent that was replaced meanwhile may have left one.
        self.stop_abandoned_watchdogs();
    }

    /// One that runs with nobody to feed it would reset its node during a later test.
    fn stop_abandoned_watchdogs(&self) {
        for node in self.nodes() {
            if self.watchdog_is_running(node) {
                self.watchdog(node, Watchdog::Ok);
            }
        }
    }

    /// Comes first, because every other step needs the API.
    fn restore_quorum(&self, before: &Before) {
        if before.pinned.load(Ordering::Relaxed) {
            self.unpin_api_server();
        }
        for node in before.stopped_etcd.lock().unwrap().iter() {
            self.start_etcd(node);
        }
        for &node in self.trusted_nodes() {
            if before.rewired.lock().unwrap().contains(node) {
                self.plug(node);
            }
            if !self.is_on(node) {
                self.power_on(node);
            }
        }
    }

    /// An uninstall may have stopped at any step.
    fn reinstall_chart(&self, values: &str) {
        helm(&["uninstall", "nodebaton", "--no-hooks", "--ignore-not-found"]);
        self.delete_from_agent_namespace(&["job", "nodebaton-uninstall", "--ignore-not-found"]);
        self.forget_history();
        let file = self.directory().join("values.json");
        std::fs::write(&file, values).unwrap();
        let values = format!("--values={}", file.display());
        self.helm_chart(&["install"], &[&values]).unwrap();
    }

    /// The policies themselves stay for now, since a cancelled job may still need its device.
    fn end_automatic_fencing(&self) {
        for policy in self.list(&["fencepolicies", "--namespace", AGENT_NAMESPACE]) {
            if !policy["spec"]["automatic"].is_null() {
                let name = policy["metadata"]["name"].as_str().unwrap();
                let object = ["fencepolicy", name, "--namespace", AGENT_NAMESPACE];
                self.patch(&object, &json!({"spec": {"automatic": null}}));
            }
        }
    }

    fn end_maintenances(&self) {
        // A test may have removed the definition, which reads as an empty list.
        self.delete_any("rebootplans", "default", "--wait");
        self.delete_any("nodemaintenances", "default", "--wait");
    }

    /// What one test has fenced or drained must not count against the next one's limits.
    fn forget_history(&self) {
        let ledger = [
            "configmap",
            "nodebaton-ledger",
            "nodebaton-watchdogs-disarmed",
            "--ignore-not-found",
        ];
        self.delete_from_agent_namespace(&ledger);
        self.delete_any("leases", "medik8s-leases", "--wait");
    }

    fn power_all_on(&self) {
        for node in self.nodes().iter().filter(|node| !self.is_on(node)) {
            self.power_on(node);
        }
    }

    /// Looks first, which costs a hundredth of a start of kubectl.
    fn delete_any(&self, kind: &str, namespace: &str, wait: &str) {
        if !self.list(&[kind, "-n", namespace]).is_empty() {
            self.kubectl(&["delete", kind, "--all", "-n", namespace, wait]);
        }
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

    /// Comes early, because the labels say where trusted agents run, and only those end jobs.
    fn restore_labels(&self, before: &Value) {
        let name = before["metadata"]["name"].as_str().unwrap();
        // A kubelet registers its Node only when it starts.
        if self.get(&["node", name]).is_null() {
            self.restart_kubelet(name);
        }
        let now = wait::for_value_within(BOOT_LIMIT, &format!("{name} to register"), || {
            Some(self.get(&["node", name])).filter(|node| !node.is_null())
        });
        let (now, before) = (&now["metadata"]["labels"], &before["metadata"]["labels"]);
        if now != before {
            let added = now.as_object().unwrap().keys();
            let mut labels: Map<_, _> = added.map(|key| (key.clone(), Value::Null)).collect();
            labels.extend(before.as_object().unwrap().clone());
            self.patch(&["node", name], &json!({"metadata": {"labels": labels}}));
        }
    }

    fn restore_node(&self, before: &Value) {
        let name = before["metadata"]["name"].as_str().unwrap();
        // The Node may still describe the last boot.
        wait::for_value_within(BOOT_LIMIT, &format!("{name} to be Ready"), || {
            let boot_id = self.try_on_node(name, &["cat", "/proc/sys/kernel/random/boot_id"]);
            let node = self.get(&["node", name]);
            let booted = node["status"]["nodeInfo"]["bootID"] == boot_id.ok()?;
            (booted && has_condition(&node, "Ready")).then_some(())
        });
        let now =
            wait::for_value_within(BOOT_LIMIT, &format!("{name} to leave maintenance"), || {
                let node = self.get(&["node", name]);
                let report = &node["metadata"]["annotations"]["nodebaton.io/maintenance"];
                report.is_null().then_some(node)
            });
        let annotations = now["metadata"]["annotations"]
            .as_object()
            .into_iter()
            .flatten();
        let added = annotations.filter(|(key, _)| {
            before["metadata"]["annotations"][key].is_null() && !is_kept_by_its_writer(key)
        });
        let annotations: Map<_, _> = added.map(|(key, _)| (key.clone(), Value::Null)).collect();
        let is_marked = |field| !now["spec"][field].is_null();
        if !annotations.is_empty() || is_marked("taints") || is_marked("unschedulable") {
            let patch = json!({
                "metadata": {"annotations": annotations},
                "spec": {"taints": null, "unschedulable": null},
            });
            self.patch(&["node", name], &patch);
        }
        self.remove_added_conditions(&now, before);
    }

    fn remove_added_conditions(&self, now: &Value, before: &Value) {
        let kinds = |node: &Value| {
            let conditions = node["status"]["conditions"].as_array().unwrap().iter();
            Vec::from_iter(conditions.map(|condition| condition["type"].clone()))
        };
        let mut added = kinds(now);
        added.retain(|kind| !kinds(before).contains(kind));
        if !added.is_empty() {
            let removals = added
                .iter()
                .map(|kind| json!({"type": kind, "$patch": "delete"}));
            let patch = json!({"status": {"conditions": Vec::from_iter(removals)}}).to_string();
            let name = now["metadata"]["name"].as_str().unwrap();
            self.kubectl(&["patch", "node", name, "--subresource=status", "-p", &patch]);
        }
    }
}

fn is_kept_by_its_writer(annotation: &str) -> bool {
    [
        names::AGENT_ANNOTATION,
        names::HANDOFF_ANNOTATION,
        roster::ANNOTATION,
    ]
    .contains(&annotation)
        || annotation.contains("kubernetes.io/")
}
