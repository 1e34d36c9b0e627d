//! Deletes the copies that earlier pods of the DaemonSet have left, so that they do not pile up on a node with no agent.

use std::{fs, io, path::Path};

use nodebaton_lockdir::directory::{
    Directory,
    entry::{Entry, Party},
};

/// `copies` has a directory for each pod, named after its id.
pub(super) fn delete_copies(copies: &Path, own_id: &str, lock_dir: &Path) -> io::Result<()> {
    let running = Vec::from_iter(
        (Directory::open(lock_dir)?.entries()?.into_iter()).filter_map(|entry| match entry {
            Entry::Socket(Party::Member(who)) if who.id != own_id => Some(who.id),
            _ => None,
        }),
    );
    // A DaemonSet keeps at most two pods on a node. Until the other runs, as after a boot, it could be any of these.
    if running.is_empty() {
        return Ok(());
    }
    for pod in fs::read_dir(copies)? {
        let pod = pod?;
        let id = pod.file_name();
        if id != own_id && !running.iter().any(|it| id == **it) {
            fs::remove_dir_all(pod.path())?;
        }
    }
    Ok(())
}
