//! Hand-offs in which a unit has to wait for one that it needs.

use std::time::Duration;

use fastrand::Rng;
use nodebaton_proto::handoff::format::Phase;

use crate::world::{Container, Event, Release, World};

fn unit(pod: usize, name: &'static str, needs: Option<&'static str>) -> Container {
    Container {
        needs,
        ..Container::new(pod, name, Release::Good)
    }
}

fn play(world: World, events: &[Event]) -> World {
    events.iter().fold(world, |world, event| {
        let world = world.after(*event).unwrap().run();
        assert_eq!(world.judge(), Ok(()));
        world
    })
}

fn node(containers: Vec<Container>) -> World {
    let empty = World {
        containers,
        ..World::default()
    };
    play(empty, &[Event::StartAgent, Event::CreatePod])
}

fn serving(world: &World) -> String {
    let serving = (world.shims())
        .filter(|(_, shim)| shim.member.record().phase == Phase::Holding)
        .map(|(it, _)| format!("{} {}", it.pod, it.unit));
    Vec::from_iter(serving).join(", ")
}

const UNITS: [&str; 3] = ["a", "b", "c"];

/// Every pod in which each unit needs at most one other, without a cycle.
fn every_pod(number: usize, overlaps: bool) -> impl Iterator<Item = [Container; 3]> {
    // The index past the last unit stands for no need.
    let choices = (0..64_usize).map(|choice| [choice % 4, choice / 4 % 4, choice / 16]);
    let ends = |needs: &[usize; 3], from| (0..3).try_fold(from, |at, _| needs.get(at).copied());
    choices
        .filter(move |needs| (0..3).all(|from| ends(needs, from).is_none_or(|at| at == 3)))
        .map(move |needs| {
            [0, 1, 2].map(|index| Container {
                overlaps,
                ..unit(number, UNITS[index], UNITS.get(needs[index]).copied())
            })
        })
}

/// Takes the steps that `may_happen`, in a random order, until none is left.
fn shuffle_through(mut world: World, random: &mut Rng, may_happen: fn(&Event) -> bool) -> World {
    loop {
        let mut events = Vec::from_iter(world.steps().filter(may_happen));
        random.shuffle(&mut events);
        match events.into_iter().find_map(|event| world.after(event)) {
            Some(next) => world = next,
            None => return world,
        }
        assert_eq!(world.judge(), Ok(()));
    }
}

/// Lets `hand_over` act on each pair of pods, from the creation of the second, which must then serve.
fn for_every_change_of_needs(hand_over: impl Fn(World, &mut Rng) -> World) {
    assert_eq!(every_pod(0, false).count(), 16);
    let mut random = Rng::with_seed(7);
    for overlaps in [false, true] {
        for old in every_pod(0, overlaps) {
            for new in every_pod(1, overlaps) {
                let needs = Vec::from_iter(old.iter().chain(&new).map(|it| it.needs));
                let world = node([old.clone(), new].concat());
                let world = hand_over(world.after(Event::CreatePod).unwrap(), &mut random);
                let state = world.describe();
                assert_eq!(serving(&world), "1 a, 1 b, 1 c", "{needs:?} {state}");
            }
        }
    }
}

#[test]
fn a_release_may_change_the_needs_in_any_way() {
    for_every_change_of_needs(|world, random| shuffle_through(world, random, |_| true));
}

/// The pause comes when every shim has acted, and no daemon has yet.
fn pause_midway(world: World, random: &mut Rng) -> World {
    let begun = shuffle_through(world, random, |it| !matches!(it, Event::Process(_)));
    let paused = begun.after(Event::SetPause(true)).unwrap();
    shuffle_through(paused.after(Event::Agent).unwrap(), random, |_| true)
}

#[test]
fn a_pause_while_the_first_daemon_stops_leaves_no_unit_behind() {
    for_every_change_of_needs(pause_midway);
}

#[test]
fn dependants_serve_on_and_a_new_pod_waits_while_a_dead_holders_processes_live() {
    let pod = |number| {
        [
            unit(number, "db", None),
            unit(number, "switch", Some("db")),
            unit(number, "controller", Some("switch")),
        ]
    };
    let an_hour = Event::Pass(Duration::from_secs(3600));
    let waiting = play(
        node([pod(0), pod(1)].concat()),
        &[Event::KillShim(0), Event::CreatePod, an_hour],
    );
    assert_eq!(serving(&waiting), "0 switch, 0 controller");
    let done = play(waiting, &[Event::StraysEnd]);
    assert_eq!(serving(&done), "1 db, 1 switch, 1 controller");
}

#[test]
fn a_unit_that_an_earlier_release_dropped_counts_as_new() {
    let first = node(vec![
        unit(0, "db", None),
        unit(0, "cache", None),
        unit(0, "app", None),
        unit(1, "db", None),
        unit(1, "app", None),
        unit(2, "db", None),
        unit(2, "cache", Some("db")),
        unit(2, "app", Some("cache")),
    ]);
    let second = play(first, &[Event::CreatePod, Event::DeletePod(0)]);
    let third = second.after(Event::CreatePod).unwrap();
    let done = pause_midway(third, &mut Rng::with_seed(7));
    assert_eq!(serving(&done), "2 db, 2 cache, 2 app");
}
