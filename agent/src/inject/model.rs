//! The fields that decisions depend on, for reading only. Edits go to the JSON itself, so that
//! fields of any Kubernetes release survive.

use std::collections::BTreeMap;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

/// The error names the field.
pub(super) fn view<T: DeserializeOwned>(object: &Value) -> Result<T, String> {
    let mut object = object.clone();
    normalise(&mut object);
    serde_path_to_error::deserialize(object).map_err(|error| {
        (error.to_string())
            .replace("expected a string", "expected text; put it in quotes")
            .replace("expected u32", "expected a whole number with no quotes")
            .replace("expected u16", "expected a port's number with no quotes")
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
        pub(super) struct $name { $($(#[$note])* pub(super) $field: $kind,)* }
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
        os: Named,
        termination_grace_period_seconds: Option<u32>,
    }
    struct Named { name: String, }
    struct Container {
        name: String,
        command: Vec<String>,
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
    struct Variable { name: String, value: String, value_from: KeySource, }
    struct KeySource { config_map_key_ref: Option<Key>, secret_key_ref: Option<Key>, }
    struct Key { name: String, key: String, }
    struct VariableSource { config_map_ref: Option<Named>, secret_ref: Option<Named>, }
    struct Port { name: String, container_port: u16, host_port: u16, }
    struct Mount { mount_path: String, }
    struct Probe {
        exec: Option<Exec>,
        http_get: Option<HttpGet>,
        tcp_socket: Option<TcpSocket>,
        grpc: Option<Value>,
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
        http_headers: Vec<Value>,
    }
    struct TcpSocket { host: String, port: Option<NumberOrName>, }
    struct Lifecycle { post_start: Option<Hook>, pre_stop: Option<Hook>, stop_signal: Option<String>, }
    struct Hook { exec: Exec, }
    struct Volume { name: String, config_map: Option<Files>, secret: Option<Files>, projected: Projected, }
    struct Projected { sources: Vec<Volume>, }
    struct Files {
        #[serde(alias = "secretName")]
        name: String,
        items: Vec<Key>,
    }
    struct Service { metadata: Metadata, spec: ServiceSpec, }
    struct ServiceSpec { r#type: String, selector: BTreeMap<String, String>, ports: Vec<ServicePort>, }
    struct ServicePort { port: u16, target_port: Option<NumberOrName>, }
}

#[derive(Clone, PartialEq, Deserialize, serde::Serialize)]
#[serde(untagged, expecting = "expected a whole number or text")]
pub(super) enum NumberOrName {
    Number(u32),
    Name(String),
}

impl Port {
    pub(super) fn is(&self, wanted: &NumberOrName) -> bool {
        match wanted {
            NumberOrName::Number(number) => *number == u32::from(self.container_port),
            NumberOrName::Name(name) => *name == self.name,
        }
    }
}

/// Whether two objects may end up in one namespace.
pub(super) fn may_be_together(one: &str, other: &str) -> bool {
    one == other || one.is_empty() || other.is_empty()
}
