//! What a trusted agent does besides: it stands for election, and runs the duties that act on other
//! nodes.

use futures_util::{FutureExt, future::OptionFuture};
use tokio::sync::watch;

use super::Context;
use crate::{
    adoption,
    cluster::{
        etcd,
        nodes::{self, Nodes},
        watch::Mirror,
    },
    concurrency::side_by_side,
    fence,
    leader::{self, Contact},
    maintenance, suspension,
};

/// Lets a duty work while this agent leads.
#[derive(Clone)]
pub(crate) struct Leadership(watch::Receiver<Option<Term>>);

/// What the duties share during one term of office.
#[derive(Clone)]
pub(crate) struct Term {
    /// Its first list may not be complete yet.
    pub(crate) nodes: Nodes,
    /// Whether its static etcd pod is Ready, by node.
    pub(crate) etcd: watch::Receiver<Mirror<bool>>,
    pub(crate) contact: watch::Receiver<Contact>,
}

impl Leadership {
    /// Starts `work` at the beginning of each term, and drops it at the end. Never returns. A leader
    /// can be paused, so what must be exclusive still needs a conditional write.
    pub(crate) async fn each_term<F: Future<Output = ()>>(self, work: impl Fn(Term) -> F) {
        self.each_role(|term| OptionFuture::from(term.map(&work)).map(drop))
            .await;
    }

    /// The same, with `None` for the times between terms.
    pub(crate) async fn each_role<F: Future<Output = ()>>(
        mut self,
        work: impl Fn(Option<Term>) -> F,
    ) {
        loop {
            let term = self.0.borrow_and_update().clone();
            let serve = work(term).then(|()| std::future::pending());
            tokio::select! {
                biased;
                Ok(()) = self.0.changed() => {}
                () = serve => {}
            }
        }
    }
}

/// Returns after shutdown, once the leader's Lease is given up.
pub(super) async fn run(
    context: Context,
    runner: fence::runner::Config,
    budget: maintenance::Config,
) {
    let (leading, leads) = watch::channel(false);
    let (reported, contact) = watch::channel(Contact::at_start());
    let (terms, term) = watch::channel(None);
    let leadership = Leadership(term);
    let duties = side_by_side!(
        hold_office(&context, leads, contact, terms),
        fence::duty::run(context.clone(), runner, leadership.clone()),
        maintenance::run(context.clone(), budget, leadership.clone()),
        suspension::run(context.clone(), leadership.clone()),
        adoption::run(context.clone(), leadership.clone()),
    );
    side_by_side!(
        context.shutdown.run_until_cancelled(duties).map(drop),
        leader::campaign(context.clone(), leading, reported),
    )
    .await;
}

async fn hold_office(
    context: &Context,
    mut leads: watch::Receiver<bool>,
    contact: watch::Receiver<Contact>,
    terms: watch::Sender<Option<Term>>,
) {
    while leads.wait_for(|leads| *leads).await.is_ok() {
        let (mirror, nodes) = watch::channel(None);
        let (members, etcd) = watch::channel(None);
        terms.send_replace(Some(Term {
            nodes,
            etcd,
            contact: contact.clone(),
        }));
        tokio::select! {
            biased;
            _ = leads.wait_for(|leads| !leads) => {}
            () = nodes::follow(&context.clients, mirror) => {}
            () = etcd::follow(&context.clients, members) => {}
        }
        terms.send_replace(None);
    }
}
