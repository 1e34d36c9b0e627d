//! The host outside the cluster.

use super::{Lab, output, script, try_output};

/// It is switched off, and loses all that was installed on it, when this is dropped.
pub struct ExternalHost<'a> {
    _lab: &'a Lab,
}

impl Lab {
    #[track_caller]
    pub fn external_host(&self) -> ExternalHost<'_> {
        self.assert_exclusive();
        output(script().args(["external", "on"]));
        ExternalHost { _lab: self }
    }
}

impl ExternalHost<'_> {
    /// Where only this host finds a BMC of each node, on the usual ports.
    pub const BMC_ADDRESS: &'static str = "10.79.0.1";
    pub const BMC_PASSWORD: &'static str = "outside-only";

    /// Runs shell commands as root, up to the first that fails.
    #[track_caller]
    pub fn shell(&self, commands: &str) -> String {
        output(script().args(["external", "exec", "bash", "-ec", commands]))
    }

    #[track_caller]
    pub fn write(&self, path: &str, text: &str) {
        try_output(script().args(["external", "exec", "tee", path]), text).unwrap();
    }

    #[track_caller]
    pub fn reaches_api(&self, reaches: bool) {
        let state = if reaches { "up" } else { "no-api" };
        output(script().args(["external", "link", state]));
    }
}

impl Drop for ExternalHost<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = ["external", "exec", "sh", "-c", "tail -n 80 /var/log/*.log"];
            eprintln!(
                "{}",
                try_output(script().args(logs), "").unwrap_or_default()
            );
        }
        if let Err(error) = try_output(script().args(["external", "off"]), "") {
            eprintln!("cannot switch the external host off: {error}");
        }
    }
}
