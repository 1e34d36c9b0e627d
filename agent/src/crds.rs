//! `nodebaton crds`.

use std::process::ExitCode;

use anyhow::ensure;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use nodebaton_proto::{fence::resources, maintenance::resource::NodeMaintenance};

use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only that of this kind, as in NodeMaintenance
    kind: Option<String>,
}

impl Args {
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        terminal::write(&yaml(self.kind.as_deref())?)?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Those of this release.
pub(crate) fn definitions() -> Vec<CustomResourceDefinition> {
    let mut definitions = resources::definitions();
    definitions.push(NodeMaintenance::crd());
    definitions
}

/// Every definition, or only that of `kind`.
fn yaml(kind: Option<&str>) -> anyhow::Result<String> {
    let mut definitions = definitions();
    if let Some(kind) = kind {
        let kinds = Vec::from_iter(definitions.iter().map(|it| it.spec.names.kind.clone()));
        definitions.retain(|it| it.spec.names.kind.eq_ignore_ascii_case(kind));
        ensure!(
            !definitions.is_empty(),
            "there is no kind {kind:?}; choose from {}",
            kinds.join(", ")
        );
    }
    let mut documents = String::new();
    for definition in definitions {
        documents.push_str("---\n");
        documents.push_str(&serde_saphyr::to_string(&definition)?);
    }
    Ok(documents)
}
