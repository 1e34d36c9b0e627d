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

#[derive(Clone, Default)]
pub(crate) struct Required(BTreeMap<String, Object>);

#[derive(Clone, Default)]
struct Object {
    /// It provides at least one of these, unless it is empty.
    entries: Vec<String>,
    /// It is empty in the release, so a pod may start without it.
    may_be_empty: bool,
}

impl Required {
    pub(crate) fn add(&mut self, object: String, entry: String, may_be_empty: bool) {
        let object = self.0.entry(object).or_default();
        object.entries.push(entry);
        object.may_be_empty = may_be_empty;
    }

    pub(crate) fn check_files(&self, files: &Path) -> Result<(), Missing> {
        self.check(|entry| has_file(files, entry))
    }

    /// Stricter than [`Self::check_files`], since a controller may have filled an object that was empty.
    pub(crate) fn has_all_files(&self, files: &Path) -> bool {
        (self.0.values()).all(|it| it.entries.iter().any(|entry| has_file(files, entry)))
    }

    /// An entry is how the name of a variable begins.
    pub(crate) fn check_variables(&self) -> Result<(), Missing> {
        self.check(has_variable)
    }

    /// How the variables begin of the Secrets that are empty, both in the release and now.
    pub(crate) fn empty_secrets(&self) -> impl Iterator<Item = &String> {
        let secrets = self
            .0
            .iter()
            .filter(|(id, it)| it.may_be_empty && id.starts_with("secret/"));
        (secrets.flat_map(|(_, it)| &it.entries)).filter(|prefix| !has_variable(prefix))
    }

    /// Those variables repeat values that a command would not know to protect under these names.
    pub(crate) fn hides(&self, variable: &str) -> bool {
        self.0
            .values()
            .flat_map(|it| &it.entries)
            .any(|it| variable.starts_with(it))
    }

    pub(crate) fn hide_variables(&self, command: &mut Command) {
        for name in variable_names().filter(|it| self.hides(it)) {
            command.env_remove(name);
        }
    }

    fn check(&self, is_present: impl Fn(&str) -> bool) -> Result<(), Missing> {
        let mut objects = self.0.iter().filter(|(_, it)| !it.may_be_empty);
        match objects.find(|(_, object)| !object.entries.iter().any(|it| is_present(it))) {
            Some((object, _)) => Err(Missing(object.clone())),
            None => Ok(()),
        }
    }
}

/// An entry is a path below `files`. An empty one stands for any file.
pub(crate) fn has_file(files: &Path, entry: &str) -> bool {
    match entry {
        "" => files.read_dir().is_ok_and(|mut it| it.next().is_some()),
        _ => files.join(entry).exists(),
    }
}

fn has_variable(prefix: &str) -> bool {
    variable_names().any(|name| name.starts_with(prefix))
}

fn variable_names() -> impl Iterator<Item = String> {
    env::vars_os().filter_map(|(name, _)| name.into_string().ok())
}
