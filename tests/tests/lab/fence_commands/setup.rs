//! Setting up by the steps in the docs: `fence init`, `fence check`, and nothing more.

use nodebaton_tests::{
    fencing::{WORKER, Writer, apply_inventory},
    lab::{Lab, NODES},
};

use super::{assert_exits, fence};

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn a_list_of_nodes_is_all_that_automatic_fencing_needs() {
    let lab = Lab::exclusive();
    apply_inventory(&lab, NODES.map(|node| (node, node)));
    let writer = Writer::start(&lab, WORKER);
    assert_exits(fence(&lab, &["check"]), 0, &NODES);
    assert_eq!(lab.power_history(), []);

    lab.power_off(WORKER);
    writer.moves_without_overlap();
}
