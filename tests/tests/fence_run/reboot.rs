//! A reboot ends with the machine on, however the device behaves around a switch.

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use nodebaton_tests::wait;

use crate::{
    redfish::{Bmc, FIRST},
    support::{SWITCH, Script, finish, run, start},
};

#[test]
fn a_bmc_that_is_mute_unwilling_or_in_transition_after_a_switch_is_waited_for() {
    for quirk in ["mute", "refuses-on", "transitional"] {
        let bmc = Bmc::start();
        bmc.set("quirk", quirk);
        let hasty = [FIRST, "power_timeout=1", "retry_on=0"];
        let ran = run(&mut bmc.trusted("reboot", &hasty));
        ran.exits(0, "trying again").prints("on");
        assert_eq!(bmc.resets(), "ForceOff\nOn\n", "{quirk}");
        assert_eq!(bmc.systems_off(), [false, false], "{quirk}");
    }
}

#[test]
fn an_agent_that_fails_every_action_while_the_machine_stops_is_waited_for() {
    let agent = Script::new(&format!(
        r#"case $(wc -l <actions) in 2) touch off; exit 1 ;; [3-6]) exit 1 ;; esac
{SWITCH}"#
    ));
    agent.run("reboot", &[]).prints("on");
    assert_eq!(
        agent.actions(),
        "status off status off status off status on status"
    );
    assert!(!agent.path("off").exists());
}

#[test]
fn on_is_reported_only_when_status_says_so() {
    let ignores_first_on =
        format!("if [ $action = on ] && [ ! -e asked ]; then touch asked; exit; fi\n{SWITCH}");
    let agent = Script::new(&ignores_first_on);
    agent.run("reboot", &[]).prints("on");
    assert_eq!(agent.actions(), "status off status on status on status");

    let agent = Script::new(&ignores_first_on);
    agent.run("off", &[]).prints("off");
    agent.run("on", &[]).exits(1, "the power is off");
}

#[test]
fn a_reboot_whose_off_is_never_seen_gives_up_and_still_powers_on() {
    let agent = Script::new(&format!("[ $action != off ] || exit 1\n{SWITCH}"));
    run(agent.command("reboot", &[]).args(["--timeout", "5s"]))
        .exits(1, "the reboot is not proven");
    let actions = agent.actions();
    assert!(actions.ends_with("off status on status"), "{actions}");
}

#[test]
fn a_signal_ends_the_wait_and_says_that_the_machine_may_be_off() {
    let agent = Script::new(&format!("[ $action != on ] || exit 1\n{SWITCH}"));
    let child = start(&mut agent.command("reboot", &[]));
    wait::until("a second try", || agent.actions().contains("on status on"));
    kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGTERM).unwrap();
    finish(child).exits(143, "may be left off");
}
