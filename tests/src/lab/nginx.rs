//! The host's nginx, unmodified, as an image and as a plain DaemonSet.

use std::{path::Path, sync::Once};

use serde_json::json;

use super::Lab;

pub const NGINX_IMAGE: &str = "localhost/nginx:lab";

impl Lab {
    /// Puts [`NGINX_IMAGE`] on every node. Its entrypoint is `nginx`.
    pub fn load_nginx(&self) {
        static LOADED: Once = Once::new();
        LOADED.call_once_force(|_| self.load(NGINX_IMAGE, &[Path::new("/usr/sbin/nginx")]));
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
