//! The hand-off duty: reads every workload's directory, asks the coordinator, and writes its orders.

pub(crate) mod adoption;
mod blocking_task;
mod connection;
mod copy_cleanup;
mod copy_keys;
mod discovery;
mod node_shutdown;
mod pod_summary;
mod pods;
mod reporter;
mod resync;
pub(crate) mod suspension;
mod workload;

use std::{path::Path, time::Duration};

use anyhow::Context as _;
use futures_util::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use nodebaton_core::{
    handoff::{
        coordinator::{self, Coordinator, NodeState},
        format::Reason,
        pause_check::{self, PauseCheck},
        report_throttle::{self, ReportThrottle},
    },
    time::Moment,
};
use nodebaton_k8s::{
    Clients,
    own_node::{self, OwnNode},
    watch::Mirror,
};
use nodebaton_proto::names;
use nodebaton_system::clock;
use tokio::{
    sync::watch::{self, Receiver},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

use self::{
    blocking_task::processor_time,
    discovery::Discovery,
    pods::LocalPod,
    reporter::{ClusterOutputs, Reporter},
};
use crate::telemetry::{
    annotations::Annotations,
    events::Recorder,
    registry::{ReadinessGate, Registry},
};

/// So workloads that change their files without end get at most a fifth of the agent's thread.
const IDLE_PER_WORK: u32 = 4;
const MIN_IDLE: Duration = Duration::from_millis(2);

/// What the duty needs in a cluster. A standalone agent has none.
pub(crate) struct Link {
    pub(crate) node_name: String,
    pub(crate) clients: Clients,
    pub(crate) events: Recorder,
    pub(crate) node: Receiver<Mirror<OwnNode>>,
    pub(crate) annotations: Annotations,
    /// Cancelled when the agent is told to stop.
    pub(crate) shutdown: CancellationToken,
}

struct Controller {
    discovery: Discovery,
    coordinator: Coordinator,
    pause_check: PauseCheck,
    /// A read of the Node that is under way. It gives the moment at which it was sent.
    node_read: Option<BoxFuture<'static, Option<(OwnNode, Moment)>>>,
    throttle: ReportThrottle,
    reporter: Reporter,
    link: Option<Link>,
    pods: Receiver<Mirror<LocalPod>>,
    awaited: Option<ReadinessGate>,
}

/// Adds to `finishing` what the agent must wait for when it stops.
pub(crate) fn start(
    root: &Path,
    state_dir: &Path,
    registry: Registry,
    link: Option<Link>,
    finishing: &mut JoinSet<()>,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let (pod_mirror, pods) = watch::channel(None);
    let pod_watch = link.as_ref().map(|link| {
        finishing.spawn(node_shutdown::follow_own_node(link, pods.clone()));
        let cleanup = copy_cleanup::run(state_dir, pods.clone());
        let follow = pods::follow(
            link.clients.watches.clone(),
            link.node_name.clone(),
            pod_mirror,
        );
        futures_util::future::join(follow, cleanup)
    });
    let outputs = link.as_ref().map(|link| ClusterOutputs {
        node_name: link.node_name.clone(),
        events: link.events.clone(),
        annotations: link.annotations.clone(),
    });
    let mut controller = Controller {
        discovery: Discovery::open(root).with_context(|| format!("cannot read --root {root:?}"))?,
        coordinator: Coordinator::default(),
        pause_check: PauseCheck::default(),
        node_read: None,
        throttle: ReportThrottle::default(),
        awaited: Some(registry.wait_for("a first look at the Node and its pods")),
        reporter: Reporter::new(registry, outputs),
        link,
        pods,
    };
    // Standalone, this makes the agent ready by the time that it answers at all.
    controller.reconcile();
    Ok(async move {
        match pod_watch {
            Some(pod_watch) => tokio::select! { _ = pod_watch => {}, () = controller.run() => {} },
            None => controller.run().await,
        }
    })
}

impl Controller {
    async fn run(&mut self) {
        loop {
            let began = processor_time();
            let wake_at = self.reconcile();
            self.start_node_read();
            tokio::time::sleep(MIN_IDLE.max((processor_time() - began) * IDLE_PER_WORK)).await;
            let node_changed = async { self.link.as_mut()?.node.changed().await.ok() };
            tokio::select! {
                () = self.discovery.changed() => {}
                () = clock::sleep_until(wake_at) => {}
                Some(()) = node_changed => {}
                Ok(()) = self.pods.changed() => {}
                Some(answer) = OptionFuture::from(self.node_read.as_mut()) => {
                    self.node_read = None;
                    match answer {
                        Some((node, sent)) => self.pause_check.handle_read(pause_of(&node), sent, clock::now()),
                        None => self.pause_check.handle_read_error(clock::now()),
                    }
                }
            }
        }
    }

    fn start_node_read(&mut self) {
        let (Some(link), Some(due), None) =
            (&self.link, self.pause_check.next_read(), &self.node_read)
        else {
            return;
        };
        let (clients, name) = (link.clients.clone(), link.node_name.clone());
        let read = async move {
            clock::sleep_until(Some(due)).await;
            let sent = clock::now();
            let read = own_node::read(&clients, &name);
            let answer = tokio::time::timeout(pause_check::MAX_WAIT, read).await;
            // The watch of the Node reports the same failures.
            Some((answer.ok()?.ok()?, sent))
        };
        self.node_read = Some(read.boxed());
    }

    /// Returns when to reconcile again if nothing happens.
    fn reconcile(&mut self) -> Option<Moment> {
        self.discovery.read_events();
        let node = self.node_state();
        let workloads = self.discovery.scan(&node);
        let input = coordinator::Input {
            workloads: &workloads,
            node: &node,
        };
        let mut orders = self.coordinator.poll(input, clock::now());
        if self.link.is_some() {
            self.pause_check.hold_back(&mut orders, clock::now());
        }
        self.discovery.write_orders(&orders);
        let input = report_throttle::Input {
            workloads,
            orders: &orders,
            node: &node,
        };
        let reports = self.throttle.poll(input, clock::now());
        for workload in &reports.newly_throttled {
            tracing::warn!(
                workload,
                "a lock directory changes too often, so its reports will lag; look at the workload's pod"
            );
        }
        self.reporter.report(reports, &node, &self.pods.borrow());
        if node != NodeState::Unknown {
            self.awaited = None;
        }
        (self.discovery.poll_timeout().into_iter())
            .chain(self.coordinator.poll_timeout())
            .chain(self.pause_check.poll_timeout())
            .chain(self.throttle.poll_timeout())
            .min()
    }

    fn node_state(&mut self) -> NodeState {
        let Some(link) = &mut self.link else {
            return NodeState::Standalone {
                paused: self.discovery.pause(),
            };
        };
        let node = own_node::current(&mut link.node);
        let pods = self.pods.borrow_and_update();
        let Some((node, pods)) = node.zip(pods.as_ref()) else {
            return NodeState::Unknown;
        };
        NodeState::Cluster {
            paused: self.pause_check.handle_watch(pause_of(&node)),
            pods: pods.values().map(|local| local.pod.clone()).collect(),
        }
    }
}

fn pause_of(node: &OwnNode) -> Option<Reason> {
    if node.handoffs_paused {
        let key = names::PAUSE_HANDOFFS;
        return Some(format!("hand-offs are paused: the Node has {key}").into());
    }
    node.being_fenced.then(|| "the node is being fenced".into())
}
