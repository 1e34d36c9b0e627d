//! Executors that die, lose the API server, or are targets themselves.

use std::time::Duration;

use nix::sys::signal::Signal;
use nodebaton_tests::{
    csi::Csi,
    fencing::{
        Job, LONG, WORKER, Workload, Writer, fence_processes_on, resource, set_up_fencing,
        set_up_unchecked, text, wait_for_taints,
    },
    lab::{AGENT_NAMESPACE, Bmc, Lab, TRUSTED_NODES},
    wait,
};
use serde_json::{Value, json};

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn executors_are_killed_before_the_power_goes() {
    kill_at_each(&["Admitted", "Preparing", "ReadingPower"]);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn executors_are_killed_after_switching_off_and_after_releasing() {
    kill_at_each(&["PoweringOff", "ReleasingPods"]);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn executors_are_killed_while_waiting_and_after_switching_on() {
    kill_at_each(&["AwaitingSilence", "AwaitingDetach", "PoweringOn"]);
}

/// Kills each executor at the worst moment: it has done the step, and not yet stored that.
fn kill_at_each(steps: &[&str]) {
    let lab = Lab::exclusive();
    set_up_unchecked(&lab, json!({}));
    let writer = Writer::start(&lab, WORKER);
    let volume = steps.contains(&"AwaitingDetach").then(|| {
        let volume = Csi::install(&lab).volume(lab.namespace(), "web");
        Workload::start(&lab, "web", WORKER, Workload::with_claim("web"));
        volume.hold_detach();
        volume
    });
    let gate = Gate::install(&lab);
    let job = gate.create_job(steps[0]);

    let mut killed = String::new();
    for (index, step) in steps.iter().enumerate() {
        job.reaches(step);
        if *step == "AwaitingDetach" {
            volume.as_ref().unwrap().release_detach();
        }
        let executor = gate.wait_for_refusal(&job, step);
        assert_ne!(executor, killed, "no other executor took the job over");
        lab.signal_agent(executor, Signal::SIGKILL);
        killed = executor.into();
        gate.hold_at(steps.get(index + 1).unwrap_or(&"nothing"));
    }

    let status = job.ends("Succeeded", "Fenced");
    assert_ne!(status["executor"], killed);
    writer.moves_without_overlap();
    wait_for_taints(&lab, WORKER, &[]);
    assert_eq!(lab.bmc_record(WORKER), ["off", "on"]);
    // The BMC records only changes, so it would not show a second command.
    assert_eq!(runs(&status, "off").len(), 1, "{status:#}");
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn an_executor_that_loses_the_api_server_stops_before_another_begins() {
    let lab = Lab::exclusive();
    // While the BMC ignores an off, its agent waits for longer than a takeover takes.
    let parameters = json!({"ip": "10.77.0.1", "lanplus": "1", "cipher": "3", "power_wait": "0", "power_timeout": "60"});
    set_up_unchecked(&lab, json!({"timeout": "5m", "parameters": parameters}));
    let writer = Writer::start(&lab, WORKER);
    lab.unplug(WORKER);
    lab.bmc(WORKER, Bmc::Stuck);

    let job = Job::create(&lab, WORKER, json!({}));
    let first = job.reaches("PoweringOff");
    let isolated = text(&first["executor"]);
    wait::until("its fence agent to run", || {
        !fence_processes_on(&lab, isolated).is_empty()
    });
    lab.cut_off_from_api(isolated);
    // The node looks dead to the cluster, and is not.
    writer.goes_on_writing();

    wait::until("its fence agent to be killed", || {
        let is_taken_over = job.status()["executor"] != isolated;
        let left = fence_processes_on(&lab, isolated);
        assert!(
            left.is_empty() || !is_taken_over,
            "after the takeover: {left:?}"
        );
        left.is_empty()
    });
    lab.bmc(WORKER, Bmc::Ok);
    let status = job.ends("Succeeded", "Fenced");
    assert_ne!(status["executor"], isolated);
    writer.moves_without_overlap();

    lab.plug(isolated);
    lab.plug(WORKER);
    wait_for_taints(&lab, WORKER, &[]);
    lab.wait_for_agent(isolated);
    wait::throughout(Duration::from_secs(3), "the first executor rests", || {
        job.status() == status && lab.bmc_record(WORKER) == ["off", "on"]
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn two_nodes_that_are_ordered_to_fence_each_other_take_turns() {
    let lab = Lab::exclusive();
    set_up_fencing(&lab, json!({}));
    let orders = TRUSTED_NODES.map(|node| resource("FenceJob", node, json!({})));
    lab.apply(&json!({"apiVersion": "v1", "kind": "List", "items": orders}).to_string());

    let jobs = TRUSTED_NODES.map(|node| Job::named(&lab, node));
    let [first, second] = wait::for_value_within(2 * LONG, "both jobs to end", || {
        let statuses = jobs.each_ref().map(Job::status);
        let have_ended = statuses.iter().all(|it| it["finishedAt"].is_string());
        have_ended.then_some(statuses)
    });
    for (status, other) in [(&first, &second), (&second, &first)] {
        assert_eq!(status["phase"], "Succeeded", "{status:#}");
        assert_eq!(status["executor"], other["nodeName"]);
        assert_eq!(lab.bmc_record(text(&status["nodeName"])), ["off", "on"]);
    }
    // If both had begun, the quicker would have cut the other short, with the same switches.
    let precedes =
        |one: &Value, other: &Value| text(&one["finishedAt"]) < text(&other["startedAt"]);
    assert!(
        precedes(&first, &second) || precedes(&second, &first),
        "they overlapped: {first:#} {second:#}"
    );
    let switches = lab.power_history();
    let states = Vec::from_iter(switches.iter().map(|(_, state)| state));
    assert_eq!(states, ["off", "on", "off", "on"], "{switches:?}");
}

fn runs<'a>(status: &'a Value, action: &str) -> Vec<&'a Value> {
    let attempts = status["attempts"].as_array().unwrap().iter();
    attempts.filter(|run| run["action"] == action).collect()
}

/// Has the API server refuse the write that would take the job past the step in its annotation.
struct Gate<'a>(&'a Lab);

impl<'a> Gate<'a> {
    const ANNOTATION: &'static str = "test.example/hold-at";

    fn install(lab: &'a Lab) -> Self {
        lab.apply(include_str!("gate.yaml"));
        let gate = Self(lab);
        wait::until("the gate to be in force", || {
            let answer = lab.try_apply_dry(&Self::job("canary", "admission").to_string());
            answer.is_err_and(|error| error.contains("held at admission"))
        });
        gate
    }

    fn job(name: &str, step: &str) -> Value {
        let mut job = resource("FenceJob", name, json!({"deadline": "10m"}));
        job["metadata"]["annotations"] = json!({Self::ANNOTATION: step});
        job
    }

    fn create_job(&self, step: &str) -> Job<'a> {
        self.0.apply(&Self::job(WORKER, step).to_string());
        Job::named(self.0, WORKER)
    }

    fn hold_at(&self, step: &str) {
        self.0.patch(
            &["fencejob", WORKER, "-n", AGENT_NAMESPACE],
            &json!({"metadata": {"annotations": {Self::ANNOTATION: step}}}),
        );
    }

    /// Returns the node whose agent was refused.
    fn wait_for_refusal(&self, job: &Job<'_>, step: &str) -> &'static str {
        let (status, refusal) = (job.status(), format!("held at {step}"));
        let tells = |line: &str| line.contains(text(&status["id"])) && line.contains(&refusal);
        wait::for_value_within(LONG, &format!("the executor to finish {step}"), || {
            (TRUSTED_NODES.into_iter()).find(|node| self.0.agent_logs(node).lines().any(tells))
        })
    }
}

impl Drop for Gate<'_> {
    fn drop(&mut self) {
        let kinds = "validatingadmissionpolicybindings,validatingadmissionpolicies";
        let _ = self.0.try_kubectl(&["delete", kinds, "fence-gate"]);
    }
}
