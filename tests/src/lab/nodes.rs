//! The nodes as machines: power, cable, BMC, watchdog and shell.

use std::{
    fs::{self, File},
    path::PathBuf,
};

use super::{DIRECTORY, Lab, has_condition, output, script, try_output};
use crate::wait;

#[derive(Clone, Copy, Debug)]
pub enum Bmc {
    Ok,
    /// Never answers.
    Silent,
    /// Agrees to switch the power, but does not.
    Stuck,
}

#[derive(Clone, Copy, Debug)]
pub enum Watchdog {
    /// Also stops a watchdog that runs while nobody has it open.
    Ok,
    /// Never resets the node.
    Stuck,
    /// Is active and cannot be opened, as when systemd holds it.
    Busy,
    /// Cannot be disarmed.
    Nowayout,
    /// Has no attributes, and opening it finds no file.
    Missing,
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

    /// Its processes stand still and its network is silent until it is switched off or reset.
    /// Its BMC says that it is on, and its watchdog goes on counting.
    #[track_caller]
    pub fn hang(&self, node: &str) {
        self.change_node("power", node, "hang");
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

    /// No heartbeat passes between it and the other nodes. [`Self::plug`] ends it.
    #[track_caller]
    pub fn drop_heartbeats(&self, node: &str) {
        self.change_node("link", node, "no-heartbeats");
    }

    /// The nodes that are apart reach each other, and nothing else. [`Self::plug`] ends it.
    #[track_caller]
    pub fn set_apart(&self, node: &str) {
        self.change_node("link", node, "apart");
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

    /// It stays so across boots.
    #[track_caller]
    pub fn watchdog(&self, node: &str, state: Watchdog) {
        self.change_node("watchdog", node, &format!("{state:?}").to_lowercase());
    }

    /// How often the node's watchdog has reset it during this test. A reset counts from its start.
    #[track_caller]
    pub fn resets(&self, node: &str) -> usize {
        all_resets(node) - self.assert_exclusive().resets[node]
    }

    /// Asks the node's first process for an orderly reboot, as its administrator would.
    #[track_caller]
    pub fn reboot(&self, node: &str) {
        self.change_node("reboot", node, "now");
    }

    /// Gives the node a kubelet that heeds a graceful node shutdown. `pod` is one that runs there.
    #[track_caller]
    pub fn enable_shutdown(&self, node: &str, pod: &str) {
        self.change_node("shutdown", node, "enable");
        wait::until("the new kubelet to know its pods", || {
            self.try_kubectl(&["exec", pod, "--", "true"]).is_ok()
                && has_condition(&self.get(&["pod", pod]), "Ready")
        });
    }

    /// Returns once the kubelet has stopped its pods. The node stays on until the test reboots it.
    #[track_caller]
    pub fn begin_shutdown(&self, node: &str) {
        self.change_node("shutdown", node, "begin");
    }

    #[track_caller]
    pub fn cancel_shutdown(&self, node: &str) {
        self.change_node("shutdown", node, "cancel");
    }

    /// The node does not start again after its next orderly reboot.
    #[track_caller]
    pub fn stay_down(&self, node: &str) {
        self.change_node("reboot", node, "stays-down");
    }

    /// How many orderly reboots each node has had during this test.
    pub fn reboots(&self) -> Vec<usize> {
        let earlier = &self.assert_exclusive().reboots;
        self.nodes()
            .iter()
            .map(|node| all_reboots(node) - earlier[node])
            .collect()
    }

    /// Whether its `state` attribute says so, as that of a busy one does. The node may be hung or off.
    pub fn watchdog_is_running(&self, node: &str) -> bool {
        // Its files are mounted only in the hub. Tests poll this, so no shell starts.
        let hub = fs::read_to_string(DIRECTORY.join("hub.pid")).unwrap();
        let files = DIRECTORY.join(node).join("watchdog/files");
        let (hub, files) = (hub.trim(), files.display());
        let state = fs::read_to_string(format!("/proc/{hub}/root{files}/class/watchdog0/state"));
        state.is_ok_and(|state| state == "active\n")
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

pub(super) fn is_hung(node: &str) -> bool {
    DIRECTORY.join(node).join("hung").exists()
}

pub(super) fn all_resets(node: &str) -> usize {
    let record = fs::read_to_string(DIRECTORY.join(node).join("watchdog/record")).unwrap();
    record.lines().count()
}

pub(super) fn all_reboots(node: &str) -> usize {
    fs::read_to_string(DIRECTORY.join(node).join("reboots"))
        .unwrap()
        .lines()
        .count()
}

pub(super) fn whole_bmc_record(node: &str) -> Vec<(String, String)> {
    let record = fs::read_to_string(DIRECTORY.join(node).join("bmc/record")).unwrap();
    let change = |line: &str| {
        line.split_once(' ')
            .map(|(time, state)| (time.into(), state.into()))
    };
    record.lines().filter_map(change).collect()
}
