//! nodebaton's contracts and decisions. Nothing here does I/O or reads a clock.
//!
//! What this documentation shows is the stable interface: the [`names`], the [`report`]s in Node
//! annotations, the wait-or-rebuild rule of [`maintenance`], and with the feature `crd` the custom
//! resources. The hidden modules are the state machines of nodebaton's own programs, and may change
//! in any release.

#[doc(hidden)]
pub mod duration;
#[doc(hidden)]
pub mod election;
pub mod fence;
#[doc(hidden)]
pub mod handoff;
pub mod maintenance;
pub mod names;
pub mod report;
#[doc(hidden)]
pub mod text;
#[doc(hidden)]
pub mod time;
mod unchanged;
