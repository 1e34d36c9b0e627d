//! Ports and Services, which assume that a node has one pod of a DaemonSet.

use super::{
    daemon_set::Findings,
    model::{Container, DaemonSet, NumberOrName, Pod, Service, may_be_together},
    options::Options,
    unit::Unit,
};

pub(super) fn examine(
    set: &DaemonSet,
    units: &[Unit],
    services: &[Service],
    findings: &mut Findings,
) {
    let (template, options) = (&set.spec.template, Options::of_pod(set));
    let pod = &template.spec;
    let sidecars = (pod.init_containers.iter()).filter(|it| it.restart_policy == "Always");
    let (wrapped, bare): (Vec<_>, Vec<_>) = (pod.containers.iter().chain(sidecars))
        .partition(|container| units.iter().any(|unit| unit.name == container.name));
    examine_ports(pod, &wrapped, &bare, findings);

    let selects = |service: &&Service| {
        let (selector, labels) = (&service.spec.selector, &template.metadata.labels);
        may_be_together(&service.metadata.namespace, &set.metadata.namespace)
            && service.spec.r#type != "ExternalName"
            && !selector.is_empty()
            && (selector.iter()).all(|(key, value)| labels.get(key) == Some(value))
    };
    for service in services.iter().filter(selects) {
        let is_allowed = (options.list("allow-services")).any(|it| it == service.metadata.name);
        findings.refusals.extend(match pod.host_network {
            // Both pods have the node's address, so all traffic reaches the daemon that serves.
            true => lost_port(service, &wrapped),
            false if is_allowed || reaches_only(service, &bare) => None,
            false => Some(format!(
                "Service {} would send traffic to a parked pod, which is Ready but has no daemon; set hostNetwork: true, or if that does no harm, name it in the annotation {}",
                service.metadata.name,
                options.key("allow-services"),
            )),
        });
    }
}

fn examine_ports(pod: &Pod, wrapped: &[&Container], bare: &[&Container], findings: &mut Findings) {
    if !pod.host_network {
        for Container { name, ports, .. } in wrapped.iter().chain(bare) {
            findings.refusals.extend(ports.iter().find(|port| port.host_port != 0).map(|port| {
                format!(
                    "container {name}: hostPort {} would leave the new pod Pending beside the old one; remove it, or set hostNetwork: true",
                    port.host_port
                )
            }));
        }
        return;
    }
    for Container { name, ports, .. } in bare {
        findings.refusals.extend(ports.first().map(|port| {
            format!(
                "container {name}: it has no shim, so old and new pod would both want the host's port {}; run it under the shim, or remove its ports if it can share them",
                port.container_port
            )
        }));
    }
    for Container { name, ports, .. } in wrapped {
        let names = ports.iter().map(|port| &*port.name);
        let names = Vec::from_iter(names.filter(|name| !name.is_empty())).join(", ");
        if !names.is_empty() {
            findings.notes.push(format!(
                "container {name}: its ports are no longer declared, or the new pod would stay Pending; whatever finds them by name ({names}) needs their numbers"
            ));
        }
    }
}

fn lost_port(service: &Service, wrapped: &[&Container]) -> Option<String> {
    let targets = (service.spec.ports.iter()).filter_map(|port| port.target_port.as_ref());
    let mut named = targets.filter(|target| matches!(target, NumberOrName::Name(_)));
    let declared = || wrapped.iter().flat_map(|container| &container.ports);
    let port = named.find_map(|target| declared().find(|port| port.is(target)))?;
    Some(format!(
        "Service {} has targetPort: {}, but two pods on the host's network can declare no ports; write targetPort: {}",
        service.metadata.name, port.name, port.container_port
    ))
}

/// Containers with no shim keep running in a parked pod.
fn reaches_only(service: &Service, containers: &[&Container]) -> bool {
    let declared = || containers.iter().flat_map(|container| &container.ports);
    let ports = &service.spec.ports;
    !ports.is_empty()
        && ports.iter().all(|port| {
            let same = NumberOrName::Number(port.port.into());
            declared().any(|it| it.is(port.target_port.as_ref().unwrap_or(&same)))
        })
}
