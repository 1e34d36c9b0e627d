//! The custom resources of fencing.

// Clippy takes two printer columns of one type for a repeated attribute.
#![allow(clippy::duplicated_attributes)]

mod job;
mod policy;
mod schema;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

pub use self::{
    job::{FenceJob, FenceJobSpec, FenceJobStatus},
    policy::{
        Device, FencePolicy, FencePolicySpec, Level, NodeSelector, Operator, Requirement, Settings,
    },
};

/// The CustomResourceDefinitions, complete with what the derive macro cannot express.
pub fn definitions() -> Vec<CustomResourceDefinition> {
    let mut job = FenceJob::crd();
    schema::make_spec_optional(&mut job);
    vec![FencePolicy::crd(), job]
}
