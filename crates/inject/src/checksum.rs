//! A digest of each ConfigMap and Secret that a pod reads, so that the pods roll when one changes.
//!
//! With one digest each, an object that is missing from a later input can keep the digest that it had.
//!
//! A digest covers only the keys that `items` or a variable names, if any, and neither metadata nor
//! order. Whoever can read pods sees it, so a Secret's is 64 bits of PBKDF2-SHA256 with 100,000 rounds,
//! salted with the names of the DaemonSet and the Secret.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
};

use anyhow::{Context, Result, anyhow, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use nodebaton_core::handoff::checksum;
use ring::{digest, pbkdf2};
use serde_json::Value;

use crate::{
    findings::Findings,
    model::{DaemonSet, Files, Pod, Volume, may_share_namespace},
    options::Options,
};

/// Whoever can read a pod can test guesses at a Secret against its digest, so each guess is made slow.
const ROUNDS: NonZeroU32 = NonZeroU32::new(100_000).unwrap();
const DIGEST_BYTES: usize = 8;
/// Kustomize renames an object before it runs a function, and the references to it only afterwards.
const FORMER_NAMES: &str = "internal.config.kubernetes.io/previousNames";
const CONFIG_MAP: &str = "configmap";
const SECRET: &str = "secret";

/// The keys that are read, or `None` for all.
type Keys<'a> = Option<BTreeSet<&'a str>>;

/// The ConfigMaps and Secrets of the input, by `KIND/NAME` and then by namespace.
#[derive(Default)]
pub(crate) struct Store {
    named: BTreeMap<String, BTreeMap<String, Value>>,
    /// By a former name, which several may share.
    renamed: BTreeMap<String, Vec<Value>>,
}

impl Store {
    /// A later object replaces an earlier one, as it does when both are applied.
    pub(crate) fn add(&mut self, kind: &str, object: &Value) {
        let id = |name: &str| format!("{}/{name}", kind.to_lowercase());
        let same_name = self.named.entry(id(metadata(object, "name"))).or_default();
        same_name.insert(metadata(object, "namespace").into(), object.clone());
        let former = object["metadata"]["annotations"][FORMER_NAMES].as_str();
        for name in BTreeSet::from_iter(former.into_iter().flat_map(|it| it.split(','))) {
            (self.renamed.entry(id(name)).or_default()).push(object.clone());
        }
    }

    /// The object, or else all that have had its name.
    fn find(&self, id: &str, namespace: &str) -> Result<Vec<&Value>> {
        let is_near = |it: &&Value| may_share_namespace(metadata(it, "namespace"), namespace);
        let all = self.named.get(id);
        let near = Vec::from_iter(all.into_iter().flat_map(BTreeMap::values).filter(is_near));
        let renamed = self.renamed.get(id).into_iter().flatten();
        match (all.and_then(|it| it.get(namespace)), near.len()) {
            (Some(exact), _) => Ok(vec![exact]),
            (None, 0) => Ok(renamed.filter(is_near).collect()),
            (None, 1) => Ok(near),
            (None, _) => bail!(
                "it is in the input for several namespaces; set the DaemonSet's metadata.namespace"
            ),
        }
    }
}

fn metadata<'a>(object: &'a Value, field: &str) -> &'a str {
    object["metadata"][field].as_str().unwrap_or_default()
}

#[derive(Default)]
pub(crate) struct Checksums {
    /// The annotation's value, which is empty if there is nothing to say.
    pub text: String,
    /// The objects that have a digest in it, as `KIND/NAME`.
    pub covered: BTreeSet<String>,
    /// For those objects that are in the input, the keys that the pod reads, without placeholders for certificates.
    pub keys: BTreeMap<String, BTreeSet<String>>,
}

impl Checksums {
    /// Whether the source of a volume belongs to the release.
    pub(crate) fn covers(&self, source: &Volume) -> bool {
        sources(source).any(|(id, _)| self.covered.contains(&id))
    }

    /// Whether the source belongs to the release, and has content there.
    pub(crate) fn has_content(&self, source: &Volume) -> bool {
        sources(source).any(|(id, _)| self.digest(&id).is_some_and(|it| !checksum::is_blank(it)))
    }

    pub(crate) fn digest(&self, id: &str) -> Option<&str> {
        checksum::entries(&self.text).find_map(|(it, digest)| (it == id).then_some(digest))
    }

    /// The part of the annotation's value that is about these objects.
    pub(crate) fn entries(&self, ids: &[String]) -> String {
        let wanted = checksum::entries(&self.text).filter(|(id, _)| ids.iter().any(|it| it == id));
        Vec::from_iter(wanted.map(|(id, digest)| format!("{id}={digest}"))).join(",")
    }
}

/// `earlier` is the annotation's last value.
pub(crate) fn compute(
    set: &DaemonSet,
    store: &Store,
    earlier: &str,
    key: &[u8],
    findings: &mut Findings,
) -> Checksums {
    let (mut entries, mut missing, mut checksums) = (Vec::new(), Vec::new(), Checksums::default());
    let ignored = Vec::from_iter(Options::of_pod(set).list("checksum-ignore"));
    for (id, keys) in uses(&set.spec.template.spec) {
        if ignored.contains(&&*id) {
            continue;
        }
        let read = |all: Vec<_>| match all[..] {
            [] => Ok(None),
            _ => contents(&id, &all, &keys).map(Some),
        };
        match store.find(&id, &set.metadata.namespace).and_then(read) {
            Ok(Some(contents)) => {
                let digest = fingerprint(&set.metadata.name, &id, &contents, key);
                entries.push(format!("{id}={digest}"));
                let is_placeholder =
                    |key: &String| checksum::is_blank(&digest) && checksum::is_certificate(key);
                let keys = contents.keys().map(|key| String::from(*key));
                let keys = keys.filter(|it| !is_placeholder(it));
                checksums.keys.insert(id.clone(), keys.collect());
                checksums.covered.insert(id);
            }
            Ok(None) => {
                if let Some((_, digest)) = checksum::entries(earlier).find(|(it, _)| *it == id) {
                    // The first release gave an empty object a digest like any other's.
                    let of_empty = short_digest(&set.metadata.name, &id, hash([]), key);
                    let digest = if digest == of_empty {
                        checksum::EMPTY
                    } else {
                        digest
                    };
                    checksums.covered.insert(id.clone());
                    entries.push(format!("{id}={digest}"));
                }
                missing.push(id);
            }
            Err(problem) => findings.refuse(format!("{id}: {problem}")),
        }
    }
    if !missing.is_empty() {
        findings.note(format!(
            "a change of {} will not roll the pods unless it is in the input or in --checksum-from",
            missing.join(", ")
        ));
    }
    checksums.text = entries.join(",");
    checksums
}

/// The ConfigMap or Secret of a volume or of a projected source, as `KIND/NAME`.
pub(crate) fn sources(volume: &Volume) -> impl Iterator<Item = (String, &Files)> {
    present(&volume.config_map, &volume.secret)
        .map(|(kind, it)| (format!("{kind}/{}", it.name), it))
}

pub(crate) fn is_secret(id: &str) -> bool {
    id.starts_with(SECRET)
}

pub(crate) fn reads_any(pod: &Pod) -> bool {
    !uses(pod).is_empty()
}

fn uses(pod: &Pod) -> BTreeMap<String, Keys<'_>> {
    let mut all = BTreeMap::<String, Keys>::new();
    let mut add = |kind: &str, name: &str, keys: Vec<_>| {
        let entry = all
            .entry(format!("{kind}/{name}"))
            .or_insert(Some(BTreeSet::new()));
        match entry {
            Some(known) if !keys.is_empty() => known.extend(keys),
            _ => *entry = None,
        }
    };
    for volume in pod.volumes.iter().flat_map(Volume::sources) {
        for (kind, files) in present(&volume.config_map, &volume.secret) {
            let keys = files.items.iter().map(|item| &*item.key);
            add(kind, &files.name, keys.collect());
        }
    }
    for container in pod.all_containers() {
        for source in container.env.iter().map(|variable| &variable.value_from) {
            for (kind, one) in present(&source.config_map_key_ref, &source.secret_key_ref) {
                add(kind, &one.name, vec![&*one.key]);
            }
        }
        for source in &container.env_from {
            for (kind, whole) in present(&source.config_map_ref, &source.secret_ref) {
                add(kind, &whole.name, Vec::new());
            }
        }
    }
    all
}

pub(crate) fn present<'a, T>(
    config_map: &'a Option<T>,
    secret: &'a Option<T>,
) -> impl Iterator<Item = (&'static str, &'a T)> {
    let both = [(CONFIG_MAP, config_map), (SECRET, secret)].into_iter();
    both.filter_map(|(kind, reference)| Some((kind, reference.as_ref()?)))
}

/// The bytes that the pod would see. No error shows a value.
fn contents<'a>(
    id: &str,
    objects: &[&'a Value],
    keys: &Keys,
) -> Result<BTreeMap<&'a str, Vec<u8>>> {
    let (encoded, plain) = match is_secret(id) {
        true => ("data", "stringData"),
        false => ("binaryData", "data"),
    };
    let mut joined = BTreeMap::<_, Vec<u8>>::new();
    for object in objects {
        let mut contents = BTreeMap::new();
        for field in [encoded, plain] {
            let entries = object[field].as_object().into_iter().flatten();
            let is_read = |key: &str| keys.as_ref().is_none_or(|keys| keys.contains(key));
            for (key, value) in entries.filter(|(key, _)| is_read(key)) {
                let text = (value.as_str().or(value.is_null().then_some("")))
                    .with_context(|| format!("{field}.{key} is not text; put it in quotes"))?;
                let bytes = match field == encoded {
                    true => (BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")))
                        .map_err(|_| anyhow!("{field}.{key} is not base64; move it to {plain}"))?,
                    false => text.into(),
                };
                contents.insert(key.as_str(), bytes);
            }
        }
        for (key, bytes) in contents {
            joined.entry(key).or_default().extend(bytes);
        }
    }
    Ok(joined)
}

fn fingerprint(owner: &str, id: &str, contents: &BTreeMap<&str, Vec<u8>>, key: &[u8]) -> String {
    let plain = hash((contents.iter()).flat_map(|(key, value)| [key.as_bytes(), value]));
    match contents.values().all(Vec::is_empty) {
        true if contents.is_empty() => checksum::EMPTY.into(),
        // With no value to guess it needs no salt, and so stays the same under another key.
        true => format!("{}{}", checksum::BLANK, shorten(plain.as_ref())),
        false => short_digest(owner, id, plain, key),
    }
}

fn short_digest(owner: &str, id: &str, plain: digest::Digest, key: &[u8]) -> String {
    if !is_secret(id) {
        return shorten(plain.as_ref());
    }
    // The namespace is left out, since a manifest may lack it and the live object does not.
    let salt = hash([owner.as_bytes(), id.as_bytes(), key]);
    let mut salted = [0; DIGEST_BYTES];
    pbkdf2::derive(
        pbkdf2::PBKDF2_HMAC_SHA256,
        ROUNDS,
        salt.as_ref(),
        plain.as_ref(),
        &mut salted,
    );
    shorten(&salted)
}

fn shorten(digest: &[u8]) -> String {
    digest[..DIGEST_BYTES]
        .iter()
        .map(|it| format!("{it:02x}"))
        .collect()
}

/// Each part follows its length, so that no two lists of parts give the same bytes.
fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> digest::Digest {
    let mut context = digest::Context::new(&digest::SHA256);
    for part in parts {
        context.update(&(part.len() as u64).to_be_bytes());
        context.update(part);
    }
    context.finish()
}
