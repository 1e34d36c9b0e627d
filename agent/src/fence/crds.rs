pub(crate) fn yaml() -> anyhow::Result<String> {
    Ok(String::new())
}
