//! What the seed decides. The scheduler and the cluster decide the rest.

use fastrand::Rng;

use crate::lab::NODES;

/// Its power stays on and its agent is never killed, so that growth has a process to show in.
pub(super) const SPARED: &str = NODES[0];
pub(super) const MORTAL: [&str; 2] = [NODES[1], NODES[2]];

type Node = &'static str;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Release {
    Good,
    /// Good, but undone while the old pod is parked.
    Regretted,
    Crash,
    Hang,
}

/// Numbers are seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// Of the workload on every node.
    RollOut(Release),
    /// Of the workload on the spared node, which gets only releases that it goes back from.
    RollOutSteady(Release),
    /// A workload comes, is signalled, exits, and goes.
    Visit,

    /// Until the node is fenced.
    PowerCut(Node),
    /// Until the node is fenced.
    Unplug(Node),
    /// A job by hand, whose executor is killed or frozen as soon as the power is off.
    LoseExecutorAfterOff(Node),
    /// A job by hand, whose executor is frozen while its fence agent waits for a stuck BMC.
    FreezeExecutor(Node),
    /// A job is deleted while its fence agent waits for a stuck BMC.
    CancelJob(Node),
    /// A job against an unplugged node with a stuck BMC runs into its deadline.
    MissDeadline(Node),
    /// Two nodes are unplugged at once.
    Storm,

    /// Of a node that somebody else may have cordoned.
    Drain {
        node: Node,
        cordoned: bool,
    },
    /// The node is switched off past its estimate, and is still off when the maintenance ends.
    DrainAndOverstay(Node),

    KillAgent(Node),
    FreezeAgent(Node, u64),
    KillShim(Node),
    FillLockDirectory(Node, u64),
    RestartApiServer(u64),
    FreezeApiServer(u64),
    CutOffFromApi(Node, u64),
    SilenceBmc(Node, u64),
    PowerBlip(Node),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Step {
    /// Seconds into the round.
    pub at: u64,
    pub fault: Fault,
}

type Card = fn(&mut Rng) -> Fault;

fn mortal(random: &mut Rng) -> Node {
    MORTAL[random.usize(..MORTAL.len())]
}

fn any(random: &mut Rng) -> Node {
    NODES[random.usize(..NODES.len())]
}

const RELEASES: &[Card] = &[
    |_| Fault::RollOut(Release::Good),
    |_| Fault::RollOut(Release::Good),
    |_| Fault::RollOut(Release::Regretted),
    |_| Fault::RollOut(Release::Crash),
    |_| Fault::RollOut(Release::Hang),
];
const NEIGHBOURS: &[Card] = &[
    |_| Fault::RollOutSteady(Release::Crash),
    |_| Fault::RollOutSteady(Release::Hang),
    |_| Fault::Visit,
];
const FAILURES: &[Card] = &[
    |random| Fault::PowerCut(mortal(random)),
    |random| Fault::Unplug(mortal(random)),
    |random| Fault::LoseExecutorAfterOff(mortal(random)),
    |random| Fault::FreezeExecutor(mortal(random)),
    |random| Fault::CancelJob(mortal(random)),
    |random| Fault::MissDeadline(mortal(random)),
    |_| Fault::Storm,
];
const MAINTENANCES: &[Card] = &[
    |random| Fault::Drain {
        node: any(random),
        cordoned: random.bool(),
    },
    |random| Fault::DrainAndOverstay(mortal(random)),
];
const NUISANCES: &[Card] = &[
    |random| Fault::KillAgent(mortal(random)),
    |random| Fault::KillAgent(mortal(random)),
    |random| Fault::FreezeAgent(SPARED, random.u64(12..25)),
    |random| Fault::KillShim(any(random)),
    |random| Fault::KillShim(any(random)),
    |random| Fault::FillLockDirectory(any(random), random.u64(20..40)),
    |random| Fault::FillLockDirectory(any(random), random.u64(20..40)),
    |random| Fault::RestartApiServer(random.u64(..10)),
    |random| Fault::FreezeApiServer(random.u64(3..20)),
    |random| Fault::CutOffFromApi(any(random), random.u64(5..30)),
    |random| Fault::SilenceBmc(mortal(random), random.u64(10..30)),
    |random| Fault::PowerBlip(mortal(random)),
];
const NUISANCES_IN_A_ROUND: usize = 3;

/// A card comes again only after the others, so a run of a dozen rounds has every kind of fault.
struct Deck {
    all: &'static [Card],
    left: Vec<Card>,
}

impl Deck {
    /// The next card that goes with `round`, if one does.
    fn draw(&mut self, random: &mut Rng, round: &[Step]) -> Option<Fault> {
        if self.left.is_empty() {
            self.left = self.all.to_vec();
            random.shuffle(&mut self.left);
        }
        let mut faults = self.left.iter().map(|card| card(random)).enumerate();
        let (index, fault) =
            faults.find(|(_, fault)| !round.iter().any(|it| fault.spoils(it.fault)))?;
        self.left.remove(index);
        Some(fault)
    }
}

impl Fault {
    /// Whether it would undo an earlier fault of its round, or together with it kill a spared process.
    fn spoils(self, earlier: Self) -> bool {
        use Fault::*;
        matches!(
            (self, earlier),
            // A drained node is no part of a storm.
            (Drain { .. } | DrainAndOverstay(_), Storm)
                | (
                    CutOffFromApi(..),
                    Storm | Unplug(_) | MissDeadline(_) | CutOffFromApi(..)
                )
                | (
                    SilenceBmc(..),
                    FreezeExecutor(_) | CancelJob(_) | MissDeadline(_)
                )
                | (
                    FreezeAgent(..),
                    FreezeAgent(..) | FreezeExecutor(_) | LoseExecutorAfterOff(_)
                )
                | (FillLockDirectory(..), FillLockDirectory(..))
                | (
                    RestartApiServer(_) | FreezeApiServer(_),
                    RestartApiServer(_) | FreezeApiServer(_)
                )
                | (Visit, FillLockDirectory(SPARED, _))
                // Kubernetes deletes the old pod of a node that turns NotReady in mid-rollout.
                | (RollOutSteady(_), RestartApiServer(_) | FreezeApiServer(_) | CutOffFromApi(SPARED, _))
        )
    }
}

/// The rounds, without end.
pub(super) fn rounds(seed: u64) -> impl Iterator<Item = Vec<Step>> {
    let mut random = Rng::with_seed(seed);
    // Each with how many of its cards a round has, and the latest start.
    let mut decks = [
        (FAILURES, 1, 15),
        (RELEASES, 1, 10),
        (MAINTENANCES, 1, 15),
        (NUISANCES, NUISANCES_IN_A_ROUND, 30),
        (NEIGHBOURS, 1, 10),
    ]
    .map(|(all, count, latest)| {
        (
            Deck {
                all,
                left: Vec::new(),
            },
            count,
            latest,
        )
    });
    std::iter::repeat_with(move || {
        let mut round = Vec::new();
        for (deck, count, latest) in &mut decks {
            for _ in 0..*count {
                if let Some(fault) = deck.draw(&mut random, &round) {
                    let at = random.u64(..=*latest);
                    round.push(Step { at, fault });
                }
            }
        }
        round.sort_by_key(|step| step.at);
        round
    })
}

#[cfg(test)]
mod tests {
    use std::{collections::HashSet, mem::discriminant};

    use super::*;

    #[test]
    fn the_seed_decides_the_plan() {
        let plan = |seed| Vec::from_iter(rounds(seed).take(20));
        assert_eq!(plan(1), plan(1));
        assert_ne!(plan(1), plan(2));
    }

    #[test]
    fn a_dozen_rounds_have_every_kind_of_fault() {
        let cards = [RELEASES, NEIGHBOURS, FAILURES, MAINTENANCES, NUISANCES].concat();
        let kind = |card: &Card| discriminant(&card(&mut Rng::with_seed(0)));
        let all: HashSet<_> = cards.iter().map(kind).collect();
        for seed in 0..200 {
            let steps = rounds(seed).take(12).flatten();
            let drawn: HashSet<_> = steps.map(|step| discriminant(&step.fault)).collect();
            assert_eq!(drawn, all, "seed {seed}");
        }
    }
}
