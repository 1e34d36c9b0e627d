//! The real `fence_ipmilan` and `ipmitool`, against `ipmi_sim`.

use std::{fs, net::UdpSocket, process::Command};

use nodebaton_tests::wait;
use tempfile::TempDir;

use crate::support::{Ran, Server, fence_run, finish, run, run_with_input, start, write_program};

/// It ends with a space and is enclosed in quotes, both of which an agent would strip.
const PASSWORD: &str = r#""hunter2 é'" "#;

pub(crate) const GUID: &str = "0123456789abcdef0123456789abcdef";

pub(crate) struct Bmc {
    _simulator: Server,
    dir: TempDir,
    pub(crate) port: u16,
}

impl Bmc {
    pub(crate) fn start() -> Self {
        Self::with_lan("")
    }

    /// With one more line in the settings of its LAN channel.
    pub(crate) fn with_lan(setting: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let home = dir.path().display();
        let port = UdpSocket::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        let chassis = format!(
            r#"cd {home}
case "$2 $3" in
  "get power") echo "power:$(cat power)" ;;
  "set power") echo "$4" >>switched; [ -e "ignore-$4" ] || echo "$4" >power ;;
esac"#
        );
        write_program(&dir.path().join("chassis"), &chassis);
        let lan = format!(
            r#"name "test"
set_working_mc 0x20
startlan 1
  addr 127.0.0.1 {port}
  priv_limit admin
  allowed_auths_admin md5
  guid {GUID}
  {setting}
endlan
chassis_control "{home}/chassis 0x20"
user 2 true "admin" "hunter2" admin 10 md5
"#
        );
        let board = "mc_setbmc 0x20\nmc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02\nmc_enable 0x20\n";
        for (name, text) in [("lan", lan.as_str()), ("board", board), ("power", "1\n")] {
            fs::write(dir.path().join(name), text).unwrap();
        }
        let mut simulator = Command::new("ipmi_sim");
        simulator.args(["-n", "-c", "lan", "-f", "board", "-s", "."]);
        let simulator = Server(start(simulator.current_dir(&dir)));
        wait::until("ipmi_sim to listen", || {
            let sockets = fs::read_to_string("/proc/net/udp").unwrap();
            sockets.contains(&format!("0100007F:{port:04X} 00000000:0000"))
        });
        Self {
            _simulator: simulator,
            dir,
            port,
        }
    }

    fn run(&self, action: &str, params: &[&str]) -> Ran {
        run(&mut ipmilan(self.port, action, params))
    }

    pub(crate) fn set(&self, file: &str, text: &str) {
        fs::write(self.dir.path().join(file), text).unwrap();
    }

    /// Each power command that arrived: 0 for off, 1 for on.
    pub(crate) fn switched(&self) -> String {
        let text = fs::read_to_string(self.dir.path().join("switched"));
        text.unwrap_or_default().replace('\n', "")
    }
}

pub(crate) fn ipmilan(port: u16, action: &str, params: &[&str]) -> Command {
    let port = format!("ipport={port}");
    let usual = [
        "ip=127.0.0.1",
        &port,
        "login=admin",
        "passwd=hunter2",
        "lanplus=true",
        "cipher=3",
        "power_wait=0",
    ];
    fence_run("fence_ipmilan", action, &[&usual, params].concat())
}

#[test]
fn a_machine_is_rebooted_and_powered_off() {
    let bmc = Bmc::start();
    bmc.run("reboot", &[]).prints("on");
    assert_eq!(bmc.switched(), "01");
    bmc.run("off", &[]).prints("off");
    assert_eq!(bmc.switched(), "010");
}

#[test]
fn a_reboot_does_not_wake_a_machine_that_is_off() {
    let bmc = Bmc::start();
    bmc.set("power", "0\n");
    bmc.run("reboot", &[]).exits(2, "--action on");
    assert_eq!(bmc.switched(), "");
}

#[test]
fn a_reboot_that_leaves_the_machine_off_is_a_failure() {
    let bmc = Bmc::start();
    bmc.set("ignore-1", "");
    let mut reboot = ipmilan(bmc.port, "reboot", &["power_timeout=2", "retry_on=0"]);
    run(reboot.args(["--timeout", "12s"])).exits(1, "may be left off");
}

#[test]
fn input_that_the_agent_would_misread_never_reaches_the_bmc() {
    let bmc = Bmc::start();
    for (param, words) in [
        ("acton=status", "no parameter acton"),
        ("action=off", "action is set by nodebaton"),
        ("password=hunter2\naction=off", "line break"),
        ("pasword=hunter2", "did you mean password?"),
        ("lanplus=", "lanplus is a flag"),
        ("method=cycle", "power cycle"),
        ("delay=10", "delay would spend"),
        ("power_timeout=20s", "with no unit"),
        ("help=1", "without acting"),
        ("ip=127.0.0.1 -o list", "ip goes into a command line"),
        (
            "cipher=3 chassis power off",
            "cipher goes into a command line",
        ),
        ("target=1\t2", "target goes into a command line"),
    ] {
        bmc.run("off", &[param]).exits(2, words).hides("hunter2");
    }
    assert_eq!(bmc.switched(), "");
}

#[test]
fn a_missing_address_is_refused_though_the_metadata_calls_it_optional() {
    run(&mut fence_run("fence_ipmilan", "off", &[])).exits(2, "You have to enter fence address");
}

#[test]
fn a_password_script_runs_only_when_it_is_allowed() {
    let bmc = Bmc::start();
    let mark = bmc.dir.path().join("ran");
    let script = format!("passwd_script=touch {}; echo hunter2", mark.display());
    let params = ["password=wrong", &script];
    bmc.run("status", &params)
        .exits(2, "--fence-allow-parameter password_script");
    assert!(!mark.exists());
    let mut allowed = ipmilan(bmc.port, "status", &params);
    run(allowed.args(["--fence-allow-parameter", "password_script"])).prints("on");
    assert!(mark.exists());
}

#[test]
fn a_wrong_password_fails_and_is_not_shown() {
    let bmc = Bmc::start();
    let mut command = ipmilan(bmc.port, "status", &["password=hunter3", "verbose_level=4"]);
    let ran = run(command.args(["-o", "json"]));
    let report = ran.exits(1, "Unable to").hides("hunter3").json();
    assert_eq!(report["power"], serde_json::Value::Null);
}

#[test]
fn awkward_values_reach_ipmitool_unchanged() {
    let dir = TempDir::new().unwrap();
    let tool = dir.path().join("ipmitool");
    write_program(
        &tool,
        r#"printf '%s\n' "$@" >"$0.arguments"; echo 'Chassis Power is on'"#,
    );
    let path = format!("ipmitool_path={}", tool.display());
    let mut command = fence_run(
        "fence_ipmilan",
        "status",
        &["ip=127.0.0.1", "cipher=17", &path],
    );
    command.args([
        "--fence-allow-parameter",
        "ipmitool_path",
        "--params-file",
        "-",
    ]);
    let file = format!("password=\"{PASSWORD}\"\nusername=\"\"a=b\"\"\n");
    run_with_input(&mut command, file.as_bytes()).prints("on");
    let arguments = fs::read_to_string(tool.with_extension("arguments")).unwrap();
    let expected = format!("-U\n\"a=b\"\n-P\n{PASSWORD}\n-C\n17\n");
    assert!(arguments.contains(&expected), "{arguments}");
}

#[test]
fn a_silent_bmc_times_out_whatever_the_agent_is_told_and_ipmitool_dies() {
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port();
    let ipmitool_runs = || {
        let mut processes = fs::read_dir("/proc").unwrap().flatten();
        processes.any(|process| {
            let line = fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
            line.contains("ipmitool\0") && line.contains(&format!("\0-p\0{port}\0"))
        })
    };
    let mut command = ipmilan(port, "off", &["power_timeout=300", "ipmitool_timeout=60"]);
    let child = start(command.args(["--timeout", "5s"]));
    wait::until("ipmitool to start", ipmitool_runs);
    finish(child).exits(124, "off timed out");
    assert!(!ipmitool_runs());
}
