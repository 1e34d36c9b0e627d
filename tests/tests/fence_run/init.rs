//! `nodebaton fence init`.

use std::{fs, process::Command};

use nodebaton_tests::{
    commands::{Run, feed},
    programs,
};
use serde_json::{Value, json};

const PASSWORD: &str = "hunter2";
const TITLES: &str = "node,address,username,password";
const CLEAN: &str = "node,address,username,password
a,192.0.2.1,admin,hunter2
b,https://bmc-b.example/redfish/v1/Systems/1,admin,hunter2
";

/// There is no cluster to find, and no run may show the password.
#[track_caller]
fn init(arguments: &[&str], input: impl AsRef<[u8]>) -> Run {
    let mut command = programs::nodebaton();
    command.env_clear().args(["fence", "init"]).args(arguments);
    let run = feed(&mut command, input);
    let all = format!("{}{}", run.stdout, run.stderr);
    assert!(!all.contains(PASSWORD), "{all}");
    run
}

#[track_caller]
fn objects(arguments: &[&str], input: impl AsRef<[u8]>) -> Vec<Value> {
    serde_saphyr::from_multiple(&init(arguments, input).text()).unwrap()
}

fn device(objects: &[Value], level: usize) -> &Value {
    &objects.last().unwrap()["spec"]["levels"][level]["devices"][0]
}

fn decoded(secret: &Value, key: &str) -> String {
    let encoded = secret["data"][key].as_str().unwrap();
    feed(Command::new("base64").arg("--decode"), encoded).text()
}

#[test]
fn a_list_becomes_a_secret_and_a_policy_and_the_next_step_is_named() {
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "bmcs-login", "namespace": "nodebaton"},
        "data": {"username": "YWRtaW4=", "password": "aHVudGVyMg=="},
    });
    let ipmi = json!({
        "name": "ipmi",
        "agent": "fence_ipmilan",
        "secretName": "bmcs-login",
        "parameters": {"lanplus": "1"},
        "nodes": {"a": {"parameters": {"ip": "192.0.2.1"}}},
    });
    let redfish = json!({
        "name": "redfish",
        "agent": "fence_redfish",
        "secretName": "bmcs-login",
        "nodes": {"b": {"parameters": {"ip": "bmc-b.example", "systems_uri": "/redfish/v1/Systems/1"}}},
    });
    let policy = json!({
        "apiVersion": "nodebaton.io/v1alpha1",
        "kind": "FencePolicy",
        "metadata": {"name": "bmcs", "namespace": "nodebaton"},
        "spec": {"levels": [{"devices": [ipmi]}, {"devices": [redfish]}]},
    });
    assert_eq!(objects(&["-"], CLEAN), [secret, policy]);
    let said = init(&["-"], CLEAN).stderr;
    for words in ["`nodebaton fence check`", "fence verify", "--ssl-insecure"] {
        assert!(said.contains(words), "{said}");
    }

    let flags = ["-", "--automatic", "--ssl-insecure", "--name=r1", "-n=ours"];
    let all = objects(&flags, CLEAN);
    assert_eq!(all[0]["metadata"]["name"], "r1-login");
    assert_eq!(
        all[1]["metadata"],
        json!({"name": "r1", "namespace": "ours"})
    );
    assert_eq!(all[1]["spec"]["automatic"], json!({}));
    assert_eq!(device(&all, 1)["parameters"], json!({"ssl_insecure": "1"}));
    assert!(init(&flags, CLEAN).stderr.contains("fence check -n ours"));
}

#[test]
fn a_list_reads_the_same_however_it_was_saved() {
    let expected = init(&["-"], CLEAN).text();
    let marked = format!("\u{feff}{}", CLEAN.replace(',', "\t").replace('\n', "\r\n"));
    let wide = |unit: fn(u16) -> [u8; 2]| Vec::from_iter(marked.encode_utf16().flat_map(unit));
    let (a, b) = CLEAN.split_once("b,").unwrap();
    let texts = [
        marked.clone(),
        CLEAN.replace(',', ";"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', ",,\n,,,\n\n"),
        CLEAN.replace(',', " ,\u{a0} "),
        CLEAN.replace(",admin,", ", \"admin\" ,"),
        CLEAN.trim_end().into(),
        format!("sep=;\nRack 7, by node;;\n\n{}", CLEAN.replace(',', ";")),
        format!("{a}# spare,192.0.2.9\n\u{feff}{TITLES}\nb,{b}"),
        "#,Password,Notes,IP,iDRAC IP,Host name,BMC_USER,User
         #2,hunter2,\"two\nlines, \"\"quoted\"\"\",10.0.0.2,HTTPS://BMC-B.example:443/redfish/v1/Systems/1/,b,admin,root
         #1,hunter2,,10.0.0.1,192.0.2.1:623,a,admin,root"
            .into(),
    ];
    let latin = [b"B\xfcro\n", CLEAN.as_bytes()].concat();
    let binary = [wide(u16::to_le_bytes), wide(u16::to_be_bytes), latin];
    for variant in texts.map(String::into_bytes).into_iter().chain(binary) {
        let shown = String::from_utf8_lossy(&variant);
        assert_eq!(init(&["-"], &variant).text(), expected, "{shown}");
    }
}

#[test]
fn each_form_of_address_gives_parameters_that_its_agent_takes() {
    let system = "/redfish/v1/Systems/System.Embedded.1";
    for (cells, expected) in [
        ("BMC.example.".into(), json!({"ip": "bmc.example"})),
        (
            "ipmi://bmc:6230".into(),
            json!({"ip": "bmc", "ipport": "6230"}),
        ),
        ("2001:DB8:0::7".into(), json!({"ip": "2001:db8::7"})),
        (
            "[2001:db8::7]:6230".into(),
            json!({"ip": "2001:db8::7", "ipport": "6230"}),
        ),
        (
            "bmc,6230.0,17,,IPMI".into(),
            json!({"ip": "bmc", "ipport": "6230", "cipher": "17"}),
        ),
        ("bmc,N/A,3,No".into(), json!({"ip": "bmc", "lanplus": "0"})),
        (
            format!("idrac-redfish://bmc{system},,3"),
            json!({"ip": "bmc", "systems_uri": system}),
        ),
        (
            format!("https://[2001:db8::7]:8443{system}"),
            json!({"ip": "[2001:db8::7]", "ipport": "8443", "systems_uri": system}),
        ),
    ] {
        let cells: String = cells;
        let list = format!("node,user,pass,bmc,port,cipher,lanplus,protocol\na,u,p,{cells}");
        let all = objects(&["-"], list);
        let device = device(&all, 0);
        assert_eq!(device["nodes"]["a"]["parameters"], expected, "{cells}");

        let mut input = String::from("action=validate-all\nusername=u\npassword=p\n");
        for (name, value) in expected.as_object().unwrap() {
            input += &format!("{name}={}\n", value.as_str().unwrap());
        }
        let agent = format!("/usr/sbin/{}", device["agent"].as_str().unwrap());
        let run = feed(&mut Command::new(agent), input);
        assert!(!run.stderr.contains("Parse error"), "{}", run.stderr);
        run.text();
    }
}

#[test]
fn nodes_may_have_logins_of_their_own_or_take_the_one_for_all() {
    let directory = tempfile::tempdir().unwrap();
    let list = directory.path().join("nodes.csv");
    let flags = [
        list.to_str().unwrap(),
        "--username=all",
        "--password-file=-",
    ];

    fs::write(&list, "node,bmc\na,bmc-a\nb,bmc-b\n").unwrap();
    let all = objects(&flags, "\u{feff} hunter2 \r\n");
    assert_eq!(all.len(), 2);
    assert_eq!(decoded(&all[0], "password"), " hunter2 ");
    init(&flags, "hunter2\nmore\n").assert_refused(&["on one line"]);
    init(&flags[..2], "").assert_refused(&["no password", "--password-file"]);
    init(&["-", "--password-file=-"], "").assert_refused(&["cannot hold both"]);
    init(&["-", "--password-file=hunter2"], "").assert_refused(&["cannot read"]);

    let own = "a,bmc-a,,\nb,bmc-b,007,\"#é,;\"\"{{.x}}\"\n";
    fs::write(&list, format!("{TITLES}\n{own}")).unwrap();
    let all = objects(&flags, PASSWORD);
    assert_eq!(device(&all, 0)["secretName"], "bmcs-login.{{.NodeName}}");
    for (secret, name, login) in [
        (&all[0], "bmcs-login.a", ["all", PASSWORD]),
        (&all[1], "bmcs-login.b", ["007", "#é,;\"{{.x}}"]),
    ] {
        assert_eq!(secret["metadata"]["name"], name);
        assert_eq!(
            ["username", "password"].map(|it| decoded(secret, it)),
            login
        );
    }
}

#[test]
fn a_mistake_in_a_row_is_refused_with_its_line() {
    for (row, words) in [
        ("a,192.0.2.3,u,hunter2", "node is already on line 2"),
        ("c,192.0.2.1:623,u,hunter2", "BMC is already on line 2"),
        ("c,[::ffff:192.0.2.1],u,hunter2", "BMC is already on line 2"),
        ("c,BMC-B.example,u,hunter2", "BMC is already on line 3"),
        (
            "c,bmc-b.example/redfish/v1/Systems/1/,u,p",
            "already on line 3",
        ),
        ("Worker_3,bmc,u,hunter2", "kubectl get nodes"),
        ("c-,bmc,u,hunter2", "name is not valid"),
        (",bmc,u,hunter2", "node is missing"),
        ("c,TBD,u,hunter2", "address is missing"),
        ("c,bmc,,hunter2", "--username"),
        ("c,bmc,u", "--password-file"),
        ("c,bmc,u,hunter2,more", "between double quotes"),
        ("c,bmc,u, \"hunter2,more\"", "remove the space"),
        ("c,bmc,u,\"hunter2\nd,other,u,p", "quote is not closed"),
        ("c,bmc,u,\"hunter2\naction=off\"", "line break"),
        ("c,bmc,u,1.23457E+11", "format the cell as text"),
        ("c,bmc,u,#NAME?", "format the cell as text"),
        ("c,bmc,u,hunter2hunter2hunter2", "limit of 20 bytes"),
        ("c,192.0.2.010,u,p", "leading 0"),
        ("c,192.0.2.300,u,p", "address is not valid"),
        ("c,192.168.1,u,p", "address is not valid"),
        ("c,192.0.2.3/24,u,p", "address is not valid"),
        ("c,-H other,u,p", "address is not valid"),
        ("c,bmc:70000,u,p", "1 to 65535"),
        (
            "c,https://u:hunter2@bmc/redfish/v1/Systems/1,u,p",
            "holds a login",
        ),
        ("c,http://bmc/redfish/v1/Systems/1,u,p", "https://"),
        ("c,https://bmc,u,p", "system's path"),
        ("c,https://bmc/redfish/v1/Systems/,u,p", "system's path"),
        (
            "c,https://bmc/redfish/v1/Systems/{{.NodeName}},u,p",
            "system's path",
        ),
    ] {
        for ending in ["\n", "\r\n", "\r"] {
            let list = format!("{CLEAN}\n{row}\n").replace('\n', ending);
            init(&["-"], list).assert_refused(&["standard input: line 5: ", words]);
        }
    }
    let latin = [CLEAN.as_bytes(), b"c,bmc,u,gr\xfcn"].concat();
    init(&["-"], latin).assert_refused(&["line 4: the password is not UTF-8"]);

    let list = "node,user,pass,bmc,port,cipher,lanplus,protocol
        a,u,p,a:1,2\nb,u,p,b,,aes\nc,u,p,c,,,maybe\nd,u,p,d,,,,redfish\ne,u,p,e,,,,snmp";
    init(&["-"], list).assert_refused(&[
        "line 2: the address has another port",
        "line 3: the cipher",
        "line 4: lanplus",
        "line 5: a Redfish address",
        "line 6: the protocol",
    ]);
}

#[test]
fn the_systems_of_one_chassis_are_different_machines() {
    let list = format!("{CLEAN}c,https://bmc-b.example/redfish/v1/Systems/2,admin,hunter2");
    let all = objects(&["-"], list);
    assert_eq!(device(&all, 1)["nodes"].as_object().unwrap().len(), 2);
}

#[test]
fn a_file_that_is_ambiguous_or_past_a_limit_is_refused() {
    let many = |count, padding: usize| {
        let rows = (0..count).map(|it| format!("n{it}{},b{it},u,p\n", "x".repeat(padding)));
        format!("{TITLES}\n{}", String::from_iter(rows))
    };
    assert_eq!(objects(&["-"], many(2000, 0)).len(), 2);
    for (list, words) in [
        (String::new(), TITLES),
        ("a,192.0.2.1,admin,hunter2".into(), TITLES),
        (TITLES.into(), "no row below"),
        (
            "node,IP,Mgmt IP,user,pass".into(),
            "line 1: columns 2 and 3",
        ),
        ("name,host,bmc,user,pass".into(), "could both be the node"),
        ("node,bmc,x;node;bmc".into(), "use only one"),
        (many(2001, 0), "limit of 2000"),
        (many(2000, 150), "250 KiB"),
        (" ".repeat(4 * 1024 * 1024 + 1), "limit of 4 MiB"),
    ] {
        init(&["-"], list).assert_refused(&[words]);
    }
    init(&["absent.csv"], "").assert_refused(&["cannot read absent.csv"]);
}
