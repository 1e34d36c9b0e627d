//! Logs, on standard error.

use std::io;

use tracing::{Subscriber, level_filters::LevelFilter};
use tracing_subscriber::{
    Registry,
    filter::Targets,
    fmt::{self, MakeWriter},
    prelude::*,
    reload,
};

use super::journal::{self, Journal};

#[derive(clap::Args)]
#[group(id = "logs")]
pub(crate) struct Options {
    /// How log lines are written
    #[arg(long, env = "NODEBATON_LOG_FORMAT", default_value = "text")]
    log_format: Format,
    /// The least important lines to write: error, warn, info, debug or trace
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

pub(crate) struct Logs {
    pub(crate) level: Level,
    /// Gets the lines of level info and above once it is opened, whatever `level` is.
    pub(crate) journal: Journal,
}

#[derive(Clone)]
pub(crate) struct Level {
    /// What `--log-level` says.
    pub(super) usual: LevelFilter,
    filter: reload::Handle<Targets, Registry>,
}

impl Level {
    pub(super) fn set(&self, level: LevelFilter) {
        // It fails only once the subscriber is gone.
        let _ = self.filter.reload(only_ours(level));
    }
}

pub(crate) fn start(options: &Options) -> Logs {
    let (subscriber, logs) = subscriber(options, io::stderr);
    subscriber.init();
    logs
}

fn subscriber(
    options: &Options,
    output: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> (impl Subscriber + Send + Sync + 'static, Logs) {
    let lines = fmt::layer().with_writer(output).with_target(false);
    let lines = match options.log_format {
        Format::Text => lines.boxed(),
        Format::Json => lines
            .json()
            .flatten_event(true)
            .with_span_list(false)
            .boxed(),
    };
    let usual = options.log_level;
    let (logged, filter) = reload::Layer::new(only_ours(usual));
    let kept = only_ours(LevelFilter::INFO).with_target(journal::ONLY, LevelFilter::INFO);
    let journal = Journal::default();
    let subscriber = tracing_subscriber::registry()
        .with(lines.with_filter(logged))
        .with(journal.clone().with_filter(kept));
    let level = Level { usual, filter };
    (subscriber, Logs { level, journal })
}

/// Libraries stay silent at every level: kube logs reply bodies, which for a Secret are passwords.
fn only_ours(level: LevelFilter) -> Targets {
    Targets::new().with_target(env!("CARGO_CRATE_NAME"), level)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_level_changes_our_lines_and_neither_libraries_nor_the_journal() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("log");
        let options = Options {
            log_format: Format::Text,
            log_level: LevelFilter::WARN,
        };
        let (subscriber, logs) = subscriber(&options, std::fs::File::create(&log).unwrap());
        logs.journal.open(dir.path());
        // For the whole process, as in the agent: other tests' threads must not settle a line's fate.
        subscriber.init();
        for level in [LevelFilter::WARN, LevelFilter::TRACE, LevelFilter::ERROR] {
            logs.level.set(level);
            tracing::error!(target: "kube_client", "@ library");
            tracing::info!("@ info at {level}");
            tracing::trace!("@ trace at {level}");
        }
        let text = std::fs::read_to_string(log).unwrap();
        let logged = text
            .lines()
            .filter_map(|line| Some(line.split_once("@ ")?.1));
        assert_eq!(Vec::from_iter(logged), ["info at trace", "trace at trace"]);

        while !logs.journal.flush() {}
        let entries = journal::read(dir.path()).unwrap().entries;
        let kept = entries
            .iter()
            .filter_map(|it| it.message.strip_prefix("@ "));
        assert_eq!(
            Vec::from_iter(kept),
            ["info at warn", "info at trace", "info at error"]
        );
    }
}
