//! `nodebaton inject`: its flags, and the files that it reads.

use std::{
    env,
    fs::File,
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, anyhow, bail};
use nodebaton_inject::{Format, Goal, Mirror, Overrides, Settings, Source, registry_lookup};
use nodebaton_proto::text::one_line;

use crate::terminal;

/// Far more than a Helm release may hold, and little enough to keep in memory.
const MAX_INPUT_BYTES: u64 = 64 << 20;
const MAX_MESSAGE_LENGTH: usize = 1000;
const CHECKSUM_KEY: &str = "NODEBATON_CHECKSUM_KEY";

#[derive(clap::Args)]
#[command(after_help = include_str!("inject/help.txt"))]
pub struct Args {
    /// Manifests in YAML or JSON [default: standard input]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Delete each old pod before its replacement starts. Use it for the first rollout with the shim, if no trusted agent runs or if you move to server-side apply
    #[arg(long)]
    adopt: bool,
    /// Restore the DaemonSets as they were before they were injected
    #[arg(long, conflicts_with_all = ["adopt", "checksum_from", "set", "options", "output"])]
    remove: bool,
    /// Further ConfigMaps and Secrets for the checksum. They are not printed
    #[arg(long, value_name = "FILE")]
    checksum_from: Vec<PathBuf>,
    /// The image that brings the shim [default: the one injected before, else the chart's]
    #[arg(long, env = "NODEBATON_IMAGE", value_parser = image)]
    image: Option<String>,
    /// Set an option, overriding the annotations and --options
    #[arg(long, value_name = "[CONTAINER.]OPTION=VALUE", value_parser = assignment)]
    set: Vec<(String, String)>,
    /// A YAML mapping of options, with the keys of --set
    #[arg(long, value_name = "FILE")]
    options: Option<PathBuf>,
    /// Look every image up in this registry
    #[arg(long, value_name = "URL")]
    registry_mirror: Option<Mirror>,
    /// What to print
    #[arg(short, long, value_name = "FORMAT", default_value = "yaml")]
    output: Format,
}

impl Args {
    pub(crate) fn run(mut self) -> anyhow::Result<ExitCode> {
        if self.files.is_empty() {
            if io::stdin().is_terminal() {
                bail!("name a file of manifests, or pipe them in");
            }
            self.files.push("-".into());
        }
        let all_files = (self.files.iter().chain(&self.checksum_from)).chain(&self.options);
        if all_files.filter(|path| is_stdin(path)).count() > 1 {
            bail!("standard input can be read only once; name a file for the rest");
        }
        let mut budget = MAX_INPUT_BYTES;
        let mut read_all = |paths: &[PathBuf]| -> anyhow::Result<Vec<Source>> {
            paths.iter().map(|path| read(path, &mut budget)).collect()
        };
        let (input, references) = (read_all(&self.files)?, read_all(&self.checksum_from)?);
        let mut overrides = match &self.options {
            Some(path) => Overrides::from_file(&read(path, &mut budget)?)?,
            None => Overrides::default(),
        };
        overrides.0.extend(self.set);
        let settings = Settings {
            overrides,
            format: self.output,
            lookup: registry_lookup(self.registry_mirror),
            goal: match (self.remove, self.adopt) {
                (true, _) => Goal::Remove,
                (_, true) => Goal::Adopt,
                _ => Goal::Inject,
            },
            image: self.image,
            checksum_key: (env::var_os(CHECKSUM_KEY).unwrap_or_default()).into_encoded_bytes(),
        };
        let report = |lines: &[String]| {
            for line in lines {
                terminal::eprint(&one_line(line, MAX_MESSAGE_LENGTH));
            }
        };
        match nodebaton_inject::rewrite(&input, &references, &settings) {
            Ok(output) => {
                report(&output.notes);
                terminal::write(&output.text).context("cannot write the manifests")?;
                Ok(ExitCode::SUCCESS)
            }
            Err(refusals) => {
                report(&refusals.0);
                Ok(ExitCode::FAILURE)
            }
        }
    }
}

/// The objects in these files, for another command. Those of other `kinds` may be left out.
pub(crate) fn read_objects(
    paths: &[PathBuf],
    kinds: &[&str],
) -> anyhow::Result<Vec<serde_json::Value>> {
    let (mut budget, mut objects) = (MAX_INPUT_BYTES, Vec::new());
    for path in paths {
        let read = nodebaton_inject::read_objects(&read(path, &mut budget)?, kinds);
        objects.extend(read.map_err(|it| anyhow!(one_line(&it.to_string(), MAX_MESSAGE_LENGTH)))?);
    }
    Ok(objects)
}

fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn read(path: &Path, budget: &mut u64) -> anyhow::Result<Source> {
    let mut bytes = Vec::new();
    let mut fill = |reader: &mut dyn Read| reader.take(*budget + 1).read_to_end(&mut bytes);
    let (name, length) = match is_stdin(path) {
        true => ("standard input".into(), fill(&mut io::stdin())),
        false => (
            one_line(&path.to_string_lossy(), 200),
            File::open(path).and_then(|mut file| fill(&mut file)),
        ),
    };
    let length = length.with_context(|| format!("cannot read {name}"))?;
    *budget = budget.checked_sub(length as u64).with_context(|| {
        let limit = MAX_INPUT_BYTES >> 20;
        format!("{name}: the input is larger than {limit} MiB; pass it in parts")
    })?;
    Ok(Source { name, bytes })
}

fn image(text: &str) -> Result<String, &'static str> {
    match !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        true if text.starts_with('/') => Err("it has no registry; is a variable unset?"),
        true => Ok(text.into()),
        false => Err("write REGISTRY/nodebaton:TAG"),
    }
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err("write [CONTAINER.]OPTION=VALUE"),
    }
}
