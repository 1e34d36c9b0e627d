//! What a client on the lab notices of a rollout of nginx.

use nodebaton_tests::{
    commands,
    lab::{Lab, NODES, nginx_manifest},
    load::Traffic,
    wait,
};

use crate::{Row, Target};

pub(crate) fn measure() -> Vec<Row> {
    let injected = roll(|manifest| commands::inject(&[], manifest).text());
    let plain = roll(|manifest| manifest);
    let row = |what: &str, unit, value: fn(&Traffic) -> f64, target| Row {
        what: format!("{what} in a rollout of nginx to {} nodes", NODES.len()),
        unit,
        measured: value(&injected),
        baseline: ("a plain rolling update", value(&plain)),
        target,
    };
    vec![
        row(
            "longest client wait",
            "ms",
            |it| it.longest_wait.as_secs_f64() * 1e3,
            Target::AtMostOneIn(20.0),
        ),
        row(
            "refused or lost connections",
            "",
            |it| (it.refused + it.lost) as f64,
            Target::None,
        ),
    ]
}

/// The traffic from the change of the manifest until the last old pod has gone.
fn roll(prepare: fn(String) -> String) -> Traffic {
    let lab = Lab::exclusive();
    let port = lab.unused_port();
    let roll_out = |version| {
        lab.apply(&prepare(nginx_manifest(port, version)));
        lab.kubectl(&["rollout", "status", "daemonset/nginx", "--timeout=4m"]);
        wait::until("the old pods to go", || {
            lab.list(&["pods"]).len() == NODES.len()
        });
    };
    lab.load_nginx();
    roll_out("v1");
    let traffic = lab.under_load(&NODES, port, || roll_out("v2"));
    assert!(
        traffic
            .iter()
            .all(|node| node.answers.keys().eq(["v1", "v2"])),
        "{traffic:?}"
    );
    Traffic::sum(traffic)
}
