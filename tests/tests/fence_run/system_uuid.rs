//! Reading a BMC's system UUID, as a device check does.

use std::{fs, process::Command};

use nodebaton_tests::wait;
use serde_json::{Value, json};

use crate::{
    ipmi::{self, GUID, ipmilan},
    redfish::{self, FIRST},
    support::{fence_run, run, write_program},
};

/// The power, the UUID in hexadecimal, and why there is none.
#[track_caller]
pub(crate) fn identify(command: &mut Command) -> (Value, Value, String) {
    let ran = run(command.args(["--identify", "-o", "json"]));
    let step = ran.exits(0, "").hides("hunter2").json()["steps"][0].take();
    let problem = step["uuidProblem"].as_str().unwrap_or_default();
    (
        step["power"].clone(),
        step["systemUuid"].clone(),
        problem.into(),
    )
}

fn found(power: &str, uuid: &str) -> (Value, Value, String) {
    (json!(power), json!(uuid), String::new())
}

#[track_caller]
fn assert_on_without_uuid(command: &mut Command, words: &str) {
    let (power, uuid, problem) = identify(command);
    assert_eq!((power, uuid), (json!("on"), Value::Null), "{problem}");
    assert!(problem.contains(words), "{problem}");
}

#[test]
fn an_ipmi_bmc_gives_its_guid_on_or_off_and_is_not_switched() {
    let bmc = ipmi::Bmc::start();
    let status = |params| identify(&mut ipmilan(bmc.port, "status", params));
    assert_eq!(status(&[]), found("on", GUID));
    assert_eq!(status(&["lanplus=0", "auth=md5"]), found("on", GUID));
    let by_plug = ["ip=127.0.0.2", "plug=127.0.0.1", "port_as_ip=1"];
    assert_eq!(status(&by_plug), found("on", GUID));
    bmc.set("power", "0\n");
    assert_eq!(status(&[]), found("off", GUID));
    assert_eq!(bmc.switched(), "");
}

#[test]
fn an_ipmi_bmc_with_a_key_gives_its_guid() {
    let key = "4142434445464748494a4b4c4d4e4fff";
    let bmc = ipmi::Bmc::with_lan(&format!("bmc_key {key}"));
    run(&mut ipmilan(bmc.port, "status", &[])).exits(1, "status failed");
    let mut command = ipmilan(bmc.port, "status", &[&format!("hexadecimal_kg={key}")]);
    assert_eq!(identify(&mut command), found("on", GUID));
}

/// `fence_ilo4` with an `ipmitool` that reports on, and runs `raw` when it is asked for the GUID.
fn with_ipmitool(dir: &tempfile::TempDir, raw: &str, params: &[&str]) -> Command {
    let tool = dir.path().join("ipmitool");
    let code = format!(
        r#"cd "${{0%/*}}"
case "$*" in *raw*) {raw} ;; *) echo 'Chassis Power is on' ;; esac"#
    );
    write_program(&tool, &code);
    let path = format!("ipmitool_path={}", tool.display());
    let usual = ["ip=127.0.0.1", "username=admin", "password=hunter2", &path];
    let mut command = fence_run("fence_ilo4", "status", &[&usual, params].concat());
    command.args(["--fence-allow-parameter", "ipmitool_path"]);
    command
}

#[test]
fn ipmitool_gets_the_agents_settings_and_defaults_and_secrets_only_on_standard_input() {
    let dir = tempfile::tempdir().unwrap();
    let raw = r#"echo "$*" >arguments; cat >input
        cat /proc/$$/environ /proc/$PPID/cmdline /proc/$PPID/environ >seen
        echo "Password: Key: no session for $(cat input)" | head -n 1 >&2; exit 1"#;
    let params = ["target=0x82", "cipher=17", "hexadecimal_kg=4b6579"];
    assert_on_without_uuid(
        &mut with_ipmitool(&dir, raw, &params),
        "reading the system UUID failed with exit code 1: no session for ***",
    );
    let read = |name| fs::read_to_string(dir.path().join(name)).unwrap();
    assert_eq!(
        read("arguments"),
        "-I lanplus -H 127.0.0.1 -a -Y -p 623 -t 0x82 -U admin -C 17 -L administrator -N 2 raw 0x06 0x37\n"
    );
    assert_eq!(read("input"), "hunter2\nKey\n");
    assert!(!read("seen").contains("hunter2"));
}

#[test]
fn a_reading_that_hangs_is_killed_and_the_status_stands() {
    let dir = tempfile::tempdir().unwrap();
    let raw = "setsid sleep 600 & echo $! >child; wait";
    assert_on_without_uuid(&mut with_ipmitool(&dir, raw, &[]), "UUID timed out");
    let child = fs::read_to_string(dir.path().join("child")).unwrap();
    wait::until("its child to be reaped", || {
        !fs::exists(format!("/proc/{}", child.trim())).unwrap()
    });
}

#[test]
fn a_redfish_bmc_gives_the_uuid_of_the_named_system_with_the_agents_tls_settings() {
    let bmc = redfish::Bmc::start();
    let (one, two) = (
        "00112233-4455-6677-8899-AABBCCDDEEFF",
        "ffeeddcc-bbaa-9988-7766-554433221100",
    );
    let digits = |uuid: &str| uuid.replace('-', "").to_lowercase();
    assert_on_without_uuid(&mut bmc.trusted("status", &[FIRST]), "has no UUID");
    bmc.set("one.uuid", "To be filled");
    assert_on_without_uuid(&mut bmc.trusted("status", &[FIRST]), "is not a UUID");
    bmc.set("one.uuid", one);
    bmc.set("two.uuid", two);
    assert_eq!(
        identify(&mut bmc.trusted("status", &[FIRST])),
        found("on", &digits(one))
    );
    let second = [
        "systems_uri=/redfish/v1/Systems/two",
        "ssl_insecure=1",
        &format!("ip=127.0.0.1:{}", bmc.port),
    ];
    assert_eq!(
        identify(&mut redfish::redfish(1, "status", &second)),
        found("on", &digits(two))
    );
}

#[test]
fn a_redfish_bmc_on_ipv6_gives_its_uuid() {
    let bmc = redfish::Bmc::on("::1");
    bmc.set("one.uuid", "01234567-89ab-cdef-0123-456789abcdef");
    let mut command = bmc.trusted("status", &[FIRST, "ip=[::1]"]);
    assert_eq!(identify(&mut command), found("on", GUID));
}
