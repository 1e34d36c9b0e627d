//! Keeps a container's variables: those of a daemon's last good start with this release's values, or of any other
//! command's first start.
//!
//! The kubelet reads ConfigMaps and Secrets anew whenever it starts a container, and expands them in
//! its arguments too. So while the marker is set, or one of those objects is missing, the shim starts
//! itself again with what it had then.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs::{self, OpenOptions},
    io::{self, Write},
    os::unix::{fs::OpenOptionsExt, process::CommandExt},
    path::PathBuf,
    process::Command,
};

use serde::{Deserialize, Serialize};

use crate::{
    encrypted, options::SavedEnvironment, pod_key::PodKey, required_objects::Missing, volume::DISK,
};

#[derive(Debug, thiserror::Error)]
pub(crate) enum EnvironmentError {
    #[error(transparent)]
    Missing(#[from] Missing),
    #[error("cannot keep the variables in --env {0:?}: {1}; mount an emptyDir at its directory")]
    File(PathBuf, io::Error),
    #[error("cannot write to {0:?}, so the kept variables will not outlast a node's shutdown: {1}")]
    Disk(PathBuf, io::Error),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Launch {
    arguments: Vec<String>,
    variables: BTreeMap<String, String>,
}

/// Does not return if the kept variables must replace the present ones. Returns those that are
/// worth keeping once the daemon is ready.
pub(crate) fn restore(options: &SavedEnvironment) -> Result<Option<Launch>, EnvironmentError> {
    let now = Launch::current();
    let Some(wanted) = replacement(options, &now)? else {
        return Ok((!is_foreign(options)).then_some(now));
    };
    if wanted == now {
        return Ok(None);
    }
    let failure = env::current_exe().and_then(|shim| {
        let mut again = Command::new(shim);
        again.args(wanted.arguments).env_clear();
        Err(again.envs(wanted.variables).exec())
    });
    failure.map_err(|error| EnvironmentError::File(options.file.clone(), error))
}

/// Whether the present variables are another release's and must not replace the kept ones. They would be
/// taken for a controller's once that release has been undone.
pub(crate) fn is_foreign(options: &SavedEnvironment) -> bool {
    options.marker.is_superseded() && kept(options).is_some()
}

/// Gives a probe or a hook of the container the variables that [`restore`] would give its command.
pub(crate) fn restore_in(command: &mut Command, options: &SavedEnvironment) -> Result<(), Missing> {
    if let Some(wanted) = replacement(options, &Launch::current())? {
        let shown =
            (wanted.variables.into_iter()).filter(|(name, _)| !options.required.hides(name));
        command.env_clear().envs(shown);
    }
    Ok(())
}

fn replacement(options: &SavedEnvironment, now: &Launch) -> Result<Option<Launch>, Missing> {
    let sources = options.required.check_variables();
    // A Secret that is empty again after a controller had filled it has been deleted.
    let was_filled = |prefix| {
        kept(options).is_some_and(|it| it.variables.keys().any(|it| it.starts_with(prefix)))
    };
    let needs_kept = sources.is_err()
        || options.marker.is_set()
        || options.required.empty_secrets().any(was_filled);
    match needs_kept.then(|| kept(options)).flatten() {
        Some(kept) => Ok(Some(kept.updated(now, &options.live))),
        None => sources.map(|()| None),
    }
}

pub(crate) fn kept(options: &SavedEnvironment) -> Option<Launch> {
    let disk = options.file.with_file_name(DISK);
    let bytes = (fs::read(&options.file).ok())
        .or_else(|| encrypted::read(&disk, &options.key.as_ref()?.read()?));
    serde_json::from_slice(&bytes?).ok()
}

/// Writes an encrypted copy of the kept variables to the node's disk. Does nothing without variables or a key.
pub(crate) fn copy_to_disk(options: &SavedEnvironment) -> Result<(), EnvironmentError> {
    let disk = options.file.with_file_name(DISK);
    match (
        fs::read(&options.file),
        options.key.as_ref().and_then(PodKey::read),
    ) {
        (Ok(kept), Some(key)) => {
            encrypted::write(&disk, &key, kept).map_err(|error| EnvironmentError::Disk(disk, error))
        }
        _ => Ok(()),
    }
}

impl Launch {
    fn current() -> Self {
        // Container runtimes pass only UTF-8.
        let text = |it: OsString| it.to_string_lossy().into_owned();
        Self {
            arguments: env::args_os().skip(1).map(text).collect(),
            variables: env::vars_os().map(|it| (text(it.0), text(it.1))).collect(),
        }
    }

    pub(crate) fn save(&self, options: &SavedEnvironment) -> Result<(), EnvironmentError> {
        let partial = options.file.with_extension("partial");
        let mut file = OpenOptions::new();
        (file.write(true).create(true).truncate(true).mode(0o600))
            .open(&partial)
            .and_then(|mut file| {
                file.write_all(&serde_json::to_vec(self)?)
                    .and_then(|()| file.sync_all())
            })
            .and_then(|()| fs::rename(&partial, &options.file))
            .map_err(|error| EnvironmentError::File(options.file.clone(), error))
    }

    /// A reboot can change the pod's address. Whatever holds the new value of such a `live` variable
    /// is taken from `now`.
    fn updated(mut self, now: &Self, live: &[String]) -> Self {
        let changed = Vec::from_iter(live.iter().filter_map(|name| {
            let value = now.variables.get(name).filter(|it| !it.is_empty())?;
            (self.variables.get(name) != Some(value)).then_some(value)
        }));
        let is_live = |text: &str| changed.iter().any(|it| text.contains(*it));
        // The kubelet leaves a reference to the variable of a missing object as it is.
        let mut lost = self.variables.clone();
        lost.retain(|name, _| !now.variables.contains_key(name));
        let expand = |text: &String| {
            (lost.iter()).fold(text.clone(), |text, (name, value)| {
                text.replace(&format!("$({name})"), value)
            })
        };
        for (kept, now) in self.arguments.iter_mut().zip(&now.arguments) {
            if is_live(now) {
                *kept = expand(now);
            }
        }
        for (name, value) in now.variables.iter().filter(|(_, value)| is_live(value)) {
            self.variables.insert(name.clone(), expand(value));
        }
        self
    }
}
