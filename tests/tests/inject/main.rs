//! `nodebaton inject`, with no cluster.

#![allow(clippy::unwrap_used)]

mod checksum;
mod documents;
mod probes;
mod refusals;
mod rewriting;
mod shim;
mod support;
