//! Real servers through `inject`, with no annotation and no option.

use std::thread;

use nodebaton_tests::{
    lab::{Lab, NODES},
    servers::{Backend, Deployment, SERVERS},
    wait,
};

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn seven_real_servers_upgrade_and_fail_no_request_on_a_new_connection() {
    let lab = &Lab::shared();
    lab.load_servers();
    let backend = &Backend::start(lab);
    let upgrade = |server, node| {
        let deployment = Deployment::injected(lab, server, node, backend);
        deployment.roll_out(1);
        let seen = deployment.under_load(|| {
            deployment.roll_out(2);
            deployment.await_old_pods();
        });
        assert_eq!(seen.failures_on_new_connections(), 0, "{seen:?}");
        for traffic in [&seen.quick, &seen.slow] {
            assert!(
                traffic.answers.keys().eq(["release-1", "release-2"]),
                "{seen:?}"
            );
        }
        wait::until("the report", || {
            deployment.last_handoff()["result"] == "HandedOver"
        });
    };
    thread::scope(|scope| {
        for (server, node) in SERVERS.into_iter().zip(NODES.into_iter().cycle()) {
            let named = thread::Builder::new().name(server.name.into());
            named
                .spawn_scoped(scope, move || upgrade(server, node))
                .unwrap();
        }
    });
}
