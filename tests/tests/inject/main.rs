//! `nodebaton inject`, with no cluster.

#![allow(clippy::unwrap_used)]

mod checksum;
mod config;
mod defaults;
mod deleted_objects;
mod documents;
mod probe_command;
mod probes;
mod projected;
mod refusals;
mod registry;
mod rewriting;
mod shim;
mod support;
