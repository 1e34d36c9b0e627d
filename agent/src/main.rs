//! The node agent and its command line.

mod clock;
mod cluster;
mod contents;
mod daemon;
mod fence;
mod handoff;
mod inject;
mod leader;
mod maintenance;
mod report;
mod rollout;
mod terminal;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;

/// Hands a node's daemons from old pod to new, fences failed nodes, and drains nodes for maintenance.
#[derive(Parser)]
#[command(name = "nodebaton", version)]
enum Command {
    /// Run the node agent
    Agent(daemon::Options),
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
    Crds {
        /// Only that of this kind, as in NodeMaintenance
        kind: Option<String>,
    },
}

fn main() -> ExitCode {
    run(Command::parse()).unwrap_or_else(|error| {
        eprintln!("nodebaton: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Agent(options) => daemon::run(options)?,
        Command::Inject(args) => return args.run(),
        Command::Rollout(command) => return command.run(),
        Command::Fence(command) => return command.run(),
        Command::Executor(command) => terminal::block_on(command.run())?,
        Command::Maintenance(command) => return command.run(),
        Command::Crds { kind } => {
            io::stdout().write_all(fence::crds::yaml(kind.as_deref())?.as_bytes())?
        }
    }
    Ok(ExitCode::SUCCESS)
}
