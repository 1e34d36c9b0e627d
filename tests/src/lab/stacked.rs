//! The parts that only a stacked control plane has.

use super::{Lab, node_address, output, script};

impl Lab {
    /// Kills the node's etcd member, which stays off across boots. The API server beside it runs on, unready.
    #[track_caller]
    pub fn stop_etcd(&self, node: &str) {
        (self.assert_exclusive().stopped_etcd.lock().unwrap()).insert(node.into());
        output(script().args(["etcd", node, "off"]));
    }

    /// Returns before the member is healthy.
    #[track_caller]
    pub fn start_etcd(&self, node: &str) {
        self.assert_exclusive();
        output(script().args(["etcd", node, "on"]));
    }

    /// The nodes that the EndpointSlice of the `kubernetes` Service lists.
    #[track_caller]
    pub fn service_endpoints(&self) -> Vec<&'static str> {
        let slice = self.get(&["endpointslice/kubernetes", "--namespace=default"]);
        let endpoints = slice["endpoints"].as_array().cloned().unwrap_or_default();
        let is_listed = |node: &&str| {
            let address = node_address(node).to_string();
            endpoints.iter().any(|it| it["addresses"][0] == address)
        };
        self.nodes().iter().copied().filter(is_listed).collect()
    }

    /// The node that the Lease of `kube-controller-manager` or `kube-scheduler` names.
    #[track_caller]
    pub fn controller_leader(&self, program: &str) -> Option<&'static str> {
        let lease = self.get(&["lease", program, "--namespace=kube-system"]);
        let (holder, _) = lease["spec"]["holderIdentity"].as_str()?.split_once('_')?;
        self.nodes().iter().copied().find(|node| *node == holder)
    }
}
