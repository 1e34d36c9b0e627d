//! Pieces of the resources' schemas, with the CEL rules that refuse bad input when it is applied.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON,
};
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::json;

/// The part of the syntax that CEL and [`crate::duration`] read alike.
const DURATION: &str = "^([0-9]{1,4}h)?([0-9]{1,5}m)?([0-9]{1,6}s)?([0-9]{1,7}ms)?$";

pub(super) const OBJECT_NAME: &str = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$";

pub(super) fn deadline(_: &mut SchemaGenerator) -> Schema {
    duration("1s", "24h")
}

pub(super) fn timeout(_: &mut SchemaGenerator) -> Schema {
    duration("1s", "10m")
}

fn duration(shortest: &str, longest: &str) -> Schema {
    json_schema!({
        "type": "string",
        "maxLength": 32,
        "x-kubernetes-validations": [{
            "rule": format!(
                "self != '' && self.matches('{DURATION}') \
                 && duration(self) >= duration('{shortest}') && duration(self) <= duration('{longest}')"
            ),
            "message": format!(
                "must be from {shortest} to {longest}, in whole numbers with units, as in 30s or 1m30s"
            ),
        }],
    })
}

pub(super) fn parameters(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": "object",
        "maxProperties": 64,
        "additionalProperties": {"type": "string", "maxLength": 4096},
    })
}

/// Without a place in the schema the API server would drop the field in silence, and its author
/// would believe that failed nodes get fenced.
pub(super) fn refuse_automatic(spec: &mut Schema) {
    if let Some(properties) = spec.get_mut("properties") {
        properties["automatic"] = json!({
            "description": "Not supported by this release.",
            "type": "object",
            "x-kubernetes-preserve-unknown-fields": true,
            "x-kubernetes-validations": [{
                "rule": "false",
                "message": "this release does not fence automatically; remove `automatic` and create a FenceJob to fence a node",
            }],
        });
    }
}

/// A job's name is enough. The default also gives the rule against changes something to compare with.
pub(super) fn make_spec_optional(definition: &mut CustomResourceDefinition) {
    let versions = definition.spec.versions.iter_mut();
    for root in versions.filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut())
    {
        root.required = None;
        if let Some(spec) = root.properties.as_mut().and_then(|all| all.get_mut("spec")) {
            spec.default = Some(JSON(json!({})));
        }
    }
}
