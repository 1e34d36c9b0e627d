//! Whether a fence that is needed is held back, stuck or has failed.

use std::collections::BTreeMap;

use kube::ResourceExt;
use nodebaton_proto::fence::{
    facts::Job,
    record::{Phase, Reason},
    resources::{FenceJob, FencePolicy},
};

use super::{Verdict, policies::current};
use crate::doctor::{
    facts::{Facts, Known, NodeFacts, known},
    finding::{Finding, Kind, plain},
};

/// The node needs no fence.
const ROUTINE: [Reason; 3] = [
    Reason::StillBooting,
    Reason::AlreadyFenced,
    Reason::InMaintenance,
];
/// A job's turn comes by itself.
const QUEUES: [Reason; 4] = [
    Reason::NodeBusy,
    Reason::NodeIsExecutor,
    Reason::TooManyJobs,
    Reason::ConcurrencyLimit,
];

pub(super) fn judge(facts: &Facts, verdict: &mut Verdict) -> Known<()> {
    match &facts.policies {
        Ok(policies) => (policies.iter().filter(|it| it.spec.automatic.is_some()))
            .for_each(|policy| judge_automatic(facts, policy, verdict)),
        Err(unread) => verdict.doubt(unread),
    }
    let mut latest = BTreeMap::new();
    for job in known(&facts.jobs)?.iter().map(FenceJob::facts) {
        if !job.record.phase.is_final() {
            verdict.findings.extend(open_job(facts, &job));
        }
        latest.insert(job.record.node_name.clone(), job);
    }
    for node in known(&facts.nodes)? {
        let job = latest.get(&node.name);
        verdict
            .findings
            .extend(job.and_then(|job| failed_job(facts, job, node)));
    }
    Ok(())
}

fn judge_automatic(facts: &Facts, policy: &FencePolicy, verdict: &mut Verdict) {
    let name = policy.name_any();
    let Some((status, condition)) =
        current(policy, "AutomaticFencing").filter(|_| !facts.lacks_leader())
    else {
        return verdict.doubt(format!(
            "no leader has said how automatic fencing stands under policy {name}"
        ));
    };
    // A short grace after each start of the leader is usual.
    let is_stopped = condition.reason == Reason::TooManyUnhealthy.as_str()
        || (condition.reason == Reason::ApiGrace.as_str() && !status.held_back.is_empty());
    if is_stopped {
        let message = format!("policy {name} fences nothing: {}", condition.message);
        return verdict.add(
            Finding::new(Kind::FencingStopped, message)
                .about("fencepolicy", &name)
                .mend("Look for a cause in the network or the API server. Fencing goes on by itself afterwards; until then, use `nodebaton fence node` for a node that is really dead.")
                .command(facts.command("kubectl get nodes")),
        );
    }
    if condition.reason == Reason::Paused.as_str() {
        let resume = r#"--type=merge -p '{"spec":{"guards":{"paused":false}}}'"#;
        verdict.add(
            Finding::new(
                Kind::FencingPaused,
                format!("policy {name} is paused, and fences only by hand"),
            )
            .about("fencepolicy", &name)
            .mend("End the pause when it has served.")
            .command(facts.command_here(&format!("kubectl patch fencepolicy {name} {resume}"))),
        );
    }
    for held in status
        .held_back
        .iter()
        .filter(|it| !ROUTINE.contains(&it.reason))
    {
        let (node, reason) = (&held.node, held.reason.as_str());
        let message = format!(
            "{node} looks dead, and is not being fenced: {reason}: {}",
            held.message
        );
        verdict.add(
            Finding::new(Kind::FenceHeldBack, message)
                .about("fencepolicy", &name)
                .about("node", node)
                .mend("Remove that cause, or fence the node by hand.")
                .command(facts.command_here(&format!("nodebaton fence node {}", plain(node)))),
        );
    }
}

fn open_job(facts: &Facts, job: &Job) -> Option<Finding> {
    let (name, node, reason) = (&job.name, &job.record.node_name, job.record.reason);
    let state = match reason {
        Reason::Unknown => "no leader has taken it up".into(),
        _ => format!("{}: {}", reason.as_str(), job.record.message),
    };
    let finding = if Reason::OBSTACLES.contains(&reason) && !QUEUES.contains(&reason) {
        let finding = Finding::new(
            Kind::FenceHeldBack,
            format!("job {name} against {node} waits: {state}"),
        );
        match reason {
            Reason::NoPolicy | Reason::SeveralPolicies => finding.mend("Make exactly one policy cover the node. The job then goes on."),
            Reason::NoExecutor => finding.mend("Bring a trusted node back, or trust another. The job then goes on."),
            Reason::LedgerUnreadable => finding.mend("Finish the upgrade, or delete the damaged ConfigMap nodebaton-ledger. The leader makes it again."),
            // The override is no command to paste: it may switch off what the control plane needs.
            _ => finding
                .mend(format!("Remove that cause. If you accept the harm that the guard prevents, annotate the job with {}=true.", FenceJob::OVERRIDE_GUARDS))
                .command(facts.command_here(&format!("kubectl describe fencejob {name}"))),
        }
    } else if facts.is_long_ago(job.created_at) {
        let message = format!(
            "job {name} against {node} has not ended after {}: {state}",
            facts.age(job.created_at)
        );
        Finding::new(Kind::FenceStuck, message)
            .mend(match reason {
                Reason::AwaitingDetach => "The node's VolumeAttachments say why their storage driver does not detach them.",
                _ => "Its attempts say what the devices answer. If none can, cut the power yourself and use `nodebaton fence confirm`.",
            })
            .command(facts.command_here(&format!("kubectl describe fencejob {name}")))
    } else {
        return None;
    };
    Some(finding.about("fencejob", name).about("node", node))
}

/// `job` is the latest against the node.
fn failed_job(facts: &Facts, job: &Job, node: &NodeFacts) -> Option<Finding> {
    let (record, name) = (&job.record, &node.name);
    // A job may end before the node controller has noticed, but not minutes before.
    let is_of_this_outage = (node.since.zip(record.finished_at))
        .is_none_or(|(down, ended)| down.duration_since(ended).as_secs() < 120);
    if node.is_ready
        || !is_of_this_outage
        || !matches!(record.phase, Phase::Failed | Phase::TimedOut)
    {
        return None;
    }
    let (mend, command) = match node.taints.rest_on_proof() {
        true => (
            "Its pods are free. Mend the device, and switch the node on.",
            "release --power-on",
        ),
        false => (
            "Its pods are not free. Mend the cause and fence it again, or cut its power yourself and use `nodebaton fence confirm`.",
            "node",
        ),
    };
    let message = format!(
        "{name} is not Ready, and job {} ended {}: {}",
        job.name, record.phase, record.message
    );
    let finding = Finding::new(Kind::FenceFailed, message)
        .about("fencejob", &job.name)
        .about("node", name)
        .mend(mend)
        .command(facts.command_here(&format!("nodebaton fence {command} {name}")));
    Some(finding)
}
