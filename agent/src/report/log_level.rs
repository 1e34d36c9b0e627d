//! Follows the Node's `nodebaton.io/log-level`.

use k8s_openapi::api::core::v1::ObjectReference;
use nodebaton_proto::{names::LOG_LEVEL_ANNOTATION, text::one_line};
use tokio::sync::watch::Receiver;
use tracing::level_filters::LevelFilter;

use super::{events::Severity, logs::Level};
use crate::{
    cluster::{
        own_node::{self, OwnNode},
        watch::Mirror,
    },
    daemon::Context,
};

const LEVELS: [LevelFilter; 5] = [
    LevelFilter::ERROR,
    LevelFilter::WARN,
    LevelFilter::INFO,
    LevelFilter::DEBUG,
    LevelFilter::TRACE,
];

pub(crate) async fn follow(context: Context, mut node: Receiver<Mirror<OwnNode>>, level: Level) {
    let (mut seen, mut current) = (None, level.usual);
    while node.changed().await.is_ok() {
        let asked = own_node::current(&mut node)
            .and_then(|mut node| node.annotations.remove(LOG_LEVEL_ANNOTATION));
        if asked == seen {
            continue;
        }
        seen = asked;
        let parsed = seen.as_deref().map_or(Ok(level.usual), parse);
        let wanted = *parsed.as_ref().unwrap_or(&level.usual);
        // The news goes out at the wordier of the two levels.
        level.set(wanted.max(current));
        if let Err(complaint) = parsed {
            complain(&context, &complaint);
        }
        if wanted != current {
            tracing::info!("the log level is now {wanted}");
        }
        level.set(wanted);
        current = wanted;
    }
}

/// Stricter than the flag, which takes an empty text for `error`.
pub(crate) fn parse(text: &str) -> Result<LevelFilter, String> {
    let is_meant = |level: &LevelFilter| text.eq_ignore_ascii_case(&level.to_string());
    LEVELS.into_iter().find(is_meant).ok_or_else(|| {
        format!(
            "{LOG_LEVEL_ANNOTATION} is {:?} and is ignored; use error, warn, info, debug or trace",
            one_line(text, 40)
        )
    })
}

fn complain(context: &Context, complaint: &str) {
    tracing::warn!("{complaint}");
    let node = ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Node".into()),
        name: Some(context.node_name.clone()),
        // As a kubelet does, so that `kubectl describe node` finds it.
        uid: Some(context.node_name.clone()),
        ..ObjectReference::default()
    };
    (context.events).record(node, Severity::Warning, "InvalidLogLevel", complaint);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_levels_name_is_a_level() {
        assert_eq!(parse("debug"), Ok(LevelFilter::DEBUG));
        assert_eq!(parse("WARN"), Ok(LevelFilter::WARN));
        for text in ["", "off", "5", "kube=trace", &"\x1b".repeat(9999)] {
            let complaint = parse(text).unwrap_err();
            assert!(complaint.len() < 200 && !complaint.contains('\x1b'));
        }
    }
}
