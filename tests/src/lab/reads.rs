//! The commonest reads, without kubectl, whose start would take most of a polling test's time.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use serde_json::Value;

use super::Lab;
use crate::wait::PATIENCE;

/// The lab's read-only `kubectl proxy`.
const PROXY: &str = "127.0.0.1:8001";

const CORE: &str = "api/v1";
const OURS: &str = "apis/nodebaton.io/v1alpha1";

/// Singular, plural, API and whether it has a namespace.
const KINDS: [(&str, &str, &str, bool); 10] = [
    ("node", "nodes", CORE, false),
    ("pod", "pods", CORE, true),
    ("event", "events", CORE, true),
    ("configmap", "configmaps", CORE, true),
    ("daemonset", "daemonsets", "apis/apps/v1", true),
    ("lease", "leases", "apis/coordination.k8s.io/v1", true),
    (
        "volumeattachment",
        "volumeattachments",
        "apis/storage.k8s.io/v1",
        false,
    ),
    ("fencejob", "fencejobs", OURS, true),
    ("fencepolicy", "fencepolicies", OURS, true),
    ("nodemaintenance", "nodemaintenances", OURS, false),
];

impl Lab {
    /// What `kubectl get` would print, or `None` if kubectl had better be asked, as for any error.
    pub(super) fn read_directly(&self, arguments: &[&str]) -> Option<Value> {
        let path = path(arguments, self.namespace())?;
        let answer = self.in_network(|| {
            let mut proxy = TcpStream::connect(PROXY).ok()?;
            proxy.set_read_timeout(Some(PATIENCE)).ok()?;
            let request = format!("GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n");
            proxy.write_all(request.as_bytes()).ok()?;
            let mut answer = String::new();
            proxy.read_to_string(&mut answer).ok().map(|_| answer)
        })?;
        let mut value: Value = serde_json::from_str(answer.split_once("\r\n\r\n")?.1).ok()?;
        if value["kind"] == "Status" {
            return (value["reason"] == "NotFound").then_some(Value::Null);
        }
        match value.get_mut("items").and_then(Value::as_array_mut) {
            Some(items) => items.iter_mut().for_each(drop_managed_fields),
            None => drop_managed_fields(&mut value),
        }
        Some(value)
    }
}

fn drop_managed_fields(object: &mut Value) {
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.remove("managedFields");
    }
}

fn path<'a>(arguments: &[&'a str], mut namespace: &'a str) -> Option<String> {
    let (mut words, mut query) = (Vec::new(), Vec::new());
    let mut arguments = arguments.iter().copied();
    while let Some(argument) = arguments.next() {
        match argument.split_once('=').unwrap_or((argument, "")) {
            ("-n" | "--namespace", "") => namespace = arguments.next()?,
            ("--namespace", name) => namespace = name,
            ("--selector", labels) => query.push(format!("labelSelector={labels}")),
            ("--field-selector", fields) => query.push(format!("fieldSelector={fields}")),
            (word, "") if !word.starts_with('-') => words.extend(word.split('/')),
            _ => return None,
        }
    }
    let (kind, name) = match words[..] {
        [kind] => (kind, String::new()),
        [kind, name] => (kind, format!("/{name}")),
        _ => return None,
    };
    let (_, plural, api, has_namespace) = (KINDS.iter()).find(|it| [it.0, it.1].contains(&kind))?;
    let scope = match has_namespace {
        true => format!("/namespaces/{namespace}"),
        false => String::new(),
    };
    let query = query.join("&").replace(' ', "%20");
    Some(format!("/{api}{scope}/{plural}{name}?{query}"))
}
