//! The real `fence_redfish`, against the BMC in `redfish.py`.

use std::{
    fs,
    io::{BufRead, BufReader},
    net::TcpListener,
    path::Path,
    process::Command,
};

use tempfile::TempDir;

use crate::support::{Server, fence_run, run, start};

pub(crate) const FIRST: &str = "systems_uri=/redfish/v1/Systems/one";

pub(crate) struct Bmc {
    _server: Server,
    dir: TempDir,
    pub(crate) port: u16,
}

impl Bmc {
    pub(crate) fn start() -> Self {
        Self::on("127.0.0.1")
    }

    pub(crate) fn on(address: &str) -> Self {
        let dir = TempDir::new().unwrap();
        make_certificate(dir.path());
        let mut python = Command::new("python3");
        let mut server = start(
            python
                .args(["-c", include_str!("redfish.py"), address])
                .current_dir(&dir),
        );
        let mut port = String::new();
        BufReader::new(server.stdout.as_mut().unwrap())
            .read_line(&mut port)
            .unwrap();
        Self {
            _server: Server(server),
            dir,
            port: port.trim().parse().unwrap(),
        }
    }

    pub(crate) fn trusted(&self, action: &str, params: &[&str]) -> Command {
        let mut command = redfish(self.port, action, params);
        command.env("REQUESTS_CA_BUNDLE", self.dir.path().join("cert.pem"));
        command
    }

    pub(crate) fn set(&self, file: &str, text: &str) {
        fs::write(self.dir.path().join(file), text).unwrap();
    }

    /// The type of each reset that it carried out, one on a line.
    pub(crate) fn resets(&self) -> String {
        fs::read_to_string(self.dir.path().join("resets")).unwrap_or_default()
    }

    pub(crate) fn systems_off(&self) -> [bool; 2] {
        ["one.off", "two.off"].map(|mark| self.dir.path().join(mark).exists())
    }
}

/// Writes `cert.pem` and `key.pem` for loopback.
pub(crate) fn make_certificate(dir: &Path) {
    let certificate = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bmc \
        -addext subjectAltName=IP:127.0.0.1,IP:::1 -keyout key.pem -out cert.pem";
    run(Command::new("openssl")
        .args(certificate.split(' '))
        .current_dir(dir))
    .exits(0, "");
}

pub(crate) fn redfish(port: u16, action: &str, params: &[&str]) -> Command {
    let port = format!("ipport={port}");
    let usual = ["ip=127.0.0.1", &port, "username=admin", "password=hunter2"];
    fence_run("fence_redfish", action, &[&usual, params].concat())
}

#[test]
fn ssl_insecure_false_keeps_the_certificate_check() {
    let bmc = Bmc::start();
    let status = |flag| run(&mut redfish(bmc.port, "status", &[FIRST, flag]));
    status("ssl_insecure=false").exits(1, "CERTIFICATE_VERIFY_FAILED");
    status("ssl_insecure=true").prints("on");
}

#[test]
fn the_system_must_be_named_and_only_it_is_switched() {
    let bmc = Bmc::start();
    run(&mut bmc.trusted("off", &[])).exits(2, "systems_uri is needed");
    assert_eq!(bmc.systems_off(), [false, false]);
    run(&mut bmc.trusted("off", &[FIRST])).prints("off");
    assert_eq!(bmc.systems_off(), [true, false]);
}

#[test]
fn a_reset_that_the_bmc_forbids_is_a_failure_though_status_works() {
    let bmc = Bmc::start();
    bmc.set("forbidden", "");
    run(&mut bmc.trusted("status", &[FIRST])).prints("on");
    let ran = run(&mut bmc.trusted("off", &[FIRST, "power_timeout=1"]));
    ran.exits(1, "Timed out waiting to power OFF");
    assert_eq!(bmc.systems_off(), [false, false]);
}

#[test]
fn a_bmc_that_accepts_and_stays_silent_times_out() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port();
    let own_limits = [
        FIRST,
        "power_timeout=1",
        "shell_timeout=1",
        "login_timeout=1",
    ];
    run(redfish(port, "status", &own_limits).args(["--timeout", "5s"]))
        .exits(124, "status timed out");
}
