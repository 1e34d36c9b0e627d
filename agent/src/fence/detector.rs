//! Automatic fencing. The leader keeps looking through what it has watched, and holds an inquiry
//! into each suspect node that no guard is known to protect.

mod aftercare;
mod bulletin;
mod inquiry;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use kube::ResourceExt;
use nodebaton_proto::{
    fence::{
        facts::Now,
        guards::{EXCLUDE_LABEL, Obstacle, Situation, Target, Trigger},
        record::Reason,
        resources::FencePolicy,
        sentry::Suspicion,
    },
    time::Moment,
};
use tokio::sync::watch;

pub(super) use self::bulletin::Metrics;
use self::bulletin::{Bulletin, Notice};
use super::{
    duty::Duty,
    ledger::Books,
    lookout::{Lookout, Survey},
    objects::now,
    policies,
    trouble::Trouble,
};
use crate::{clock, concurrency::side_by_side};

/// Between looks while a node is in trouble.
const SHORTEST_REST: Duration = Duration::from_millis(500);
/// With none in trouble, the leader rests until a renewal can have been missed. This bounds how late
/// it sees a new policy, or a node that says that it is not Ready.
const LONGEST_REST: Duration = Duration::from_secs(2);
/// Each may run fence agents.
const MOST_INQUIRIES: usize = 4;
/// The pause after an inquiry doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// A node under suspicion.
#[derive(Default)]
struct Suspect {
    was_due: bool,
    is_being_heard: bool,
    inquiries: u32,
    next_inquiry: Moment,
    /// What the last inquiry ran into.
    obstacle: Option<Obstacle>,
}

struct Detector<'a> {
    duty: &'a Duty,
    lookout: &'a Lookout,
    suspects: BTreeMap<String, Suspect>,
    /// Whether the last look saw every node that may be fenced automatically, and none in trouble.
    is_calm: bool,
}

pub(super) async fn run(duty: &Duty, lookout: &Lookout) {
    let (bulletin, posted) = watch::channel(Bulletin::new());
    let mut detector = Detector {
        duty,
        lookout,
        suspects: BTreeMap::new(),
        is_calm: false,
    };
    side_by_side!(
        detector.watch(bulletin),
        bulletin::publish(duty, &duty.automatic, posted),
        aftercare::welcome_back(duty, lookout),
        aftercare::keep_quorum(duty, lookout),
    )
    .await;
}

impl Detector<'_> {
    async fn watch(&mut self, bulletin: watch::Sender<Bulletin>) {
        let (duty, lookout) = (self.duty, self.lookout);
        let mut inquiries = FuturesUnordered::new();
        let mut next_look = clock::now();
        loop {
            tokio::select! {
                () = clock::sleep_until(Some(next_look)) => {}
                Some((name, found)) = inquiries.next() => {
                    self.conclude(name, found);
                    continue;
                }
            }
            let now = now();
            let (news, mut ready) = self.look(now);
            next_look = now.moment + self.rest(now.moment);
            bulletin.send_if_modified(|old| {
                let is_news = *old != news;
                *old = news;
                is_news
            });
            // Those that have been asked about least go first, so that none starves.
            ready.sort_by_key(|name| self.suspects[name].inquiries);
            for name in ready.into_iter().take(MOST_INQUIRIES - inquiries.len()) {
                self.suspects
                    .entry(name.clone())
                    .or_default()
                    .is_being_heard = true;
                inquiries.push(async move {
                    let found = inquiry::hold(duty, lookout, &name).await;
                    (name, found)
                });
            }
        }
    }

    fn rest(&self, now: Moment) -> Duration {
        match self.is_calm {
            true => (self.lookout.sentry().calm_for(now)).clamp(SHORTEST_REST, LONGEST_REST),
            false => SHORTEST_REST,
        }
    }

    fn conclude(&mut self, name: String, found: Result<Option<Obstacle>, Trouble>) {
        if let Err(error) = &found {
            tracing::warn!(node = name, %error, "cannot decide whether to fence a node; retrying");
        }
        let suspect = self.suspects.entry(name).or_default();
        let pause = Duration::from_secs(1 << suspect.inquiries.min(8)).min(LONGEST_PAUSE);
        suspect.is_being_heard = false;
        suspect.inquiries = suspect.inquiries.saturating_add(1);
        suspect.next_inquiry = clock::now() + pause;
        suspect.obstacle = match found {
            Ok(obstacle) => obstacle,
            Err(error @ Trouble::Ledger(_)) => Some((Reason::LedgerUnreadable, error.to_string())),
            Err(_) => suspect.obstacle.take(),
        };
    }

    /// What to report, and the nodes that are ready for an inquiry.
    fn look(&mut self, now: Now) -> (Bulletin, Vec<String>) {
        let (policies, books) = (self.duty.policies.cached(), self.duty.books());
        let (mut bulletin, mut ready) = (Bulletin::new(), Vec::new());
        let mut earlier = std::mem::take(&mut self.suspects);
        let mut survey: Option<Survey> = None;
        for policy in policies.iter().filter(|_| self.lookout.sees_all()) {
            let rules = policy.spec.rules();
            let notice = bulletin
                .entry(policy.name_any())
                .or_insert(Notice::new(policy));
            let Some(automatic) = &rules.automatic else {
                continue;
            };
            let survey = &*survey.get_or_insert_with(|| self.lookout.survey(&books, now));
            let climate = self.lookout.climate(survey, policy, now);
            notice.stopped = rules
                .check_pause()
                .and_then(|()| climate.check(&rules))
                .err();
            let covered = (survey.troubled.iter())
                .filter(|(name, labels)| policies::covers(policy, name, labels));
            for (name, _) in covered {
                let suspicion = self.lookout.sentry().suspicion(name, automatic, now);
                let Some((suspicion, target)) = suspicion
                    .and_then(|it| Some((it, self.target(name, &books, now)?)))
                    .filter(|_| !has_open_job(self.duty, name))
                else {
                    continue;
                };
                let situation = Situation {
                    policy_uid: notice.policy_uid.clone(),
                    rules: rules.clone(),
                    trigger: Trigger::Unhealthy,
                    overridden: false,
                    target,
                    climate: climate.clone(),
                    members: survey.members.clone(),
                    queued: queued(self.duty, &books),
                    detaching: self.duty.detaching(),
                };
                let mut suspect = earlier.remove(name).unwrap_or_default();
                if std::mem::replace(&mut suspect.was_due, suspicion.is_due) != suspicion.is_due {
                    suspect.next_inquiry = now.moment;
                }
                match self.foreseen(&policies, situation, suspicion, &books, now) {
                    Err(obstacle) => {
                        // Once the guard gives way, no time is to be lost.
                        (suspect.inquiries, suspect.next_inquiry) = (0, now.moment);
                        suspect.obstacle = Some(obstacle);
                    }
                    Ok(()) if suspect.is_being_heard || now.moment < suspect.next_inquiry => {}
                    Ok(()) => ready.push(name.clone()),
                }
                notice
                    .held
                    .extend((suspect.obstacle.clone()).map(|it| (name.clone(), it)));
                self.suspects.insert(name.clone(), suspect);
            }
        }
        self.is_calm = (policies.is_empty() || self.lookout.sees_all())
            && survey.is_none_or(|it| it.troubled.is_empty());
        self.suspects.extend(
            earlier
                .into_iter()
                .filter(|(_, suspect)| suspect.is_being_heard),
        );
        (bulletin, ready)
    }

    fn target(&self, name: &str, books: &Books, now: Now) -> Option<Target> {
        let nodes = self.lookout.term.nodes.borrow();
        let node = nodes.as_ref()?.get(name)?;
        Some(Target {
            name: name.into(),
            node: node.facts.clone(),
            cordoned: node.cordoned,
            excluded: node.labels.get(EXCLUDE_LABEL) == Some("true"),
            lease_holder: None,
            standing: self.lookout.standing(books, name, &node.facts.uid, now),
            starting_for: self.lookout.sentry().starting_for(name, &node.facts, now),
        })
    }

    /// What would stop an inquiry, so that a thousand nodes in a storm cost no request.
    fn foreseen(
        &self,
        policies: &[Arc<FencePolicy>],
        situation: Situation,
        suspicion: Suspicion,
        books: &Books,
        now: Now,
    ) -> Result<(), Obstacle> {
        let (nodes, name) = (self.lookout.term.nodes.borrow(), &situation.target.name);
        let node = nodes.as_ref().and_then(|nodes| nodes.get(name));
        policies::covering(policies, name, |key| node?.labels.get(key))?;
        situation
            .choose(suspicion, &books.ledger, now.wall)
            .map(drop)
    }
}

fn has_open_job(duty: &Duty, node: &str) -> bool {
    (duty.jobs.borrow().as_ref()).is_none_or(|jobs| jobs.values().any(|job| job.node == node))
}

/// Jobs that wait only for their turn count against the limit, so that no more pile up behind them.
fn queued(duty: &Duty, books: &Books) -> usize {
    let jobs = duty.jobs.borrow();
    let waiting = (jobs.iter().flatten()).filter(|(_, job)| books.ledger.entry(&job.uid).is_none());
    let turn = [
        Reason::Unknown,
        Reason::ConcurrencyLimit,
        Reason::NoExecutor,
    ];
    waiting
        .filter(|(_, job)| turn.contains(&job.reason))
        .count()
}
