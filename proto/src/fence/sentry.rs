//! What the leader knows of each node's health, and when that calls for a fence.
//!
//! Times are measured on the leader's own clock from when it first saw a state, so a new leader
//! starts afresh and no node's clock can hasten its own fence.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use super::{
    facts::{Heartbeat, Node, Now},
    rules::Automatic,
};
use crate::{election::TERM, time::Moment};

const LONGEST_LAG: Duration = Duration::from_secs(300);

/// Give it every Node and kubelet Lease as it is seen, and ask about a node at any time.
#[derive(Clone, Debug, Default)]
pub struct Sentry {
    pulses: BTreeMap<String, Pulse>,
    nodes: BTreeMap<String, Health>,
    predecessor: Option<String>,
}

#[derive(Clone, Debug)]
struct Pulse {
    heartbeat: Heartbeat,
    since: Moment,
    /// Whether `since` is the time of a renewal, and not just of the first look.
    witnessed: bool,
}

#[derive(Clone, Debug, Default)]
struct Health {
    uid: String,
    boot_id: String,
    starting_since: Option<Moment>,
    ready: Option<bool>,
    unready_since: Option<Moment>,
    has_been_ready: bool,
}

/// What is wrong with a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Suspicion {
    /// It has missed a renewal after this one, so its devices are to be asked whether it is off.
    pub silent_after: Option<Timestamp>,
    /// It has been unhealthy for `unhealthyFor`.
    pub is_due: bool,
}

impl Heartbeat {
    /// A kubelet renews four times in a Lease's duration, with up to 4% of jitter. After this long
    /// it has missed a renewal.
    pub fn patience(self) -> Duration {
        let period = self.duration.unwrap_or(Duration::from_secs(40)) / 4;
        period + period / 10 + Duration::from_millis(500)
    }

    /// Whether no renewal has been missed, if the node's clock is right.
    pub fn looks_fresh(self, wall: Timestamp) -> bool {
        let age = |renewed| Duration::try_from(wall.duration_since(renewed)).unwrap_or_default();
        (self.renewed_at).is_some_and(|renewed| age(renewed) < self.patience())
    }
}

impl Sentry {
    /// `predecessor` is the node of the last leader, if that fell silent for a whole term.
    pub fn new(predecessor: Option<String>) -> Self {
        Self {
            predecessor,
            ..Self::default()
        }
    }

    /// Notes a kubelet's Lease as a watch delivered it.
    pub fn heard(&mut self, node: &str, heartbeat: Heartbeat, now: Moment) {
        let known = self
            .pulses
            .get(node)
            .map(|pulse| pulse.heartbeat.renewed_at);
        // A watch can be behind a direct read. A longer step back is the node's clock.
        let is_late = (known.flatten().zip(heartbeat.renewed_at)).is_some_and(|(known, heard)| {
            Duration::try_from(known.duration_since(heard)).is_ok_and(|lag| lag < LONGEST_LAG)
        });
        if !is_late {
            self.note(node, heartbeat, now, known.is_some());
        }
    }

    /// Notes a Lease that was read just now. A renewal that the watch has yet to bring may be old.
    pub fn read(&mut self, node: &str, heartbeat: Heartbeat, now: Now) {
        let witnessed = self.pulses.contains_key(node) && heartbeat.looks_fresh(now.wall);
        self.note(node, heartbeat, now.moment, witnessed);
    }

    fn note(&mut self, node: &str, heartbeat: Heartbeat, since: Moment, witnessed: bool) {
        if (self.pulses.get(node)).is_none_or(|it| it.heartbeat.renewed_at != heartbeat.renewed_at)
        {
            self.pulses.insert(
                node.into(),
                Pulse {
                    heartbeat,
                    since,
                    witnessed,
                },
            );
        }
    }

    /// Notes a Node.
    pub fn saw(&mut self, name: &str, node: &Node, now: Moment) {
        if self
            .nodes
            .get(name)
            .is_none_or(|known| known.uid != node.uid)
        {
            let health = Health {
                uid: node.uid.clone(),
                boot_id: node.boot_id.clone(),
                ..Health::default()
            };
            self.nodes.insert(name.into(), health);
        }
        let Some(known) = self.nodes.get_mut(name) else {
            return;
        };
        if known.boot_id != node.boot_id {
            known.boot_id.clone_from(&node.boot_id);
            (known.unready_since, known.starting_since) = (None, Some(now));
        }
        let is_ready = node.ready == Some(true);
        known.ready = node.ready;
        known.has_been_ready |= is_ready;
        known.starting_since = known.starting_since.filter(|_| !is_ready);
        // A node that goes from Unknown to False is still in the same trouble.
        known.unready_since = (!is_ready).then(|| known.unready_since.unwrap_or(now));
    }

    /// Notes that a node is Drained. If it is down, its maintenance may end before it has booted.
    pub fn excuse(&mut self, name: &str, now: Moment) {
        if let Some(known) = self.nodes.get_mut(name).filter(|it| it.ready != Some(true)) {
            known.starting_since = Some(now);
        }
    }

    /// Forgets the nodes that no longer exist.
    pub fn retain(&mut self, exists: impl Fn(&str) -> bool) {
        self.nodes.retain(|name, _| exists(name));
        self.pulses.retain(|name, _| exists(name));
    }

    /// For when Leases are no longer followed, and so would all seem to stand still.
    pub fn forget_leases(&mut self) {
        self.pulses.clear();
        self.predecessor = None;
    }

    /// What calls for a look at the node, if anything does.
    pub fn suspicion(&self, node: &str, rules: &Automatic, now: Now) -> Option<Suspicion> {
        let health = self.nodes.get(node)?;
        let silent_after = self.missed_renewal(node, now);
        // A kubelet that is back renews its Lease before it reports Ready.
        let is_ailing =
            health.ready.is_some() || silent_after.is_some() || self.never_renewed(node);
        let suspicion = Suspicion {
            silent_after: silent_after.filter(|_| rules.fast_path),
            is_due: is_ailing
                && (health.unready_since)
                    .is_some_and(|since| since + rules.unhealthy_for <= now.moment),
        };
        (suspicion.silent_after.is_some() || suspicion.is_due).then_some(suspicion)
    }

    /// Whether the node is not Ready or may have missed a renewal. This errs towards yes, and
    /// serves for counting: the node controller takes most of a minute to notice a storm.
    pub fn is_in_doubt(&self, node: &str, now: Now) -> bool {
        let is_silent = |pulse: &Pulse| {
            pulse.is_overdue(now.moment)
                || !(pulse.witnessed || pulse.heartbeat.looks_fresh(now.wall))
        };
        (self.nodes.get(node)).is_none_or(|health| health.ready != Some(true))
            || self.pulses.get(node).is_some_and(is_silent)
    }

    /// Whether the node is Ready, and was seen to renew its Lease just now.
    pub fn is_healthy(&self, node: &str, now: Now) -> bool {
        !self.is_in_doubt(node, now) && self.pulses.get(node).is_some_and(|pulse| pulse.witnessed)
    }

    /// How long no Lease can put its node in doubt, even if none is renewed again.
    pub fn calm_for(&self, now: Moment) -> Duration {
        let time_left = |pulse: &Pulse| match pulse.witnessed {
            true => (pulse.since + pulse.heartbeat.patience()).since(now),
            false => Duration::ZERO,
        };
        (self.pulses.values().map(time_left).min()).unwrap_or(Duration::MAX)
    }

    /// If the node has yet to become Ready after it booted, joined or left maintenance: for how long.
    pub fn starting_for(&self, name: &str, node: &Node, now: Now) -> Option<Duration> {
        let health = self.nodes.get(name)?;
        let age = Duration::try_from(now.wall.duration_since(node.created_at)).unwrap_or_default();
        let is_new = node.ready == Some(false) && !health.has_been_ready;
        (health.starting_since.map(|since| now.moment.since(since))).or(is_new.then_some(age))
    }

    fn never_renewed(&self, node: &str) -> bool {
        (self.pulses.get(node)).is_none_or(|pulse| pulse.heartbeat.renewed_at.is_none())
    }

    fn missed_renewal(&self, node: &str, now: Now) -> Option<Timestamp> {
        let pulse = self.pulses.get(node)?;
        // The election has already timed that node's silence, so its Lease's own age is believed.
        let led_and_lapsed = self.predecessor.as_deref() == Some(node)
            && !pulse.witnessed
            && !pulse.heartbeat.looks_fresh(now.wall)
            && pulse.since + pulse.heartbeat.patience() <= now.moment + TERM;
        (pulse.heartbeat.renewed_at).filter(|_| pulse.is_overdue(now.moment) || led_and_lapsed)
    }
}

impl Pulse {
    fn is_overdue(&self, now: Moment) -> bool {
        self.since + self.heartbeat.patience() <= now
    }
}
