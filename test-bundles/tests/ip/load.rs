//! `devlease load` from a shell on the host.

use serde_json::{Value, json};
use test_bundles::{Run, assert_mentions};

use crate::cards::{Cards, sha256};
use crate::own::{ALLOWED, copies, events, run, show};

/// `count` cards that may be loaded, and the files `one.bin`, `two.bin` and `bad.bin`, of which the last
/// fails. Each contains its name.
pub(crate) fn bench(count: usize, more: &str) -> Cards {
    let cards = Cards::new(count, &format!("{ALLOWED}\n{more}"));
    for name in ["one", "two", "bad"] {
        cards.write(format!("build/{name}.bin"), name);
    }
    cards.quirk("[ \"$design\" != bad ] || { echo CRC error >&2; exit 1; }");
    cards
}

fn first_card(lease_json: &str) -> Value {
    let card = &serde_json::from_str::<Value>(lease_json).unwrap()["devices"][0];
    json!([card["ip"], card["sha256"]])
}

#[test]
fn a_command_loads_again_and_again_and_the_next_holder_gets_what_it_asks_for() {
    let cards = bench(1, "");
    let (ann, _broker, show) = (cards.person("ann"), cards.serve(), show(&cards));
    let load = |name| format!("devlease load {:?}/{name}.bin", cards.path("build"));
    let script = format!("{} && {show} && ({} >&2) && {show}", load("one"), load("two"));
    let expected = format!("fpga:c0 holds one.bin (sha256 {})\none\ntwo", sha256("one"));
    assert_eq!(run(&cards, &["fpga,ip=vadd"], &script).ok(), expected);
    assert_eq!(ann.run(&["fpga,ip=vadd"], &script).ok(), expected);
    assert_eq!(cards.run("fpga,ip=vadd").ok(), "c0=vadd");
    assert_eq!(cards.loads(), "c0=vadd c0=one c0=two c0= c0=vadd c0=one c0=two c0= c0=vadd");
    let event = &events(&cards, "programmed")[2];
    assert_eq!(json!([event["ip"], event["sha256"]]), json!(["two.bin", sha256("two")]));
    assert_eq!(copies(&cards), "");
}

#[test]
fn a_hold_and_its_joiners_are_told_what_is_loaded_and_a_failure_costs_nothing() {
    let cards = bench(1, "");
    let (ann, _broker) = (cards.person("ann"), cards.serve());
    ann.devlease(&["hold", "fpga,ip=vadd,for=1h", "--name=mine"]).ok();
    ann.devlease(&["load", "../build/one.bin"]).ok();
    let listed = || cards.status()["leases"][0]["ips"].clone();
    assert_eq!(listed()[0]["sha256"], sha256("one"));

    let inside = |file: &str| {
        let script = format!("devlease load ../build/{file} >&2; cat $DEVLEASE_DIR/lease.json");
        ann.run(&["--join=mine"], &script).outcome()
    };
    assert_eq!(first_card(&inside("two.bin").ok()), json!(["two.bin", sha256("two")]));
    for _ in 0..3 {
        let outcome = inside("bad.bin");
        assert_mentions(&outcome.stderr, &["cannot load bad.bin", "CRC error", "lease goes on"]);
        assert_eq!(first_card(&outcome.ok()), json!([null, null]));
    }
    assert_eq!((listed(), cards.state("c0")), (json!([]), "leased".into()));
    assert_eq!(first_card(&inside("one.bin").ok()), json!(["one.bin", sha256("one")]));
}

#[test]
fn a_load_reaches_only_the_callers_own_cards() {
    let cards = bench(4, "max_shared = 2");
    let (ann, bob, _broker) = (cards.person("ann"), cards.person("bob"), cards.serve());
    let _anns = ann.holder("anns", "fpga,id=c0");
    let load = "devlease load ../build/one.bin";
    // Her own command's lease is not this shell's, and its variables prove nothing.
    let folder = cards.shell("echo state/boot-*/*/lease.json").ok();
    for person in [&ann, &bob] {
        let mut outsider = person.shell(load);
        outsider
            .env("DEVLEASE_DEVICES", "fpga:c0")
            .env("DEVLEASE_DIR", cards.path(&folder).parent().unwrap());
        assert_mentions(&outsider.fails(), &["runs in no lease"]);
    }
    let bobs = |request, cards: &str| bob.run(&[request], &format!("{load} {cards}")).outcome();
    assert_mentions(
        &bobs("fpga,id=c1", "c1 c0").fails(),
        &["no lease of yours", "You have fpga:c1"],
    );
    assert_mentions(&bobs("fpga,shared", "").fails(), &["is shared"]);
    assert_eq!(cards.loads(), "");

    bobs("fpga,id=c1,id=c2", "FPGA:C2").ok();
    assert_eq!(cards.loads(), "c2=one");
    assert_eq!(bobs("fpga,id=c1,id=c2", "").ok().lines().count(), 2);
    cards.loads();

    for card in ["c2", "c3"] {
        bob.devlease(&["hold", &format!("fpga,id={card},for=1h")]).ok();
    }
    assert_mentions(&bob.shell(load).fails(), &["several holds", "fpga:c2, fpga:c3"]);
    assert_mentions(&ann.shell(&format!("{load} c3")).fails(), &["no hold"]);
    bob.shell(&format!("{load} c3")).ok();
    assert_eq!(cards.loads(), "c3=one");

    cards.set_up("", "");
    assert_mentions(&bob.shell(&format!("{load} c3")).fails(), &["own_ip = true"]);
}

#[test]
fn a_hold_whose_card_has_gone_does_not_keep_another_from_loading() {
    let cards = bench(2, "");
    for card in ["c0", "c1"] {
        cards.devlease(&["hold", &format!("fpga,id={card},for=1h")]).ok();
    }
    std::fs::remove_file(cards.path("cards/c0")).unwrap();
    cards.devlease(&["refresh"]).outcome();
    let load = |card| cards.devlease(&["load", "build/one.bin", card]);
    assert_mentions(&load("c0").fails(), &["fpga:c0 is no longer found"]);
    load("c1").ok();
    assert_eq!(cards.loads(), "c1=one");
}
