//! A sidecar that is not handed over, and its probes and hooks.

use std::process::{Command, Stdio};

use nodebaton_tests::rig::Process;

use super::*;

const MORE: [&str; 4] = [
    "--unit=side",
    "--env=kept",
    "--checksum=kept=configmap/c=1",
    "--requires=kept=configmap/c=SEEN_",
];

/// The shim's `exec` in a PID namespace of its own, which ends the follower as a container would.
pub fn in_container(rig: &Rig) -> Command {
    let mut command = Command::new("unshare");
    command.args([
        "--map-current-user",
        "--pid",
        "--mount-proc",
        "--kill-child",
        "setsid",
    ]);
    command
        .arg(programs::shim().get_program())
        .arg("exec")
        .current_dir(rig.path(""));
    command
}

fn exec(rig: &Rig, mode: &str, more: &[&str], script: &str) -> Command {
    let mut command = in_container(rig);
    command
        .args(FLAGS)
        .args(MORE)
        .args(more)
        .args(["--", "sh", "-c", script]);
    command.envs([("MODE", mode), ("SEEN_MODE", mode)]);
    command
}

#[test]
fn it_follows_edits_and_the_marker_whatever_it_signals_and_so_do_its_hooks() {
    let rig = Rig::default();
    create_pod(&rig, &[("mode", "good")]);
    let hook = |mode| {
        let script = "echo -n $MODE $SEEN_MODE $(cat conf/views/side/mode)";
        let hook = exec(&rig, mode, &["--helper"], script)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        move || String::from_utf8(hook.wait_with_output().unwrap().stdout).unwrap()
    };
    let post_start = hook("good");
    let script = "trap '' HUP; kill -HUP 0; until ! pgrep -f 'unit=[s]ide'; do :; done; touch started; exec sleep 600";
    let _sidecar = Process::start(exec(&rig, "good", &[], script), rig.path("sidecar.log"));
    assert_eq!(post_start(), "good good");
    wait::until("the follower to hide its arguments", || {
        rig.path("started").exists()
    });

    write_volume(&rig, &[("mode", "bad")]);
    wait::until("the edit", || rig.read("conf/views/side/mode") == "bad");
    assert_eq!(hook("bad")(), "bad bad");
    mark(&rig, BAD_RELEASE);
    wait::until("the copy", || rig.read("conf/views/side/mode") == "good");
    assert_eq!(hook("bad")(), "good good");
}

#[test]
fn it_starts_with_the_old_files_after_a_rollback_here_and_does_not_prolong_that() {
    let rig = Rig::default();
    create_pod(&rig, &[("mode", "good")]);
    let old = rig.member("v1").with(&FLAGS).start().until(Phase::Holding);
    update(&rig, &[("mode", "bad")]);
    let _new = roll_back(&rig, &old);
    let read = || {
        let output = exec(&rig, "good", &[], "cat conf/views/side/mode").output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert_eq!(read(), "good");
    update(&rig, &[("mode", "mended")]);
    assert_eq!(read(), "mended");
}
