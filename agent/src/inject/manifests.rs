//! Finds the objects in the input, and has its DaemonSets rewritten.

use serde_json::Value;

use super::{
    daemon_set::{self, Findings, Neighbours},
    model,
    stream::{self, Document, MOST_DOCUMENTS},
};

/// The kinds that are rewritten or read. A list may hold any of them.
const RELEVANT: [&str; 5] = ["DaemonSet", "Service", "ConfigMap", "Secret", "List"];

pub(super) struct Source {
    pub(super) name: String,
    pub(super) bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    Inject,
    Adopt,
    Remove,
}

pub(super) struct Settings {
    pub(super) goal: Goal,
    pub(super) image: Option<String>,
    pub(super) checksum_key: Vec<u8>,
}

pub(super) struct Output {
    pub(super) text: String,
    pub(super) notes: Vec<String>,
}

/// The new manifests, or every reason why there are none. `references` count for the checksum alone.
pub(super) fn rewrite(
    input: &[Source],
    references: &[Source],
    settings: &Settings,
) -> Result<Output, Vec<String>> {
    let parse_all = |sources: &[Source]| {
        Result::<Vec<_>, _>::from_iter(sources.iter().map(|source| parse(source, &RELEVANT)))
            .map_err(|problem| vec![problem])
    };
    let (mut files, mut references) = (parse_all(input)?, parse_all(references)?);
    let (mut neighbours, mut findings) = (Neighbours::default(), Findings::default());
    for (parsed, is_input) in [(&mut references, false), (&mut files, true)] {
        for Parsed { place, content, .. } in parsed.iter_mut().flatten() {
            visit(content, None, &mut |kind, object| match kind {
                "ConfigMap" | "Secret" => neighbours.store.add(kind, object),
                "Service" if is_input && settings.goal != Goal::Remove => match model::view(object)
                {
                    Ok(service) => neighbours.services.push(service),
                    Err(problem) => findings
                        .refusals
                        .push(format!("{place}: Service: {problem}")),
                },
                _ => {}
            });
        }
    }

    let mut has_daemon_set = false;
    for Parsed {
        place,
        content,
        document,
    } in files.iter_mut().flatten()
    {
        let mut is_changed = false;
        visit(content, None, &mut |kind, object| {
            if kind == "DaemonSet" {
                let before = object.clone();
                let name = before["metadata"]["name"]
                    .as_str()
                    .unwrap_or("with no name");
                let found = daemon_set::rewrite(object, &neighbours, settings);
                findings.absorb(&format!("{place}: DaemonSet {name}"), found);
                is_changed |= *object != before;
                has_daemon_set = true;
            }
        });
        if is_changed {
            document.replace(content);
        }
    }
    if !findings.refusals.is_empty() {
        return Err(findings.refusals);
    }
    if !has_daemon_set {
        findings.notes.push("the input has no DaemonSet".into());
    }
    let text = |file: &Vec<Parsed>| file.iter().flat_map(|it| it.document.text()).collect();
    Ok(Output {
        text: stream::join(files.iter().map(text)),
        notes: findings.notes,
    })
}

pub(super) struct Parsed {
    /// `FILE:LINE`
    place: String,
    document: Document,
    pub(super) content: Value,
}

pub(super) fn parse(
    Source { name, bytes }: &Source,
    relevant: &[&str],
) -> Result<Vec<Parsed>, String> {
    let text = stream::decode(bytes).ok_or_else(|| {
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        format!(
            "{name}:{}: this is not UTF-8; save the file as UTF-8",
            valid.split('\n').count()
        )
    })?;
    // What a command that failed leaves in a pipe or a file.
    if text.is_empty() {
        return Err(format!("{name} is empty"));
    }
    let documents = stream::split(&text).ok_or_else(|| {
        format!("{name}: more than {MOST_DOCUMENTS} documents; pass them in parts")
    })?;
    let parse_one = |document: Document| {
        let place = format!("{name}:{}", document.line);
        let content = match is_irrelevant(&document, relevant) {
            true => Value::Null,
            false => (document.parse())
                .map_err(|error| format!("{name}:{}: {}", error.line, error.problem))?,
        };
        if !content.is_null() && !content["kind"].is_string() {
            return Err(format!(
                "{place}: this is not a Kubernetes object, since it has no kind"
            ));
        }
        Ok(Parsed {
            place,
            document,
            content,
        })
    };
    documents.into_iter().map(parse_one).collect()
}

/// Such a document is not even parsed, so nothing in it can stand in the way.
fn is_irrelevant(document: &Document, relevant: &[&str]) -> bool {
    let is_other = |kind: &str| {
        !kind.is_empty()
            && kind.chars().all(|it| it.is_ascii_alphanumeric())
            && !relevant.iter().any(|relevant| kind.ends_with(relevant))
    };
    document.kinds().next().is_some() && document.kinds().all(is_other)
}

/// Calls `act` for each built-in object. The items of a `DaemonSetList` need not say what they are.
fn visit(object: &mut Value, implied: Option<&str>, act: &mut impl FnMut(&str, &mut Value)) {
    let kind = object["kind"]
        .as_str()
        .or(implied)
        .unwrap_or_default()
        .to_owned();
    // Other groups have kinds of the same names, such as OpenKruise's DaemonSet and Knative's Service.
    if (object["apiVersion"].as_str()).is_some_and(|version| version.contains('.')) {
        return;
    }
    match kind.strip_suffix("List") {
        Some(of) => {
            for item in super::tree::items_mut(object, "items") {
                visit(item, Some(of), act);
            }
        }
        None => act(&kind, object),
    }
}
