//! Reads the annotation `nodebaton.io/checksum`, which has a digest for each ConfigMap and Secret of a pod.

/// The digest of an object with no key.
pub const EMPTY: &str = "empty";
/// How the digest of an object begins whose values are all empty.
pub const BLANK: &str = "blank-";

/// Each object, as `KIND/NAME`, with its digest.
pub fn entries(checksum: &str) -> impl Iterator<Item = (&str, &str)> {
    checksum.split(',').filter_map(|it| it.split_once('='))
}

/// Whether the `new` release has changed an object of the `old` one, or has dropped it and so may have deleted it.
/// To drop a blank one does not count, since what a controller has put there is better than a pod's copy.
pub fn differs(old: &str, new: &str) -> bool {
    entries(old).any(|(id, digest)| match entries(new).find(|new| new.0 == id) {
        Some((_, new)) => new != digest,
        None => !is_blank(digest),
    })
}

/// Whether the object has no content in its release, and so may be there for a controller to fill.
pub fn is_blank(digest: &str) -> bool {
    digest == EMPTY || digest.starts_with(BLANK)
}

/// Whether a file of this name is what controllers put in such objects.
pub fn is_certificate(name: &str) -> bool {
    matches!(name.rsplit_once('.'), Some((_, "crt" | "key" | "pem")))
}

pub fn has_secret(checksum: &str) -> bool {
    entries(checksum).any(|(id, _)| id.starts_with("secret/"))
}
