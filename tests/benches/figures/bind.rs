//! What keeping sockets costs a daemon that binds one for each query.

use std::process::Command;

use nodebaton_tests::{commands::feed, ports, rig::Rig};

use crate::{Row, Target, compile};

pub(crate) fn measure() -> Vec<Row> {
    let rig = Rig::default();
    let (program, port) = (rig.path("bind"), ports::free().to_string());
    compile(include_str!("bind.c"), &program);
    let time = |command: &mut Command| feed(command, "").text().trim().parse().unwrap();
    let row = |(sockets, target): (&str, Target)| {
        let words = [program.to_str().unwrap(), &port, sockets];
        let member = rig.member("v1").with(&["--keep-sockets"]).running(&words);
        Row {
            what: format!("a UDP bind and query with {sockets} open sockets, median"),
            unit: "µs",
            measured: time(&mut member.command()),
            baseline: (
                "without the shim",
                time(Command::new(words[0]).args(&words[1..])),
            ),
            target,
        }
    };
    let rows = [
        ("10", Target::None),
        ("2000", Target::AtMostTimes(8.0)),
        ("10000", Target::None),
    ];
    rows.map(row).into()
}
