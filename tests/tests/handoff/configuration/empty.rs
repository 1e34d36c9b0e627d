//! An object with no content in the pod's release. A controller may fill it, and so may the next release.

use super::*;

const EMPTY: [&str; 2] = [
    "--checksum=conf=configmap/c=empty",
    "--requires=conf=configmap/c=",
];
const OWN_RELEASE: &str = "configmap/c=empty";

/// The object gets the file once the daemon runs.
fn serving_filled(rig: &Rig, name: &str) -> Shim {
    write_volume(rig, &[]);
    project(rig, "marker", &[]);
    install_with(rig, &EMPTY);
    let shim = (rig.member("v1").with(&FLAGS).with(&EMPTY).start()).until(Phase::Holding);
    update(rig, &[(name, "filled")]);
    wait::until("the file", || seen(rig, name) == "filled");
    shim
}

/// Returns once the shim knows that another release has filled the object.
fn announce_filling(rig: &Rig, key: &str) {
    project(rig, "marker", &[(key, BAD_RELEASE)]);
    wait::until("the note", || rig.path("conf/started/web.filled").exists());
}

#[test]
fn a_rollback_empties_it_only_if_the_failed_release_has_filled_it_and_not_with_a_certificate() {
    for (name, digest, expected) in [
        ("mode", "empty", "filled"),
        ("mode", "blank-1", ""),
        ("mode", "2", ""),
        ("tls.crt", "2", "filled"),
    ] {
        let rig = Rig::default();
        let old = serving_filled(&rig, name);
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
        assert_eq!(seen(&rig, name), expected, "{name} {digest}");
    }
}

#[test]
fn the_marker_takes_back_only_what_the_bad_release_has_filled_in_and_no_certificate() {
    let rig = Rig::default();
    let _shim = serving_filled(&rig, "mode");
    mark(&rig, "configmap/a=0");
    update(&rig, &[("mode", "renewed")]);
    wait::until("the renewal", || seen(&rig, "mode") == "renewed");
    update(&rig, &[]);
    assert_eq!(seen(&rig, "mode"), "renewed");

    update(&rig, &[("mode", "bad")]);
    mark(&rig, BAD_RELEASE);
    wait::until("the copy", || seen(&rig, "mode").is_empty());
    write_volume(&rig, &[("mode", "bad"), ("tls/tls.crt", "issued")]);
    wait::until("the certificate", || seen(&rig, "tls/tls.crt") == "issued");
    assert_eq!(seen(&rig, "mode"), "");
}

#[test]
fn a_config_map_that_is_empty_again_loses_an_edit_and_keeps_a_certificate() {
    for (name, expected) in [("mode", ""), ("ca.crt", "filled")] {
        let rig = Rig::default();
        create_pod(&rig, &[]);
        let _shim = (rig.member("v1").with(&FLAGS).with(&EMPTY[..1]).start()).until(Phase::Holding);
        update(&rig, &[(name, "filled")]);
        update(&rig, &[]);
        assert_eq!(seen(&rig, name), expected);
    }
}

#[test]
fn what_a_release_has_filled_in_goes_when_that_release_is_undone() {
    // The first is a rollout that is undone by hand, with no suspension.
    for announcement in ["release", "checksum"] {
        for (name, is_restarted) in [("mode", false), ("ca.crt", false), ("ca.crt", true)] {
            let rig = Rig::default();
            let mut shim = serving_filled(&rig, name);
            announce_filling(&rig, announcement);
            project(&rig, "marker", &[("release", OWN_RELEASE)]);
            wait::until("the file", || seen(&rig, name) == "filled");
            if is_restarted {
                shim.process.end_with(Signal::SIGTERM);
            }
            write_volume(&rig, &[]);
            if is_restarted {
                shim = rig.member("v1").with(&FLAGS).with(&EMPTY).start();
            }
            wait::until("the file to go", || seen(&rig, name).is_empty());
            drop(shim);
        }
    }
}

#[test]
fn a_controller_s_file_outlasts_a_release_that_deletes_its_object() {
    let rig = Rig::default();
    let _shim = serving_filled(&rig, "token");
    project(&rig, "marker", &[("release", "configmap/a=0")]);
    update(&rig, &[("token", "renewed")]);
    update(&rig, &[]);
    assert_eq!(seen(&rig, "token"), "renewed");
}

#[test]
fn what_a_release_has_filled_in_goes_when_the_next_does_without_the_object() {
    let rig = Rig::default();
    let _shim = serving_filled(&rig, "tls.crt");
    update(&rig, &[("tls.crt", "filled"), ("mode", "bad")]);
    announce_filling(&rig, "release");
    project(&rig, "marker", &[("release", "configmap/a=0")]);
    wait::until("the file to go", || seen(&rig, "mode").is_empty());
    for tls in ["renewed", "again"] {
        update(&rig, &[("tls.crt", tls), ("mode", "bad")]);
        assert_eq!([seen(&rig, "tls.crt"), seen(&rig, "mode")], [tls, ""]);
    }
    update(&rig, &[]);
    assert_eq!([seen(&rig, "tls.crt"), seen(&rig, "mode")], ["again", ""]);
}

#[test]
fn an_undone_release_leaves_the_first_files_and_a_later_deletion_leaves_the_last() {
    let rig = Rig::default();
    write_volume(&rig, &[("tls.crt", "first")]);
    project(&rig, "marker", &[("release", OWN_RELEASE)]);
    install_with(&rig, &EMPTY);
    let _shim = (rig.member("v1").with(&FLAGS).with(&EMPTY).start()).until(Phase::Holding);
    update(&rig, &[("tls.crt", "first"), ("mode", "bad")]);
    announce_filling(&rig, "release");

    project(&rig, "marker", &[("release", OWN_RELEASE)]);
    update(&rig, &[]);
    assert_eq!([seen(&rig, "tls.crt"), seen(&rig, "mode")], ["first", ""]);

    write_volume(&rig, &[("tls.crt", "renewed")]);
    wait::until("the renewal", || seen(&rig, "tls.crt") == "renewed");
    update(&rig, &[]);
    assert_eq!(seen(&rig, "tls.crt"), "renewed");
}

#[test]
fn the_variables_that_a_release_has_put_in_a_secret_go_when_that_release_is_undone() {
    let flags = [
        "--env=kept",
        "--checksum=kept=secret/s=empty",
        "--requires=kept=secret/s=SEEN_",
        "--ready=exec:test -e ready",
        FLAGS[2],
    ];
    // The marker has one release at the daemon's start, and may have another once it is ready.
    let launch = |rig: &Rig, releases: [&str; 2], variables: &[&str]| {
        project(rig, "marker", &[("release", releases[0])]);
        let member = (rig.member("v1").with(&flags))
            .under(&[&["env"], variables].concat())
            .running(&["sh", "-c", "echo -n [$MODE] >seen; exec sleep 600"]);
        let mut shim = member.start();
        wait::until("the daemon's start", || !rig.read("seen").is_empty());
        project(rig, "marker", &[("release", releases[1])]);
        rig.touch("ready");
        shim.until_record("readiness", |it| it.ready);
        shim.process.end_with(Signal::SIGTERM);
        let seen = rig.read("seen");
        rig.remove("seen");
        rig.remove("ready");
        seen
    };
    let (own, bad) = ("secret/s=empty", "secret/s=2");
    for releases in [[bad, own], [own, bad]] {
        let rig = Rig::default();
        assert_eq!(launch(&rig, [own, own], &[]), "[]");
        let filled = launch(&rig, releases, &["MODE=bad", "SEEN_MODE=bad"]);
        assert_eq!(filled, "[bad]");
        assert_eq!(launch(&rig, [own, own], &[]), "[]", "{releases:?}");
    }
}

#[test]
fn the_variables_that_a_controller_has_put_in_a_secret_outlast_its_deletion() {
    for (first, expected) in [("SEEN_TOKEN", "first"), ("OTHER", "second")] {
        let rig = Rig::default();
        let run = |variable, mode| {
            let mut exec = programs::shim();
            exec.current_dir(rig.path(""))
                .env(variable, "x")
                .env("MODE", mode);
            exec.args([
                "exec",
                "--env=kept",
                "--checksum=kept=secret/s=empty",
                "--requires=kept=secret/s=SEEN_",
            ]);
            exec.args(["--", "sh", "-c", "echo -n $MODE"])
                .output()
                .unwrap()
                .stdout
        };
        run(first, "first");
        assert_eq!(run("OTHER", "second"), expected.as_bytes());
    }
}

#[test]
fn a_container_starts_without_its_variables_and_never_has_their_second_reading() {
    let rig = Rig::default();
    fs::create_dir(rig.path("env")).unwrap();
    let run = |requires| {
        run_init_container(
            &rig,
            "a",
            &["--checksum=env/kept=configmap/c=empty", requires],
        )
    };
    assert_eq!(run("--requires=env/kept=configmap/c=SEEN_"), "a a\n");
    assert_eq!(run("--requires=env/kept=configmap/c=MODE"), "a\n");
}
