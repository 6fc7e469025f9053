//! `--ip FILE`: a lease that begins with its user's own design.

use std::fs;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use test_bundles::{Host, Run, assert_mentions, wait_until};

use crate::cards::{Cards, sha256};

pub(crate) const ALLOWED: &str = "own_ip = true";

/// What the card of a command on the host holds.
pub(crate) fn show(cards: &Cards) -> String {
    format!("cat {:?}/${{DEVLEASE_DEVICES#*:}}; echo", cards.path("cards"))
}

/// Root's `devlease run OPTIONS -- sh -c SCRIPT`.
pub(crate) fn run(host: &Host, options: &[&str], script: &str) -> Command {
    host.devlease(&[&["run"], options, &["--", "sh", "-c", script]].concat())
}

/// The history's events of one kind.
pub(crate) fn events(host: &Host, kind: &str) -> Vec<Value> {
    let history = fs::read_to_string(host.path("state/history.jsonl")).unwrap_or_default();
    let all = history.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    all.filter(|event| event["event"] == kind).collect()
}

/// The files in the store that are copies of a `.bin`.
pub(crate) fn copies(host: &Host) -> String {
    host.shell("find state -name '*.bin'").ok()
}

#[test]
fn the_pool_says_who_may_bring_a_file() {
    let cards = Cards::new(1, "");
    let (ann, bob) = (cards.person("ann").in_group("lab", 7000), cards.person("bob"));
    let (_broker, file) = (cards.serve(), cards.write("My Top.BIN", "mine"));
    let (options, show) = (["fpga", "--ip", file.to_str().unwrap()], show(&cards));
    for mut command in [run(&cards, &options, &show), ann.run(&options, &show)] {
        assert_mentions(&command.fails(), &["cannot load my-top.bin", "own_ip = true"]);
    }
    assert_eq!(cards.loads(), "");

    cards.set_up("", "own_ip_groups = ['lab']");
    assert_mentions(&bob.run(&options, &show).fails(), &["own_ip_groups"]);
    assert_eq!(ann.run(&options, &show).ok(), "mine");
    assert_eq!(run(&cards, &options, &show).ok(), "mine");
    let ip = &events(&cards, "granted")[0]["ips"][0];
    assert_eq!((&ip["ip"], &ip["sha256"]), (&"my-top.bin".into(), &sha256("mine").into()));
    assert_eq!(copies(&cards), "");
}

#[test]
fn a_file_is_read_with_its_users_rights_and_refused_with_the_cause() {
    let cards = Cards::new(1, "");
    cards.set_up(
        "max_ip_size = '1KB'",
        &format!("{ALLOWED}\nmax_shared = 2\n{}", cards.static_pool("cam", 1)),
    );
    let (ann, _broker) = (cards.person("ann"), cards.serve());
    cards.write("secret.bin", "root's");
    cards.shell("chmod 600 secret.bin; mkfifo pipe.bin; : >empty.bin; truncate -s 1T huge.bin; echo x | tee a.dtbo >a.bin").ok();
    for (request, file, cause) in [
        ("fpga", "secret.bin", "Permission denied"),
        ("fpga", "missing.bin", "No such file"),
        ("fpga", "pipe.bin", "not a regular file"),
        ("fpga", "empty.bin", "empty"),
        ("fpga", "huge.bin", "max_ip_size"),
        ("fpga", "a.dtbo", "device tree"),
        ("fpga,shared", "a.bin", "Take `shared` out"),
        ("fpga,ip=vadd", "a.bin", "no card for it"),
        ("cam", "a.bin", "no card for it"),
    ] {
        let outcome = ann.run(&[request, "--ip", &format!("../{file}")], "true").outcome();
        assert_mentions(&outcome.fails(), &[file, cause]);
        assert_eq!(outcome.status.code(), Some(125));
    }
    assert_eq!((cards.loads(), cards.holders()), (String::new(), vec![]));
    ann.run(&["cam,fpga", "--ip", "../a.bin"], "true").ok();
    assert_eq!(cards.loads(), "c0=x");
}

#[test]
fn a_request_in_the_queue_keeps_the_build_that_it_came_with() {
    let cards = Cards::new(1, ALLOWED);
    let (ann, _broker) = (cards.person("ann"), cards.serve());
    let file = cards.write(ann.home().join("vadd.bin"), "first");
    ann.devlease(&["hold", "fpga,for=1h", "--name=mine", "--ip=vadd.bin"]).ok();
    assert_eq!(ann.run(&["--join=mine"], &show(&cards)).ok(), "first");

    fs::write(&file, "second").unwrap();
    let mut waiter = ann.run(&["fpga,wait=1h", "--ip=vadd.bin"], &show(&cards)).job();
    wait_until("it is queued", || cards.status()["waiting"][0].is_object());
    fs::write(&file, "third").unwrap();
    ann.devlease(&["release", "mine"]).ok();
    assert_eq!(waiter.wait().ok(), "second");
    // The operator's IP of that name is another.
    assert_eq!(ann.run(&["fpga,ip=vadd"], &show(&cards)).ok(), "vadd");
}

#[test]
fn a_killed_request_leaves_no_copy_and_its_loader_finishes() {
    let cards = Cards::new(1, ALLOWED);
    cards.write("top.bin", "mine");
    // More than a pipe holds, and the file is read only afterwards.
    cards.quirk("pause; seq 30000 >&2 || exit; design=$(cat \"$file\")");
    let mut job = run(&cards, &["fpga", "--ip=top.bin"], "true").job();
    cards.await_pause();
    job.signal(Signal::KILL);
    job.wait();
    cards.resume();
    wait_until("the card is loaded", || fs::read(cards.path("cards/c0")).unwrap() == b"mine");
    cards.quirk("");
    assert_eq!(run(&cards, &["fpga,ip=vadd,wait=1h"], &show(&cards)).ok(), "vadd");
    assert_eq!(copies(&cards), "");
}

#[test]
fn a_bad_file_starts_nothing_even_in_a_lenient_pool_and_quarantines_no_card() {
    let cards = Cards::new(3, "own_ip = true\nlenient = true");
    cards.write("top.bin", "mine");
    cards.quirk("[ $card = c2 ] || { echo wrong IDCODE >&2; exit 1; }");
    run(&cards, &["fpga,id=c2", "--ip=top.bin"], "true").ok();
    for _ in 0..3 {
        assert_mentions(
            &run(&cards, &["fpga,id=c0", "--ip=top.bin"], "true").fails(),
            &["wrong IDCODE"],
        );
    }
    assert_eq!(cards.state("c0"), "free");
}

#[test]
fn the_next_user_never_finds_the_last_ones_design() {
    let cards = Cards::new(1, ALLOWED);
    let (ann, bob, _broker) = (cards.person("ann"), cards.person("bob"), cards.serve());
    cards.write("anns.bin", "ann's");
    cards.write("bobs.bin", "bob's");
    let (anns, show) = (["fpga", "--ip=../anns.bin"], show(&cards));
    ann.run(&anns, "true").ok();
    assert_eq!(ann.run(&["fpga"], &show).ok(), "ann's");
    assert_eq!(bob.run(&["fpga"], &show).ok(), "");

    // A load that fails before it has touched the card doesn't make the design there the loader's.
    ann.run(&anns, "true").ok();
    cards.quirk("[ \"$design\" != \"bob's\" ] || exit 1");
    bob.run(&["fpga", "--ip=../bobs.bin"], "true").fails();
    assert_eq!(bob.run(&["fpga"], &show).ok(), "");

    // A card that has no reset gets the operator's last IP back.
    cards.script("plugin", &include_str!("plugin.sh").replace(", \"reset\"]", "]"));
    cards.devlease(&["refresh"]).ok();
    cards.devlease(&["program", "gzip"]).ok();
    ann.run(&anns, "true").ok();
    assert_eq!(bob.run(&["fpga"], &show).ok(), "gzip");
}
