//! Reading the value of one flag. An error says how to write it.

use std::{path::PathBuf, str::FromStr, time::Duration};

use nix::{libc, sys::signal::Signal};
use nodebaton_core::handoff::{
    format::{MAX_NAME_LENGTH, Mode, is_valid_name},
    hook::Hook,
};
use nodebaton_proto::{duration, text::one_line};

use crate::{
    check::command_line,
    usage_error::{UsageError, invalid},
};

/// The DaemonSet that a pod must belong to.
pub(crate) struct Owner {
    pub(crate) namespace: Option<String>,
    pub(crate) name: String,
}

pub(super) fn path(text: &str) -> Result<PathBuf, UsageError> {
    match text {
        "" => Err("the path is empty".into()),
        _ => Ok(text.into()),
    }
}

/// A `--config` or `--env`, an object, and an entry that the object provides there.
pub(super) fn requirement(text: &str) -> Result<(PathBuf, String, String), UsageError> {
    match Vec::from_iter(text.splitn(3, '='))[..] {
        [place, object, entry] => Ok((path(place)?, one_line(object, 600), entry.into())),
        _ => Err("write PATH=OBJECT=ENTRY".into()),
    }
}

pub(super) fn name(text: &str) -> Result<String, UsageError> {
    match is_valid_name(text) {
        true => Ok(text.into()),
        false => Err(invalid!(
            "{:?} is not a name; use up to {MAX_NAME_LENGTH} letters, digits, '-', '_' and '.', starting with a letter or digit",
            one_line(text, 80)
        )),
    }
}

pub(super) fn period(text: &str) -> Result<Duration, UsageError> {
    match duration::parse(text).map_err(|error| invalid!("{error}"))? {
        period if period < Duration::from_millis(1) => Err("it must be at least 1ms".into()),
        period => Ok(period),
    }
}

pub(super) fn count(text: &str) -> Result<u32, UsageError> {
    (text.parse().ok().filter(|count| *count > 0))
        .ok_or_else(|| "write a whole number from 1 up".into())
}

pub(super) fn signal(text: &str) -> Result<i32, UsageError> {
    let upper = text.to_ascii_uppercase();
    let bare = upper.strip_prefix("SIG").unwrap_or(&upper);
    let real_time = |offset: &str| libc::SIGRTMIN().checked_add(offset.parse::<u8>().ok()?.into());
    let shown = one_line(text, 32);
    (bare.parse().ok())
        .or_else(|| Some(Signal::from_str(&format!("SIG{bare}")).ok()? as i32))
        .or_else(|| real_time(bare.strip_prefix("RTMIN+")?))
        .filter(|number| (1..=libc::SIGRTMAX()).contains(number))
        .ok_or_else(|| {
            invalid!("{shown:?} is not a signal; write TERM, SIGQUIT, RTMIN+3 or a number")
        })
}

pub(super) fn names(text: &str) -> Result<Vec<String>, UsageError> {
    text.split(',').map(|it| name(it.trim())).collect()
}

pub(super) fn hook(text: &str) -> Result<(Hook, Vec<String>), UsageError> {
    let (when, command) = text.split_once('=').ok_or("write WHEN=COMMAND")?;
    let when = when.parse().map_err(|error| invalid!("{error}"))?;
    Ok((when, command_line(command)?))
}

pub(super) fn mode(text: &str) -> Result<Mode, UsageError> {
    match text {
        "exclusive" => Ok(Mode::Exclusive),
        "overlap" => Ok(Mode::Overlap),
        _ => Err("write exclusive or overlap".into()),
    }
}

pub(super) fn port(text: &str) -> Result<u16, UsageError> {
    (text.parse().ok().filter(|port| *port > 0))
        .ok_or_else(|| "write a port from 1 to 65535".into())
}

pub(super) fn owner(text: &str) -> Result<Owner, UsageError> {
    let (namespace, name) = match text.split_once('/') {
        Some((namespace, name)) => (Some(namespace), name),
        None => (None, text),
    };
    let is_allowed = |it: u8| it.is_ascii_alphanumeric() || b"-.".contains(&it);
    let is_name = |text: &str| !text.is_empty() && text.bytes().all(is_allowed);
    match is_name(name) && namespace.is_none_or(is_name) {
        true => Ok(Owner {
            namespace: namespace.map(String::from),
            name: name.into(),
        }),
        false => Err("write the DaemonSet as NAME or NAMESPACE/NAME".into()),
    }
}

/// The check that a header is for, the header's name, and its value.
pub(super) fn header(text: &str) -> Result<(String, String, String), UsageError> {
    let (kind, (name, value)) = (text.split_once('='))
        .filter(|(kind, _)| matches!(*kind, "ready" | "live"))
        .and_then(|(kind, header)| Some((kind, header.split_once(':')?)))
        .ok_or("write ready=NAME: VALUE or live=NAME: VALUE")?;
    let is_token = |it: u8| it.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&it);
    if name.is_empty() || !name.bytes().all(is_token) {
        return Err("write the header's name with letters, digits and '-'".into());
    }
    if value.contains(|it: char| it.is_control() && it != '\t') {
        return Err("a header's value must be one line with no control character".into());
    }
    Ok((kind.into(), name.into(), value.trim().into()))
}
