//! The variables and arguments that a container starts with again.

use super::*;

#[test]
fn under_the_marker_a_container_starts_with_its_last_good_variables_and_its_new_address() {
    let rig = Rig::default();
    let flags = [
        "--env=kept",
        "--env-live=IP",
        "--checksum=kept=configmap/c=1",
        FLAGS[2],
    ];
    let launch = |mode: &str, ip: &str, more: &[&str]| {
        let script = r#"echo "$MODE $IP $ADDED $0 $1" >seen; exec sleep 600"#;
        let variables = [format!("MODE={mode}"), format!("IP={ip}")];
        let member = (rig.member("v1").with(&flags))
            .under(&[&["env", &variables[0], &variables[1]], more].concat())
            .running(&["sh", "-c", script, mode, &format!("{ip}:80")]);
        let mut shim = member.start();
        shim.until_record("readiness", |it| it.ready);
        shim.process.end_with(Signal::SIGTERM);
        rig.read("seen")
    };
    assert_eq!(
        launch("good", "10.0.0.1", &[]),
        "good 10.0.0.1  good 10.0.0.1:80\n"
    );
    assert_eq!(
        fs::metadata(rig.path("kept")).unwrap().mode() & 0o777,
        0o600
    );
    assert_eq!(
        launch("edited", "10.0.0.1", &[]),
        "edited 10.0.0.1  edited 10.0.0.1:80\n"
    );
    mark(&rig, BAD_RELEASE);
    assert_eq!(
        launch("bad", "10.0.0.2", &["ADDED=x"]),
        "edited 10.0.0.2  edited 10.0.0.2:80\n"
    );
}

#[test]
fn the_variables_are_kept_though_the_daemon_hands_over_as_soon_as_it_is_ready() {
    let rig = Rig::default();
    rig.touch("v1.unready");
    let _old = (rig.member("v1").with(&["--env=kept"]).start()).until(Phase::Starting);
    let new = rig.member("v2").start().until(Phase::Candidate);
    rig.remove("v1.unready");
    new.reaches(Phase::Holding);
    assert!(rig.path("kept").exists());
}

#[test]
fn under_the_marker_an_init_container_has_its_earlier_variables() {
    let rig = Rig::default();
    fs::create_dir(rig.path("env")).unwrap();
    let run = |mode| run_init_container(&rig, mode, &[]);
    // A start before the marker is there must not cost the kept ones.
    assert_eq!([run("good"), run("bad")], ["good good\n", "bad bad\n"]);
    mark(&rig, BAD_RELEASE);
    assert_eq!(run("bad"), "good good\n");
}
