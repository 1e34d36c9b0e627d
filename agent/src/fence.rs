//! Fencing.

mod checker;
pub(crate) mod cli;
mod delay;
mod detector;
mod device;
mod dispatcher;
pub(crate) mod duty;
mod executor;
mod external;
mod image;
pub(crate) mod ledger;
mod lookout;
pub(crate) mod objects;
mod policies;
mod pruner;
mod release;
mod remote;
mod reporter;
pub(crate) mod runner;
mod trouble;
mod vetting;
