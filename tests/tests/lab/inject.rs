//! `nodebaton inject`, with kubectl, Helm and the DaemonSet controller.

#![allow(clippy::unwrap_used)]

mod defaults;
mod deleted_objects;
mod kustomize;
mod servers;

use std::{fs, path::Path, process::Command};

use nodebaton_tests::{
    commands::{feed, inject},
    lab::{Lab, NODES, nginx_manifest_on},
    programs, wait,
};
use serde_json::Value;

use crate::rollout::{apply_injected, await_reason, complete, status};

fn template(lab: &Lab) -> Value {
    lab.get(&["daemonset/nginx"])["spec"]["template"].take()
}

fn pods(lab: &Lab) -> Vec<String> {
    let name = |pod: &Value| pod["metadata"]["name"].as_str().unwrap().to_owned();
    lab.list(&["pods"]).iter().map(name).collect()
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_running_daemon_set_is_adopted_and_given_back() {
    let lab = Lab::shared();
    let (node, port) = (NODES[1], lab.unused_port());
    let live = |format| lab.kubectl(&["get", "daemonset,configmap", format]);
    let spec = || lab.get(&["daemonset/nginx"])["spec"].take();
    lab.load_nginx();
    lab.apply(&nginx_manifest_on(&[node], port, "v1"));
    complete(&lab);
    let original = spec();

    // By another field manager than the one that made the DaemonSet.
    let server_side = "apply --server-side --force-conflicts --field-manager=other -f -";
    let kubectl = |words: &str, options: &[&str]| {
        let manifest = inject(options, nginx_manifest_on(&[node], port, "v1")).text();
        feed(lab.client("kubectl").args(words.split(' ')), manifest)
    };
    kubectl(server_side, &[]).assert_failed(&["may not specify more than 1 handler type"]);
    kubectl("replace --dry-run=server -f -", &[]).text();
    let apply = |options: &[&str]| {
        kubectl(server_side, options).text();
        complete(&lab);
    };
    apply(&["--adopt"]);
    let unit = format!("{}/nginx/nginx", lab.namespace());
    wait::until("the agent to report the adopted pod", || {
        lab.annotation(node, "nodebaton.io/handoff")["units"][&unit]["holder"]["pod"]
            == *pods(&lab)[0]
    });
    let traffic = lab.under_load(&[node], port, || apply(&[]));
    assert_eq!(traffic[0].failures(), 0, "{traffic:?}");
    assert_eq!(spec()["updateStrategy"]["rollingUpdate"]["maxSurge"], 1);
    let adopted = template(&lab);
    let container = &adopted["spec"]["containers"][0];
    assert!(container["ports"].is_null() && container["readinessProbe"]["exec"].is_object());
    apply_injected(&lab, &[], &live("--output=json"));
    assert_eq!(template(&lab), adopted);

    apply_injected(&lab, &["--remove"], &live("--output=yaml"));
    complete(&lab);
    assert_eq!(spec(), original);
    assert_eq!(lab.http_get(node, port, "/").unwrap(), "v1");
    let directory = format!("/run/nodebaton/{}/nginx", lab.namespace());
    wait::until("the files to go", || {
        lab.on_node(node, &["ls", "-A", &directory]).is_empty()
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn one_apply_adopts_and_a_bad_first_release_stops_at_its_first_node() {
    let lab = Lab::shared();
    let (nodes, port) = (&NODES[1..], lab.unused_port());
    let answer = |node: &str| lab.http_get(node, port, "/").unwrap_or_default();
    let manifest = |version| nginx_manifest_on(nodes, port, version);
    lab.load_nginx();
    lab.apply(&manifest("v1"));
    complete(&lab);
    let old = pods(&lab);

    let server_side = |manifest: &str| {
        let apply = [
            "apply",
            "--server-side",
            "--field-manager=other",
            "--filename=-",
        ];
        feed(lab.client("kubectl").args(apply), manifest)
    };
    let apply = |manifest: &str| server_side(&inject(&[], manifest).text()).text();
    // This moves the fields of the client-side apply to the manager that will remove some of them.
    server_side(&manifest("v1")).text();

    // The old pods are too young for the new minReadySeconds, so Kubernetes surges on both nodes.
    apply(&manifest("v1").replace("[nginx, -e,", "[nginx, -no-such-flag,"));
    let is_down = |node: &&&str| answer(node).is_empty();
    let first = *wait::for_value("the first node's turn", || nodes.iter().find(is_down));
    let second = *nodes.iter().find(|node| **node != first).unwrap();
    await_reason(&lab, "runs without a shim");
    await_reason(&lab, "CrashLoopBackOff");
    let nodebaton = |words: &[&str]| feed(lab.client(programs::path("nodebaton")).args(words), "");
    let unit = format!("{}/nginx/nginx", lab.namespace());
    wait::until("status to show the crash loop", || {
        let view = nodebaton(&["status", first, "--output=json"]).json();
        view["node"]["handoff"]["units"][&unit]["phase"] == "CrashLooping"
    });
    wait::until("doctor to find the crash loop", || {
        let said = nodebaton(&["doctor", "--skip=leader"]).stdout;
        said.contains(&format!("{unit} on {first} crash-loops"))
    });
    assert_eq!(answer(second), "v1");
    assert_eq!(pods(&lab).iter().filter(|pod| old.contains(pod)).count(), 1);

    apply(&manifest("v2"));
    complete(&lab);
    assert_eq!([answer(first), answer(second)], ["v2", "v2"]);
    let events = lab.list(&["events", "--field-selector=reason=Adopting"]);
    assert_eq!(events.len(), 2);
}

/// Helm 3 runs a program, and Helm 4 a plugin.
fn post_renderer(lab: &Lab, home: &Path) -> &'static [&'static str] {
    let run = |arguments: &[&str]| feed(helm(lab, home).args(arguments), "").text();
    if run(&["version", "--short"]).starts_with("v3.") {
        return &["--post-renderer=nodebaton", "--post-renderer-args=inject"];
    }
    let plugin = programs::repository().join("daemonset/helm-plugin");
    run(&["plugin", "install", plugin.to_str().unwrap()]);
    &["--post-renderer=nodebaton"]
}

fn helm(lab: &Lab, home: &Path) -> Command {
    let programs = programs::path("");
    let mut command = lab.client("helm");
    command.env(
        "PATH",
        format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()),
    );
    for directory in ["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
        command.env(directory, home);
    }
    command
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn under_helm_pods_roll_with_their_config_map_and_no_other() {
    let lab = Lab::shared();
    let (node, port) = (NODES[2], lab.unused_port());
    let home = tempfile::tempdir().unwrap();
    let chart = home.path().join("chart");
    fs::create_dir_all(chart.join("templates")).unwrap();
    fs::write(
        chart.join("Chart.yaml"),
        "{apiVersion: v2, name: web, version: 1.0.0}",
    )
    .unwrap();
    let manifest =
        nginx_manifest_on(&[node], port, "v1").replace("200 \"v1\"", "200 {{ .Values.page }}");
    let other = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\ndata:\n  a: {{ .Values.other }}\n";
    fs::write(chart.join("templates/nginx.yaml"), manifest).unwrap();
    fs::write(chart.join("templates/other.yaml"), other).unwrap();
    let post_renderer = post_renderer(&lab, home.path());
    let upgrade = |values: &str| {
        let mut command = helm(&lab, home.path());
        command.args(["upgrade", "--install", "web"]).arg(&chart);
        feed(command.args(["--set", values]).args(post_renderer), "").text();
        complete(&lab);
    };
    lab.load_nginx();

    upgrade("page=one,other=one");
    let first = (template(&lab), pods(&lab));
    // The chart names no namespace, and still the pod has its own directory and no other.
    let seen = lab.kubectl(&[
        "exec",
        &first.1[0],
        "-c",
        "nginx",
        "--",
        "stat",
        "-c%i",
        "/nodebaton/run",
    ]);
    let directory = format!("/run/nodebaton/{}/nginx", lab.namespace());
    assert_eq!(seen, lab.on_node(node, &["stat", "-c%i", &directory]));

    upgrade("page=one,other=two");
    assert_eq!(lab.get(&["configmap/other"])["data"]["a"], "two");
    assert_eq!((template(&lab), pods(&lab)), first);
    upgrade("page=two,other=two");
    assert_eq!(lab.http_get(node, port, "/").unwrap(), "two");
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn kubectl_reads_the_output_as_it_read_the_input() {
    let lab = Lab::shared();
    let manifest = include_str!("inject/dialect.yaml");
    let as_kubectl_reads = |text: &str| {
        let unchanged = ["patch", "--local", "-f-", "--type=merge", "-p{}", "-ojson"];
        feed(lab.client("kubectl").args(unchanged), text).json()
    };
    let injected = inject(&[], manifest).text();
    let removed = inject(&["--remove"], &injected).text();
    assert_ne!(injected, removed);
    assert_eq!(as_kubectl_reads(&removed), as_kubectl_reads(manifest));
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_pod_of_two_units_is_handed_over_and_rolled_back_as_a_whole() {
    let lab = Lab::shared();
    let directory = lab.shared_directory().join(lab.namespace());
    let apply = |version| {
        let manifest = include_str!("inject/units.yaml")
            .replace("@NODE@", NODES[0])
            .replace("@JOURNAL@", &format!("/srv/{}", lab.namespace()))
            .replace("@VERSION@", version);
        apply_injected(&lab, &[], &manifest);
    };
    let journal = || fs::read_to_string(directory.join("lines")).unwrap_or_default();
    let take_journal = |last: &str| {
        wait::until(last, || journal().contains(last));
        let lines = Vec::from_iter(journal().lines()).join(", ");
        fs::write(directory.join("lines"), "").unwrap();
        lines
    };
    let shell =
        |pod: &str, unit, line| lab.kubectl(&["exec", pod, "-c", unit, "--", "sh", "-c", line]);

    apply("v1");
    assert_eq!(
        take_journal("start front"),
        "start store v1, start front v1"
    );
    let old = pods(&lab).remove(0);
    shell(&old, "store", "echo one >/tmp/value");
    // The controller deletes an old pod that is not Ready.
    lab.kubectl(&["wait", "--for=condition=Ready", "--timeout=2m", "pod", &old]);

    apply("v2");
    assert_eq!(
        take_journal("start front"),
        "stop front v1, stop store v1, start store v2, restore v2 handoff, start front v2"
    );
    let new = pods(&lab).into_iter().find(|pod| *pod != old).unwrap();
    let value = shell(&new, "store", "cat /tmp/value; echo two >/tmp/value");
    assert_eq!(value.trim(), "one");

    shell(&new, "front", "touch /tmp/crash");
    status(&lab, &["pair", "--timeout=2m"]).assert_failed(&[
        "was rolled back on node-1",
        "unit front failed: the daemon exited with status 3",
        &format!("of pod {new}"),
    ]);
    assert_eq!(
        take_journal("start front"),
        "crash front v2, stop store v2, start store v1, restore v1 rollback, start front v1"
    );
    assert_eq!(shell(&old, "store", "cat /tmp/value").trim(), "two");
}
