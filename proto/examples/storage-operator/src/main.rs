//! The part of a storage operator that deals with one node's maintenance.
//!
//! `storage-operator NODE REBUILD_SECONDS OFFSET_SECONDS` keeps a hold on the Node, lets go of it once
//! the drain waits for it, and prints `wait` or `rebuild` whenever that changes. It depends on
//! `nodebaton-proto` alone, and leaves talking to the cluster to kubectl.

use std::{
    env,
    error::Error,
    process::Command,
    thread,
    time::{Duration, SystemTime},
};

use nodebaton_proto::{
    maintenance::{Advice, MaintenanceReport, Phase},
    names::{HOLD_PREFIX, MAINTENANCE_ANNOTATION},
};

#[expect(
    clippy::disallowed_methods,
    reason = "the library leaves the clock to its caller"
)]
fn main() -> Result<(), Box<dyn Error>> {
    let [_, node, rebuild_time, offset] = &Vec::from_iter(env::args())[..] else {
        return Err("usage: storage-operator NODE REBUILD_SECONDS OFFSET_SECONDS".into());
    };
    let rebuild_time = Duration::from_secs(rebuild_time.parse()?);
    let offset = Duration::from_secs(offset.parse()?);
    let (mut holding, mut said) = (None, "");
    loop {
        let report = report(node)?;
        let now = SystemTime::now().try_into()?;
        let action = match report
            .as_ref()
            .map(|it| it.outlook().advise(rebuild_time, offset, now))
        {
            None => "serve",
            Some(Advice::Wait { .. }) => "wait",
            Some(Advice::Rebuild(_)) => "rebuild",
        };

        // The hold stands before anybody asks, so that no drain can get ahead of it.
        let must_hold = report.is_none_or(|report| report.phase == Phase::Pending);
        if holding != Some(must_hold) {
            // Before it lets go, a real operator moves its primaries off the node.
            let change = if must_hold { "=moving primaries" } else { "-" };
            let hold = format!("{HOLD_PREFIX}example-storage{change}");
            kubectl(&["annotate", "--overwrite", "node", node, &hold])?;
            holding = Some(must_hold);
        }
        if action != said {
            println!("{action}");
            said = action;
        }
        thread::sleep(Duration::from_secs(1));
    }
}

fn report(node: &str) -> Result<Option<MaintenanceReport>, Box<dyn Error>> {
    let key = MAINTENANCE_ANNOTATION.replace('.', r"\.");
    let path = format!("--output=jsonpath={{.metadata.annotations.{key}}}");
    let annotation = kubectl(&["get", "node", node, &path])?;
    Ok((!annotation.is_empty())
        .then(|| annotation.parse())
        .transpose()?)
}

fn kubectl(arguments: &[&str]) -> Result<String, Box<dyn Error>> {
    let output = Command::new("kubectl").args(arguments).output()?;
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout)?),
        false => Err(String::from_utf8_lossy(&output.stderr).into()),
    }
}
