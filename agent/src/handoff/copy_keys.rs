//! The leader gives a DaemonSet the key under which its pods keep their copies of the configuration on disk.
//!
//! The same ConfigMap has the checksum of the present template, so that an old pod can tell a release's change from a controller's.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ObjectMeta, Patch, PostParams},
};
use nodebaton_core::names::copy_key_name;
use nodebaton_k8s::{Backoff, CallError, call, slim::daemon_set::RawDaemonSet, watch::Mirror};
use nodebaton_proto::names::CHECKSUM;
use ring::rand::{self, SystemRandom};
use tokio::{sync::watch, time};

/// So a key that somebody has deleted is made again.
const RECHECK_EVERY: time::Duration = time::Duration::from_mins(5);

/// A DaemonSet whose pods mount a key.
#[derive(Clone, PartialEq)]
pub(super) struct KeyUser {
    namespace: String,
    owner: OwnerReference,
    checksum: String,
}

impl KeyUser {
    pub(super) fn of(set: &RawDaemonSet) -> Option<Self> {
        let name = copy_key_name(&set.name_any());
        let volumes = set.spec["template"]["spec"]["volumes"].as_array()?.iter();
        let mut sources = volumes
            .filter_map(|it| it["projected"]["sources"].as_array())
            .flatten();
        sources.find(|it| it["configMap"]["name"] == *name)?;
        let checksum = &set.spec["template"]["metadata"]["annotations"][CHECKSUM];
        Some(Self {
            checksum: checksum.as_str().unwrap_or_default().into(),
            namespace: set.namespace()?,
            owner: set.owner_ref(&())?,
        })
    }

    async fn publish(&self, client: &Client) -> Result<(), CallError> {
        let random = rand::generate::<[u8; 32]>(&SystemRandom::new());
        let key = BASE64_STANDARD.encode(random.expect("Linux has random bytes").expose());
        let release = ("release".into(), self.checksum.clone());
        let map = ConfigMap {
            metadata: ObjectMeta {
                name: Some(copy_key_name(&self.owner.name)),
                owner_references: Some(vec![self.owner.clone()]),
                ..ObjectMeta::default()
            },
            data: Some([("key".into(), key), release].into()),
            ..ConfigMap::default()
        };
        let api = Api::namespaced(client.clone(), &self.namespace);
        match call(api.create(&PostParams::default(), &map)).await {
            // It may be that of a deleted DaemonSet of the same name, and must not go with that one.
            Err(CallError::Refused(status)) if status.code == 409 => {
                let patch = Patch::Merge(serde_json::json!({
                    "metadata": {"ownerReferences": [self.owner]},
                    "data": {"release": self.checksum},
                }));
                call(api.patch(&map.name_any(), &Default::default(), &patch))
                    .await
                    .map(drop)
            }
            result => result.map(drop),
        }
    }
}

pub(super) async fn run<T>(
    client: &Client,
    mut sets: watch::Receiver<Mirror<T>>,
    user: impl Fn(&T) -> Option<KeyUser>,
) {
    let (mut served, mut backoff) = (BTreeMap::new(), Backoff::default());
    let mut recheck = time::interval_at(time::Instant::now() + RECHECK_EVERY, RECHECK_EVERY);
    loop {
        let users = Vec::from_iter(
            (sets.borrow_and_update().iter().flatten()).filter_map(|(_, it)| user(it)),
        );
        served.retain(|_, it| users.contains(it));
        for user in &users {
            if served.contains_key(&user.owner.uid) {
                continue;
            }
            match user.publish(client).await {
                Ok(()) => drop(served.insert(user.owner.uid.clone(), user.clone())),
                Err(error) => {
                    let (namespace, daemon_set) = (&user.namespace, &user.owner.name);
                    tracing::warn!(namespace, daemon_set, %error, "cannot write the key for copies of the configuration; retrying");
                }
            }
        }
        if served.len() < users.len() {
            backoff.wait().await;
            continue;
        }
        backoff.reset();
        tokio::select! {
            Ok(()) = sets.changed() => {}
            _ = recheck.tick() => served.clear(),
        }
    }
}
