//! Reads the XML in which an agent describes itself.

use nodebaton_proto::{
    fence::protocol::{Capture, Kind, Metadata, Parameter},
    text::one_line,
};
use roxmltree::{Document, Node, ParsingOptions};

/// Real metadata has four levels and some hundred elements. The parser recurses at each level.
const MAX_NODES: u32 = 4096;

/// The messages continue "the metadata of AGENT".
#[derive(Debug, thiserror::Error)]
pub(super) enum Unreadable {
    #[error("is longer than the limit of 256 KiB")]
    TooLong,
    #[error("is not valid XML: {0}")]
    Xml(String),
    #[error("has no resource-agent element, so this is not a fence agent")]
    NotAnAgent,
}

pub(super) fn parse(output: &Capture) -> Result<Metadata, Unreadable> {
    if output.is_cut() {
        return Err(Unreadable::TooLong);
    }
    let text = String::from_utf8_lossy(output.whole_lines());
    let options = ParsingOptions {
        // Agents written after the OCF examples name a DTD. It is never fetched.
        allow_dtd: true,
        nodes_limit: MAX_NODES,
        ..ParsingOptions::default()
    };
    let document = Document::parse_with_options(text.trim_start(), options)
        .map_err(|error| Unreadable::Xml(one_line(&error.to_string(), 200)))?;
    let root = document.root_element();
    if !root.has_tag_name("resource-agent") {
        return Err(Unreadable::NotAnAgent);
    }

    let listed: Vec<_> = elements(root, "parameter").collect();
    let is_replaced = |node: &Node| {
        let name = node.attribute("name");
        let replaces = |new: &Node| new != node && new.attribute("obsoletes") == name;
        name.is_none() || listed.iter().any(replaces)
    };
    let current = listed.iter().filter(|node| !is_replaced(node));
    let actions = elements(root, "action").filter_map(|node| attribute(node, "name"));
    Ok(Metadata {
        description: attribute(root, "shortdesc").unwrap_or_else(|| description(root)),
        parameters: current.map(|node| parameter(*node)).collect(),
        actions: actions.collect(),
    })
}

fn parameter(node: Node) -> Parameter {
    let content = elements(node, "content").next();
    let choices = elements(node, "option").filter_map(|option| attribute(option, "value"));
    Parameter {
        name: attribute(node, "name").unwrap_or_default(),
        old_names: attribute(node, "obsoletes").into_iter().collect(),
        flags: flags(node),
        kind: match content.and_then(|content| content.attribute("type")) {
            Some("boolean") => Kind::Boolean,
            Some("integer") => Kind::Integer,
            Some("second") => Kind::Seconds,
            Some("select") => Kind::Select,
            _ => Kind::String,
        },
        choices: choices.collect(),
        default: content.and_then(|content| attribute(content, "default")),
        required: node.attribute("required") == Some("1"),
        description: description(node),
    }
}

/// From `<getopt mixed="-a, --ip=[ip]"/>`.
fn flags(node: Node) -> Vec<String> {
    let spelt = elements(node, "getopt").find_map(|getopt| getopt.attribute("mixed"));
    let words = spelt.unwrap_or_default().split([',', ' ', '=']);
    (words.filter(|word| word.starts_with('-')).map(String::from)).collect()
}

fn elements<'a, 'input>(
    within: Node<'a, 'input>,
    tag: &'static str,
) -> impl Iterator<Item = Node<'a, 'input>> {
    within
        .descendants()
        .filter(move |node| node.has_tag_name(tag))
}

fn attribute(node: Node, name: &str) -> Option<String> {
    node.attribute(name).map(|text| one_line(text, 200))
}

fn description(node: Node) -> String {
    let short = node.children().find(|node| node.has_tag_name("shortdesc"));
    let text = short.and_then(|node| node.text()).unwrap_or_default();
    one_line(&text.split_whitespace().collect::<Vec<_>>().join(" "), 400)
}
