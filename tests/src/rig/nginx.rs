//! The host's nginx as a member's daemon.

use std::{fs, net::SocketAddr};

use super::Member;

impl Member<'_> {
    /// It answers with the member's name, and finishes its requests when it is stopped.
    pub fn nginx(self, address: SocketAddr) -> Self {
        let name = &self.name;
        let temporary = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
            .map(|kind| format!("{kind}_temp_path {kind};"))
            .concat();
        let configuration = format!(
            "daemon off; pid nginx.pid; events {{}}
            http {{ access_log off; {temporary} server {{ listen {address}; return 200 {name}; }} }}"
        );
        let file = format!("{name}.conf");
        fs::write(self.rig.path(&file), configuration).unwrap();
        self.with(&["--stop-signal=QUIT"]).running(&[
            "/usr/sbin/nginx",
            "-e",
            "stderr",
            "-p",
            ".",
            "-c",
            &file,
        ])
    }
}
