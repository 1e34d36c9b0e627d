//! How the agent tells what it does: logs, a journal, Node annotations, Events and HTTP.

pub(crate) mod annotations;
pub(crate) mod board;
pub(crate) mod chronicle;
pub(crate) mod events;
pub(crate) mod http;
pub(crate) mod journal;
pub(crate) mod log_level;
pub(crate) mod logs;
pub(crate) mod reading;
