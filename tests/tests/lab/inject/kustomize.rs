//! `inject` under kustomize. It needs no cluster, but the kubectl that comes with the lab.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::Command,
};

use nodebaton_tests::{
    commands::{feed, inject},
    lab::nginx_manifest,
    programs,
};
use serde_json::Value;

const SERVICE: &str = "---
apiVersion: v1
kind: Service
metadata: {name: nginx}
spec:
  selector: {app: nginx}
  ports: [{name: a, port: 80, targetPort: http, protocol: TCP}, {name: b, port: 81, targetPort: 81}]
";
const FUNCTION: &str = "apiVersion: v1
kind: ConfigMap
metadata:
  name: nodebaton
  annotations:
    config.kubernetes.io/function: 'exec: {path: ./inject}'
data:
  nginx.stop-timeout: 9s
";

fn build(resources: &str, more: &str) -> Vec<Value> {
    let dir = tempfile::tempdir().unwrap();
    let script = format!(
        "#!/bin/sh\nexec {} inject\n",
        programs::path("nodebaton").display()
    );
    for (name, text) in [
        (
            "kustomization.yaml",
            &*format!("resources: [all.yaml]\n{more}"),
        ),
        ("all.yaml", resources),
        ("function.yaml", FUNCTION),
        ("inject", &script),
    ] {
        fs::write(dir.path().join(name), text).unwrap();
    }
    fs::set_permissions(dir.path().join("inject"), Permissions::from_mode(0o755)).unwrap();
    let mut kubectl = Command::new("kubectl");
    kubectl.args(["kustomize", "--enable-alpha-plugins", "--enable-exec"]);
    serde_saphyr::from_multiple(&feed(kubectl.arg(dir.path()), "").text()).unwrap()
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn as_a_function_it_gives_what_it_gives_in_a_pipe() {
    let manifest = nginx_manifest(8080, "v1") + SERVICE;
    let piped = inject(&["--set=nginx.stop-timeout=9s"], &manifest).text();
    assert_eq!(
        build(&manifest, "transformers: [function.yaml]"),
        build(&piped, "")
    );
}

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn its_patches_give_what_it_gives_in_a_pipe() {
    let manifest = nginx_manifest(8080, "v1") + SERVICE;
    let options = ["--set=checksum-ignore=configmap/nginx", "--output=patch"];
    let piped = inject(&options[..1], &manifest).text();
    assert_eq!(
        build(&manifest, &inject(&options, &manifest).text()),
        build(&piped, "")
    );
}
