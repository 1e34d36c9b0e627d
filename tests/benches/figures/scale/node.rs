//! A Node as a busy cluster has them. The API server adds its `managedFields`.

use jiff::Timestamp;
use nodebaton_proto::{names::AGENT_ANNOTATION, report::AgentReport};
use serde_json::{Value, json};

/// The most that a kubelet reports.
const IMAGES: usize = 50;
const PER_RACK: usize = 40;

pub(super) fn name(index: usize) -> String {
    format!("worker-{index:04}.dc1.example.com")
}

pub(super) fn bmc_address(index: usize) -> String {
    format!("10.90.{}.{}", index / 250, 1 + index % 250)
}

/// Text with blanks, since a debug build takes longer to write the JSON than the API server to store it.
pub(super) struct Template(String);

impl Template {
    pub(super) fn new() -> Self {
        let agent = AgentReport::new(
            env!("CARGO_PKG_VERSION"),
            Some(Timestamp::now()),
            false,
            false,
        );
        let metadata = json!({
            "name": "@NAME@",
            "labels": labels(),
            "annotations": {
                AGENT_ANNOTATION: json!(agent).to_string(),
                "csi.volume.kubernetes.io/nodeid": r#"{"cephfs.csi.example.com":"@NAME@","rbd.csi.example.com":"@NAME@"}"#,
                "network.example.com/address": "@ADDRESS@/16",
                "network.example.com/tunnel": r#"{"type":"geneve","endpoint":"@ADDRESS@","chassis":"@ID@"}"#,
                "node.alpha.kubernetes.io/ttl": "60",
                "volumes.kubernetes.io/controller-managed-attach-detach": "true",
            },
        });
        let spec = json!({"providerID": "metal://dc1/@ID@"});
        Self(json!({"metadata": metadata, "spec": spec, "status": status()}).to_string())
    }

    pub(super) fn node(&self, index: usize) -> String {
        let address = format!("10.91.{}.{}", index / 250, 1 + index % 250);
        (self.0.replace("@NAME@", &name(index)))
            .replace("@ID@", &format!("5f0c9a52-7d1e-4b8a-9c3d-{index:012x}"))
            .replace("@ADDRESS@", &address)
            .replace("@RACK@", &(index / PER_RACK).to_string())
    }
}

fn labels() -> Value {
    let mut labels = json!({
        "beta.kubernetes.io/arch": "amd64",
        "beta.kubernetes.io/os": "linux",
        "example.com/asset": "@ID@",
        "example.com/rack": "rack-@RACK@",
        "kubernetes.io/arch": "amd64",
        "kubernetes.io/hostname": "@NAME@",
        "kubernetes.io/os": "linux",
        "node-role.kubernetes.io/worker": "",
        "node.kubernetes.io/instance-type": "general-64c-512g",
        "topology.kubernetes.io/region": "dc1",
        "topology.kubernetes.io/zone": "dc1-a",
    });
    let features = "ADX AESNI AVX AVX2 AVX512BW AVX512CD AVX512DQ AVX512F AVX512VL CLZERO \
        CMPXCHG8 FMA3 FXSR IBPB LAHF MOVBE SHA STIBP VAES";
    for feature in features.split(' ') {
        labels[format!("feature.node.kubernetes.io/cpu-cpuid.{feature}")] = json!("true");
    }
    labels
}

fn status() -> Value {
    let now = format!("{:.0}", Timestamp::now());
    let condition = |kind: &str, reason: &str, state: &str| {
        json!({
            "type": kind, "status": if kind == "Ready" { "True" } else { "False" },
            "reason": format!("Kubelet{reason}"), "message": format!("kubelet {state}"),
            "lastHeartbeatTime": now, "lastTransitionTime": now,
        })
    };
    let conditions = [
        condition("MemoryPressure", "HasSufficientMemory", "has enough memory"),
        condition("DiskPressure", "HasNoDiskPressure", "has no disk pressure"),
        condition("PIDPressure", "HasSufficientPID", "has enough PIDs"),
        condition("Ready", "Ready", "is posting ready status"),
    ];
    let images = (0..IMAGES).map(|index| {
        let image = format!("registry.example.com/platform/service-{index}");
        let names = [
            format!("{image}@sha256:{index:064x}"),
            format!("{image}:v1.{index}.0"),
        ];
        json!({"names": names, "sizeBytes": 900_000_000 / (index + 1)})
    });
    let resources = json!({
        "cpu": "64", "ephemeral-storage": "936546148Ki", "hugepages-1Gi": "0", "hugepages-2Mi": "0",
        "memory": "527939048Ki", "pods": "110",
    });
    json!({
        "addresses": [{"type": "InternalIP", "address": "@ADDRESS@"}, {"type": "Hostname", "address": "@NAME@"}],
        "allocatable": resources,
        "capacity": resources,
        "conditions": conditions,
        // No kubelet port: these machines do not exist, so the leader must not try to connect to them.
        "daemonEndpoints": {},
        "images": Vec::from_iter(images),
        "nodeInfo": {
            "architecture": "amd64", "bootID": "@ID@", "containerRuntimeVersion": "containerd://2.1.4",
            "kernelVersion": "6.12.48", "kubeletVersion": "v1.34.3", "machineID": "@ID@",
            "operatingSystem": "linux", "osImage": "Debian GNU/Linux 13 (trixie)", "systemUUID": "@ID@",
        },
    })
}
