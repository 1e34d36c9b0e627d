//! From a container's probes to the shim's checks.
//!
//! The shim starts the live check when the ready check has first passed. So the ready check stands in
//! for a startup probe, and every delay that the probes allow goes into `--ready-timeout`.

use std::{fmt::Write, time::Duration};

use serde_json::json;

use super::{
    expansion::{as_in_probe, literal},
    model::{Container, NumberOrName, Probe},
    options::Options,
    shape::POD_IP_VARIABLE,
};

/// The shim's defaults, for a check that comes from an annotation alone.
const SHIM_PACE: Pace = Pace {
    period: 2,
    timeout: 2,
    failures: 3,
};
const SHIM_READY_TIMEOUT: u64 = 30;
/// The longest duration that the shim takes is a year.
pub(super) const LONGEST: u64 = 365 * 24 * 3600;

pub(super) struct Checks {
    pub(super) flags: Vec<String>,
    /// For how many seconds a daemon may be broken before its ready check says so.
    pub(super) lag: u64,
    pub(super) notes: Vec<String>,
}

/// In seconds.
#[derive(Clone, Copy)]
struct Pace {
    period: u64,
    timeout: u64,
    failures: u64,
}

impl Pace {
    fn of(probe: &Probe) -> Self {
        let or = |given, default| {
            if given == 0 {
                default
            } else {
                u64::from(given).min(LONGEST)
            }
        };
        Self {
            period: or(probe.period_seconds, 10),
            timeout: or(probe.timeout_seconds, 1),
            failures: or(probe.failure_threshold, 3),
        }
    }
}

type Source<'a> = Option<(&'static str, &'a Probe)>;

pub(super) fn plan(
    container: &Container,
    options: Options,
    host_network: bool,
) -> Result<Checks, String> {
    let readiness: Source = (container.readiness_probe.as_ref()).map(|it| ("readinessProbe", it));
    let startup: Source = (container.startup_probe.as_ref()).map(|it| ("startupProbe", it));
    let liveness: Source = (container.liveness_probe.as_ref()).map(|it| ("livenessProbe", it));
    let shares_address = host_network && options.get("mode") == Some("overlap");
    let mut checks = Checks {
        flags: Vec::new(),
        lag: 0,
        notes: Vec::new(),
    };

    for (role, source) in [
        ("ready", readiness.or(startup).or(liveness)),
        ("live", liveness),
    ] {
        let key = options.key(role);
        let check = match (options.get(role), source) {
            (Some("none"), _) | (None, None) => None,
            (Some(check), _) => Some(check.into()),
            (None, Some((field, probe))) => Some(translate(probe, container).map_err(|why| {
                format!("its {field} {why}; give the shim a check of its own with the annotation {key}: tcp:HOST:PORT, http://HOST:PORT/PATH, exec:CMD or none")
            })?),
        };
        let is_own = |check: &str| check == "notify" || check.starts_with("exec:");
        if shares_address && !check.as_deref().map_or(role == "live", is_own) {
            let other = if role == "ready" { "notify" } else { "none" };
            return Err(format!(
                "in overlap mode on the host's network the other pod's daemon could answer a check; set the annotation {key} to exec:CMD or {other}"
            ));
        }
        let Some(check) = check else {
            if role == "ready" && options.get(role).is_none() {
                checks.notes.push(format!(
                    "it has no probe, so only a daemon that exits is rolled back; add a readinessProbe or the annotation {key}"
                ));
            }
            continue;
        };
        checks.flags.push(format!("--{role}={check}"));
        let own_pace = source
            .map(|(_, probe)| Pace::of(probe))
            .filter(|_| check != "notify");
        if let Some(Pace {
            period,
            timeout,
            failures,
        }) = own_pace
        {
            checks.flags.extend([
                format!("--check-interval={role}={period}s"),
                format!("--check-timeout={role}={timeout}s"),
                format!("--check-failures={role}={failures}"),
            ]);
        }
        if role == "ready" && check != "notify" {
            let pace = own_pace.unwrap_or(SHIM_PACE);
            checks.lag = (pace.failures * (pace.period + pace.timeout)).min(LONGEST);
        }
    }

    if readiness.is_some_and(|(_, probe)| probe.success_threshold > 1) {
        (checks.notes)
            .push("successThreshold is not carried over: one success makes it ready".into());
    }
    let patience = |source: Source| {
        source.map_or(0, |(_, probe)| {
            let pace = Pace::of(probe);
            u64::from(probe.initial_delay_seconds) + pace.period * pace.failures
        })
    };
    let allowed = patience(startup.or(liveness)).max(patience(readiness));
    let timeout = (options.duration("ready-timeout")).unwrap_or(Duration::from_secs(
        allowed.clamp(SHIM_READY_TIMEOUT, LONGEST),
    ));
    checks
        .flags
        .push(format!("--ready-timeout={}", spell(timeout)));
    Ok(checks)
}

pub(super) fn spell(span: Duration) -> String {
    match span.subsec_millis() {
        0 => format!("{}s", span.as_secs()),
        _ => format!("{}ms", span.as_millis()),
    }
}

/// The check as the container's command must spell it, or why there is none.
fn translate(probe: &Probe, container: &Container) -> Result<String, String> {
    if let Some(exec) = probe.exec.as_ref().filter(|exec| !exec.command.is_empty()) {
        let words = (exec.command.iter()).map(|word| as_in_probe(word, &container.env));
        return Ok(literal(&format!("exec:{}", json!(Vec::from_iter(words)))));
    }
    if let Some(tcp) = &probe.tcp_socket {
        return Ok(format!(
            "tcp:{}",
            address(&tcp.host, tcp.port.as_ref(), container)?
        ));
    }
    match &probe.http_get {
        Some(http) if !matches!(&*http.scheme, "" | "HTTP") => Err(format!(
            "uses {}, which the shim does not speak",
            http.scheme
        )),
        Some(http) if !http.http_headers.is_empty() => {
            Err("has httpHeaders, which the shim cannot send".into())
        }
        Some(http) => {
            let address = address(&http.host, http.port.as_ref(), container)?;
            Ok(format!(
                "http://{address}/{}",
                literal(&request_path(&http.path))
            ))
        }
        None if probe.grpc.is_some() => Err("uses gRPC, which the shim does not speak".into()),
        None => Err("has no exec, httpGet or tcpSocket".into()),
    }
}

fn address(
    host: &str,
    port: Option<&NumberOrName>,
    container: &Container,
) -> Result<String, String> {
    let port = match port.ok_or("has no port")? {
        NumberOrName::Number(number) => u16::try_from(*number).ok(),
        wanted @ NumberOrName::Name(name) => Some(
            (container.ports.iter().find(|port| port.is(wanted)))
                .map(|port| port.container_port)
                .or_else(|| name.parse().ok())
                .ok_or_else(|| format!("names the port {name}, which the container lacks"))?,
        ),
    };
    let port = (port.filter(|port| *port > 0)).ok_or("has a port outside 1 to 65535")?;
    if host.contains(|it: char| !it.is_ascii_alphanumeric() && !".-_:".contains(it)) {
        return Err("has a host that is neither a name nor an address".into());
    }
    Ok(match host {
        // The daemon may listen on the pod's address alone. The brackets suit both IP families.
        "" => format!("[$({POD_IP_VARIABLE})]:{port}"),
        _ if host.contains(':') => format!("[{host}]:{port}"),
        _ => format!("{host}:{port}"),
    })
}

/// The path as the kubelet sends it, less its first slash.
fn request_path(path: &str) -> String {
    let path = path.split('#').next().unwrap_or_default();
    let mut encoded = String::new();
    for byte in path.strip_prefix('/').unwrap_or(path).bytes() {
        let _ = match byte.is_ascii_graphic() {
            true => write!(encoded, "{}", char::from(byte)),
            false => write!(encoded, "%{byte:02X}"),
        };
    }
    encoded
}
