//! Which nodes and which control plane the running lab has.

use std::fs;

use super::{DIRECTORY, Lab};

pub(super) const NODE_NAMES: [&str; 9] = [
    "node-1", "node-2", "node-3", "node-4", "node-5", "node-6", "node-7", "node-8", "node-9",
];

impl Lab {
    pub fn nodes(&self) -> &'static [&'static str] {
        &NODE_NAMES[..setting("nodes").parse().unwrap()]
    }

    /// The nodes that started with the control-plane label. On a stacked lab they run the control plane.
    pub fn trusted_nodes(&self) -> &'static [&'static str] {
        &NODE_NAMES[..setting("trusted").parse().unwrap()]
    }

    pub fn workers(&self) -> &'static [&'static str] {
        &self.nodes()[self.trusted_nodes().len()..]
    }

    pub fn is_stacked(&self) -> bool {
        setting("control-plane") == "stacked"
    }
}

fn setting(name: &str) -> String {
    let text = fs::read_to_string(DIRECTORY.join(name)).unwrap();
    text.trim().into()
}
