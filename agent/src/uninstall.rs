//! `nodebaton uninstall`.

use std::process::ExitCode;

#[derive(clap::Args)]
pub(crate) struct Args {}

impl Args {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        anyhow::bail!("`nodebaton uninstall` is not built yet")
    }
}
