//! The ConfigMap that tells the old pods which of their ConfigMaps and Secrets the bad release changed or dropped.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
};
use nodebaton_core::names::marker_name;
use nodebaton_k8s::{CallError, call, slim::daemon_set::RawDaemonSet};
use nodebaton_proto::names::CHECKSUM;
use serde_json::json;

use super::patch::FIELD_MANAGER;

/// Writes the marker if the present template was rolled back, and deletes it if not.
pub(super) async fn update(client: &Client, set: &RawDaemonSet) -> Result<(), CallError> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), &set.namespace().unwrap_or_default());
    let name = marker_name(&set.name_any());
    let checksum = &set.spec["template"]["metadata"]["annotations"][CHECKSUM];
    if set.is_rolled_back() {
        let marker = Patch::Apply(json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "ownerReferences": [set.owner_ref(&())]},
            "data": {"checksum": checksum.as_str().unwrap_or_default()},
        }));
        call(api.patch(&name, &PatchParams::apply(FIELD_MANAGER).force(), &marker)).await?;
        return Ok(());
    }
    let delete = async {
        match api.delete(&name, &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            result => result.map(drop),
        }
    };
    call(delete).await
}
