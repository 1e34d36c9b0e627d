//! Reads the annotation `nodebaton.io/checksum`, which has a digest for each ConfigMap and Secret of a pod.

/// Each object, as `KIND/NAME`, with its digest.
pub fn entries(checksum: &str) -> impl Iterator<Item = (&str, &str)> {
    checksum.split(',').filter_map(|it| it.split_once('='))
}

/// Whether the `new` release has changed an object of the `old` one, or has dropped it and so may have deleted it.
pub fn differs(old: &str, new: &str) -> bool {
    entries(old).any(|old| !entries(new).any(|new| new == old))
}

/// Whether the `new` release has an object of the `old` one with other content.
pub fn changes(old: &str, new: &str) -> bool {
    entries(old).any(|old| entries(new).any(|new| new.0 == old.0 && new.1 != old.1))
}

pub fn has_secret(checksum: &str) -> bool {
    entries(checksum).any(|(id, _)| id.starts_with("secret/"))
}
