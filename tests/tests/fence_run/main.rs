//! `nodebaton fence run`, `agents` and `import`, with Debian's fence agents against
//! simulated devices on loopback, and with scripted agents for how processes behave.

#![allow(clippy::unwrap_used)]

mod actions;
mod catalog;
mod containment;
mod examples;
mod import;
mod init;
mod ipmi;
mod params_file;
mod reboot;
mod redfish;
mod support;
mod sushy;
mod system_uuid;
mod usable;
