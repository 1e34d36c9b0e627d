//! What a failed test prints about the cluster.

use std::{fs, path::PathBuf};

use super::{AGENT_NAMESPACE, DIRECTORY, Lab, nodes};

const LOG_LINES: usize = 60;

impl Lab {
    pub(super) fn print_diagnostics(&self) {
        let node_columns = r"--output=custom-columns=NAME:.metadata.name,READY:.status.conditions[-1].status,TAINTS:.spec.taints[*].key,HANDOFF:.metadata.annotations.nodebaton\.io/handoff,FENCE:.metadata.annotations.nodebaton\.io/fence";
        let queries: [&[&str]; 6] = [
            &["nodes", node_columns],
            &["daemonsets,statefulsets,pods", "--output=wide"],
            &["events", "--sort-by=.lastTimestamp"],
            &["volumeattachments"],
            &["pods,leases", "-n", AGENT_NAMESPACE, "--output=wide"],
            &[
                "nodebaton,configmaps",
                "-n",
                AGENT_NAMESPACE,
                "--output=yaml",
            ],
        ];
        for query in queries {
            let answer = self.try_kubectl(&[&["get", "--request-timeout=10s"], query].concat());
            let (Ok(text) | Err(text)) = answer;
            eprintln!("\n---- {}\n{text}", query[0]);
        }
        for node in self.nodes() {
            let power = if self.is_on(node) { "on" } else { "off" };
            let record = nodes::whole_bmc_record(node);
            eprintln!(
                "\n---- {node} is {power}; since the lab came up its BMC switched {record:?}"
            );
            for namespace in [AGENT_NAMESPACE, self.namespace()] {
                let lines = container_logs(node, namespace);
                let last = &lines[lines.len().saturating_sub(LOG_LINES)..];
                eprintln!("-- logs of {namespace}\n{}", last.join("\n"));
            }
        }
    }
}

/// The output of a namespace's containers on a node, merged in order of time.
pub(super) fn container_logs(node: &str, namespace: &str) -> Vec<String> {
    let prefix = format!("{namespace}_");
    let files = children(DIRECTORY.join(node).join("var-log/pods"))
        .filter(|pod| {
            pod.file_name()
                .unwrap()
                .to_string_lossy()
                .starts_with(&prefix)
        })
        .flat_map(children)
        .flat_map(children);
    let mut entries = Vec::new();
    for file in files {
        // Each line is "TIME STREAM FLAG TEXT".
        for line in String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).lines() {
            if let [time, _, _, text] = line.splitn(4, ' ').collect::<Vec<_>>()[..] {
                // Trailing zeros of the fraction are left out, so the Z would sort wrongly.
                entries.push((time.trim_end_matches('Z').to_owned(), text.to_owned()));
            }
        }
    }
    entries.sort_by(|a, b| a.0.cmp(&b.0));
    entries.into_iter().map(|(_, text)| text).collect()
}

/// The kubelet may remove a directory at any moment.
fn children(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    entries.flatten().map(|entry| entry.path())
}
