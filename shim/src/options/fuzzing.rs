//! The command line, with its checks, hooks and addresses, on mutated input.

use std::time::Duration;

use super::*;

#[test]
fn fuzz_command_lines() {
    // `|` separates the words.
    let seeds = [
        "run|--dir=/d|--unit=web|--id|p|--ready=http://[::1]:80/a?b|--live|tcp::80|--check-interval=live=1s|--check-failures=2|--|d",
        r#"run|--dir=/d|--unit=a|--id=p|--hook=save=["a","b"]|--hook|drain=sleep 1|--hook-timeout=save=1m|--stop-signal=RTMIN+3|--|d|-x"#,
        "run|--dir=/d|--unit=a|--id=p|--mode=overlap|--ready=notify|--needs=b|--units=a,b|--listen=n=tcp:80|--listen=unix:@a|--keep-sockets|--stop-timeout=1h|--|d",
        "probe|ready|--dir=/d|--unit=web",
        "install|--to=/bin|--dir=/d|--with-probe|--owner=a/b|--config=/c/0|--part=/c/0|--part=/c/1|--checksum=/c/0=secret/s=empty",
        "run|--dir=/d|--unit=a|--id=p|--ready=https://a/b|--live=grpc://a:1/s|--check-header=ready=A: b|--config=/c|--env=/e|--env-live=A|--marker=/m|--key=/k|--checksum=/c=secret/s=1|--requires=/c=secret/s=a|--|d",
        "sleep|5s",
    ];
    fuzz::text(3000, &seeds, |line| {
        let run = match parse(Parser::from_args(line.split('|'))) {
            Ok(Command::Run(run)) => run,
            Ok(_) => return true,
            Err(problem) => {
                fuzz::assert_one_line(&problem.0, 1200);
                return false;
            }
        };
        let names = [&run.target.unit].into_iter().chain(&run.target.id);
        for text in names.chain(&run.needs).chain(&run.units) {
            assert_eq!(name(text).as_ref(), Ok(text));
        }
        let checks = run.ready.iter().chain(&run.live);
        let spans = (checks.flat_map(|it| [it.timeout, it.schedule.interval]))
            .chain(run.hooks.values().map(|hook| hook.timeout))
            .chain([run.ready_timeout, run.stop_timeout]);
        for span in spans {
            assert!((Duration::from_millis(1)..=Duration::from_hours(366 * 24)).contains(&span));
        }
        assert!(!run.command.is_empty() && run.hooks.values().all(|it| !it.words.is_empty()));
        assert!(run.stop_signal.is_none_or(|it| (1..=64).contains(&it)));
        true
    });
}
