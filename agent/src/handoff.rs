//! The hand-off duty.

use std::path::Path;

use tokio::sync::watch::Receiver;

use crate::{
    cluster::{own_node::OwnNode, watch::Mirror},
    daemon::Context,
    report::{annotations::Annotations, board::Board},
};

/// The duty's tie to a cluster.
pub(crate) struct Link {
    pub(crate) context: Context,
    pub(crate) node: Receiver<Mirror<OwnNode>>,
    pub(crate) annotations: Annotations,
}

pub(crate) fn start(
    _root: &Path,
    _board: Board,
    _link: Option<Link>,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    Ok(std::future::pending())
}
