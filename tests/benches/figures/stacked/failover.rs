//! From a host going off until its pods are deleted, when it takes connections with it.

use std::{thread, time::Instant};

use nodebaton_tests::{
    fencing::Workload,
    lab::{ApiClient, Lab, has_condition},
};
use serde_json::json;

use super::{
    FENCE_LIMIT, apply_correct_policy, leader, pin_to_leader, recover, remove, runs_elsewhere,
    seconds_until, sleep_until_lease_phase, stall, successor, wait_until_armed,
};
use crate::{
    Row, Target,
    outage::{RUNS, median},
};

const PAIRS: u32 = 3;

/// A random phase from the `run`th of `runs` equal parts of the period, so that a few runs cover all of it.
fn phase(run: u32, runs: u32) -> f64 {
    (f64::from(run) + fastrand::f64()) / f64::from(runs)
}

pub(crate) fn measure() -> Vec<Row> {
    let lab = Lab::exclusive();
    apply_correct_policy(&lab);
    let (mut deleted, mut running, mut noticed) = (Vec::new(), Vec::new(), f64::NAN);
    for run in 0..RUNS {
        let host = pin_to_leader(&lab);
        let workload = Workload::start(&lab, &format!("web{run}"), host, json!({}));
        let phase = phase(run, RUNS);
        sleep_until_lease_phase(&lab, host, phase);
        assert_eq!(leader(&lab), host, "the leader changed before the cut");

        let start = Instant::now();
        lab.power_off(host);
        let until = |holds: &dyn Fn() -> bool| seconds_until(start, FENCE_LIMIT, holds);
        let is_noticed =
            || (lab.try_get(&["node", host])).is_some_and(|node| !has_condition(&node, "Ready"));
        thread::scope(|scope| {
            // It takes a minute, so it is timed only in the run with the median phase.
            let baseline = (run == RUNS / 2).then(|| scope.spawn(|| until(&is_noticed)));
            let gone = until(&|| successor(&lab, &workload).is_some());
            let ready = until(&|| runs_elsewhere(&lab, &workload));
            println!("    {host} at phase {phase:.2}: deleted {gone:.2} s, running {ready:.2} s");
            deleted.push(gone);
            running.push(ready);
            noticed = baseline.map_or(noticed, |it| it.join().unwrap());
        });
        recover(&lab);
        remove(&lab, &workload);
    }
    let row = |what: &str, runs, target| Row {
        what: format!("host of the leader and the API server off to its {what}, median"),
        unit: "s",
        measured: median(what, runs),
        baseline: ("Kubernetes, to mark the node NotReady", noticed),
        target,
    };
    vec![
        row("pod deleted", deleted, Target::AtMost(20.0)),
        row("pod running elsewhere", running, Target::None),
    ]
}

pub(crate) fn measure_silent_connections() -> Vec<Row> {
    let lab = Lab::exclusive();
    apply_correct_policy(&lab);
    let (mut plain, mut silent) = (Vec::new(), Vec::new());
    for pair in 0..PAIRS {
        // Both runs of a pair have the same phase, which would otherwise make up to 10 s of difference.
        let phase = phase(pair, PAIRS);
        plain.push(lose_worker(&lab, &format!("plain{pair}"), phase, &[]));
        let trusted = lab.trusted_nodes();
        silent.push(lose_worker(&lab, &format!("silent{pair}"), phase, trusted));
    }
    let added = Vec::from_iter(
        silent
            .iter()
            .zip(&plain)
            .map(|(with, without)| with - without),
    );
    let baseline = (
        "with working connections",
        median("working connections", plain),
    );
    vec![
        Row {
            what: "worker off to its pod deleted, with silent connections, median".into(),
            unit: "s",
            measured: median("silent connections", silent),
            baseline,
            target: Target::None,
        },
        Row {
            what: "the time that silent connections add, median of the pairs".into(),
            unit: "s",
            measured: median("added", added),
            baseline,
            target: Target::AtMost(8.0),
        },
    ]
}

/// The seconds until the worker's pod is deleted. The agents on `stalled` lose their connections with it.
fn lose_worker(lab: &Lab, name: &str, phase: f64, stalled: &[&str]) -> f64 {
    let worker = lab.workers()[0];
    let workload = Workload::start(lab, name, worker, json!({}));
    wait_until_armed(lab);
    sleep_until_lease_phase(lab, worker, phase);

    let start = Instant::now();
    lab.power_off(worker);
    stall(lab, stalled, ApiClient::Agent);
    let cut = start.elapsed();
    let gone = seconds_until(start, FENCE_LIMIT, || successor(lab, &workload).is_some());
    println!("    {name} at phase {phase:.2}: faults in place {cut:.2?}, deleted {gone:.2} s");

    stalled.iter().for_each(|node| lab.plug(node));
    remove(lab, &workload);
    recover(lab);
    gone
}
