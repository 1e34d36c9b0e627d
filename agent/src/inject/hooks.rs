//! The shim's hooks, from annotations and from a container's lifecycle hooks. The kubelet would run
//! those in a pod whose daemon is not running, against the other pod's.

use std::time::Duration;

use nodebaton_proto::handoff::hook::Hook;
use serde_json::json;

use super::{
    checks::spell, daemon_set::Findings, expansion::literal, model::Container, options::Options,
};

/// The kubelet sets no limit, and every step of a hand-off needs one.
const POST_START_TIMEOUT: Duration = Duration::from_secs(10 * 60);

pub(super) fn flags(
    container: &Container,
    grace: Duration,
    options: Options,
    findings: &mut Findings,
) -> Vec<String> {
    let timeout = options.duration("hook-timeout");
    let mut flags = Vec::from_iter(timeout.map(|span| format!("--hook-timeout={}", spell(span))));
    for when in Hook::ALL {
        flags.extend(annotated(when, options).map(|command| format!("--hook={when}={command}")));
    }
    let lifecycle = &container.lifecycle;
    for (field, hook, option, when, limit) in [
        (
            "preStop",
            &lifecycle.pre_stop,
            "hook-drain",
            Hook::Drain,
            grace,
        ),
        (
            "postStart",
            &lifecycle.post_start,
            "hook-after",
            Hook::After,
            POST_START_TIMEOUT,
        ),
    ] {
        let Some(hook) = hook.as_ref().filter(|_| options.get(option).is_none()) else {
            continue;
        };
        let key = options.key(option);
        let words = match (&hook.exec.command[..], when) {
            ([], _) => Err("is not exec, so the shim cannot run it"),
            (_, Hook::Drain) if options.get("mode") == Some("overlap") => Err(
                "would run in overlap mode while the other pod's daemon serves, and might undo its work",
            ),
            (words, _) => Ok(words),
        };
        match words {
            Ok(words) => {
                flags.push(literal(&format!("--hook={when}={}", json!(words))));
                // The kubelet ignores a preStop's failure, so many that do fail have gone unnoticed.
                flags.extend((when == Hook::Drain).then(|| "--drain-may-fail".into()));
                flags.extend((timeout.is_none()).then(|| format!("--hook-timeout={when}={}", spell(limit))));
                findings.notes.push(format!(
                    "its {field} hook is now the shim's {when} hook, which runs at every hand-off; the annotation {key} replaces it"
                ));
            }
            Err(why) => findings.refusals.push(format!(
                "its {field} hook {why}; set the annotation {key} to a command that succeeds, or to none"
            )),
        }
    }
    flags
}

fn annotated(when: Hook, options: Options<'_>) -> Option<&str> {
    (options.get(&format!("hook-{when}"))).filter(|command| *command != "none")
}
