//! The real `fence_redfish`, against OpenStack's Redfish emulator.

use std::{
    fs,
    net::TcpStream,
    process::{Command, Stdio},
};

use nodebaton_tests::{ports, wait};
use serde_json::json;
use tempfile::TempDir;

use crate::{
    redfish::{make_certificate, redfish},
    support::{Server, run},
    system_uuid::identify,
};

const SYSTEMS: [&str; 2] = [
    "11111111-1111-4111-8111-111111111111",
    "22222222-2222-4222-8222-222222222222",
];

#[test]
fn one_of_two_systems_is_switched_off_and_on() {
    let dir = TempDir::new().unwrap();
    make_certificate(dir.path());
    let systems = SYSTEMS
        .map(|uuid| json!({"uuid": uuid, "name": &uuid[..8], "power_state": "On", "nics": []}));
    let config = format!(
        "SUSHY_EMULATOR_FAKE_SYSTEMS = {}\nSUSHY_EMULATOR_STATE_DIR = {}\n",
        json!(systems),
        json!(dir.path()),
    );
    fs::write(dir.path().join("config.py"), config).unwrap();
    let port = ports::free();
    let emulator = Command::new("sushy-emulator")
        .args(
            "--fake --interface 127.0.0.1 --ssl-certificate cert.pem --ssl-key key.pem".split(' '),
        )
        .args(["--port", &port.to_string(), "--config"])
        .arg(dir.path().join("config.py"))
        .current_dir(&dir)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    let _emulator = Server(emulator.expect("install sushy-tools, or run scripts/test"));
    wait::until("the emulator", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });

    let command = |action, system: &str| {
        let uri = format!("systems_uri=/redfish/v1/Systems/{system}");
        // The emulator takes up to 11 s over each change.
        let mut command = redfish(port, action, &[&uri, "power_timeout=60"]);
        command.env("REQUESTS_CA_BUNDLE", dir.path().join("cert.pem"));
        command.args(["--timeout", "2m"]);
        command
    };
    let act = |action, system| run(&mut command(action, system));
    for system in SYSTEMS {
        let (_, uuid, problem) = identify(&mut command("status", system));
        assert_eq!(uuid, system.replace('-', ""), "{problem}");
    }
    let [first, second] = SYSTEMS;
    act("off", first).prints("off");
    act("status", first).prints("off");
    act("status", second).prints("on");
    act("on", first).prints("on");
    act("status", "mistyped").exits(1, "status failed");
}
