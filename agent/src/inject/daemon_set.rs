//! One DaemonSet's rewriting. It always starts by undoing an earlier one, which makes it idempotent.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    checksum::{self, Store},
    manifests::{Goal, Settings},
    model::{self, DaemonSet, Service},
    network,
    options::{self, Options},
    original::{self, Earlier, Replaced},
    shape::{self, Choices},
    strategy, tree,
    unit::{self, Unit},
};
use crate::cluster::is_object_name;

/// Keeps the work on a pod, which is quadratic in places, small.
const MOST_CONTAINERS: usize = 100;

/// The objects that came with the DaemonSets.
#[derive(Default)]
pub(super) struct Neighbours {
    pub(super) services: Vec<Service>,
    pub(super) store: Store,
}

/// All that is wrong is collected, so that one run shows everything there is to mend.
#[derive(Default)]
pub(super) struct Findings {
    pub(super) refusals: Vec<String>,
    pub(super) notes: Vec<String>,
}

impl Findings {
    pub(super) fn absorb(&mut self, subject: &str, other: Self) {
        let about = |text: &String| format!("{subject}: {text}");
        self.refusals.extend(other.refusals.iter().map(about));
        self.notes.extend(other.notes.iter().map(about));
    }
}

/// After a refusal, `object` is of no use.
pub(super) fn rewrite(
    object: &mut Value,
    neighbours: &Neighbours,
    settings: &Settings,
) -> Findings {
    let mut findings = Findings::default();
    let result = original::restore(object).and_then(|earlier| {
        let set = model::view(object)?;
        match settings.goal {
            Goal::Remove => check_removal(&set, earlier.is_some(), &mut findings),
            _ => inject(
                object,
                &set,
                earlier.unwrap_or_default(),
                neighbours,
                settings,
                &mut findings,
            ),
        }
    });
    findings.refusals.extend(result.err());
    findings
}

fn check_removal(
    set: &DaemonSet,
    was_injected: bool,
    findings: &mut Findings,
) -> Result<(), String> {
    if set
        .spec
        .template
        .spec
        .containers
        .iter()
        .any(shape::runs_shim)
    {
        return Err("its shim was not put there by inject, so the original is not known; take it out by hand".into());
    }
    if was_injected && strategy::surges(&set.spec) {
        findings
            .notes
            .push("its own maxSurge is back, so old and new daemon will run side by side".into());
    }
    Ok(())
}

fn inject(
    object: &mut Value,
    set: &DaemonSet,
    earlier: Earlier,
    neighbours: &Neighbours,
    settings: &Settings,
    findings: &mut Findings,
) -> Result<(), String> {
    let pod = &set.spec.template.spec;
    if !(1..=MOST_CONTAINERS).contains(&pod.containers.len()) {
        return Err(format!(
            "spec.template.spec.containers must have 1 to {MOST_CONTAINERS} containers"
        ));
    }
    // What is replaced in a container is recorded under its name.
    let mut names = BTreeSet::new();
    if let Some(twin) = pod.containers.iter().find(|it| !names.insert(&it.name)) {
        return Err(format!(
            "two containers have the name {:?}; give each its own",
            twin.name
        ));
    }
    findings.refusals = options::problems(set);
    if !findings.refusals.is_empty() {
        return Ok(());
    }
    if pod.containers.iter().any(shape::runs_shim) {
        findings
            .notes
            .push("it is left as it is, since its shim was put there by hand".into());
        return Ok(());
    }
    let units = unit::plan(set, findings);
    if units.is_empty() {
        return Ok(());
    }
    findings.refusals.extend(obstacles(set, &units));
    network::examine(set, &units, &neighbours.services, findings);
    let checksum = checksum::stamp(
        set,
        &neighbours.store,
        &earlier.checksum,
        &settings.checksum_key,
        findings,
    );
    write_strategy(object, set, &units, settings.goal, findings)?;

    let choices = Choices {
        image: settings.image.clone().or(earlier.choices.image),
        late_namespace: earlier.choices.late_namespace || set.metadata.namespace.is_empty(),
    };
    let template = tree::place(object, &["spec", "template"]);
    let checksum = Some(checksum).filter(|text| !text.is_empty());
    tree::set(
        template,
        &["metadata", "annotations", checksum::ANNOTATION],
        checksum.into(),
    );
    write_template(template, set, &units, &choices, findings)
}

fn obstacles(set: &DaemonSet, units: &[Unit]) -> Vec<String> {
    let mut obstacles = shape::clashes(set, units);
    // These become paths on the host and parts of the shim's flags.
    let namespace = Some(&set.metadata.namespace).filter(|it| !it.is_empty());
    let names = [("metadata.name", &set.metadata.name)]
        .into_iter()
        .chain(namespace.map(|it| ("metadata.namespace", it)))
        .chain(units.iter().map(|unit| ("the container name", &unit.name)));
    for (field, name) in names {
        if !is_object_name(name) {
            obstacles.push(format!(
                "{field} {name:?} is not a name; use lower-case letters, digits and '-'"
            ));
        }
    }
    if set.spec.template.spec.os.name == "windows" {
        let skip = Options::of_pod(set).key("skip");
        obstacles.push(format!(
            "the shim runs only on Linux; set the annotation {skip}: \"true\""
        ));
    }
    obstacles
}

fn write_strategy(
    object: &mut Value,
    set: &DaemonSet,
    units: &[Unit],
    goal: Goal,
    findings: &mut Findings,
) -> Result<(), String> {
    let mut replaced = Replaced::default();
    let delete_first = goal == Goal::Adopt;
    let update_strategy = strategy::update_strategy(&set.spec, delete_first)?;
    replaced.set(object, "spec.updateStrategy", update_strategy);
    if delete_first {
        findings.notes.push(
            "this rollout deletes each old pod first; when it is done, inject again without --adopt, which restarts nothing".into(),
        );
    }
    let (given, least) = (
        set.spec.min_ready_seconds,
        strategy::least_min_ready_seconds(units),
    );
    if u64::from(given) < least {
        replaced.set(object, "spec.minReadySeconds", least.into());
        findings.notes.extend((given > 0).then(|| {
            format!("minReadySeconds goes from {given} to {least}, or the old pod would be gone before the probes showed a failure")
        }));
    }
    original::keep(object, replaced, BTreeMap::new())
}

fn write_template(
    template: &mut Value,
    set: &DaemonSet,
    units: &[Unit],
    choices: &Choices,
    findings: &mut Findings,
) -> Result<(), String> {
    let (mut replaced, mut containers) = (Replaced::default(), BTreeMap::new());
    if let Some(grace) = units.iter().filter_map(|unit| unit.longer_grace).max() {
        replaced.set(template, "spec.terminationGracePeriodSeconds", grace.into());
        (findings.notes).push(format!(
            "terminationGracePeriodSeconds goes up to {grace}, to outlast the stop timeout"
        ));
    }
    let pod = tree::place(template, &["spec"]);
    shape::furnish(pod, &set.metadata, choices);
    for container in tree::items_mut(pod, "containers") {
        if let Some(unit) = units.iter().find(|unit| container["name"] == *unit.name) {
            containers.insert(
                unit.name.clone(),
                shape::wrap(container, unit, set, choices),
            );
        }
    }
    original::keep(template, replaced, containers)
}
