//! The node agent and its command line.

mod adoption;
mod clock;
mod cluster;
mod completion;
mod concurrency;
mod contents;
mod crds;
mod daemon;
mod doctor;
mod fence;
#[cfg(test)]
#[path = "../../tests/fuzz/fuzzer.rs"]
mod fuzz;
mod handoff;
mod inject;
mod invocation;
mod leader;
mod maintenance;
mod probe;
mod report;
mod rollout;
mod status;
mod suspension;
mod terminal;
mod uninstall;

use std::{env, ffi::OsString, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::invocation::Invocation;

/// Hands a node's daemons from old pod to new, fences failed nodes, and drains nodes for maintenance.
#[derive(Parser)]
#[command(name = "nodebaton", version)]
enum Command {
    /// Run the node agent
    Agent(daemon::Options),
    /// Show the state of every node, or the recent story of one
    Status(status::Args),
    /// Check an installation, and say how to mend what is wrong
    Doctor(doctor::Args),
    /// Rewrite the DaemonSets in manifests for hand-off
    Inject(inject::Args),
    /// Follow a rollout
    #[command(subcommand)]
    Rollout(rollout::Command),
    /// Fence nodes, put them back, and check their devices
    #[command(subcommand)]
    Fence(fence::cli::Command),
    /// Run fence agents on a host outside the cluster
    #[command(subcommand)]
    Executor(fence::cli::executor::Command),
    /// Take nodes out of service, and say when they will be back
    #[command(subcommand)]
    Maintenance(maintenance::cli::Command),
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Stop the agents and remove their marks from the cluster, as `helm uninstall` does
    Uninstall(uninstall::Args),
    /// Print the completion script for a shell
    Completion(completion::Args),
    /// Run one HTTP, HTTPS or gRPC check, for the shim
    #[command(hide = true)]
    Probe(probe::Args),
}

fn main() -> ExitCode {
    let result = match invocation::read(Command::command(), env::args_os().collect()) {
        Invocation::Run(command, words) => run(parse(*command, words)),
        Invocation::Complete(words) => completion::answer_kubectl(&Command::command(), words),
    };
    result.unwrap_or_else(|error| {
        eprintln!("nodebaton: {error:#}");
        ExitCode::FAILURE
    })
}

/// Takes the parser, so that it is freed before the agent starts.
fn parse(command: clap::Command, words: Vec<OsString>) -> Command {
    Command::from_arg_matches(&command.get_matches_from(words)).unwrap_or_else(|error| error.exit())
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Agent(options) => daemon::run(options)?,
        Command::Status(args) => return args.run(),
        Command::Doctor(args) => return args.run(),
        Command::Inject(args) => return args.run(),
        Command::Rollout(command) => return command.run(),
        Command::Fence(command) => return command.run(),
        Command::Executor(command) => terminal::block_on(command.run())?,
        Command::Maintenance(command) => return command.run(),
        Command::Probe(args) => return args.run(),
        Command::Crds(args) => return args.run(),
        Command::Uninstall(args) => return args.run(),
        Command::Completion(args) => return args.run(&Command::command()),
    }
    Ok(ExitCode::SUCCESS)
}
