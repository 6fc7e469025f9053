//! A load against whoever ends its holder.

use std::fs;

use test_bundles::{Job, Run, assert_mentions, wait_until};

use crate::cards::Cards;
use crate::load::bench;
use crate::own::{events, run, show};

/// Loads for as long as it can, and takes no notice of a signal.
const LOADING: &str =
    "trap ': >signalled' TERM; while devlease load build/one.bin; do :; done; exec sleep 1000";

fn ledger(cards: &Cards) -> String {
    cards.shell("cat state/boot-*/ledger.json").ok()
}

/// Lets the paused load go on once `name` is being ended, and demands that it was left alone.
fn finish_load_under(cards: &Cards, name: &str, mut holder: Job) {
    wait_until("it is being ended", || ledger(cards).contains(r#""state":"ending""#));
    // Time enough for a signal that should not come.
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert!(holder.is_running() && !cards.path("signalled").exists(), "{name} was signalled");
    cards.resume();
    holder.wait();
    let loads = events(cards, "programmed");
    assert!(loads.len() == 1 && loads[0]["error"].is_null(), "{loads:?}");
    assert_eq!(fs::read_to_string(cards.path("cards/c0")).unwrap(), "one");
}

#[test]
fn a_waiter_lets_a_load_finish_and_no_further_one_begin() {
    let cards = bench(1, "notice = '0s'\ngrace = '10ms'");
    cards.quirk("pause");
    let holder = run(&cards, &["fpga,for=1ms"], LOADING).job();
    cards.await_pause();
    let mut heir = run(&cards, &["fpga,wait=1h"], &show(&cards)).job();
    finish_load_under(&cards, "the overdue holder", holder);
    assert_eq!((heir.wait().ok(), cards.loads()), ("one".into(), "c0=one".into()));
}

#[test]
fn a_holder_cannot_outlast_one_waiter_after_another_by_loading() {
    let cards = bench(1, "notice = '0s'");
    cards.quirk("pause");
    cards.devlease(&["hold", "fpga,for=1h,priority=low", "--name=mine"]).ok();
    let load = || cards.devlease(&["load", "build/one.bin"]);
    let mut first = load().job();
    cards.await_pause();
    let mut waiter = run(&cards, &["fpga,wait=1h", "--name=next"], "true").job();
    wait_until("its signal is held up", || ledger(&cards).contains("has_delayed"));
    cards.devlease(&["cancel", "next"]).ok();
    waiter.wait().fails();
    cards.resume();
    first.wait().ok();
    wait_until("it is spared", || !load().fails().contains("being ended"));
    assert_mentions(&load().fails(), &["has held up a waiter"]);
    cards.devlease(&["extend", "mine", "1m"]).ok();
    load().ok();
    assert_eq!(cards.loads(), "c0=one c0=one");
}

#[test]
fn a_holder_that_has_notice_loads_only_what_is_sure_to_be_over_in_time() {
    let cards = bench(1, "notice = '1h'");
    let script =
        "until [ -e $DEVLEASE_DIR/notice ]; do sleep 0.05; done; devlease load build/one.bin &&
        sed -i '$a program_timeout = \"2h\"' etc/config.toml && devlease load build/two.bin";
    let mut holder = run(&cards, &["fpga,for=1ms"], &format!("echo ready; {script}")).job();
    holder.wait_for("ready");
    run(&cards, &["fpga,wait=1d"], "true").ok();
    assert_mentions(&holder.wait().fails(), &["cannot load two.bin", "your time would be up"]);
    assert_eq!(cards.loads(), "c0=one");
}

#[test]
fn an_eviction_waits_for_a_first_load_and_for_a_later_one() {
    for (options, script) in [(&["--ip=build/one.bin"][..], "true"), (&[], LOADING)] {
        let cards = bench(1, "");
        cards.quirk("pause");
        let holder = run(&cards, &[&["fpga", "--name=job"], options].concat(), script).job();
        cards.await_pause();
        let mut evict = cards.devlease(&["evict", "job", "--grace=0s"]).job();
        finish_load_under(&cards, "the evicted holder", holder);
        evict.wait().ok();
        assert_eq!(cards.state("c0"), "free");
    }
}

#[test]
fn a_hold_that_is_released_keeps_its_card_until_the_load_is_over() {
    let cards = bench(1, "");
    cards.quirk("pause");
    cards.devlease(&["hold", "fpga,for=1h", "--name=mine"]).ok();
    let mut load = cards.devlease(&["load", "build/one.bin"]).job();
    cards.await_pause();
    assert_mentions(&cards.devlease(&["load", "build/two.bin"]).fails(), &["another load"]);
    cards.devlease(&["release", "mine"]).outcome();
    run(&cards, &["fpga,wait=0s"], "true").fails();
    cards.resume();
    assert_mentions(&load.wait().fails(), &["ended during the load"]);
    assert_eq!((cards.loads(), cards.state("c0")), ("c0=one".into(), "free".into()));
}
