//! The examples that set fencing up.

use std::fs;

use nodebaton_tests::programs;
use serde_json::Value;

fn objects_of_examples() -> Vec<Value> {
    let files = fs::read_dir(programs::repository().join("daemonset/examples")).unwrap();
    (files.map(|file| file.unwrap().path()))
        .filter(|path| path.extension().is_some_and(|it| it == "yaml"))
        .flat_map(|path| {
            serde_saphyr::from_multiple::<Value>(&fs::read_to_string(path).unwrap()).unwrap()
        })
        .collect()
}

/// A job would switch a node, and one that is named after its node would stall Node Health Check.
#[test]
fn no_example_orders_a_fence() {
    let objects = objects_of_examples();
    assert!(objects.iter().any(|it| it["kind"] == "FencePolicy"));
    for object in objects {
        assert_ne!(object["kind"], "FenceJob", "{object}");
        if object["kind"] == "FenceJobTemplate" {
            let annotations = &object["metadata"]["annotations"];
            let unique_names = &annotations["remediation.medik8s.io/multiple-templates-support"];
            assert_eq!(unique_names, "true", "{object}");
        }
    }
}

#[test]
fn the_health_check_fences_one_worker_of_any_number_but_never_most_of_them() {
    let objects = objects_of_examples();
    let check = objects.iter().find(|it| it["kind"] == "NodeHealthCheck");
    let spec = &check.unwrap()["spec"];
    for workers in 1..=100_u32 {
        // Node Health Check takes exactly one of the two fields, and rounds either up.
        let scaled = |field: &str| {
            let percent: u32 = spec[field].as_str()?.strip_suffix('%')?.parse().ok()?;
            Some((workers * percent).div_ceil(100))
        };
        let may_fail = match (scaled("minHealthy"), scaled("maxUnhealthy")) {
            (Some(healthy), None) => workers - healthy,
            (None, Some(unhealthy)) => unhealthy,
            other => panic!("{other:?}"),
        };
        let sensible = 1..=(workers / 2).max(1);
        assert!(sensible.contains(&may_fail), "{may_fail} of {workers}");
    }
}
