//! The host's nginx, unmodified, as an image and as a plain DaemonSet.

use std::{fs, path::PathBuf, process::Command, sync::Once};

use serde_json::json;

use super::{Lab, output};

pub const NGINX_IMAGE: &str = "localhost/nginx:lab";
const PROGRAM: &str = "/usr/sbin/nginx";

impl Lab {
    /// Puts [`NGINX_IMAGE`] on every node. Its entrypoint is `nginx`.
    pub fn load_nginx(&self) {
        static LOADED: Once = Once::new();
        LOADED.call_once_force(|_| self.build_nginx());
    }

    fn build_nginx(&self) {
        let linked = output(Command::new("ldd").arg(PROGRAM));
        let paths = linked.split_whitespace().filter(|it| it.starts_with('/'));
        let libraries = Vec::from_iter(paths.map(PathBuf::from));
        let loader = (libraries.iter())
            .filter_map(|path| path.file_name()?.to_str())
            .find(|name| name.starts_with("ld-"))
            .expect("ldd names no dynamic loader");

        // The image has everything in one directory, so the loader must be told where to look.
        let dir = tempfile::tempdir().unwrap();
        let (starter, program) = (dir.path().join("nginx"), dir.path().join("nginx.bin"));
        let bin = "/usr/local/bin";
        let script =
            format!("#!/bin/sh\nexec {bin}/{loader} --library-path {bin} {bin}/nginx.bin \"$@\"\n");
        fs::write(&starter, script).unwrap();
        fs::copy(PROGRAM, &program).unwrap();
        let files = [&starter, &program].into_iter().chain(&libraries);
        self.load(NGINX_IMAGE, &Vec::from_iter(files.map(PathBuf::as_path)));
    }
}

/// A ConfigMap and the DaemonSet `nginx`, which answers `version` on a port of every node. As it is,
/// it makes a plain rolling update, once `VERSION` changes. Its annotations are for `nodebaton inject`.
pub fn nginx_manifest(port: u16, version: &str) -> String {
    include_str!("nginx.yaml")
        .replace("@IMAGE@", NGINX_IMAGE)
        .replace("@PORT@", &port.to_string())
        .replace("@VERSION@", version)
}

/// [`nginx_manifest`] for some of the nodes, where a rollout over all would only take longer.
pub fn nginx_manifest_on(nodes: &[&str], port: u16, version: &str) -> String {
    let term = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": nodes});
    let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [term]}]});
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}});
    format!(
        "{}      affinity: {affinity}\n",
        nginx_manifest(port, version)
    )
}
