//! `nodebaton fence run` and `nodebaton fence agents`, with Debian's fence agents against
//! simulated devices on loopback, and with scripted agents for how processes behave.

#![allow(clippy::unwrap_used)]

mod actions;
mod catalog;
mod containment;
mod ipmi;
mod params_file;
mod redfish;
mod support;
