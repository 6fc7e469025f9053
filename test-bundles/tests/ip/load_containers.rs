//! `devlease load` from a container.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde_json::json;
use test_bundles::{
    Bundle, Docker, Generation, Host, IDLE, Podman, Run, Runtime, SOCKET, Way, assert_mentions,
    program, wait_until,
};

use crate::cards::{Cards, sha256};
use crate::load::bench;
use crate::own::ALLOWED;

/// The test image has only /bin in its `PATH`.
const LOAD: &str = "/usr/bin/devlease load";

/// The option with which Podman calls devlease as a precreate hook.
pub(crate) fn precreate(cards: &Cards) -> String {
    let hook = json!({"path": program("devlease-hook"), "args": ["devlease-hook", "precreate"]});
    let file = json!({"version": "1.0.0", "hook": hook, "when": {"always": true}, "stages": ["precreate"]});
    cards.write("hooks.d/devlease.json", file.to_string());
    format!("--hooks-dir={}", cards.path("hooks.d").display())
}

fn with_builds(cards: &Cards, bundle: Bundle) -> Bundle {
    bundle.push(
        "/mounts",
        json!({"destination": "/build", "source": cards.path("build"), "options": ["bind"]}),
    )
}

#[test]
fn a_container_loads_its_own_card_on_each_way_in() {
    let cards = bench(2, "");
    let mut broker = cards.serve();
    let _other = cards.wrapper().start(&cards.idle_bundle().request("fpga,id=c0"));
    for way in Way::BOTH {
        let script = format!("{LOAD} /build/one.bin && cat /run/devlease/lease.json");
        let output =
            way.runner(&cards).run(&with_builds(&cards, way.bundle(&cards, "fpga", &script))).ok();
        assert_mentions(
            &output,
            &["fpga:c1 holds one.bin", &format!("\"sha256\": \"{}\"", sha256("one"))],
        );

        let container =
            way.runner(&cards).start(&with_builds(&cards, way.bundle(&cards, "fpga", IDLE)));
        let load = |words: &str| container.exec(&format!("{LOAD} /build/{words}"));
        assert_mentions(&load("one.bin c0").fails(), &["You have fpga:c1"]);
        assert_mentions(&load("bad.bin").fails(), &["CRC error"]);
        drop(broker);
        assert_mentions(&load("two.bin").fails(), &["the host's broker"]);
        broker = cards.serve();
        load("two.bin").ok();
        // Each container finds the last one's design wiped.
        assert_eq!(cards.loads().trim_start_matches("c1= "), "c1=one c1= c1=bad c1=two");
        container.delete();
    }
}

#[test]
fn a_container_gets_the_program_only_where_it_may_load_and_no_other_use_of_the_broker() {
    let cards = Cards::new(1, "");
    let (ann, _broker) = (cards.person("ann"), cards.serve());
    let look = cards.bundle("ls -d /usr/bin/devlease /run/devlease.* 2>/dev/null; true");
    cards.set_up("", "own_ip_users = ['ann']");
    let look = look.request("fpga");
    assert_eq!(cards.wrapper().run(&look).ok(), "");

    ann.devlease(&["hold", "fpga,for=1h", "--name=anns"]).ok();
    let joiner = cards
        .bundle(&format!("ls /run/devlease.*; echo joined >/run/x.bin; {LOAD} /run/x.bin >&2"));
    let joiner =
        joiner.push("/mounts", json!({"destination": "/run", "type": "tmpfs", "source": "tmpfs"}));
    assert_eq!(cards.wrapper().run(&joiner.request("join=anns")).ok(), "socket");
    assert_eq!(cards.loads(), "c0= c0=joined");
    assert_mentions(&status_from(&cards, "/run/devlease.load/socket"), &["only loads"]);
}

#[test]
fn nodes_that_a_load_changes_reach_a_container_and_a_users_command() {
    let cards = Cards::on(Host::on(Runtime::fenced()), 1, ALLOWED);
    let [first, second, third] = ["first", "second", "third"].map(|name| cards.node(name));
    cards.command("chmod").args(["600", &third]).ok();
    cards.write("cards/node", &first);
    cards.write("build/second.bin", &second);
    cards.write("build/third.bin", &third);
    cards.quirk("[ -z \"$design\" ] || { rm \"$(cat node)\"; echo \"$design\" >node; }");
    let (ann, bob, _broker) = (cards.person("ann"), cards.person("bob"), cards.serve());

    let container =
        cards.wrapper().start(&with_builds(&cards, cards.idle_bundle().request("fpga")));
    let script = format!(
        "{LOAD} /build/second.bin >&2; probe {first} {second}; cat /run/devlease/lease.json"
    );
    assert_mentions(
        &container.exec(&script).ok(),
        &["missing\nallowed\n", &second, "\"second.bin\""],
    );
    assert_eq!(bob.shell(&format!("probe {second}")).ok(), "denied");
    container.delete();

    let script = format!(
        "devlease load ../build/third.bin >&2; probe {third}; cat $DEVLEASE_DIR/lease.json"
    );
    assert_mentions(&ann.run(&["fpga"], &script).ok(), &["allowed\n", &third, "\"third.bin\""]);
}

#[test]
fn systemd_may_pass_the_two_sockets_in_any_order() {
    let cards = bench(1, "");
    let mut activator = cards.command("systemd-socket-activate");
    activator.args([
        "--listen=/run/devlease.load/socket",
        "--listen",
        SOCKET,
        "--setenv=DEVLEASE_CONFIG",
    ]);
    let broker = activator.arg(program("devlease")).arg("serve").job();
    wait_until("it listens", || broker.stderr().matches("Listening").count() == 2);
    let bundle = cards.bundle(&format!("{LOAD} /build/one.bin")).request("fpga");
    assert_mentions(&cards.wrapper().run(&with_builds(&cards, bundle)).ok(), &["holds one.bin"]);
    assert_mentions(&status_from(&cards, "/run/devlease.load/socket"), &["only loads"]);
    assert_mentions(&status_from(&cards, SOCKET), &["done"]);
}

/// The broker's answer to root, whose id a container's root has too.
fn status_from(cards: &Cards, socket: &str) -> String {
    reply_to(cards, socket, &json!({"do": "status"}).to_string())
}

fn reply_to(cards: &Cards, socket: &str, message: &str) -> String {
    let mut socket = UnixStream::connect(cards.inside(socket)).unwrap();
    socket.write_all(format!("{message}\n").as_bytes()).unwrap();
    BufReader::new(socket).lines().next().unwrap().unwrap()
}

#[test]
fn it_works_under_docker_and_in_podmans_user_namespace_as_any_user() {
    let cards = bench(1, "");
    let (_broker, volume) =
        (cards.serve(), format!("--volume={}:/build:ro", cards.path("build").display()));
    let options =
        ["--detach", "--read-only", "--user=1234", "--env=DEVLEASE_REQUEST=fpga", &volume];
    let script = format!("{LOAD} /build/one.bin");

    let docker = Docker::with_wrapper(&cards, Generation::Old);
    let id = docker.run(&[&options[..], &["--runtime=devlease"]].concat(), IDLE).ok();
    assert_mentions(&docker.exec(&id, &script).ok(), &["holds one.bin"]);
    docker.command(&["rm", "--force", &id]).ok();

    let hooks = precreate(&cards);
    let podman = Podman::new(&cards, Generation::Old);
    let maps = [&hooks, "--uidmap=0:100000:65536", "--gidmap=0:100000:65536"];
    let id = podman.run(&[&options[..], &maps].concat(), IDLE).ok();
    assert_mentions(&podman.exec(&id, &script).ok(), &["holds one.bin"]);
    assert_eq!(cards.loads(), "c0=one c0= c0=one");
}

#[test]
fn a_container_never_inherits_anothers_design_whatever_its_label() {
    let cards = bench(1, "");
    let _broker = cards.serve();
    for request in ["fpga", "fpga,user=ann"] {
        let loader = cards.bundle(&format!("{LOAD} /build/one.bin")).request(request);
        cards.wrapper().run(&with_builds(&cards, loader)).ok();
        assert!(cards.loads().ends_with("c0=one"));
        assert_eq!([cards.run(request).ok(), cards.run(request).ok()], ["c0=", "c0="]);
        assert_eq!(cards.loads(), "c0=");
    }
    // One reset after each lease is enough.
    cards.set_up("", &format!("{ALLOWED}\nreset = true"));
    cards.devlease(&["run", "fpga", "--ip=build/one.bin", "--", "true"]).ok();
    cards.loads();
    assert_eq!((cards.run("fpga").ok(), cards.loads()), ("c0=".into(), "c0=".into()));
}

/// A setuid launcher lets any user make such a mount.
#[test]
fn a_mount_of_a_containers_folder_does_not_put_a_process_inside_it() {
    let cards = bench(1, "");
    let _broker = cards.serve();
    let _holder = cards.wrapper().start(&cards.idle_bundle().request("fpga"));
    let script = "mkdir -p /run/devlease && mount --bind $(dirname state/boot-*/*/lease.json) \
        /run/devlease && devlease load build/one.bin";
    let refusal = cards.shell(&format!("unshare --mount sh -c '{script}'")).fails();
    assert_mentions(&refusal, &["runs in no lease"]);
    assert_eq!(cards.loads(), "");
}

#[test]
fn the_fuzzer_starts_from_messages_that_the_broker_can_read() {
    let cards = Cards::new(1, "");
    let _broker = cards.serve();
    for seed in include_str!("../../../fuzz/messages.jsonl").lines() {
        let reply = reply_to(&cards, "/run/devlease.load/socket", seed);
        let is_read = ["only loads", "no sealed copy", "done"].iter().any(|it| reply.contains(it));
        assert!(is_read, "{seed}: {reply}");
    }
}
