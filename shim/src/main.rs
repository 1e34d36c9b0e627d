//! The supervisor that runs inside a workload's containers.

mod check;
mod encrypted;
mod environment;
mod exec;
mod file_tree;
mod install;
mod log;
mod marker;
mod options;
mod pod_key;
mod probe;
mod procfs;
mod required_objects;
mod run;
mod sock_diag;
mod sockets;
mod usage_error;
mod views;
mod volume;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use options::Command;

/// The shim could not do its own work. `env` and `timeout` use the same code.
const SHIM_FAILED: u8 = 125;
const BAD_USAGE: u8 = 2;

fn main() -> ExitCode {
    let (error, code) = match options::parse(lexopt::Parser::from_env()) {
        Err(error) => (format!("{error}\nSee nodebaton-shim --help."), BAD_USAGE),
        Ok(Command::Print(text)) => {
            let _ = io::stdout().write_all(text.as_bytes());
            return ExitCode::SUCCESS;
        }
        Ok(Command::Sleep(time)) => {
            std::thread::sleep(time);
            return ExitCode::SUCCESS;
        }
        Ok(Command::Run(options)) => match run::run(*options) {
            Ok(code) => return code,
            Err(error) => (error.to_string(), SHIM_FAILED),
        },
        Ok(Command::Probe(options)) => match probe::probe(&options) {
            Ok(()) => return ExitCode::SUCCESS,
            Err(error) => (error.to_string(), 1),
        },
        Ok(Command::AnnounceStop(target)) => match probe::announce_stop(&target) {
            Ok(()) => return ExitCode::SUCCESS,
            Err(error) => (error.to_string(), 1),
        },
        Ok(Command::Exec(options)) => match exec::exec(&options) {
            Err(error) => (error.to_string(), SHIM_FAILED),
        },
        Ok(Command::Follow(options)) => match exec::follow(&options) {
            Err(error) => (error.to_string(), SHIM_FAILED),
        },
        Ok(Command::Install(options)) => match install::install(&options) {
            Ok(()) => return ExitCode::SUCCESS,
            Err(error) => (error.to_string(), 1),
        },
    };
    let _ = writeln!(io::stderr(), "nodebaton-shim: {error}");
    ExitCode::from(code)
}
