//! The configuration that a daemon sees when it is started again.

mod deleted;
mod empty;
mod exhausted_node;
mod host_copies;
mod projected;
mod sidecar;
mod variables;

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
};

use nix::sys::signal::Signal;
use nodebaton_core::handoff::format::Phase;
use nodebaton_tests::{
    programs,
    rig::{Rig, Shim},
    wait,
};

const FLAGS: [&str; 3] = [
    "--config=conf",
    "--checksum=conf=configmap/c=1",
    "--marker=marker",
];
const KEY: &str = "--key=key";
const BAD_RELEASE: &str = "configmap/a=0,configmap/c=2";

fn write_volume(rig: &Rig, files: &[(&str, &str)]) {
    project(rig, "conf/live", files);
}

fn mark(rig: &Rig, checksum: &str) {
    project(rig, "marker", &[("checksum", checksum)]);
}

/// Writes a volume as the kubelet does.
fn project(rig: &Rig, dir: &str, files: &[(&str, &str)]) {
    let live = rig.path(dir);
    fs::create_dir_all(&live).unwrap();
    let revision = format!("..{}", fs::read_dir(&live).unwrap().count());
    fs::create_dir(live.join(&revision)).unwrap();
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
    install_with(rig, &[]);
}

fn install_with(rig: &Rig, more: &[&str]) {
    let mut install = programs::shim();
    install
        .current_dir(rig.path(""))
        .args(["install", "--to=bin"])
        .args(FLAGS)
        .args(more);
    assert!(install.status().unwrap().success());
}

fn start(rig: &Rig) -> Shim {
    rig.member("v1").with(&FLAGS).start().until(Phase::Holding)
}

fn create_pod(rig: &Rig, files: &[(&str, &str)]) {
    write_volume(rig, files);
    project(rig, "marker", &[]);
    install(rig);
}

fn serving(rig: &Rig) -> Shim {
    create_pod(rig, &[("mode", "good")]);
    start(rig)
}

/// With the init container, as after a reboot.
fn restart(rig: &Rig, shim: &mut Shim) -> [String; 2] {
    shim.process.end_with(Signal::SIGTERM);
    install(rig);
    *shim = start(rig);
    [seen(rig, "mode"), rig.read("conf/boot/mode")]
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

/// Gives the pod its directories on the host, and empty volumes, as after a graceful shutdown.
fn boot(rig: &Rig) {
    for name in [
        "conf/first",
        "conf/boot",
        "conf/views",
        "conf/started",
        "key/memory",
        "env/kept",
    ] {
        let _ = fs::remove_dir_all(rig.path(name)).or_else(|_| fs::remove_file(rig.path(name)));
    }
    for name in ["conf/disk", "env/disk", "key/disk", "key/memory"] {
        fs::create_dir_all(rig.path(name)).unwrap();
    }
    install_with(rig, &[KEY]);
}

/// Returns the mode that it saw in a variable and in an argument.
fn run_init_container(rig: &Rig, mode: &str, more: &[&str]) -> String {
    let mut exec = programs::shim();
    exec.current_dir(rig.path("")).env("MODE", mode);
    exec.args([
        "exec",
        "--env=env/kept",
        "--checksum=env/kept=configmap/c=1",
        FLAGS[2],
    ]);
    exec.args(more)
        .args(["--", "sh", "-c", "echo $MODE $0; exit 3", mode]);
    let output = exec.output().unwrap();
    assert_eq!(output.status.code(), Some(3));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_copy_keeps_directories_and_modes() {
    let rig = Rig::default();
    write_volume(&rig, &[("a/b", "old")]);
    install(&rig);
    write_volume(&rig, &[("a/b", "new")]);
    assert_eq!(rig.read("conf/first/a/b"), "old");
    assert_eq!(
        fs::metadata(rig.path("conf/first/a/b")).unwrap().mode() & 0o777,
        0o440
    );
}

#[test]
fn a_rollback_gets_the_first_files_until_the_next_change() {
    let rig = Rig::default();
    let old = serving(&rig);
    update(&rig, &[("mode", "bad"), ("added", "x")]);
    wait::until("the new entry", || seen(&rig, "added") == "x");
    assert_eq!(seen(&rig, "mode"), "bad");

    let _new = roll_back(&rig, &old);
    assert_eq!(seen(&rig, "mode"), "good");
    assert!(!rig.path("conf/views/web/added").is_symlink());
    update(&rig, &[("mode", "bad"), ("added", "x")]);
    assert_eq!(seen(&rig, "mode"), "good");
    update(&rig, &[("mode", "mended")]);
    assert_eq!(seen(&rig, "mode"), "mended");
}

#[test]
fn a_late_update_does_not_undo_a_rollback() {
    let rig = Rig::default();
    let old = serving(&rig);
    let _new = roll_back(&rig, &old);
    update(&rig, &[("mode", "bad")]);
    assert_eq!(seen(&rig, "mode"), "good");
    update(&rig, &[("mode", "mended")]);
    assert_eq!(seen(&rig, "mode"), "mended");
}

#[test]
fn an_edit_by_hand_outlasts_a_restart_and_a_rollback_of_something_else() {
    let rig = Rig::default();
    let mut shim = serving(&rig);
    update(&rig, &[("mode", "edited")]);
    mark(&rig, "configmap/a=0,configmap/c=1");
    assert_eq!(restart(&rig, &mut shim), ["edited", "edited"]);
}

#[test]
fn a_release_that_was_rolled_back_elsewhere_is_taken_out_of_view_until_the_marker_goes() {
    let rig = Rig::default();
    let mut shim = serving(&rig);
    update(&rig, &[("mode", "bad")]);
    // A reboot before the marker is there must not cost the copy.
    assert_eq!(restart(&rig, &mut shim), ["bad", "bad"]);
    mark(&rig, BAD_RELEASE);
    wait::until("the copy", || seen(&rig, "mode") == "good");
    assert_eq!(restart(&rig, &mut shim), ["good", "good"]);
    update(&rig, &[("mode", "mended")]);
    project(&rig, "marker", &[]);
    wait::until("the live files", || seen(&rig, "mode") == "mended");
}

#[test]
fn a_release_that_was_rolled_back_here_stays_out_with_no_marker() {
    let rig = Rig::default();
    let mut shim = serving(&rig);
    update(&rig, &[("mode", "bad")]);
    roll_back(&rig, &shim).process.end_with(Signal::SIGTERM);
    for _ in 0..2 {
        assert_eq!(restart(&rig, &mut shim), ["good", "good"]);
    }
    update(&rig, &[("mode", "mended")]);
    wait::until("the update", || seen(&rig, "mode") == "mended");
    assert_eq!(restart(&rig, &mut shim), ["mended", "mended"]);
}

#[test]
fn a_directory_that_was_not_prepared_is_refused() {
    let rig = Rig::default();
    let output = rig.member("v1").with(&["--config=conf"]).output();
    assert_eq!(output.status.code(), Some(125));
    assert!(String::from_utf8_lossy(&output.stderr).contains("install --config"));
    assert!(rig.journal().is_empty());
}

#[test]
fn a_file_is_replaced_only_when_the_volume_s_content_changes() {
    let rig = Rig::default();
    let _shim = serving(&rig);
    let watched = fs::File::open(rig.path("conf/views/web/mode")).unwrap();
    let is_deleted = || watched.metadata().unwrap().nlink() == 0;
    for _ in 0..2 {
        update(&rig, &[("mode", "good")]);
    }
    assert!(!is_deleted());
    update(&rig, &[("mode", "edited")]);
    wait::until("the old file to go", is_deleted);
}

#[test]
fn an_update_of_the_marker_alone_makes_no_daemon_reload() {
    let rig = Rig::default();
    write_volume(&rig, &[("mode", "good")]);
    project(&rig, "marker", &[]);
    boot(&rig);
    let _shim = (rig.member("v1").with(&FLAGS).with(&[KEY]).start()).until(Phase::Holding);
    fs::hard_link(rig.path("conf/views/web/..data"), rig.path("earlier")).unwrap();
    project(&rig, "marker", &[("key", "k"), ("release", BAD_RELEASE)]);
    // The shim stores the key after it has updated its views.
    wait::until("the stored key", || rig.path("key/disk/encrypted").exists());
    assert_eq!(
        fs::symlink_metadata(rig.path("earlier")).unwrap().nlink(),
        2
    );
}

#[test]
fn a_file_that_the_container_may_not_read_does_not_keep_the_others_from_it() {
    let rig = Rig::default();
    create_pod(&rig, &[("mode", "good")]);
    write_volume(&rig, &[("mode", "edited"), ("key", "private")]);
    fs::set_permissions(rig.path("conf/live/key"), Permissions::from_mode(0o000)).unwrap();
    let member =
        (rig.member("v1").with(&FLAGS)).under(&["unshare", "--map-user=1000", "--map-group=1000"]);
    let _shim = member.start().until(Phase::Holding);
    assert_eq!(seen(&rig, "mode"), "edited");
    assert_eq!(
        fs::metadata(rig.path("conf/views/web/key")).unwrap().mode() & 0o777,
        0
    );
}
