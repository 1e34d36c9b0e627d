//! The encrypted copies on the host, which outlast the pod's volumes.

use super::*;

/// Starts a shim that has no copy of its own, and gives the DaemonSet its key only then.
fn store_key_late(rig: &Rig) {
    let mut shim = rig
        .member("v1")
        .with(&[FLAGS[2], KEY])
        .start()
        .until(Phase::Holding);
    assert!(!rig.path("key/disk/encrypted").exists());
    project(rig, "marker", &[("key", "k")]);
    wait::until("the stored key", || rig.path("key/disk/encrypted").exists());
    shim.process.end_with(Signal::SIGTERM);
}

fn assert_hidden(rig: &Rig, dir: &str, secret: &[u8]) {
    let stored = fs::read(rig.path(dir).join("disk/encrypted")).unwrap();
    assert!(!stored.windows(secret.len()).any(|it| it == secret));
}

#[test]
fn copies_from_before_the_daemon_set_had_a_key_outlast_the_pod_s_volumes_in_encrypted_form() {
    let rig = Rig::default();
    write_volume(&rig, &[("mode", "good")]);
    project(&rig, "marker", &[]);
    boot(&rig);
    run_init_container(&rig, "good", &[KEY]);
    store_key_late(&rig);
    assert_hidden(&rig, "conf", b"good");
    assert_hidden(&rig, "conf", b"mode");
    assert_hidden(&rig, "env", b"good");
    assert_hidden(&rig, "key", &fs::read(rig.path("key/memory/key")).unwrap());

    write_volume(&rig, &[("mode", "bad")]);
    for (key, expected) in [("k", "good"), ("another", "bad")] {
        project(&rig, "marker", &[("key", key), ("checksum", BAD_RELEASE)]);
        boot(&rig);
        assert_eq!(
            run_init_container(&rig, "bad", &[KEY]),
            format!("{expected} {expected}\n")
        );
        let mut shim = start(&rig);
        assert_eq!(seen(&rig, "mode"), expected);
        shim.process.end_with(Signal::SIGTERM);
        assert_eq!(rig.read("conf/boot/mode"), expected);
        assert_eq!(
            fs::metadata(rig.path("conf/boot/mode")).unwrap().mode() & 0o777,
            0o440
        );
    }
}

#[test]
fn a_daemon_s_variables_outlast_the_pod_s_volumes() {
    let rig = Rig::default();
    let flags = [
        "--env=env/kept",
        "--checksum=env/kept=configmap/c=1",
        FLAGS[2],
        KEY,
    ];
    let launch = |mode: &str| {
        boot(&rig);
        let variable = format!("MODE={mode}");
        let member = (rig.member("v1").with(&flags).under(&["env", &variable])).running(&[
            "sh",
            "-c",
            "echo $MODE >seen; exec sleep 600",
        ]);
        let mut shim = member.start();
        shim.until_record("readiness", |it| it.ready);
        wait::until("the copy", || rig.path("env/disk/encrypted").exists());
        shim.process.end_with(Signal::SIGTERM);
        rig.read("seen")
    };
    write_volume(&rig, &[]);
    project(&rig, "marker", &[("key", "k")]);
    assert_eq!(launch("good"), "good\n");
    project(&rig, "marker", &[("key", "k"), ("checksum", BAD_RELEASE)]);
    assert_eq!(launch("bad"), "good\n");
}

#[test]
fn a_new_pod_deletes_the_copies_of_ended_pods_once_it_knows_which_pod_runs() {
    let rig = Rig::default();
    let mut ended = serving(&rig);
    ended.process.end_with(Signal::SIGTERM);
    for id in ["older", "own", "v1", "v2"] {
        fs::create_dir_all(rig.path("copies").join(id).join("part")).unwrap();
    }
    let left = || {
        let lock_dir = format!("--dir={}", rig.dir().display());
        install_with(&rig, &["--copies=copies", "--id=own", &lock_dir]);
        let left = fs::read_dir(rig.path("copies")).unwrap();
        let mut left = Vec::from_iter(left.map(|it| it.unwrap().file_name()));
        left.sort();
        left
    };
    assert_eq!(left(), ["older", "own", "v1", "v2"]);
    let _shim = rig.member("v2").start().until(Phase::Holding);
    assert_eq!(left(), ["own", "v2"]);
}
