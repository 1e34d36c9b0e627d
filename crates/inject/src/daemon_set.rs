//! Rewrites one DaemonSet. An earlier injection is always undone first, which makes this idempotent.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use nodebaton_core::names::is_object_name;
use nodebaton_proto::names::CHECKSUM;
use serde_json::Value;

use crate::{
    checksum::{self, Store},
    config_copies::{self, Copies, parts},
    findings::Findings,
    host_disk::HostDisk,
    image::Images,
    json_path,
    model::{self, DaemonSet, Pod, Service},
    network,
    options::{self, Options},
    overrides::Overrides,
    pod_patch::{self, Choices},
    replaced::Replaced,
    settings::{Format, Goal, Settings},
    strategy,
    undo::{self, PodRecord, PreviousInjection},
    unit::{self, Unit},
};

/// Keeps the work on a pod, which is quadratic in places, small.
const MAX_CONTAINERS: usize = 100;

/// The API server ignores even a null in another manager's field.
const SERVER_SIDE_NOTE: &str = "a server-side apply cannot remove the probes, hooks and ports that another field manager wrote; --adopt gets past those of a client-side `kubectl apply`, and for any other use `kubectl replace -f -` this once";

/// The objects that came with the DaemonSets.
#[derive(Default)]
pub(crate) struct Related {
    pub services: Vec<Service>,
    pub store: Store,
    pub overrides: Overrides,
}

/// After a refusal, `object` is of no use.
pub(crate) fn rewrite(object: &mut Value, related: &Related, settings: &Settings) -> Findings {
    let mut findings = Findings::default();
    strategy::drop_suspension(object);
    let result = undo::restore(object).and_then(|earlier| {
        let mut set: DaemonSet = model::view(object)?;
        let pod = &set.spec.template.spec;
        findings.containers = pod.all_containers().map(|it| it.name.clone()).collect();
        if settings.goal != Goal::Remove && !related.overrides.0.is_empty() {
            related.overrides.apply(object, pod);
            set = model::view(object)?;
        }
        match settings.goal {
            Goal::Remove => check_removal(&set, earlier.is_some(), &mut findings),
            _ => inject(object, &set, earlier, related, settings, &mut findings),
        }
    });
    findings
        .refusals
        .extend(result.err().map(|it| it.to_string()));
    findings
}

fn check_removal(set: &DaemonSet, was_injected: bool, findings: &mut Findings) -> Result<()> {
    if pod_patch::runs_shim(&set.spec.template.spec) {
        bail!(
            "its shim was not put there by inject, so the original is not known; take it out by hand"
        );
    }
    if was_injected && set.spec.surges() {
        findings.note("its own maxSurge is back, so old and new daemon will run side by side");
    }
    Ok(())
}

fn inject(
    object: &mut Value,
    set: &DaemonSet,
    earlier: Option<PreviousInjection>,
    related: &Related,
    settings: &Settings,
    findings: &mut Findings,
) -> Result<()> {
    let (is_first, earlier) = (earlier.is_none(), earlier.unwrap_or_default());
    let pod = &set.spec.template.spec;
    if !(1..=MAX_CONTAINERS).contains(&pod.long_running().count()) || pod.containers.is_empty() {
        bail!("spec.template.spec.containers must have 1 to {MAX_CONTAINERS} containers");
    }
    // What is replaced in a container is recorded under its name.
    let mut names = BTreeSet::new();
    if let Some(duplicate) = pod.all_containers().find(|it| !names.insert(&it.name)) {
        let name = &duplicate.name;
        bail!("two containers have the name {name:?}; give each its own");
    }
    findings.refusals = options::problems(set);
    if pod_patch::runs_shim(pod) {
        findings.note("it is left as it is, since its shim was put there by hand");
        return Ok(());
    }
    let mut images = Images {
        lookup: &*settings.lookup,
        earlier: earlier.images,
        used: Default::default(),
    };
    let mut units = unit::plan(set, &mut images, earlier.keeps_old_defaults, findings);
    if units.is_empty() {
        return Ok(());
    }
    findings.refusals.extend(validate(set, &units));
    network::check(set, &mut units, &related.services, findings);
    check_init_containers(pod, &units, findings);
    let checksums = match settings.format {
        Format::Yaml => checksum::compute(
            set,
            &related.store,
            &earlier.checksum,
            &settings.checksum_key,
            findings,
        ),
        // A patch stays as it is when the configuration changes.
        Format::Patch => {
            findings.notes.extend(checksum::reads_any(pod).then(|| "a patch makes no copy of ConfigMaps and Secrets, so a rollback cannot undo a change of one; give each version a name of its own, and keep the old one until the rollout is done".into()));
            checksum::Checksums::default()
        }
    };
    let late_namespace = earlier.choices.late_namespace || set.metadata.namespace.is_empty();
    let disk = HostDisk {
        namespace: (!late_namespace).then(|| set.metadata.namespace.clone()),
        daemon_set: set.metadata.name.clone(),
    };
    let copies = config_copies::plan(
        set,
        &units,
        &checksums,
        &earlier.live_paths,
        disk,
        &mut images,
        findings,
    );
    findings
        .refusals
        .extend(pod_patch::conflicts(set, &units, &copies));
    let mut image = settings.image.clone().or(earlier.choices.image);
    if earlier.has_old_shim && settings.image.is_none() {
        image = image.as_deref().map(pod_patch::with_current_tag);
        findings.note("an earlier release's shim does not know today's flags, so its image gets this release's tag; pass --image to name another");
    }
    if image.is_none() {
        findings.note(format!(
            "the shim comes from {}, which must be on every node; to name a registry, pass --image or set NODEBATON_IMAGE",
            pod_patch::DEFAULT_IMAGE
        ));
    }
    write_strategy(object, set, &units, settings.goal, findings)?;
    // Only then is it known to run without a shim. Most manifests are new, and need no such note.
    if is_first && (settings.goal == Goal::Adopt || object["metadata"]["uid"].is_string()) {
        findings.note(SERVER_SIDE_NOTE);
    }

    let choices = Choices {
        image,
        late_namespace,
        adopts: settings.goal == Goal::Adopt,
    };
    let template = json_path::place(object, &["spec", "template"]);
    let checksum = Some(checksums.text).filter(|text| !text.is_empty());
    json_path::set(
        template,
        &["metadata", "annotations", CHECKSUM],
        checksum.into(),
    );
    let record = PodRecord {
        parts: copies.parts(),
        live_paths: copies.live_paths.clone(),
        images: images.used,
        chooses_mode: Some(!earlier.keeps_old_defaults),
        ..PodRecord::default()
    };
    write_template(template, set, &units, &copies, &choices, record, findings)
}

fn check_init_containers(pod: &Pod, units: &[Unit], findings: &mut Findings) {
    let mut sidecar = None;
    for container in &pod.init_containers {
        let name = &container.name;
        if container.is_sidecar() {
            if unit::is_wrapped(container, units) {
                sidecar = Some(name);
            }
            continue;
        }
        let context = &container.security_context;
        let is_privileged =
            context.privileged || (pod.host_network && !context.capabilities.add.is_empty());
        let reach = match pod.writable_host_path(container) {
            Some(path) => Some(format!("the host's {path}")),
            None => is_privileged.then(|| "the host".into()),
        };
        findings.notes.extend(reach.map(|reach| format!(
            "init container {name} can change {reach} while the old daemon serves, and a rollback cannot undo that"
        )));
        findings.notes.extend(sidecar.map(|sidecar| format!(
            "init container {name} now runs before the daemon of the sidecar {sidecar} starts; if it needs that, the new pod never becomes ready"
        )));
    }
}

fn validate(set: &DaemonSet, units: &[Unit]) -> Vec<String> {
    let mut problems = Vec::new();
    // These become paths on the host and parts of the shim's flags.
    let namespace = Some(&set.metadata.namespace).filter(|it| !it.is_empty());
    let names = [("metadata.name", &set.metadata.name)]
        .into_iter()
        .chain(namespace.map(|it| ("metadata.namespace", it)))
        .chain(units.iter().map(|unit| ("the container name", &unit.name)));
    for (field, name) in names {
        if !is_object_name(name) {
            problems.push(format!(
                "{field} {name:?} is not a name; use lower-case letters, digits and '-'"
            ));
        }
    }
    if set.spec.template.spec.os.name == "windows" {
        let skip = Options::of_pod(set).key("skip");
        problems.push(format!(
            "the shim runs only on Linux; set the annotation {skip}: \"true\""
        ));
    }
    problems
}

fn write_strategy(
    object: &mut Value,
    set: &DaemonSet,
    units: &[Unit],
    goal: Goal,
    findings: &mut Findings,
) -> Result<()> {
    let mut replaced = Replaced::default();
    let delete_first = goal == Goal::Adopt;
    let rolling = strategy::rolling_update(&set.spec, delete_first)?;
    if strategy::updates_all_at_once(&rolling) {
        findings.note("maxSurge is 100%, so there is no first node and a bad release reaches every node at once; lower maxUnavailable or maxSurge");
    }
    strategy::write(&mut replaced, object, rolling);
    if delete_first {
        findings.note(
            "this rollout deletes each old pod first; when it is done, inject the same manifest again without --adopt",
        );
    }
    let given = set.spec.min_ready_seconds;
    let least = strategy::required_min_ready_seconds(units);
    if u64::from(given) < least {
        replaced.set(object, "spec.minReadySeconds", least.into());
        findings.notes.extend((given > 0).then(|| {
            format!("minReadySeconds goes from {given} to {least}, or the old pod would be gone before the probes showed a failure")
        }));
    }
    undo::write_record(object, replaced, PodRecord::default())
}

fn write_template(
    template: &mut Value,
    set: &DaemonSet,
    units: &[Unit],
    copies: &Copies,
    choices: &Choices,
    mut record: PodRecord,
    findings: &mut Findings,
) -> Result<()> {
    let mut replaced = Replaced::default();
    if let Some(grace) = units.iter().filter_map(|unit| unit.longer_grace).max() {
        replaced.set(template, "spec.terminationGracePeriodSeconds", grace.into());
        findings.note(format!(
            "terminationGracePeriodSeconds goes up to {grace}, to outlast the stop timeout"
        ));
    }
    let pod = json_path::place(template, &["spec"]);
    for container in json_path::containers_mut(pod) {
        let name = container["name"].as_str().unwrap_or_default().to_owned();
        let unit = units.iter().find(|unit| unit.name == name);
        let Some(config) = config_copies::redirect(container, copies) else {
            continue;
        };
        if let Some(unit) = unit {
            let replaced = pod_patch::wrap(container, unit, set, choices, &config);
            record.containers.insert(name.clone(), replaced);
        } else if !config.flags.is_empty() {
            let entrypoint = copies.entrypoints.get(&name);
            let replaced = pod_patch::wrap_init(container, entrypoint, choices, &config);
            record.containers.insert(name.clone(), replaced);
        }
        if !config.read_only.is_empty() {
            record.read_only.insert(name, config.read_only);
        }
    }
    parts::split(pod, &record.parts);
    record.optional = copies.optional.apply(pod, findings);
    pod_patch::add_installer(pod, &set.metadata, choices, units, copies);
    undo::write_record(template, replaced, record)
}
