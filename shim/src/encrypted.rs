//! Keeps a copy of the configuration on the node's disk, where it outlasts the pod's own volumes.
//!
//! It may hold a Secret, so the disk gets it only under [the pod's key](crate::pod_key).

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use ring::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    digest::{SHA256, digest},
    error::Unspecified,
    rand::{SecureRandom, SystemRandom},
};

use crate::volume::{DISK, FIRST};

const FILE: &str = "encrypted";

/// Does nothing if the disk has a copy that the key opens.
pub(crate) fn save_volume(dir: &Path, key: &[u8]) -> io::Result<()> {
    let disk = dir.join(DISK);
    if read(&disk, key).is_some() {
        return Ok(());
    }
    let mut archive = tar::Builder::new(Vec::new());
    archive.follow_symlinks(false);
    archive.append_dir_all("", dir.join(FIRST))?;
    write(&disk, key, archive.into_inner()?)
}

/// Unpacks the copy into the new directory `to`. False if there is none that the key opens.
pub(crate) fn restore_volume(dir: &Path, key: &[u8], to: &Path) -> io::Result<bool> {
    let Some(bytes) = read(&dir.join(DISK), key) else {
        return Ok(false);
    };
    let mut archive = tar::Archive::new(&bytes[..]);
    archive.set_preserve_ownerships(true);
    fs::create_dir(to)?;
    for entry in archive.entries()? {
        // This runs as root, so no link is followed, and no setuid bit is kept.
        let mut entry = entry?;
        if entry.header().entry_type().is_file() || entry.header().entry_type().is_dir() {
            entry.unpack_in(to)?;
        }
    }
    Ok(true)
}

pub(crate) fn write(disk: &Path, key: &[u8], mut bytes: Vec<u8>) -> io::Result<()> {
    let nonce = random(NONCE_LEN)?;
    Nonce::try_assume_unique_for_key(&nonce)
        .and_then(|nonce| cipher(key)?.seal_in_place_append_tag(nonce, Aad::empty(), &mut bytes))
        .map_err(|Unspecified| io::Error::other("cannot encrypt it"))?;
    // The shims of several containers may do this at once.
    let partial = disk.join(nodebaton_lockdir::new_token().to_string());
    let written = File::create(&partial).and_then(|mut file| {
        file.write_all(&[nonce, bytes].concat())?;
        file.sync_all()?;
        fs::rename(&partial, disk.join(FILE))
    });
    written.inspect_err(|_| drop(fs::remove_file(&partial)))?;
    File::open(disk)?.sync_all()
}

/// `None` if `disk` has nothing that the key opens.
pub(crate) fn read(disk: &Path, key: &[u8]) -> Option<Vec<u8>> {
    let mut stored = fs::read(disk.join(FILE)).ok()?;
    let (nonce, bytes) = stored.split_first_chunk_mut()?;
    let nonce = Nonce::assume_unique_for_key(*nonce);
    let plain = cipher(key).ok()?.open_in_place(nonce, Aad::empty(), bytes);
    Some(plain.ok()?.into())
}

pub(crate) fn random(length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    (SystemRandom::new().fill(&mut bytes))
        .map_err(|Unspecified| io::Error::other("cannot get random bytes"))?;
    Ok(bytes)
}

fn cipher(key: &[u8]) -> Result<LessSafeKey, Unspecified> {
    UnboundKey::new(&CHACHA20_POLY1305, digest(&SHA256, key).as_ref()).map(LessSafeKey::new)
}
