//! `nodebaton fence import`, with the metadata of Debian's agents.

use std::fs;

use nodebaton_tests::{
    commands::{Run, feed},
    programs,
};
use serde_json::{Value, json};

use crate::support::Script;

const PASSWORD: &str = "hunter2";
/// The password in Base64, as a Secret has it.
const ENCODED: &str = "aHVudGVyMg==";

/// The keys of `changes` replace those of a template that imports cleanly.
fn template(name: &str, changes: Value) -> Value {
    let mut spec = json!({
        "agent": "fence_ipmilan",
        "sharedparameters": {"--ip": "192.0.2.1"},
        "nodeparameters": {"--ipport": {"a": "6231", "b": "6232"}},
    });
    (spec.as_object_mut().unwrap()).extend(changes.as_object().unwrap().clone());
    json!({
        "apiVersion": "fence-agents-remediation.medik8s.io/v1alpha1",
        "kind": "FenceAgentsRemediationTemplate",
        "metadata": {"name": name, "namespace": "far"},
        "spec": {"template": {"spec": spec}},
    })
}

fn with_shared(flags: Value) -> Value {
    template("t", json!({"sharedparameters": flags}))
}

fn secret(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}

/// No run may show the password, nor its encoding unless it was asked for Secrets.
#[track_caller]
fn import_text(arguments: &[&str], input: impl AsRef<[u8]>) -> Run {
    let mut command = programs::nodebaton();
    let run = feed(command.args(["fence", "import"]).args(arguments), input);
    let all = format!("{}{}", run.stdout, run.stderr);
    assert!(!all.contains(PASSWORD), "{all}");
    let was_asked = arguments.contains(&"--show-secrets");
    assert!(was_asked || !all.contains(ENCODED), "{all}");
    run
}

#[track_caller]
fn import(arguments: &[&str], objects: &[Value]) -> Run {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    import_text(arguments, list.to_string())
}

struct Imported {
    objects: Vec<Value>,
    notes: String,
}

impl Imported {
    #[track_caller]
    fn from(run: Run) -> Self {
        Self {
            notes: run.stderr.clone(),
            objects: serde_saphyr::from_multiple(&run.text()).unwrap(),
        }
    }

    fn kinds(&self) -> Vec<&str> {
        Vec::from_iter(self.objects.iter().map(|it| it["kind"].as_str().unwrap()))
    }

    fn spec(&self, kind: &str) -> &Value {
        &self.objects.iter().find(|it| it["kind"] == kind).unwrap()["spec"]
    }

    fn device(&self) -> &Value {
        &self.spec("FencePolicy")["levels"][0]["devices"][0]
    }

    /// The data of the Secret that a device or one of its nodes names.
    fn secret(&self, settings: &Value) -> &Value {
        let is_named = |it: &&Value| it["metadata"]["name"] == settings["secretName"];
        &self.objects.iter().find(is_named).unwrap()["data"]
    }

    #[track_caller]
    fn notes(&self, words: &str) {
        assert!(self.notes.contains(words), "no {words:?} in {}", self.notes);
    }
}

#[test]
fn a_file_as_people_save_it_becomes_a_policy_a_template_and_secrets() {
    let yaml = format!(
        "\u{feff}# Exported.
apiVersion: fence-agents-remediation.medik8s.io/v1alpha1
kind: FenceAgentsRemediationTemplate
metadata: {{name: rack, namespace: far}}
spec:
  statusValidationSample: 2
  template:
    spec:
      agent: fence_ipmilan
      remediationStrategy: ResourceDeletion
      sharedSecretName: login
      nodeSecretNames: {{b: other}}
      sharedparameters:
        --action: reboot
        --lanplus: ''
        --power-wait: '0'
        -C: '3'
        --priv: operator
        --ip=192.0.2.1: ''
      nodeparameters:
        --ipport: {{a: '6231', b: '6232'}}
---
apiVersion: v1
kind: Secret
metadata: {{name: login, namespace: far}}
data: {{--username: YWRtaW4=, --password: {ENCODED}}}
---
apiVersion: v1
kind: Secret
metadata: {{name: login, namespace: elsewhere}}
stringData: {{--username: wrong}}
---
apiVersion: v1
kind: Secret
metadata: {{name: other}}
stringData: {{-p: x}}
"
    );
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("far.yaml");
    fs::write(&file, yaml.replace('\n', "\r\n")).unwrap();
    let file = file.to_str().unwrap();

    let quiet = Imported::from(import_text(&[file], ""));
    assert_eq!(quiet.kinds(), ["FencePolicy", "FenceJobTemplate"]);
    for words in [
        "--show-secrets",
        "remediationStrategy",
        "statusValidationSample",
        "powerOnIfOff",
    ] {
        quiet.notes(words);
    }

    let all = Imported::from(import_text(&[file, "--show-secrets", "-n", "ours"], ""));
    let expected = json!({
        "name": "far",
        "agent": "fence_ipmilan",
        "attempts": 5,
        "interval": "5s",
        "timeout": "60s",
        "parameters": {"ip": "192.0.2.1", "lanplus": "1", "cipher": "3", "privlvl": "operator", "power_wait": "0"},
        "secretName": "nodebaton-rack",
        "nodes": {
            "a": {"parameters": {"ipport": "6231"}},
            "b": {"parameters": {"ipport": "6232"}, "secretName": "nodebaton-rack.b"},
        },
    });
    assert_eq!(*all.device(), expected);
    assert_eq!(
        *all.secret(&expected),
        json!({"username": "YWRtaW4=", "password": ENCODED})
    );
    assert_eq!(
        *all.secret(&expected["nodes"]["b"]),
        json!({"password": "eA=="})
    );
    let job = json!({"action": "Reboot", "deadline": "6m"});
    assert_eq!(all.spec("FenceJobTemplate")["template"]["spec"], job);
    assert!((all.objects.iter()).all(|it| it["metadata"]["namespace"] == "ours"));
}

#[test]
fn a_password_in_the_template_moves_into_a_secret() {
    let far = template(
        "t",
        json!({
            "sharedparameters": {"--password": PASSWORD},
            "nodeparameters": {"--ip": {"a": "192.0.2.1", "b": "192.0.2.2"}, "-p": {"b": PASSWORD}},
        }),
    );
    Imported::from(import(&[], std::slice::from_ref(&far)));
    let all = Imported::from(import(&["--show-secrets"], &[far]));
    for settings in [all.device(), &all.device()["nodes"]["b"]] {
        assert_eq!(*all.secret(settings), json!({"password": ENCODED}));
    }
}

#[test]
fn the_action_is_the_one_that_far_carried_out() {
    let off = Imported::from(import(&[], &[with_shared(json!({"--action": "off"}))]));
    assert_eq!(off.spec("FencePolicy")["action"], "PowerOff");
    assert_eq!(off.device()["parameters"], Value::Null);

    let stray = with_shared(json!({"action": "off", "password": PASSWORD}));
    let stray = Imported::from(import(&[], &[stray]));
    assert_eq!(stray.spec("FencePolicy")["action"], "Reboot");
    stray.notes("action is left out: it lacks its dashes, so FAR rebooted");
    stray.notes("password is left out");
    stray.notes("names no shared Secret");
}

#[test]
fn the_nodes_name_is_filled_in_where_far_filled_it_in() {
    let by_name =
        json!({"sharedparameters": {"--ip": "{{ .NodeName }}.bmc"}, "nodeparameters": null});
    let every = Imported::from(import(&[], &[template("t", by_name)]));
    assert_eq!(every.device()["parameters"]["ip"], "{{.NodeName}}.bmc");
    assert_eq!(every.device()["nodes"], Value::Null);
    every.notes("covers every Node");

    // Our Secrets are never templates, and FAR's node parameters are not either.
    let spec = json!({"sharedparameters": {}, "nodeparameters": null, "sharedSecretName": "s"});
    let hidden = secret("s", json!({"--ip": "{{.NodeName}}", "--password": "a{{b"}));
    let input = [template("t", spec), hidden];
    import(&[], &input).assert_refused(&["ip has the node's name", "--nodes"]);
    let each = Imported::from(import(&["--nodes", "a,b", "--show-secrets"], &input));
    assert_eq!(
        *each.secret(&each.device()["nodes"]["b"]),
        json!({"ip": "Yg=="})
    );
    assert_eq!(*each.secret(each.device()), json!({"password": "YXt7Yg=="}));

    let literal = json!({"nodeparameters": {"--username": {"a": "{{.NodeName}}"}}});
    let literal = Imported::from(import(&["--show-secrets"], &[template("t", literal)]));
    let own = literal.secret(&literal.device()["nodes"]["a"]);
    assert_eq!(*own, json!({"username": "e3suTm9kZU5hbWV9fQ=="}));
}

#[test]
fn fars_older_spellings_defaults_and_gaps_are_carried_over_and_named() {
    let spec = json!({
        "retrycount": 50,
        "retryinterval": "1.5s",
        "timeout": "1h",
        "nodeSecrets": {"c": "own"},
    });
    let input = [
        template("t", spec),
        secret("own", json!({"--username": "c"})),
        secret(
            "fence-agents-credentials-shared",
            json!({"--password": PASSWORD}),
        ),
    ];
    let all = Imported::from(import(&["--show-secrets"], &input));
    let device = all.device();
    assert_eq!(
        json!([device["attempts"], device["interval"], device["timeout"]]),
        json!([10, "1500ms", "600s"])
    );
    assert_eq!(*all.secret(device), json!({"password": ENCODED}));
    assert_eq!(
        *all.secret(&device["nodes"]["c"]),
        json!({"username": "Yw=="})
    );
    for words in [
        "retrycount is 10",
        "timeout is 600s",
        "c lacks the ipport",
        "credentials-shared is used",
    ] {
        all.notes(words);
    }
}

#[test]
fn what_cannot_be_carried_over_is_named_and_nothing_is_printed() {
    let shared = |flags| json!({"sharedparameters": flags});
    let redfish = json!({"agent": "fence_redfish"});
    let kdump = json!({"agent": "fence_kdump", "sharedparameters": {}});
    for (changes, words) in [
        (
            shared(json!({"--pasword": PASSWORD})),
            "--pasword is no flag",
        ),
        (
            shared(json!({"-phunter2": "", "--x hunter2": ""})),
            "-p... is no flag",
        ),
        (
            shared(json!({"--password": ""})),
            "--password needs a value",
        ),
        (
            shared(json!({"--password": "hunter2\naction=off"})),
            "line break",
        ),
        (shared(json!({"--ipport": 623})), "--ipport in quotes"),
        (shared(json!({"--ip": "a", "-a": "b"})), "both set ip"),
        (
            shared(json!({"--ip": "{{slice .NodeName 1}}"})),
            "ip has a template other than",
        ),
        (shared(json!({"--method": "cycle"})), "power cycle"),
        (
            shared(json!({"--password-script": "/x"})),
            "can run a command",
        ),
        (
            shared(json!({"--action": "status"})),
            "must be reboot or off",
        ),
        (
            json!({"nodeparameters": {"--action": {"a": "off", "b": ""}}}),
            "differs between nodes",
        ),
        (
            json!({"nodeparameters": {"--ipport": {"a": "1", "b": "1"}}}),
            "a and b have the same",
        ),
        (
            json!({"nodeparameters": {"--ipport": {"A\u{1b}": "1"}}}),
            "A... is not the name of a Node",
        ),
        (
            json!({"nodeparameters": null}),
            "nothing tells one node's device",
        ),
        (
            json!({"sharedSecretName": "absent"}),
            "Secret absent of its namespace is not in the input",
        ),
        (
            json!({"sharedSecretName": "ip"}),
            "both in the template and in a Secret",
        ),
        (
            json!({"sharedParameters": {}}),
            "sharedParameters is not a field",
        ),
        (json!({"timeout": "soon"}), "timeout must be a duration"),
        (json!({"agent": "fence_absent"}), "kubectl exec"),
        (json!({"agent": "../reboot"}), "an agent's name is"),
        (redfish, "systems_uri is needed"),
        (kdump, "no status action"),
    ] {
        let input = [
            template("t", changes),
            secret("ip", json!({"-a": "192.0.2.9"})),
        ];
        import(&["--show-secrets"], &input).assert_refused(&["t: cannot import", words]);
    }
    import(&[], &[secret("s", json!({}))])
        .assert_refused(&["has no FenceAgentsRemediationTemplate"]);
    import_text(&[], "kind: Secret\ndata: [").assert_refused(&["standard input:"]);
}

#[test]
fn a_parameter_can_be_omitted_or_allowed_on_purpose() {
    let far = [with_shared(
        json!({"--delay": "5", "--novel": "", "--use-sudo": ""}),
    )];
    let arguments = [
        "--omit",
        "delay",
        "--omit=--novel",
        "--fence-allow-parameter",
        "use_sudo",
    ];
    let all = Imported::from(import(&arguments, &far));
    assert_eq!(all.device()["parameters"], json!({"use_sudo": "1"}));
    all.notes("--delay is left out");
}

#[test]
fn a_parameter_that_far_did_without_can_be_supplied() {
    let spec = json!({
        "agent": "fence_redfish",
        "sharedparameters": {"--ssl-insecure": ""},
        "nodeparameters": null,
        "nodeSecretNames": {"a": "a", "b": "b"},
    });
    let login = |ip| json!({"--ip": ip, "--username": "ann", "--password": PASSWORD});
    let mut far = [
        template("t", spec),
        secret("a", login("192.0.2.1")),
        secret("b", login("192.0.2.2")),
    ];
    let advice = "systems_uri=/redfish/v1/Systems/1";
    import(&[], &far).assert_refused(&[&format!("--param {advice}")]);
    for param in [advice, "--systems-uri=/redfish/v1/Systems/1"] {
        let all = Imported::from(import(&["--param", param], &far));
        assert_eq!(
            all.device()["parameters"],
            json!({"ssl_insecure": "1", "systems_uri": "/redfish/v1/Systems/1"})
        );
    }

    far[2]["stringData"]["--systems-uri"] = "/2".into();
    let all = Imported::from(import(&["--param", advice, "--show-secrets"], &far));
    assert_eq!(
        all.secret(&all.device()["nodes"]["b"])["systems_uri"],
        "LzI="
    );
    assert!(!all.notes.contains("lacks"), "{}", all.notes);
}

#[test]
fn a_supplied_parameter_replaces_only_one_that_is_omitted() {
    let far = [with_shared(
        json!({"--ip": "192.0.2.1", "--method": "cycle"}),
    )];
    import(&[], &far).assert_refused(&["--omit method", "--param method=VALUE"]);
    import(&["--param", "method=onoff"], &far).assert_refused(&["add --omit method"]);
    let replace = ["--omit", "method", "--param", "method=onoff"];
    let all = Imported::from(import(&replace, &far));
    assert_eq!(all.device()["parameters"]["method"], "onoff");

    for (params, words) in [
        (&["password=hunter2"][..], "add it to a Secret"),
        (&["hunter2"], "NAME=VALUE"),
        (&["cypher=3"], "cypher is no parameter"),
        (&["cipher="], "needs a value"),
        (&["cipher=3", "-C=17"], "given twice"),
        (&["target={{.Node}}"], "a template other than"),
        (&["ipport=1"], "add --omit ipport"),
        (&["ipmitool_path=/x"], "chooses a program"),
    ] {
        let arguments = Vec::from_iter(params.iter().flat_map(|it| ["--param", it]));
        import(&arguments, &[template("t", json!({}))]).assert_refused(&[words]);
    }
}

#[test]
fn no_node_ends_up_with_two_policies() {
    let off = json!({"sharedparameters": {"--ip": "192.0.2.1", "--action": "off"}});
    let pair = [template("reboot", json!({})), template("off", off)];
    let all = Imported::from(import(&[], &pair));
    assert_eq!(
        all.kinds(),
        ["FencePolicy", "FenceJobTemplate", "FenceJobTemplate"]
    );
    assert_eq!(
        all.objects[2]["spec"]["template"]["spec"]["action"],
        "PowerOff"
    );
    let annotations = &all.objects[2]["metadata"]["annotations"];
    assert!(annotations["remediation.medik8s.io/multiple-templates-support"].is_string());

    let pdu = json!({"agent": "fence_apc_snmp", "nodeparameters": {"--plug": {"b": "2"}}});
    let clash = [template("bmc", json!({})), template("pdu", pdu)];
    import(&[], &clash).assert_refused(&["pdu: cannot import", "nodes of bmc"]);
    let one = Imported::from(import(&["--template", "pdu"], &clash));
    assert_eq!(
        one.device()["nodes"],
        json!({"b": {"parameters": {"plug": "2"}}})
    );
    import(&["--template", "typo"], &clash).assert_refused(&["named typo"]);
}

#[test]
fn an_agent_of_ones_own_is_asked_for_its_metadata_and_nothing_else() {
    let script = Script::new("exit 1");
    let spec = json!({"agent": "fence_script", "nodeparameters": {"--plug": {"a": "1"}}});
    let arguments = ["--agent-dir", script.dir().to_str().unwrap()];
    let all = Imported::from(import(&arguments, &[template("t", spec)]));
    assert_eq!(all.device()["nodes"]["a"]["parameters"]["plug"], "1");
    assert_eq!(script.actions(), "");
}
