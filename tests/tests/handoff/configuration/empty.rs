//! An object that is empty in the pod's release. A controller may fill it, and so may the next release.

use super::*;

const EMPTY: [&str; 2] = ["--empty=configmap/c", "--requires=conf=configmap/c="];

/// The object is filled once the daemon runs.
fn serving_filled(rig: &Rig) -> Shim {
    write_volume(rig, &[]);
    project(rig, "marker", &[]);
    install_with(rig, &EMPTY);
    let shim = (rig.member("v1").with(&FLAGS).with(&EMPTY).start()).until(Phase::Holding);
    update(rig, &[("mode", "filled")]);
    shim
}

#[test]
fn a_rollback_empties_it_only_if_the_failed_release_has_filled_it() {
    for (digest, expected) in [(1, "filled"), (2, "")] {
        let rig = Rig::default();
        let old = serving_filled(&rig);
        project(&rig, "new/live", &[]);
        let mut install = programs::shim();
        install
            .current_dir(rig.path(""))
            .args(["install", "--to=bin", "--config=new"]);
        install.arg(format!("--checksum=new=configmap/c={digest}"));
        assert!(
            install
                .arg("--dir")
                .arg(rig.dir())
                .status()
                .unwrap()
                .success()
        );
        let _new = roll_back(&rig, &old);
        assert_eq!(seen(&rig, "mode"), expected);
    }
}

#[test]
fn the_marker_empties_it_only_if_the_bad_release_has_filled_it() {
    let rig = Rig::default();
    let _shim = serving_filled(&rig);
    mark(&rig, "configmap/a=0");
    update(&rig, &[("mode", "renewed")]);
    wait::until("the renewal", || seen(&rig, "mode") == "renewed");
    update(&rig, &[]);
    assert_eq!(seen(&rig, "mode"), "renewed");

    update(&rig, &[("mode", "bad")]);
    mark(&rig, BAD_RELEASE);
    wait::until("the copy", || seen(&rig, "mode").is_empty());
}

#[test]
fn a_container_starts_without_its_variables_and_never_has_their_second_reading() {
    let rig = Rig::default();
    fs::create_dir(rig.path("env")).unwrap();
    let flags = [EMPTY[0], "--requires=env/kept=configmap/c=SEEN_"];
    assert_eq!(run_init_container(&rig, "a", &flags), "a a\n");
    let hiding = [EMPTY[0], "--requires=env/kept=configmap/c=MODE"];
    assert_eq!(run_init_container(&rig, "a", &hiding), "a\n");
}
