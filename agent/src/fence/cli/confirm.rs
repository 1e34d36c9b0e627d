//! `nodebaton fence confirm`.

use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use nodebaton_proto::fence::{
    record::FenceAction,
    resources::{Confirmation, FenceJob, FenceJobSpec},
};
use serde_json::json;

use super::{
    order::{Order, TRIES, busy, create, ensure_agents_are_new, readiness, written},
    site::Site,
};
use crate::{cluster::call, fence::objects::node_facts};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    order: Order,
}

impl Args {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let place = async |site: &_, node| self.confirm(site, &node).await.map(Some);
        self.order.carry_out(place).await
    }

    async fn confirm(&self, site: &Site, node: &Node) -> anyhow::Result<FenceJob> {
        let (order, name, state) = (&self.order, &self.order.node, readiness(node));
        let mut confirmation = Confirmation::default();
        confirmation.by = site.cluster.user().await?;
        // Read before the question, so that a node that wakes while it stands voids the answer.
        confirmation.boot_id = Some(node_facts(node).boot_id);
        confirmation.lease_renewed_at = (site.objects.heartbeat(name).await)
            .context("cannot read the node's Lease")?
            .renewed_at;
        let mut spec = FenceJobSpec::default();
        spec.action = Some(FenceAction::PowerOff);
        spec.confirmed_off = Some(confirmation.clone());
        let new_job = order.draft(site, spec).await?;
        ensure_agents_are_new(site).await?;
        let open = job_to_confirm(site, name).await?;
        let is_reboot = |job: &FenceJob| job.facts().record.action == Some(FenceAction::Reboot);
        let then = match open.as_ref().filter(|job| is_reboot(job)) {
            Some(job) => format!(" FenceJob {} may then try to switch it on.", job.name_any()),
            None => String::new(),
        };
        order.ask(&format!(
            "{name} is {state}. Its pods will start elsewhere, and if it is running after all, they can \
             corrupt their data.{then} Have you, {}, made sure that it is off and stays off?",
            confirmation.by
        ))?;

        // The job may move on between the read and the write, even to its end.
        for _ in 0..TRIES {
            let Some(job) = job_to_confirm(site, name).await? else {
                return create(site, &new_job).await;
            };
            if job.spec.confirmed_off.is_some() || job.facts().record.proof.is_some() {
                return Ok(job);
            }
            let patch = Patch::Merge(json!({
                "metadata": {"resourceVersion": job.resource_version()},
                "spec": {"confirmedOff": confirmation},
            }));
            let (name, options) = (job.name_any(), PatchParams::default());
            match call(site.objects.jobs.patch(&name, &options, &patch)).await {
                Err(error) if error.is_outdated() => {}
                reply => return written(reply),
            }
        }
        bail!("the job against {name} keeps changing; nothing was done, so try again")
    }
}

/// The node's open job, unless that could no longer use a confirmation.
async fn job_to_confirm(site: &Site, node: &str) -> anyhow::Result<Option<FenceJob>> {
    let Some(job) = site.open_job(node).await? else {
        return Ok(None);
    };
    if job.is_release() {
        return Err(busy(site, &job));
    }
    let facts = job.facts();
    ensure!(
        facts.record.proof.is_some() || !(facts.is_halted() || facts.record.ending.is_some()),
        "FenceJob {} has given up, and may still be trying to switch {node} on; confirm when it has ended",
        facts.name
    );
    Ok(Some(job))
}
