//! Rewrites the DaemonSets in manifests so that their daemons run under the shim.
//!
//! [`rewrite`] takes manifests and returns manifests. Only [`registry_lookup`] does I/O.

mod checks;
mod checksum;
mod config_copies;
mod daemon_set;
mod documents;
mod expansion;
mod findings;
#[cfg(test)]
mod fuzzing;
mod hooks;
mod host_disk;
mod image;
mod json_path;
mod kustomize;
mod manifests;
mod mode;
mod model;
mod names;
mod network;
mod optional_references;
mod options;
mod overrides;
mod pod_patch;
mod registry;
mod replaced;
mod settings;
mod strategy;
mod undo;
mod unit;
mod variables;
mod yaml;

pub use crate::{
    documents::Source,
    image::{ImageConfig, Lookup, LookupError},
    manifests::{Output, Refusals, read_objects, rewrite},
    overrides::Overrides,
    registry::{Mirror, registry_lookup},
    settings::{Format, Goal, Settings},
    yaml::write as write_yaml,
};
