//! Fencing. [`admission`] is the leader's machine and [`execution`] the executor's. They meet in the
//! [`ledger`], and both write a job's [`record`].

pub mod admission;
pub mod execution;
pub mod facts;
pub mod ledger;
pub mod protocol;
pub mod record;
pub mod report;
#[cfg(feature = "crd")]
pub mod resources;
pub mod taints;
