//! Runs kubectl as the cluster's administrator.

use std::{ffi::OsStr, process::Command};

use serde_json::Value;

use super::{AGENT_NAMESPACE, Lab, output, script, try_output};

impl Lab {
    /// Runs in the test's namespace unless the arguments name another, and panics on failure.
    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        output(&mut self.kubectl_command(arguments))
    }

    /// The error is what kubectl said.
    pub fn try_kubectl(&self, arguments: &[&str]) -> Result<String, String> {
        try_output(&mut self.kubectl_command(arguments), "")
    }

    /// With nothing but the token, and in the agents' namespace unless the arguments name another.
    pub fn try_kubectl_as(&self, token: &str, arguments: &[&str]) -> Result<String, String> {
        let mut kubectl = self.client("kubectl");
        (kubectl.args(["--kubeconfig=/dev/null", "--server=https://10.77.0.1:6443"]))
            .args(["--token", token, "-n", AGENT_NAMESPACE])
            .arg("--certificate-authority")
            .arg(self.directory().join("pki/ca.crt"));
        try_output(kubectl.args(arguments), "")
    }

    /// Objects that name no namespace go into the test's.
    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        if let Err(error) = self.try_apply(manifest) {
            panic!("cannot apply the manifest: {error}\n{manifest}");
        }
    }

    pub fn try_apply(&self, manifest: &str) -> Result<String, String> {
        try_output(&mut self.kubectl_command(&["apply", "-f", "-"]), manifest)
    }

    /// What the API server would answer.
    pub fn try_apply_dry(&self, manifest: &str) -> Result<String, String> {
        let apply = ["apply", "--dry-run=server", "-f", "-"];
        try_output(&mut self.kubectl_command(&apply), manifest)
    }

    /// A merge patch, as in `patch(&["node", "node-1"], &json!({"spec": {"taints": null}}))`.
    #[track_caller]
    pub fn patch(&self, object: &[&str], patch: &Value) {
        self.kubectl(
            &[
                &["patch"],
                object,
                &["--type=merge", "-p", &patch.to_string()],
            ]
            .concat(),
        );
    }

    /// One object, as in `get(&["node/node-1"])`, or null if there is none.
    #[track_caller]
    pub fn get(&self, arguments: &[&str]) -> Value {
        if let Some(value) = self.read_directly(arguments) {
            return value;
        }
        let get = [&["get", "--output=json", "--ignore-not-found"], arguments].concat();
        match self.kubectl(&get).as_str() {
            "" => Value::Null,
            json => serde_json::from_str(json).unwrap(),
        }
    }

    /// The objects of a kind, as in `list(&["pods", "--selector=app=web"])`.
    #[track_caller]
    pub fn list(&self, arguments: &[&str]) -> Vec<Value> {
        (self.get(arguments)["items"].as_array().cloned()).unwrap_or_default()
    }

    /// A Node annotation that holds JSON, or null if it is not set.
    #[track_caller]
    pub fn annotation(&self, node: &str, key: &str) -> Value {
        self.get(&["node", node])["metadata"]["annotations"][key]
            .as_str()
            .map_or(Value::Null, |json| serde_json::from_str(json).unwrap())
    }

    /// Waits until a rollout is complete, as in `wait_for_rollout(&["daemonset/web"])`.
    #[track_caller]
    pub fn wait_for_rollout(&self, arguments: &[&str]) {
        let status = [&["rollout", "status", "--timeout=240s"], arguments].concat();
        // kubectl refuses to follow a suspended rollout, which the leader may be about to resume.
        crate::wait::until("the rollout to be resumed", || {
            match self.try_kubectl(&status) {
                Ok(_) => true,
                Err(error) if error.contains("only available for RollingUpdate") => false,
                Err(error) => panic!("{error}"),
            }
        });
    }

    /// What the leader has recorded on a DaemonSet whose release was rolled back, or null.
    #[track_caller]
    pub fn rollback_record(&self, daemon_set: &[&str]) -> Value {
        let set = self.get(&[&["daemonset"], daemon_set].concat());
        (set["metadata"]["annotations"][nodebaton_proto::names::ROLLED_BACK].as_str())
            .map_or(Value::Null, |json| serde_json::from_str(json).unwrap())
    }

    fn kubectl_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.client("kubectl");
        command.args(arguments);
        command
    }

    /// A program in the lab's network, with helm and kubectl on its PATH. The test's namespace comes
    /// from its kubeconfig, since `--namespace` would refuse manifests that name another.
    pub fn client(&self, program: impl AsRef<OsStr>) -> Command {
        let directory = &*super::DIRECTORY;
        let namespace = self.namespace();
        let context = directory.join(format!("{namespace}.conf"));
        let mut command = script();
        command
            .args(["run", "env"])
            .arg(format!(
                "KUBECONFIG={}:{}/pki/admin.conf",
                context.display(),
                directory.display()
            ))
            .arg(program);
        command
    }
}

/// Writes the kubeconfig that makes `namespace` the default.
pub(super) fn write_context(namespace: &str) {
    let context = serde_json::json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{
            "name": "test",
            "context": {"cluster": "lab", "user": "admin", "namespace": namespace},
        }],
    });
    let path = super::DIRECTORY.join(format!("{namespace}.conf"));
    std::fs::write(path, context.to_string()).unwrap();
}

/// Whether the object's condition of this type, such as `Ready`, is true.
pub fn has_condition(object: &Value, kind: &str) -> bool {
    let mut conditions = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions.any(|condition| condition["type"] == kind && condition["status"] == "True")
}
