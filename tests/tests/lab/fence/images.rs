//! Devices that run in a Job, with a fence agent that only a custom image has.

mod agents;

use nix::sys::signal::Signal;
use nodebaton_tests::{
    commands::feed,
    fencing::{
        Job, LONG, WORKER, Workload, apply_secret, fence_past_slow_writes, fence_processes_on,
        leader_and_follower, policy, resource, set_up_fencing, text, wait_for_taints,
    },
    lab::{AGENT_NAMESPACE, Lab, TRUSTED_NODES},
    programs, wait,
};
use serde_json::{Value, json};

use super::levels::pdu::{self, Pdu};

const IMAGE: &str = "localhost/fence-acme:1";
const ABSENT_IMAGE: &str = "localhost/absent:1";
const ACCOUNT: &str = "nodebaton-fence-job";
const CALL: &str = "nodebaton.io/call";
const REPLY: &str = "nodebaton.io/reply";

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_new_leader_adopts_a_job_and_fences_through_it_and_a_late_job_does_nothing() {
    let lab = Lab::exclusive();
    allow_images(&lab);
    apply_logins(&lab);
    Pdu::serve(&lab, |pdu| {
        apply_levels(&lab, &[acme(pdu, "acme", json!({"timeout": "5m"}))]);
        let (leader, follower) = leader_and_follower(&lab);
        let web = Workload::start(&lab, "web", WORKER, json!({}));
        pdu.stall(true);
        let fence = Job::create(&lab, WORKER, json!({"deadline": "10m"}));
        let pod = wait_for_session(&lab);
        let name = text(&pod["metadata"]["name"]);
        assert_eq!(pod["spec"]["nodeName"], leader);
        let runner = text(&pod["spec"]["initContainers"][0]["image"]);
        assert!(runner.contains("/nodebaton-fence:"), "{runner}");
        assert_eq!(fence.status()["executor"], leader);
        let [job] = &jobs(&lab)[..] else {
            panic!("{:#?}", jobs(&lab))
        };
        assert!(!json!([job, pod]).to_string().contains(pdu::PASSWORD));
        let late = start_late_copy(&lab, job);
        assert_rights_are_narrow(&lab, job);

        lab.signal_agent(leader, Signal::SIGSTOP);
        wait::until("the fence agent to die with the claim", || {
            let log = lab.kubectl(&["logs", name, "-c", "fence", "-n", AGENT_NAMESPACE]);
            log.contains("status was stopped because the claim expired")
        });
        let refusal = wait::for_value_within(LONG, "the late Job's answer", || {
            let job = lab.get(&["job", late, "-n", AGENT_NAMESPACE]);
            let reply = job["metadata"]["annotations"][REPLY].as_str()?.to_owned();
            Some(serde_json::from_str::<Value>(&reply).unwrap()["answer"].take())
                .filter(|answer| !answer.is_null())
        });
        assert_eq!(pdu.changes(), [""; 0], "{refusal}");
        assert!(refusal.to_string().contains("no executor stands behind"));
        let taken = fence.status_when("a takeover", |status| status["executor"] == follower);
        let log_of = |node| {
            let log = lab.agent_logs(node);
            log[log.find(text(&taken["id"])).unwrap_or(log.len())..].to_owned()
        };
        wait::until("the adoption", || {
            log_of(follower).contains("adopted a Job")
        });
        // The woken executor must leave alone the Job that is no longer its own.
        lab.signal_agent(leader, Signal::SIGCONT);
        wait::until("the old executor to notice", || {
            log_of(leader).contains("lost the claim")
        });
        pdu.stall(false);

        fence.ends("Succeeded", "Fenced");
        assert_eq!(
            pdu.changes(),
            ["node-3-a off", "node-3-b off", "node-3-a on", "node-3-b on"]
        );
        let log = log_of(follower);
        assert!(!log.contains("made a Job"), "{log}");
        wait::until("the executor to remove its Job", || {
            jobs(&lab).iter().all(|job| job["metadata"]["name"] == late)
        });
        web.moves();
        wait_for_taints(&lab, WORKER, &[]);
        // No agent knows of the late one.
        wait_until_nothing_is_left(&lab);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_slow_webhook_on_jobs_delays_a_fence_through_one_without_failing_it() {
    let lab = Lab::exclusive();
    allow_images(&lab);
    apply_logins(&lab);
    Pdu::serve(&lab, |pdu| {
        apply_levels(&lab, &[acme(pdu, "acme", json!({}))]);
        fence_past_slow_writes(&lab, "jobs");
        assert_eq!(pdu.changes(), ["node-3-a off", "node-3-b off"]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_job_that_is_refused_cannot_start_hangs_or_is_cancelled_leaves_nothing() {
    let lab = Lab::exclusive();
    set_up_fencing(&lab, json!({}));
    apply_logins(&lab);
    Pdu::serve(&lab, |pdu| {
        let device = |name, changes| acme(pdu, name, changes);
        // A second level that fails at once shows that it was tried, and costs no boot.
        let fails_with = |changes, words: &str| {
            let last = json!({"name": "last", "agent": "fence_absent"});
            apply_levels(&lab, &[device("acme", changes), last]);
            let fence = Job::create(&lab, WORKER, json!({}));
            let status = fence.ends("Failed", "InvalidDevice");
            assert_eq!(status["level"], 1);
            assert_attempt(&status, "acme", "NotStarted", words);
            fence.delete();
        };
        fails_with(json!({}), "runOn.image is off in the chart");
        for place in [
            json!(null),
            json!({"image": IMAGE}),
            json!({"executor": "site-a"}),
        ] {
            let fabric = json!({"agent": "fence_ifmib", "runOn": place});
            fails_with(fabric, "the machine runs on");
        }
        for (account, verb) in [("nodebaton-trusted", "create"), (ACCOUNT, "list")] {
            let question = ["auth", "can-i", verb, "jobs", &acting_as(account)];
            let answer = lab.try_kubectl(&[&question[..], &["-n", AGENT_NAMESPACE]].concat());
            assert_eq!(answer, Err(String::new()), "{account}");
        }

        allow_images(&lab);
        let check = |device: Value, rows: &[(&str, &str)]| {
            apply_levels(&lab, &[device]);
            let mut check = lab.client(programs::nodebaton().get_program());
            let table = feed(check.args(["fence", "check", "-n", AGENT_NAMESPACE]), "").stdout;
            for (node, words) in rows {
                let is_row = |row: &str| row.trim_start().starts_with(node) && row.contains(words);
                assert!(table.lines().any(is_row), "{node}: {table}");
            }
        };
        let amt = json!({"name": "amt", "agent": "fence_amt", "secretName": "acme-new",
            "nodes": {WORKER: {"parameters": {"ip": "127.0.0.1"}}}});
        check(amt, &[(WORKER, "without the program /usr/bin/amttool")]);
        // Only node-1 is left for the checks, and it must not run its own.
        lab.kubectl(&["cordon", "node-2"]);
        let mut both = device("acme", json!({}));
        both["nodes"]["node-1"] = json!({});
        check(both, &[("node-1", "cannot be scheduled"), (WORKER, " On ")]);
        lab.kubectl(&["cordon", "node-1"]);
        fails_with(json!({}), "its Job cannot be scheduled: 0/3 nodes");
        lab.kubectl(&["uncordon", "node-1", "node-2"]);

        let gate = |gates| {
            let patch = json!({"template": {"spec": {"schedulingGates": gates}}});
            lab.patch(&["podtemplate", ACCOUNT, "-n", AGENT_NAMESPACE], &patch);
        };
        gate(json!([{"name": "test.example/late"}]));
        let hasty = device("acme", json!({"timeout": "1s"}));
        check(hasty, &[(WORKER, "its Job did not start in time")]);
        gate(Value::Null);
        wait_until_nothing_is_left(&lab);

        apply_levels(&lab, &[device("acme", json!({"timeout": "10m"}))]);
        pdu.stall(true);
        let fence = Job::create(&lab, WORKER, json!({}));
        wait_for_session(&lab);
        let job = jobs(&lab).remove(0);
        fence.delete();
        assert_no_fence_agent_runs(&lab);
        wait_until_nothing_is_left(&lab);
        replaces_a_job_that_does_not_answer(&lab, &job);
        pdu.stall(false);

        let mut hung = device("hung", json!({"timeout": "30s"}));
        hung["parameters"]["hang"] = json!("off");
        let bmc = policy("rack", json!({}))["spec"]["levels"][0]["devices"][0].take();
        let unlisted = device(
            "unlisted",
            json!({"runOn": {"image": "localhost/fence-acme"}}),
        );
        let absent = device("absent", json!({"runOn": {"image": ABSENT_IMAGE}}));
        let mut wrong = device("wrong", json!({}));
        wrong["nodes"][WORKER]["parameters"] = json!({"username": "nobody"});
        apply_levels(&lab, &[unlisted, absent, hung, wrong, bmc]);
        let fence = Job::create(&lab, WORKER, json!({"action": "PowerOff"}));
        let runs = |node| {
            fence_processes_on(&lab, node)
                .join(" ")
                .contains("fence_acme_child")
        };
        let node = wait::for_value_within(LONG, "the fence agent to hang", || {
            let pod = pods(&lab)
                .into_iter()
                .find(|pod| pod["status"]["phase"] == "Running")?;
            TRUSTED_NODES
                .into_iter()
                .find(|node| pod["spec"]["nodeName"] == *node && runs(node))
        });
        let stuck = jobs(&lab)[0]["metadata"]["uid"].take();
        let status = fence.status_when("the timeout", |status| {
            let mut attempts = status["attempts"].as_array().unwrap().iter();
            attempts.any(|run| run["action"] == "off" && run["result"].is_string())
        });
        assert!(!runs(node));
        assert!(jobs(&lab).iter().all(|job| job["metadata"]["uid"] != stuck));
        assert_attempt(
            &status,
            "unlisted",
            "NotStarted",
            "does not allow the image",
        );
        assert_attempt(
            &status,
            "absent",
            "NotStarted",
            "cannot pull the image localhost/absent:1",
        );
        assert_attempt(&status, "hung", "TimedOut", "");
        let status = fence.ends("Succeeded", "Fenced");
        assert_attempt(&status, "wrong", "Failed", "refused with the password");
        assert!(!status.to_string().contains(pdu::PASSWORD), "{status:#}");
        assert_eq!(lab.bmc_record(WORKER), ["off"]);
        assert_eq!(pdu.changes(), [""; 0]);
        wait_until_nothing_is_left(&lab);
    });
}

/// As after the executor's node has died with its Job.
fn replaces_a_job_that_does_not_answer(lab: &Lab, job: &Value) {
    let mut dead = copy_of(job, text(&job["metadata"]["name"]), json!({}));
    dead["spec"]["template"]["spec"]["schedulingGates"] = json!([{"name": "test.example/dead"}]);
    lab.apply(&dead.to_string());
    let dead = jobs(lab).remove(0);
    let fence = Job::create(lab, WORKER, json!({}));
    wait_for_session(lab);
    assert!((jobs(lab).iter()).all(|it| it["metadata"]["uid"] != dead["metadata"]["uid"]));
    let status = fence.status();
    let mut attempts = status["attempts"].as_array().into_iter().flatten();
    assert!(attempts.all(|run| run["result"].is_null()), "{status:#}");
    fence.delete();
    wait_until_nothing_is_left(lab);
}

fn allow_images(lab: &Lab) {
    let agent = programs::repository().join("tests/tests/lab/fence/images/fence_acme");
    lab.load(IMAGE, &[&agent]);
    lab.upgrade_chart(&[&format!(
        "--set=fence.jobs.images={{{IMAGE},{ABSENT_IMAGE}}}"
    )]);
}

/// The node's Secret overrides the shared one.
fn apply_logins(lab: &Lab) {
    apply_secret(
        lab,
        "acme",
        json!({"username": pdu::USER, "password": "old"}),
    );
    apply_secret(
        lab,
        "acme-new",
        json!({"password": format!("{}\r\n", pdu::PASSWORD)}),
    );
}

/// The keys of `changes` replace the device's.
fn acme(pdu: &Pdu<'_>, name: &str, changes: Value) -> Value {
    let mut device = json!({
        "name": name,
        "agent": "fence_acme",
        "runOn": {"image": IMAGE},
        "attempts": 1,
        "secretName": "acme",
        "parameters": {"ip": pdu::ADDRESS, "ipport": pdu.port.to_string(), "plug": "{{.NodeName}}"},
        "nodes": {WORKER: {"secretName": "acme-new"}},
    });
    (device.as_object_mut().unwrap()).extend(changes.as_object().unwrap().clone());
    device
}

/// A level for each device.
fn apply_levels(lab: &Lab, devices: &[Value]) {
    let levels = Vec::from_iter(devices.iter().map(|device| json!({"devices": [device]})));
    let spec = json!({"levels": levels, "checks": {"enabled": false}});
    lab.apply(&resource("FencePolicy", "rack", spec).to_string());
}

fn jobs(lab: &Lab) -> Vec<Value> {
    lab.list(&["jobs", "-n", AGENT_NAMESPACE])
}

fn pods(lab: &Lab) -> Vec<Value> {
    let selector = format!("--selector=app.kubernetes.io/name={ACCOUNT}");
    lab.list(&["pods", "-n", AGENT_NAMESPACE, &selector])
}

/// Returns the pod whose fence agent is talking to the PDU.
fn wait_for_session(lab: &Lab) -> Value {
    wait::for_value_within(LONG, "a fence agent to call the PDU", || {
        let pod = pods(lab).pop()?;
        let processes = lab.processes(pod["spec"]["nodeName"].as_str()?);
        (processes.iter().any(|(_, it)| it.starts_with("nc "))).then_some(pod)
    })
}

/// The Job as anybody might make it again, with this spec and these annotations.
fn copy_of(job: &Value, name: &str, annotations: Value) -> Value {
    let mut spec = job["spec"].clone();
    spec["selector"].take();
    spec["template"]["metadata"]["labels"] = json!({"app.kubernetes.io/name": ACCOUNT});
    let metadata = json!({"name": name, "namespace": AGENT_NAMESPACE, "annotations": annotations});
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})
}

/// A Job whose pod finds an order to switch off, and a grant, that its executor left behind.
fn start_late_copy(lab: &Lab, job: &Value) -> &'static str {
    let mut call: Value =
        serde_json::from_str(text(&job["metadata"]["annotations"][CALL])).unwrap();
    assert!(call["grant"].is_object(), "{call}");
    call["order"]["action"] = json!("off");
    lab.apply(&copy_of(job, "late", json!({CALL: call.to_string()})).to_string());
    "late"
}

fn acting_as(account: &str) -> String {
    format!("--as=system:serviceaccount:{AGENT_NAMESPACE}:{account}")
}

fn assert_rights_are_narrow(lab: &Lab, job: &Value) {
    let create = |pointer: &str, value| {
        let mut copy = copy_of(job, "other", json!({}));
        *copy["spec"]["template"]["spec"]
            .pointer_mut(pointer)
            .unwrap() = value;
        let mut kubectl = lab.client("kubectl");
        kubectl.args([
            "create",
            "--dry-run=server",
            "-f",
            "-",
            &acting_as("nodebaton-trusted"),
        ]);
        feed(&mut kubectl, copy.to_string())
    };
    create("/containers/0/image", json!(IMAGE)).text();
    create("/containers/0/image", json!("localhost/busybox:lab"))
        .assert_failed(&["not in the chart's value"]);
    create("/serviceAccountName", json!("default")).assert_failed(&["only Jobs that run as"]);
    create(
        "/volumes/0",
        json!({"name": "runner", "hostPath": {"path": "/srv"}}),
    )
    .assert_failed(&["gets no privilege"]);
    for (key, words) in [
        (CALL, "only the annotation"),
        (REPLY, "only for its own Job"),
    ] {
        let patch = json!({"metadata": {"annotations": {key: "{}"}}}).to_string();
        let name = text(&job["metadata"]["name"]);
        let mut kubectl = lab.client("kubectl");
        kubectl.args([
            "patch",
            "job",
            name,
            "-n",
            AGENT_NAMESPACE,
            "--dry-run=server",
            "-p",
            &patch,
        ]);
        kubectl.arg(acting_as(ACCOUNT));
        feed(&mut kubectl, "").assert_failed(&[words]);
    }
}

#[track_caller]
fn assert_attempt(status: &Value, device: &str, result: &str, words: &str) {
    let fits = |run: &Value| {
        run["device"] == device && run["result"] == result && text(&run["message"]).contains(words)
    };
    let mut attempts = status["attempts"].as_array().unwrap().iter();
    assert!(attempts.any(fits), "{words}: {status:#}");
}

#[track_caller]
fn assert_no_fence_agent_runs(lab: &Lab) {
    for node in TRUSTED_NODES {
        let left = fence_processes_on(lab, node).join("\n");
        assert!(!left.contains("fence_acme"), "{left}");
    }
}

#[track_caller]
fn wait_until_nothing_is_left(lab: &Lab) {
    wait::for_value_within(LONG, "the Jobs and their pods to go", || {
        (pods(lab).is_empty() && jobs(lab).is_empty()).then_some(())
    });
    assert_no_fence_agent_runs(lab);
}
