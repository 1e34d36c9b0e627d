//! A server with its BMC, its kubelet, and the controllers that look after its Node.

use std::time::Duration;

use nodebaton_proto::fence::{
    facts::{Heartbeat, Node},
    record::Operation,
    taints::Taints,
};

use crate::world::{SECOND, Tick, Versioned, wall};

/// Nothing can see a node that someone switches on until its kubelet speaks. F1 rests on that taking
/// longer than a reading is trusted and a claim lasts.
pub(crate) const BOOT: Tick = 30 * SECOND;
const RENEW_EVERY: Tick = 10 * SECOND;
const GRACE: Tick = 50 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Bmc {
    Working,
    /// Never answers, and does nothing.
    Silent,
    /// Agrees, and does nothing.
    Stuck,
    /// Obeys this much later, and never says so.
    Late(Tick),
    /// The address is that of another machine, which is on or off.
    Mistyped {
        on: bool,
    },
}

#[derive(Debug)]
pub(crate) struct Machine {
    pub(crate) node: Option<Versioned<Node>>,
    pub(crate) heartbeat: Heartbeat,
    pub(crate) bmc: Bmc,
    pub(crate) plugged: bool,
    pub(crate) has_pods: bool,
    /// How long the volumes take to detach once they may.
    pub(crate) attached_for: Tick,
    pub(crate) on_since: Option<Tick>,
    /// How late the kubelet's last renewal arrives when the power goes.
    pub(crate) renewal_in_flight: Option<Tick>,
    boots: u32,
    last_heard: Tick,
    late_renewal_at: Option<Tick>,
}

impl Machine {
    pub(crate) fn new(name: &str) -> Self {
        Self {
            node: Some(Versioned::new(Node {
                uid: format!("uid-{name}"),
                created_at: wall(0),
                boot_id: "boot-0".into(),
                ready: Some(true),
                taints: Taints::default(),
            })),
            heartbeat: Heartbeat {
                renewed_at: Some(wall(0)),
                duration: Some(Duration::from_secs(40)),
            },
            bmc: Bmc::Working,
            plugged: true,
            has_pods: true,
            attached_for: SECOND,
            on_since: Some(0),
            renewal_in_flight: None,
            boots: 0,
            last_heard: 0,
            late_renewal_at: None,
        }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.on_since.is_some()
    }

    pub(crate) fn runs_workloads(&self, now: Tick) -> bool {
        self.on_since.is_some_and(|since| now >= since + BOOT)
    }

    pub(crate) fn taints(&self) -> &Taints {
        &self.node.as_ref().unwrap().value.taints
    }

    pub(crate) fn switch(&mut self, on: bool, now: Tick) {
        if on && !self.is_on() {
            self.boots += 1;
            self.on_since = Some(now);
        } else if !on && self.on_since.take().is_some() {
            self.late_renewal_at = self.renewal_in_flight.take().map(|late| now + late);
        }
    }

    pub(crate) fn bmc_says_on(&self) -> bool {
        match self.bmc {
            Bmc::Mistyped { on } => on,
            _ => self.is_on(),
        }
    }

    /// Returns whether what the BMC shows has changed.
    pub(crate) fn obey(&mut self, operation: Operation, now: Tick) -> bool {
        let (before, on) = (self.bmc_says_on(), operation == Operation::On);
        match self.bmc {
            Bmc::Silent | Bmc::Stuck => {}
            Bmc::Working | Bmc::Late(_) => self.switch(on, now),
            Bmc::Mistyped { .. } => self.bmc = Bmc::Mistyped { on },
        }
        before != self.bmc_says_on()
    }

    pub(crate) fn tick(&mut self, now: Tick) {
        let speaks =
            self.plugged && self.runs_workloads(now) && now >= self.last_heard + RENEW_EVERY;
        if speaks || self.late_renewal_at == Some(now) {
            self.last_heard = now;
            self.heartbeat.renewed_at = Some(wall(now));
        }
        let Some(node) = &mut self.node else { return };
        if speaks {
            node.edit(|node| {
                (node.ready, node.boot_id) = (Some(true), format!("boot-{}", self.boots))
            });
        } else if now == self.last_heard + GRACE {
            node.edit(|node| node.ready = None);
        }
        if !self.has_pods && node.value.taints.out_of_service {
            self.attached_for = self.attached_for.saturating_sub(1);
        }
    }
}
