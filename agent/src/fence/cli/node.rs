//! `nodebaton fence node`.

use std::{process::ExitCode, time::Duration};

use anyhow::ensure;
use kube::ResourceExt;
use nodebaton_proto::{
    duration,
    fence::{
        record::FenceAction,
        resources::{FenceJob, FenceJobSpec},
    },
};

use super::order::{Order, create, readiness, usual_action};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to do once the pods are free [default: the policy's]
    #[arg(long)]
    action: Option<Action>,
    /// The time by which the node must be proved off [default: 5m]
    #[arg(long, value_name = "D", value_parser = deadline)]
    deadline: Option<String>,
    /// Switch the node on in the end, even if it was off before
    #[arg(long)]
    power_on_if_off: bool,
    /// Go ahead even if a guard objects, such as that of the control plane's quorum
    #[arg(long)]
    override_guards: bool,
    #[command(flatten)]
    order: Order,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    #[value(alias = "Reboot")]
    Reboot,
    #[value(aliases = ["PowerOff", "power-off", "poweroff"])]
    Off,
}

impl Args {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let order = &self.order;
        let place = async |site: &_, node| {
            order.ensure_no_open_job(site).await?;
            let mut spec = FenceJobSpec::default();
            // The job carries the action that the user agreed to, even if the policy changes.
            spec.action = (self.action.map(Into::into)).or(usual_action(site, &node).await?);
            spec.deadline = self.deadline.clone();
            spec.power_on_if_off = self.power_on_if_off.then_some(true);
            let then = match spec.action {
                Some(FenceAction::Reboot) => "switch it on again",
                Some(FenceAction::PowerOff) => "leave it off",
                None => "then do as its policy says",
            };
            ensure!(
                !self.power_on_if_off || spec.action != Some(FenceAction::PowerOff),
                "--power-on-if-off is for a reboot; add --action reboot"
            );
            let mut job = order.draft(site, spec).await?;
            if self.override_guards {
                (job.annotations_mut()).insert(FenceJob::OVERRIDE_GUARDS.into(), "true".into());
            }
            let (name, state) = (&order.node, readiness(&node));
            order.ask(&format!(
                "{name} is {state}. Cut its power with no shutdown, delete its pods, and {then}?"
            ))?;
            // The question may have stood for a long time.
            order.ensure_no_open_job(site).await?;
            create(site, &job).await.map(Some)
        };
        order.carry_out(place).await
    }
}

impl From<Action> for FenceAction {
    fn from(action: Action) -> Self {
        match action {
            Action::Reboot => Self::Reboot,
            Action::Off => Self::PowerOff,
        }
    }
}

/// In the spelling that the schema takes.
fn deadline(text: &str) -> Result<String, String> {
    let span = duration::parse(text).map_err(|error| error.to_string())?;
    match (Duration::from_secs(1)..=Duration::from_hours(24)).contains(&span) {
        true => Ok(format!("{}s", span.as_secs())),
        false => Err("a deadline is from 1s to 24h".into()),
    }
}
