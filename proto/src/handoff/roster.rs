//! What a workload's directory shows, and the rules of order that shims and agent share.

use std::{cmp::Reverse, collections::BTreeMap};

use super::format::{Baton, Holder, LockFile, Orders, Phase, Reason, Record, Token};
use crate::time::Moment;

/// One reading of a workload's directory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Roster {
    /// The records of running shims, of every unit.
    pub members: Vec<Record>,
    /// The records that ended shims left for their containers' next run.
    pub departed: Vec<Record>,
    /// The lock files, by unit.
    pub locks: BTreeMap<String, LockFile>,
    /// The agent's orders, or the default if there are none.
    pub orders: Orders,
    /// Whether an agent is running.
    pub agent_present: bool,
}

/// The state of a unit's lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lock<'a> {
    /// It was never taken, or released cleanly.
    Free(Option<&'a Baton>),
    /// A running shim has it.
    Held(&'a Record),
    /// Its holder died, and processes of its daemon may live on.
    Abandoned(&'a Holder),
}

impl Roster {
    /// The state of `unit`'s lock.
    pub fn lock(&self, unit: &str) -> Lock<'_> {
        let file = self.locks.get(unit);
        match file.and_then(|file| file.holder.as_ref()) {
            None => Lock::Free(file.and_then(|file| file.baton.as_ref())),
            Some(holder) => self
                .member(holder.who.token)
                .map_or(Lock::Abandoned(holder), Lock::Held),
        }
    }

    /// The holders that died with a lock.
    pub fn dead_holders(&self) -> impl Iterator<Item = &Holder> {
        let holders = self.locks.values().filter_map(|file| file.holder.as_ref());
        holders.filter(|holder| self.member(holder.who.token).is_none())
    }

    /// The running shim with this token.
    pub fn member(&self, token: Token) -> Option<&Record> {
        self.members.iter().find(|member| member.who.token == token)
    }

    /// The running shims of `unit`.
    pub fn of_unit<'a>(&'a self, unit: &'a str) -> impl Iterator<Item = &'a Record> {
        (self.members.iter()).filter(move |member| member.who.unit == unit)
    }

    /// The running shims of the pod `id`.
    pub fn of_pod<'a>(&'a self, id: &'a str) -> impl Iterator<Item = &'a Record> {
        (self.members.iter()).filter(move |member| member.who.id == id)
    }

    /// Why a member has given up on this candidate, if one has.
    pub fn refusal(&self, candidate: &Record) -> Option<&Reason> {
        (self.members.iter())
            .flat_map(|member| &member.refused)
            .find(|refusal| {
                refusal.token == candidate.who.token && candidate.phase == Phase::Candidate
            })
            .map(|refusal| &refusal.reason)
    }

    /// Orders pods from oldest to newest, by when the first of their shims started.
    pub fn seniority<'a>(&self, id: &'a str) -> (Option<Moment>, &'a str) {
        (self.of_pod(id).map(|member| member.born).min(), id)
    }

    /// The ids of the pods that are neither leaving nor failed, once for each of their units.
    pub fn contenders(&self) -> impl Iterator<Item = &str> {
        let is_out = |member: &Record| {
            member.leaving || member.phase == Phase::Failed || self.refusal(member).is_some()
        };
        (self.members.iter())
            .map(|member| member.who.id.as_str())
            .filter(move |id| !self.of_pod(id).any(is_out))
    }

    /// Whether the holder may be asked to hand over to `candidate`, or else why not.
    pub fn permission(&self, candidate: &Record) -> Result<(), Reason> {
        if let Some(reason) = &self.orders.paused {
            return Err(reason.clone());
        }
        if let Some(reason) = &self.orders.held_back {
            return Err(reason.clone());
        }
        let id = candidate.who.id.as_str();
        if !self.contenders().any(|contender| contender == id) {
            return Err("a unit of this pod has failed or is terminating".into());
        }
        if self.agent_present {
            return match self.orders.grant.as_deref() == Some(id) {
                true => Ok(()),
                false => Err((self.orders.waiting.clone())
                    .unwrap_or_else(|| "waiting for the agent's grant".into())),
            };
        }
        match self.contenders().max_by_key(|id| self.seniority(id)) == Some(id) {
            true => Ok(()),
            false => Err("a newer member goes first".into()),
        }
    }

    /// How many members may take a free lock before `me`.
    pub fn place_in_line(&self, me: &Record, named: Option<Token>) -> usize {
        let mine = self.claim(me, named);
        self.of_unit(&me.who.unit)
            .filter(|other| other.who.token != me.who.token && !other.leaving)
            .filter(|other| self.claim(other, named) < mine)
            .count()
    }

    fn claim<'a>(&self, member: &'a Record, named: Option<Token>) -> Claim<'a> {
        let seniority = self.seniority(&member.who.id);
        match member.phase {
            Phase::Candidate if self.refusal(member).is_some() => Claim::None,
            Phase::Candidate if named == Some(member.who.token) => Claim::Named,
            Phase::Parked => Claim::Parked(Reverse(seniority)),
            Phase::Candidate => Claim::Candidate {
                lacks_grant: self.orders.grant.as_ref() != Some(&member.who.id),
                newest: Reverse(seniority),
            },
            Phase::Failed => Claim::Failed {
                failures: member.failures,
                oldest: seniority,
            },
            // It took the lock since that was read, or it cannot publish. Either way, do not race it.
            _ => Claim::Named,
        }
    }
}

/// Claims to a free lock, the strongest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Claim<'a> {
    Named,
    /// Known to work, so it goes before a candidate, which can still ask afterwards.
    Parked(Reverse<(Option<Moment>, &'a str)>),
    Candidate {
        lacks_grant: bool,
        newest: Reverse<(Option<Moment>, &'a str)>,
    },
    /// When all have failed they take turns, starting with the release that worked before.
    Failed {
        failures: u32,
        oldest: (Option<Moment>, &'a str),
    },
    None,
}
