//! The ConfigMap through which fences and maintenances are admitted. Each duty has a key of its own
//! and reads the other's, and a write holds only if neither has changed.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, runtime::watcher};
use serde::Serialize;
use serde_json::json;
use tokio::sync::watch;

use super::{CallError, call, watch::Mirror};
use crate::daemon::Context;

pub(crate) const NAME: &str = "nodebaton-ledger";

pub(crate) struct Store {
    maps: Api<ConfigMap>,
    watched: Api<ConfigMap>,
}

/// The ConfigMap as it was read, with the version that a write must name.
pub(crate) struct Page(ConfigMap);

impl Store {
    pub(crate) fn new(context: &Context) -> Self {
        Self {
            maps: Api::namespaced(context.clients.calls.clone(), &context.namespace),
            watched: Api::namespaced(context.clients.watches.clone(), &context.namespace),
        }
    }

    /// Keeps `mirror` at what `summarise` makes of the ConfigMap, for ever.
    pub(crate) async fn follow<T: PartialEq>(
        &self,
        summarise: impl Fn(&Page) -> Option<T>,
        mirror: watch::Sender<Mirror<T>>,
    ) {
        let selection = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
        let summarise = |map| summarise(&Page(map));
        super::watch::mirror(self.watched.clone(), selection, summarise, mirror).await;
    }

    /// A ConfigMap that does not exist reads as an empty one.
    pub(crate) async fn read(&self) -> Result<Page, CallError> {
        let mut map = call(self.maps.get_opt(NAME)).await?.unwrap_or_default();
        map.metadata.name = Some(NAME.into());
        Ok(Page(map))
    }

    /// Sets one key to `value` as JSON, unless any key has changed since `read`.
    pub(crate) async fn replace(
        &self,
        read: Page,
        key: &str,
        value: &impl Serialize,
    ) -> Result<(), CallError> {
        let Page(mut map) = read;
        (map.data.get_or_insert_default()).insert(key.into(), json!(value).to_string());
        super::create_or_replace(&self.maps, &map).await.map(drop)
    }
}

impl Page {
    pub(crate) fn text(&self, key: &str) -> Option<&str> {
        self.0.data.as_ref()?.get(key).map(String::as_str)
    }
}
