//! The nodes as machines: power, cable, BMC and shell.

use std::{
    fs::{self, File},
    path::PathBuf,
};

use super::{DIRECTORY, Lab, output, script, try_output};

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
        // The lock that `scripts/lab power NODE status` tries. Tests poll this, so no shell starts.
        let lock = File::open(DIRECTORY.join(node).join("power.lock")).unwrap();
        lock.try_lock_shared().is_err()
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

    /// The node still reaches its peers and the BMCs. [`Self::plug`] ends it.
    #[track_caller]
    pub fn cut_off_from_api(&self, node: &str) {
        self.change_node("link", node, "no-api");
    }

    /// Ends every fault of the node's network.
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
        let changes = self.timed_bmc_record(node).into_iter();
        changes.map(|(_, state)| state).collect()
    }

    /// The same for all BMCs in order of time, each change with its node.
    #[track_caller]
    pub fn power_history(&self) -> Vec<(&'static str, String)> {
        let mut changes = Vec::from_iter(self.nodes().iter().flat_map(|&node| {
            let changes = self.timed_bmc_record(node).into_iter();
            changes.map(move |(time, state)| (time, (node, state)))
        }));
        changes.sort();
        changes.into_iter().map(|(_, change)| change).collect()
    }

    /// [`Self::bmc_record`], with the time before each change.
    #[track_caller]
    pub fn timed_bmc_record(&self, node: &str) -> Vec<(String, String)> {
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

    /// Where the host finds the node's own `/proc` and `/run`, while it is on. No program starts.
    pub fn root_of(&self, node: &str) -> Option<PathBuf> {
        let pid = |file: PathBuf| fs::read_to_string(file).ok()?.trim().parse::<u32>().ok();
        // The last boot's process id may be another's by now.
        self.is_on(node).then_some(())?;
        let hub = pid(DIRECTORY.join("hub.pid"))?;
        let init = pid(DIRECTORY.join(node).join("init.pid"))?;
        Some(format!("/proc/{hub}/root/proc/{init}/root").into())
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

    /// The node starts another kubelet a second later. Its pods go on running.
    #[track_caller]
    pub fn restart_kubelet(&self, node: &str) {
        self.assert_exclusive();
        for (pid, command) in self.processes(node) {
            if command.starts_with("kubelet ") {
                self.on_node(node, &["kill", "-KILL", &pid.to_string()]);
            }
        }
    }

    #[track_caller]
    pub(super) fn change_node(&self, part: &str, node: &str, state: &str) {
        let before = self.assert_exclusive();
        if part != "power" {
            before.rewired.lock().unwrap().insert(node.into());
        }
        output(script().args([part, node, state]));
    }
}

pub(super) fn whole_bmc_record(node: &str) -> Vec<(String, String)> {
    let record = fs::read_to_string(DIRECTORY.join(node).join("bmc/record")).unwrap();
    let change = |line: &str| {
        line.split_once(' ')
            .map(|(time, state)| (time.into(), state.into()))
    };
    record.lines().filter_map(change).collect()
}
