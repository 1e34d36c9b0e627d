//! `nodebaton fence agents`.

use std::{path::PathBuf, process::ExitCode};

use nodebaton_proto::{
    fence::protocol::{Kind, Metadata, Parameter, Restriction},
    text::one_line,
};
use serde::Serialize;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{Format, complain, print, run::Failure, until_done};
use crate::fence::runner::{Config, DEFAULT_AGENT_DIR, LOAD_TIMEOUT, Limits};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The agent to describe, such as fence_ipmilan
    name: Option<String>,

    /// The directory that holds the fence agents
    #[arg(long, value_name = "DIR", default_value = DEFAULT_AGENT_DIR)]
    agent_dir: PathBuf,

    /// The format of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Serialize)]
struct Described<'a> {
    #[serde(flatten)]
    parameter: &'a Parameter,
    /// What makes it need `--fence-allow-parameter`.
    denied: Option<&'static str>,
}

impl Args {
    pub(super) fn run(self) -> anyhow::Result<ExitCode> {
        let config = Config {
            agent_dir: self.agent_dir.clone(),
            allowed_parameters: Vec::new(),
        };
        let Some(name) = &self.name else {
            return self.list(&config);
        };
        let limits = Limits {
            timeout: LOAD_TIMEOUT,
            cancel: CancellationToken::new(),
            claim: None,
        };
        let (metadata, signal) = until_done(&limits.cancel, config.metadata(name, &limits))?;
        match metadata.map_err(Failure::from) {
            Ok(metadata) => print(&describe(name, &metadata, self.output))?,
            Err(failure) => {
                complain(&failure.message);
                return Ok(failure.result.exit_code(signal));
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    fn list(&self, config: &Config) -> anyhow::Result<ExitCode> {
        let dir = one_line(&self.agent_dir.to_string_lossy(), 200);
        let names = config.agents().map_err(|error| {
            anyhow::anyhow!("cannot read {dir}: {error}; name the directory with --agent-dir")
        })?;
        match self.output {
            Format::Json => print(&format!("{:#}", json!({ "agents": names })))?,
            Format::Text if names.is_empty() => complain(&format!(
                "no fence agents are in {dir}; install the package fence-agents, or use --agent-dir"
            )),
            Format::Text => print(&names.join("\n"))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn describe(name: &str, metadata: &Metadata, format: Format) -> String {
    let parameters = metadata.parameters.iter().filter_map(|parameter| {
        let denied = match parameter.restriction() {
            Some(Restriction::Reserved(_)) => return None,
            Some(Restriction::Denied(danger)) => Some(danger),
            None => None,
        };
        Some(Described { parameter, denied })
    });
    if format == Format::Json {
        let description = json!({
            "name": name,
            "description": metadata.description,
            "actions": metadata.actions,
            "parameters": parameters.collect::<Vec<_>>(),
        });
        return format!("{description:#}");
    }
    let heading = format!(
        "{name}: {}\n\nActions: {}\n\nParameters:",
        metadata.description,
        metadata.actions.join(", ")
    );
    parameters.fold(heading, |text, parameter| text + &parameter.entry())
}

impl Described<'_> {
    fn entry(&self) -> String {
        let parameter = self.parameter;
        let mut notes = vec![match parameter.kind {
            Kind::String => "text".to_owned(),
            Kind::Boolean => "1|0".to_owned(),
            Kind::Integer => "number".to_owned(),
            Kind::Seconds => "seconds".to_owned(),
            Kind::Select => parameter.choices.join("|"),
        }];
        notes.extend(parameter.required.then(|| "required".to_owned()));
        let default = parameter.default.iter().filter(|value| !value.is_empty());
        notes.extend(default.map(|value| format!("default {value}")));
        notes.extend(parameter.old_names.iter().map(|old| format!("also {old}")));
        notes.extend(self.denied.map(|danger| format!("denied: {danger}")));
        let (name, about) = (&parameter.name, &parameter.description);
        format!("\n  {name} ({})\n      {about}", notes.join("; "))
    }
}
