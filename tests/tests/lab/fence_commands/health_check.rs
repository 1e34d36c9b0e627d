//! Node Health Check's side of the contract, replayed call by call as its ServiceAccount.

use std::{fs, time::Duration};

use nodebaton_tests::{
    commands::{Run, feed},
    fencing::{
        FENCING, Job, WORKER, Workload, fence_taints, resource, set_up_fencing, text,
        wait_for_taints,
    },
    lab::{AGENT_NAMESPACE, Bmc, Lab},
    programs, wait,
};
use serde_json::{Value, json};

use super::{Installed, history};

const OWN_OBJECTS: &[&str] = &[
    "crd/nodehealthchecks.remediation.medik8s.io",
    "clusterrole/node-healthcheck-operator-aggregation",
    "clusterrolebinding/node-healthcheck-operator-aggregation",
];

struct HealthCheck<'a> {
    lab: &'a Lab,
    user: String,
    object: Value,
    _installed: Installed<'a>,
}

impl<'a> HealthCheck<'a> {
    /// With the example's template and NodeHealthCheck.
    fn install(lab: &'a Lab) -> Self {
        let namespace = lab.namespace();
        let manifest = include_str!("health_check.yaml").replace("NAMESPACE", namespace);
        let installed = Installed::new(lab, &manifest, OWN_OBJECTS);
        let example = programs::repository().join("daemonset/examples/node-health-check.yaml");
        let example = fs::read_to_string(example).unwrap();
        wait::until("the example to be taken", || {
            lab.try_apply(&example).is_ok()
        });
        let check = Self {
            lab,
            user: format!("system:serviceaccount:{namespace}:node-healthcheck-controller-manager"),
            object: lab.get(&["nodehealthcheck/workers"]),
            _installed: installed,
        };
        // It watches both kinds, in every namespace.
        for kind in ["fencejobtemplates", "fencejobs"] {
            let watch =
                format!("--raw=/apis/nodebaton.io/v1alpha1/{kind}?watch=1&timeoutSeconds=1");
            wait::until("the roles to be aggregated", || {
                check.call(&["get", &watch], &Value::Null).code == Some(0)
            });
        }
        check
    }

    fn call(&self, arguments: &[&str], body: &Value) -> Run {
        let mut kubectl = self.lab.client("kubectl");
        kubectl.args(["--as", &self.user]).args(arguments);
        feed(&mut kubectl, body.to_string())
    }

    fn write(&self, verb: &str, job: &Value) -> Run {
        self.call(&[verb, "--filename=-", "--output=json"], job)
    }

    fn get(&self, kind: &str, name: &str) -> Value {
        let get = ["get", kind, name, "-n", AGENT_NAMESPACE, "--output=json"];
        self.call(&get, &Value::Null).json()
    }

    fn remediate(&self, template: &str, node: &str) -> Job<'a> {
        let template = self.get("fencejobtemplate", template);
        let (from, owner) = (&template["metadata"], &self.object);
        assert!(template["spec"]["template"].is_object(), "{template}");
        let mut metadata = json!({
            "namespace": from["namespace"],
            "annotations": {
                "remediation.medik8s.io/node-name": node,
                "remediation.medik8s.io/template-name": from["name"],
            },
            "labels": {"app.kubernetes.io/part-of": "node-healthcheck-controller"},
            "ownerReferences": [{
                "apiVersion": owner["apiVersion"],
                "kind": owner["kind"],
                "name": owner["metadata"]["name"],
                "uid": owner["metadata"]["uid"],
                "controller": false,
            }],
        });
        match from["annotations"]["remediation.medik8s.io/multiple-templates-support"] {
            Value::Null => metadata["name"] = node.into(),
            _ => metadata["generateName"] = format!("{node}-").into(),
        }
        let job = json!({
            "apiVersion": template["apiVersion"],
            "kind": text(&template["kind"]).strip_suffix("Template"),
            "metadata": metadata,
            "spec": template["spec"]["template"]["spec"],
        });
        let created = self.write("create", &job).json();
        Job::named(self.lab, text(&created["metadata"]["name"]))
    }

    /// `Processing` and `Succeeded`.
    fn conditions(&self, job: &Job) -> [Value; 2] {
        let job = self.get("fencejob", &job.name);
        ["Processing", "Succeeded"].map(|kind| {
            let mut conditions = job["status"]["conditions"].as_array().unwrap().iter();
            conditions.find(|it| it["type"] == kind).unwrap()["status"].clone()
        })
    }

    /// It writes the whole object back, so it may lose a race with the status.
    fn give_up_on(&self, job: &Job) {
        wait::until("the annotation to be written", || {
            let mut object = self.get("fencejob", &job.name);
            object["metadata"]["annotations"]["remediation.medik8s.io/nhc-timed-out"] =
                "2026-01-02T03:04:05Z".into();
            let run = self.write("replace", &object);
            assert!(
                run.code == Some(0) || run.stderr.contains("Conflict"),
                "{}",
                run.stderr
            );
            run.code == Some(0)
        });
    }

    /// A job that lingers keeps its node from counting as healthy.
    fn delete(&self, job: &Job) {
        let delete = [
            "delete",
            "fencejob",
            &job.name,
            "-n",
            AGENT_NAMESPACE,
            "--timeout=120s",
        ];
        self.call(&delete, &Value::Null).text();
    }
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn node_health_check_has_a_node_rebooted_with_its_own_rights() {
    let lab = Lab::exclusive();
    set_up_fencing(&lab, json!({}));
    let check = HealthCheck::install(&lab);
    let web = Workload::start(&lab, "web", WORKER, json!({}));

    let confirmation = json!({"confirmedOff": {"by": check.user}});
    let confirmed = check.write("create", &resource("FenceJob", WORKER, confirmation));
    confirmed.assert_failed(&["takes the verb `confirm`"]);

    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": format!("node-{WORKER}"), "namespace": "medik8s-leases"},
        "spec": {
            "holderIdentity": "NodeHealthCheck-workers",
            "leaseDurationSeconds": 660,
            "renewTime": lab.get(&["lease", WORKER, "-n", "kube-node-lease"])["spec"]["renewTime"],
        },
    });
    lab.apply(
        r#"{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "medik8s-leases"}}"#,
    );
    lab.apply(&lease.to_string());
    lab.unplug(WORKER);
    let template = text(&check.object["spec"]["remediationTemplate"]["name"]);
    let job = check.remediate(template, WORKER);
    assert_ne!(job.name, WORKER);
    job.status_when("success, and never False before it", |status| {
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        let succeeded = conditions.find(|it| it["type"] == "Succeeded");
        assert!(
            succeeded.is_none_or(|it| it["status"] != "False"),
            "{status}"
        );
        status["phase"] == "Succeeded"
    });
    assert_eq!(check.conditions(&job), ["False", "True"]);
    web.moves();
    assert_eq!(lab.bmc_record(WORKER), ["off", "on"]);
    let held = lab.get(&["lease", "node-node-3", "-n", "medik8s-leases"]);
    assert_eq!(held["spec"], lease["spec"]);

    lab.plug(WORKER);
    wait_for_taints(&lab, WORKER, &[]);
    assert_eq!(history(&lab)[0]["origin"], "NodeHealthCheck");
    check.delete(&job);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn node_health_check_can_give_up_on_a_job_and_outlive_its_node() {
    let lab = Lab::exclusive();
    set_up_fencing(&lab, json!({"timeout": "2m", "attempts": 10}));
    let check = HealthCheck::install(&lab);
    lab.apply(&resource("FenceJobTemplate", "bare", json!({})).to_string());
    lab.bmc(WORKER, Bmc::Silent);

    let job = check.remediate("bare", WORKER);
    assert_eq!(job.name, WORKER);
    job.reaches("ReadingPower");
    assert_eq!(check.conditions(&job), ["True", "Unknown"]);
    assert_eq!(fence_taints(&lab, WORKER), [FENCING]);
    check.give_up_on(&job);
    job.ends("TimedOut", "CallerTimedOut");
    assert_eq!(check.conditions(&job), ["False", "False"]);
    wait_for_taints(&lab, WORKER, &[]);
    wait::until("our finalizer to go", || {
        job.get()["metadata"]["finalizers"].is_null()
    });
    wait::throughout(
        Duration::from_secs(2),
        "the job is left to its owner",
        || !job.get().is_null(),
    );

    // The next remedy deletes the Node, under a job that is still at work.
    let second = check.remediate("reboot", WORKER);
    second.reaches("ReadingPower");
    lab.kubectl(&["delete", "node", WORKER]);
    second.ends("Failed", "NodeGone");
    assert_eq!(check.conditions(&second), ["False", "False"]);

    for job in [job, second] {
        check.delete(&job);
    }
    assert_eq!(lab.bmc_record(WORKER), [""; 0]);
}
