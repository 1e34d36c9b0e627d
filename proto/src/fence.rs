//! Fencing. `admission` is the leader's machine and `execution` the executor's. They meet in the
//! `ledger`, and both write a job's [`record`].

#[doc(hidden)]
pub mod admission;
#[doc(hidden)]
pub mod aftercare;
pub mod checks;
#[doc(hidden)]
pub mod execution;
#[cfg(feature = "signing")]
#[doc(hidden)]
pub mod external;
#[doc(hidden)]
pub mod facts;
#[doc(hidden)]
pub mod guards;
#[doc(hidden)]
pub mod history;
pub mod identity;
#[doc(hidden)]
pub mod job_name;
#[doc(hidden)]
pub mod ledger;
#[doc(hidden)]
pub mod outage;
#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod quorum;
pub mod record;
#[doc(hidden)]
pub mod remote;
pub mod report;
#[cfg(feature = "crd")]
pub mod resources;
#[doc(hidden)]
pub mod rules;
#[doc(hidden)]
pub mod sentry;
#[doc(hidden)]
pub mod taints;
