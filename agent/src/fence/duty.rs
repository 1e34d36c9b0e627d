//! A trusted agent's fencing duty: it executes the jobs that it is named for and, while it leads,
//! admits jobs and untaints the nodes that have come back.

use std::{collections::BTreeSet, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use kube::{Api, runtime::watcher};
use nodebaton_proto::fence::{ledger::Ledger, record::Reason, resources::FenceJob};
use tokio::sync::watch::{self, Receiver};

use super::{
    dispatcher, executor, ledger::SharedLedger, objects::Objects, reporter::Reporter, runner,
};
use crate::{
    cluster::{self, watch::Mirror},
    daemon::Context,
    leader,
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
}

#[derive(Clone, PartialEq)]
pub(super) struct OpenJob {
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) node: String,
    pub(super) created_at: jiff::Timestamp,
    pub(super) cancelled: bool,
    pub(super) reason: Reason,
}

/// Returns after shutdown, once the Lease is given up. Claims are left to expire, because a device
/// may still act on a command that was cut short.
pub(crate) async fn run(context: Context, runner: runner::Config) {
    let (jobs, open_jobs) = watch::channel(None);
    let (leading, leads) = watch::channel(false);
    let watch_jobs = cluster::watch::mirror(
        Api::namespaced(context.clients.watches.clone(), &context.namespace),
        watcher::Config::default().page_size(100),
        summarise,
        jobs,
    );
    let duty = Duty {
        objects: Objects::new(&context),
        ledger: SharedLedger::new(&context),
        reporter: Reporter::new(&context),
        jobs: open_jobs,
        context: context.clone(),
        runner,
    };
    let work = async {
        tokio::join!(watch_jobs, execute_assigned(&duty), lead(&duty, leads));
    };
    tokio::join!(
        context.shutdown.run_until_cancelled(work),
        leader::campaign(context.clone(), leading),
    );
}

fn summarise(job: FenceJob) -> Option<OpenJob> {
    let job = job.facts();
    (!job.record.phase.is_final() || job.has_finalizer).then_some(OpenJob {
        name: job.name,
        uid: job.uid,
        node: job.record.node_name,
        created_at: job.created_at,
        cancelled: job.cancelled,
        reason: job.record.reason,
    })
}

async fn lead(duty: &Duty, mut leads: Receiver<bool>) {
    while leads.wait_for(|leads| *leads).await.is_ok() {
        tokio::select! {
            biased;
            _ = leads.wait_for(|leads| !leads) => {}
            () = dispatcher::run(duty) => {}
        }
        duty.reporter.waiting(&[]);
    }
}

/// Starts an executor for each job that the ledger offers this node, one at a time for a job.
async fn execute_assigned(duty: &Duty) {
    let (mirror, mut ledger) = watch::channel(None);
    let supervise = async {
        let mut executors = FuturesUnordered::new();
        let mut running = BTreeSet::new();
        loop {
            let offered: Vec<_> = (ledger.borrow_and_update().iter().flatten())
                .flat_map(|(_, ledger): (_, &Ledger)| ledger.entries())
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
    };
    tokio::join!(SharedLedger::follow(&duty.context, mirror), supervise);
}
