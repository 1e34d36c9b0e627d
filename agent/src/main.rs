//! The node agent and its command line.

mod clock;
mod cluster;
mod daemon;
mod fence;
mod handoff;
mod inject;
mod leader;
mod report;
mod rollout;
mod terminal;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;

/// Hands a node's daemons from old pod to new, and fences failed nodes.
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
    /// Run fence agents by hand, and list them
    #[command(subcommand)]
    Fence(fence::cli::Command),
    /// Print the CustomResourceDefinitions
    Crds,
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
        Command::Crds => io::stdout().write_all(fence::crds::yaml()?.as_bytes())?,
    }
    Ok(ExitCode::SUCCESS)
}
