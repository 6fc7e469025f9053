//! IP in an OCI registry: publishing, versions, and when a tag is looked up.

use std::fs;

use serde_json::Value;
use test_bundles::samples::aocx;
use test_bundles::{Host, Run, assert_mentions, wait_until};

use crate::cards::{Cards, boards, sha256};
use crate::registry::{Oras, REGISTRY, Registry};
use crate::server::{Server, reply};

/// The config of the IP `fft`, whose artifact's name ends so.
pub(crate) fn entry(end: &str, more: &str) -> String {
    format!("[[ip]]\nname = 'fft'\nartifact = '{REGISTRY}/lab/fft{end}'\nretries = 0\n{more}")
}

/// Publishes a file that contains `design`, and returns the artifact's digest.
fn push(host: &Host, tag: &str, design: &str) -> String {
    host.write("top.bin", design);
    let target = format!("{REGISTRY}/lab/fft:{tag}");
    let pushed = host.devlease(&["ip", "push", &target, "top.bin"]).ok();
    pushed.split_once('@').unwrap().1.to_owned()
}

fn listed(host: &Host) -> Vec<Value> {
    let list: Value = serde_json::from_str(&host.devlease(&["ip", "list", "--json"]).ok()).unwrap();
    list["files"].as_array().unwrap().iter().filter(|it| !it["url"].is_null()).cloned().collect()
}

#[test]
fn oras_reads_what_was_pushed_and_each_board_gets_its_own_file() {
    let host = boards(&entry(":1.4", ""));
    let (Some(registry), Some(oras)) = (Registry::open(&host), Oras::find()) else { return };
    let build = |board: &str| aocx(board, board, &board.repeat(200_000));
    for board in ["a10", "s10"] {
        host.write(format!("build/{board}/top.aocx"), build(board));
    }
    host.write("build/s10/top.dtbo", "overlay");
    let files = ["build/a10/top.aocx", "build/s10/top.aocx"];
    let pushed = host.devlease(&["ip", "push", "fft"]).args(files).ok();
    assert_eq!(host.devlease(&["ip", "push", "fft:again"]).args(files).ok(), pushed);
    wait_until("only the first push has uploaded", || registry.count("POST /v2") == 4);

    oras.run(&host, &format!("pull --plain-http --output pulled {pushed}"));
    host.shell("diff -r build pulled").ok();
    for board in ["a10", "s10"] {
        host.wrapper().run(&host.bundle("true").request(&format!("{board},ip=fft"))).ok();
        assert!(fs::read(host.path("loaded")).unwrap() == build(board), "{board}");
    }
    let overlays: Vec<_> =
        listed(&host).iter().map(|it| it["details"]["overlay"].clone()).collect();
    assert_eq!(overlays[0], Value::Null);
    assert_eq!(fs::read_to_string(overlays[1].as_str().unwrap()).unwrap(), "overlay");
}

#[test]
fn what_oras_pushed_is_loaded_and_the_lease_and_the_history_have_its_digest() {
    let cards = Cards::new(1, &entry("", ""));
    let (Some(_registry), Some(oras)) = (Registry::open(&cards), Oras::find()) else { return };
    cards.write("top.bin", "theirs");
    oras.run(&cards, &format!("push --plain-http {REGISTRY}/lab/fft:1.4-RC1 top.bin:my/type"));
    let digest = oras.run(&cards, &format!("resolve --plain-http {REGISTRY}/lab/fft:1.4-RC1"));

    let holder = cards.wrapper().start(&cards.idle_bundle().request("fpga,ip=FFT:1.4-RC1"));
    assert_eq!(cards.loads(), "c0=theirs");
    let lease: Value =
        serde_json::from_str(&holder.exec("cat /run/devlease/lease.json").ok()).unwrap();
    let history = fs::read_to_string(cards.path("state/history.jsonl")).unwrap();
    let events: Vec<Value> = history.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    let event = |kind: &str| events.iter().find(|it| it["event"] == kind).unwrap();
    let status = cards.status();
    for record in [
        &lease["devices"][0],
        &status["leases"][0]["ips"][0],
        event("programmed"),
        &event("granted")["ips"][0],
    ] {
        let found = ["ip", "sha256", "digest"].map(|key| record[key].as_str().unwrap());
        assert_eq!(found, ["fft:1.4-RC1", &sha256("theirs"), &digest]);
    }
    assert_mentions(&cards.devlease(&["history"]).ok(), &[&digest[..19]]);

    oras.run(&cards, &format!("push --plain-http {REGISTRY}/lab/fft:folder ip"));
    assert_mentions(&cards.run("fpga,ip=fft:folder").fails(), &["a folder's archive"]);
}

#[test]
fn a_moved_tag_is_followed_at_once_and_the_cache_stands_in_for_a_registry_that_is_down() {
    let cards = Cards::new(1, &entry(":dev", ""));
    let Some(registry) = Registry::open(&cards) else { return };
    for design in ["first", "second"] {
        push(&cards, "dev", design);
        assert_eq!(cards.run("fpga,ip=fft").ok(), format!("c0={design}"));
    }
    let digest = push(&cards, "dev", "third");
    cards.set_up("", &entry(":dev", "refresh = '1h'"));
    assert_eq!(cards.run("fpga,ip=fft").ok(), "c0=second");
    assert_mentions(&cards.devlease(&["ip", "fetch"]).ok(), &[&digest]);

    drop(registry);
    cards.set_up("", &entry(":dev", ""));
    assert_eq!(cards.run("fpga,ip=fft").ok(), "c0=third");
    wait_until("the log says so", || cards.syslog("").concat().contains("as it was last seen"));
    assert_mentions(&cards.devlease(&["ip", "fetch"]).fails(), &["cannot reach", REGISTRY]);
    assert_mentions(&cards.run("fpga,ip=fft:other").fails(), &["fft:other", "cannot reach"]);

    // A front end with no registry behind it has withdrawn nothing.
    let front = Server::new(&cards, |_, stream| reply(stream, "404 Not Found", "no backend"));
    let behind = entry(":dev", &format!("proxy = '{}'", front.url("")));
    cards.set_up("", &behind.replace(REGISTRY, &format!("http://{REGISTRY}")));
    assert_eq!(cards.run("fpga,ip=fft").ok(), "c0=third");
    assert_eq!(front.requests().len(), 2);
}

#[test]
fn a_waiter_keeps_the_build_that_it_asked_for_and_a_withdrawn_tag_stays_withdrawn() {
    let cards = Cards::new(1, &entry("", ""));
    let Some(registry) = Registry::open(&cards) else { return };
    push(&cards, "dev", "mine");
    let holder = cards.wrapper().start(&cards.idle_bundle().request("fpga"));
    let mut waiter = cards.launch("fpga,ip=fft:dev,wait=1h");
    wait_until("it queues", || cards.status()["waiting"][0].is_object());
    push(&cards, "dev", "later");
    holder.delete();
    assert_eq!(waiter.wait().ok(), "c0=mine");

    cards.shell("rm -r registry/docker/registry/v2/repositories/lab/fft/_manifests/tags/dev").ok();
    assert_mentions(&cards.run("fpga,ip=fft:dev").fails(), &["404", "manifest unknown"]);
    drop(registry);
    assert_mentions(&cards.run("fpga,ip=fft:dev").fails(), &["cannot reach"]);
}

#[test]
fn a_digest_pins_an_entry_and_a_version_is_never_more_than_a_tag() {
    let cards = Cards::new(1, &entry("", ""));
    let Some(_registry) = Registry::open(&cards) else { return };
    let digest = push(&cards, "1", "pinned");
    push(&cards, "1", "moved");
    for version in ["../../other/manifests/1", "5000/other", "a:1", "1@sha256", "1?x", ""] {
        assert_mentions(&cards.run(&format!("fpga,ip=fft:{version}")).fails(), &["valid IP name"]);
    }
    assert_mentions(&cards.run("fpga,ip=fft:1+2").fails(), &["can't be a tag"]);

    let pinned = entry(&format!("@{digest}"), "");
    cards.set_up("", &pinned);
    assert_eq!(cards.run("fpga,ip=fft").ok(), "c0=pinned");
    assert_mentions(&cards.run("fpga,ip=fft:1").fails(), &["no IP \"fft:1\""]);
    cards.set_up("", &(entry("", "") + &pinned.replace("'fft'", "'fft:1'")));
    assert_eq!(cards.run("fpga,ip=fft:1").ok(), "c0=pinned");
}

#[test]
fn what_a_registry_has_damaged_is_not_loaded() {
    let cards = Cards::new(1, &entry("", ""));
    let Some(_registry) = Registry::open(&cards) else { return };
    let digest = push(&cards, "latest", "design");
    let blob =
        |hash: &str| format!("registry/docker/registry/v2/blobs/sha256/{}/{hash}/data", &hash[..2]);
    cards.write(blob(&sha256("design")), "DESIGN");
    assert_mentions(&cards.run("fpga,ip=fft").fails(), &["top.bin", "manifest says"]);
    cards.shell(&format!("sed -i s/top.bin/pot.bin/ {}", blob(&digest[7..]))).ok();
    cards.set_up("", &entry(&format!("@{digest}"), ""));
    assert_mentions(&cards.run("fpga,ip=fft").fails(), &["another manifest"]);
    assert_eq!(cards.loads(), "");
}

#[test]
fn looking_fetches_nothing_and_old_versions_leave_the_cache() {
    let cards = Cards::new(1, &entry(":0", ""));
    assert_eq!(listed(&cards)[0]["state"], "not_fetched");
    let explain = || cards.devlease_as_nobody(&["explain", "fpga,ip=fft:3"]).ok();
    assert_mentions(&explain(), &["fft:3 would be downloaded", "Would be granted"]);
    let Some(_registry) = Registry::open(&cards) else { return };
    for version in 0..10 {
        push(&cards, &version.to_string(), &format!("v{version}"));
        cards.devlease(&["ip", "fetch", &format!("fft:{version}")]).ok();
    }
    assert!(!explain().contains("downloaded"));
    let has = |design: &str| {
        !cards.shell(&format!("find state -name '{}.bin'", sha256(design))).ok().is_empty()
    };
    assert!(has("v1"));

    cards.shell("touch -d yesterday state/ip-cache/artifacts/*/manifests/[01].json").ok();
    cards.run("fpga,ip=fft:9").ok();
    assert_eq!([has("v0"), has("v1"), has("v2")], [true, false, true]);
    cards.devlease(&["ip", "remove", "fft:2"]).ok();
    assert!(!has("v2") && listed(&cards).iter().all(|it| it["name"] != "fft:2"));
}

#[test]
fn a_push_checks_every_file_before_it_sends_any() {
    let host = Host::new();
    for (name, bytes) in
        [("a", aocx("a10", "1", "x")), ("b", aocx("a10", "2", "y")), ("c", "junk".into())]
    {
        host.write(format!("{name}.aocx"), bytes);
    }
    host.write("a.dtbo", "overlay");
    let target = format!("{REGISTRY}/fft:1");
    for (args, cause) in [
        ([&target, "a.aocx", "b.aocx"], "one file for each board"),
        ([&target, "a.aocx", "c.aocx"], "it is no .aocx file"),
        ([&target, "a.aocx", "d.aocx"], "No such file"),
        ([&target, "a.dtbo", "a.dtbo"], "none of the files is a design"),
        (["fft:1", "a.aocx", "a.aocx"], "starts with its registry"),
    ] {
        assert_mentions(&host.devlease(&["ip", "push"]).args(args).fails(), &[cause]);
    }
}

#[test]
fn a_folder_has_versions_too_and_no_container_can_add_one() {
    let cards = Cards::new(1, "ip_from_container = true");
    for version in ["1.4", "2.0-RC1"] {
        cards.write("top.bin", version);
        cards.devlease(&["ip", "add", "--name", &format!("fir:{version}"), "top.bin"]).ok();
    }
    let url = format!(
        "[[ip]]\nname = 'fir:3'\nurl = 'http://{REGISTRY}/a.bin'\nsha256 = '{}'",
        sha256("3")
    );
    cards.write("etc/conf.d/fir.toml", url);
    cards.write(format!("state/ip-cache/downloads/{}.bin", sha256("3")), "3");
    for (version, design) in [("1.4", "1.4"), ("2.0-rc1", "2.0-RC1"), ("3", "3")] {
        assert_eq!(cards.run(&format!("fpga,ip=fir:{version}")).ok(), format!("c0={design}"));
    }
    for name in ["fir", "fir:9"] {
        let bundle = cards.reader(&format!("fpga,ip={name}"));
        cards.write(bundle.rootfs().join(format!("devlease/ip/{name}.bin")), "tenant's");
        assert_mentions(&cards.wrapper().run(&bundle).fails(), &["fir:1.4, fir:2.0-RC1, fir:3"]);
    }
}

#[test]
fn trouble_with_signers_a_registry_or_a_version_stops_only_the_requests_for_that_ip() {
    let cards = Cards::new(1, "");
    let signers = format!("ip_signers = [{:?}]", cards.path("missing.pub"));
    cards.set_up(&signers, &entry("", ""));
    for (ip, cause) in [("vadd", "missing.pub"), ("fft", "cannot reach"), ("fft:1+2", "a tag")] {
        assert_mentions(&cards.run(&format!("fpga,ip={ip}")).fails(), &[cause]);
        assert_eq!(cards.run("fpga").ok(), "c0=");
    }
    for (top, more) in [("ip_signers = 'lab.pub'", String::new()), ("", entry("@sha256:1", ""))] {
        cards.set_up(top, &more);
        cards.run("fpga").fails();
        assert_eq!(cards.wrapper().run(&cards.bundle("echo started")).ok(), "started");
    }
}
