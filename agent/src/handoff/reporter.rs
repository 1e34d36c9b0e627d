//! Reports what changed between two scans, as log lines, metrics, Events and the Node annotation.

use std::collections::BTreeMap;

use nodebaton_core::{
    handoff::{
        coordinator::{NodeState, Workload},
        format::{Orders, Outcome, Phase, Record},
        report_throttle,
        snapshot::Snapshot,
        summary::{self, Level, LogLine},
    },
    time::Moment,
};
use nodebaton_k8s::watch::Mirror;
use nodebaton_proto::{names, report::HandoffResult};
use nodebaton_system::clock;
use prometheus::{HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, histogram_opts, opts};

use super::pods::LocalPod;
use crate::telemetry::{
    annotations::Annotations,
    events::{Recorder, Severity},
    registry::Registry,
};

const RESULTS: [HandoffResult; 4] = [
    HandoffResult::HandedOver,
    HandoffResult::RolledBack,
    HandoffResult::TakenOver,
    HandoffResult::Aborted,
];
const PHASES: [Phase; 8] = [
    Phase::Candidate,
    Phase::Overlapping,
    Phase::Starting,
    Phase::Holding,
    Phase::HandingOver,
    Phase::Stopping,
    Phase::Parked,
    Phase::Failed,
];

/// Where reports also go, if there is a cluster.
pub(super) struct ClusterOutputs {
    pub(super) node_name: String,
    pub(super) events: Recorder,
    pub(super) annotations: Annotations,
}

pub(super) struct Reporter {
    cluster: Option<ClusterOutputs>,
    registry: Registry,
    /// Hand-offs that ended earlier were an earlier agent's to count.
    started: Moment,
    before: BTreeMap<String, Workload>,
    results: IntCounterVec,
    gaps: HistogramVec,
    members: IntGaugeVec,
    paused: IntGauge,
}

impl Reporter {
    pub(super) fn new(registry: Registry, cluster: Option<ClusterOutputs>) -> Self {
        let results = opts!(
            "nodebaton_handoffs_total",
            "Hand-offs that have ended on this node."
        );
        let gaps = histogram_opts!(
            "nodebaton_handoff_gap_seconds",
            "The time in a hand-off for which no daemon was ready. Aborted hand-offs do not count.",
            vec![
                0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0
            ]
        );
        let members = opts!("nodebaton_handoff_members", "Running shims on this node.");
        let reporter = Self {
            cluster,
            started: clock::now(),
            before: BTreeMap::new(),
            results: registry.metric(IntCounterVec::new(results, &["result"])),
            gaps: registry.metric(HistogramVec::new(gaps, &["result"])),
            members: registry.metric(IntGaugeVec::new(members, &["phase"])),
            paused: registry.metric(IntGauge::new(
                "nodebaton_handoff_paused",
                "1 while a pause or a fence keeps hand-offs from starting on this node.",
            )),
            registry,
        };
        // A counter that first appears at 1 shows no increase.
        for result in RESULTS {
            reporter.results.with_label_values(&[result.as_str()]);
            if result != HandoffResult::Aborted {
                reporter.gaps.with_label_values(&[result.as_str()]);
            }
        }
        reporter
    }

    pub(super) fn report(
        &mut self,
        reports: report_throttle::Output,
        node: &NodeState,
        pods: &Mirror<LocalPod>,
    ) {
        let (workloads, nothing) = (reports.workloads, Snapshot::default());
        for (name, Workload { snapshot, .. }) in &workloads {
            let before = self.before.get(name).map_or(&nothing, |it| &it.snapshot);
            for member in &snapshot.members {
                let progress = LogLine::for_progress(before.member(member.who.token), member);
                log(name, member, progress);
                log(
                    name,
                    member,
                    grant_line(member, snapshot, &reports.orders[name]),
                );
            }
            for (record, outcome) in snapshot.outcomes_since(before) {
                if outcome.at >= self.started {
                    log(name, record, Some(LogLine::for_outcome(outcome)));
                    self.count(outcome);
                    self.record_event(pods, record, outcome);
                }
            }
        }
        for phase in PHASES {
            let members = workloads.values().flat_map(|it| &it.snapshot.members);
            let count = members.filter(|member| member.phase == phase).count();
            (self.members.with_label_values(&[phase.as_str()]))
                .set(count.try_into().unwrap_or(i64::MAX));
        }
        self.paused.set(node.paused().is_some().into());
        let report = summary::report(&workloads, node);
        self.registry.set_status("handoff", &report);
        // Before the pods are known the report lacks their names, and would have to be written twice.
        if let Some(cluster) = &self.cluster
            && *node != NodeState::Unknown
        {
            cluster
                .annotations
                .set(names::HANDOFF_ANNOTATION, Some(&report));
        }
        self.before = workloads;
    }

    fn record_event(&self, pods: &Mirror<LocalPod>, record: &Record, outcome: &Outcome) {
        let mut pods = pods.iter().flat_map(BTreeMap::values);
        let local = pods.find(|local| local.pod.uid == record.who.id);
        let (Some(cluster), Some(LocalPod { pod, subject, .. })) = (&self.cluster, local) else {
            return;
        };
        let LogLine { id, level, text } = LogLine::for_outcome(outcome);
        let severity = match level {
            Level::Info => Severity::Normal,
            Level::Warn => Severity::Warning,
        };
        let (node, unit) = (&cluster.node_name, &record.who.unit);
        let message = format!("Unit {unit} on {node}, pod {}: {text} (id {id})", pod.name);
        (cluster.events).record(subject.clone(), severity, outcome.result.as_str(), &message);
    }

    fn count(&self, outcome: &Outcome) {
        let result = [outcome.result.as_str()];
        self.results.with_label_values(&result).inc();
        if outcome.result != HandoffResult::Aborted {
            let gap = std::time::Duration::from_millis(outcome.gap_ms);
            self.gaps
                .with_label_values(&result)
                .observe(gap.as_secs_f64());
        }
    }
}

/// `snapshot` still has the orders that `orders` replace.
fn grant_line(member: &Record, snapshot: &Snapshot, orders: &Orders) -> Option<LogLine> {
    let is_new =
        orders.grant != snapshot.orders.grant && orders.grant.as_ref() == Some(&member.who.id);
    is_new.then(|| LogLine {
        id: member.who.token,
        level: Level::Info,
        text: "granted the hand-off".into(),
    })
}

fn log(workload: &str, record: &Record, line: Option<LogLine>) {
    let Some(LogLine { id, level, text }) = line else {
        return;
    };
    let (unit, member) = (&record.who.unit, &record.who.id);
    match level {
        Level::Warn => tracing::warn!(%id, workload, %unit, %member, "{text}"),
        Level::Info => tracing::info!(%id, workload, %unit, %member, "{text}"),
    }
}
