//! Chooses a command that works as things stand, and says what to make sure of first.
//!
//! No command has `--yes`: each asks its own question before it switches or frees anything.

use nodebaton_proto::fence::{
    facts::Job,
    quorum::Role,
    record::Reason,
    resources::{DeviceCheck, FencePolicy},
    taints::{OUT_OF_SERVICE, OUT_OF_SERVICE_VALUE},
};

use super::Cluster;
use crate::doctor::facts::NodeFacts;

const CUT_POWER: &str = "Cut its power yourself first, and make sure that it stays off";
const OVERRIDE_RISK: &str = "if it still runs an etcd member that the quorum needs, that stops the API server, so make sure that it is dead";

/// What the cause calls for. The node's devices and the control plane may call for more.
#[derive(Clone, Copy)]
pub(super) enum Remedy<'a> {
    Fence,
    /// A guard that also binds a job by hand, or one that already holds a job.
    Override,
    Confirm,
    /// The job may yet succeed by itself.
    ConfirmIfSilent,
    /// No job can run, so Kubernetes is told directly.
    Taint,
    Wait(&'a Job),
    ShowVolumes,
    SwitchOn,
}

impl Remedy<'_> {
    /// For a node that `reason` keeps from getting an automatic job.
    pub(super) fn past(reason: Reason) -> Self {
        match reason {
            Reason::ControlPlaneBusy | Reason::QuorumAtRisk => Self::Override,
            Reason::NoExecutor | Reason::LedgerUnreadable => Self::Taint,
            _ => Self::Fence,
        }
    }
}

impl Cluster<'_> {
    /// The advice, and its command.
    pub(super) fn advise(&self, node: &NodeFacts, remedy: Remedy<'_>) -> (String, Option<String>) {
        let (name, flags, namespace) = (&node.name, self.inputs.flags, self.inputs.namespace);
        let fence = |words: String| format!("nodebaton fence {words} -n {namespace}{flags}");
        let confirm = fence(format!("confirm {name}"));
        let no_device = self.why_no_device(node);
        let is_member = Role::of(&node.labels).is_member();
        let meets_guard = is_member && self.absent_members.iter().any(|it| it != name);
        let (mend, command) = match (remedy, no_device) {
            (Remedy::Fence | Remedy::Override, Some(why)) => {
                (format!("{why}. {CUT_POWER}. Then free its pods:"), confirm)
            }
            (Remedy::Fence, None) if !meets_guard => (
                "To free its pods now, fence it by hand:".into(),
                fence(format!("node {name}")),
            ),
            (Remedy::Fence | Remedy::Override, None) => (
                match is_member {
                    true => format!("To free its pods now, fence it past the guards; {OVERRIDE_RISK}:"),
                    false => "To free its pods now, fence it past the guards:".into(),
                },
                fence(format!("node {name} --override-guards")),
            ),
            (Remedy::Confirm, _) => (format!("{CUT_POWER}. Then free its pods:"), confirm),
            (Remedy::ConfirmIfSilent, _) => (
                format!("The job frees its pods once a device says off. If none answers: {CUT_POWER}. Then:"),
                confirm,
            ),
            (Remedy::Taint, _) => (
                format!("{CUT_POWER}. Then have Kubernetes free its pods with this taint, and remove the taint before you switch it on:"),
                format!("kubectl taint node {name} {OUT_OF_SERVICE}={OUT_OF_SERVICE_VALUE}:NoExecute{flags}"),
            ),
            (Remedy::Wait(job), _) => (
                "The job needs no help. To wait for it:".into(),
                format!("kubectl wait fencejob/{} --for=condition=PodsReleased --timeout=5m -n {namespace}{flags}", job.name),
            ),
            (Remedy::ShowVolumes, _) => (
                "Its pods are free. Only a volume's CSI driver can detach it; this names each driver and its error:".into(),
                format!(
                    r#"kubectl get volumeattachments -o jsonpath='{{range .items[?(@.spec.nodeName=="{name}")]}}{{.metadata.name}} {{.spec.attacher}} {{.status.detachError.message}}{{"\n"}}{{end}}'{flags}"#
                ),
            ),
            (Remedy::SwitchOn, None) if !self.inputs.lacks_leader && !self.lacks_executor(node) => (
                "Its pods are free. Once it is repaired, this brings it back; if it is gone for good, delete its Node:".into(),
                fence(format!("release {name} --power-on")),
            ),
            (Remedy::SwitchOn, _) => {
                let mend = "Its pods are free, and no agent can switch it on. Do that yourself; the leader removes its taints when it has booted. If it is gone for good, delete its Node.";
                return (mend.into(), None);
            }
        };
        (mend, Some(command))
    }

    /// Why a job by hand would fail, if that is known beforehand.
    fn why_no_device(&self, node: &NodeFacts) -> Option<String> {
        self.inputs.policies?;
        let Some(policy) = self.policy(node) else {
            return Some("It has no single policy that says how to switch it".into());
        };
        let mut flaw = None;
        for level in (policy.spec.levels.iter()).filter(|it| it.covers(&node.name)) {
            let mut devices = level.devices.iter();
            let found = devices.find_map(|it| device_flaw(policy, &node.name, &it.name))?;
            flaw.get_or_insert(found);
        }
        flaw
    }
}

fn device_flaw(policy: &FencePolicy, node: &str, device: &str) -> Option<String> {
    let status = policy.status.as_ref()?;
    let is_ours = |check: &&DeviceCheck| check.node == node && check.device == device;
    let mut checks = status.checks.iter().filter(is_ours).peekable();
    // A job goes to whichever executor reaches the device.
    (checks.peek().is_some() && checks.all(|it| it.result.is_problem()))
        .then(|| format!("Its device {device} fails its checks"))
}
