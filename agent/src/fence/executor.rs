//! One turn at one job: take it up, keep the claim alive, and carry out [`Execution`]'s orders.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use nodebaton_proto::{
    fence::{
        execution::{Execution, Order, View},
        facts::Job,
        ledger::{Claim, Entry, RENEW_EVERY},
        record::{Operation, job_id},
        resources::FenceJob,
    },
    time::Moment,
};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    device,
    duty::{Duty, OpenJob},
    objects::{node_facts, now},
    release::{self, Volumes},
    runner::{Device, Limits},
    trouble::Trouble,
};
use crate::{
    clock,
    cluster::{Backoff, watch::Mirror},
};

/// A failed renewal is repeated well within the claim's term.
const RETRY_RENEWAL: Duration = Duration::from_millis(500);
/// Controllers write to a Node and its pods as soon as it is tainted, so some writes lose to theirs.
/// That many are repeated at once and in silence.
const USUAL_RACES: u32 = 10;

pub(super) async fn run(duty: &Duty, entry: &Entry) {
    let name = format!("{:016x}", fastrand::u64(..));
    let Some(claim) = take_up(duty, entry, &name).await else {
        return;
    };
    let turn = Turn {
        duty,
        entry,
        id: job_id(&entry.uid),
        claim_name: name,
        claim: watch::Sender::new(claim),
        expiry: watch::Sender::new(claim.expires()),
    };
    let _executing = duty.reporter.executing(entry);
    // Dropping the life cycle kills the fence agent that it runs.
    let ended = tokio::select! {
        biased;
        () = turn.lapse() => false,
        () = turn.keep_claim() => false,
        ended = turn.life_cycle() => ended,
    };
    let outcome = match ended {
        true => turn.discharge().await,
        false => {
            return tracing::warn!(
                id = turn.id,
                "lost the claim on a fence job; stopped working on it"
            );
        }
    };
    if let Err(error) = outcome {
        tracing::warn!(id = turn.id, %error, "cannot close an ended fence job; the leader will");
    }
}

async fn take_up(duty: &Duty, entry: &Entry, claim_name: &str) -> Option<Claim> {
    let mut backoff = Backoff::default();
    loop {
        match renew(duty, entry, claim_name).await {
            Ok(sent) => return sent.map(Claim::taken),
            Err(error) => {
                tracing::warn!(id = job_id(&entry.uid), %error, "cannot take a fence job up; retrying");
                backoff.wait().await;
            }
        }
    }
}

async fn renew(duty: &Duty, entry: &Entry, claim_name: &str) -> Result<Option<Moment>, Trouble> {
    let node = &duty.context.node_name;
    (duty
        .ledger
        .change(|ledger| ledger.renewed(&entry.uid, node, claim_name)))
    .await
}

/// Returns when the watch shows the job being deleted, or gone, as it is at once if somebody has
/// removed its finalizer. A job that the watch has yet to show is not gone.
async fn deletion(mut jobs: watch::Receiver<Mirror<OpenJob>>, uid: &str) {
    let mut seen = false;
    let _ = (jobs.wait_for(|jobs| {
        let job = (jobs.iter().flatten()).find(|(_, job)| job.uid == uid);
        seen |= job.is_some();
        job.map_or(seen, |(_, job)| job.cancelled)
    }))
    .await;
}

struct Turn<'a> {
    duty: &'a Duty,
    entry: &'a Entry,
    id: String,
    claim_name: String,
    claim: watch::Sender<Claim>,
    /// The claim's expiry, for the runner's guard.
    expiry: watch::Sender<Moment>,
}

/// What one turn has loaded and learnt.
struct Work {
    execution: Execution,
    device: Option<Device>,
    volumes: Volumes,
}

enum Flow {
    /// Apart from `Continue`, because storing a hindrance must not clear it.
    Stored,
    Continue,
    Ended,
    Lost,
}

impl Turn<'_> {
    fn holds_claim(&self) -> bool {
        self.claim.borrow().holds(clock::now())
    }

    async fn lapse(&self) {
        while self.holds_claim() {
            let expires = self.claim.borrow().expires();
            clock::sleep_until(Some(expires)).await;
        }
    }

    /// Returns when a renewal is refused.
    async fn keep_claim(&self) {
        loop {
            let due = self.claim.borrow().renewed() + RENEW_EVERY;
            clock::sleep_until(Some(due)).await;
            match self.renew().await {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => {
                    tracing::warn!(id = self.id, %error, "cannot renew the claim on a fence job");
                    tokio::time::sleep(RETRY_RENEWAL).await;
                }
            }
        }
    }

    /// Returns whether the job is still ours.
    async fn renew(&self) -> Result<bool, Trouble> {
        if !self.holds_claim() {
            return Ok(false);
        }
        let Some(sent) = renew(self.duty, self.entry, &self.claim_name).await? else {
            return Ok(false);
        };
        self.claim
            .send_modify(|claim| claim.renew(sent, clock::now()));
        self.expiry.send_replace(self.claim.borrow().expires());
        Ok(true)
    }

    /// Returns whether the job has ended.
    async fn life_cycle(&self) -> bool {
        let mut work = Work {
            execution: Execution::new(&self.duty.context.node_name, &self.claim_name),
            device: None,
            volumes: Volumes::default(),
        };
        let mut backoff = Backoff::default();
        let mut races = 0;
        loop {
            match self.step(&mut work).await {
                Ok(Flow::Stored) => {}
                Ok(Flow::Continue) => {
                    work.execution.hindered(None);
                    backoff.reset();
                    races = 0;
                }
                Ok(Flow::Ended) => return true,
                Ok(Flow::Lost) => return false,
                Err(error) if error.is_outdated() && races < USUAL_RACES => races += 1,
                Err(error) => {
                    tracing::warn!(id = self.id, %error, "a step of a fence job failed; retrying");
                    work.execution.hindered(Some(error.to_string()));
                    backoff.wait().await;
                }
            }
        }
    }

    async fn step(&self, work: &mut Work) -> Result<Flow, Trouble> {
        let (objects, entry) = (&self.duty.objects, self.entry);
        let asked_at = clock::now();
        let (job, node, heartbeat) = tokio::try_join!(
            objects.job(&entry.name, &entry.uid),
            objects.node(&entry.node),
            objects.heartbeat(&entry.node),
        )?;
        let Some(job) = job else {
            tracing::warn!(
                id = self.id,
                "a fence job was removed in spite of its finalizer; the node's power is left as it is"
            );
            return Ok(Flow::Ended);
        };
        let (facts, node_facts) = (job.facts(), node.as_ref().map(node_facts));
        let view = View {
            asked_at,
            job: &facts,
            node: node_facts.as_ref(),
            heartbeat,
        };
        let claim = *self.claim.borrow();
        let order = work.execution.next(view, claim, now());
        self.obey(order, work, (&job, &facts), node.as_ref()).await
    }

    async fn obey(
        &self,
        order: Order,
        work: &mut Work,
        (job, facts): (&FenceJob, &Job),
        node: Option<&Node>,
    ) -> Result<Flow, Trouble> {
        let (duty, target) = (self.duty, &self.entry.node);
        let client = &duty.context.clients.calls;
        match order {
            Order::Store(record) => {
                (duty.reporter.store(&duty.objects, job, node, &record)).await?;
                return Ok(Flow::Stored);
            }
            Order::Taint(taints) => {
                let node = node.expect("taints are only ordered for a Node in the view");
                duty.objects.set_taints(node, &taints).await?;
            }
            Order::LoadDevice => {
                let left = Duration::try_from(facts.deadline.duration_since(Timestamp::now()));
                tokio::select! {
                    loaded = device::load(duty, &facts.record) => {
                        let loaded = loaded?;
                        work.device = loaded.as_ref().ok().map(|(device, _)| device.clone());
                        work.execution.loaded(loaded.map(|(_, rules)| rules));
                    }
                    () = self.cancellation(), if !facts.cancelled => {}
                    () = clock::sleep_until(left.ok().map(|left| clock::now() + left)) => {}
                }
            }
            Order::RenewClaim if !self.renew().await? => return Ok(Flow::Lost),
            Order::RenewClaim => {}
            Order::Run {
                operation,
                timeout,
                cancellable,
            } => self.run_agent(work, operation, timeout, cancellable).await,
            Order::DeletePods => {
                work.volumes = Volumes::default();
                if !release::delete_pods(client, target, &self.id, &|| self.holds_claim()).await? {
                    return Ok(Flow::Lost);
                }
                work.execution.pods_are_gone(Timestamp::now());
            }
            Order::ListVolumes => {
                let attached = work.volumes.still_attached(client, target).await?;
                work.execution.still_attached(attached, clock::now());
            }
            Order::Wait(until) => tokio::select! {
                () = clock::sleep_until(Some(until)) => {}
                () = self.cancellation(), if !facts.cancelled => {}
            },
            Order::Discharge => return Ok(Flow::Ended),
            Order::Leave => return Ok(Flow::Lost),
        }
        Ok(Flow::Continue)
    }

    async fn run_agent(
        &self,
        work: &mut Work,
        operation: Operation,
        timeout: Duration,
        cancellable: bool,
    ) {
        let device = work
            .device
            .as_ref()
            .expect("runs are only ordered on a loaded device");
        let limits = Limits {
            timeout,
            cancel: CancellationToken::new(),
            claim: Some(self.expiry.subscribe()),
        };
        let started = Timestamp::now();
        let mut run = std::pin::pin!(device.run(device::action(operation), &limits));
        let outcome = tokio::select! {
            outcome = &mut run => outcome,
            () = self.cancellation(), if cancellable => {
                limits.cancel.cancel();
                run.await
            }
        };
        let result = device::result(&outcome);
        self.duty.reporter.agent_ran(&self.id, operation, &outcome);
        work.execution
            .ran(result, &outcome.summary(), started, clock::now());
    }

    async fn cancellation(&self) {
        deletion(self.duty.jobs.clone(), &self.entry.uid).await;
    }

    async fn discharge(&self) -> Result<(), Trouble> {
        let (duty, entry) = (self.duty, self.entry);
        (duty
            .ledger
            .change(|ledger| ledger.discharged(&entry.uid, &self.claim_name)))
        .await?;
        match duty.objects.job(&entry.name, &entry.uid).await? {
            Some(job) if job.facts().has_finalizer => {
                match duty.objects.set_finalizer(&job, false).await {
                    Err(error) if !error.is_outdated() => Err(error.into()),
                    _ => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use nodebaton_proto::fence::record::Reason;

    use super::*;

    #[test]
    fn a_job_is_cancelled_when_it_is_marked_or_vanishes_but_not_before_it_appears() {
        let only = |uid: &str, cancelled| {
            let job = OpenJob {
                name: "job".into(),
                uid: uid.into(),
                node: "node".into(),
                created_at: Timestamp::UNIX_EPOCH,
                cancelled,
                reason: Reason::PoweringOff,
            };
            Some([(job.name.clone(), job)].into())
        };
        let nothing = Some([].into());
        for last in [only("ours", true), nothing, only("another", false)] {
            let (mirror, jobs) = watch::channel(None);
            let mut deleted = std::pin::pin!(deletion(jobs, "ours"));
            for earlier in [only("another", true), only("ours", false)] {
                mirror.send_replace(earlier);
                assert_eq!(deleted.as_mut().now_or_never(), None);
            }
            mirror.send_replace(last);
            assert_eq!(deleted.now_or_never(), Some(()));
        }
    }
}
