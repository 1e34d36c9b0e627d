//! `nodebaton-shim install`: copies the shim and the configuration into a pod, in its init container.

mod config;
mod copy_cleanup;
mod owner;

use std::{
    env,
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use crate::{check::PROBE_PROGRAM, marker, options::Install, pod_key::PodKey, volume::BOOT};

/// Not sticky: a pod with one user id removes the files that a pod with another has left.
const OPEN_TO_ALL: u32 = 0o777;

#[derive(Debug, thiserror::Error)]
pub(crate) enum InstallError {
    #[error(transparent)]
    Owner(#[from] owner::OwnerError),
    #[error("cannot copy the shim into --to {0:?}: {1}; mount an emptyDir there")]
    Shim(PathBuf, io::Error),
    #[error(
        "--with-probe: cannot copy the program nodebaton: {0}; it must lie beside the shim, and --to must have room for it"
    )]
    Probe(io::Error),
    #[error(
        "cannot open {0:?} to every user id: {1}; run this container as the directory's owner, user 0"
    )]
    Dir(PathBuf, io::Error),
    #[error("cannot copy --config {0:?}: {1}")]
    Config(PathBuf, config::CopyError),
}

pub(crate) fn install(options: &Install) -> Result<(), InstallError> {
    if let Some(owner) = &options.owner {
        owner::verify(owner)?;
    }
    copy_program(Path::new("/proc/self/exe"), &options.to, "nodebaton-shim")
        .map_err(|error| InstallError::Shim(options.to.clone(), error))?;
    if options.with_probe {
        let shim = env::current_exe().map_err(InstallError::Probe)?;
        let program = shim.with_file_name(PROBE_PROGRAM);
        copy_program(&program, &options.to, PROBE_PROGRAM).map_err(InstallError::Probe)?;
    }
    // The daemon can serve without the copies on the disk.
    if let Some(Err(error)) = options.key.as_ref().map(PodKey::prepare) {
        eprintln!("nodebaton-shim: {error}");
    }
    let key = options.key.as_ref().and_then(PodKey::read);
    let volumes = &options.volumes;
    for volume in &volumes.copied {
        config::prepare(volume, key.as_deref())
            .map_err(|error| InstallError::Config(volume.dir.clone(), error))?;
    }
    for (dir, parts) in &volumes.merged {
        config::merge(dir, &volumes.files_of(parts, Path::new(BOOT)))
            .map_err(|error| InstallError::Config(dir.clone(), error))?;
    }
    let key_disk = options.key.as_ref().map(PodKey::disk);
    for dir in options
        .env_disks
        .iter()
        .chain(&key_disk)
        .chain(&options.dir)
    {
        open_to_all(dir).map_err(|error| InstallError::Dir(dir.clone(), error))?;
    }
    if let Some(dir) = options.dir.as_ref().filter(|_| !volumes.copied.is_empty())
        && let Err(error) = marker::announce(dir, volumes.copied.iter().map(|it| &it.marker))
    {
        eprintln!("nodebaton-shim: cannot write the pod's checksum to {dir:?}: {error}");
    }
    if let Some(((copies, id), dir)) = options.copies.as_ref().zip(options.dir.as_ref())
        && let Err(error) = copy_cleanup::delete_copies(copies, id, dir)
    {
        eprintln!("nodebaton-shim: cannot delete what ended pods have left in {copies:?}: {error}");
    }
    Ok(())
}

fn copy_program(from: &Path, to: &Path, name: &str) -> io::Result<()> {
    fs::create_dir_all(to)?;
    // A running program cannot be written to, but it can be replaced.
    let partial = to.join(format!(".{name}.partial"));
    fs::copy(from, &partial)?;
    fs::set_permissions(&partial, Permissions::from_mode(0o755))?;
    fs::rename(partial, to.join(name))
}

fn open_to_all(dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    match fs::metadata(dir)?.mode() & 0o7777 {
        OPEN_TO_ALL => Ok(()),
        _ => fs::set_permissions(dir, Permissions::from_mode(OPEN_TO_ALL)),
    }
}
