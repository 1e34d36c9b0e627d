//! Releases that give their ConfigMaps and Secrets new names, and delete the old ones at once.

use nodebaton_proto::names::KEEP_THROUGH_SHUTDOWN;
use nodebaton_tests::{
    commands::inject,
    fencing::text,
    lab::{BUSYBOX_IMAGE, Lab, NODES},
    wait,
};
use serde_json::{Value, json};

use super::defaults::{daemon_set, shut_down_gracefully};
use crate::rollout::apply_injected;

const NODE: &str = NODES[2];

/// The server reads its volumes for each request. The page `started` has all that it read at its start.
/// The bad release fills a ConfigMap that is empty in the others.
fn release(lab: &Lab, port: u16, version: &str) {
    let script = format!(
        "test ! -e /extra/bad -a -s /both/token && cmp /etc/cert /both/cert && mkdir -p /tmp/w && ln -sf /conf/MODE /tmp/w/index.html && ln -sf /both/cert /tmp/w && \
        echo -n $MODE $KEY $(KEY) $(cat /etc/mode /etc/chosen /both/MODE /both/key /out/rendered) $(stat -Lc %a /both/key) $(env | grep -c SOURCE) >/tmp/w/started && \
        exec httpd -f -p {port} -h /tmp/w"
    );
    let (named, out) = (
        json!({"name": version}),
        json!({"name": "out", "mountPath": "/out"}),
    );
    let set = daemon_set(
        "conf",
        json!({
            "hostNetwork": true,
            "securityContext": {"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 2000},
            "initContainers": [{
                "name": "render",
                "image": BUSYBOX_IMAGE,
                "command": ["sh", "-c", "test -s /both/token && test $(stat -Lc %a /both/key /both/ssh /both/sa.json | xargs | tr -d ' ') = 644600644 && echo -n $MODE | cat - /conf/MODE /both/MODE >/out/rendered"],
                "envFrom": [{"configMapRef": named}],
                "volumeMounts": [{"name": "conf", "mountPath": "/conf"}, {"name": "both", "mountPath": "/both"}, out],
            }],
            "containers": [{
                "name": "main",
                "image": BUSYBOX_IMAGE,
                "command": ["sh", "-c", script],
                "env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": version, "key": "key"}}}, {"name": "FILE", "value": "MODE"}],
                "envFrom": [{"configMapRef": named}],
                "readinessProbe": {"httpGet": {"path": "/", "port": port}, "periodSeconds": 1},
                "volumeMounts": [
                    {"name": "conf", "mountPath": "/conf"},
                    {"name": "conf", "mountPath": "/etc/mode", "subPath": "MODE"},
                    {"name": "both", "mountPath": "/both"},
                    {"name": "chosen", "mountPath": "/etc/chosen", "subPathExpr": "$(FILE)"},
                    {"name": "both", "mountPath": "/etc/cert", "subPath": "cert"},
                    {"name": "extra", "mountPath": "/extra"},
                    out,
                ],
            }],
            "volumes": [
                {"name": "conf", "configMap": named},
                {"name": "both", "projected": {"sources": [
                    {"configMap": named},
                    {"secret": named},
                    {"secret": {"name": "outside"}},
                    {"serviceAccountToken": {"path": "token"}},
                ]}},
                {"name": "chosen", "projected": {"sources": [{"configMap": named}, {"secret": {"name": "outside"}}]}},
                {"name": "extra", "configMap": {"name": "extra"}},
                {"name": "out", "emptyDir": {}},
            ],
        }),
    );
    let extra = (version == "bad").then(|| json!({"bad": ""}));
    let items = json!([
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "extra"}, "data": extra},
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": named, "data": {"MODE": version}},
        {"apiVersion": "v1", "kind": "Secret", "metadata": named, "stringData": {"key": version, "ssh": "-----BEGIN OPENSSH PRIVATE KEY-----", "sa.json": "{-----BEGIN PRIVATE KEY-----}"}},
        set,
    ]);
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    apply_injected(lab, &[], &list.to_string());
}

/// Returns once the kubelet has emptied the pod's volumes.
fn delete_objects(lab: &Lab, version: &str, pod: &Value) {
    let name = text(&pod["metadata"]["name"]);
    lab.kubectl(&["delete", "configmap,secret", version]);
    // A change of the pod makes the kubelet update its volumes at once.
    lab.kubectl(&["annotate", "pod", name, "touched=true"]);
    let live =
        "cat /nodebaton/config/conf/live/* /nodebaton/secret/both/[01]/live/* 2>/dev/null; true";
    wait::for_value_within(2 * wait::TIMEOUT, "empty volumes", || {
        let read = ["exec", name, "--container=main", "--", "sh", "-c", live];
        lab.kubectl(&read).is_empty().then_some(())
    });
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn old_pods_serve_and_start_again_without_their_objects() {
    let lab = Lab::exclusive();
    let port = lab.unused_port();
    let serves = |v: &str| {
        let page = format!("{v} {v} {v} {} 600 0", v.repeat(7));
        wait::for_value_within(3 * wait::TIMEOUT, &page, || {
            lab.http_get(NODE, port, "/started")
                .ok()
                .filter(|it| *it == page)
        });
        assert_eq!(lab.http_get(NODE, port, "/").unwrap(), v);
    };
    let only_pod = || {
        lab.wait_for_rollout(&["daemonset/conf"]);
        wait::for_value("one pod", || {
            <[Value; 1]>::try_from(lab.list(&["pods"])).ok()
        })[0]
            .take()
    };
    let renew = |cert| {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "outside"}, "stringData": {"cert": cert}});
        lab.apply(&secret.to_string());
    };
    renew("first");
    release(&lab, port, "v1");
    serves("v1");
    let old = only_pod();
    let traffic = lab.under_load(&[NODE], port, || {
        delete_objects(&lab, "v1", &old);
        release(&lab, port, "v2");
        serves("v2");
    });
    assert_eq!(traffic[0].failures(), 0, "{traffic:?}");
    assert!(traffic[0].answers.keys().eq(["v1", "v2"]), "{traffic:?}");

    // With no rollback, nothing but the shim knows that the objects have gone.
    let good = only_pod();
    let name = text(&good["metadata"]["name"]);
    delete_objects(&lab, "v2", &good);
    let _ = lab.try_kubectl(&["exec", name, "--container=main", "--", "killall", "httpd"]);
    wait::until("the container's restart", || {
        let status = lab.get(&["pod", name])["status"]["containerStatuses"][0].take();
        status["restartCount"] == 1 && status["ready"] == true
    });
    serves("v2");

    release(&lab, port, "bad");
    wait::until(
        "the good pod to be kept, and the bad one to go",
        || matches!(&lab.list(&["pods"])[..], [pod] if pod["metadata"]["annotations"][KEEP_THROUGH_SHUTDOWN] == "true"),
    );
    renew("renewed");
    // A change of the pod makes the kubelet update its volumes at once.
    lab.kubectl(&["annotate", "pod", name, "renewed=true"]);
    wait::for_value_within(2 * wait::TIMEOUT, "the outside Secret's new file", || {
        lab.http_get(NODE, port, "/cert")
            .ok()
            .filter(|it| it == "renewed")
    });
    lab.power_off(NODE);
    lab.power_on(NODE);
    serves("v2");
    lab.wait_for_agent(NODE);
    shut_down_gracefully(&lab, NODE, &good);
    serves("v2");
    lab.wait_for_agent(NODE);
    assert_eq!(
        lab.list(&["pods"])[0]["metadata"]["uid"],
        good["metadata"]["uid"]
    );

    // Kubernetes would delete an old pod at once that has not yet been ready for minReadySeconds.
    wait::until("the good pod to be available", || {
        lab.get(&["daemonset/conf"])["status"]["numberAvailable"] == 1
    });
    // This brings back the template, but not its objects.
    lab.kubectl(&["rollout", "undo", "daemonset/conf", "--to-revision=1"]);
    wait::until("the new pod to name its object", || {
        let read = ["describe", "pods"];
        lab.try_kubectl(&read)
            .is_ok_and(|log| log.contains("configmap/v1 is missing"))
    });
    assert_eq!(lab.http_get(NODE, port, "/").unwrap(), "v2");
    release(&lab, port, "v1");
    serves("v1");
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_secret_that_is_empty_again_after_an_undone_release_is_not_taken_for_a_deleted_one() {
    let lab = Lab::shared();
    let release = |data: Value, inits: Value| {
        let mounts = json!([{"name": "auth", "mountPath": "/auth"}]);
        let pod = json!({
            "initContainers": inits,
            "containers": [{"name": "main", "image": BUSYBOX_IMAGE, "command": ["sleep", "inf"], "volumeMounts": mounts}],
            "volumes": [{"name": "auth", "secret": {"secretName": "auth"}}],
        });
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "auth"}, "data": data});
        let items = json!([secret, daemon_set("auth", pod)]);
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        apply_injected(&lab, &[], &list.to_string());
    };
    release(Value::Null, json!([]));
    lab.wait_for_rollout(&["daemonset/auth"]);
    let old = lab.list(&["pods"]).remove(0);
    let name = text(&old["metadata"]["name"]);
    let sees = |files: &str, is_own_release: bool| {
        wait::for_value_within(2 * wait::TIMEOUT, &format!("{files:?}"), || {
            // A change of the pod makes the kubelet update its volumes at once.
            let touch = format!("touched={}", jiff::Timestamp::now());
            lab.kubectl(&["annotate", "--overwrite", "pod", name, &touch]);
            let run = |line| lab.try_kubectl(&["exec", name, "--", "sh", "-c", line]);
            let published = run("cat /nodebaton/marker/release").ok()?;
            let is_current = (published == "secret/auth=empty") == is_own_release;
            (is_current && run("echo -n $(ls /auth)").ok()? == files).then_some(())
        });
    };
    // The new pod never starts, so the old one stays, as on a node that the rollout has not reached.
    let script = "trap exit TERM; sleep inf & wait";
    let endless =
        json!([{"name": "wait", "image": BUSYBOX_IMAGE, "command": ["sh", "-c", script]}]);
    release(json!({"token": "YmFk"}), endless);
    sees("token", false);
    release(Value::Null, json!([]));
    sees("", true);
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_sidecar_waits_for_its_objects_follows_edits_and_outlasts_their_deletion() {
    let lab = Lab::shared();
    let map = |name, mode| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"MODE": mode}});
    let script = "trap exit TERM; echo $MODE >/tmp/started; sleep inf & wait";
    let pod = json!({
        "initContainers": [{
            "name": "side",
            "restartPolicy": "Always",
            "image": BUSYBOX_IMAGE,
            "command": ["sh", "-c", script],
            "startupProbe": {"exec": {"command": ["sh", "-c", "test $MODE = a && touch /tmp/probed"]}, "periodSeconds": 1},
            "envFrom": [{"configMapRef": {"name": "variables"}}],
            "volumeMounts": [{"name": "conf", "mountPath": "/conf"}],
        }],
        "containers": [{"name": "main", "image": BUSYBOX_IMAGE, "command": ["sleep", "inf"]}],
        "volumes": [{"name": "conf", "configMap": {"name": "files"}}],
    });
    let items = json!([
        map("variables", "a"),
        map("files", "b"),
        daemon_set("side", pod)
    ]);
    let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
    let mut injected = inject(&[], list.to_string()).json();
    let forgotten = injected["items"].as_array_mut().unwrap().remove(0);
    lab.apply(&injected.to_string());
    wait::until("the sidecar to name its object", || {
        let read = ["logs", "--selector=app=side", "--container=side"];
        (lab.try_kubectl(&read)).is_ok_and(|log| log.contains("configmap/variables is missing"))
    });
    lab.apply(&forgotten.to_string());

    let pod = lab.list(&["pods"]).remove(0);
    let name = text(&pod["metadata"]["name"]);
    let run =
        |line: &str| lab.try_kubectl(&["exec", name, "--container=side", "--", "sh", "-c", line]);
    let sees = |expected: &str| {
        // A change of the pod makes the kubelet update its volumes at once.
        lab.kubectl(&[
            "annotate",
            "--overwrite",
            "pod",
            name,
            &format!("wants={expected}"),
        ]);
        let line = "test -e /tmp/probed && echo -n $(cat /tmp/started) $(cat /conf/MODE) $(cat /nodebaton/config/conf/live/MODE || echo none)";
        wait::for_value_within(2 * wait::TIMEOUT, expected, || {
            run(line).ok().filter(|it| it == expected)
        });
    };
    sees("a b b");
    lab.apply(&map("files", "c").to_string());
    sees("a c c");
    lab.kubectl(&["delete", "configmap", "variables", "files"]);
    sees("a c none");
    let _ = run("rm /tmp/started; kill 1");
    sees("a c none");
}
