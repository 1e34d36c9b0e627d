//! FencePolicy.

use std::{collections::BTreeMap, time::Duration};

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema;
use crate::fence::record::FenceAction;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_ATTEMPTS: u8 = 3;

/// Which nodes the policy covers, and the device that switches them.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "nodebaton.io",
    version = "v1alpha1",
    kind = "FencePolicy",
    plural = "fencepolicies",
    namespaced,
    category = "nodebaton",
    doc = "Says how to switch nodes off and on. It belongs in the agents' namespace, beside its Secrets.",
    printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"),
    printcolumn(
        name = "Agent",
        type_ = "string",
        json_path = ".spec.levels[0].devices[0].agent"
    ),
    printcolumn(
        name = "Age",
        type_ = "date",
        json_path = ".metadata.creationTimestamp"
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::refuse_automatic)]
#[non_exhaustive]
pub struct FencePolicySpec {
    /// The policy covers the Nodes that this selects and its device lists. Default: every Node.
    #[serde(default)]
    pub node_selector: NodeSelector,
    /// Reboot or PowerOff, for jobs that do not say.
    #[serde(default)]
    pub action: FenceAction,
    /// The ways to switch a node. This release takes exactly one.
    #[schemars(length(max = 9), extend("x-kubernetes-validations" = [{
        "rule": "size(self) == 1",
        "message": "this release takes exactly one level; it has no fallback to further levels",
    }]))]
    pub levels: Vec<Level>,
}

/// Devices that together cut a node's power.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Level {
    /// This release takes exactly one.
    #[schemars(length(max = 8), extend("x-kubernetes-validations" = [{
        "rule": "size(self) == 1",
        "message": "this release takes exactly one device; use one that cuts all of a node's power, such as its BMC",
    }]))]
    pub devices: Vec<Device>,
}

/// A fence agent and its parameters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Device {
    /// What statuses and logs call the device.
    #[schemars(length(max = 63), regex(pattern = schema::OBJECT_NAME))]
    pub name: String,
    /// The fence agent, such as fence_ipmilan.
    #[schemars(length(max = 64), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^fence_[A-Za-z0-9_-]+$')",
        "message": "must be a fence agent's name with no directory, such as fence_ipmilan; `nodebaton fence agents` lists them",
    }]))]
    pub agent: String,
    /// How long one run of the agent may take. Default: 60s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::timeout")]
    pub timeout: Option<String>,
    /// How often each of status, off and on is tried. Default: 3.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 10))]
    pub attempts: Option<u8>,
    /// What all of the device's nodes share.
    #[serde(flatten)]
    pub shared: Settings,
    /// The nodes that the device switches, by name. Their settings override the shared ones.
    #[schemars(extend("maxProperties" = 5000, "x-kubernetes-validations" = [{
        "rule": "size(self) > 0",
        "message": "list each node that the device switches, with the parameters that single it out",
    }]))]
    pub nodes: BTreeMap<String, Settings>,
}

/// Parameters for a fence agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Settings {
    /// By the names that `nodebaton fence agents AGENT` shows. Put numbers in quotes.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "schema::parameters")]
    pub parameters: BTreeMap<String, String>,
    /// A Secret in the policy's namespace. Each key is a parameter, and overrides `parameters`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = schema::OBJECT_NAME))]
    pub secret_name: Option<String>,
}

/// A label selector.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeSelector {
    /// Labels that a Node must have.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 32))]
    pub match_labels: BTreeMap<String, String>,
    /// Requirements that a Node must meet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub match_expressions: Vec<Requirement>,
}

/// A requirement on one label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
    "message": "In and NotIn need values; Exists and DoesNotExist take none",
}]))]
pub struct Requirement {
    /// The label's key.
    #[schemars(length(min = 1, max = 317))]
    pub key: String,
    /// In, NotIn, Exists or DoesNotExist.
    pub operator: Operator,
    /// The values for In and NotIn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 5000), inner(length(max = 63)))]
    pub values: Vec<String>,
}

/// How a label is compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl FencePolicySpec {
    /// The one device, if the policy has exactly one. A later release's CRD may let more in, and
    /// switching only the first of two power supplies would prove nothing.
    pub fn device(&self) -> Option<&Device> {
        match self.levels.as_slice() {
            [level] if level.devices.len() == 1 => level.devices.first(),
            _ => None,
        }
    }

    /// Whether any device lists the node.
    pub fn lists(&self, node_name: &str) -> bool {
        let mut devices = self.levels.iter().flat_map(|level| &level.devices);
        devices.any(|device| device.nodes.contains_key(node_name))
    }
}

impl Device {
    /// How long one run of the agent may take.
    pub fn timeout(&self) -> Duration {
        let given = self.timeout.as_deref();
        (given.and_then(|text| crate::duration::parse(text).ok())).unwrap_or(DEFAULT_TIMEOUT)
    }

    /// How often each action is tried.
    pub fn attempts(&self) -> u8 {
        self.attempts.unwrap_or(DEFAULT_ATTEMPTS)
    }
}

impl NodeSelector {
    /// Whether a Node with these labels is selected.
    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        let has = |(key, value)| labels.get(key) == Some(value);
        let meets = |requirement: &Requirement| {
            let value = labels.get(&requirement.key);
            let listed = value.is_some_and(|value| requirement.values.contains(value));
            match requirement.operator {
                Operator::In => listed,
                Operator::NotIn => !listed,
                Operator::Exists => value.is_some(),
                Operator::DoesNotExist => value.is_none(),
            }
        };
        self.match_labels.iter().all(has) && self.match_expressions.iter().all(meets)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_selector_reads_as_in_kubernetes() {
        let labels = BTreeMap::from([("rack".into(), "1".into())]);
        let on = |key, operator, values: &[&str]| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        for (selector, selects) in [
            (json!({}), true),
            (json!({"matchLabels": {"rack": "1"}}), true),
            (json!({"matchLabels": {"rack": "1", "row": "a"}}), false),
            (on("rack", "In", &["1", "2"]), true),
            (on("row", "In", &["1"]), false),
            (on("rack", "NotIn", &["1"]), false),
            (on("row", "NotIn", &["1"]), true),
            (on("rack", "Exists", &[]), true),
            (on("rack", "DoesNotExist", &[]), false),
        ] {
            let parsed: NodeSelector = serde_json::from_value(selector.clone()).unwrap();
            assert_eq!(parsed.selects(&labels), selects, "{selector}");
        }
    }
}
