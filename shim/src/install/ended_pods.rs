//! Deletes the copies that earlier pods of the DaemonSet have left, so that they do not pile up on a node with no agent.

use std::{fs, io, path::Path};

use nodebaton_lockdir::directory::{
    Directory,
    entry::{Entry, Party},
};

/// `copies` has a directory for each pod, named after its id.
pub(super) fn delete_copies(copies: &Path, own_id: &str, lock_dir: &Path) -> io::Result<()> {
    let members = Directory::open(lock_dir)?.entries()?;
    let is_member = |id: &str| {
        (members.iter()).any(|it| matches!(it, Entry::State(Party::Member(who)) if who.id == id))
    };
    let mut others = Vec::new();
    for pod in fs::read_dir(copies)? {
        let pod = pod?;
        if (pod.file_name().to_str()).is_some_and(|id| id != own_id && !is_member(id)) {
            others.push((pod.metadata()?.modified()?, pod.path()));
        }
    }
    others.sort();
    // The newest may be that of a pod whose shim is about to start.
    others.pop();
    others.iter().try_for_each(|(_, it)| fs::remove_dir_all(it))
}
