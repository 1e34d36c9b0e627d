//! How long a bridge forwards nothing while ovsdb-server and ovs-vswitchd are replaced.

use std::time::Duration;

use nodebaton_tests::{
    lab::Lab,
    ovs::{self, Example, OVS_IMAGE, Probes, RULES_PORT, Switch},
};

use crate::{Row, Target, quantile};

const NODE: &str = "node-1";
const RULES: u16 = 10_000;
const ROUNDS: usize = 5;
/// The lab's processes may neither lock memory nor raise their priority. The example does neither.
const OVS_CTL_OPTIONS: &str = "--no-mlockall --ovsdb-server-priority=0 --ovs-vswitchd-priority=0 \
    --no-monitor --no-record-hostname --system-id=bench";

struct Results {
    outage_millis: f64,
    lost_probes: f64,
    lost_rules: f64,
}

pub(crate) fn measure() -> Vec<Row> {
    let (ours, ovs_ctl, plain) = (with_nodebaton(), with_ovs_ctl(), with_rolling_update());
    let outage = format!("time without forwarding in an upgrade with {RULES} rules, median");
    let row = |what: &str, unit, value: fn(&Results) -> f64, (rival, results), target| Row {
        what: what.into(),
        unit,
        measured: value(&ours),
        baseline: (rival, value(results)),
        target,
    };
    let (ovs_ctl, plain) = (
        ("ovs-ctl restart", &ovs_ctl),
        ("a plain rolling update", &plain),
    );
    let lost_rules = "rules lost in all rounds, the last of which has a metered rule";
    vec![
        row(
            &outage,
            "ms",
            |it| it.outage_millis,
            ovs_ctl,
            Target::AtMostOneIn(2.0),
        ),
        row(&outage, "ms", |it| it.outage_millis, plain, Target::None),
        row(
            "lost probes, median",
            "",
            |it| it.lost_probes,
            ovs_ctl,
            Target::None,
        ),
        row(
            lost_rules,
            "",
            |it| it.lost_rules,
            ovs_ctl,
            Target::AtMost(0.0),
        ),
    ]
}

fn with_nodebaton() -> Results {
    let lab = Lab::exclusive();
    let switch = Switch::on(&lab, NODE);
    ovs::load_image(&lab);
    let mut example = Example::new(&lab, NODE);
    example.remove_ovn();
    let release = |round| {
        example.release(&format!("v{round}"), &[]);
        example.await_only(&format!("v{round}"));
    };
    rounds(&switch, release)
}

fn with_ovs_ctl() -> Results {
    /// Nothing else would stop daemons that are in no pod.
    struct Daemons<'a>(&'a Switch<'a>);
    impl Drop for Daemons<'_> {
        fn drop(&mut self) {
            let _ = self.0.try_run(&ovs_ctl("stop"));
        }
    }
    // The node shares the host's /etc, but not its /var/lib.
    fn ovs_ctl(verb: &str) -> String {
        format!(
            "mkdir -p /var/lib/openvswitch; export OVS_SYSCONFDIR=/var/lib TMPDIR=/run/openvswitch
            /usr/share/openvswitch/scripts/ovs-ctl {verb} {OVS_CTL_OPTIONS}"
        )
    }

    let lab = Lab::exclusive();
    let switch = Switch::on(&lab, NODE);
    let daemons = Daemons(&switch);
    rounds(&switch, |round| {
        (daemons.0).run(&ovs_ctl(if round == 0 { "start" } else { "restart" }));
    })
}

fn with_rolling_update() -> Results {
    let lab = Lab::exclusive();
    let switch = Switch::on(&lab, NODE);
    let manifest = include_str!("ovs-plain.yaml")
        .replace("@NODE@", NODE)
        .replace("@IMAGE@", OVS_IMAGE)
        .replace("@OPTIONS@", OVS_CTL_OPTIONS);
    rounds(&switch, |round| {
        lab.apply(&manifest.replace(
            "env:\n",
            &format!("env:\n            - {{name: V, value: v{round}}}\n"),
        ));
        lab.wait_for_rollout(&["daemonset/plain"]);
    })
}

/// Round 0 of `replace` starts the daemons, and each later one replaces both.
fn rounds(switch: &Switch<'_>, replace: impl Fn(usize)) -> Results {
    replace(0);
    let (left, right) = switch.add_bridge("secure", RULES);
    let mut lost_rules = 0;
    let mut checked = |work: &mut dyn FnMut()| {
        let (daemons, tables) = (daemons(switch), switch.tables());
        work();
        let (new_daemons, new_tables) = (self::daemons(switch), switch.tables());
        assert!(daemons.iter().all(|it| !new_daemons.contains(it)));
        let is_lost =
            |it: &&String| it.contains("actions=") && new_tables.binary_search(it).is_err();
        lost_rules += tables.iter().filter(is_lost).count();
    };
    let probes = Probes::start(&left, &right, RULES_PORT, Duration::from_millis(1));
    let mut outages = Vec::new();
    for round in 1..=ROUNDS {
        checked(&mut || outages.push(probes.outage_during(|| replace(round))));
    }
    eprintln!("  rounds: {outages:?}");
    // It is not timed, since the baselines never forward again.
    switch.run(
        "ovs-ofctl -O OpenFlow15 add-meter br0 meter=1,pktps,band=type=drop,rate=100
        ovs-ofctl -O OpenFlow15 add-flow br0 table=3,actions=meter:1,output:left",
    );
    checked(&mut || replace(ROUNDS + 1));
    let median = |value: fn(&ovs::Outage) -> f64| {
        quantile(&mut Vec::from_iter(outages.iter().map(value)), 0.5)
    };
    Results {
        outage_millis: median(|it| it.total.as_secs_f64() * 1e3),
        lost_probes: median(|it| it.lost as f64),
        lost_rules: lost_rules as f64,
    }
}

fn daemons(switch: &Switch<'_>) -> Vec<u32> {
    let daemons = [
        switch.processes("ovsdb-server"),
        switch.processes("ovs-vswitchd"),
    ]
    .concat();
    assert_eq!(daemons.len(), 2);
    daemons
}
