//! Fencing.

pub(crate) mod cli;
pub(crate) mod crds;
pub(crate) mod duty;
pub(crate) mod runner;
