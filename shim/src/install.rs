//! `nodebaton-shim install`: an init container's work.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
};

use crate::options::Install;

/// The program beside the shim that makes HTTPS and gRPC checks.
pub(crate) const PROBE_PROGRAM: &str = "nodebaton";
/// Not sticky: a pod with one user id removes the files that a pod with another has left.
const OPEN_TO_ALL: u32 = 0o777;

pub(crate) fn install(options: &Install) -> Result<(), String> {
    copy_self(&options.to).map_err(|error| {
        format!(
            "cannot copy the shim into --to {:?}: {error}; mount an emptyDir there",
            options.to
        )
    })?;
    let Some(dir) = &options.dir else {
        return Ok(());
    };
    open_to_all(dir).map_err(|error| {
        format!("cannot open --dir {dir:?} to every user id: {error}; run this container as the directory's owner, user 0")
    })
}

fn copy_self(to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    // A running program cannot be written to, but it can be replaced.
    let partial = to.join(".nodebaton-shim.partial");
    fs::copy("/proc/self/exe", &partial)?;
    fs::set_permissions(&partial, Permissions::from_mode(0o755))?;
    fs::rename(partial, to.join("nodebaton-shim"))
}

fn open_to_all(dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    match fs::metadata(dir)?.mode() & 0o7777 {
        OPEN_TO_ALL => Ok(()),
        _ => fs::set_permissions(dir, Permissions::from_mode(OPEN_TO_ALL)),
    }
}
