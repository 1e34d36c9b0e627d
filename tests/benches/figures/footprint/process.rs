//! A process on one of the lab's nodes, as the host's kernel accounts for it.

use std::{fs, path::Path, time::Duration};

use nix::{time::clock_getcpuclockid, unistd::Pid};
use nodebaton_tests::{fencing::LONG, lab::Lab, rig::is_alive, wait};

#[derive(Clone, Copy)]
pub(crate) struct Process(Pid);

impl Process {
    pub(crate) fn agent(lab: &Lab, node: &str) -> Self {
        Self::find(lab, node, |it| {
            it.starts_with("/usr/local/bin/nodebaton agent ")
        })
    }

    pub(super) fn shim_of_agent(lab: &Lab, node: &str) -> Self {
        Self::find(lab, node, |it| {
            it.starts_with("/usr/local/bin/nodebaton-shim run ") && it.contains(" --unit=agent ")
        })
    }

    pub(super) fn kubelet(lab: &Lab, node: &str) -> Self {
        Self::find(lab, node, |it| it.starts_with("kubelet "))
    }

    /// The one process in the node's network whose command line fits.
    fn find(lab: &Lab, node: &str, fits: impl Fn(&str) -> bool) -> Self {
        let network = lab.on_node(node, &["readlink", "/proc/self/ns/net"]);
        let candidate = |dir: &Path| {
            let pid = Pid::from_raw(dir.file_name()?.to_str()?.parse().ok()?);
            (fs::read_link(dir.join("ns/net")).ok()).filter(|it| it == Path::new(&network))?;
            let command = fs::read_to_string(dir.join("cmdline")).ok()?;
            fits(&command.replace('\0', " ")).then_some(pid)
        };
        // A child looks like its parent until it has called exec.
        wait::for_value_within(LONG, &format!("a process on {node}"), || {
            let all = fs::read_dir("/proc").unwrap().flatten();
            match Vec::from_iter(all.filter_map(|it| candidate(&it.path())))[..] {
                [pid] => Some(Self(pid)),
                _ => None,
            }
        })
    }

    pub(crate) fn wait_for_end(self) {
        wait::until("the process to end", || !is_alive(self.0));
    }

    /// In MiB, with the pages of its program and all others that it shares.
    pub(crate) fn resident(self) -> f64 {
        self.memory("VmRSS:")
    }

    /// The most that [`Self::resident`] has ever been.
    pub(crate) fn peak(self) -> f64 {
        self.memory("VmHWM:")
    }

    /// The part of [`Self::resident`] that no file backs.
    pub(crate) fn anonymous(self) -> f64 {
        self.memory("RssAnon:")
    }

    /// Of all its threads, also those that have ended.
    pub(crate) fn processor_time(self) -> Duration {
        clock_getcpuclockid(self.0).unwrap().now().unwrap().into()
    }

    /// Of all that has run in its container.
    pub(super) fn containers_processor_time(self) -> Duration {
        let groups = self.read("cgroup");
        let file = |controller: &str, name: &str| {
            groups.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers.split(',').find(|it| *it == controller)?;
                fs::read_to_string(format!("/sys/fs/cgroup/{controllers}{path}/{name}")).ok()
            })
        };
        match file("cpuacct", "cpuacct.usage") {
            Some(usage) => Duration::from_nanos(number(&usage, "")),
            None => Duration::from_micros(number(&file("", "cpu.stat").unwrap(), "usage_usec")),
        }
    }

    fn memory(self, label: &str) -> f64 {
        number(&self.read("status"), label) as f64 / 1024.0
    }

    fn read(self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.0)).expect("the process has ended")
    }
}

/// The first word after `label`.
fn number(text: &str, label: &str) -> u64 {
    let rest = text.lines().find_map(|line| line.strip_prefix(label));
    let word = rest.unwrap().split_whitespace().next();
    word.unwrap().parse().unwrap()
}
