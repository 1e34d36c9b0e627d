//! status on the lab.
