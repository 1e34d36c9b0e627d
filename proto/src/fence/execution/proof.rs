//! From "off" to proof, and from proof to free pods and volumes.

use super::{Execution, LOOK_EVERY, Order, Release, View};
use crate::fence::{
    facts::{Node, Now},
    record::{Ending, Phase, Proof, Reason, Witness},
    taints::Taints,
};

const VOLUMES_NAMED: usize = 3;

impl Execution {
    pub(super) fn prove_and_release(
        &mut self,
        view: View<'_>,
        node: &Node,
        now: Now,
    ) -> Result<Order, Ending> {
        let name = self.record.node_name.clone();
        let (witness, proved) = match &self.record.confirmed_by {
            Some(user) => (user.clone(), format!("confirmed off by {user}")),
            None => ("the device".into(), "proved off".into()),
        };
        if self.record.proof.is_none() {
            let rests_on_evidence =
                self.record.evidence.is_some() && self.record.confirmed_by.is_none();
            if rests_on_evidence && !self.is_vouched_for(view, node) {
                let message = format!(
                    "the devices or the signs of life of {name} have changed since the leader saw it on, so \"off\" proves nothing"
                );
                return Err(Ending::failed(Reason::DeviceFailed, &message));
            }
            if !rests_on_evidence && !self.is_silent(view, node, now) {
                let words = format!(
                    "{witness} says \"off\"; waiting until the Lease of {name} has been silent for {:?}, in case that was another machine",
                    view.heartbeat.telling_silence()
                );
                self.doing = (Reason::AwaitingSilence, words);
                return Ok(Order::Wait(now.moment + LOOK_EVERY));
            }
            self.record.proved_at.get_or_insert(now.wall);
            self.record.proof = Some(Proof {
                boot_id: node.boot_id.clone(),
                lease_renewed_at: view.heartbeat.renewed_at,
            });
        }
        let order = match &self.release {
            Release::Pods => {
                let words = format!("{name} is {proved}; deleting its pods");
                self.doing = (Reason::ReleasingPods, words);
                Order::DeletePods
            }
            Release::Volumes(None) => Order::ListVolumes,
            Release::Volumes(Some((volumes, _))) if volumes.is_empty() => {
                let message = format!("{name} was {proved}, and its pods and volumes are free");
                return Err(Ending::new(Phase::Succeeded, Reason::Fenced, &message));
            }
            Release::Volumes(Some((volumes, listed_at))) => {
                let words = format!(
                    "waiting for {} VolumeAttachment(s) of {name} to go, such as {}; if they stay, mend the CSI driver, or delete this job to stop waiting",
                    volumes.len(),
                    volumes[..volumes.len().min(VOLUMES_NAMED)].join(", ")
                );
                self.doing = (Reason::AwaitingDetach, words);
                match now.moment < *listed_at + LOOK_EVERY {
                    true => Order::Wait(*listed_at + LOOK_EVERY),
                    false => Order::ListVolumes,
                }
            }
        };
        let taints = Taints::during_release(&self.record, node);
        Ok(if taints == node.taints {
            order
        } else {
            Order::Taint(taints)
        })
    }

    /// An "off" is believed only of a node that has stopped renewing its Lease.
    fn is_silent(&self, view: View<'_>, node: &Node, now: Now) -> bool {
        let watched = (self.heartbeat.since())
            .is_some_and(|since| view.asked_at.since(since) >= view.heartbeat.telling_silence());
        // The node controller has done the watching, but is slow to notice a return. Comparing
        // clocks only ever rules its word out.
        let known = node.ready.is_none()
            && view.heartbeat.looks_old(now.wall)
            && self.record.signs_of_life.is_none();
        watched || known
    }

    /// The fast path: these very devices were on while the node lived, and went off as it fell silent.
    /// A mistyped address that points at a spare does not do that.
    fn is_vouched_for(&self, view: View<'_>, node: &Node) -> bool {
        let Some((evidence, level)) = self.record.evidence.as_ref().zip(self.level()) else {
            return false;
        };
        let was_seen_on = |name: &str| {
            let loaded = self.switches.get(name).and_then(|it| it.loaded.clone());
            let revision = loaded.and_then(Result::ok);
            revision.is_some_and(|it| evidence.devices.contains(&Witness::new(name, &it)))
        };
        evidence.boot_id == node.boot_id
            && view.heartbeat.renewed_at == Some(evidence.lease_renewed_at)
            && self.level_says_off()
            && level.devices.iter().all(|it| was_seen_on(&it.name))
    }
}
