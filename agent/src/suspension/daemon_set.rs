//! A DaemonSet with its spec as plain JSON, and the patches for it. The typed one would drop the
//! fields of later Kubernetes releases, and so miss a change to one of them.

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use k8s_openapi::{
    Metadata, NamespaceResourceScope, Resource,
    api::apps::v1::{ControllerRevision, DaemonSet},
    apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry,
};
use kube::api::ObjectMeta;
use nodebaton_proto::names::ROLLED_BACK;
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::{Value, json};

use super::plan::Step;
use crate::cluster::rolled_back::Record;

pub(super) const FIELD_MANAGER: &str = "nodebaton-suspension";

#[derive(Clone, Debug, Deserialize)]
pub(super) struct RawDaemonSet {
    pub(super) metadata: ObjectMeta,
    pub(super) spec: Value,
    #[serde(default)]
    pub(super) status: Value,
}

impl RawDaemonSet {
    pub(super) fn record(&self) -> Option<Record> {
        Record::of(&self.metadata)
    }

    pub(super) fn is_on_delete(&self) -> bool {
        self.spec["updateStrategy"]["type"] == "OnDelete"
    }

    pub(super) fn template_digest(&self) -> String {
        digest_of(&self.spec["template"])
    }

    pub(super) fn is_at(&self, revision: &ControllerRevision) -> bool {
        (revision.data.as_ref())
            .is_some_and(|data| digest_of(&data.0["spec"]["template"]) == self.template_digest())
    }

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

/// A revision's copy of a template has a patch directive too, and its keys in another order.
fn digest_of(template: &Value) -> String {
    let metadata = &template["metadata"];
    let mut parts = json!([
        metadata["labels"],
        metadata["annotations"],
        template["spec"]
    ]);
    parts.sort_all_objects();
    BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, parts.to_string().as_bytes()))
}

impl Resource for RawDaemonSet {
    const API_VERSION: &str = DaemonSet::API_VERSION;
    const GROUP: &str = DaemonSet::GROUP;
    const KIND: &str = DaemonSet::KIND;
    const VERSION: &str = DaemonSet::VERSION;
    const URL_PATH_SEGMENT: &str = DaemonSet::URL_PATH_SEGMENT;
    type Scope = NamespaceResourceScope;
}

impl Metadata for RawDaemonSet {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
