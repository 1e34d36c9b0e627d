//! A projected volume that has two ConfigMaps of the release, and between them a source from outside it.

use super::{exhausted_node::roll_back_with_no_room, *};

const PARTS: [&str; 10] = [
    "--config=conf/0",
    "--checksum=conf/0=configmap/c=1",
    "--requires=conf/0=configmap/c=",
    "--part=conf/0",
    "--part=conf/1",
    "--config=conf/2",
    "--checksum=conf/2=configmap/a=0",
    "--requires=conf/2=configmap/a=",
    "--part=conf/2",
    "--marker=marker",
];

fn write_part(rig: &Rig, part: u8, files: &[(&str, &str)]) {
    project(rig, &format!("conf/{part}/live"), files);
}

fn install_parts(rig: &Rig) {
    let mut install = programs::shim();
    let install = install
        .current_dir(rig.path(""))
        .args(["install", "--to=bin"]);
    assert!(install.args(PARTS).status().unwrap().success());
}

fn create_parts(rig: &Rig) {
    write_part(
        rig,
        0,
        &[("auth/mode", "good"), ("a", "first"), ("b", "first")],
    );
    write_part(
        rig,
        1,
        &[("auth/token", "1"), ("a", "second"), ("b", "second")],
    );
    write_part(rig, 2, &[("b", "third")]);
    project(rig, "marker", &[]);
    install_parts(rig);
}

fn serving_parts(rig: &Rig) -> Shim {
    create_parts(rig);
    rig.member("v1").with(&PARTS).start().until(Phase::Holding)
}

fn shows(rig: &Rig, name: &str, text: &str) {
    wait::until(&format!("{text:?} in {name}"), || seen(rig, name) == text);
}

#[test]
fn a_later_source_wins_and_directories_are_shared() {
    let rig = Rig::default();
    let _shim = serving_parts(&rig);
    for dir in ["views/web", "boot"] {
        assert_eq!(
            ["auth/mode", "auth/token", "a", "b"].map(|it| rig.read(&format!("conf/{dir}/{it}"))),
            ["good", "1", "second", "third"]
        );
    }
    write_part(&rig, 1, &[("late", "x")]);
    shows(&rig, "late", "x");
    assert_eq!([seen(&rig, "a"), seen(&rig, "auth/token")], ["first", ""]);
}

#[test]
fn a_rollback_takes_back_the_release_s_files_and_no_others() {
    let rig = Rig::default();
    let old = serving_parts(&rig);
    write_part(&rig, 0, &[("auth/mode", "bad"), ("added", "x")]);
    write_part(&rig, 1, &[("auth/token", "2"), ("renewed", "x")]);
    shows(&rig, "added", "x");
    shows(&rig, "renewed", "x");
    let _new = roll_back(&rig, &old);
    let files = || ["auth/mode", "added", "auth/token", "renewed"].map(|it| seen(&rig, it));
    assert_eq!(files(), ["good", "", "2", "x"]);

    write_part(&rig, 1, &[("auth/token", "3")]);
    shows(&rig, "auth/token", "3");
    assert_eq!(files(), ["good", "", "3", ""]);
    install_parts(&rig);
    assert_eq!(
        ["mode", "token"].map(|it| rig.read(&format!("conf/boot/auth/{it}"))),
        ["good", "3"]
    );
}

#[test]
fn the_old_files_come_back_when_there_is_no_room_to_merge_them() {
    let rig = Rig::default();
    create_parts(&rig);
    roll_back_with_no_room(&rig, &PARTS, "conf/0/live", "auth/mode");
}

#[test]
fn a_deleted_object_keeps_its_files_although_other_sources_have_all_of_its_keys() {
    let rig = Rig::default();
    let _shim = serving_parts(&rig);
    write_part(&rig, 2, &[]);
    write_part(&rig, 0, &[("auth/mode", "edited")]);
    shows(&rig, "auth/mode", "edited");
    assert_eq!(seen(&rig, "b"), "third");
}

#[test]
fn an_outside_file_keeps_its_owner_and_is_renewed_while_the_shim_does_not_run() {
    let rig = Rig::default();
    let shim = serving_parts(&rig);
    shim.process.freeze();
    write_part(&rig, 1, &[("auth/token", "2")]);
    let inode = |path| fs::metadata(rig.path(path)).unwrap().ino();
    assert_eq!(
        inode("conf/views/web/auth/token"),
        inode("conf/1/live/auth/token")
    );
    shim.process.signal(Signal::SIGCONT);
}

#[test]
fn an_init_container_has_plain_files_to_copy() {
    let rig = Rig::default();
    let _shim = serving_parts(&rig);
    let mut init = super::sidecar::in_container(&rig);
    init.args(PARTS)
        .args(["--unit=init", "--init", "--", "sh", "-c"]);
    let output = init
        .arg("cd conf/views/init/..data && find . -type f | sort")
        .output();
    assert_eq!(
        output.unwrap().stdout,
        b"./a\n./auth/mode\n./auth/token\n./b\n"
    );
}
