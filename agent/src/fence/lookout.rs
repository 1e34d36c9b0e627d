//! What the leader knows of all nodes during its term. It comes from watches, so it says where to
//! look and serves for counting; [`super::vetting`] reads afresh what a decision rests on.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use kube::{
    Api, ResourceExt,
    runtime::watcher::{self, Event},
};
use nodebaton_proto::{
    fence::{
        facts::Now,
        guards::{Census, Climate},
        quorum::Member,
        record::Evidence,
        resources::FencePolicy,
        sentry::Sentry,
    },
    maintenance::slots::Standing,
    time::Moment,
};

use super::{device::locked, duty::Duty, ledger::Books, objects::heartbeat_of, policies};
use crate::{
    clock,
    cluster::{
        self,
        lean_lease::LeanLease,
        nodes::{Labels, NodeSummary, Pace},
        watch::Mirror,
    },
    concurrency::side_by_side,
    daemon::trusted::Term,
};

/// The maintenance duty of a new leader may have an extended estimate to copy into the ledger.
const OVERDUE_AFTER_ELECTION: Duration = Duration::from_secs(10);

pub(super) struct Lookout {
    pub(super) term: Term,
    began: Moment,
    sentry: Mutex<Sentry>,
    has_heard_all: AtomicBool,
    /// When too many nodes were last in trouble, by the name of the policy.
    storms: Mutex<BTreeMap<String, Moment>>,
    /// For the jobs of the fast path that are about to be admitted, by node.
    pub(super) evidence: Mutex<BTreeMap<String, Evidence>>,
}

/// One pass over all nodes.
pub(super) struct Survey {
    /// Those that are not Ready, may be silent, or are being fenced. With their labels, since each
    /// policy goes through them, and a storm may have thousands under a policy for each rack.
    pub(super) troubled: BTreeMap<String, Labels>,
    /// Those of them that are not Drained.
    counted: Vec<(String, Labels)>,
    nodes: usize,
    /// The control plane.
    pub(super) members: Vec<Member>,
}

impl Lookout {
    pub(super) fn new(term: Term) -> Self {
        let predecessor = term.contact.borrow().lapsed_leader.clone();
        Self {
            term,
            began: clock::now(),
            sentry: Mutex::new(Sentry::new(predecessor)),
            has_heard_all: AtomicBool::new(false),
            storms: Mutex::default(),
            evidence: Mutex::default(),
        }
    }

    pub(super) fn sentry(&self) -> MutexGuard<'_, Sentry> {
        locked(&self.sentry)
    }

    /// Whether all Nodes and their Leases have been listed, so that a count means something.
    pub(super) fn sees_all(&self) -> bool {
        self.has_heard_all.load(Ordering::Relaxed) && self.term.nodes.borrow().is_some()
    }

    /// Feeds the sentry, for ever.
    pub(super) async fn keep(&self, duty: &Duty) {
        side_by_side!(self.follow_nodes(), self.follow_leases(duty)).await;
    }

    async fn follow_nodes(&self) {
        let (mut nodes, mut pace) = (self.term.nodes.clone(), Pace::default());
        loop {
            if let Some(nodes) = &*nodes.borrow_and_update() {
                let (mut sentry, now) = (self.sentry(), clock::now());
                sentry.retain(|name| nodes.contains_key(name));
                for (name, node) in nodes {
                    sentry.saw(name, &node.facts, now);
                }
            }
            if pace.changed(&mut nodes).await.is_err() {
                return;
            }
        }
    }

    /// A large cluster renews hundreds of Leases a second, so they are followed only while there is a policy.
    async fn follow_leases(&self, duty: &Duty) {
        let mut policies = duty.policies.watched.clone();
        let any = |all: &Mirror<Arc<FencePolicy>>| all.as_ref().is_some_and(|all| !all.is_empty());
        while policies.wait_for(any).await.is_ok() {
            let leases = Api::<LeanLease>::namespaced(
                duty.context.clients.watches.clone(),
                "kube-node-lease",
            );
            let follow =
                cluster::watch::follow(leases, watcher::Config::default(), |event| match event {
                    Event::Apply(lease) | Event::InitApply(lease) => {
                        let (node, heartbeat) = (lease.name_any(), heartbeat_of(lease.into()));
                        self.sentry().heard(&node, heartbeat, clock::now());
                    }
                    Event::InitDone => self.has_heard_all.store(true, Ordering::Relaxed),
                    Event::Init | Event::Delete(_) => {}
                });
            tokio::select! {
                () = follow => {}
                _ = policies.wait_for(|all| !any(all)) => {}
            }
            self.has_heard_all.store(false, Ordering::Relaxed);
            self.sentry().forget_leases();
            locked(&self.storms).clear();
        }
    }

    pub(super) fn standing(&self, books: &Books, name: &str, uid: &str, now: Now) -> Standing {
        let standing = books.slots.standing(name, uid, now.wall);
        let is_settled = self.began + OVERDUE_AFTER_ELECTION <= now.moment;
        Standing {
            overdue: standing.overdue && is_settled,
            ..standing
        }
    }

    pub(super) fn survey(&self, books: &Books, now: Now) -> Survey {
        let members = self.members(books, now);
        let (nodes, mut sentry) = (self.term.nodes.borrow(), self.sentry());
        let mut survey = Survey {
            troubled: BTreeMap::new(),
            counted: Vec::new(),
            nodes: nodes.as_ref().map_or(0, BTreeMap::len),
            members,
        };
        for (name, node) in nodes.iter().flatten() {
            if is_down(&sentry, name, node, now) || books.ledger.against(name).is_some() {
                survey.troubled.insert(name.clone(), node.labels.clone());
                let is_drained = self.standing(books, name, &node.facts.uid, now).drained;
                if is_drained {
                    sentry.excuse(name, now.moment);
                } else {
                    survey.counted.push((name.clone(), node.labels.clone()));
                    // A maintenance that ended under the last leader counts from this term's start.
                    let has_ended = books.slots.of(name).is_some_and(|slot| slot.drained);
                    if has_ended && sentry.starting_for(name, &node.facts, now).is_none() {
                        sentry.excuse(name, self.began);
                    }
                }
            }
        }
        survey
    }

    /// The control plane, for far less than a [`survey`](Self::survey) takes.
    pub(super) fn members(&self, books: &Books, now: Now) -> Vec<Member> {
        let (nodes, sentry) = (self.term.nodes.borrow(), self.sentry());
        (nodes.iter().flatten())
            .filter(|(_, node)| node.role.is_member())
            .map(|(name, node)| Member {
                name: name.clone(),
                role: node.role,
                live: !is_down(&sentry, name, node, now),
                taken: books.ledger.against(name).is_some() || books.slots.of(name).is_some(),
            })
            .collect()
    }

    pub(super) fn climate(&self, survey: &Survey, policy: &FencePolicy, now: Now) -> Climate {
        let sees_all = self.sees_all();
        let nodes = self.term.nodes.borrow();
        let unhealthy = (survey.counted.iter())
            .filter(|(name, labels)| policies::covers(policy, name, labels))
            .count();
        let all = (nodes.iter().flatten())
            .filter(|(name, node)| policies::covers(policy, name, &node.labels));
        let mut storms = locked(&self.storms);
        let climate = Climate {
            since_storm: storms
                .get(&policy.name_any())
                .map(|it| now.moment.since(*it)),
            covered: Census {
                // One node may always be unhealthy, and counting the others takes a pass over all.
                nodes: if unhealthy > 1 {
                    all.count()
                } else {
                    unhealthy
                },
                unhealthy,
            },
            cluster: Census {
                nodes: survey.nodes,
                unhealthy: survey.counted.len(),
            },
            api_steady_for: match sees_all {
                true => now.moment.since(self.term.contact.borrow().steady_since),
                false => Duration::ZERO,
            },
        };
        if sees_all && climate.check_storm(&policy.spec.rules()).is_err() {
            storms.insert(policy.name_any(), now.moment);
        }
        climate
    }
}

fn is_down(sentry: &Sentry, name: &str, node: &NodeSummary, now: Now) -> bool {
    sentry.is_in_doubt(name, now) || node.facts.taints.mark.is_some()
}
