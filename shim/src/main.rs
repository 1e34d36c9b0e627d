//! The supervisor that runs inside a workload's containers.

fn main() {}
