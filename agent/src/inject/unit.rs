//! What each container's shim is told.

use std::time::Duration;

use super::{
    checks::{self, LONGEST, spell},
    daemon_set::Findings,
    hooks,
    model::{Container, DaemonSet, Pod},
    options::{self, Options},
};

const DEFAULT_GRACE: u32 = 30;
/// Lets the shim kill a daemon that will not stop, and release the lock, before the kubelet kills both.
const GRACE_MARGIN: u64 = 5;

/// A container that runs under a shim.
pub(super) struct Unit {
    pub(super) name: String,
    pub(super) flags: Vec<String>,
    /// The daemon's command, if the container has none of its own.
    pub(super) entrypoint: Option<Vec<String>>,
    /// See [`checks::Checks::lag`].
    pub(super) lag: u64,
    /// The grace period that it needs, in seconds, if the pod's is too short.
    pub(super) longer_grace: Option<u64>,
}

pub(super) fn plan(set: &DaemonSet, findings: &mut Findings) -> Vec<Unit> {
    let (pod, options) = (&set.spec.template.spec, Options::of_pod(set));
    let is_wrapped = |it: &&Container| !options.of_container(&it.name).is_on("skip");
    let wrapped = Vec::from_iter(pod.containers.iter().filter(is_wrapped));
    let names = Vec::from_iter(wrapped.iter().map(|container| &*container.name));
    let plan_one = |container: &&Container| {
        let mut own = Findings::default();
        let options = options.of_container(&container.name);
        let mut unit = plan_unit(container, pod, options, &mut own);
        own.refusals
            .extend(order_problem(&container.name, &names, options));
        if names.len() > 1 {
            unit.flags.push(format!("--units={}", names.join(",")));
        }
        findings.absorb(&format!("container {}", container.name), own);
        unit
    };
    wrapped.iter().map(plan_one).collect()
}

fn plan_unit(container: &Container, pod: &Pod, options: Options, findings: &mut Findings) -> Unit {
    let mut unit = Unit {
        name: container.name.clone(),
        flags: Vec::new(),
        entrypoint: options.command().filter(|_| container.command.is_empty()),
        lag: 0,
        longer_grace: None,
    };
    if container.command.is_empty() && unit.entrypoint.is_none() {
        findings.refusals.push(format!(
            "it has no command, and the shim cannot see the image's entrypoint; set command, or the annotation {}: '[\"PROGRAM\", \"ARGUMENT\"]', or leave it out with {}: \"true\"",
            options.key("command"),
            options.key("skip"),
        ));
    }
    match checks::plan(container, options, pod.host_network) {
        Ok(checks) => {
            (unit.flags, unit.lag) = (checks.flags, checks.lag);
            findings.notes.extend(checks.notes);
        }
        Err(refusal) => findings.refusals.push(refusal),
    }

    // The grace period is the time that the daemon had to stop in before.
    let grace = pod
        .termination_grace_period_seconds
        .unwrap_or(DEFAULT_GRACE);
    let grace = Duration::from_secs(u64::from(grace).clamp(1, LONGEST));
    let stop_timeout = options.duration("stop-timeout").unwrap_or(grace);
    unit.longer_grace = (stop_timeout > grace).then(|| stop_timeout.as_secs() + GRACE_MARGIN);
    unit.flags
        .push(format!("--stop-timeout={}", spell(stop_timeout)));
    let signal = (options.get("stop-signal")).or(container.lifecycle.stop_signal.as_deref());
    if let Some(Err(mend)) = signal.map(options::signal) {
        let key = options.key("stop-signal");
        (findings.refusals).push(format!(
            "the shim does not know its lifecycle.stopSignal; in the annotation {key}, {mend}"
        ));
    }
    (unit.flags).extend(signal.map(|signal| format!("--stop-signal={signal}")));

    unit.flags.extend(sockets(pod, options, findings));
    unit.flags
        .extend(hooks::flags(container, grace, options, findings));
    (unit.flags).extend(
        options
            .list("needs")
            .map(|needed| format!("--needs={needed}")),
    );
    unit
}

fn sockets(pod: &Pod, options: Options, findings: &mut Findings) -> Vec<String> {
    let mut flags = Vec::from_iter(options.list("listen").map(|it| format!("--listen={it}")));
    if options.is_on("keep-sockets") {
        flags.push("--keep-sockets".into());
    }
    if !flags.is_empty() && !pod.host_network {
        (findings.notes).push("without hostNetwork only Unix sockets pass to the next pod".into());
    }
    if options.get("mode") == Some("overlap") {
        flags.push("--mode=overlap".into());
        flags.extend((!pod.host_network).then(|| "--own-address".into()));
    }
    flags
}

fn order_problem(name: &str, units: &[&str], options: Options) -> Option<String> {
    let key = options.key("needs");
    if let Some(unknown) = options.list("needs").find(|it| !units.contains(it)) {
        return Some(format!(
            "annotation {key}: no container {unknown} runs under a shim"
        ));
    }
    let mut reached = Vec::from_iter(options.list("needs"));
    let mut next = 0;
    while let Some(unit) = reached.get(next) {
        for needed in options.of_container(unit).list("needs") {
            if !reached.contains(&needed) && units.contains(&needed) {
                reached.push(needed);
            }
        }
        next += 1;
    }
    (reached.contains(&name)).then(|| format!("annotation {key}: it would wait for itself"))
}
