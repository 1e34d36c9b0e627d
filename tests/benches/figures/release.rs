//! From the order to fence a hung node until its pods run elsewhere.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use nodebaton_tests::{
    csi::Csi,
    fencing::{Job, LONG, OUT_OF_SERVICE, WORKER, Workload, set_up_fencing},
    lab::{Lab, has_condition},
    wait,
};
use serde_json::json;

use crate::{
    Row, Target,
    outage::{RUNS, median, seconds_until_moved, sleep_until_phase},
};

/// How often Kubernetes' pod collector runs, on which the taint alone depends.
const COLLECTOR_PERIOD: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    FenceJob,
    TaintAlone,
    DeletionAlone,
}

pub(crate) fn measure() -> Vec<Row> {
    let epoch = Instant::now();
    let medians = |way| {
        let (plain, with_volume): (Vec<_>, Vec<_>) =
            (0..RUNS).map(|run| recover(way, epoch, run)).unzip();
        let with_volume: Option<_> = with_volume.into_iter().collect();
        (
            median(&format!("{way:?}"), plain),
            with_volume.map(|runs| median(&format!("{way:?} with a volume"), runs)),
        )
    };
    let [ours, taint, deletion] = [Way::FenceJob, Way::TaintAlone, Way::DeletionAlone].map(medians);
    let row = |pod: &str, measured, baseline, target| Row {
        what: format!("order to {pod} running elsewhere, median"),
        unit: "s",
        measured,
        baseline,
        target,
    };
    let tainting = "power-off and the out-of-service taint";
    vec![
        row("pod", ours.0, (tainting, taint.0), Target::AtMostOneIn(5.0)),
        row(
            "pod with a volume",
            ours.1.unwrap(),
            (tainting, taint.1.unwrap()),
            Target::None,
        ),
        row(
            "pod",
            ours.0,
            ("power-off and deleting the pods", deletion.0),
            Target::None,
        ),
    ]
}

/// The times of a pod without a volume and, if this way frees volumes, of one with.
fn recover(way: Way, epoch: Instant, run: u32) -> (f64, Option<f64>) {
    let lab = Lab::exclusive();
    set_up_fencing(&lab, json!({}));
    let plain = Workload::start(&lab, "plain", WORKER, json!({}));
    let with_volume = (way != Way::DeletionAlone).then(|| {
        Csi::install(&lab).volume(lab.namespace(), "data");
        Workload::start(&lab, "data", WORKER, Workload::with_claim("data"))
    });
    lab.unplug(WORKER);
    wait::for_value_within(LONG, "the node controller to notice", || {
        (!has_condition(&lab.get(&["node", WORKER]), "Ready")).then_some(())
    });
    if way == Way::TaintAlone {
        sleep_until_phase(epoch, COLLECTOR_PERIOD, run);
    }

    let start = Instant::now();
    match way {
        Way::FenceJob => drop(Job::create(&lab, WORKER, json!({}))),
        Way::TaintAlone => {
            power_off(&lab);
            let taint = format!("{OUT_OF_SERVICE}=nodeshutdown:NoExecute");
            lab.kubectl(&["taint", "node", WORKER, &taint]);
        }
        Way::DeletionAlone => {
            power_off(&lab);
            lab.kubectl(&["delete", "pod", &plain.pod, "--force", "--wait=false"]);
        }
    }
    std::thread::scope(|scope| {
        let other =
            (with_volume.as_ref()).map(|pod| scope.spawn(|| seconds_until_moved(pod, start)));
        let seconds = seconds_until_moved(&plain, start);
        (seconds, other.map(|other| other.join().unwrap()))
    })
}

/// With the fence agent and the parameters that the policy has.
fn power_off(lab: &Lab) {
    let arguments = "--ip=10.77.0.1 --ipport=6233 --username=admin --password=secret --lanplus --cipher=3 \
        --power-wait=0 --action=off";
    let mut agent = Command::new("fence_ipmilan");
    agent.args(arguments.split(' '));
    let output = lab.in_network(|| agent.output().unwrap());
    assert!(output.status.success(), "{output:?}");
}
