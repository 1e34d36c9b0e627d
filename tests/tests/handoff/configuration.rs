//! The configuration that a daemon sees when it is started again.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
};

use nix::sys::signal::Signal;
use nodebaton_proto::handoff::format::Phase;
use nodebaton_tests::{
    programs,
    rig::{Rig, Shim},
    wait,
};

/// Writes the volume as the kubelet does.
fn write_volume(rig: &Rig, files: &[(&str, &str)]) {
    let live = rig.path("conf/live");
    fs::create_dir_all(&live).unwrap();
    let revision = format!("..{}", fs::read_dir(&live).unwrap().count());
    for (name, text) in files {
        let path = live.join(&revision).join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o440)).unwrap();
    }
    symlink(revision, live.join("..data_tmp")).unwrap();
    fs::rename(live.join("..data_tmp"), live.join("..data")).unwrap();
    for name in files.iter().filter_map(|(name, _)| name.split('/').next()) {
        if !live.join(name).is_symlink() {
            symlink(format!("..data/{name}"), live.join(name)).unwrap();
        }
    }
}

/// Returns once the shim has replaced its own link, as a daemon that watches it would see.
fn update(rig: &Rig, files: &[(&str, &str)]) {
    let (link, earlier) = (rig.path("conf/views/web/..data"), rig.path("earlier"));
    fs::hard_link(link, &earlier).unwrap();
    write_volume(rig, files);
    wait::until("a new link", || {
        fs::symlink_metadata(&earlier).unwrap().nlink() == 1
    });
    rig.remove("earlier");
}

fn install(rig: &Rig) {
    let mut install = programs::shim();
    install.current_dir(rig.path("")).args([
        "install",
        "--to=bin",
        "--config=conf",
        "--config-live=conf/token",
    ]);
    assert!(install.status().unwrap().success());
}

fn start(rig: &Rig, flag: &str) -> Shim {
    rig.member("v1").with(&[flag]).start().until(Phase::Holding)
}

fn serving(rig: &Rig, flag: &str) -> Shim {
    write_volume(rig, &[("mode", "good"), ("token", "1")]);
    install(rig);
    start(rig, flag)
}

fn roll_back(rig: &Rig, old: &Shim) -> Shim {
    rig.touch("v2.crash");
    let new = rig.member("v2").start().until(Phase::Failed);
    old.reaches(Phase::Holding);
    new
}

fn seen(rig: &Rig, name: &str) -> String {
    rig.read(&format!("conf/views/web/{name}"))
}

#[test]
fn the_copy_is_made_once_and_keeps_modes() {
    let rig = Rig::default();
    write_volume(&rig, &[("a/b", "old"), ("token", "1")]);
    install(&rig);
    write_volume(&rig, &[("a/b", "new"), ("token", "2")]);
    install(&rig);
    assert_eq!(
        [rig.read("conf/first/a/b"), rig.read("conf/first/token")],
        ["old", "2"]
    );
    assert_eq!(
        fs::metadata(rig.path("conf/first/a/b")).unwrap().mode() & 0o777,
        0o440
    );
}

#[test]
fn a_rollback_gets_the_first_files_until_the_next_change() {
    for flag in ["--config=conf", "--secret=conf"] {
        let rig = Rig::default();
        let old = serving(&rig, flag);
        update(&rig, &[("mode", "bad"), ("added", "x"), ("token", "1")]);
        wait::until("the new entry", || seen(&rig, "added") == "x");
        assert_eq!(seen(&rig, "mode"), "bad");

        let _new = roll_back(&rig, &old);
        assert_eq!(seen(&rig, "mode"), "good");
        assert!(!rig.path("conf/views/web/added").is_symlink());
        update(&rig, &[("mode", "bad"), ("added", "x"), ("token", "2")]);
        assert_eq!([seen(&rig, "mode"), seen(&rig, "token")], ["good", "2"]);
        update(&rig, &[("mode", "mended"), ("token", "2")]);
        assert_eq!(seen(&rig, "mode"), "mended");
    }
}

#[test]
fn a_late_update_does_not_undo_a_rollback() {
    let rig = Rig::default();
    let old = serving(&rig, "--config=conf");
    let _new = roll_back(&rig, &old);
    update(&rig, &[("mode", "bad"), ("token", "1")]);
    assert_eq!(seen(&rig, "mode"), "good");
    update(&rig, &[("mode", "mended"), ("token", "1")]);
    assert_eq!(seen(&rig, "mode"), "mended");
}

#[test]
fn a_restarted_container_gets_the_first_config_but_the_live_secret() {
    for (flag, expected) in [("--config=conf", "good"), ("--secret=conf", "new")] {
        let rig = Rig::default();
        let mut shim = serving(&rig, flag);
        update(&rig, &[("mode", "new"), ("token", "1")]);
        shim.process.end_with(Signal::SIGTERM);
        let _again = start(&rig, flag);
        assert_eq!(seen(&rig, "mode"), expected);
    }
}

#[test]
fn a_secret_that_was_rolled_back_stays_out_through_restarts_until_it_changes() {
    let rig = Rig::default();
    let mut shim = serving(&rig, "--secret=conf");
    update(&rig, &[("mode", "bad"), ("token", "1")]);
    roll_back(&rig, &shim).process.end_with(Signal::SIGTERM);
    let mut restart = || {
        shim.process.end_with(Signal::SIGTERM);
        shim = start(&rig, "--secret=conf");
        seen(&rig, "mode")
    };
    assert_eq!([restart(), restart()], ["good", "good"]);
    update(&rig, &[("mode", "mended"), ("token", "1")]);
    wait::until("the update", || seen(&rig, "mode") == "mended");
    assert_eq!(restart(), "mended");
}

#[test]
fn a_directory_that_was_not_prepared_is_refused() {
    let rig = Rig::default();
    let output = rig.member("v1").with(&["--config=conf"]).output();
    assert_eq!(output.status.code(), Some(125));
    assert!(String::from_utf8_lossy(&output.stderr).contains("install --config"));
    assert!(rig.journal().is_empty());
}
