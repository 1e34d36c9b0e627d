//! Whether each node has one policy, and its devices answer.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use nodebaton_proto::fence::{
    checks::CheckResult,
    resources::{DeviceCheck, FencePolicy, FencePolicyStatus},
};

use super::Verdict;
use crate::doctor::{
    facts::{Facts, Known, known},
    finding::{Finding, Kind, listed, plain},
};

pub(super) fn judge_coverage(facts: &Facts, verdict: &mut Verdict) -> Known<()> {
    let policies = known(&facts.policies)?;
    let mut nodes_by_policies = BTreeMap::<Vec<String>, Vec<&str>>::new();
    for node in known(&facts.nodes)? {
        let covering = (policies.iter())
            .filter(|it| it.spec.node_selector.selects(&node.labels) && it.spec.lists(&node.name));
        let names = covering.map(ResourceExt::name_any).collect();
        nodes_by_policies.entry(names).or_default().push(&node.name);
    }
    for (names, nodes) in nodes_by_policies {
        let (names, which) = (
            Vec::from_iter(names.iter().map(String::as_str)),
            listed(&nodes),
        );
        let finding = match names.len() {
            1 => continue,
            0 => Finding::new(
                Kind::NodeWithoutPolicy,
                format!("no FencePolicy says how to switch {which} off"),
            )
            .mend(match policies.is_empty() {
                true => format!(
                    "Create one in the namespace {}. If you do not fence, pass --skip policies.",
                    facts.namespace
                ),
                false => {
                    "Have a policy's nodeSelector select each, and a device's `nodes` list it."
                        .into()
                }
            }),
            _ => Finding::new(
                Kind::NodeWithSeveralPolicies,
                format!(
                    "the policies {} all cover {which}, so none is used",
                    listed(&names)
                ),
            )
            .mend("Narrow their nodeSelector or `nodes` until exactly one covers each node."),
        };
        verdict.add(
            finding
                .about_all("node", &nodes)
                .about_all("fencepolicy", &names),
        );
    }
    Ok(())
}

/// The policy's status and its condition of this kind, if the leader has seen its last edit.
pub(super) fn current<'a>(
    policy: &'a FencePolicy,
    kind: &str,
) -> Option<(&'a FencePolicyStatus, &'a Condition)> {
    let status = policy.status.as_ref()?;
    let condition = status.conditions.iter().find(|it| it.type_ == kind)?;
    (condition.observed_generation == policy.metadata.generation).then_some((status, condition))
}

pub(super) fn judge_devices(facts: &Facts, verdict: &mut Verdict) -> Known<()> {
    for policy in known(&facts.policies)? {
        let name = policy.name_any();
        if facts.lacks_leader() {
            verdict.doubt("with no leader, no device is being checked");
        }
        let Some((status, _)) = current(policy, "DevicesHealthy") else {
            verdict.doubt(format!(
                "the devices of policy {name} have not been checked since its last edit"
            ));
            continue;
        };
        let mut failing = BTreeMap::<_, Vec<&DeviceCheck>>::new();
        for check in status.checks.iter().filter(|it| it.result.is_problem()) {
            failing
                .entry((&check.node, &check.device))
                .or_default()
                .push(check);
        }
        let summary = status.summary.unwrap_or_default();
        let unchecked = summary.total.saturating_sub(summary.checked);
        if policy.spec.check_interval().is_none() {
            verdict.doubt(format!("policy {name} has checks.enabled set to false"));
        } else if unchecked > 0 {
            verdict.doubt(format!(
                "{unchecked} devices of policy {name} have not answered yet"
            ));
        }
        if let more @ 1.. = (summary.failing as usize).saturating_sub(failing.len()) {
            verdict.doubt(format!(
                "{more} more devices of policy {name} fail than its status has room for"
            ));
        }
        for checks in failing.values() {
            verdict.add(device_finding(facts, &name, checks));
        }
    }
    Ok(())
}

/// `checks` are of one device for one node.
fn device_finding(facts: &Facts, policy: &str, checks: &[&DeviceCheck]) -> Finding {
    let DeviceCheck {
        node,
        device,
        result,
        message,
        ..
    } = checks[0];
    let checkers = listed(&Vec::from_iter(checks.iter().map(|it| &it.checker)));
    let what = message.as_deref().unwrap_or(result.as_str());
    let mend = match result {
        CheckResult::OffWhileAlive => {
            "It says off while the node runs, so its address or plug is another machine's. Correct that"
        }
        CheckResult::Invalid => "Correct the policy or its Secret",
        _ => {
            "Correct its address, its login, its fence agent, or the route to it from the trusted nodes"
        }
    };
    Finding::new(
        Kind::DeviceFailing,
        format!(
            "device {device} of {node} in policy {policy} fails its check from {checkers}: {what}"
        ),
    )
    .about("fencepolicy", policy)
    .about("node", node)
    .mend(format!("{mend}, and have it checked again."))
    .command(facts.command_here(&format!("nodebaton fence check {}", plain(node))))
}
