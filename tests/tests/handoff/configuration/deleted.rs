//! A ConfigMap that is deleted, for which the kubelet empties an optional volume and sets no variable.

use std::process::Output;

use super::*;

const REQUIRED: &str = "--requires=conf=configmap/c=mode";
const ENV: [&str; 3] = [
    "--env=kept",
    "--env-live=IP",
    "--requires=kept=configmap/c=SEEN_",
];

fn start_requiring(rig: &Rig) -> Shim {
    install_with(rig, &[REQUIRED]);
    let member = rig.member("v1").with(&FLAGS).with(&[REQUIRED]);
    member.start().until(Phase::Holding)
}

fn assert_names_the_object(output: &Output, code: i32) {
    let error = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{error}");
    assert!(error.contains("configmap/c is missing"), "{error}");
}

#[test]
fn a_daemon_keeps_its_last_files_until_the_object_is_back() {
    let rig = Rig::default();
    write_volume(&rig, &[("mode", "first")]);
    project(&rig, "marker", &[]);
    let mut shim = start_requiring(&rig);
    update(&rig, &[("mode", "edited")]);

    // However late the shim learns of it, no read fails.
    shim.process.freeze();
    write_volume(&rig, &[]);
    assert_eq!(seen(&rig, "mode"), "edited");
    shim.process.signal(Signal::SIGCONT);
    update(&rig, &[]);
    assert_eq!(seen(&rig, "mode"), "edited");

    shim.process.end_with(Signal::SIGTERM);
    let _shim = start_requiring(&rig);
    assert_eq!(
        [seen(&rig, "mode"), rig.read("conf/boot/mode")],
        ["edited", "first"]
    );
    update(&rig, &[("mode", "back")]);
    assert_eq!(seen(&rig, "mode"), "back");
}

#[test]
fn files_that_a_power_cut_has_emptied_are_not_shown() {
    let rig = Rig::default();
    write_volume(&rig, &[("mode", "first")]);
    project(&rig, "marker", &[]);
    start_requiring(&rig).process.end_with(Signal::SIGTERM);
    rig.remove("conf/views/web/..data/mode");
    rig.touch("conf/views/web/..data/mode");
    write_volume(&rig, &[]);
    let _shim = start_requiring(&rig);
    assert_eq!(seen(&rig, "mode"), "first");
}

#[test]
fn a_pod_with_no_copy_does_not_start_without_the_object() {
    for (flag, others) in [
        (REQUIRED, &[("other", "1")][..]),
        ("--requires=conf=configmap/c=", &[]),
    ] {
        let rig = Rig::default();
        write_volume(&rig, others);
        let mut install = programs::shim();
        install
            .current_dir(rig.path(""))
            .args(["install", "--to=bin", FLAGS[0], flag]);
        assert_names_the_object(&install.output().unwrap(), 1);
        write_volume(&rig, &[("mode", "late")]);
        assert!(install.status().unwrap().success());
        assert_eq!(rig.read("conf/boot/mode"), "late");
    }
    let rig = Rig::default();
    assert_names_the_object(&rig.member("v1").with(&ENV).output(), 125);
    assert!(rig.journal().is_empty());
}

#[test]
fn a_container_has_its_earlier_variables_and_not_their_second_reading() {
    const SCRIPT: &str = r#"echo "$MODE $PORT ${SEEN_MODE-hidden} $0" >seen"#;
    let in_daemon = |rig: &Rig, variables: &[&str], argument: &str| {
        let member = (rig
            .member("v1")
            .with(&ENV)
            .with(&["--ready=exec:env >check; test -s seen"]))
        .under(&[&["env"], variables].concat())
        .running(&["sh", "-c", &format!("{SCRIPT}; exec sleep 600"), argument]);
        let mut shim = member.start();
        shim.until_record("readiness", |it| it.ready);
        assert!(rig.read("check").contains("MODE=good") && !rig.read("check").contains("SEEN_"));
        shim.process.end_with(Signal::SIGTERM);
    };
    let in_init_container = |rig: &Rig, variables: &[&str], argument: &str| {
        let mut exec = programs::shim();
        exec.current_dir(rig.path("")).arg("exec").args(ENV);
        exec.envs(variables.iter().map(|it| it.split_once('=').unwrap()));
        assert!(
            exec.args(["--", "sh", "-c", SCRIPT, argument])
                .status()
                .unwrap()
                .success()
        );
    };
    for run in [in_daemon, in_init_container] {
        let rig = Rig::default();
        run(
            &rig,
            &["SEEN_MODE=good", "MODE=good", "PORT=80", "IP=10.0.0.1"],
            "10.0.0.1:80",
        );
        assert_eq!(rig.read("seen"), "good 80 hidden 10.0.0.1:80\n");
        rig.remove("seen");
        run(
            &rig,
            &["MODE=of-the-image", "IP=10.0.0.2"],
            "10.0.0.2:$(PORT)",
        );
        assert_eq!(rig.read("seen"), "good 80 hidden 10.0.0.2:80\n");
    }
}

#[test]
fn an_object_that_the_bad_release_has_dropped_comes_from_the_copy_although_it_is_optional() {
    let rig = Rig::default();
    let _shim = serving(&rig);
    update(&rig, &[]);
    wait::until("the file to go", || {
        !rig.path("conf/views/web/mode").is_symlink()
    });
    mark(&rig, "");
    wait::until("the copy", || seen(&rig, "mode") == "good");
}
