//! Fencing.

pub mod protocol;
pub mod record;
#[cfg(feature = "crd")]
pub mod resources;
