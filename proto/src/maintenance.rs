//! Node maintenance: when a node will be back, and what to do meanwhile.
//!
//! An operator that keeps data on nodes gets an [`Outlook`] from a Node's annotation
//! ([`MaintenanceReport`]) or, with the feature `crd`, from the NodeMaintenance objects, and asks it
//! whether to wait or to rebuild.

mod advice;
mod report;
#[cfg(feature = "crd")]
pub mod resource;
#[doc(hidden)]
pub mod slots;

// The leader's machines. `queue` admits nodes, and `stay` takes each from there, with `drain`.
#[cfg(feature = "crd")]
#[doc(hidden)]
pub mod drain;
#[cfg(feature = "crd")]
#[doc(hidden)]
pub mod evictions;
#[cfg(feature = "crd")]
#[doc(hidden)]
pub mod facts;
#[cfg(feature = "crd")]
#[doc(hidden)]
pub mod lease;
#[cfg(feature = "crd")]
#[doc(hidden)]
pub mod marks;
#[cfg(feature = "crd")]
#[doc(hidden)]
pub mod pods;
#[cfg(feature = "crd")]
mod publish;
#[cfg(feature = "crd")]
#[doc(hidden)]
pub mod queue;
#[cfg(feature = "crd")]
#[doc(hidden)]
pub mod stay;

pub use self::{
    advice::{Advice, Cause, Outlook},
    report::{MaintenanceReport, Phase},
};
