//! `--params-file`, as people and their editors save it.

use std::fs;

use crate::support::{Ran, SWITCH, Script, run, run_with_input};

fn with_file(agent: &Script, bytes: &[u8], params: &[&str]) -> Ran {
    fs::write(agent.path("params"), bytes).unwrap();
    run(agent
        .command("status", params)
        .arg("--params-file")
        .arg(agent.path("params")))
}

#[test]
fn every_usual_way_to_save_it_gives_the_same_input() {
    let plain = "ip=bmc\npassword=pä=s#s\n";
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        let text = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
        text.encode_utf16().flat_map(unit).collect()
    };
    let agent = Script::new(SWITCH);
    for bytes in [
        plain.into(),
        plain.trim().into(),
        plain.replace('\n', "\r\n").into(),
        plain.replace('\n', "\r").into(),
        format!("\u{feff}{plain}").into(),
        "# rack 1\n\n  ip = bmc \t\npasswd=\"pä=s#s\"\n\n".into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        let bytes: Vec<u8> = bytes;
        with_file(&agent, &bytes, &[]).prints("on");
        assert_eq!(
            agent.read("input"),
            format!("{plain}action=status\n"),
            "{bytes:?}"
        );
    }
}

#[test]
fn it_can_be_standard_input_and_flags_override_it() {
    let agent = Script::new(SWITCH);
    let mut command = agent.command("status", &["ip=other"]);
    run_with_input(command.args(["--params-file", "-"]), b"ip=bmc\nplug=3\n").prints("on");
    assert_eq!(agent.read("input"), "ip=other\nplug=3\naction=status\n");
}

#[test]
fn a_mistake_is_named_by_its_line_and_never_quoted() {
    let agent = Script::new(SWITCH);
    for (bytes, words) in [
        (&b"ip=bmc\nhunter2\n"[..], "line 2: write NAME=VALUE"),
        (b"password: hunter2\n", "line 1: write NAME=VALUE"),
        (
            b"password=\nhunter2==\n",
            "line 2: the agent has no such parameter",
        ),
        (b"pasword=hunter2\n", "did you mean password?"),
        (b"password='hunter2'\n", "line 1: the quotes are ambiguous"),
        (
            b"password=hunter2 # old\n",
            "line 1: a comment needs a line",
        ),
        (b"password=hunter2\n\npassword=x\n", "lines 1 and 3"),
        (b"password=hunter2\xe9\n", "save it as UTF-8"),
        (b"password=hunter2\raction=off\n", "line break"),
        (b"", "has no parameters"),
        (&[b'#'; 65 * 1024], "limit of 64 KiB"),
    ] {
        with_file(&agent, bytes, &[])
            .exits(2, words)
            .hides("hunter2");
    }
    assert_eq!(agent.actions(), "");
}

#[test]
fn a_missing_or_endless_file_is_refused() {
    let agent = Script::new(SWITCH);
    for (path, words) in [
        ("/dev/zero", "limit of 64 KiB"),
        ("/no/such/file", "cannot be read"),
    ] {
        run(agent.command("off", &[]).args(["--params-file", path])).exits(2, words);
    }
}

#[test]
fn every_value_in_it_is_a_secret() {
    let agent = Script::new("cat input; exit 1");
    let ran = with_file(&agent, b"username=operator\n", &["ip=bmc"]);
    ran.exits(1, "ip=bmc; username=***");
}
