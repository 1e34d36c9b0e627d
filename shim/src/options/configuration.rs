//! The options with which `install`, `run` and `exec` keep a pod's configuration.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use nodebaton_core::handoff::checksum;

use super::{
    args::Args,
    values::{path, requirement},
};
use crate::{
    marker::Marker, pod_key::PodKey, required_objects::Required, usage_error::UsageError,
    volume::LIVE,
};

pub(crate) struct Volumes {
    pub(crate) copied: Vec<Volume>,
    /// The directory of each merged volume, with those of its parts. A later part's file wins.
    pub(crate) merged: BTreeMap<PathBuf, Vec<PathBuf>>,
}

impl Volumes {
    /// For each of these parts, the subdirectory `of_copy` if it is copied, and else the kubelet's volume.
    pub(crate) fn files_of(&self, parts: &[PathBuf], of_copy: &Path) -> Vec<PathBuf> {
        let is_copied = |part: &PathBuf| self.copied.iter().any(|it| it.dir == *part);
        Vec::from_iter(parts.iter().map(|part| match is_copied(part) {
            true => part.join(of_copy),
            false => part.join(LIVE),
        }))
    }
}

/// The directory of a ConfigMap's or Secret's volume and its copy.
#[derive(Clone)]
pub(crate) struct Volume {
    pub(crate) dir: PathBuf,
    pub(crate) marker: Marker,
    pub(crate) required: Required,
}

pub(crate) struct SavedEnvironment {
    pub(crate) file: PathBuf,
    /// The variables that are never taken from the file.
    pub(crate) live: Vec<String>,
    pub(crate) marker: Marker,
    pub(crate) required: Required,
    pub(crate) key: Option<PodKey>,
}

type Configuration = (Volumes, Option<SavedEnvironment>, Option<PodKey>);

pub(super) fn parse(
    args: &mut Args,
    env_file: Option<PathBuf>,
) -> Result<Configuration, UsageError> {
    let marker_dir = args.optional("marker", path)?;
    let mut checksums = BTreeMap::from_iter(args.every("checksum", |text| {
        let (place, entries) = text.split_once('=').ok_or("write PATH=KIND/NAME=DIGEST")?;
        Ok((path(place)?, entries.to_owned()))
    })?);
    let entries = checksums.values().flat_map(|it| checksum::entries(it));
    let empty = entries.filter(|(_, digest)| *digest == checksum::EMPTY);
    let empty = Vec::from_iter(empty.map(|(object, _)| object.to_owned()));
    let mut marker = |place: &PathBuf| Marker {
        dir: marker_dir.clone(),
        checksum: checksums.remove(place).unwrap_or_default(),
    };
    let mut required = BTreeMap::<_, Required>::new();
    for (place, object, entry) in args.every("requires", requirement)? {
        let may_be_empty = empty.contains(&object);
        (required.entry(place).or_default()).add(object, entry, may_be_empty);
    }
    let key = args.optional("key", path)?.map(|dir| PodKey {
        marker: marker(&dir),
        dir,
    });
    let dirs = BTreeSet::from_iter(args.every("config", path)?);
    let copied = Vec::from_iter(dirs.into_iter().map(|dir| Volume {
        marker: marker(&dir),
        required: required.remove(&dir).unwrap_or_default(),
        dir,
    }));
    let mut merged = BTreeMap::<_, Vec<_>>::new();
    for part in args.every("part", path)? {
        let whole = part.parent().filter(|it| it.file_name().is_some());
        let whole = whole.ok_or("--part: write DIR/NAME")?;
        merged.entry(whole.to_owned()).or_default().push(part);
    }
    let environment = match env_file {
        Some(file) => Some(SavedEnvironment {
            live: args.every("env-live", |name| Ok(name.into()))?,
            marker: marker(&file),
            required: required.remove(&file).unwrap_or_default(),
            key: key.clone(),
            file,
        }),
        None => None,
    };
    match checksums.is_empty() && required.is_empty() {
        true => Ok((Volumes { copied, merged }, environment, key)),
        false => Err(
            "the PATH of --checksum and --requires must also be given as --config or --env".into(),
        ),
    }
}
