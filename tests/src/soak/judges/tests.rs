//! Each judge passes a made-up history that is in order, and fails it after one change.

use serde_json::{Value, json};

use super::{CONVERGENCE, judge};
use crate::{
    fencing::OUT_OF_SERVICE,
    soak::{
        history::{Act, Change, Check, History, Process, Switch, Time, act, role},
        stage::{CORDONED, FOREIGN_TAINT, TAINTED},
    },
};

const NODE: &str = "node-3";
const END: Time = 1000.0;

/// Its resource versions are its times.
struct Story(History);

impl Story {
    /// The node runs throughout, or but for this span.
    fn new(off: Option<(Time, Time)>) -> Self {
        let mut story = Self(History {
            now: END,
            ..History::default()
        });
        story
            .process(NODE, role::MACHINE, 0.0, off.map_or(END, |it| it.0))
            .boot = "first".into();
        if let Some((_, on)) = off {
            story.process(NODE, role::MACHINE, on, END);
        }
        story
    }

    fn process(
        &mut self,
        node: &str,
        role: &str,
        first_seen: Time,
        last_seen: Time,
    ) -> &mut Process {
        self.0.processes.push(Process {
            node: node.into(),
            role: role.into(),
            first_seen,
            last_seen,
            gone: (last_seen < END).then_some(last_seen + 0.5),
            ..Process::default()
        });
        self.0.processes.last_mut().unwrap()
    }

    fn life(&mut self, duty: &str, pod: &str, version: &str, span: (Time, Time), ending: &str) {
        for (at, event) in [(span.0, "start"), (span.1, ending)] {
            let line = format!("{at} {event} {} {duty} {NODE} {pod} {version}", span.0);
            self.0.hear(&line).unwrap();
        }
    }

    fn daemon(&mut self, pod: &str, version: &str, span: (Time, Time), ending: &str) {
        self.life("rolling@node-3", pod, version, span, ending);
    }

    fn change(&mut self, kind: &str, at: Time, uid: &str, mut object: Value) -> &mut Change {
        let name = uid.split('/').next();
        (object["metadata"]["uid"], object["metadata"]["name"]) = (json!(uid), json!(name));
        self.0.changes.push(Change {
            kind: kind.into(),
            at,
            earliest: at as u64,
            latest: at as u64,
            deleted: false,
            object,
        });
        self.0.changes.last_mut().unwrap()
    }

    fn pod(&mut self, at: Time, uid: &str, version: &str, ready: bool) -> &mut Change {
        let pod = json!({
            "metadata": {"labels": {"app": "rolling", "version": version}},
            "spec": {"nodeName": NODE},
            "status": {"containerStatuses": [{"ready": ready, "restartCount": 0}]},
        });
        self.change("pods", at, uid, pod)
    }

    fn writer(&mut self, at: Time, uid: &str, node: &str, is_evicted: bool) -> &mut Change {
        let mut conditions = vec![json!({"type": "Ready", "status": "True"})];
        conditions.extend(is_evicted.then(
            || json!({"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}),
        ));
        let pod = json!({"metadata": {"labels": {"app": "writer"}}, "spec": {"nodeName": node}, "status": {"conditions": conditions}});
        self.change("pods", at, uid, pod)
    }

    fn job(&mut self, name: &str, span: (Time, Time), claims: &[&str]) {
        let made = jiff::Timestamp::from_second(span.0 as i64).unwrap();
        let job = |status| json!({"metadata": {"creationTimestamp": made}, "spec": {"nodeName": NODE}, "status": status});
        for (index, claim) in claims.iter().enumerate() {
            let status = json!({"phase": "Running", "claim": claim, "executor": claim});
            self.change("fencejobs", span.0 + index as Time, name, job(status));
        }
        self.change(
            "fencejobs",
            span.1,
            name,
            job(json!({"finishedAt": "then"})),
        );
    }

    fn switch_off(&mut self, at: Time) {
        let (node, on) = (NODE.into(), false);
        self.0.switches.push(Switch { node, at, on });
    }

    fn act(&mut self, what: &str, node: &str, start: Time, end: Time) {
        let (what, node) = (what.into(), node.into());
        self.0.acts.push(Act {
            what,
            node,
            start,
            end,
        });
    }

    fn find(&mut self, kind: &str, at: Time) -> &mut Change {
        let mut changes = self.0.changes.iter_mut();
        changes.find(|it| it.kind == kind && it.at == at).unwrap()
    }

    fn violated(&mut self) -> Vec<(&'static str, String)> {
        self.0.changes.sort_by_key(|it| it.latest);
        let verdicts = judge(&self.0).into_iter();
        let each = verdicts.flat_map(|it| {
            it.violations
                .into_iter()
                .map(move |words| (it.invariant, words))
        });
        each.collect()
    }
}

type Flaw = (&'static str, &'static str, fn(&mut Story));

#[track_caller]
fn assert_judged(story: fn() -> Story, exercised: &[&str], flaws: &[Flaw]) {
    let mut sound = story();
    assert_eq!(sound.violated(), []);
    let verdicts = judge(&sound.0).into_iter();
    let counted = Vec::from_iter(
        verdicts
            .filter(|it| it.exercised > 0)
            .map(|it| it.invariant),
    );
    assert_eq!(counted, exercised);
    assert_eq!(History::from_json(&sound.0.to_json()).unwrap(), sound.0);
    for (invariant, words, spoil) in flaws {
        let mut flawed = story();
        spoil(&mut flawed);
        let found = flawed.violated();
        let is_found = found
            .iter()
            .any(|it| it.0 == *invariant && it.1.contains(words));
        assert!(is_found, "no {invariant} with {words:?} in {found:?}");
    }
}

#[test]
fn a_run_in_which_nothing_happened_exercises_nothing() {
    assert_judged(|| Story::new(None), &[], &[]);
}

fn a_rollback() -> Story {
    let mut story = Story::new(None);
    story.pod(10.0, "old", "good-0", true);
    story.pod(100.0, "new", "hang-1", false);
    story.daemon("old", "good-0", (10.0, 105.0), "stop");
    story.daemon("new", "hang-1", (106.0, 111.0), "stop");
    story.daemon("old", "good-0", (112.0, END), "tick");
    story.pod(130.0, "new", "hang-1", false).deleted = true;
    story.process(NODE, role::AGENT, 5.0, 300.0);
    story.act(act::KILL_AGENT, NODE, 300.0, 301.0);
    story
}

#[test]
fn hand_offs_are_judged() {
    assert_judged(
        a_rollback,
        &["H1", "H2", "H3", "H4", "H5"],
        &[
            ("H1", "still wrote", |it| it.0.lives[0].last = 106.5),
            ("H1", "the kernel says", |it| {
                it.0.lives[1].overlapped = true
            }),
            ("H2", "came nothing", |it| it.0.lives.truncate(2)),
            ("H2", "was parked", |it| it.0.lives[2].pod = "new".into()),
            ("H2", "had failed before", |it| {
                (it.0.lives[2].last, it.0.lives[2].ending) = (120.0, "stop".into());
                it.daemon("new", "hang-1", (121.0, 126.0), "stop");
            }),
            ("H3", "turned unready", |it| {
                _ = it.pod(108.0, "old", "good-0", false)
            }),
            ("H3", "never listened", |it| {
                _ = it.pod(108.0, "new", "hang-1", true)
            }),
            ("H3", "was restarted", |it| {
                let pod = &mut it.pod(115.0, "new", "hang-1", false).object;
                pod["status"]["containerStatuses"][0]["restartCount"] = json!(1);
            }),
            ("H4", "turned unready", |it| {
                _ = it.pod(305.0, "old", "good-0", false)
            }),
            ("H4", "for no reason", |it| it.0.lives[2].last = 302.0),
            ("H5", "was let hang", |it| {
                (it.0.lives[1].last, it.0.lives[2].start) = (200.0, 201.0)
            }),
            (CONVERGENCE, "ended by itself", |it| it.0.acts.clear()),
        ],
    );
}

#[test]
fn a_power_cut_or_a_killed_shim_explains_an_ending() {
    let mut cut = Story::new(Some((500.0, 520.0)));
    let mut killed = Story::new(None);
    killed.act(act::KILL_SHIM, NODE, 499.0, 501.0);
    for story in [&mut cut, &mut killed] {
        story.pod(10.0, "old", "good-0", true);
        story.daemon("old", "good-0", (10.0, 500.0), "tick");
        story.pod(530.0, "old", "good-0", false);
        story.daemon("old", "good-0", (531.0, END), "tick");
        assert_eq!(story.violated(), []);
    }
}

fn fences() -> Story {
    let mut story = Story::new(Some((150.0, 170.0)));
    let node =
        |taints| json!({"spec": {"taints": taints}, "status": {"nodeInfo": {"bootID": "first"}}});
    story.change("nodes", 1.0, NODE, node(json!([])));
    story.life("w", "w/1", "writer", (10.0, 150.0), "tick");
    story.job("taken-over", (100.0, 175.0), &["node-1", "node-2"]);
    story
        .process("node-1", role::FENCE_AGENT, 105.0, 118.0)
        .command = "fence_ipmilan".into();
    story.act(act::FREEZE_EXECUTOR, "node-1", 110.0, 145.0);
    story.switch_off(150.0);
    story.change("nodes", 160.0, NODE, node(json!([{"key": OUT_OF_SERVICE}])));
    story.writer(161.0, "w/1", NODE, false).deleted = true;
    story.life("w", "w/2", "writer", (165.0, END), "tick");
    story.job("cancelled", (300.0, 320.0), &["node-1"]);
    story.process("node-1", role::FENCE_AGENT, 305.0, 311.0);
    story.act(act::END_JOB, "node-1", 310.0, 311.0);
    story.act(act::STORM, "", 290.0, 330.0);
    story
}

#[test]
fn fences_are_judged() {
    assert_judged(
        fences,
        &["F1", "F2", "F3", "F4", "F5", "F6"],
        &[
            ("F1", "went on", |it| it.0.processes[0].last_seen = 161.0),
            ("F1", "after its pod had gone", |it| {
                it.0.lives[0].last = 162.0
            }),
            ("F1", "still wrote", |it| it.0.lives[1].start = 149.0),
            ("F2", "with no job", |it| it.switch_off(250.0)),
            ("F2", "its own job", |it| {
                it.job("own", (400.0, 410.0), &[NODE])
            }),
            ("F2", "ran beside", |it| {
                it.job("second", (120.0, 130.0), &["node-1"])
            }),
            ("F2", "its own BMC", |it| {
                it.process(NODE, role::FENCE_AGENT, 20.0, 20.0).command =
                    "ipmitool -p 6233 chassis power off".into();
            }),
            ("F2", "freeze the executor", |it| {
                it.0.processes[2].last_seen = 144.0
            }),
            ("F3", "end a running job", |it| {
                it.0.processes[3].last_seen = 360.0
            }),
            ("F3", "its timeout", |it| {
                _ = it.process("node-2", role::FENCE_AGENT, 500.0, 700.0)
            }),
            ("F4", "off again", |it| it.switch_off(172.0)),
            ("F5", "in a log", |it| {
                let (invariant, fault) = ("F5".into(), Some("in a log".into()));
                it.0.checks.push(Check { invariant, fault });
            }),
            ("F6", "two of three", |it| {
                let job = &mut it.find("fencejobs", 300.0).object;
                job["metadata"]["annotations"]["nodebaton.io/trigger"] = json!("Unhealthy");
            }),
        ],
    );
}

fn a_maintenance() -> Story {
    let mut story = Story::new(Some((150.0, 250.0)));
    let node = |cordoned: bool, overdue: Option<bool>| {
        let report = overdue
            .map(|it| json!({"expectedEnd": "1970-01-01T00:03:00Z", "overdue": it}).to_string());
        let annotations = json!({"nodebaton.io/maintenance": report, TAINTED: "true", CORDONED: cordoned.then_some("true")});
        json!({"metadata": {"annotations": annotations}, "spec": {"unschedulable": cordoned, "taints": [{"key": FOREIGN_TAINT}]}})
    };
    let ledger =
        |nodes: Value| json!({"data": {"maintenance": json!({"nodes": nodes}).to_string()}});
    let maintenance = |phase| json!({"spec": {"nodeName": NODE}, "status": {"phase": phase, "startedAt": "then"}});
    story.change("nodes", 1.0, NODE, node(false, None));
    story.change(
        "configmaps",
        100.0,
        "nodebaton-ledger",
        ledger(json!([{"node": NODE}])),
    );
    story.change("nodemaintenances", 101.0, "m", maintenance("Draining"));
    story.change("nodes", 102.0, NODE, node(true, Some(false)));
    for (at, name) in [(110.0, "a"), (120.0, "b")] {
        story.writer(at - 100.0, &format!("{name}/1"), NODE, false);
        story.writer(at, &format!("{name}/1"), NODE, true);
        story
            .writer(at + 2.0, &format!("{name}/1"), NODE, true)
            .deleted = true;
        story.writer(at + 5.0, &format!("{name}/2"), "node-2", false);
    }
    story.change("nodemaintenances", 130.0, "m", maintenance("Drained"));
    story.change("nodes", 181.0, NODE, node(true, Some(true)));
    story.act(act::END_MAINTENANCE, NODE, 199.0, 201.0);
    story
        .change("nodemaintenances", 200.0, "m", maintenance("Drained"))
        .deleted = true;
    story.change("nodes", 202.0, NODE, node(true, None));
    story.change("configmaps", 270.0, "nodebaton-ledger", ledger(json!([])));
    story
}

fn shift(story: &mut Story, kind: &str, from: Time, to: Time) {
    let change = story.find(kind, from);
    (change.at, change.earliest, change.latest) = (to, to as u64, to as u64);
}

#[test]
fn maintenances_are_judged() {
    assert_judged(
        a_maintenance,
        &["M1", "M2", "M3", "M4"],
        &[
            ("M1", "no estimate", |it| shift(it, "nodes", 102.0, 111.0)),
            ("M1", "was overdue", |it| shift(it, "nodes", 181.0, 179.0)),
            ("M2", "still away", |it| shift(it, "pods", 115.0, 121.0)),
            ("M2", "nobody drains", |it| {
                _ = it.writer(116.0, "a/2", "node-2", true)
            }),
            ("M2", "past its budget", |it| {
                it.writer(140.0, "a/2", "node-2", false).deleted = true
            }),
            ("M2", "said Drained", |it| {
                shift(it, "nodemaintenances", 130.0, 121.0)
            }),
            ("M3", CORDONED, |it| {
                it.find("nodes", 202.0).object["spec"]["unschedulable"] = json!(false)
            }),
            ("M3", TAINTED, |it| {
                it.find("nodes", 202.0).object["spec"]["taints"] = json!([])
            }),
            ("M4", "while it was off", |it| {
                shift(it, "configmaps", 270.0, 240.0)
            }),
            ("M4", "in mid-maintenance", |it| {
                shift(it, "configmaps", 270.0, 190.0)
            }),
        ],
    );
}

#[test]
fn a_change_that_the_watch_missed_may_have_come_in_time() {
    let mut story = a_maintenance();
    shift(&mut story, "nodes", 102.0, 111.0);
    story.find("nodes", 111.0).earliest = 100;
    assert_eq!(story.violated(), []);
}
