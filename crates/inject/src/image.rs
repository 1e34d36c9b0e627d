//! Finds the entrypoint and stop signal of a container's image.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    expansion::escape,
    findings::Findings,
    model::{Container, Pod},
    options::Options,
};

/// Init systems that refuse to run, or misbehave, unless they are process 1.
const INIT_SYSTEMS: [&str; 6] = [
    "init",
    "systemd",
    "s6-svscan",
    "s6-overlay-suexec",
    "runit-init",
    "openrc-init",
];

/// The part of an image's configuration that matters here, under the OCI specification's names.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageConfig {
    #[serde(skip_serializing_if = "Option::is_none")]
    entrypoint: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cmd: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_signal: Option<String>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum LookupError {
    #[error("its registry gave no answer within {0:?}")]
    TimedOut(Duration),
    #[error("{0}")]
    Failed(String),
}

/// Takes an image, and the nodes' architecture if it is known.
pub type Lookup = dyn Fn(&str, Option<&str>) -> Result<ImageConfig, LookupError>;

/// The registries' answers, by image.
pub(crate) type ImageConfigs = BTreeMap<String, ImageConfig>;

pub(crate) struct Images<'a> {
    pub lookup: &'a Lookup,
    pub earlier: ImageConfigs,
    pub used: ImageConfigs,
}

#[derive(Default)]
pub(crate) struct Entrypoint {
    /// The daemon's command, if the container has none of its own.
    pub command: Option<Vec<String>>,
    pub stop_signal: Option<String>,
}

impl Images<'_> {
    pub(crate) fn entrypoint(
        &mut self,
        container: &Container,
        pod: &Pod,
        options: Options,
        findings: &mut Findings,
    ) -> Entrypoint {
        let mut found = Entrypoint::default();
        if container.command.is_empty() && options.get("command").is_some() {
            found.command = options.command();
        } else if container.command.is_empty() {
            match self.image_entrypoint(container, pod) {
                Ok(answer) => found = answer,
                Err(why) => {
                    // On the host's network a container that is left out may want its twin's port.
                    let skip = match pod.host_network {
                        true => String::new(),
                        false => {
                            format!(", or leave it out with {}: \"true\"", options.key("skip"))
                        }
                    };
                    findings.refuse(format!(
                        "it has no command; set command, or the annotation {}: '[\"PROGRAM\", \"ARGUMENT\"]'{skip}, or name a --registry-mirror. The entrypoint of the image {:?} is not known: {why}",
                        options.key("command"),
                        container.image,
                    ));
                }
            }
        }
        let mut words = (container.command.iter())
            .chain(found.command.iter().flatten())
            .chain(&container.args);
        if let Some(program) = words.next()
            && INIT_SYSTEMS.contains(&program.rsplit('/').next().unwrap_or_default())
        {
            findings.note(format!(
                "{program} looks like an init system that must be process 1, which is now the shim; if so, set command to the daemon itself"
            ));
        }
        found
    }

    /// For an init container with no command. A failed look-up is refused, since the template must not
    /// depend on whether a registry happens to answer.
    pub(crate) fn init_command(
        &mut self,
        container: &Container,
        pod: &Pod,
        options: Options,
        findings: &mut Findings,
    ) -> Option<Vec<String>> {
        if options.own("command").is_some() {
            return options.command();
        }
        let found = self.image_entrypoint(container, pod).inspect_err(|why| {
            findings.refuse(format!(
                "init container {}: it has no command, which the shim needs to keep its configuration for a rollback; set command, or the annotation {}: '[\"PROGRAM\", \"ARGUMENT\"]', or leave it out with {}: \"true\", or name a --registry-mirror. The entrypoint of the image {:?} is not known: {why}",
                container.name,
                options.key("command"),
                options.key("skip"),
                container.image,
            ));
        });
        found.ok()?.command
    }

    fn config(&mut self, container: &Container, pod: &Pod) -> Result<ImageConfig, LookupError> {
        let architecture = (pod.node_selector.get("kubernetes.io/arch")).map(String::as_str);
        let key = match architecture {
            Some(architecture) => format!("{} {architecture}", container.image),
            None => container.image.clone(),
        };
        let mut config = match self.earlier.get(&key) {
            Some(config) => config.clone(),
            None => (self.lookup)(&container.image, architecture)?,
        };
        config.stop_signal.take_if(|it| it.is_empty());
        self.used.insert(key, config.clone());
        Ok(config)
    }

    fn image_entrypoint(
        &mut self,
        container: &Container,
        pod: &Pod,
    ) -> Result<Entrypoint, LookupError> {
        let config = self.config(container, pod)?;
        // As in Kubernetes, `args` replace CMD. The kubelet expands nothing that comes from an image.
        let cmd = config.cmd.filter(|_| container.args.is_empty());
        let words = config.entrypoint.iter().chain(&cmd).flatten();
        let command = Vec::from_iter(words.map(|it| escape(it)));
        if command.is_empty() && container.args.is_empty() {
            let problem = "it has neither ENTRYPOINT nor CMD";
            return Err(LookupError::Failed(problem.into()));
        }
        Ok(Entrypoint {
            command: Some(command),
            stop_signal: config.stop_signal,
        })
    }
}
