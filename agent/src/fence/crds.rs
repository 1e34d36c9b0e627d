//! `nodebaton crds`.

use nodebaton_proto::fence::resources;

pub(crate) fn yaml() -> anyhow::Result<String> {
    let mut documents = String::new();
    for definition in resources::definitions() {
        documents.push_str("---\n");
        documents.push_str(&serde_saphyr::to_string(&definition)?);
    }
    Ok(documents)
}
