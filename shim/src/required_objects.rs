//! Tells whether a ConfigMap or Secret that a volume or the variables come from has been deleted.
//!
//! The kubelet starts no pod without such an object, although a release may delete one that the old pods
//! still need. So `inject` marks it as optional, and the shim requires it of a pod that has no copy.

use std::{collections::BTreeMap, env, path::Path, process::Command};

#[derive(Debug, thiserror::Error)]
#[error(
    "{0} is missing or empty, and this pod has no copy of it; create it under the name that the pod's spec has, or correct the manifest and inject it again"
)]
pub(crate) struct Missing(String);

/// For each object, entries of which it provides at least one.
#[derive(Clone, Default)]
pub(crate) struct Required(pub(crate) BTreeMap<String, Vec<String>>);

impl Required {
    /// An entry is a path below `files`. An empty one stands for any file.
    pub(crate) fn check_files(&self, files: &Path) -> Result<(), Missing> {
        self.check(|entry| match entry {
            "" => files.read_dir().is_ok_and(|mut it| it.next().is_some()),
            _ => files.join(entry).exists(),
        })
    }

    /// An entry is how the name of a variable begins.
    pub(crate) fn check_variables(&self) -> Result<(), Missing> {
        self.check(|prefix| variable_names().any(|name| name.starts_with(prefix)))
    }

    /// Those variables repeat values that a command would not know to protect under these names.
    pub(crate) fn hides(&self, variable: &str) -> bool {
        self.0.values().flatten().any(|it| variable.starts_with(it))
    }

    pub(crate) fn hide_variables(&self, command: &mut Command) {
        for name in variable_names().filter(|it| self.hides(it)) {
            command.env_remove(name);
        }
    }

    fn check(&self, is_present: impl Fn(&str) -> bool) -> Result<(), Missing> {
        let mut objects = self.0.iter();
        match objects.find(|(_, entries)| !entries.iter().any(|it| is_present(it))) {
            Some((object, _)) => Err(Missing(object.clone())),
            None => Ok(()),
        }
    }
}

fn variable_names() -> impl Iterator<Item = String> {
    env::vars_os().filter_map(|(name, _)| name.into_string().ok())
}
