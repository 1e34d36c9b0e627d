//! Fence jobs, with the real fence_ipmilan against the lab's BMCs.

mod endings;
mod identity;
mod images;
mod levels;
mod life_cycle;
mod refusals;
mod takeovers;
