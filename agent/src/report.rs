//! How the agent tells what it does: logs, Node annotations, Events and HTTP.

pub(crate) mod annotations;
pub(crate) mod board;
pub(crate) mod events;
pub(crate) mod http;
pub(crate) mod logs;
