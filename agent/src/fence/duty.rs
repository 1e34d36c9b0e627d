//! A trusted agent's fencing duty: it executes the jobs that it is named for and checks devices.
//! While it leads, it also makes and admits jobs, and untaints the nodes that have come back.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use kube::{Api, runtime::watcher};
use nodebaton_proto::fence::{record::Reason, resources::FenceJob};
use tokio::sync::watch::{self, Receiver};

use super::{
    checker, detector, dispatcher, executor,
    ledger::{Books, SharedLedger},
    lookout::Lookout,
    objects::Objects,
    policies::Policies,
    reporter::Reporter,
    runner,
};
use crate::{
    cluster::{self, watch::Mirror},
    concurrency::side_by_side,
    daemon::{
        Context,
        trusted::{Leadership, Term},
    },
};

/// What the parts of the duty share.
pub(super) struct Duty {
    pub(super) context: Context,
    pub(super) runner: runner::Config,
    pub(super) objects: Objects,
    pub(super) ledger: SharedLedger,
    pub(super) reporter: Reporter,
    /// The jobs that still need something done, by name. It says when to look, and decides nothing.
    pub(super) jobs: Receiver<Mirror<OpenJob>>,
    /// The ledger's ConfigMap, likewise.
    pub(super) watched_books: Receiver<Mirror<Arc<Books>>>,
    pub(super) policies: Policies,
    pub(super) automatic: detector::Metrics,
}

impl Duty {
    /// How many jobs only wait for volumes to detach.
    pub(super) fn detaching(&self) -> usize {
        let jobs = self.jobs.borrow();
        (jobs.iter().flatten())
            .filter(|(_, job)| job.reason == Reason::AwaitingDetach)
            .count()
    }

    /// As the watch last saw them.
    pub(super) fn books(&self) -> Arc<Books> {
        let watched = self.watched_books.borrow();
        (watched.iter().flatten())
            .map(|(_, books)| books.clone())
            .next()
            .unwrap_or_default()
    }
}

#[derive(Clone, PartialEq)]
pub(super) struct OpenJob {
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) node: String,
    pub(super) created_at: jiff::Timestamp,
    pub(super) halted: bool,
    pub(super) confirmed: bool,
    pub(super) overridden: bool,
    /// It rests on devices that say off, and so switches nothing off.
    pub(super) has_evidence: bool,
    pub(super) reason: Reason,
}

/// Never returns. At shutdown claims are left to expire, because a device
/// may still act on a command that was cut short.
pub(crate) async fn run(context: Context, runner: runner::Config, leadership: Leadership) {
    let (jobs, open_jobs) = watch::channel(None);
    let watch_jobs = cluster::watch::mirror(
        Api::namespaced(context.clients.watches.clone(), &context.namespace),
        watcher::Config::default().page_size(100),
        summarise,
        jobs,
    );
    let (books, watched_books) = watch::channel(None);
    let (policies, watch_policies) = Policies::new(&context);
    let checks = checker::Metrics::new(&context.board);
    let objects = Objects::new(&context);
    let duty = Duty {
        watched_books,
        policies,
        automatic: detector::Metrics::new(&context.board),
        ledger: SharedLedger::new(&context, objects.delay.clone()),
        objects,
        reporter: Reporter::new(&context),
        jobs: open_jobs,
        context: context.clone(),
        runner,
    };
    side_by_side!(
        watch_jobs,
        watch_policies,
        duty.ledger.follow(books),
        execute_assigned(&duty),
        super::external::monitor(&duty),
        (leadership.clone()).each_role(|term| checker::run(
            &duty,
            &checks,
            term.map(|it| it.nodes)
        )),
        leadership.each_term(|term| lead(&duty, term)),
    )
    .await;
}

pub(super) fn summarise(job: FenceJob) -> Option<OpenJob> {
    let overridden = super::vetting::is_overridden(&job);
    let job = job.facts();
    (!job.record.phase.is_final() || job.has_finalizer).then_some(OpenJob {
        halted: job.is_halted(),
        confirmed: job.terms.confirmation.is_some(),
        has_evidence: job.record.evidence.is_some(),
        overridden,
        name: job.name,
        uid: job.uid,
        node: job.record.node_name,
        created_at: job.created_at,
        reason: job.record.reason,
    })
}

async fn lead(duty: &Duty, term: Term) {
    let _shown = ShownWhileLeading(duty);
    let lookout = Lookout::new(term);
    side_by_side!(
        lookout.keep(duty),
        detector::run(duty, &lookout),
        dispatcher::dispatch(duty, &lookout),
        dispatcher::untaint(duty, lookout.term.nodes.clone()),
        super::pruner::run(duty),
    )
    .await;
}

struct ShownWhileLeading<'a>(&'a Duty);

impl Drop for ShownWhileLeading<'_> {
    fn drop(&mut self) {
        self.0.reporter.waiting(&[]);
        self.0.automatic.clear();
    }
}

/// Starts an executor for each job that the ledger offers this node, one at a time for a job.
async fn execute_assigned(duty: &Duty) {
    let mut ledger = duty.watched_books.clone();
    let mut executors = FuturesUnordered::new();
    let mut running = BTreeSet::new();
    loop {
        let offered: Vec<_> = (ledger.borrow_and_update().iter().flatten())
            .flat_map(|(_, books)| books.ledger.entries())
            .filter(|entry| entry.executor.as_ref() == Some(&duty.context.node_name))
            .filter(|entry| entry.claim.is_none())
            .cloned()
            .collect();
        for entry in offered {
            if running.insert(entry.uid.clone()) {
                executors.push(async move {
                    executor::run(duty, &entry).await;
                    // The watch may go on offering the job for a moment.
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    entry.uid
                });
            }
        }
        tokio::select! {
            Ok(()) = ledger.changed() => {}
            Some(uid) = executors.next() => drop(running.remove(&uid)),
        }
    }
}
