//! Splitting the command line, and taking flags from it one by one.

use std::{collections::BTreeMap, env, ffi::OsString};

use lexopt::{Arg, Parser, ValueExt};
use nodebaton_proto::text::one_line;

use crate::usage_error::{UsageError, invalid};

/// The flags that take no value.
const SWITCHES: [&str; 6] = [
    "drain-may-fail",
    "keep-sockets",
    "own-address",
    "with-probe",
    "helper",
    "init",
];

/// The command line, split into words and flags that are not parsed yet.
#[derive(Default)]
pub(super) struct Args {
    pub(super) words: Vec<String>,
    pub(super) flags: Vec<(String, String)>,
    pub(super) command: Vec<OsString>,
    pub(super) wants_help: bool,
    pub(super) wants_version: bool,
}

type Reader<T> = fn(&str) -> Result<T, UsageError>;

impl Args {
    pub(super) fn read(mut parser: Parser) -> Result<Self, lexopt::Error> {
        let mut args = Self::default();
        loop {
            if let Some(mut rest) = parser.try_raw_args()
                && rest.next_if(|word| word == "--").is_some()
            {
                args.command = rest.collect();
            }
            match parser.next()? {
                None => return Ok(args),
                Some(Arg::Long("help") | Arg::Short('h')) => args.wants_help = true,
                Some(Arg::Long("version") | Arg::Short('V')) => args.wants_version = true,
                Some(Arg::Long(flag)) if SWITCHES.contains(&flag) => {
                    args.flags.push((flag.into(), String::new()));
                }
                Some(Arg::Long(flag)) => args.flags.push((flag.into(), parser.value()?.string()?)),
                Some(Arg::Value(word)) => args.words.push(word.string()?),
                Some(Arg::Short(flag)) => {
                    let text =
                        format!("-{flag} is not an option; put the daemon's command after --");
                    return Err(text.into());
                }
            }
        }
    }

    pub(super) fn optional<T>(
        &mut self,
        flag: &str,
        read: Reader<T>,
    ) -> Result<Option<T>, UsageError> {
        let mut values = self.flags.extract_if(.., |(name, _)| name == flag);
        match (values.next(), values.next()) {
            (Some(_), Some(_)) => Err(invalid!("--{flag} is given twice; keep one")),
            (value, _) => (value.map(|(_, value)| read(&value)).transpose())
                .map_err(|problem| invalid!("--{flag}: {problem}")),
        }
    }

    pub(super) fn every<T>(&mut self, flag: &str, read: Reader<T>) -> Result<Vec<T>, UsageError> {
        (self.flags.extract_if(.., |(name, _)| name == flag))
            .map(|(_, value)| {
                read(&value)
                    .map_err(|problem| invalid!("--{flag} {:?}: {problem}", one_line(&value, 80)))
            })
            .collect()
    }

    /// A repeatable flag of the form `[KEY=]VALUE`. A value with no key is for the keys that have none.
    pub(super) fn keyed<T: Copy>(
        &mut self,
        flag: &str,
        keys: &[&str],
        read: Reader<T>,
        default: T,
    ) -> Result<impl Fn(&str) -> T + use<T>, UsageError> {
        let mut values = BTreeMap::new();
        for text in self.every(flag, |text| Ok(text.to_owned()))? {
            let (key, value) = text.split_once('=').unwrap_or(("", &text));
            if !key.is_empty() && !keys.contains(&key) {
                return Err(invalid!(
                    "--{flag}: before = write one of {}",
                    keys.join(", ")
                ));
            }
            let value = read(value).map_err(|problem| invalid!("--{flag}: {problem}"))?;
            if values.insert(key.to_owned(), value).is_some() {
                return Err(invalid!(
                    "--{flag} is given twice for the same thing; keep one"
                ));
            }
        }
        Ok(move |key: &str| *values.get(key).or(values.get("")).unwrap_or(&default))
    }

    pub(super) fn switch(&mut self, flag: &str) -> Result<bool, UsageError> {
        Ok(self.optional(flag, |_| Ok(()))?.is_some())
    }

    pub(super) fn required<T>(&mut self, flag: &str, read: Reader<T>) -> Result<T, UsageError> {
        self.optional(flag, read)?
            .ok_or_else(|| invalid!("--{flag} is required"))
    }

    pub(super) fn or_from_env<T>(
        &mut self,
        flag: &str,
        variable: &str,
        read: Reader<T>,
    ) -> Result<Option<T>, UsageError> {
        match (self.optional(flag, read)?, env::var(variable)) {
            (None, Ok(value)) if !value.is_empty() => read(&value)
                .map(Some)
                .map_err(|problem| invalid!("{variable}: {problem}")),
            (value, _) => Ok(value),
        }
    }
}
