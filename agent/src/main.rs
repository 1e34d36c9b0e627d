//! The node agent and its command line.

mod clock;
mod cluster;
mod contents;
mod crds;
mod daemon;
mod doctor;
mod fence;
mod handoff;
mod inject;
mod leader;
mod maintenance;
mod report;
mod rollout;
mod status;
mod terminal;
mod uninstall;

use std::process::ExitCode;

use clap::Parser;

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
        Command::Status(args) => return args.run(),
        Command::Doctor(args) => return args.run(),
        Command::Inject(args) => return args.run(),
        Command::Rollout(command) => return command.run(),
        Command::Fence(command) => return command.run(),
        Command::Executor(command) => terminal::block_on(command.run())?,
        Command::Maintenance(command) => return command.run(),
        Command::Crds(args) => return args.run(),
        Command::Uninstall(args) => return args.run(),
    }
    Ok(ExitCode::SUCCESS)
}
