//! Fencing.

pub(crate) mod cli;
pub(crate) mod crds;
mod device;
mod dispatcher;
pub(crate) mod duty;
mod executor;
mod ledger;
mod objects;
mod release;
mod reporter;
pub(crate) mod runner;
mod trouble;
