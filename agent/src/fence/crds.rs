//! `nodebaton crds`.

use anyhow::ensure;
use kube::CustomResourceExt;
use nodebaton_proto::{fence::resources, maintenance::resource::NodeMaintenance};

/// Every definition, or only that of `kind`.
pub(crate) fn yaml(kind: Option<&str>) -> anyhow::Result<String> {
    let mut definitions = resources::definitions();
    definitions.push(NodeMaintenance::crd());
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
