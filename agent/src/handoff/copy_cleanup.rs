//! Deletes the copies of their configuration that pods have left on the node's disk.

use std::{
    collections::BTreeSet,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use nodebaton_k8s::watch::Mirror;
use tokio::sync::watch::Receiver;

use super::pods::LocalPod;

/// Lies beside the journal, and has a directory `NAMESPACE/DAEMON_SET/POD_UID` for each pod.
const DIRECTORY: &str = "copies";

/// Must start before the watch of the pods does.
pub(super) fn run(
    state_dir: &Path,
    mut pods: Receiver<Mirror<LocalPod>>,
) -> impl Future<Output = ()> + use<> {
    let (root, started) = (state_dir.join(DIRECTORY), SystemTime::now());
    // The pods' own directories are writable by all, so this one must keep the host's users out.
    let _ = fs::create_dir(&root);
    let _ = fs::set_permissions(&root, Permissions::from_mode(0o700));
    async move {
        let mut earlier = None::<BTreeSet<String>>;
        while pods.changed().await.is_ok() {
            let uids = (pods.borrow_and_update().as_ref())
                .map(|all| BTreeSet::from_iter(all.values().map(|it| it.pod.uid.clone())));
            let Some(present) = uids else { continue };
            let earlier = earlier.replace(present.clone());
            if earlier.as_ref().is_some_and(|it| it.is_subset(&present)) {
                continue;
            }
            for dir in abandoned(&root, &present, &earlier.unwrap_or_default(), started) {
                // A daemon may have put any number of files there.
                let removal = tokio::task::spawn_blocking(move || {
                    if let Err(error) = fs::remove_dir_all(&dir) {
                        tracing::warn!(?dir, %error, "cannot delete the copies of a pod that has ended");
                    }
                });
                let _ = removal.await;
            }
        }
    }
}

/// A pod that the watch has never shown may be too new for it, unless its directory is older than the watch.
fn abandoned(
    root: &Path,
    present: &BTreeSet<String>,
    earlier: &BTreeSet<String>,
    watched_since: SystemTime,
) -> Vec<PathBuf> {
    let children = |dir: &Path| {
        let entries = fs::read_dir(dir).into_iter().flatten().flatten();
        entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir()))
    };
    let is_old = |pod: &fs::DirEntry| -> io::Result<bool> {
        Ok(pod.metadata()?.modified()? < watched_since)
    };
    let daemon_sets = children(root).flat_map(|it| children(&it.path()));
    (daemon_sets.flat_map(|it| children(&it.path())))
        .filter(|pod| {
            let uid = pod.file_name().to_string_lossy().into_owned();
            !present.contains(&uid) && (earlier.contains(&uid) || is_old(pod).unwrap_or(false))
        })
        .map(|pod| pod.path())
        .collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_pod_that_the_watch_may_not_have_shown_yet_keeps_its_copies() {
        let root = tempfile::tempdir().unwrap();
        let since = SystemTime::now() - Duration::from_mins(1);
        for uid in ["running", "ended", "unseen", "ended-before"] {
            fs::create_dir_all(root.path().join("shop/web").join(uid)).unwrap();
        }
        for uid in ["running", "ended-before"] {
            let dir = fs::File::open(root.path().join("shop/web").join(uid)).unwrap();
            dir.set_modified(since - Duration::from_secs(1)).unwrap();
        }
        let (present, earlier) = (["running".into()].into(), ["ended".into()].into());
        let mut found = abandoned(root.path(), &present, &earlier, since);
        found.sort();
        let expected = ["shop/web/ended", "shop/web/ended-before"].map(|it| root.path().join(it));
        assert_eq!(found, expected);
    }
}
