//! The names of the files in a workload's directory.

use std::fmt;

use nodebaton_core::handoff::format::{Identity, Token, is_valid_name};

/// Somebody who has files in the directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    /// `agent`
    Agent,
    /// `UNIT@ID@TOKEN`. A name is never used by two runs, so removing a dead shim's files cannot race
    /// with its container's restart.
    Member(Identity),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Entry {
    /// `UNIT.lock`
    Lock(String),
    /// `PARTY.sock`, on which the party listens for as long as it lives.
    Socket(Party),
    /// `PARTY.json`: a member's record, or the agent's orders.
    State(Party),
    /// `UNIT.nodebaton-saving`, which the `save` hook of the lock's holder is writing.
    Saving(String),
    /// `UNIT@ID.saved`, the complete state of the hand-off with that id.
    Saved(String, Token),
    /// `TOKEN.nodebaton-tmp`, which is about to be given its real name.
    Scratch(Token),
    /// `nodebaton.checksum`, the digests of the ConfigMaps and Secrets of the last pod that has copied any.
    Checksum,
}

impl Entry {
    /// The entry with this name, unless the file is somebody else's.
    pub fn parse(name: &str) -> Option<Self> {
        let (stem, extension) = name.rsplit_once('.')?;
        let entry = match extension {
            "lock" if is_valid_name(stem) => Self::Lock(stem.into()),
            "sock" => Self::Socket(Party::parse(stem)?),
            "json" => Self::State(Party::parse(stem)?),
            "nodebaton-saving" if is_valid_name(stem) => Self::Saving(stem.into()),
            "saved" => {
                let (unit, id) = stem
                    .split_once('@')
                    .filter(|(unit, _)| is_valid_name(unit))?;
                Self::Saved(unit.into(), id.parse().ok()?)
            }
            "nodebaton-tmp" => Self::Scratch(stem.parse().ok()?),
            "checksum" => Self::Checksum,
            _ => return None,
        };
        (entry.to_string() == name).then_some(entry)
    }
}

impl Party {
    fn parse(stem: &str) -> Option<Self> {
        match Vec::from_iter(stem.split('@'))[..] {
            ["agent"] => Some(Self::Agent),
            [unit, id, token] if is_valid_name(unit) && is_valid_name(id) => {
                Some(Self::Member(Identity {
                    unit: unit.into(),
                    id: id.into(),
                    token: token.parse().ok()?,
                }))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lock(unit) => write!(out, "{unit}.lock"),
            Self::Socket(party) => write!(out, "{party}.sock"),
            Self::State(party) => write!(out, "{party}.json"),
            Self::Saving(unit) => write!(out, "{unit}.nodebaton-saving"),
            Self::Saved(unit, id) => write!(out, "{unit}@{id}.saved"),
            Self::Scratch(token) => write!(out, "{token}.nodebaton-tmp"),
            Self::Checksum => out.write_str("nodebaton.checksum"),
        }
    }
}

impl fmt::Display for Party {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent => out.write_str("agent"),
            Self::Member(who) => write!(out, "{}@{}@{}", who.unit, who.id, who.token),
        }
    }
}
