//! `nodebaton fence`: the runner by hand, with no cluster.

mod agents;
mod params_file;
mod run;

use std::{io, path::PathBuf, process::ExitCode};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::runner::guard;
use crate::terminal::{complain, print};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Run a fence agent under a deadline
    #[command(after_help = run::EXIT_CODES)]
    Run(run::Args),
    /// List the installed fence agents, or describe one
    Agents(agents::Args),
    #[command(hide = true)]
    Guard { program: PathBuf },
    #[command(hide = true)]
    Exec { guard: i32, program: PathBuf },
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Command {
    /// Call this before any thread starts: the guard's signal mask has to cover the whole process.
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(args) => return args.run(),
            Self::Agents(args) => return args.run(),
            Self::Guard { program } => guard::guard(&program)?,
            Self::Exec { guard, program } => guard::exec(guard, &program)
                .with_context(|| format!("cannot run {}", program.display()))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Runs `work` to its end. A signal to stop cancels `cancel`, and gives the exit code that a shell
/// would report for it.
fn until_done<T>(
    cancel: &CancellationToken,
    work: impl Future<Output = T>,
) -> io::Result<(T, Option<u8>)> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::pin!(work);
        let code = tokio::select! {
            result = &mut work => return Ok((result, None)),
            _ = interrupt.recv() => 130,
            _ = terminate.recv() => 143,
        };
        cancel.cancel();
        Ok((work.await, Some(code)))
    })
}
