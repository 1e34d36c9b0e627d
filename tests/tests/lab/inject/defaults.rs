//! What `inject` sets up unasked, under a real kubelet.

use std::time::Duration;

use nodebaton_proto::names::KEEP_THROUGH_SHUTDOWN;
use nodebaton_tests::{
    fencing::text,
    lab::{AGENT_NAMESPACE, BUSYBOX_IMAGE, Lab, NODES, has_condition},
    wait,
};
use serde_json::{Value, json};

use crate::rollout::apply_injected;

/// A server that reads `setting` when it starts, through a volume and through a `subPath`.
fn manifest(name: &str, port: u16, setting: &str, mode: &str) -> String {
    let script = format!(
        "grep -q good /conf/setting && mkdir -p /tmp/w && cat /conf/setting /etc/setting /secret/setting >/tmp/w/index.html && exec httpd -f -p {port} -h /tmp/w"
    );
    let pod = json!({
        "hostNetwork": true,
        "nodeSelector": {"kubernetes.io/hostname": NODES[2]},
        "securityContext": {"runAsUser": 1000, "runAsGroup": 1000},
        "containers": [{
            "name": "main",
            "image": BUSYBOX_IMAGE,
            "command": ["sh", "-c", script],
            "readinessProbe": {"httpGet": {"path": "/", "port": port}, "periodSeconds": 1},
            "volumeMounts": [
                {"name": "conf", "mountPath": "/conf"},
                {"name": "conf", "mountPath": "/etc/setting", "subPath": "setting"},
                {"name": "secret", "mountPath": "/secret"},
            ],
        }],
        "volumes": [
            {"name": "conf", "configMap": {"name": name}},
            {"name": "secret", "secret": {"secretName": name}},
        ],
    });
    let (metadata, data) = (json!({"name": name}), json!({"setting": setting}));
    let labels = json!({"app": name});
    let items = json!([
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data},
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data},
        {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": {
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels, "annotations": {"nodebaton.io/mode": mode}},
                "spec": pod,
            },
        }},
    ]);
    json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
}

fn unit(lab: &Lab, name: &str) -> Value {
    let key = format!("{}/{name}/main", lab.namespace());
    lab.annotation(NODES[2], "nodebaton.io/handoff")["units"][key].take()
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_rollback_starts_the_old_daemon_with_its_old_configuration() {
    let lab = Lab::shared();
    let port = lab.unused_port();
    let serves = |body: &str| {
        wait::until(body, || {
            lab.http_get(NODES[2], port, "/").is_ok_and(|it| it == body)
        });
    };
    apply_injected(&lab, &[], &manifest("conf", port, "good", "exclusive"));
    serves("goodgoodgood");
    lab.wait_for_rollout(&["daemonset/conf"]);

    // The old pod must have the bad files before the bad release comes.
    let old = lab.list(&["pods"])[0]["metadata"]["name"].take();
    let old = old.as_str().unwrap();
    lab.patch(&["configmap", "conf"], &json!({"data": {"setting": "bad"}}));
    lab.patch(
        &["secret", "conf"],
        &json!({"stringData": {"setting": "bad"}}),
    );
    // A change of the pod makes the kubelet update its volumes at once.
    lab.kubectl(&["annotate", "pod", old, "touched=true"]);
    wait::for_value_within(2 * wait::TIMEOUT, "the update", || {
        let read = ["exec", old, "--", "cat", "/conf/setting", "/secret/setting"];
        (lab.kubectl(&read) == "badbad").then_some(())
    });
    apply_injected(&lab, &[], &manifest("conf", port, "bad", "exclusive"));
    wait::until("the rollback", || {
        let unit = unit(&lab, "conf");
        unit["last"]["result"] == "RolledBack" && unit["phase"] == "Serving"
    });
    serves("goodgoodgood");
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_bad_config_map_stays_out_through_a_power_cut_and_a_graceful_shutdown() {
    let lab = Lab::exclusive();
    let port = lab.unused_port();
    let release = |setting| {
        let mut list: Value =
            serde_json::from_str(&manifest("conf", port, setting, "exclusive")).unwrap();
        let pod = &mut list["items"][2]["spec"]["template"]["spec"];
        pod["nodeSelector"] = json!({});
        let variables = json!([{"configMapRef": {"name": "conf"}}]);
        let check = ["sh", "-c", "test $setting != bad"];
        pod["initContainers"] = json!([{"name": "check", "image": BUSYBOX_IMAGE, "command": check, "envFrom": variables}]);
        // The bad release must get as far as its daemon.
        if setting == "bad" {
            pod["initContainers"] = json!([]);
        }
        let container = &mut pod["containers"][0];
        container["envFrom"] = json!([{"configMapRef": {"name": "conf"}}, {"prefix": "s_", "secretRef": {"name": "conf"}}]);
        let page = "echo -n $setting $s_setting $(setting) '' | cat - /conf/setting /etc/setting /secret/setting";
        let script = container["command"][2].as_str().unwrap();
        // The kubelet reports a pod that ends with status 0 in another way.
        container["command"][2] = format!("trap 'exit 0' TERM; {script} & wait $!")
            .replace("cat /conf/setting /etc/setting /secret/setting", page)
            .into();
        apply_injected(&lab, &[], &list.to_string());
    };
    let all_serve = |setting: &str| {
        let page = format!("{setting} {setting} {setting} {setting}{setting}{setting}");
        for node in NODES {
            wait::for_value_within(3 * wait::TIMEOUT, &format!("{page} on {node}"), || {
                lab.http_get(node, port, "/").ok().filter(|it| *it == page)
            });
        }
    };
    let has_marker = || {
        lab.try_kubectl(&["get", "configmap/nodebaton-rolled-back-conf"])
            .is_ok()
    };
    release("good");
    lab.wait_for_rollout(&["daemonset/conf"]);
    release("bad");
    wait::until("the marker", has_marker);
    let good = wait::for_value("the good pods to be kept, and the bad one to go", || {
        let pods = lab.list(&["pods"]);
        let is_kept = |pod: &Value| pod["metadata"]["annotations"][KEEP_THROUGH_SHUTDOWN] == "true";
        (pods.len() == NODES.len() && pods.iter().all(is_kept)).then_some(pods)
    });
    let copies = |node| {
        let namespace = format!("/var/lib/nodebaton/copies/{}", lab.namespace());
        let found = lab.try_on_node(node, &["find", &namespace, "-name", "encrypted"]);
        Vec::from_iter(found.unwrap_or_default().lines().map(String::from))
    };
    for pod in &good {
        let (node, uid) = (
            text(&pod["spec"]["nodeName"]),
            text(&pod["metadata"]["uid"]),
        );
        wait::until(
            "the copy of the good pod's Secret, and no other pod's",
            || {
                let files = copies(node);
                files.iter().any(|it| it.contains("/secret/"))
                    && files.iter().all(|it| it.contains(uid))
            },
        );
    }

    NODES.iter().for_each(|node| lab.power_off(node));
    NODES.iter().for_each(|node| lab.power_on(node));
    all_serve("good");
    NODES.iter().for_each(|node| lab.wait_for_agent(node));

    let on_worker = good.iter().find(|it| it["spec"]["nodeName"] == NODES[2]);
    shut_down_gracefully(&lab, NODES[2], on_worker.unwrap());
    all_serve("good");
    lab.wait_for_agent(NODES[2]);
    let uids = |pods: &[Value]| Vec::from_iter(pods.iter().map(|it| it["metadata"]["uid"].clone()));
    assert_eq!(uids(&lab.list(&["pods"])), uids(&good));

    release("good2");
    wait::until("the marker to go", || !has_marker());
    all_serve("good2");
    lab.kubectl(&["delete", "daemonset/conf"]);
    for node in NODES {
        wait::until("the copies to go", || copies(node).is_empty());
    }
}

/// Reboots the node once its kubelet has stopped the pod and deleted its volumes.
pub fn shut_down_gracefully(lab: &Lab, node: &str, pod: &Value) {
    let (name, uid) = (
        text(&pod["metadata"]["name"]),
        text(&pod["metadata"]["uid"]),
    );
    let is_ready = || has_condition(&lab.get(&["pod", name]), "Ready");
    lab.enable_shutdown(node, name);
    lab.begin_shutdown(node);
    wait::until("the pod to be unready", || !is_ready());
    let volumes = format!("/var/lib/kubelet/pods/{uid}/volumes");
    wait::until("its volumes to go", || {
        (lab.try_on_node(node, &["find", &volumes, "-mindepth", "2"])).is_ok_and(|it| it.is_empty())
    });

    // The agent's DaemonSet surges too, and tolerates a node that is not Ready.
    let on_node = format!("--field-selector=spec.nodeName={node}");
    let agents = || lab.list(&["pods", "-n", AGENT_NAMESPACE, &on_node]);
    wait::until("the agent's successor", || {
        (agents().iter()).any(|it| it["status"]["phase"] == "Pending")
    });
    wait::throughout(Duration::from_secs(3), "no flood of pods", || {
        agents().len() <= 2
    });
    lab.reboot(node);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_copy_that_was_renamed_after_injection_does_not_join_the_lock() {
    let lab = Lab::shared();
    let port = lab.unused_port();
    apply_injected(&lab, &[], &manifest("first", port, "good", "overlap"));
    lab.wait_for_rollout(&["daemonset/first"]);
    let mut copy = lab.get(&["daemonset/first"]);
    copy["metadata"] = json!({"name": "second"});
    copy["spec"]["selector"]["matchLabels"]["app"] = json!("second");
    copy["spec"]["template"]["metadata"]["labels"]["app"] = json!("second");
    lab.apply(&copy.to_string());

    let log = wait::for_value("the copy's refusal", || {
        let read = ["logs", "--selector=app=second", "--container=nodebaton"];
        lab.try_kubectl(&read).ok().filter(|log| !log.is_empty())
    });
    assert!(log.contains("inject"), "{log}");
    assert_eq!(lab.http_get(NODES[2], port, "/").unwrap(), "goodgoodgood");
    assert_eq!(unit(&lab, "first")["candidates"], Value::Null);
}

/// A DaemonSet on one node, with this pod.
pub fn daemon_set(name: &str, mut pod: Value) -> Value {
    let labels = json!({"app": name});
    pod["nodeSelector"] = json!({"kubernetes.io/hostname": NODES[2]});
    json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }})
}

/// It has no probe, and so is handed over in exclusive mode.
fn answering(name: &str, port: u16, body: &str) -> Value {
    let script = format!("echo -n {body} >/tmp/index.html && exec httpd -f -p {port} -h /tmp");
    json!({"name": name, "image": BUSYBOX_IMAGE, "command": ["sh", "-c", script], "ports": [{"containerPort": port}]})
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_sidecar_is_handed_over_and_a_parked_pod_relays_its_services_clients() {
    let lab = Lab::shared();
    let port = lab.unused_port();
    let release = |body| {
        let mut sidecar = answering("main", port, body);
        sidecar["restartPolicy"] = json!("Always");
        let idle = json!({"name": "idle", "image": BUSYBOX_IMAGE, "command": ["sleep", "inf"]});
        let mut relaying = daemon_set(
            "relay",
            json!({"containers": [answering("main", 80, body)]}),
        );
        relaying["spec"]["minReadySeconds"] = json!(if body == "v1" { 10 } else { 600 });
        let items = json!([
            daemon_set("sidecar", json!({"hostNetwork": true, "initContainers": [sidecar], "containers": [idle]})),
            relaying,
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "relay"},
                "spec": {"selector": {"app": "relay"}, "ports": [{"port": 80}]}},
        ]);
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        apply_injected(&lab, &[], &list.to_string());
    };
    release("v1");
    for set in ["daemonset/sidecar", "daemonset/relay"] {
        lab.wait_for_rollout(&[set]);
    }
    let old = lab.list(&["pods", "--selector=app=relay"]).remove(0);
    let traffic = lab.under_load(&NODES[2..], port, || {
        release("v2");
        for name in ["sidecar", "relay"] {
            wait::until(name, || unit(&lab, name)["last"]["result"] == "HandedOver");
        }
    });
    assert_eq!(traffic[0].failures(), 0, "{traffic:?}");
    assert!(traffic[0].answers.keys().eq(["v1", "v2"]), "{traffic:?}");

    let name = old["metadata"]["name"].as_str().unwrap();
    let url = format!("http://{}/", old["status"]["podIP"].as_str().unwrap());
    assert_eq!(
        lab.kubectl(&["exec", name, "--container=main", "--", "wget", "-qO-", &url]),
        "v2"
    );
}
