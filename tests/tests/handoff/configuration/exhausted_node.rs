//! A node that has run out of disk space or of inotify instances.

use super::*;

/// A namespace of its own lets the test use up what the shim needs.
fn start_after(rig: &Rig, flags: &[&str], set_up: &str) -> Shim {
    let script = format!(r#"{set_up} && exec "$@""#);
    let wrapper = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        &script,
        "sh",
    ];
    // With no check, nothing else wakes the shim.
    let member = rig.member("v1").with(flags).running(&["sleep", "600"]);
    let shim = member.under(&wrapper).start();
    shim.until_record("readiness", |it| it.ready);
    shim
}

/// Changes `file` in the kubelet's `volume`, fills the store of the view, and sets the marker.
pub(super) fn roll_back_with_no_room(rig: &Rig, flags: &[&str], volume: &str, file: &str) {
    let shim = start_after(rig, flags, "mount -t tmpfs -o size=64k none conf/views");
    let views = format!("/proc/{}/cwd/conf/views", shim.process.pid());
    let shows = |text| {
        wait::until(text, || {
            fs::read_to_string(format!("{views}/web/{file}")).is_ok_and(|it| it == text)
        })
    };
    project(rig, volume, &[(file, "bad")]);
    shows("bad");
    wait::until("the old copy to go", || {
        let entries = fs::read_dir(format!("{views}/web")).unwrap();
        let is_copy = |it: &fs::DirEntry| it.file_type().is_ok_and(|it| it.is_dir());
        entries.flatten().filter(is_copy).count() == 1
    });
    fs::write(format!("{views}/filler"), [0; 64 << 10]).unwrap_err();
    mark(rig, BAD_RELEASE);
    shows("good");
}

#[test]
fn updates_arrive_on_a_node_with_no_inotify_instance_left() {
    let rig = Rig::default();
    create_pod(&rig, &[("mode", "good")]);
    let set_up = "echo 0 >/proc/sys/user/max_inotify_instances";
    let _shim = start_after(&rig, &FLAGS, set_up);
    update(&rig, &[("mode", "edited")]);
    assert_eq!(seen(&rig, "mode"), "edited");
}

#[test]
fn the_old_files_come_back_on_a_full_disk() {
    let rig = Rig::default();
    create_pod(&rig, &[("mode", "good")]);
    roll_back_with_no_room(&rig, &FLAGS, "conf/live", "mode");
}
