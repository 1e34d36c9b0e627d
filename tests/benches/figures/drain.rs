//! Draining six pods under one disruption budget, beside `kubectl drain`.

use std::{process::Command, time::Instant};

use nodebaton_tests::{
    commands,
    fencing::WORKER,
    lab::{AGENT_NAMESPACE, Lab},
    maintenance::{budget_web, command, pods_on, start_web},
    wait,
};
use serde_json::{Value, json};

use crate::{Row, Target, quantile};

const PODS: usize = 6;
const RUNS: usize = 3;

pub(crate) fn measure() -> Vec<Row> {
    let ours = |lab: &Lab| command(lab, "start node-3 --for 10m");
    let kubectl = |lab: &Lab| {
        let mut kubectl = lab.client("kubectl");
        kubectl.args(["drain", WORKER, "--ignore-daemonsets"]);
        kubectl
    };
    let runs = Vec::from_iter((0..RUNS).map(|_| [drain(ours), drain(kubectl)]));
    let median = |tool: usize, what: usize| {
        quantile(
            &mut Vec::from_iter(runs.iter().map(|run| run[tool][what])),
            0.5,
        )
    };
    let row = |what: &str, unit, index, target| Row {
        what: format!("{what} to drain {PODS} pods under a budget of one, median of {RUNS}"),
        unit,
        measured: median(0, index),
        baseline: ("kubectl drain", median(1, index)),
        target,
    };
    vec![
        row("time", "s", 0, Target::AtMostOneIn(2.0)),
        row("API requests", "", 1, Target::AtMost(median(1, 1) - 1.0)),
    ]
}

/// The seconds from the command's start to its end, and the requests that were made meanwhile.
///
/// The API server counts them: all of the command's and all of both trusted agents', but for the
/// renewals of the leader's Lease, which go on with or without a drain.
fn drain(tool: fn(&Lab) -> Command) -> [f64; 2] {
    let lab = Lab::exclusive();
    start_web(&lab, WORKER, PODS, 0);
    budget_web(&lab, 1);
    let kubeconfig = count_requests(&lab);
    let before = requests(&lab);
    let start = Instant::now();
    commands::feed(tool(&lab).arg("--kubeconfig").arg(kubeconfig), "").text();
    let figures = [start.elapsed().as_secs_f64(), requests(&lab) - before];
    assert!(pods_on(&lab, WORKER).is_empty());
    lab.kubectl(&[
        "delete",
        "flowschema/drain",
        "flowschema/drain-election",
        "clusterrolebinding/drain",
    ]);
    figures
}

/// Returns a kubeconfig whose requests are counted. The administrator's own bypass flow control.
fn count_requests(lab: &Lab) -> std::path::PathBuf {
    let account = |namespace: &str, name: &str| json!({"kind": "ServiceAccount", "serviceAccount": {"namespace": namespace, "name": name}});
    let (user, agents) = (
        account(lab.namespace(), "default"),
        account(AGENT_NAMESPACE, "nodebaton-trusted"),
    );
    let schema = |name: &str, precedence: u32, rule: Value| {
        let spec = json!({"matchingPrecedence": precedence, "priorityLevelConfiguration": {"name": "workload-low"}, "rules": [rule]});
        let kind = "flowcontrol.apiserver.k8s.io/v1";
        lab.apply(&json!({"apiVersion": kind, "kind": "FlowSchema", "metadata": {"name": name}, "spec": spec}).to_string());
    };
    let leases = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["leases"], "namespaces": [AGENT_NAMESPACE]});
    schema(
        "drain-election",
        50,
        json!({"subjects": [agents], "resourceRules": [leases]}),
    );
    let all = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": true});
    let paths = json!({"verbs": ["*"], "nonResourceURLs": ["*"]});
    schema(
        "drain",
        51,
        json!({"subjects": [user, agents], "resourceRules": [all], "nonResourceRules": [paths]}),
    );
    let subject = format!("--serviceaccount={}:default", lab.namespace());
    lab.kubectl(&[
        "create",
        "clusterrolebinding",
        "drain",
        "--clusterrole=cluster-admin",
        &subject,
    ]);

    let mut config: Value =
        serde_json::from_str(&lab.kubectl(&["config", "view", "--minify", "--raw", "-ojson"]))
            .unwrap();
    config["users"][0]["user"] = json!({"token": lab.kubectl(&["create", "token", "default"])});
    let path = lab.directory().join("drain.conf");
    std::fs::write(&path, config.to_string()).unwrap();
    // This also fills kubectl's discovery cache, as a user's would be.
    wait::until("the requests to be counted", || {
        let before = requests(lab);
        lab.try_kubectl(&["get", "nodes", "--kubeconfig", path.to_str().unwrap()])
            .is_ok()
            && requests(lab) > before
    });
    path
}

fn requests(lab: &Lab) -> f64 {
    let metrics = lab.kubectl(&["get", "--raw", "/metrics"]);
    let counter = r#"apiserver_flowcontrol_dispatched_requests_total{flow_schema="drain","#;
    let lines = metrics.lines().filter(|line| line.starts_with(counter));
    lines
        .map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap())
        .sum()
}
