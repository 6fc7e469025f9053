//! A short storm of random kills, and proof that its judge notices what it is there for.

use test_bundles::{Bundle, Run, Runtime, wait_until};

use crate::rig::storm::Storm;
use crate::rig::{self, Rig, boot_folder, workload};
use crate::side_by_side;

#[test]
fn random_kills_break_no_invariant() {
    let [_, crun] = Runtime::runc_and_crun();
    let storms = [(Some(Runtime::fenced()), 60), (Some(crun), 80), (None, 150)];
    side_by_side(storms, |(runtime, operations)| {
        let mut storm = Storm::on(runtime);
        storm.rage(operations, 7);
        let has_worked = storm.tally.of("saw").any(|(what, _)| what == "workloads");
        assert!(storm.tally.total("kill") > 0 && has_worked, "{}", storm.tally);
    });
}

/// A container on the rig's one card, which stays until `script` has ended.
fn asking(rig: &Rig, script: &str) -> Bundle {
    rig.host.bundle(&format!("{script} | {}", workload("vadd"))).request("fpga,ip=vadd")
}

#[test]
#[should_panic = "c0 was still in use"]
fn planted_double_grant_is_noticed() {
    let rig = Rig::new(Runtime::default(), 1);
    let _first = rig.host.wrapper().start(&asking(&rig, "sleep 86400"));
    wait_until("it is at work", || rig.log().contains("use "));
    // The store forgets its holder.
    let mut forget = rig.host.shell(r#"rm -r "$0" /run/devlease.copies"#);
    forget.arg(boot_folder(&rig.host)).ok();
    rig.host.wrapper().run(&asking(&rig, "true")).ok();
    rig::judge(&rig.log());
}

#[test]
#[should_panic = "a card has leaked"]
fn planted_leak_is_noticed() {
    let mut rig = Rig::new(Runtime::default(), 1);
    rig.patience = "0s";
    rig.host.devlease(&["hold", "fpga,for=1h"]).ok();
    rig.check();
}

#[test]
#[should_panic = "a card held the wrong IP"]
fn planted_wrong_ip_is_noticed() {
    let rig = Rig::new(Runtime::default(), 1);
    let bundle = asking(&rig, "true");
    rig.host.wrapper().run(&bundle).ok();
    rig.host.write("rig/c0", "gzip");
    rig.host.wrapper().run(&bundle).ok();
    rig.check();
}

#[test]
fn judge_of_the_log_notices_each_broken_invariant() {
    let passes = |story: &str| {
        let line = |step: &str| match step.split_at(1) {
            (lease, "") => format!("use {lease} c0 vadd vadd\n"),
            (lease, "?") => format!("use {lease} c0 vadd gzip\n"),
            (lease, verb) => format!("{verb} {lease} c0\n"),
        };
        let log: String = format!("Aprepare Bprepare {story}").split(' ').map(line).collect();
        std::panic::catch_unwind(|| rig::judge(&log)).is_ok()
    };
    assert!(passes("A A Arelease Arelease B Brelease"));
    for story in [
        "A B Arelease Brelease",
        "A Arelease A B Brelease",
        "A Arelease B Arelease Brelease",
        "A? Arelease B Brelease",
        "A Arelease B",
        "A Afault Arelease B Brelease",
    ] {
        assert!(!passes(story), "{story}");
    }
}
