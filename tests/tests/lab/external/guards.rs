//! What an external executor refuses, what it may do, and what ends its runs and its rights.

use nodebaton_core::fence::external::{Keyring, SignedMessage};
use nodebaton_tests::{
    fencing::{LONG, WORKER, resource},
    lab::{AGENT_NAMESPACE, ExternalHost, Lab, TRUSTED_NODES},
    wait,
};
use serde_json::{Value, json};

use super::{
    CONFIGURATION, CREDENTIALS, UNIT, bundle, check_finds, in_docs, install, next_session,
    nodebaton, report, signing_key, wait_for_metric,
};

const ORDERS: [&str; 4] = [
    "configmap",
    "nodebaton-orders-site-a",
    "-n",
    AGENT_NAMESPACE,
];

/// It repeats all that it is told, and then fails or hangs.
const AGENT: &str = r#"#!/bin/sh
input=$(cat)
case $input in
  *action=metadata*) echo '<resource-agent><parameters><parameter name="ip"/><parameter name="password"/></parameters>
    <actions><action name="status"/><action name="off"/><action name="on"/></actions></resource-agent>' ;;
  *ip=hangs*) sleep 86401 ;;
  *) echo "$input" | tee -a /tmp/told >&2; exit 1 ;;
esac
"#;

#[test]
#[ignore = "needs the lab: run scripts/test"]
fn an_external_executor_serves_only_good_orders_with_its_own_rights() {
    let lab = Lab::exclusive();
    let host = install(&lab);
    let password = ExternalHost::BMC_PASSWORD;
    host.write("/usr/local/sbin/fence_told", AGENT);
    let device = json!({"agent": "fence_told", "accept": {"ip": ["fails", "hangs"]}, "parameters": {"password": password}});
    host.write(CONFIGURATION, &json!({"devices": [device]}).to_string());
    let first = report(&lab);
    let old_letter = Orders::new(&lab).letter("old", |_| {});
    host.shell(&format!(
        "chmod 755 /usr/local/sbin/fence_told
         sed -i '/^ExecStart/s|$| --token-lifetime 10m --fence-agent-dir /usr/local/sbin|' {UNIT}
         systemctl kill --signal KILL nodebaton-executor
         systemctl start nodebaton-executor"
    ));
    next_session(&lab, &first);
    let until = || report(&lab)["credentialsUntil"].take();
    let first_until = wait::for_value("a renewal", || Some(until()).filter(Value::is_string));
    let first_token = token(&host);

    refuses_bad_orders(&lab, &host, &old_letter);
    follows_a_new_key_while_idle(&lab);
    keeps_its_password(&lab, &host);
    reaches_only_its_own_work(&lab, &first_token);
    kills_its_agent_without_the_api_server(&lab, &host);
    stands_by_for_a_later_process(&lab, &host);

    wait::for_value_within(LONG, "another renewal", || {
        (until() != first_until).then_some(())
    });
    let renewed = token(&host);
    assert_ne!(renewed, first_token);
    let own_report = ["get", "configmap/nodebaton-report-site-a"];
    lab.try_kubectl_as(&renewed, &own_report).unwrap();

    nodebaton(&lab, &["executor", "revoke", "site-a"]).text();
    let list = nodebaton(&lab, &["executor", "list"]).text();
    assert!(list.contains("site-a   Revoked"), "{list}");
    bundle(&lab, "site-a").text();
    for token in [&renewed, &first_token] {
        let renew = ["create", "token", "nodebaton-executor-site-a"];
        let refusal = lab.try_kubectl_as(token, &renew).unwrap_err();
        assert!(refusal.contains("Unauthorized"), "{refusal}");
    }
    wait::until("the host to notice", || {
        log(&host).contains("credentials are revoked")
    });
    let last = report(&lab);
    let install = in_docs("useradd")
        .lines()
        .find(|line| line.contains("credentials/*"));
    host.shell(&format!(
        "cd /srv; {}; systemctl restart nodebaton-executor",
        install.unwrap()
    ));
    next_session(&lab, &last);

    lab.upgrade_chart(&["--set-json=externalExecutors=[]"]);
    let account = [
        "serviceaccount/nodebaton-executor-site-a",
        "-n",
        AGENT_NAMESPACE,
    ];
    wait::until("its account to go", || lab.get(&account).is_null());
}

fn refuses_bad_orders(lab: &Lab, host: &ExternalHost<'_>, from_before_the_restart: &str) {
    let orders = Orders::new(lab);
    let unsigned: Value = serde_json::from_str(&orders.letter("unsigned", |_| {})).unwrap();
    let bad = [
        (
            "unsigned",
            json!({"letter": unsigned["letter"]}).to_string(),
            "is not signed",
        ),
        (
            "altered",
            orders.letter("altered", |_| {}).replace("node-3", "node-2"),
            "was altered",
        ),
        (
            "expired",
            orders.letter("expired", |it| it.moment = Default::default()),
            "has expired",
        ),
        (
            "other",
            orders.letter("other", |it| it.executor = "site-b".into()),
            "meant for another",
        ),
        ("old", from_before_the_restart.into(), "is replayed"),
    ];
    orders.post(
        bad.iter()
            .map(|(id, text, _)| (*id, text.as_str()))
            .collect(),
    );
    for (id, _, words) in bad {
        let answer = orders.reply(id)["answer"].to_string();
        assert!(answer.contains(words), "{id}: {answer}");
    }

    // The host asks for a grant, which nobody gives.
    orders.post(json!({"good": orders.letter("good", |_| {})}));
    assert_ne!(orders.reply("good")["ask"]["runner"], "");
    orders.post(json!({"good": null}));
    wait::until("the order to be forgotten", || {
        report(lab)["replies"]["good"].is_null()
    });
    wait::until("its run to be cancelled", || {
        (log(host).lines()).any(|it| it.contains(r#"order="good""#) && it.contains("was cancelled"))
    });
    orders.post(json!({"good": orders.letter("good", |_| {})}));
    let answer = orders.reply("good")["answer"].to_string();
    assert!(answer.contains("is replayed"), "{answer}");

    // The later letters of an order are those that carry its grants.
    let letter = orders.letter("later", |_| {});
    orders.post(json!({"later": letter}));
    orders.reply("later");
    orders.post(json!({"later": letter.replace("node-3", "node-2")}));
    wait::until("the second letter to be refused", || {
        report(lab)["refused"]["altered"] == 2
    });
}

fn follows_a_new_key_while_idle(lab: &Lab) {
    let rotated = nodebaton(lab, &["executor", "rotate-key"]).text();
    wait::until("the host to have the new key", || {
        rotated.contains(report(lab)["key"].as_str().unwrap())
    });
}

fn keeps_its_password(lab: &Lab, host: &ExternalHost<'_>) {
    let good = host.shell(&format!("cat {CONFIGURATION}"));
    apply_policy(lab, json!({"secretName": "nodebaton-signing-key"}));
    check_finds(lab, "no Secret is sent to executor site-a");
    apply_policy(lab, json!({"parameters": {"ip": "elsewhere"}}));
    check_finds(
        lab,
        "devices[0].accept does not list the policy's value of ip",
    );
    assert_eq!(host.shell("cat /tmp/told 2>/dev/null || true"), "");
    wait_for_metric(
        lab,
        r#"refused_orders_total{executor="site-a",reason="replayed"} 2"#,
    );

    host.write(
        CONFIGURATION,
        &format!("devices: [{}", ExternalHost::BMC_PASSWORD),
    );
    wait_for_metric(lab, r#"problem{executor="site-a"} 1"#);
    apply_policy(lab, json!({"parameters": {"ip": "fails"}}));
    check_finds(lab, "ip=fails; password=");
    host.write(CONFIGURATION, &good);
    wait::until("the problem to go", || report(lab)["problem"].is_null());
    assert!(
        host.shell("cat /tmp/told")
            .contains(ExternalHost::BMC_PASSWORD)
    );
    let kinds = "configmaps,fencepolicies,events";
    let stored = lab.kubectl(&["get", kinds, "-n", AGENT_NAMESPACE, "-o", "yaml"]);
    let logs = TRUSTED_NODES.map(|node| lab.agent_logs(node)).concat();
    for text in [stored, logs, log(host)] {
        assert!(!text.contains(ExternalHost::BMC_PASSWORD), "{text}");
    }
}

fn reaches_only_its_own_work(lab: &Lab, token: &str) {
    let rules =
        |token: &str| lab.try_kubectl_as(token, &["auth", "can-i", "--list", "--no-headers"]);
    let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
    let anybody = lab.kubectl(&["create", "token", "default"]);
    let common = Vec::from_iter(rules(&anybody).unwrap().lines().map(words));
    let mut own = Vec::from_iter(rules(token).unwrap().lines().map(words));
    own.retain(|rule| !common.contains(rule));
    own.sort();
    assert_eq!(
        own,
        [
            "configmaps [] [nodebaton-orders-site-a] [list watch]",
            "configmaps [] [nodebaton-report-site-a] [get patch]",
            "serviceaccounts/token [] [nodebaton-executor-site-a] [create]",
        ]
    );
    for command in [
        "get secret/nodebaton-signing-key",
        "get configmaps",
        r#"patch configmap nodebaton-orders-site-a -p {"data":null}"#,
    ] {
        let refusal = lab
            .try_kubectl_as(token, &Vec::from_iter(command.split(' ')))
            .unwrap_err();
        assert!(refusal.contains("forbidden"), "{command}: {refusal}");
    }
}

fn kills_its_agent_without_the_api_server(lab: &Lab, host: &ExternalHost<'_>) {
    let is_hanging = || host.shell("ps -A -o args=").contains("sleep 86401");
    apply_policy(lab, json!({"parameters": {"ip": "hangs"}}));
    wait::until("the fence agent to run", is_hanging);
    wait::for_value_within(LONG, "it to outlast its first letter and grant", || {
        let all = host.shell("ps -A -o etimes=,args=");
        let mut ages = all.lines().filter_map(|it| it.strip_suffix("sleep 86401"));
        (ages.next()?.trim().parse::<u32>().unwrap() > 32).then_some(())
    });
    host.reaches_api(false);
    wait::until("the fence agent to be killed", || !is_hanging());
    wait::until("the log to say why", || {
        log(host).contains("the claim expired")
    });
    lab.kubectl(&["delete", "fencepolicy", "rack", "-n", AGENT_NAMESPACE]);
    host.reaches_api(true);
}

fn stands_by_for_a_later_process(lab: &Lab, host: &ExternalHost<'_>) {
    let first = report(lab);
    host.shell(&format!(
        "cp -a {CREDENTIALS} /var/lib/twin
         sed 's|{CREDENTIALS}|/var/lib/twin|' {UNIT} >/etc/systemd/system/twin.service
         systemctl start twin"
    ));
    let twin = next_session(lab, &first);
    wait::until("the first to stand by", || {
        log(host).contains("standing by")
    });
    assert_eq!(report(lab)["session"], twin["session"]);
    host.shell("systemctl stop twin");
    next_session(lab, &twin);
}

fn apply_policy(lab: &Lab, settings: Value) {
    let device = json!({
        "name": "outside",
        "agent": "fence_told",
        "runOn": {"executor": "site-a"},
        "timeout": "10m",
        "nodes": {WORKER: settings},
    });
    let spec = json!({"levels": [{"devices": [device]}]});
    lab.apply(&resource("FencePolicy", "rack", spec).to_string());
}

fn token(host: &ExternalHost<'_>) -> String {
    host.shell(&format!("cat {CREDENTIALS}/token"))
}

fn log(host: &ExternalHost<'_>) -> String {
    host.shell("cat /var/log/nodebaton-executor.log")
}

/// Writes to the executor as a trusted agent does.
struct Orders<'a> {
    lab: &'a Lab,
    keyring: Keyring,
}

impl<'a> Orders<'a> {
    fn new(lab: &'a Lab) -> Self {
        let keyring = serde_json::from_str(&signing_key(lab)).unwrap();
        Self { lab, keyring }
    }

    fn letter(&self, id: &str, change: fn(&mut SignedMessage<Value>)) -> String {
        let order = json!({
            "v": 1, "id": id, "action": "off", "policy": "rack", "device": "outside", "node": WORKER,
            "agent": "fence_told", "needs": [], "settings": [{"parameters": {"ip": "fails"}}],
        });
        let report = report(self.lab);
        let mut letter = serde_json::from_value(json!({
            "executor": "site-a", "session": report["session"], "moment": report["moment"],
            "id": id, "content": {"order": order, "stop": false},
        }))
        .unwrap();
        change(&mut letter);
        letter.sign(&self.keyring).unwrap()
    }

    fn post(&self, letters: Value) {
        self.lab.patch(&ORDERS, &json!({"data": letters}));
    }

    fn reply(&self, id: &str) -> Value {
        wait::for_value(&format!("a reply to {id}"), || {
            Some(report(self.lab)["replies"][id].take()).filter(Value::is_object)
        })
    }
}
