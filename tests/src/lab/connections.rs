//! The connections of agents and kubelets to the API servers.

use std::sync::atomic::Ordering;

use super::{Lab, output, script};

/// A program on a node that talks to the API servers.
#[derive(Clone, Copy, Debug)]
pub enum ApiClient {
    Agent,
    Kubelet,
}

impl ApiClient {
    fn name(self) -> &'static str {
        match self {
            Self::Agent => "agent",
            Self::Kubelet => "kubelet",
        }
    }
}

impl Lab {
    /// Each connection that the client has open goes silent in both directions, and new ones work.
    /// It panics if there is none. [`Self::plug`] resets them.
    #[track_caller]
    pub fn stall_connections(&self, node: &str, client: ApiClient) {
        self.change_node("link", node, &format!("stall-{}", client.name()));
    }

    /// The control-plane node at the end of each connection that the client has open, even if that
    /// node is dead. Only on a stacked lab.
    #[track_caller]
    pub fn api_connections(&self, node: &str, client: ApiClient) -> Vec<String> {
        let connections = output(script().args(["connections", node]));
        let servers = (connections.lines()).filter_map(|line| line.strip_prefix(client.name()));
        servers.map(|server| server.trim().into()).collect()
    }

    /// Resets every agent's and kubelet's connections to other API servers, and sends new ones to this
    /// node's for as long as it is in service. They reconnect in their own time. Only on a stacked lab.
    #[track_caller]
    pub fn pin_api_server(&self, node: &str) {
        (self.assert_exclusive().pinned).store(true, Ordering::Relaxed);
        output(script().args(["api", "pin", node]));
    }

    /// Spreads new connections again. Those that are open stay where they are.
    #[track_caller]
    pub fn unpin_api_server(&self) {
        self.assert_exclusive();
        output(script().args(["api", "unpin"]));
    }
}
