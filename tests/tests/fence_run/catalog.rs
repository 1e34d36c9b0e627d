//! `nodebaton fence agents`, and which programs count as agents.

use std::{collections::BTreeSet, fs, process::Command};

use nodebaton_tests::programs;
use serde_json::json;

use crate::support::{SWITCH, Script, fence_run, run, write_program};

/// What Debian 12's agents use to run a command, load code, write a file or fake "off".
const DANGEROUS: &str = "amttool_path cookie_file corosync_cmap_path debug_file devices exec \
    gnutlscli_path ipmitool_path kubeconfig logfile missing_as_off mpathpersist_path openrc openstack_path \
    password_script powerman_path runonfail runonwarn sbd_path serial_port sg_persist_path \
    sg_turs_path snmp_priv_passwd_script snmpget_path snmpset_path snmpwalk_path ssh_options \
    ssh_path status_file store_path sudo_path telnet_path token_file use_sudo vboxmanage_path vgs_path";

/// Those that look dangerous by their name or description, and are only read or sent to the device.
const HARMLESS: &str =
    "api_path cacert command_prompt identity_file suborg tlscacert tlscert tlskey";

pub(crate) fn agents(arguments: &[&str]) -> Command {
    let mut command = programs::nodebaton();
    command.args(["fence", "agents"]).args(arguments);
    command
}

#[test]
fn every_installed_agent_is_described_and_its_dangerous_parameters_are_denied() {
    let list = run(&mut agents(&["-o", "json"])).json();
    let list: Vec<String> = serde_json::from_value(list["agents"].clone()).unwrap();
    assert!(
        list.iter().any(|name| name == "fence_ipmilan"),
        "install fence-agents: {list:?}"
    );
    let (mut denied, mut allowed) = (BTreeSet::new(), BTreeSet::new());
    for name in &list {
        let agent = run(&mut agents(&[name, "-o", "json"]))
            .exits(0, name)
            .json();
        assert!(
            agent["actions"]
                .as_array()
                .unwrap()
                .contains(&json!("metadata")),
            "{name}"
        );
        for parameter in agent["parameters"].as_array().unwrap() {
            let name = parameter["name"].as_str().unwrap().to_owned();
            let about = format!("{name} {}", parameter["description"]).to_lowercase();
            let signs = [
                "path to",
                "script",
                "binary",
                "to execute",
                "to file",
                "file path",
            ];
            if parameter["denied"].is_null() && signs.iter().any(|sign| about.contains(sign)) {
                let known = HARMLESS.split(' ').any(|harmless| harmless == name);
                assert!(
                    known || about.contains("subscription"),
                    "is this safe? {about}"
                );
            }
            match parameter["denied"].is_null() {
                true => allowed.insert(name),
                false => denied.insert(name),
            };
        }
    }
    assert!(denied.contains("password_script") && allowed.contains("password"));
    for name in DANGEROUS.split(' ') {
        assert!(!allowed.contains(name), "{name} is allowed");
    }
    for name in HARMLESS.split(' ') {
        assert!(!denied.contains(name), "{name} is denied");
    }
}

#[test]
fn a_description_gives_types_defaults_old_names_and_denials() {
    let ran = run(&mut agents(&["fence_ipmilan"]));
    for words in [
        "fence_ipmilan: Fence agent for IPMI\n",
        "\n  ip (text; also ipaddr)\n",
        "\n  ipport (number; default 623)\n",
        "\n  privlvl (callback|user|operator|administrator; default administrator)\n",
        "\n  password_script (text; also passwd_script; denied: can run a command)\n",
    ] {
        ran.exits(0, words);
    }
    ran.hides("\n  action ").hides("\n  ipaddr ");
}

#[test]
fn only_executables_named_like_agents_are_listed_or_run() {
    let agent = Script::new(SWITCH);
    let dir = agent.dir().to_str().unwrap();
    fs::write(agent.path("fence_notes"), "").unwrap();
    fs::create_dir(agent.path("fence_dir")).unwrap();
    for name in ["other", "fence_ack_manual", "fence_dir/inner"] {
        write_program(&agent.path(name), &format!("touch {dir}/ran"));
    }
    let listed = run(&mut agents(&["--agent-dir", dir, "-o", "json"])).json();
    assert_eq!(
        listed,
        json!({"agents": ["fence_script"], "cannotRun": {}, "refused": {}})
    );
    for (name, words) in [
        ("other", "name is fence_"),
        ("fence_dir/inner", "name is fence_"),
        ("fence_dir/../other", "name is fence_"),
        ("fence_notes", "not installed"),
        ("fence_ack_manual", "not installed"),
    ] {
        run(fence_run(name, "off", &[]).args(["--agent-dir", dir])).exits(2, words);
        run(&mut agents(&[name, "--agent-dir", dir])).exits(2, words);
    }
    assert!(!agent.path("ran").exists());
}

#[test]
fn an_empty_or_missing_directory_is_explained() {
    let empty = tempfile::tempdir().unwrap();
    run(agents(&["--agent-dir"]).arg(empty.path())).exits(0, "install the package");
    run(&mut agents(&["--agent-dir", "/no/such/dir"])).exits(1, "cannot read /no/such/dir");
}

#[test]
fn an_agent_that_cannot_report_the_power_cannot_power_off() {
    let agent = Script::whole(r#"echo '<resource-agent><action name="off"/></resource-agent>'"#);
    agent.run("off", &[]).exits(2, "no status action");
}

#[test]
fn bad_metadata_is_a_failure_that_says_what_is_wrong() {
    for (code, words) in [
        ("echo usage: fence_script", "is not valid XML"),
        ("echo '<html/>'", "not a fence agent"),
        ("yes '<a>' | head -n 60000", "is not valid XML"),
        ("yes | head -c 300000", "limit of 256 KiB"),
        (
            "echo No module named boto3 >&2; exit 1",
            "metadata failed with exit code 1: No module",
        ),
    ] {
        Script::whole(code).run("status", &[]).exits(1, words);
    }
}
