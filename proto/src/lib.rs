//! nodebaton's contracts and decisions. Nothing here does I/O or reads a clock.

pub mod duration;
pub mod election;
pub mod fence;
pub mod handoff;
pub mod names;
pub mod report;
pub mod text;
pub mod time;
mod unchanged;
