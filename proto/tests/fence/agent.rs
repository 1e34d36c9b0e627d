//! A trusted agent. It reads and decides in one tick and writes in the next, so that a fault can come
//! between the two.

use std::{collections::BTreeMap, time::Duration};

use nodebaton_proto::{
    fence::{
        admission::{Admission, Case, Step},
        execution::{DeviceRules, Execution, Order, View},
        facts::{Job, Node, Now},
        ledger::{Claim, Ledger, RENEW_EVERY},
        record::{Operation, RunResult},
        taints::{Taints, Vigil},
    },
    time::Moment,
};

use crate::{
    machine::Bmc,
    world::{Cluster, Command, NODES, SECOND, TRUSTED, Tick, Versioned, span, wall},
};

/// How long a fence agent takes to send its command, and again to see its effect.
const AGENT_STEP: Tick = 2;
pub(crate) const ATTEMPTS: u8 = 3;

pub(crate) struct Agent {
    pub(crate) node: String,
    pub(crate) trusted: bool,
    /// Until then it does nothing, though its fence agents run on.
    pub(crate) frozen_until: Tick,
    /// Until then it reaches BMCs, but not the API server.
    pub(crate) cut_off_until: Tick,
    /// Until then its writes are applied, but it never hears so.
    pub(crate) deaf_until: Tick,
    /// Each machine's monotonic clock has its own origin.
    origin: Tick,
    process: Process,
}

#[derive(Default)]
struct Process {
    admission: Admission,
    steps: Vec<(Read, Step)>,
    vigils: BTreeMap<String, Vigil>,
    untaints: Vec<(String, u64, Taints)>,
    turns: Vec<Turn>,
}

/// What was read about one job.
struct Read {
    uid: String,
    target: String,
    ledger: u64,
    job: Option<Versioned<Job>>,
    node: Option<Versioned<Node>>,
}

struct Turn {
    uid: String,
    name: String,
    claim: Option<Claim>,
    renewal: Option<(u64, Ledger, Moment)>,
    renew_now: bool,
    execution: Execution,
    order: Option<(Read, Order)>,
    run: Option<Run>,
}

struct Run {
    target: String,
    operation: Operation,
    started: Tick,
    timeout: Duration,
    cancellable: bool,
    result: Option<RunResult>,
}

impl Read {
    fn new(cluster: &Cluster, uid: &str) -> Self {
        let target = cluster.histories[uid].record.node_name.clone();
        Self {
            uid: uid.into(),
            ledger: cluster.ledger.version,
            job: cluster.jobs.get(uid).cloned(),
            node: cluster
                .machines
                .get(&target)
                .and_then(|machine| machine.node.clone()),
            target,
        }
    }

    fn edit_job(&self, cluster: &mut Cluster, change: impl FnOnce(&mut Job)) {
        cluster.edit_job(&self.uid, self.job.as_ref().map(|job| job.version), change);
    }

    fn taint(&self, cluster: &mut Cluster, taints: Taints) {
        cluster.taint(
            &self.target,
            self.node.as_ref().map(|node| node.version),
            taints,
        );
    }
}

impl Agent {
    pub(crate) fn new(node: &str) -> Self {
        Self {
            node: node.into(),
            trusted: true,
            frozen_until: 0,
            cut_off_until: 0,
            deaf_until: 0,
            origin: node.bytes().map(Tick::from).sum::<Tick>() * 1000,
            process: Process::default(),
        }
    }

    /// Its fence agents die with it.
    pub(crate) fn crash(&mut self) {
        self.process = Process::default();
    }

    pub(crate) fn tick(&mut self, cluster: &mut Cluster) {
        let host = &cluster.machines[&self.node];
        if !self.trusted || !host.runs_workloads(cluster.now) {
            return self.crash();
        }
        let connected = host.plugged && cluster.now >= self.cut_off_until;
        let now = Now {
            moment: Moment::from_origin(span(self.origin + cluster.now)),
            wall: wall(cluster.now),
        };
        for turn in &mut self.process.turns {
            turn.tick_fence_agent(cluster, &self.node, now);
        }
        if cluster.now < self.frozen_until || !connected {
            return;
        }
        let hears = cluster.now >= self.deaf_until;
        self.process.turns.retain_mut(|turn| {
            turn.renew(cluster, &self.node, hears, now) && turn.work(cluster, &self.node, now)
        });
        self.take_jobs_up(cluster);
        self.admit(cluster, now);
        self.untaint(cluster);
    }

    fn take_jobs_up(&mut self, cluster: &Cluster) {
        for entry in cluster.ledger.value.entries() {
            let offered = entry.executor.as_ref() == Some(&self.node) && entry.claim.is_none();
            if offered && !self.process.turns.iter().any(|turn| turn.uid == entry.uid) {
                let name = format!("{}-{}-{}", self.node, entry.uid, cluster.now);
                self.process.turns.push(Turn {
                    uid: entry.uid.clone(),
                    execution: Execution::new(&self.node, &name),
                    name,
                    claim: None,
                    renewal: None,
                    renew_now: false,
                    order: None,
                    run: None,
                });
            }
        }
    }

    fn admit(&mut self, cluster: &mut Cluster, now: Now) {
        for (read, step) in self.process.steps.drain(..) {
            match step {
                Step::Ledger(ledger) => drop(cluster.write_ledger(read.ledger, ledger)),
                Step::Store(record) => read.edit_job(cluster, |job| job.record = *record),
                Step::Taint(taints) => read.taint(cluster, taints),
                Step::Hold => read.edit_job(cluster, |job| job.has_finalizer = true),
                Step::LetGo => read.edit_job(cluster, |job| job.has_finalizer = false),
            }
        }
        let ledger = &cluster.ledger.value;
        let is_open = |job: &Job| !job.record.phase.is_final() || job.has_finalizer;
        for uid in cluster.histories.keys() {
            let open = cluster.jobs.get(uid).is_some_and(|job| is_open(&job.value));
            if (!open && ledger.entry(uid).is_none())
                || self.process.admission.is_in_hand(ledger, uid, now.moment)
            {
                continue;
            }
            let executors: Vec<String> = (NODES[..TRUSTED].iter())
                .filter(|name| {
                    (cluster.machines[**name].node.as_ref()).is_some_and(|node| {
                        node.value.ready == Some(true) && node.value.taints.mark.is_none()
                    })
                })
                .map(|name| (*name).into())
                .collect();
            let read = Read::new(cluster, uid);
            let case = Case {
                ledger,
                uid,
                job: read.job.as_ref().map(|job| &job.value),
                node: read.node.as_ref().map(|node| &node.value),
                policies: &cluster.policies,
                executors: &executors,
            };
            let step = self.process.admission.next(case, now);
            self.process.steps.extend(step.map(|step| (read, step)));
        }
    }

    fn untaint(&mut self, cluster: &mut Cluster) {
        for (name, version, taints) in self.process.untaints.drain(..) {
            cluster.taint(&name, Some(version), taints);
        }
        for (name, machine) in &cluster.machines {
            let Some(node) =
                (machine.node.as_ref()).filter(|node| Vigil::is_worth_keeping(&node.value))
            else {
                self.process.vigils.remove(name);
                continue;
            };
            let vigil = self.process.vigils.entry(name.clone()).or_default();
            let job_is_active = cluster.ledger.value.against(name).is_some();
            if vigil.node_is_back(&node.value, machine.heartbeat, job_is_active) {
                (self.process.untaints).push((
                    name.clone(),
                    node.version,
                    node.value.taints.cleared(),
                ));
            }
        }
    }
}

impl Turn {
    /// Returns whether the turn goes on.
    fn renew(&mut self, cluster: &mut Cluster, node: &str, hears: bool, now: Now) -> bool {
        if let Some((version, ledger, sent)) = self.renewal.take()
            && cluster.write_ledger(version, ledger)
            && hears
        {
            self.claim
                .get_or_insert(Claim::taken(sent))
                .renew(sent, now.moment);
            cluster.histories.get_mut(&self.uid).unwrap().renewed = true;
            self.renew_now = false;
        }
        let due = self
            .claim
            .is_none_or(|claim| now.moment >= claim.renewed() + RENEW_EVERY);
        if (due || self.renew_now) && self.claim.is_none_or(|claim| claim.holds(now.moment)) {
            let Some(renewed) = cluster.ledger.value.renewed(&self.uid, node, &self.name) else {
                return false;
            };
            self.renewal = Some((cluster.ledger.version, renewed, now.moment));
        }
        true
    }

    /// Returns whether the turn goes on.
    fn work(&mut self, cluster: &mut Cluster, node: &str, now: Now) -> bool {
        let Some(claim) = self.claim else { return true };
        if let Some(run) = &self.run {
            let Some(result) = run.result else {
                return true;
            };
            self.execution
                .ran(result, "what the agent said", wall(run.started), now.moment);
            self.run = None;
        }
        let Some((read, order)) = self.order.take() else {
            let read = Read::new(cluster, &self.uid);
            let order = read.job.as_ref().map_or(Order::Discharge, |job| {
                let view = View {
                    asked_at: now.moment,
                    job: &job.value,
                    node: read.node.as_ref().map(|node| &node.value),
                    heartbeat: cluster.machines[&read.target].heartbeat,
                };
                self.execution.next(view, claim, now)
            });
            self.order = Some((read, order));
            return true;
        };
        if !matches!(order, Order::Store(_)) {
            self.execution.hindered(None);
        }
        match order {
            Order::Store(record) => read.edit_job(cluster, |job| job.record = *record),
            Order::Taint(_) if cluster.refuses_taints => {
                self.execution.hindered(Some("refused".into()));
            }
            Order::Taint(taints) => read.taint(cluster, taints),
            Order::LoadDevice => {
                let rules = DeviceRules {
                    name: "bmc".into(),
                    timeout: span(10 * SECOND),
                    attempts: ATTEMPTS,
                };
                self.execution
                    .loaded(cluster.mistake.clone().map_or(Ok(rules), Err));
            }
            Order::RenewClaim => self.renew_now = true,
            // The runner and the pod deleter look at the claim once more.
            Order::Run { .. } | Order::DeletePods if !claim.holds(now.moment) => return false,
            Order::Run {
                operation,
                timeout,
                cancellable,
            } => {
                cluster.check_agent(&self.uid, node, &self.name, operation);
                self.run = Some(Run {
                    target: read.target,
                    operation,
                    started: cluster.now,
                    timeout,
                    cancellable,
                    result: None,
                });
            }
            Order::DeletePods => {
                cluster.delete_pods(&self.uid, &read.target);
                self.execution.pods_are_gone(now.wall);
            }
            Order::ListVolumes => {
                let attached = cluster.machines[&read.target].attached_for > 0;
                let volumes = Vec::from_iter(attached.then(|| "csi-1".into()));
                self.execution.still_attached(volumes, now.moment);
            }
            Order::Wait(until) if now.moment < until => self.order = Some((read, order)),
            Order::Wait(_) => {}
            Order::Discharge => {
                if let Some(ledger) = cluster.ledger.value.discharged(&self.uid, &self.name) {
                    cluster.write_ledger(cluster.ledger.version, ledger);
                }
                return false;
            }
            Order::Leave => return false,
        }
        true
    }

    /// The guard kills a fence agent at its timeout and at the claim's expiry, even if we are frozen.
    fn tick_fence_agent(&mut self, cluster: &mut Cluster, node: &str, now: Now) {
        let Some(run) = self.run.as_mut().filter(|run| run.result.is_none()) else {
            return;
        };
        let age = cluster.now - run.started;
        let cancelled = cluster
            .jobs
            .get(&self.uid)
            .is_none_or(|job| job.value.cancelled);
        let machine = &cluster.machines[&run.target];
        let (bmc, on) = (machine.bmc, machine.bmc_says_on());
        if !self.claim.unwrap().holds(now.moment) || (run.cancellable && cancelled) {
            run.result = Some(RunResult::Interrupted);
        } else if span(age) >= run.timeout {
            run.result = Some(RunResult::TimedOut);
        } else if bmc == Bmc::Silent {
        } else if age == AGENT_STEP && run.operation == Operation::Status {
            run.result = Some(if on { RunResult::On } else { RunResult::Off });
        } else if age == AGENT_STEP {
            cluster.check_agent(&self.uid, node, &self.name, run.operation);
            cluster
                .histories
                .get_mut(&self.uid)
                .unwrap()
                .commands
                .push(run.operation);
            cluster.commands.push(Command {
                uid: self.uid.clone(),
                claim: self.name.clone(),
                target: run.target.clone(),
                operation: run.operation,
                lands_at: cluster.now + if let Bmc::Late(late) = bmc { late } else { 1 },
            });
        } else if age == 2 * AGENT_STEP && run.operation != Operation::Status {
            run.result = Some(match bmc {
                Bmc::Late(_) => RunResult::Failed,
                _ if on == (run.operation == Operation::On) => RunResult::Done,
                _ => RunResult::Failed,
            });
        }
    }
}
