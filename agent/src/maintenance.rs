//! Node maintenance. The leader admits nodes in `desk` and sees each through in `attendant`.

mod attendant;
pub(crate) mod cli;
mod desk;
mod reporter;
mod view;
mod writes;

use nodebaton_proto::{fence::rules::Limit, maintenance::queue::Budget};

use self::{reporter::Reporter, view::View};
use crate::{
    cluster::ledger::Store,
    concurrency::side_by_side,
    daemon::{
        Context,
        trusted::{Leadership, Term},
    },
};

pub(crate) const LEDGER_KEY: &str = "maintenance";

#[derive(Clone, Copy, clap::Args)]
#[group(id = "maintenance")]
pub(crate) struct Config {
    /// How many nodes may be in maintenance at once
    #[arg(
        long = "maintenance-max-nodes",
        default_value = "1",
        value_name = "N|N%"
    )]
    max_nodes: Limit,
    /// No maintenance starts while this many nodes are in maintenance, fenced or not Ready
    #[arg(
        long = "maintenance-max-unavailable",
        default_value = "25%",
        value_name = "N|N%"
    )]
    max_unavailable: Limit,
}

/// What the parts of the duty share during one term of office.
struct Duty<'a> {
    context: &'a Context,
    budget: Budget,
    reporter: &'a Reporter,
    ledger: Store,
    view: View,
}

/// Never returns.
pub(crate) async fn run(context: Context, config: Config, leadership: Leadership) {
    let (context, reporter) = (&context, &Reporter::new(&context));
    let lead = |term: Term| async move {
        let (view, watches) = View::new(context, term);
        let duty = Duty {
            context,
            budget: Budget {
                max_nodes: config.max_nodes,
                max_unavailable: config.max_unavailable,
            },
            reporter,
            ledger: Store::new(context),
            view,
        };
        side_by_side!(
            watches,
            reporter.follow(duty.view.requests.clone(), duty.view.ledger.clone()),
            desk::run(&duty),
            attendant::run_all(&duty),
        )
        .await;
    };
    leadership.each_term(lead).await;
}
