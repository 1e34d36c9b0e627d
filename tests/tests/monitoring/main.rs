//! The alerts, the dashboard, the metrics and `nodebaton doctor`, as far as they need no cluster.

mod doctor;
mod files;
