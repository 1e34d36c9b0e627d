//! H10: the leader suspends a rollout that was rolled back, and resumes it when the template changes.
//!
//! While the bad template is in force under `RollingUpdate`, the DaemonSet controller replaces any
//! good pod that is not Ready for a moment. Under `OnDelete` it keeps each node's oldest pod.
//!
//! Its watch of the DaemonSets also serves `copy_keys` and `resync`.

mod confirm;
mod evidence;
mod kept_pods;
mod marker;
mod patch;
mod plan;
mod stuck;
mod writer;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use kube::{Api, Client, ResourceExt, runtime::watcher};
use nodebaton_k8s::{
    Backoff, CallError, call, list,
    nodes::{Debounce, Nodes},
    rolled_back::Failure,
    slim::daemon_set::RawDaemonSet,
    watch::Mirror,
};
use nodebaton_proto::names::ROLLED_BACK;
use nodebaton_system::clock;
use prometheus::{IntGaugeVec, opts};
use tokio::sync::watch;

use self::writer::Writer;
use super::{
    copy_keys::{self, KeyUser},
    node_shutdown,
    pod_summary::PodSummary,
    resync,
};
use crate::runtime::{
    Context,
    leadership::{Leadership, Term},
};

/// So the leader reads at most 100 pods a second, however large the DaemonSet.
const DELAY_PER_POD: Duration = Duration::from_millis(10);
/// How often the pods of a rollout are read.
const STUCK_INTERVAL: Duration = Duration::from_secs(20);

/// A suspended DaemonSet's resource version, and the node of its rollback.
type Suspended = (Option<String>, Option<String>);

/// What the leader keeps of a DaemonSet that it has work for.
#[derive(Clone, Default, PartialEq)]
struct Watched {
    suspended: Option<Suspended>,
    is_rolling: bool,
    key_user: Option<KeyUser>,
}

fn summarise(set: RawDaemonSet) -> Option<Watched> {
    let is_suspended = set.labels().contains_key(ROLLED_BACK);
    let watched = Watched {
        suspended: is_suspended.then(|| (set.resource_version(), set.record().map(|it| it.node))),
        is_rolling: !is_suspended && stuck::is_rolling(&set),
        key_user: KeyUser::of(&set),
    };
    (watched != Watched::default()).then_some(watched)
}

pub(crate) async fn run(context: Context, leadership: Leadership) {
    let help = "DaemonSets whose current release was rolled back, by the node of the failure. Leader only.";
    let gauge = context.registry.metric(IntGaugeVec::new(
        opts!("nodebaton_rollouts_suspended", help),
        &["failed_on"],
    ));
    let (context, gauge) = (&context, &gauge);
    let serve = |term: Option<Term>| async move {
        update_gauge(gauge, &BTreeMap::new());
        let Some(term) = term else { return };
        let (mirror, watched) = watch::channel(None);
        let follow = nodebaton_k8s::watch::mirror(
            Api::all(context.clients.watches.clone()),
            watcher::Config::default(),
            summarise,
            mirror,
        );
        let client = &context.clients.calls;
        let controller = Controller {
            client,
            writer: Writer {
                client,
                events: &context.events,
                suspensions: BTreeMap::new(),
            },
            stuck: stuck::Timers::default(),
        };
        let keys = copy_keys::run(client, watched.clone(), |it: &Watched| it.key_user.clone());
        tokio::join!(
            follow,
            keys,
            kept_pods::run(client, watched.clone()),
            node_shutdown::follow_all_nodes(client, term.nodes.clone()),
            controller.run(term.nodes, watched, gauge),
        );
    };
    leadership.each_role(serve).await;
}

fn update_gauge(gauge: &IntGaugeVec, suspended: &BTreeMap<String, Suspended>) {
    gauge.reset();
    // So that the metric exists before the first rollback.
    gauge.with_label_values(&[""]).set(0);
    for node in suspended.values().filter_map(|(_, node)| node.as_ref()) {
        gauge.with_label_values(&[node]).inc();
    }
}

struct Controller<'a> {
    client: &'a Client,
    writer: Writer<'a>,
    stuck: stuck::Timers,
}

impl Controller<'_> {
    async fn run(
        mut self,
        mut nodes: Nodes,
        mut watched: watch::Receiver<Mirror<Watched>>,
        gauge: &IntGaugeVec,
    ) {
        let (mut debounce, mut backoff) = (Debounce::default(), Backoff::default());
        let (mut handled, mut reconciled) = (BTreeSet::new(), BTreeMap::new());
        let mut next_search = clock::now() + STUCK_INTERVAL;
        loop {
            let mut must_retry = false;
            let mut succeeded = |subject: &str, result: Result<(), CallError>| {
                if let Err(error) = &result {
                    must_retry = true;
                    if !error.is_outdated() {
                        tracing::warn!(subject, %error, "cannot suspend or resume a rollout; retrying");
                    }
                }
                result.is_ok()
            };

            let (mut sets, mut rolling) = (BTreeMap::new(), Vec::new());
            for (key, set) in watched.borrow_and_update().clone().unwrap_or_default() {
                rolling.extend(set.is_rolling.then(|| key.clone()));
                sets.extend(set.suspended.map(|it| (key, it)));
            }
            update_gauge(gauge, &sets);
            // One that has lost its label may still have the condition.
            for key in BTreeSet::from_iter(sets.keys().chain(reconciled.keys()).cloned()) {
                if sets.get(&key) != reconciled.get(&key) {
                    let result = self.writer.reconcile(&key).await;
                    match (succeeded(&key, result), sets.get(&key)) {
                        (true, Some(seen)) => reconciled.insert(key, seen.clone()),
                        (true, None) => reconciled.remove(&key),
                        // It equals no version, so it is tried again even if the label has gone.
                        (false, _) => reconciled.insert(key, (None, None)),
                    };
                }
            }

            let mut reported = BTreeSet::new();
            for (name, node) in nodes.borrow_and_update().iter().flatten() {
                reported.extend(node.failures.iter().map(|it| (name.clone(), it.clone())));
            }
            handled.retain(|it| reported.contains(it));
            for report in reported {
                let (node, failure) = &report;
                if !handled.contains(&report)
                    && succeeded(node, self.handle_failure(node, failure).await)
                {
                    handled.insert(report);
                }
            }

            if next_search <= clock::now() {
                let read = self.check_stuck(&rolling).await;
                let delay = DELAY_PER_POD * read.as_ref().copied().unwrap_or_default();
                next_search = clock::now() + STUCK_INTERVAL + delay;
                succeeded("pods that cannot start", read.map(drop));
            }

            if must_retry {
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            tokio::select! {
                Ok(()) = debounce.changed(&mut nodes) => {}
                Ok(()) = watched.changed() => {}
                () = clock::sleep_until(Some(next_search)), if !rolling.is_empty() => {}
                else => return,
            }
        }
    }

    /// Looks at the pods of these DaemonSets for what holds their rollouts up. Returns how many it has read.
    async fn check_stuck(&mut self, rolling: &[String]) -> Result<u32, CallError> {
        let (client, mut failing, mut read) = (self.client, Vec::new(), 0);
        for key in rolling {
            let (namespace, name) = key.split_once('/').unwrap_or_default();
            let set =
                call(Api::<RawDaemonSet>::namespaced(client.clone(), namespace).get_opt(name))
                    .await?;
            let Some(set) = set else { continue };
            let uid = set.uid();
            let keep = |pod| Some((stuck::failure(&pod), PodSummary::of(pod, uid.as_ref()?)?));
            let pods = list::pods_selected_by(client, &set, keep).await?;
            let (failures, pods): (Vec<_>, Vec<_>) = pods.into_iter().unzip();
            failing.extend(failures.into_iter().flatten());
            read += u32::try_from(pods.len()).unwrap_or_default();
            let min_ready = set.spec["minReadySeconds"].as_i64().unwrap_or_default();
            if resync::is_needed(
                &pods,
                SignedDuration::from_secs(min_ready),
                Timestamp::now(),
            ) && let Err(error) = resync::request(client, &set).await
            {
                tracing::warn!(daemon_set = key, %error, "cannot wake the DaemonSet controller");
            }
        }
        for (node, failure) in self.stuck.handle_failing(failing, clock::now()) {
            self.handle_failure(&node, &failure).await?;
        }
        Ok(read)
    }

    /// Suspends the rollout if fresh reads confirm the failure.
    async fn handle_failure(&mut self, node: &str, failure: &Failure) -> Result<(), CallError> {
        match confirm::failure(self.client, node, failure).await? {
            Some((set, record)) => self.writer.suspend(&set, record).await,
            None => Ok(()),
        }
    }
}
