//! From a policy and its Secrets to a device that the runner can drive. Only an executor comes here,
//! and the Secrets' values live no longer than its turn.

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use nodebaton_proto::fence::{
    execution::DeviceRules,
    protocol::{Action, Parameters, Power},
    record::{FenceAction, Operation, Record, RunResult},
};

use super::{
    duty::Duty,
    runner::{Device, Ending, LoadError, Outcome},
    trouble::Trouble,
};
use crate::cluster::call;

/// What the ClusterLabs agents say when a device stays silent for their own time limit, which may be
/// shorter than ours. It only chooses between the phases TimedOut and Failed.
const GAVE_UP: &str = "Connection timed out";

/// The inner error is a mistake that somebody has to mend.
pub(super) async fn load(
    duty: &Duty,
    record: &Record,
) -> Result<Result<(Device, DeviceRules), String>, Trouble> {
    let (node, namespace) = (&record.node_name, &duty.context.namespace);
    let name = record.policy.as_deref().unwrap_or_default();
    let mistake = |what: &str| {
        Ok(Err(format!(
            "FencePolicy {name}: {what}; then create the job again"
        )))
    };

    let Some(policy) = call(duty.objects.policies.get_opt(name)).await? else {
        return mistake("it no longer exists; restore it");
    };
    let Some(device) = policy.spec.device() else {
        return mistake("this agent takes one level with one device; finish the upgrade");
    };
    let Some(own) = device.nodes.get(node) else {
        return mistake(&format!(
            "its device no longer lists {node}; add it under `nodes`"
        ));
    };

    let secrets = Api::<Secret>::namespaced(duty.context.clients.calls.clone(), namespace);
    let mut parameters = Parameters::default();
    for settings in [&device.shared, own] {
        for (name, value) in &settings.parameters {
            parameters.set(name, value);
        }
        let Some(secret_name) = &settings.secret_name else {
            continue;
        };
        let Some(secret) = call(secrets.get_opt(secret_name)).await? else {
            return mistake(&format!(
                "there is no Secret {secret_name} in namespace {namespace}; create it, or mend secretName"
            ));
        };
        for (name, value) in secret.data.iter().flatten() {
            parameters.set_secret(name, &value.0);
        }
    }

    let needs: &[_] = match record.action {
        Some(FenceAction::Reboot) => &[Action::Status, Action::Off, Action::On],
        _ => &[Action::Status, Action::Off],
    };
    let rules = DeviceRules {
        name: device.name.clone(),
        timeout: device.timeout(),
        attempts: device.attempts(),
    };
    match duty.runner.device(&device.agent, &parameters, needs).await {
        Ok(device) => Ok(Ok((device, rules))),
        Err(LoadError::Refused(refusal)) => mistake(&format!("device {}: {refusal}", rules.name)),
        Err(LoadError::Failed(why)) => Err(Trouble::AgentMetadata(why)),
    }
}

pub(super) fn action(operation: Operation) -> Action {
    match operation {
        Operation::Status => Action::Status,
        Operation::Off => Action::Off,
        Operation::On => Action::On,
    }
}

pub(super) fn result(outcome: &Outcome) -> RunResult {
    match (&outcome.ending, outcome.power) {
        _ if !outcome.may_have_acted => RunResult::NotStarted,
        (Ending::Done, Some(Power::On)) => RunResult::On,
        (Ending::Done, Some(Power::Off)) => RunResult::Off,
        (Ending::Done, None) => RunResult::Done,
        (Ending::TimedOut, _) => RunResult::TimedOut,
        (Ending::Failed { .. }, _) if outcome.stderr.contains(GAVE_UP) => RunResult::TimedOut,
        (Ending::ClaimExpired | Ending::Cancelled, _) => RunResult::Interrupted,
        (Ending::Failed { .. } | Ending::Signalled { .. } | Ending::Broken(_), _) => {
            RunResult::Failed
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_that_gives_up_on_a_silent_device_has_timed_out() {
        for (code, error, expected) in [
            (1, "Connection timed out", RunResult::TimedOut),
            (
                1,
                "Unable to connect/login to fencing device",
                RunResult::Failed,
            ),
            (0, "Connection timed out", RunResult::Done),
        ] {
            let stderr = format!("2026-01-02 03:04:05,678 ERROR: {error}\n\n");
            assert_eq!(
                result(&Outcome::of_exit(code, &stderr)),
                expected,
                "{error}"
            );
        }
    }
}
