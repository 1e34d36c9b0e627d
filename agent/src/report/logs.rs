//! Logs, on standard error.

use std::io;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(clap::Args)]
#[group(id = "logs")]
pub(crate) struct Options {
    /// How log lines are written
    #[arg(long, env = "NODEBATON_LOG_FORMAT", default_value = "text")]
    log_format: Format,
    /// The least important lines to write: error, warn, info or debug
    #[arg(
        long,
        env = "NODEBATON_LOG_LEVEL",
        default_value = "info",
        value_name = "LEVEL"
    )]
    log_level: LevelFilter,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

pub(crate) fn start(options: &Options) {
    // Libraries stay silent at every level: kube logs reply bodies, which for a Secret are passwords.
    let only_ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), options.log_level);
    let lines = fmt::layer().with_writer(io::stderr).with_target(false);
    let lines = match options.log_format {
        Format::Text => lines.boxed(),
        Format::Json => lines
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .boxed(),
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(only_ours)
        .init();
}
