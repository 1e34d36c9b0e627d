//! chart on the lab.
