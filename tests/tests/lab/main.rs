//! Tests on the lab, with the chart's own images and RBAC. `scripts/test` runs them; see docs/lab.md.

mod csi;
mod fence;
mod handoff;
mod inject;
mod install;
mod machines;
mod rollout;
