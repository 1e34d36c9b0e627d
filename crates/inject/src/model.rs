//! The fields that decisions depend on, for reading only. Edits go to the JSON itself, so that
//! fields of any Kubernetes release survive.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

/// The error names the field.
pub(crate) fn view<T: DeserializeOwned>(object: &Value) -> Result<T> {
    let mut object = object.clone();
    normalise(&mut object);
    serde_path_to_error::deserialize(object).map_err(|error| {
        let text = (error.to_string())
            .replace("expected a string", "expected text; put it in quotes")
            .replace("expected u32", "expected a whole number with no quotes")
            .replace("expected u16", "expected a port's number with no quotes");
        anyhow!(text)
    })
}

/// To Kubernetes a null field is a missing one, and `60.0` is `60`.
fn normalise(value: &mut Value) {
    match value {
        Value::Object(map) => {
            map.retain(|_, inner| !inner.is_null());
            map.values_mut().for_each(normalise);
        }
        Value::Array(items) => items.iter_mut().for_each(normalise),
        Value::Number(number) => {
            if let Some(whole) = number.as_f64().filter(|it| it.fract() == 0.0) {
                *number = (whole as i64).into();
            }
        }
        _ => {}
    }
}

macro_rules! views {
    ($(struct $name:ident { $($(#[$note:meta])* $field:ident: $kind:ty,)* })*) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase", expecting = "a mapping")]
        pub(crate) struct $name { $($(#[$note])* pub(crate) $field: $kind,)* }
    )*};
}

views! {
    struct Metadata {
        name: String,
        /// Empty where Helm or `kubectl -n` supplies it.
        namespace: String,
        labels: BTreeMap<String, String>,
        annotations: BTreeMap<String, String>,
    }
    struct DaemonSet { metadata: Metadata, spec: DaemonSetSpec, }
    struct DaemonSetSpec { min_ready_seconds: u32, update_strategy: Strategy, template: Template, }
    struct Strategy { r#type: String, rolling_update: RollingUpdate, }
    struct RollingUpdate { max_surge: Option<NumberOrName>, max_unavailable: Option<NumberOrName>, }
    struct Template { metadata: Metadata, spec: Pod, }
    struct Pod {
        containers: Vec<Container>,
        init_containers: Vec<Container>,
        volumes: Vec<Volume>,
        host_network: bool,
        #[serde(rename = "hostPID")]
        host_pid: bool,
        #[serde(rename = "hostIPC")]
        host_ipc: bool,
        node_selector: BTreeMap<String, String>,
        os: Named,
        termination_grace_period_seconds: Option<u32>,
    }
    struct Named { name: String, }
    struct Container {
        name: String,
        image: String,
        command: Vec<String>,
        args: Vec<String>,
        security_context: SecurityContext,
        resources: Resources,
        volume_devices: Vec<Value>,
        env: Vec<Variable>,
        env_from: Vec<VariableSource>,
        ports: Vec<Port>,
        volume_mounts: Vec<Mount>,
        readiness_probe: Option<Probe>,
        liveness_probe: Option<Probe>,
        startup_probe: Option<Probe>,
        lifecycle: Lifecycle,
        restart_policy: String,
    }
    struct SecurityContext { privileged: bool, capabilities: Capabilities, }
    struct Capabilities { add: Vec<String>, }
    struct Resources { limits: BTreeMap<String, Value>, requests: BTreeMap<String, Value>, claims: Vec<Value>, }
    struct Variable { name: String, value: String, value_from: KeySource, }
    struct KeySource { config_map_key_ref: Option<Key>, secret_key_ref: Option<Key>, field_ref: Field, }
    struct Field { field_path: String, }
    struct Key { name: String, key: String, path: String, optional: bool, }
    struct VariableSource { config_map_ref: Option<Reference>, secret_ref: Option<Reference>, }
    struct Reference { name: String, optional: bool, }
    struct Port { name: String, container_port: u16, host_port: u16, }
    struct Mount { name: String, mount_path: String, sub_path: String, sub_path_expr: String, read_only: bool, }
    struct Probe {
        exec: Option<Exec>,
        http_get: Option<HttpGet>,
        tcp_socket: Option<TcpSocket>,
        grpc: Option<Grpc>,
        initial_delay_seconds: u32,
        period_seconds: u32,
        timeout_seconds: u32,
        failure_threshold: u32,
        success_threshold: u32,
    }
    struct Exec { command: Vec<String>, }
    struct HttpGet {
        scheme: String,
        host: String,
        port: Option<NumberOrName>,
        path: String,
        http_headers: Vec<Header>,
    }
    struct Header { name: String, value: String, }
    struct Grpc { port: Option<NumberOrName>, service: String, }
    struct TcpSocket { host: String, port: Option<NumberOrName>, }
    struct Lifecycle { post_start: Option<Hook>, pre_stop: Option<Hook>, stop_signal: Option<String>, }
    struct Hook { exec: Exec, http_get: Option<HttpGet>, sleep: Option<Sleep>, }
    struct Sleep { seconds: u32, }
    struct Volume {
        name: String,
        config_map: Option<Files>,
        secret: Option<Files>,
        projected: Projected,
        host_path: Option<HostPath>,
        /// Any other kind of source.
        #[serde(flatten)]
        other: BTreeMap<String, Value>,
    }
    struct HostPath { path: String, r#type: String, }
    struct Projected { sources: Vec<Volume>, }
    struct Files {
        #[serde(alias = "secretName")]
        name: String,
        items: Vec<Key>,
        optional: bool,
    }
    struct Service { metadata: Metadata, spec: ServiceSpec, }
    struct ServiceSpec { r#type: String, selector: BTreeMap<String, String>, ports: Vec<ServicePort>, }
    struct ServicePort { port: u16, protocol: String, target_port: Option<NumberOrName>, }
}

#[derive(Clone, PartialEq, Deserialize, serde::Serialize)]
#[serde(untagged, expecting = "expected a whole number or text")]
pub(crate) enum NumberOrName {
    Number(u32),
    Name(String),
}

impl NumberOrName {
    /// For a number of nodes, or a percentage of them.
    pub(crate) fn is_zero(&self) -> bool {
        match self {
            Self::Number(nodes) => *nodes == 0,
            Self::Name(share) => share.trim_end_matches('%').parse() == Ok(0_u32),
        }
    }
}

impl DaemonSetSpec {
    pub(crate) fn surges(&self) -> bool {
        (self.update_strategy.rolling_update.max_surge.as_ref()).is_some_and(|it| !it.is_zero())
    }
}

impl Pod {
    pub(crate) fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().chain(&self.init_containers)
    }

    /// The init containers that are not sidecars.
    pub(crate) fn run_once(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().filter(|it| !it.is_sidecar())
    }

    pub(crate) fn sidecars(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().filter(|it| it.is_sidecar())
    }

    /// The containers that run for as long as the pod does.
    pub(crate) fn long_running(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().chain(self.sidecars())
    }

    pub(crate) fn volume(&self, mount: &Mount) -> Option<&Volume> {
        self.volumes.iter().find(|it| it.name == mount.name)
    }

    /// The first path of the host that the container can write to.
    pub(crate) fn writable_host_path(&self, container: &Container) -> Option<&str> {
        let mut writable = container.volume_mounts.iter().filter(|it| !it.read_only);
        writable.find_map(|it| Some(&*self.volume(it)?.host_path.as_ref()?.path))
    }
}

impl Container {
    /// In the order in which they are preferred as the ready check.
    pub(crate) fn probes(&self) -> impl Iterator<Item = &Probe> {
        (self.readiness_probe.iter())
            .chain(&self.startup_probe)
            .chain(&self.liveness_probe)
    }

    pub(crate) fn is_sidecar(&self) -> bool {
        self.restart_policy == "Always"
    }
}

impl Port {
    pub(crate) fn is(&self, wanted: &NumberOrName) -> bool {
        match wanted {
            NumberOrName::Number(number) => *number == u32::from(self.container_port),
            NumberOrName::Name(name) => *name == self.name,
        }
    }
}

impl Mount {
    /// Its `subPath` or `subPathExpr`, which is empty if it shows the whole volume.
    pub(crate) fn below(&self) -> &str {
        match self.sub_path_expr.is_empty() {
            true => &self.sub_path,
            false => &self.sub_path_expr,
        }
    }
}

impl Volume {
    /// Those of a projected volume. Any other is its own source.
    pub(crate) fn sources(&self) -> &[Self] {
        match &self.projected.sources[..] {
            [] => std::slice::from_ref(self),
            sources => sources,
        }
    }
}

/// Whether two objects may end up in one namespace.
pub(crate) fn may_share_namespace(one: &str, other: &str) -> bool {
    one == other || one.is_empty() || other.is_empty()
}
