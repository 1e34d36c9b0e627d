//! An admission webhook that never answers.

use std::net::TcpListener;

use serde_json::json;

use super::{AGENT_NAMESPACE, Lab};

/// Fails open after its default timeout, as one does whose pod was on a node that has died.
pub struct DeadWebhook<'a> {
    lab: &'a Lab,
    _never_answers: TcpListener,
}

impl<'a> DeadWebhook<'a> {
    /// It matches writes to `resource` by the agents' service accounts whose names begin with `account`.
    pub fn install(lab: &'a Lab, account: &str, resource: &str) -> Self {
        // The API server is in this network too.
        let listener = lab.in_network(|| TcpListener::bind("127.0.0.1:0")).unwrap();
        let all = json!(["*"]);
        let is_ours = format!(
            "request.userInfo.username.startsWith('system:serviceaccount:{AGENT_NAMESPACE}:{account}')"
        );
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "dead"},
            "webhooks": [{
                "name": "dead.example.com",
                "clientConfig": {"url": format!("https://{}", listener.local_addr().unwrap())},
                "rules": [{"apiGroups": all, "apiVersions": all, "operations": all, "resources": [resource]}],
                "matchConditions": [{"name": "ours", "expression": is_ours}],
                "failurePolicy": "Ignore",
                "sideEffects": "None",
                "admissionReviewVersions": ["v1"],
            }],
        });
        lab.apply(&configuration.to_string());
        Self {
            lab,
            _never_answers: listener,
        }
    }
}

impl Drop for DeadWebhook<'_> {
    fn drop(&mut self) {
        let _ = (self.lab).try_kubectl(&["delete", "validatingwebhookconfiguration", "dead"]);
    }
}
