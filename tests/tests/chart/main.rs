//! The chart as Helm renders it, with no cluster.

#![allow(clippy::unwrap_used)]

mod support;
mod values;
