//! The shim's hooks, from annotations and from a container's lifecycle hooks. The kubelet would run
//! those in a pod whose daemon is not running, against the other pod's.

use std::time::Duration;

use nodebaton_proto::handoff::hook::Hook;
use serde_json::json;

use super::{
    checks::spell, daemon_set::Findings, expansion::literal, model::Container, options::Options,
};

/// The shim sends the stop signal when a `stop` hook fails or runs out of time. So a hook that always
/// fails does what the kubelet does: first the preStop, and then the signal whatever became of it.
const THEN_SIGNAL: &str = r#""$@"; echo "preStop exited with status $?; asking the shim for the stop signal" >&2; exit 1"#;
const SHELLS: [&str; 4] = ["sh", "ash", "bash", "dash"];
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
            Hook::Stop,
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
            (words, Hook::Stop) => before_signal(words, container, options),
            (words, _) => Ok(words.to_vec()),
        };
        match words {
            Ok(words) => {
                flags.push(literal(&format!("--hook={when}={}", json!(words))));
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

/// A preStop as a `stop` hook. As a `drain` hook, its failure would abort every hand-off.
fn before_signal(
    words: &[String],
    container: &Container,
    options: Options,
) -> Result<Vec<String>, &'static str> {
    if options.get("mode") == Some("overlap") {
        return Err(
            "would run in overlap mode while the other pod's daemon serves, and might undo its work",
        );
    }
    if annotated(Hook::Stop, options).is_some() {
        return Err("cannot run as well as the option hook-stop");
    }
    let mut programs = words.first().into_iter().chain(container.command.first());
    let shell = (programs.find_map(|program| shell_behind(program))).ok_or(
        "needs a shell to ignore its failure as the kubelet does, and the image may have none (if it has, begin the hook with sh, -c)",
    )?;
    let wrapper = [shell, "-c", THEN_SIGNAL, "preStop"].map(String::from);
    Ok([&wrapper, words].concat())
}

/// The shell that an image must have for `program` to run.
fn shell_behind(program: &str) -> Option<&str> {
    match program.rsplit('/').next()? {
        name if SHELLS.contains(&name) => Some(program),
        name => name.ends_with(".sh").then_some("/bin/sh"),
    }
}
