//! A CSI driver for tests, so that pods on the lab have volumes with real VolumeAttachments.
//!
//! It needs no image: threads of the test process answer each kubelet on a socket in its node's
//! files, and do the external attacher's work through the API. They last as long as the process,
//! because pods still need them while the lab is restored after a test.

mod grpc;
mod plugin;

use std::{
    collections::BTreeSet,
    fs,
    io::BufReader,
    path::PathBuf,
    process::{Command, Stdio},
    sync::{Mutex, Once},
    thread,
};

use serde_json::{Value, json};

use crate::{
    lab::{Lab, NODES},
    programs, wait,
};

const DRIVER: &str = "test.csi.nodebaton.io";

/// The PersistentVolumes whose detach is held back.
static HELD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

pub struct Csi<'a>(&'a Lab);

impl<'a> Csi<'a> {
    /// Returns when every kubelet has registered the driver. `lab` should be exclusive, since two
    /// test processes cannot both be the driver.
    pub fn install(lab: &'a Lab) -> Self {
        static STARTED: Once = Once::new();
        lab.apply(&format!(
            "{{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {{name: {DRIVER}}},
              spec: {{attachRequired: true, fsGroupPolicy: None}}}}"
        ));
        STARTED.call_once(|| {
            thread::spawn(attach_for_ever);
            for node in NODES {
                plugin::start(
                    node,
                    &lab.shared_directory().with_file_name(node).join("var-lib"),
                );
            }
        });
        wait::until("the kubelets to register the CSI driver", || {
            let nodes = lab.list(&["csinodes"]);
            let has_driver = |node: &&Value| node["spec"]["drivers"][0]["name"] == DRIVER;
            nodes.iter().filter(has_driver).count() == NODES.len()
        });
        Self(lab)
    }

    /// Makes a ReadWriteOnce PersistentVolume, and a claim that is bound to it.
    pub fn volume(&self, namespace: &str, claim: &str) -> Volume<'a> {
        let volume = Volume {
            lab: self.0,
            name: format!("{namespace}-{claim}"),
        };
        fs::create_dir_all(volume.directory()).unwrap();
        let name = &volume.name;
        self.0.apply(&format!(
            "apiVersion: v1
kind: PersistentVolume
metadata: {{name: {name}}}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {{storage: 1Mi}}
  csi: {{driver: {DRIVER}, volumeHandle: {name}}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{name: {claim}, namespace: {namespace}}}
spec:
  accessModes: [ReadWriteOnce]
  resources: {{requests: {{storage: 1Mi}}}}
  volumeName: {name}"
        ));
        wait::until("the claim to be bound", || {
            self.0.get(&["pvc", claim, "--namespace", namespace])["status"]["phase"] == "Bound"
        });
        volume
    }
}

pub struct Volume<'a> {
    lab: &'a Lab,
    name: String,
}

impl Volume<'_> {
    /// The volume's files, as the host sees them.
    pub fn directory(&self) -> PathBuf {
        self.lab.shared_directory().join(&self.name)
    }

    /// The nodes that have it attached, including one from which it is being detached.
    pub fn attached_to(&self) -> Vec<String> {
        let attachments = self.attachments().into_iter();
        let attached = attachments.filter(|attachment| attachment["status"]["attached"] == true);
        let node = |attachment: Value| attachment["spec"]["nodeName"].as_str().unwrap().to_owned();
        attached.map(node).collect()
    }

    /// Whether the attach-detach controller has asked for a detach that is being held back.
    pub fn detach_requested(&self) -> bool {
        self.attachments().iter().any(is_deleted)
    }

    /// Makes the storage slow: a VolumeAttachment stays after its deletion, until the release.
    pub fn hold_detach(&self) {
        self.set_held(true);
    }

    pub fn release_detach(&self) {
        self.set_held(false);
    }

    fn set_held(&self, hold: bool) {
        // Locked throughout, so that the attacher does not undo this with an older answer.
        let mut held = HELD.lock().unwrap();
        match hold {
            true => held.insert(self.name.clone()),
            false => held.remove(&self.name),
        };
        for attachment in self.attachments() {
            set_finalizer(&attachment, hold);
        }
    }

    fn attachments(&self) -> Vec<Value> {
        let mut attachments = self.lab.list(&["volumeattachments"]);
        attachments.retain(|attachment| volume_of(attachment) == self.name);
        attachments
    }
}

impl Drop for Volume<'_> {
    fn drop(&mut self) {
        // On another thread, since a panic here during a test's own would abort every test.
        let clean = || {
            self.release_detach();
            // It stays until its claim goes with the namespace.
            (self.lab).kubectl(&["delete", "pv", &self.name, "--wait=false"]);
        };
        let _ = thread::scope(|scope| scope.spawn(clean).join());
    }
}

fn attach_for_ever() {
    // The API server ends a watch after a while.
    loop {
        let mut watch = kubectl()
            .args(["get", "volumeattachments", "--watch", "-ojson"])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let changes = BufReader::new(watch.stdout.take().unwrap());
        for attachment in serde_json::Deserializer::from_reader(changes).into_iter() {
            attach(&attachment.unwrap());
        }
        assert!(
            watch.wait().unwrap().success(),
            "the attacher's watch failed"
        );
    }
}

fn attach(attachment: &Value) {
    if attachment["status"]["attached"] == true || is_deleted(attachment) {
        return;
    }
    let held = HELD.lock().unwrap();
    if held.contains(volume_of(attachment)) {
        set_finalizer(attachment, true);
    }
    patch(
        attachment,
        &["--subresource=status"],
        json!({"status": {"attached": true}}),
    );
}

fn set_finalizer(attachment: &Value, present: bool) {
    let finalizers = Vec::from_iter(present.then(|| format!("{DRIVER}/held")));
    patch(
        attachment,
        &[],
        json!({"metadata": {"finalizers": finalizers}}),
    );
}

fn patch(attachment: &Value, options: &[&str], change: Value) {
    let name = attachment["metadata"]["name"].as_str().unwrap();
    let mut kubectl = kubectl();
    kubectl.args(["patch", "volumeattachment", name, "--type=merge"]);
    kubectl.args(options).arg(format!("--patch={change}"));
    let output = kubectl.output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() || error.contains("NotFound"),
        "{error}"
    );
}

/// The attacher outlives each [`Lab`], so it has a kubectl of its own, which dies with it.
fn kubectl() -> Command {
    let mut command = Command::new("setpriv");
    command.arg("--pdeathsig=KILL");
    command
        .arg(programs::repository().join("scripts/lab"))
        .arg("kubectl");
    command
}

fn volume_of(attachment: &Value) -> &str {
    let name = attachment["spec"]["source"]["persistentVolumeName"].as_str();
    name.unwrap_or_default()
}

fn is_deleted(attachment: &Value) -> bool {
    !attachment["metadata"]["deletionTimestamp"].is_null()
}
