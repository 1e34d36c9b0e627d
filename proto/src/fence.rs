//! Fencing.

pub mod record;
#[cfg(feature = "crd")]
pub mod resources;
