//! A node's directories, on which a test takes the shim's place and runs each step.

use std::{env, fs, path::PathBuf, process::Command};

use nodebaton_tests::{
    commands::{Run, feed},
    ovs::SCHEMA,
    programs,
    rig::Process,
    wait,
};
use tempfile::TempDir;

pub(crate) struct Node(TempDir);

impl Node {
    pub(crate) fn new() -> Self {
        let node = Self(tempfile::tempdir().unwrap());
        fs::create_dir(node.path("pod")).unwrap();
        fs::copy(SCHEMA, node.path("vswitch.ovsschema")).unwrap();
        node
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, reason: &str, script: &str) -> Command {
        let (dir, programs) = (self.0.path(), programs::path(""));
        let path = env::var("PATH").unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-ec", script])
            .current_dir(dir)
            .envs(["OVS_RUNDIR", "OVS_DBDIR", "OVS_PKGDATADIR", "OVN_RUNDIR"].map(|it| (it, dir)))
            .env("PATH", format!("{}:{path}:/usr/sbin", programs.display()))
            .env("OVN_NB_DB", format!("unix:{}/nb.sock", dir.display()))
            .env("OVN_SB_DB", format!("unix:{}/sb.sock", dir.display()))
            .env("NODEBATON_OVS_POD_DIR", self.path("pod"))
            .env("NODEBATON_STATE", self.path("state"))
            .env("NODEBATON_REASON", reason);
        command
    }

    /// One of the program's steps, as in `step("handoff", "switch save")`.
    pub(crate) fn step(&self, reason: &str, step: &str) -> Run {
        let script = format!("timeout 60 nodebaton-ovs {step}");
        feed(&mut self.command(reason, &script), "")
    }

    #[track_caller]
    pub(crate) fn run(&self, script: &str) -> String {
        let output = feed(&mut self.command("cold-start", script), "").text();
        output.trim_end().into()
    }

    pub(crate) fn spawn(&self, reason: &str, command: &str) -> Process {
        let command = self.command(reason, &format!("exec {command}"));
        Process::start(command, self.path("log"))
    }

    #[track_caller]
    fn start(&self, reason: &str, unit: &str, daemon: &str) -> Process {
        let mut process = self.spawn(reason, &format!("nodebaton-ovs {unit} start -- {daemon}"));
        wait::until(daemon, || {
            assert!(process.is_running(), "{}", process.log());
            self.step(reason, &format!("{unit} ready")).code == Some(0)
        });
        process
    }

    #[track_caller]
    pub(crate) fn start_database(&self, reason: &str) -> Process {
        self.start(
            reason,
            "database",
            "ovsdb-server --remote=punix:db.sock conf.db",
        )
    }

    #[track_caller]
    pub(crate) fn start_switch(&self, reason: &str) -> Process {
        let daemon =
            "ovs-vswitchd --enable-dummy=override --disable-system --unixctl=ovs-vswitchd.ctl";
        self.start(reason, "switch", daemon)
    }

    #[track_caller]
    pub(crate) fn has_restore_flag(&self) -> bool {
        (self.run("ovs-vsctl get Open_vSwitch . other_config")).contains("flow-restore-wait")
    }
}
