//! What a suspension reads in a DaemonSet, and the patches for it.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use nodebaton_proto::names::ROLLED_BACK;
use serde_json::{Value, json};

use super::plan::Step;
use crate::cluster::{raw_daemon_set::RawDaemonSet, rolled_back::Record};

pub(super) const FIELD_MANAGER: &str = "nodebaton-suspension";

impl RawDaemonSet {
    /// The message of our condition.
    pub(super) fn stalled(&self) -> Option<&str> {
        let mut conditions = self.conditions();
        conditions.find(|it| it["type"] == "Stalled" && it["reason"] == "RolledBack")?["message"]
            .as_str()
    }

    pub(super) fn has_our_fields(&self) -> bool {
        self.metadata.managed_fields.iter().flatten().any(is_ours)
    }

    fn conditions(&self) -> impl Iterator<Item = &Value> {
        self.status["conditions"].as_array().into_iter().flatten()
    }

    pub(super) fn patch_for(&self, step: &Step) -> Value {
        let marks = |record: Option<&Record>| {
            json!({
                "labels": {ROLLED_BACK: record.map(|_| "true")},
                "annotations": {ROLLED_BACK: record.map(|it| json!(it).to_string())},
            })
        };
        let strategy = |kind| json!({"updateStrategy": {"type": kind}});
        let mut patch = match step {
            Step::Suspend(it) => json!({"metadata": marks(Some(it)), "spec": strategy("OnDelete")}),
            Step::GiveUp(record) => json!({"metadata": marks(Some(record))}),
            Step::Resume => json!({"metadata": marks(None), "spec": strategy("RollingUpdate")}),
            Step::SetLabel(is_set) => {
                json!({"metadata": {"labels": {ROLLED_BACK: is_set.then_some("true")}}})
            }
            Step::SetCondition(message) => {
                let others = self.conditions().filter(|it| it["type"] != "Stalled");
                let ours = message.as_ref().map(|message| {
                    json!({
                        "type": "Stalled", "status": "True", "reason": "RolledBack", "message": message,
                        "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now()),
                    })
                });
                json!({"status": {"conditions": Vec::from_iter(others.cloned().chain(ours))}})
            }
            Step::Disown => {
                let all = self.metadata.managed_fields.iter().flatten();
                let mut others = Vec::from_iter(all.filter(|it| !is_ours(it)).cloned());
                // The API server takes an empty list for no change, and one empty entry for none.
                if others.is_empty() {
                    others.push(ManagedFieldsEntry::default());
                }
                json!({"metadata": {"managedFields": others}})
            }
        };
        patch["metadata"]["resourceVersion"] = json!(self.metadata.resource_version);
        patch
    }
}

fn is_ours(entry: &ManagedFieldsEntry) -> bool {
    entry.manager.as_deref() == Some(FIELD_MANAGER) && entry.subresource.is_none()
}
