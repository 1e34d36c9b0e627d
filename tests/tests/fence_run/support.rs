//! Scripted agents, and running the command.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
};

use nodebaton_tests::programs;
use serde_json::Value;
use tempfile::TempDir;

const METADATA: &str = r#"<resource-agent name="fence_script" shortdesc="A script"><parameters>
<parameter name="ip"/><parameter name="plug"/><parameter name="plug_separator"/>
<parameter name="username"/><parameter name="password" obsoletes="passwd"/>
</parameters><actions>
<action name="on"/><action name="off"/><action name="status"/><action name="monitor"/>
</actions></resource-agent>"#;

/// The body of an agent that works. Its machine is on until the file `off` exists.
pub(crate) const SWITCH: &str = r#"case $action in
  off) touch off ;;
  on) rm -f off ;;
  status) if [ -e off ]; then echo 'Status: OFF'; exit 2; fi; echo 'Status: ON' ;;
esac"#;

/// A directory with the agent `fence_script`.
pub(crate) struct Script(TempDir);

impl Script {
    /// `body` is shell code that runs in the directory with `$action` set. The agent also keeps its
    /// last standard input in `input`, and lists its actions in `actions`.
    pub(crate) fn new(body: &str) -> Self {
        Self::whole(&format!(
            r#"input=$(cat)
action=${{input##*action=}}
if [ "$action" = metadata ]; then echo '{METADATA}'; exit; fi
printf '%s\n' "$input" >input
echo "$action" >>actions
{body}"#
        ))
    }

    /// An agent that is nothing but `code`.
    pub(crate) fn whole(code: &str) -> Self {
        let script = Self(TempDir::new().unwrap());
        let code = format!("cd \"${{0%/*}}\"\n{code}");
        write_program(&script.path("fence_script"), &code);
        script
    }

    pub(crate) fn dir(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    /// Empty if the agent has not written it.
    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub(crate) fn actions(&self) -> String {
        self.read("actions").trim().replace('\n', " ")
    }

    pub(crate) fn command(&self, action: &str, params: &[&str]) -> Command {
        let mut command = fence_run("fence_script", action, params);
        command.arg("--agent-dir").arg(self.dir());
        command
    }

    pub(crate) fn run(&self, action: &str, params: &[&str]) -> Ran {
        run(&mut self.command(action, params))
    }
}

/// Another process writes it. If this one did, a test that forks meanwhile would hold the file
/// open, and running it would fail with "text file busy".
pub(crate) fn write_program(path: &Path, code: &str) {
    let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
    run(Command::new("sh").args(["-c", write]).arg(path).arg(code)).exits(0, "");
}

pub(crate) fn fence_run(agent: &str, action: &str, params: &[&str]) -> Command {
    let mut command = programs::nodebaton();
    command.args(["fence", "run", "--agent", agent, "--action", action]);
    command.args(params.iter().flat_map(|param| ["--param", param]));
    command
}

pub(crate) fn start(command: &mut Command) -> Child {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let started = piped.stderr(Stdio::piped()).spawn();
    started.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"))
}

pub(crate) fn run(command: &mut Command) -> Ran {
    finish(start(command))
}

pub(crate) fn run_with_input(command: &mut Command, input: &[u8]) -> Ran {
    let mut child = start(command);
    child.stdin.take().unwrap().write_all(input).unwrap();
    finish(child)
}

pub(crate) fn finish(child: Child) -> Ran {
    let Output {
        status,
        stdout,
        stderr,
    } = child.wait_with_output().unwrap();
    Ran {
        code: status.code(),
        stdout: String::from_utf8(stdout).unwrap(),
        stderr: String::from_utf8(stderr).unwrap(),
    }
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ran {
    #[track_caller]
    pub(crate) fn prints(&self, line: &str) {
        assert_eq!((self.code, self.stdout.trim()), (Some(0), line), "{self:?}");
    }

    #[track_caller]
    pub(crate) fn exits(&self, code: i32, saying: &str) -> &Self {
        assert_eq!(self.code, Some(code), "{self:?}");
        assert!(self.says(saying), "expected {saying:?} in {self:?}");
        self
    }

    #[track_caller]
    pub(crate) fn hides(&self, secret: &str) -> &Self {
        assert!(!self.says(secret), "{self:?}");
        self
    }

    fn says(&self, text: &str) -> bool {
        self.stdout.contains(text) || self.stderr.contains(text)
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// A simulated device, which ends with the test.
pub(crate) struct Server(pub(crate) Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
