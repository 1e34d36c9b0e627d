//! What the tests share: the built programs, and waiting on conditions.

pub mod programs;
pub mod wait;
