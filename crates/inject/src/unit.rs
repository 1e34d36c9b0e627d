//! Decides which containers run under the shim, and the flags of each one's shim.

use std::time::Duration;

use crate::{
    checks::{self, MAX_SECONDS, format_span},
    findings::Findings,
    hooks,
    image::Images,
    mode,
    model::{Container, DaemonSet, Pod},
    names::PROBE,
    options::{self, Mode, Options},
};

const DEFAULT_GRACE: u32 = 30;
/// Lets the shim kill a daemon that will not stop, and release the lock, before the kubelet kills both.
const GRACE_MARGIN: u64 = 5;

/// With one of these the old daemon stops after a hand-off, in overlap mode too.
const ORDERING_FLAGS: [&str; 6] = [
    "--hook=before=",
    "--hook=drain=",
    "--hook=save=",
    "--hook=restore=",
    "--hook=after=",
    "--needs=",
];

/// A container that runs under a shim.
pub(crate) struct Unit {
    pub name: String,
    pub flags: Vec<String>,
    /// The daemon's command, if the container has none of its own.
    pub entrypoint: Option<Vec<String>>,
    /// See [`checks::Checks::lag`].
    pub lag: u64,
    /// The grace period that it needs, in seconds, if the pod's is too short.
    pub longer_grace: Option<u64>,
    /// Whether its daemon keeps running in a parked pod.
    pub stands_by: bool,
    /// The shim runs the container's preStop only for a signal that it knows to mean the end, and the
    /// image's STOPSIGNAL was not looked up.
    pub must_announce_stop: bool,
}

impl Unit {
    /// Whether a check or a hook runs `nodebaton probe`.
    pub(crate) fn needs_probe(&self) -> bool {
        self.flags.iter().any(|flag| match flag.split_once('=') {
            Some(("--ready" | "--live", check)) => {
                check.starts_with("https:") || check.starts_with("grpc:")
            }
            Some(("--hook", hook)) => hook.contains(&format!("\"{PROBE}\"")),
            _ => false,
        })
    }
}

pub(crate) fn is_wrapped(container: &Container, units: &[Unit]) -> bool {
    units.iter().any(|unit| unit.name == container.name)
}

pub(crate) fn plan(
    set: &DaemonSet,
    images: &mut Images,
    keeps_old_defaults: bool,
    findings: &mut Findings,
) -> Vec<Unit> {
    let (pod, options) = (&set.spec.template.spec, Options::of_pod(set));
    let needs_shim = |it: &&Container| match options.of_container(&it.name).get("skip") {
        Some(skip) => skip != "true",
        None if it.is_sidecar() => {
            !keeps_old_defaults && (pod.host_network || pod.writable_host_path(it).is_some())
        }
        None => true,
    };
    let wrapped = Vec::from_iter(pod.long_running().filter(needs_shim));
    let names = Vec::from_iter(wrapped.iter().map(|container| &*container.name));
    let sidecars = wrapped.iter().filter(|it| it.is_sidecar());
    let sidecars = Vec::from_iter(sidecars.map(|it| &*it.name));
    // The kubelet starts sidecars in their order, and the other containers after them.
    let needs = |name: &str| {
        let earlier = sidecars.iter().copied().take_while(|it| *it != name);
        let name = names.iter().find(|it| **it == name).unwrap_or(&"");
        let given = Vec::from_iter(options.of_container(name).list("needs"));
        let implied = Vec::from_iter(earlier.filter(|it| !given.contains(it)));
        [given, implied].concat()
    };
    let choice = mode::choose(set, &wrapped, keeps_old_defaults);
    let plan_one = |container: &&Container| {
        let mut own = Findings::default();
        let options = options.of_container(&container.name);
        let choice = choice.for_container(options);
        own.notes.push(choice.describe());
        let mut unit = plan_unit(container, pod, choice.mode, options, images, &mut own);
        own.refusals
            .extend(order_problem(&container.name, &names, needs, options));
        for needed in needs(&container.name) {
            unit.flags.push(format!("--needs={needed}"));
        }
        unit.stands_by = choice.mode == Mode::Overlap
            && !(unit.flags.iter())
                .any(|flag| ORDERING_FLAGS.iter().any(|it| flag.starts_with(it)));
        if names.len() > 1 {
            unit.flags.push(format!("--units={}", names.join(",")));
        }
        findings.merge(&format!("container {}", container.name), own);
        unit
    };
    wrapped.iter().map(plan_one).collect()
}

fn plan_unit(
    container: &Container,
    pod: &Pod,
    mode: Mode,
    options: Options,
    images: &mut Images,
    findings: &mut Findings,
) -> Unit {
    let entrypoint = images.entrypoint(container, pod, options, findings);
    let checks = checks::plan(container, options, pod, mode, findings);
    let mut flags = checks.flags;

    // The grace period is the time that the daemon had to stop in before.
    let grace = (pod.termination_grace_period_seconds).unwrap_or(DEFAULT_GRACE);
    let grace = Duration::from_secs(u64::from(grace).clamp(1, MAX_SECONDS));
    let stop_timeout = options.duration("stop-timeout").unwrap_or(grace);
    flags.push(format!("--stop-timeout={}", format_span(stop_timeout)));
    let own_signal =
        (container.lifecycle.stop_signal.as_deref()).or(entrypoint.stop_signal.as_deref());
    let signal = options.get("stop-signal").or(own_signal);
    if let (None, Some(Err(fix))) = (options.get("stop-signal"), own_signal.map(options::signal)) {
        let key = options.key("stop-signal");
        findings.refuse(format!(
            "the shim does not know its lifecycle.stopSignal or its image's STOPSIGNAL; in the annotation {key}, {fix}"
        ));
    }
    flags.extend(signal.map(|signal| format!("--stop-signal={signal}")));
    let was_looked_up = container.command.is_empty() && options.get("command").is_none();
    let must_announce_stop =
        container.lifecycle.pre_stop.is_some() && signal.is_none() && !was_looked_up;
    findings.notes.extend(must_announce_stop.then(|| format!(
        "a hand-off stops it with TERM; if its image has another STOPSIGNAL, name that in the annotation {}",
        options.key("stop-signal")
    )));
    flags.extend(sockets(pod, mode, options, findings));
    flags.extend(hooks::flags(container, grace, mode, options, findings));
    Unit {
        name: container.name.clone(),
        flags,
        entrypoint: entrypoint.command,
        lag: checks.lag,
        longer_grace: (stop_timeout > grace).then(|| stop_timeout.as_secs() + GRACE_MARGIN),
        stands_by: false,
        must_announce_stop,
    }
}

fn sockets(pod: &Pod, mode: Mode, options: Options, findings: &mut Findings) -> Vec<String> {
    let mut flags = Vec::from_iter(options.list("listen").map(|it| format!("--listen={it}")));
    if options.keeps_sockets(pod) {
        flags.push("--keep-sockets".into());
    }
    if !flags.is_empty() && !pod.host_network {
        findings.note("without hostNetwork only Unix sockets pass to the next pod");
    }
    if mode == Mode::Overlap {
        flags.push("--mode=overlap".into());
        flags.extend((!pod.host_network).then(|| "--own-address".into()));
    }
    flags
}

fn order_problem<'a>(
    name: &str,
    units: &[&str],
    needs: impl Fn(&str) -> Vec<&'a str>,
    options: Options,
) -> Option<String> {
    let key = options.key("needs");
    if let Some(unknown) = options.list("needs").find(|it| !units.contains(it)) {
        return Some(format!(
            "annotation {key}: no container {unknown} runs under a shim"
        ));
    }
    let mut reached = needs(name);
    let mut next = 0;
    while let Some(unit) = reached.get(next) {
        for needed in needs(unit) {
            if !reached.contains(&needed) && units.contains(&needed) {
                reached.push(needed);
            }
        }
        next += 1;
    }
    (reached.contains(&name)).then(|| format!("annotation {key}: it would wait for itself"))
}
