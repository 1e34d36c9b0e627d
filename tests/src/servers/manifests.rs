//! Each server's configuration and DaemonSet, as a chart would write them.

use serde_json::{Value, json};

use super::Deployment;

#[derive(Clone, Copy)]
pub struct Server {
    pub name: &'static str,
    pub(super) protocol: Protocol,
    /// Its words are separated by spaces.
    command: &'static str,
    /// The name and the text of its file in `/etc/server`.
    file: (&'static str, &'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    /// It passes requests and WebSockets on to the [`Backend`](super::Backend).
    Proxy,
    Http,
    Dns,
}

/// Each puts `release-N` into its answers.
pub const SERVERS: [Server; 7] = [
    Server {
        name: "nginx",
        protocol: Protocol::Proxy,
        command: "nginx -e stderr -c /etc/server/nginx.conf",
        file: ("nginx.conf", include_str!("nginx.conf")),
    },
    Server {
        name: "haproxy",
        protocol: Protocol::Proxy,
        command: "haproxy -W -db -f /etc/server/haproxy.cfg",
        file: ("haproxy.cfg", include_str!("haproxy.cfg")),
    },
    Server {
        name: "caddy",
        protocol: Protocol::Proxy,
        command: "caddy run --config /etc/server/Caddyfile --adapter caddyfile",
        file: ("Caddyfile", include_str!("Caddyfile")),
    },
    Server {
        name: "traefik",
        protocol: Protocol::Proxy,
        // It would otherwise ask its makers for the latest version.
        command: "traefik --entryPoints.web.address=:@PORT@ --entryPoints.traefik.address=:@SECOND_PORT@ --ping \
            --providers.file.filename=/etc/server/traefik.yaml --global.checkNewVersion=false",
        file: ("traefik.yaml", include_str!("traefik.yaml")),
    },
    Server {
        name: "unbound",
        protocol: Protocol::Dns,
        command: "unbound -d -p -c /etc/server/unbound.conf",
        file: ("unbound.conf", include_str!("unbound.conf")),
    },
    Server {
        name: "node-exporter",
        protocol: Protocol::Http,
        command: "prometheus-node-exporter --web.listen-address=:@PORT@ --web.disable-exporter-metrics \
            --collector.disable-defaults --collector.loadavg --collector.textfile --collector.textfile.directory=/etc/server",
        file: ("release.prom", "release{name=\"@RELEASE@\"} 1\n"),
    },
    Server {
        name: "java",
        protocol: Protocol::Http,
        command: "/opt/java/bin/java -cp /opt/server SlowServer @PORT@ /etc/server/answer",
        file: ("answer", "@RELEASE@"),
    },
];

impl Deployment<'_> {
    pub(super) fn manifest(&self, release: u32) -> Value {
        let fill = |text: &str| {
            text.replace("@PORT@", &self.port.to_string())
                .replace("@SECOND_PORT@", &self.second_port.to_string())
                .replace("@BACKEND@", &self.backend.to_string())
                .replace("@RELEASE@", &format!("release-{release}"))
        };
        let (name, (file, text)) = (&self.name, self.server.file);
        let mut probe = match self.server.name {
            "traefik" => json!({"httpGet": {"path": "/ping", "port": self.second_port}}),
            "unbound" => json!({"tcpSocket": {"port": "main"}}),
            _ => json!({"httpGet": {"path": "/", "port": "main"}}),
        };
        probe["timeoutSeconds"] = json!(5);
        let mut liveness = probe.clone();
        liveness["initialDelaySeconds"] = json!(30);
        // Kubernetes' defaults would only make each upgrade take longer.
        probe["periodSeconds"] = json!(1);
        probe["failureThreshold"] = json!(1);
        let pod = json!({
            "hostNetwork": true,
            "nodeSelector": {"kubernetes.io/hostname": self.node},
            "securityContext": {"runAsUser": 1000, "runAsGroup": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "main",
                "image": "localhost/servers:lab",
                "command": Vec::from_iter(fill(self.server.command).split_whitespace()),
                "env": [{"name": "HOME", "value": "/tmp"}],
                "resources": {"requests": {"cpu": "200m"}},
                "ports": [{"name": "main", "containerPort": self.port}],
                "readinessProbe": probe,
                "livenessProbe": liveness,
                "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
                "volumeMounts": [{"name": "config", "mountPath": "/etc/server"}],
            }],
            "volumes": [{"name": "config", "configMap": {"name": name}}],
        });
        let labels = json!({"app": name, "release": release.to_string()});
        json!({"apiVersion": "v1", "kind": "List", "items": [
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {file: fill(text)}},
            {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": {
                "selector": {"matchLabels": {"app": name}},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            }},
        ]})
    }
}
