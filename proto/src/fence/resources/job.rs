//! FenceJob.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema;
use crate::fence::{
    facts::Job,
    record::{FenceAction, Phase, Record},
};

const DEFAULT_DEADLINE: Duration = Duration::from_secs(300);

/// Which node to fence, and how. It cannot be changed.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "nodebaton.io",
    version = "v1alpha1",
    kind = "FenceJob",
    namespaced,
    status = "FenceJobStatus",
    category = "nodebaton",
    doc = "An order to power a node off and free its pods. Deleting it cancels it. It belongs in the agents' namespace.",
    printcolumn(name = "Node", type_ = "string", json_path = ".status.nodeName"),
    printcolumn(name = "Action", type_ = "string", json_path = ".status.action"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.reason"),
    printcolumn(name = "Executor", type_ = "string", json_path = ".status.executor"),
    printcolumn(
        name = "Age",
        type_ = "date",
        json_path = ".metadata.creationTimestamp"
    ),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.message",
        priority = "1"
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self == oldSelf",
    "message": "a FenceJob's spec cannot be changed; delete the job, which cancels it, and create another",
}]))]
#[non_exhaustive]
pub struct FenceJobSpec {
    /// The Node to fence. Default: the job's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 253), regex(pattern = schema::OBJECT_NAME))]
    pub node_name: Option<String>,
    /// Reboot or PowerOff. Default: the policy's action.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<FenceAction>,
    /// The time from the job's creation by which the node must be proved off. Default: 5m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "schema::deadline")]
    pub deadline: Option<String>,
}

/// How a fence job stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FenceJobStatus {
    /// Everything but the conditions, which follow from it.
    #[serde(flatten)]
    pub record: Record,
    /// PoweredOff, PodsReleased and Succeeded. Each is Unknown until it is met or the job ends.
    #[serde(default)]
    #[schemars(
        length(max = 8),
        extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"])
    )]
    pub conditions: Vec<Condition>,
}

impl FenceJob {
    /// Keeps a deleted job until its power and taints are put right.
    pub const FINALIZER: &str = "nodebaton.io/fence";

    /// The name of the Node to fence.
    pub fn node_name(&self) -> String {
        (self.spec.node_name.clone()).unwrap_or_else(|| self.name_any())
    }

    /// What the machines need to know of the job.
    pub fn facts(&self) -> Job {
        let uid = self.uid().unwrap_or_default();
        let created_at = self
            .creation_timestamp()
            .map_or(Timestamp::MIN, |time| time.0);
        let span = self.spec.deadline.as_deref();
        let span = span.and_then(|text| crate::duration::parse(text).ok());
        Job {
            name: self.name_any(),
            created_at,
            deadline: (created_at.saturating_add(span.unwrap_or(DEFAULT_DEADLINE)))
                .unwrap_or(Timestamp::MAX),
            action: self.spec.action,
            cancelled: self.metadata.deletion_timestamp.is_some(),
            has_finalizer: self.finalizers().iter().any(|name| name == Self::FINALIZER),
            record: match &self.status {
                Some(status) if !status.record.id.is_empty() => status.record.clone(),
                _ => Record::new(&uid, &self.node_name()),
            },
            uid,
        }
    }

    /// Replaces the status with `record` and the conditions that follow from it.
    pub fn set_record(&mut self, record: Record, wall: Timestamp) {
        let earlier = self.status.take().unwrap_or_default().conditions;
        let conditions = [
            ("PoweredOff", record.proof.is_some()),
            ("PodsReleased", record.released_at.is_some()),
            ("Succeeded", record.phase == Phase::Succeeded),
        ]
        .map(|(kind, met)| {
            let status = match (met, record.phase.is_final()) {
                (true, _) => "True",
                (false, true) => "False",
                (false, false) => "Unknown",
            };
            let unchanged = (earlier.iter()).find(|old| old.type_ == kind && old.status == status);
            Condition {
                type_: kind.into(),
                status: status.into(),
                reason: match met {
                    true => kind.into(),
                    false => record.reason.as_str().into(),
                },
                message: match kind {
                    "Succeeded" => record.message.clone(),
                    _ => String::new(),
                },
                last_transition_time: unchanged
                    .map_or(Time(wall), |old| old.last_transition_time.clone()),
                observed_generation: self.metadata.generation,
            }
        })
        .into();
        self.status = Some(FenceJobStatus { record, conditions });
    }
}
