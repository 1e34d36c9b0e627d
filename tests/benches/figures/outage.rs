//! What the figures of fencing share: timing a pod's return, and spreading runs over a period.

use std::{
    thread,
    time::{Duration, Instant},
};

use nodebaton_tests::{
    fencing::{LONG, Workload},
    lab::has_condition,
};

/// Medians are of this many runs.
pub(crate) const RUNS: u32 = 5;

const LOOK_EVERY: Duration = Duration::from_millis(25);

/// The seconds from `start` until the workload's next pod is Ready, which is on another node.
pub(crate) fn seconds_until_moved(workload: &Workload<'_>, start: Instant) -> f64 {
    let mut placed = None;
    loop {
        let pod = workload.current_pod();
        if pod["metadata"]["uid"] != workload.first_uid && pod["spec"]["nodeName"].is_string() {
            placed.get_or_insert_with(|| start.elapsed());
        }
        if pod["metadata"]["uid"] != workload.first_uid && has_condition(&pod, "Ready") {
            assert_ne!(pod["spec"]["nodeName"], workload.first_node);
            let (name, ready) = (&workload.pod, start.elapsed());
            println!(
                "    {name} had a node after {:.2?}, and was Ready after {ready:.2?}",
                placed.unwrap()
            );
            return ready.as_secs_f64();
        }
        assert!(start.elapsed() < LONG, "the pod did not move: {pod:#}");
        thread::sleep(LOOK_EVERY);
    }
}

/// Sleeps until the middle of the `run`th of [`RUNS`] equal parts of a period that began at `epoch`.
/// A few moments that are spread evenly give the median of a random one far better than a few random ones.
pub(crate) fn sleep_until_phase(epoch: Instant, period: Duration, run: u32) {
    let mut moment = epoch + period * (2 * run + 1) / (2 * RUNS);
    while moment < Instant::now() {
        moment += period;
    }
    thread::sleep(moment.saturating_duration_since(Instant::now()));
}

/// Prints the runs, so that a reader sees their spread.
pub(crate) fn median(what: &str, mut seconds: Vec<f64>) -> f64 {
    println!("  runs, {what}: {seconds:.2?} s");
    crate::quantile(&mut seconds, 0.5)
}
