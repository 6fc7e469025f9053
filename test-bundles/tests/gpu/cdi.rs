//! The `cdi` vendor: which specs it takes, which devices they give, and what containers get.

use serde_json::{Value, json};
use test_bundles::{Run, Way, assert_mentions};

use crate::machine::{Machine, corpus_text};

const POOL: &str = "acme.com/npu";

/// A machine with a pool that is named after the kind of its specs.
fn machine() -> Machine {
    let machine = Machine::new();
    machine.configure(&format!("[pools.\"{POOL}\"]\nvendor = \"cdi\""));
    for node in ["npu0", "npu1", "npuctl"] {
        machine.node(&format!("/dev/{node}"));
    }
    machine
}

/// A spec of devices that have only nodes, given by their names in /dev.
fn spec(devices: &[(&str, &[&str])]) -> String {
    let device = |(name, nodes): &(&str, &[&str])| {
        let nodes: Value =
            nodes.iter().map(|node| json!({"path": format!("/dev/{node}")})).collect();
        json!({"name": name, "containerEdits": {"deviceNodes": nodes}})
    };
    let devices: Value = devices.iter().map(device).collect();
    json!({"cdiVersion": "0.5.0", "kind": POOL, "devices": devices}).to_string()
}

const FULL: &str = "
cdiVersion: 0.7.0
kind: acme.com/npu
devices:
  - name: 0
    containerEdits:
      env: [NPU=zero]
      deviceNodes: [{path: /dev/npu0}]
  - name: 1
    containerEdits:
      env: [NPU=one=1]
      deviceNodes: [{path: /dev/accel, hostPath: /dev/npu1, permissions: r, fileMode: 8624, gid: 7}]
      mounts: [{hostPath: /opt/one, containerPath: /model, options: [ro, bind]}]
containerEdits:
  env: [NPU=any, SDK=/sdk]
  additionalGids: [0, 44]
  deviceNodes: [{path: /dev/npuctl}]
  mounts:
    - {hostPath: /opt/any, containerPath: /model, options: [ro, bind]}
    - {hostPath: tmpfs, containerPath: /scratch, type: tmpfs, options: [size=1m]}
";

#[test]
fn a_container_gets_the_edits_of_its_device_over_those_of_the_spec() {
    let machine = machine();
    machine.write("/etc/cdi/acme.yaml", format!("\u{feff}{}", FULL.replace('\n', "\r\n")));
    machine.write("/opt/any", "any");
    machine.write("/opt/one", "one");
    let script =
        "echo $NPU $SDK $(cat /model) $(stat -c '%a %g' /dev/accel) $(stat -fc %T /scratch)
        echo $(probe /dev/accel /dev/npuctl /dev/npu0 /dev/npu1)
        { echo >/dev/accel; echo >/model; } 2>&1 | grep -oE 'not permitted|Read-only'";
    let expected =
        "one=1 /sdk one 660 7 tmpfs\nallowed allowed missing missing\nnot permitted\nRead-only";
    for way in Way::BOTH {
        assert_eq!(machine.run(way, "acme.com/npu,id=1", script), expected);
    }
    assert_mentions(&machine.run(Way::Wrapper, POOL, "id -G"), &["44"]);
}

#[test]
fn names_for_one_device_are_merged_and_groups_are_left_out() {
    let machine = machine();
    let devices: [(_, &[_]); 5] = [
        ("0", &["npu0", "npuctl"]),
        ("1", &["npu1", "npuctl"]),
        ("NPU-a1", &["npu0", "npuctl"]),
        ("pair", &["npu0", "npu1", "npuctl"]),
        ("all", &["npu0", "npu1", "npuctl"]),
    ];
    machine.write("/etc/cdi/acme.json", spec(&devices));
    assert_eq!(machine.column("id"), json!(["NPU-a1", "1"]));
    assert_eq!(machine.column("aliases")[0], json!(["0"]));
    assert_eq!(machine.nodes(), json!([["/dev/npu0"], ["/dev/npu1"]]));

    machine.configure(&format!(
        "[pools.pairs]\nvendor = \"cdi\"\nkind = \"{POOL}\"\ndevices = [\"p*\"]"
    ));
    assert_eq!(machine.column("id"), json!(["pair"]));
}

#[test]
fn a_changed_spec_is_noticed_and_the_later_folder_wins() {
    let machine = machine();
    machine.write("/etc/cdi/acme.json", spec(&[("a", &["npu0"])]));
    assert_eq!(machine.nodes(), json!([["/dev/npu0"]]));
    machine.write("/var/run/cdi/acme.json", spec(&[("a", &["npu1"])]));
    assert_eq!(machine.nodes(), json!([["/dev/npu1"]]));
    machine.write("/var/run/cdi/copy.json", spec(&[("a", &["npu1"])]));
    assert_mentions(&machine.refusal(POOL), &["acme.json", "copy.json"]);
}

#[test]
fn a_broken_spec_is_named_but_stands_in_no_others_way() {
    let machine = machine();
    machine.write("/etc/cdi/broken.yaml", "kind: [");
    machine.write("/etc/cdi/other.json", spec(&[("a", &["npu0"])]).replace("acme", "other"));
    assert_mentions(
        &machine.refusal(POOL),
        &["no usable CDI spec", "*.json or *.yaml", "other.com/npu", "broken.yaml"],
    );
    machine.write("/etc/cdi/acme.json", spec(&[("b", &["npu1"])]));
    assert_eq!(machine.column("id"), json!(["b"]));
}

#[test]
fn a_device_whose_node_is_missing_is_not_leased() {
    let machine = machine();
    machine.write("/etc/cdi/acme.json", spec(&[("gone", &["npu7"]), ("here", &["npu1"])]));
    assert_eq!(machine.run(Way::Wrapper, POOL, "echo $DEVLEASE_DEVICES"), "acme.com/npu:here");
}

/// A machine whose pool `npu` is made of one file of the corpus.
fn from_corpus(file: &str) -> Option<Machine> {
    let machine = Machine::new();
    let spec = machine.write("/spec", corpus_text(&format!("cdi/{file}"))?);
    machine.configure(&format!("[pools.npu]\nvendor = \"cdi\"\nspecs = [{}]", json!(spec)));
    for node in ["/dev/card1", "/dev/card2", "/dev/null", "/dev/vendorctl", "/vendorroot/dev/card1"]
    {
        machine.node(node);
    }
    Some(machine)
}

#[test]
fn the_corpus_good_specs_give_their_devices() {
    for (file, id, nodes, caveat) in [
        ("minimal.json", "myDevice", &["/dev/card1"][..], ""),
        ("spec-example.json", "myDevice", &["/vendorroot/dev/card1", "/dev/card2"], ""),
        ("cdi-v1.0-legacy-intel-rdt.yaml", "gpu0", &["/dev/null"], "without its intelRdt"),
        ("cdi-v1.1-good.yaml", "gpu0", &["/dev/null"], "without its intelRdt and netDevices"),
    ] {
        let Some(machine) = from_corpus(&format!("good/{file}")) else { return };
        assert_eq!(machine.nodes(), json!([nodes]));
        assert_mentions(&machine.host.device("npu", id).to_string(), &["\"free\"", caveat]);
    }
}

#[test]
fn the_corpus_example_reaches_a_container_with_its_hooks() {
    let Some(machine) = from_corpus("good/spec-example.json") else { return };
    let hook =
        machine.host.script("vendor-hook", "echo made >rootfs/created || echo made >created");
    machine.change("/spec", "", "/bin/vendor-hook", hook.to_str().unwrap());
    machine.write("/bin/vendorBin", "program");
    machine.write("/usr/lib/libVendor.so.0", "library");
    let script =
        "echo $FOO $BAR $(cat /bin/vendorBin) $(cat /usr/lib/libVendor.so.0 /created /started)
        echo $(probe /dev/card1 /dev/card2) $(stat -c %u:%g /dev/vendorctl)";
    let bundle = machine.host.bundle(script).request("npu");
    let mut install = std::process::Command::new("install");
    install.args(["-D", "/dev/stdin"]).arg(bundle.rootfs().join("usr/bin/ldconfig"));
    install.input("#!/bin/sh\necho begun >/started\n").ok();
    let expected = "CDI_SPEC BARVALUE1 program librarymade begun\nallowed allowed 1000:1000";
    assert_eq!(machine.host.wrapper().run(&bundle).ok(), expected);
}

#[test]
fn the_corpus_bad_specs_are_refused_with_the_reason() {
    for (file, reason) in [
        ("empty.json", "it is empty"),
        ("explicit-empty.json", "missing field `cdiVersion`"),
        ("cdi-empty-devices.yaml", "no devices"),
        ("cdi-invalid-annotation.yaml", "not an annotation key"),
        ("cdi-unknown-field.yaml", "unknown field `unknownTopLevel`"),
        ("cdi-v1.0-enable-monitoring.yaml", "enableMonitoring needs cdiVersion 1.1.0"),
        ("cdi-v1.1-legacy-intel-rdt.yaml", "in place of enableCMT"),
    ] {
        let Some(machine) = from_corpus(&format!("bad/{file}")) else { return };
        assert_mentions(&machine.refusal("npu"), &["machine/spec", reason]);
    }
}
