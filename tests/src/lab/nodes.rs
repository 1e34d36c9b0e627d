//! The nodes as machines: power, cable, BMC and shell.

use super::{Lab, output, script, try_output};

#[derive(Clone, Copy, Debug)]
pub enum Bmc {
    Ok,
    /// Never answers.
    Silent,
    /// Agrees to switch the power, but does not.
    Stuck,
}

impl Lab {
    /// False only when every process of the node is dead.
    pub fn is_on(&self, node: &str) -> bool {
        output(script().args(["power", node, "status"])) == "on"
    }

    /// Returns when the node is dead. The BMC does not record it.
    #[track_caller]
    pub fn power_off(&self, node: &str) {
        self.change_node("power", node, "off");
    }

    /// Returns when the node starts to boot. The BMC does not record it.
    #[track_caller]
    pub fn power_on(&self, node: &str) {
        self.change_node("power", node, "on");
    }

    /// The node stays unplugged across boots. Its BMC stays reachable.
    #[track_caller]
    pub fn unplug(&self, node: &str) {
        self.change_node("link", node, "down");
    }

    #[track_caller]
    pub fn plug(&self, node: &str) {
        self.change_node("link", node, "up");
    }

    #[track_caller]
    pub fn bmc(&self, node: &str, state: Bmc) {
        self.change_node("bmc", node, &format!("{state:?}").to_lowercase());
    }

    /// Each power change that the node's BMC has made during this test: "off" or "on".
    #[track_caller]
    pub fn bmc_record(&self, node: &str) -> Vec<String> {
        let earlier = self.assert_exclusive().power_changes[node];
        whole_bmc_record(node).split_off(earlier)
    }

    /// Runs one of the host's programs among the node's processes, mounts and interfaces.
    #[track_caller]
    pub fn on_node(&self, node: &str, command: &[&str]) -> String {
        output(script().args(["exec", node]).args(command))
    }

    pub fn try_on_node(&self, node: &str, command: &[&str]) -> Result<String, String> {
        try_output(script().args(["exec", node]).args(command), "")
    }

    /// The node's processes, each as its id there and its command line.
    #[track_caller]
    pub fn processes(&self, node: &str) -> Vec<(u32, String)> {
        let table = self.on_node(node, &["ps", "-A", "-ww", "-o", "pid=,args="]);
        let row = |line: &str| {
            let (pid, command) = line.trim_start().split_once(' ')?;
            Some((pid.parse().ok()?, command.to_owned()))
        };
        table.lines().filter_map(row).collect()
    }

    #[track_caller]
    fn change_node(&self, part: &str, node: &str, state: &str) {
        self.assert_exclusive();
        output(script().args([part, node, state]));
    }
}

pub(super) fn whole_bmc_record(node: &str) -> Vec<String> {
    let record = output(script().args(["bmc", node, "record"]));
    let change = |line: &str| Some(line.split_once(' ')?.1.to_owned());
    record.lines().filter_map(change).collect()
}
