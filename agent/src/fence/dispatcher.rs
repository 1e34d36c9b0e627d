//! What the leader does: it drives [`Admission`] for each open job, and keeps a vigil for each node
//! that carries our taint.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt, api::ListParams, runtime::watcher};
use nodebaton_proto::{
    fence::{
        admission::{Admission, Case, Policy, Step, without_ledger},
        record::job_id,
        resources::{FenceJob, FencePolicy},
        taints::Vigil,
    },
    names::AGENT_ANNOTATION,
    report::AgentReport,
};
use tokio::sync::watch::{self, Receiver};

use super::{
    duty::{Duty, OpenJob},
    objects::{node_facts, now},
    trouble::Trouble,
};
use crate::{
    clock,
    cluster::{self, Backoff, call, watch::Mirror},
};

/// Claims expire and policies are mended with no event on a job, so open jobs are also looked at this often.
const TICK: Duration = Duration::from_secs(1);
/// With nothing open, only an entry whose job and executor both vanished can be left to find.
const IDLE_TICK: Duration = Duration::from_secs(30);
/// More writes than one job ever needs in a row; a job that keeps losing races waits for the next round.
const MOST_STEPS: usize = 8;

/// Only nodes that can execute or carry our taint are kept, so the cache does not grow with the cluster.
#[derive(PartialEq)]
struct NodeOfNote {
    can_execute: bool,
    tainted: bool,
    may_be_back: bool,
}

pub(super) async fn run(duty: &Duty) {
    let (mirror, nodes) = watch::channel(None);
    let follow = cluster::watch::mirror(
        Api::all(duty.context.clients.watches.clone()),
        // A page is held in memory whole, and a Node with its image list can take 50 KB.
        watcher::Config::default().page_size(100),
        summarise,
        mirror,
    );
    tokio::join!(follow, dispatch(duty, nodes.clone()), untaint(duty, nodes));
}

fn summarise(node: Node) -> Option<NodeOfNote> {
    let facts = node_facts(&node);
    let agent = node.annotations().get(AGENT_ANNOTATION);
    let agent = agent.and_then(|report| serde_json::from_str::<AgentReport>(report).ok());
    let note = NodeOfNote {
        can_execute: facts.ready == Some(true) && agent.is_some_and(|agent| agent.can_fence),
        tainted: facts.taints.mark.is_some(),
        may_be_back: Vigil::is_worth_keeping(&facts),
    };
    (note.can_execute || note.tainted).then_some(note)
}

async fn dispatch(duty: &Duty, mut nodes: Receiver<Mirror<NodeOfNote>>) {
    let mut jobs = duty.jobs.clone();
    let mut admission = Admission::default();
    let mut backoff = Backoff::default();
    let can_fence = duty.runner.has_agents();
    let _ = nodes.wait_for(Option::is_some).await;
    loop {
        let mut open: Vec<OpenJob> = (jobs.borrow_and_update().iter().flatten())
            .map(|(_, job)| job.clone())
            .collect();
        open.sort_by_key(|job| job.created_at);
        duty.reporter.waiting(&open);
        let own = can_fence.then_some(duty.context.node_name.as_str());
        let executors = executors(&nodes.borrow_and_update(), own, &open);
        let Some(tick) = round(duty, &mut admission, &open, &executors).await else {
            backoff.wait().await;
            continue;
        };
        backoff.reset();
        tokio::select! {
            Ok(()) = jobs.changed() => {}
            Ok(()) = nodes.changed(), if !open.is_empty() => {}
            () = tokio::time::sleep(tick) => {}
        }
    }
}

/// The leader comes first, being the one agent that is known to be alive. Nodes that a job is waiting
/// to fence come last.
fn executors(nodes: &Mirror<NodeOfNote>, own: Option<&str>, open: &[OpenJob]) -> Vec<String> {
    let note = |name: &str| nodes.as_ref()?.get(name);
    let peers = (nodes.iter().flatten())
        .filter(|(name, note)| note.can_execute && Some(name.as_str()) != own)
        .map(|(name, _)| name.as_str());
    let mut executors: Vec<String> = (own.into_iter().chain(peers))
        .filter(|name| note(name).is_none_or(|note| !note.tainted))
        .map(Into::into)
        .collect();
    executors.sort_by_key(|name| open.iter().any(|job| job.node == *name));
    executors
}

/// Attends to every job once. Returns how long to rest, or `None` if the ledger could not be read.
async fn round(
    duty: &Duty,
    admission: &mut Admission,
    open: &[OpenJob],
    executors: &[String],
) -> Option<Duration> {
    let ledger = match duty.ledger.read().await {
        Ok(read) => read.ledger,
        Err(error) => {
            tracing::warn!(%error, "cannot admit fence jobs");
            if matches!(error, Trouble::Ledger(_)) {
                // The warning above stands, and the next round tries again.
                let _ = explain_to(duty, open, &error.to_string()).await;
            }
            return None;
        }
    };
    let admitted = ledger.entries().iter().map(|job| (&job.name, &job.uid));
    let waiting = (open.iter())
        .filter(|job| ledger.entry(&job.uid).is_none())
        .map(|job| (&job.name, &job.uid));
    let jobs: Vec<_> = admitted.chain(waiting).collect();
    for (name, uid) in jobs {
        if admission.is_in_hand(&ledger, uid, clock::now()) {
            continue;
        }
        for _ in 0..MOST_STEPS {
            match step(duty, admission, name, uid, executors).await {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) if error.is_outdated() => {}
                Err(error) => {
                    tracing::warn!(id = job_id(uid), job = name, %error, "cannot admit a fence job; retrying");
                    break;
                }
            }
        }
    }
    Some(match open.is_empty() && ledger.entries().is_empty() {
        true => IDLE_TICK,
        false => TICK,
    })
}

async fn explain_to(duty: &Duty, open: &[OpenJob], why: &str) -> Result<(), Trouble> {
    for job in open {
        if let Some(job) = duty.objects.job(&job.name, &job.uid).await?
            && let Some(record) = without_ledger(&job.facts(), why)
        {
            (duty.reporter.store(&duty.objects, &job, None, &record)).await?;
        }
    }
    Ok(())
}

/// Reads everything about one job and makes one write. Returns whether there was one to make.
async fn step(
    duty: &Duty,
    admission: &mut Admission,
    name: &str,
    uid: &str,
    executors: &[String],
) -> Result<bool, Trouble> {
    let objects = &duty.objects;
    let read = duty.ledger.read().await?;
    let job = objects.job(name, uid).await?;
    let node = match &job {
        Some(job) => objects.node(&job.node_name()).await?,
        None => None,
    };
    let policies = match &node {
        Some(node) => policies_selecting(duty, node).await?,
        None => Vec::new(),
    };
    let (job_facts, node_facts) = (
        job.as_ref().map(FenceJob::facts),
        node.as_ref().map(node_facts),
    );
    let case = Case {
        ledger: &read.ledger,
        uid,
        job: job_facts.as_ref(),
        node: node_facts.as_ref(),
        policies: &policies,
        executors,
    };
    match (admission.next(case, now()), &job, &node) {
        (Some(Step::Ledger(ledger)), ..) => {
            let before = read.ledger.clone();
            duty.ledger.replace(read, &ledger).await?;
            duty.reporter.ledger_changed(&before, &ledger);
        }
        (Some(Step::Store(record)), Some(job), node) => {
            // The annotation is for the job that is active against the node, if there is one.
            let active = read.ledger.against(&record.node_name);
            let speaks_for_node =
                record.phase.is_final() && active.is_none_or(|job| job.uid == uid);
            let node = node.as_ref().filter(|_| speaks_for_node);
            duty.reporter.store(objects, job, node, &record).await?;
        }
        (Some(Step::Taint(taints)), _, Some(node)) => objects.set_taints(node, &taints).await?,
        (Some(Step::Hold), Some(job), _) => objects.set_finalizer(job, true).await?,
        (Some(Step::LetGo), Some(job), _) => objects.set_finalizer(job, false).await?,
        _ => return Ok(false),
    }
    Ok(true)
}

async fn policies_selecting(duty: &Duty, node: &Node) -> Result<Vec<Policy>, Trouble> {
    let policies = call(duty.objects.policies.list(&ListParams::default())).await?;
    let selecting =
        (policies.iter()).filter(|policy| policy.spec.node_selector.selects(node.labels()));
    let summarise = |policy: &FencePolicy| Policy {
        name: policy.name_any(),
        action: policy.spec.action,
        lists_node: policy.spec.lists(&node.name_any()),
    };
    Ok(selecting.map(summarise).collect())
}

async fn untaint(duty: &Duty, mut nodes: Receiver<Mirror<NodeOfNote>>) {
    let mut vigils = BTreeMap::<String, Vigil>::new();
    loop {
        vigils = (nodes.borrow_and_update().iter().flatten())
            .filter(|(_, note)| note.may_be_back)
            .map(|(name, _)| (name.clone(), vigils.remove(name).unwrap_or_default()))
            .collect();
        for (name, vigil) in &mut vigils {
            if let Err(error) = untaint_if_back(duty, name, vigil).await
                && !error.is_outdated()
            {
                tracing::warn!(node = name, %error, "cannot remove the fencing taints; retrying");
            }
        }
        tokio::select! {
            Ok(()) = nodes.changed() => {}
            () = clock::sleep_until((!vigils.is_empty()).then(|| clock::now() + TICK)) => {}
        }
    }
}

async fn untaint_if_back(duty: &Duty, name: &str, vigil: &mut Vigil) -> Result<(), Trouble> {
    let Some(node) = duty.objects.node(name).await? else {
        return Ok(());
    };
    let job_is_active = duty.ledger.read().await?.ledger.against(name).is_some();
    let heartbeat = duty.objects.heartbeat(name).await?;
    let facts = node_facts(&node);
    if let Some(mark) = &facts.taints.mark
        && vigil.node_is_back(&facts, heartbeat, job_is_active)
    {
        duty.objects
            .set_taints(&node, &facts.taints.cleared())
            .await?;
        duty.reporter.node_is_back(&node, &mark.job);
    }
    Ok(())
}
