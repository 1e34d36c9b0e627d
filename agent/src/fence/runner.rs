#[derive(clap::Args, Clone, Debug)]
pub(crate) struct Config {}

impl Config {
    pub(crate) fn has_agents(&self) -> bool {
        false
    }
}
