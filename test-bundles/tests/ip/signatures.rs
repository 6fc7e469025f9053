//! `ip_signers`, with signatures that cosign has made.

use std::fs;
use std::path::PathBuf;

use test_bundles::{Run, assert_mentions, tool};

use crate::artifacts::entry;
use crate::cards::{Cards, sha256};
use crate::registry::{Registry, at_home};
use crate::server::{Server, reply};

const UNSIGNED: &str = "it has no signature";
const FORGED: &str = "by no key in ip_signers";

/// Cards that load only what the key `lab` has signed.
struct Lab {
    cards: Cards,
    cosign: PathBuf,
}

impl Lab {
    fn new(more: &str) -> Option<Self> {
        let lab = Self { cosign: tool("cosign")?, cards: Cards::new(1, "") };
        lab.cosign("generate-key-pair --output-key-prefix lab");
        lab.set_up(more);
        Some(lab)
    }

    fn set_up(&self, more: &str) {
        self.cards.set_up(&format!("ip_signers = [{:?}]", self.cards.path("lab.pub")), more);
    }

    fn cosign(&self, args: &str) {
        let mut cosign = at_home(&self.cards, self.cards.command(&self.cosign));
        cosign.env("COSIGN_PASSWORD", "").args(args.split_whitespace()).ok();
    }

    fn sign_with(&self, key: &str, file: &str, output: &str) {
        let offline = "--use-signing-config=false --tlog-upload=false";
        self.cosign(&format!("sign-blob --key {key}.key {offline} {output} {file}"));
    }

    fn sign(&self, file: &str) {
        self.sign_with("lab", file, &format!("--bundle {file}.sigstore.json"));
    }
}

#[test]
fn a_file_in_a_folder_needs_a_signers_signature_in_any_of_cosigns_forms() {
    let Some(lab) = Lab::new("") else { return };
    let cards = &lab.cards;
    assert_mentions(&cards.run("fpga,ip=vadd").fails(), &[UNSIGNED, "cosign sign-blob"]);
    lab.cosign("generate-key-pair --output-key-prefix other");
    let older = "--new-bundle-format=false --output-signature ip/vadd.bin.sig --bundle older.json";
    lab.sign_with("other", "ip/vadd.bin", older);
    assert_mentions(&cards.run("fpga,ip=vadd").fails(), &[FORGED]);
    assert_mentions(&cards.devlease(&["ip", "list"]).ok(), &["unsigned"]);
    assert_eq!(cards.loads(), "");

    cards.shell(r"sed 's/$/\r/' other.pub >>lab.pub").ok();
    for form in [
        "true",
        "base64 -d ip/vadd.bin.sig >raw; cp raw ip/vadd.bin.sig",
        "cp older.json ip/vadd.bin.sig",
    ] {
        cards.shell(form).ok();
        assert_eq!(cards.run("fpga,ip=vadd").ok(), "c0=vadd");
    }
    cards.write("ip/vadd.bin", "changed");
    assert_mentions(&cards.run("fpga,ip=vadd").fails(), &[FORGED]);
    fs::copy(cards.path("lab.key"), cards.path("lab.pub")).unwrap();
    assert_mentions(&cards.run("fpga,ip=vadd").fails(), &["lab.pub", "public key"]);
}

#[test]
fn a_signed_file_is_added_with_its_signed_overlay_and_cannot_be_swapped_during_its_load() {
    let Some(lab) = Lab::new("") else { return };
    let cards = &lab.cards;
    let add = || cards.devlease(&["ip", "add", "top.bin"]);
    for (file, cause) in [("top.bin", UNSIGNED), ("top.dtbo", "its overlay")] {
        cards.write(file, file);
        assert_mentions(&add().fails(), &[cause]);
        lab.sign(file);
    }
    add().ok();
    cards.quirk(r#"echo swapped >../ip/top.bin; design=$(cat "$file")"#);
    assert_eq!(cards.run("fpga,ip=top").ok(), "c0=top.bin");

    cards.write("ip/top.bin", "top.bin");
    cards.write("ip/top.dtbo", "changed");
    assert_mentions(&cards.run("fpga,ip=top").fails(), &["its overlay", FORGED]);
    cards.devlease(&["ip", "remove", "top"]).ok();
    assert_eq!(cards.shell("find ip -name 'top*'").ok(), "");
}

#[test]
fn a_signature_travels_in_an_artifact_and_beside_a_url() {
    let Some(lab) = Lab::new(&entry("", "")) else { return };
    let Some(_registry) = Registry::open(&lab.cards) else { return };
    let cards = &lab.cards;
    cards.write("top.bin", "fft");
    let push = || cards.devlease(&["ip", "push", "fft", "top.bin"]).ok();
    push();
    assert_mentions(&cards.run("fpga,ip=fft").fails(), &["top.bin", UNSIGNED]);
    lab.sign("top.bin");
    push();
    cards.set_up("", &entry("", ""));
    cards.devlease(&["ip", "fetch"]).ok();
    lab.set_up(&entry("", ""));
    assert_mentions(&cards.devlease(&["ip", "list"]).ok(), &["not fetched"]);
    assert_eq!(cards.run("fpga,ip=fft").ok(), "c0=fft");

    let signature = fs::read_to_string(cards.path("top.bin.sigstore.json")).unwrap();
    let server = Server::new(cards, move |number, stream| match number {
        0..=2 => reply(stream, "404 Not Found", ""),
        3 => reply(stream, "200 OK", &signature),
        _ => reply(stream, "200 OK", "fft"),
    });
    let url = server.url("top.bin?v=1");
    lab.set_up(&format!("[[ip]]\nname = 'web'\nurl = '{url}'\nsha256 = '{}'", sha256("fft")));
    assert_mentions(&cards.run("fpga,ip=web").fails(), &[UNSIGNED]);
    for _ in 0..2 {
        assert_eq!(cards.run("fpga,ip=web").ok(), "c0=fft");
    }
    assert_eq!(server.requests().len(), 5);
    assert_mentions(&server.requests()[3], &["GET /top.bin.sig?v=1 "]);
}

#[test]
fn a_containers_and_a_users_own_file_need_a_signature_too() {
    let Some(lab) = Lab::new("ip_from_container = true\nown_ip = true") else { return };
    let cards = &lab.cards;
    let (ann, _broker) = (cards.person("ann"), cards.serve());
    let (file, bundle) = (cards.write("own.bin", "mine"), cards.reader("fpga,ip=own"));
    let (file, image) = (file.to_str().unwrap(), bundle.rootfs().join("devlease/ip"));
    let ways = || {
        cards.shell(&format!("install -Dt {image:?} own.bin*; chmod a+r own.bin*")).ok();
        [
            cards.wrapper().run(&bundle),
            cards.devlease(&["run", "fpga", "--ip", file, "--", "true"]).outcome(),
            ann.run(&["fpga", "--ip", file], "true").outcome(),
            ann.run(&["fpga"], &format!("devlease load {file}")).outcome(),
        ]
    };
    ways().iter().for_each(|outcome| assert_mentions(&outcome.fails(), &[UNSIGNED]));
    assert!(!cards.loads().contains("mine"));
    lab.sign("own.bin");
    ways().iter().for_each(|outcome| _ = outcome.ok());
    assert_mentions(&cards.loads(), &["c0=mine"]);
    cards.write("own.bin", "changed");
    ways().iter().for_each(|outcome| assert_mentions(&outcome.fails(), &[FORGED]));
}
