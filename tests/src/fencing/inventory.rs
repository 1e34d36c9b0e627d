//! Fencing as `nodebaton fence init` sets it up.

use super::PASSWORD;
use crate::{commands::feed, lab::Lab, programs};

/// The name that `fence init` gives its policy.
pub const INIT_POLICY: &str = "bmcs";

/// Applies what `fence init --automatic` makes of a list. Each pair is a node, and the node whose BMC
/// the list gives it.
#[track_caller]
pub fn apply_inventory<'a>(lab: &Lab, wiring: impl IntoIterator<Item = (&'a str, &'a str)>) {
    let mut list = String::from("node,address,username,password,cipher\n");
    for (node, owner) in wiring {
        let number = owner.trim_start_matches("node-");
        list += &format!("{node},10.77.0.1:623{number},admin,{PASSWORD},3\n");
    }
    let mut init = programs::nodebaton();
    lab.apply(&feed(init.args(["fence", "init", "-", "--automatic"]), list).text());
}
