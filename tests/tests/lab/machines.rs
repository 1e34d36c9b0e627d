//! The lab itself. The fence tests prove nothing unless its power switches tell the truth.

use std::{
    fs,
    os::unix::process::CommandExt as _,
    path::Path,
    process::{Command, Stdio},
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use nodebaton_tests::{
    lab::{AGENT_PORT, Bmc, Lab},
    programs, wait,
};

const NODE: &str = "node-3";

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_bmc_cuts_real_power_and_a_boot_starts_afresh() {
    let lab = Lab::exclusive();
    let boot_id = || lab.on_node(NODE, &["cat", "/proc/sys/kernel/random/boot_id"]);
    let first_boot = boot_id();
    lab.on_node(NODE, &["touch", "/run/lost", "/var/lib/kept"]);
    assert!(host_processes_of_node(&lab) >= 4);

    lab.bmc(NODE, Bmc::Silent);
    assert_eq!(ipmi_power(&lab, "off"), None);
    lab.bmc(NODE, Bmc::Stuck);
    assert!(ipmi_power(&lab, "off").is_some());
    lab.bmc(NODE, Bmc::Ok);
    assert_eq!(ipmi_power(&lab, "status").unwrap(), "Chassis Power is on");

    lab.unplug(NODE);
    assert!(lab.http_get(NODE, AGENT_PORT, "/healthz").is_err());
    ipmi_power(&lab, "off").unwrap();
    assert_eq!(ipmi_power(&lab, "status").unwrap(), "Chassis Power is off");
    assert_eq!(host_processes_of_node(&lab), 0);

    lab.plug(NODE);
    ipmi_power(&lab, "on").unwrap();
    lab.wait_for_agent(NODE);
    assert_ne!(boot_id(), first_boot);
    assert!(lab.try_on_node(NODE, &["ls", "/run/lost"]).is_err());
    lab.on_node(NODE, &["rm", "/var/lib/kept"]);
    assert_eq!(lab.bmc_record(NODE), ["off", "on"]);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn an_interrupted_start_leaves_nothing_and_spares_other_labs() {
    let lab = Lab::shared();
    let name = format!("interrupted-{}", std::process::id());
    let directory = lab.directory().with_file_name(&name);
    let mut up = Command::new(programs::repository().join("scripts/lab"))
        .args(["up", "--nodes", "1"])
        .env("NODEBATON_LAB", &name)
        .process_group(0)
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    wait::until("the second lab's etcd", || {
        directory.join("log/etcd.log").exists()
    });
    let hub = fs::read_to_string(directory.join("hub.pid")).unwrap();
    let cgroups = fs::read_to_string(directory.join("cgroups")).unwrap();

    killpg(Pid::from_raw(up.id().cast_signed()), Signal::SIGTERM).unwrap();
    assert!(!up.wait().unwrap().success());
    wait::until("its files to go", || !directory.exists());
    assert!(!Path::new("/proc").join(hub.trim()).exists());
    for line in cgroups.lines() {
        assert!(
            !Path::new(line.split_once(' ').unwrap().1).exists(),
            "{line}"
        );
    }
    lab.http_get(NODE, AGENT_PORT, "/readyz").unwrap();
}

/// What ipmitool prints, or nothing if the BMC does not answer.
fn ipmi_power(lab: &Lab, action: &str) -> Option<String> {
    let output = lab.in_network(|| {
        Command::new("ipmitool")
            .args("-I lanplus -C 3 -H 10.77.0.1 -p 6233 -U admin -P secret -N 2 -R 2".split(' '))
            .args(["chassis", "power", action])
            .output()
            .unwrap()
    });
    let printed = String::from_utf8(output.stdout).unwrap();
    output.status.success().then(|| printed.trim().into())
}

/// Counted from outside, by cgroup, which is not how the lab knows.
fn host_processes_of_node(lab: &Lab) -> usize {
    let name = lab.directory().file_name().unwrap().to_str().unwrap();
    let cgroup = format!("/nodebaton-lab-{name}/{NODE}");
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let cgroups =
        processes.filter_map(|entry| fs::read_to_string(entry.path().join("cgroup")).ok());
    cgroups.filter(|lines| lines.contains(&cgroup)).count()
}
