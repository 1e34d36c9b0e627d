//! `inject -o patch` under kustomize. It needs no cluster, but the kubectl that comes with the lab.

use std::{fs, process::Command};

use nodebaton_tests::{
    commands::{feed, inject},
    lab::nginx_manifest,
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

fn build(resources: &str, more: &str) -> Vec<Value> {
    let dir = tempfile::tempdir().unwrap();
    let kustomization = format!("resources: [all.yaml]\n{more}");
    fs::write(dir.path().join("kustomization.yaml"), kustomization).unwrap();
    fs::write(dir.path().join("all.yaml"), resources).unwrap();
    let mut kubectl = Command::new("kubectl");
    kubectl.arg("kustomize");
    serde_saphyr::from_multiple(&feed(kubectl.arg(dir.path()), "").text()).unwrap()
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
