//! What each action does, what an agent is given, and what is shown of its answer.

use std::fs;

use serde_json::json;

use crate::support::{SWITCH, Script, fence_run, finish, run, start};

#[test]
fn off_is_confirmed_and_reboot_is_separate_steps() {
    for (action, printed, steps) in [
        ("status", "on", "status"),
        ("monitor", "ok", "monitor"),
        ("on", "on", "on status"),
        ("off", "off", "off status"),
        ("reboot", "on", "status off status on status"),
    ] {
        let agent = Script::new(SWITCH);
        agent.run(action, &[]).prints(printed);
        assert_eq!(agent.actions(), steps);
    }
}

#[test]
fn an_off_that_status_denies_is_a_failure() {
    let agent = Script::new("echo 'Status: ON'");
    agent.run("off", &[]).exits(1, "the power is on");
}

#[test]
fn exit_code_2_alone_is_no_proof_of_off() {
    let agent = Script::new("echo 'python3: cannot open file' >&2; exit 2");
    agent
        .run("status", &[])
        .exits(1, "exit code 2: python3: cannot open file");
}

#[test]
fn a_death_by_signal_is_reported_as_such() {
    for (signal, words) in [
        ("KILL", "lack of memory"),
        ("TERM", "SIGTERM"),
        ("40", "signal 40"),
    ] {
        let agent = Script::new(&format!("kill -{signal} $$"));
        let ran = run(agent.command("status", &[]).args(["-o", "json"]));
        assert_eq!(
            ran.exits(1, words).json()["steps"][0]["ending"],
            "signalled"
        );
    }
}

#[test]
fn json_tells_the_result_and_each_step() {
    let agent = Script::new(SWITCH);
    let report = run(agent.command("off", &[]).args(["-o", "json"])).json();
    let top = ["agent", "action", "result", "power", "message"].map(|key| &report[key]);
    assert_eq!(
        json!(top),
        json!(["fence_script", "off", "done", "off", null])
    );
    let step = ["action", "ending", "power", "stdout"].map(|key| &report["steps"][1][key]);
    assert_eq!(
        json!(step),
        json!(["status", "done", "off", "Status: OFF\n"])
    );

    let ran = run(agent.command("off", &["nonsense=1"]).args(["-o", "json"]));
    let report = ran.exits(2, "no parameter nonsense").json();
    assert_eq!(
        (&report["result"], &report["steps"]),
        (&json!("refused"), &json!([]))
    );
}

#[test]
fn a_reader_that_has_left_does_not_change_the_exit_code() {
    let agent = Script::new("until [ -e go ]; do sleep 0.01; done");
    let mut child = start(&mut agent.command("status", &[]));
    drop(child.stdout.take());
    fs::write(agent.path("go"), "").unwrap();
    finish(child).exits(0, "");
}

#[test]
fn mistakes_on_the_command_line_do_not_print_values() {
    let agent = Script::new(SWITCH);
    for arguments in [
        &["--param", "password", "hunter2"][..],
        &["--param", "hunter2"],
        &["--param", "--password=hunter2"],
        &["--param", "password hunter2=x"],
        &["--password=hunter2"],
        &["password=hunter2"],
        &["--timeout", "0s"],
    ] {
        run(agent.command("off", &[]).args(arguments))
            .exits(2, "")
            .hides("hunter2");
    }
    assert_eq!(agent.actions(), "");
}

#[test]
fn parameters_travel_on_standard_input_only() {
    let agent = Script::new(
        "cat /proc/$$/cmdline /proc/$$/environ /proc/$PPID/cmdline /proc/$PPID/environ >seen",
    );
    agent
        .run("status", &["passwd=hunter2", "ip=bmc"])
        .prints("on");
    assert_eq!(
        agent.read("input"),
        "ip=bmc\npassword=hunter2\naction=status\n"
    );
    let seen = agent.read("seen");
    assert!(
        seen.contains("fence_script\0") && seen.contains("guard\0"),
        "{seen:?}"
    );
    assert!(!seen.contains("hunter2"), "{seen:?}");
}

#[test]
fn the_environment_is_clean_but_for_certificates() {
    let agent = Script::new("env >env");
    let mut command = agent.command("status", &[]);
    command.envs([
        ("PCMK_service", "pacemaker-fenced"),
        ("PYTHONPATH", "/nowhere"),
        ("https_proxy", "http://127.0.0.1:1"),
        ("REQUESTS_CA_BUNDLE", "/ca.pem"),
    ]);
    run(&mut command).prints("on");
    let env = agent.read("env");
    assert!(env.contains("REQUESTS_CA_BUNDLE=/ca.pem\n"), "{env}");
    for name in ["PCMK_service", "PYTHONPATH", "https_proxy", "CARGO"] {
        assert!(!env.contains(name), "{env}");
    }
}

#[test]
fn floods_on_both_pipes_are_drained_capped_and_no_failure() {
    let flood = "yes 'warning: hunter2' | head -c 3000000";
    let agent = Script::new(&format!("{flood} >&2; {flood}; echo; echo the end"));
    let ran = run(agent
        .command("on", &["password=hunter2"])
        .args(["-o", "json"]));
    let report = ran.exits(0, "the end").hides("ter2").hides("hunt").json();
    for pipe in ["stdout", "stderr"] {
        let text = report["steps"][0][pipe].as_str().unwrap();
        assert!(text.len() <= 16 * 1024);
        assert!(text.starts_with("[earlier output dropped]\nwarning: ***\n"));
    }
}

#[test]
fn a_password_is_hidden_however_python_prints_it() {
    let agent = Script::new(
        r#"python3 - >&2 <<'END'
import base64, html, json, shlex, urllib.parse
p = open("input").readline()[len("password="):-1]
for form in (p, repr(p), ascii(p), p.encode(), json.dumps(p), shlex.quote(p), [shlex.quote(p)], html.escape(p),
             urllib.parse.quote(p), urllib.parse.quote_plus(p), p.encode().hex(), base64.b64encode(p.encode())):
    print("\x1b[2J", form)
END
exit 1"#,
    );
    let ran = run(agent
        .command("on", &[r#"password=Zq "é'\/&€ Qz"#])
        .args(["-o", "json"]));
    let report = ran
        .exits(1, "")
        .hides("Zq")
        .hides("Qz")
        .hides("u001b")
        .json();
    let lines = report["steps"][0]["stderr"].as_str().unwrap().lines();
    assert_eq!(
        lines.filter(|line| line.contains("***")).count(),
        12,
        "{report}"
    );
}

#[test]
fn a_password_that_looks_like_the_answer_does_not_change_it() {
    let agent = Script::new(SWITCH);
    agent.run("off", &["password=OFF"]).prints("off");
}

#[test]
fn a_comma_in_a_plug_must_be_meant() {
    let agent = Script::new(SWITCH);
    agent
        .run("off", &["plug=web,db"])
        .exits(2, "set plug_separator");
    assert_eq!(agent.actions(), "");
    agent
        .run("off", &["plug=web,db", "plug_separator=;"])
        .prints("off");
}

#[test]
fn a_slow_device_gets_a_hint() {
    let ran = Script::new("sleep 5.1").run("status", &[]);
    ran.exits(0, "setting cipher").prints("on");
}

#[test]
fn the_dummy_agent_goes_through_every_action() {
    let scratch = tempfile::tempdir().unwrap();
    let file = format!("status_file={}/state", scratch.path().display());
    run(&mut fence_run("fence_dummy", "on", &[&file])).exits(2, "can write to a file");
    for (action, printed) in [
        ("status", "off"),
        ("on", "on"),
        ("monitor", "ok"),
        ("off", "off"),
    ] {
        let mut command = fence_run("fence_dummy", action, &[&file]);
        run(command.args(["--fence-allow-parameter", "status_file"])).prints(printed);
    }
}
