//! Checks and adapts ports and Services, which are written for one pod on a node and now meet two.

use anyhow::{Result, bail};
use serde_json::Value;

use crate::{
    findings::{Findings, NumberedPort},
    json_path,
    model::{Container, DaemonSet, NumberOrName, Pod, Service, ServicePort, may_share_namespace},
    options::Options,
    unit::{self, Unit},
};

pub(crate) fn check(
    set: &DaemonSet,
    units: &mut [Unit],
    services: &[Service],
    findings: &mut Findings,
) {
    let (template, options) = (&set.spec.template, Options::of_pod(set));
    let pod = &template.spec;
    let (wrapped, bare): (Vec<_>, Vec<_>) =
        (pod.long_running()).partition(|it| unit::is_wrapped(it, units));
    check_ports(pod, &wrapped, &bare, findings);

    let selects = |(_, service): &(usize, &Service)| {
        let (selector, labels) = (&service.spec.selector, &template.metadata.labels);
        may_share_namespace(&service.metadata.namespace, &set.metadata.namespace)
            && service.spec.r#type != "ExternalName"
            && !selector.is_empty()
            && (selector.iter()).all(|(key, value)| labels.get(key) == Some(value))
    };
    let stands_by = units.iter().all(|unit| unit.stands_by);
    for (index, service) in services.iter().enumerate().filter(selects) {
        let is_allowed = (options.list("allow-services")).any(|it| it == service.metadata.name);
        if pod.host_network {
            // Both pods have the node's address, so all traffic reaches the daemon that serves.
            findings.ports.extend(lost_ports(index, service, &wrapped));
        } else if !is_allowed
            && !stands_by
            && let Err(what) = forward(service, pod, units)
        {
            findings.refuse(format!(
                "Service {} would send traffic to a parked pod, which is Ready but has no daemon, and the shim cannot relay {what}; set hostNetwork: true, or use overlap mode, or if that does no harm, name it in the annotation {}",
                service.metadata.name,
                options.key("allow-services"),
            ));
        }
    }
}

/// Has a parked pod relay the Service's connections, or says what cannot be relayed.
fn forward(service: &Service, pod: &Pod, units: &mut [Unit]) -> Result<()> {
    if service.spec.ports.is_empty() {
        bail!("a Service that names no ports");
    }
    for port in &service.spec.ports {
        let target = target(port);
        let declared = (pod.long_running()).find_map(|container| {
            let port = container.ports.iter().find(|it| it.is(&target))?;
            let unit = units.iter().position(|it| it.name == container.name);
            Some((unit, port.container_port.into()))
        });
        let (unit, number) = match (declared, target) {
            (Some(declared), _) => declared,
            (None, NumberOrName::Number(number)) => (Some(0), number),
            // The pod is no endpoint for a name that it does not declare.
            (None, NumberOrName::Name(_)) => continue,
        };
        // A container with no shim keeps running in a parked pod.
        let Some(unit) = unit.and_then(|index| units.get_mut(index)) else {
            continue;
        };
        if !matches!(&*port.protocol, "" | "TCP") {
            bail!("{}", port.protocol);
        }
        let kind = &*service.spec.r#type;
        if !matches!(kind, "" | "ClusterIP") {
            bail!("a {kind} without hiding its clients' addresses");
        }
        let is_kept = |flag: &String| {
            flag == "--keep-sockets"
                || (flag.starts_with("--listen=") && flag.ends_with(&format!(":{number}")))
        };
        if unit.flags.iter().any(is_kept) {
            bail!("port {number}, whose socket is kept");
        }
        let flag = format!("--forward={number}");
        if !unit.flags.contains(&flag) {
            unit.flags.push(flag);
        }
    }
    Ok(())
}

fn target(port: &ServicePort) -> NumberOrName {
    match &port.target_port {
        None | Some(NumberOrName::Number(0)) => NumberOrName::Number(port.port.into()),
        Some(target) => target.clone(),
    }
}

fn check_ports(pod: &Pod, wrapped: &[&Container], bare: &[&Container], findings: &mut Findings) {
    if !pod.host_network {
        for Container { name, ports, .. } in wrapped.iter().chain(bare) {
            let taken = ports.iter().filter(|it| it.host_port != 0);
            let taken = Vec::from_iter(taken.map(|it| it.host_port.to_string())).join(", ");
            if !taken.is_empty() {
                findings.refuse(format!(
                    "container {name}: hostPort {taken} would leave the new pod Pending beside the old one; remove it, or set hostNetwork: true"
                ));
            }
        }
        return;
    }
    for container @ Container { name, ports, .. } in bare {
        if let Some(port) = ports.first() {
            findings.refuse(format!(
                "container {name}: it has no shim, so old and new pod would both want the host's port {}; run it under the shim, or remove its ports if it can share them",
                port.container_port
            ));
        } else if seems_to_listen(container) {
            findings.note(format!(
                "container {name}: it has no shim but seems to listen on the host's network; if so, its twin in the new pod will crash and stall the rollout, so run it under the shim"
            ));
        }
    }
    for Container { name, ports, .. } in wrapped {
        let names = ports.iter().map(|port| &*port.name);
        let names = Vec::from_iter(names.filter(|name| !name.is_empty())).join(", ");
        if !names.is_empty() {
            findings.note(format!(
                "container {name}: for a hand-off its ports are no longer declared, or the new pod would stay Pending; whatever finds them by name ({names}), other than a Service in the input, needs their numbers"
            ));
        }
    }
}

fn seems_to_listen(container: &Container) -> bool {
    let is_address = |word: &String| {
        let has_port = word
            .rsplit_once(':')
            .is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        (has_port && !word.contains("://"))
            || ["-port", "-listen"].iter().any(|it| word.contains(it))
    };
    let mut words = container.command.iter().chain(&container.args);
    container.probes().any(|probe| probe.exec.is_none()) || words.any(is_address)
}

fn lost_ports(index: usize, service: &Service, wrapped: &[&Container]) -> Vec<NumberedPort> {
    let targets = (service.spec.ports.iter()).filter_map(|port| port.target_port.as_ref());
    let named = targets.filter(|target| matches!(target, NumberOrName::Name(_)));
    let declared = || wrapped.iter().flat_map(|container| &container.ports);
    (named.filter_map(|target| declared().find(|port| port.is(target))))
        .map(|port| NumberedPort {
            service: index,
            name: port.name.clone(),
            number: port.container_port,
        })
        .collect()
}

/// Writes numbers for the names in a Service.
pub(crate) fn write_numbers(service: &mut Value, numbered: &[&NumberedPort]) -> Findings {
    let mut findings = Findings::default();
    let Some(spec) = service.get_mut("spec") else {
        return findings;
    };
    for port in json_path::items_mut(spec, "ports") {
        let mut matching = numbered.iter().filter(|it| port["targetPort"] == *it.name);
        let Some(NumberedPort { name, number, .. }) = matching.next() else {
            continue;
        };
        match matching.find(|it| it.number != *number) {
            Some(other) => findings.refuse(format!(
                "targetPort {name} is {number} in one DaemonSet and {} in another, and must become one number; give each a Service of its own",
                other.number
            )),
            None => {
                port["targetPort"] = (*number).into();
                findings.note(format!("targetPort {name} is now {number}"));
            }
        }
    }
    findings
}
