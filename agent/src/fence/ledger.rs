//! The ConfigMap that holds the ledger.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, runtime::watcher};
use nodebaton_proto::{
    fence::ledger::{Ledger, Unreadable},
    time::Moment,
};
use serde_json::json;
use tokio::sync::{Mutex, watch};

use super::trouble::Trouble;
use crate::{
    clock,
    cluster::{self, CallError, call, watch::Mirror},
    daemon::Context,
};

pub(super) const NAME: &str = "nodebaton-ledger";
/// Other keys are left as they are, so that other kinds of work can be admitted through the same object.
const KEY: &str = "fence";
const TRIES: usize = 8;

pub(super) struct SharedLedger {
    maps: Api<ConfigMap>,
    /// This agent's own executors take turns, so as not to spoil each other's writes.
    turn: Mutex<()>,
}

/// The ledger as it was read, with the version that a write must name.
pub(super) struct Snapshot {
    pub(super) ledger: Ledger,
    map: ConfigMap,
}

impl SharedLedger {
    pub(super) fn new(context: &Context) -> Self {
        Self {
            maps: Api::namespaced(context.clients.calls.clone(), &context.namespace),
            turn: Mutex::default(),
        }
    }

    pub(super) async fn follow(context: &Context, mirror: watch::Sender<Mirror<Ledger>>) {
        let maps = Api::namespaced(context.clients.watches.clone(), &context.namespace);
        let selection = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
        cluster::watch::mirror(maps, selection, |map| parse(&map).ok(), mirror).await;
    }

    pub(super) async fn read(&self) -> Result<Snapshot, Trouble> {
        let mut map = call(self.maps.get_opt(NAME)).await?.unwrap_or_default();
        map.metadata.name = Some(NAME.into());
        Ok(Snapshot {
            ledger: parse(&map)?,
            map,
        })
    }

    pub(super) async fn replace(&self, read: Snapshot, ledger: &Ledger) -> Result<(), CallError> {
        let mut map = read.map;
        (map.data.get_or_insert_default()).insert(KEY.into(), json!(ledger).to_string());
        cluster::create_or_replace(&self.maps, &map).await.map(drop)
    }

    /// Applies `change` to the current ledger. Returns when the write that succeeded was sent, or
    /// `None` if `change` declined.
    pub(super) async fn change(
        &self,
        change: impl Fn(&Ledger) -> Option<Ledger>,
    ) -> Result<Option<Moment>, Trouble> {
        let _turn = self.turn.lock().await;
        let mut tries = 1;
        loop {
            let read = self.read().await?;
            let Some(changed) = change(&read.ledger) else {
                return Ok(None);
            };
            let sent = clock::now();
            match self.replace(read, &changed).await {
                Ok(()) => return Ok(Some(sent)),
                Err(error) if error.is_outdated() && tries < TRIES => tries += 1,
                Err(error) => return Err(error.into()),
            }
        }
    }
}

fn parse(map: &ConfigMap) -> Result<Ledger, Unreadable> {
    let text = map.data.as_ref().and_then(|data| data.get(KEY));
    text.map_or_else(|| Ok(Ledger::default()), |text| Ledger::parse(text))
}
