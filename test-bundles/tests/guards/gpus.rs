//! `--gpus`, in the shapes in which engines send it. NVIDIA's cards and programs are stand-ins.

use std::fs;
use std::path::PathBuf;

use serde_json::json;
use test_bundles::{Bundle, IDLE, assert_mentions};

use crate::machine::Machine;
use crate::nvidia_machine::{bus_id, uuid};
use crate::{DEVICES, with_device, words};

pub(crate) const COUNT: &str = r#"gpus_flag = "count""#;

/// Prints the cards' nodes that the container has.
pub(crate) const CARDS: &str = "cd /dev; echo nvidia[0-9]";

/// A machine with three cards, whose indices aren't their minors.
pub(crate) fn machine(keys: &str) -> Machine {
    let machine = Machine::new().with_cards(&[2, 0, 1]);
    machine.configure(keys);
    machine
}

/// Installs a stand-in for NVIDIA's hook. Where the real one would add cards, it notes which.
pub(crate) fn nvidia_hook(machine: &Machine) -> PathBuf {
    let last = r#"[.process.env[] | select(startswith("NVIDIA_VISIBLE_DEVICES="))] | last"#;
    let log = machine.write("/hook.log", "");
    let script = format!(r#"jq -r '{last}' "$(jq -r .bundle)/config.json" >>{log:?}"#);
    machine.host.script("nvidia-container-runtime-hook", &script)
}

/// The values that the hook has been run with.
pub(crate) fn hook_log(machine: &Machine) -> Vec<String> {
    let text = fs::read_to_string(machine.path("/hook.log")).unwrap();
    text.lines().map(|line| line.replace("NVIDIA_VISIBLE_DEVICES=", "")).collect()
}

/// A CUDA image's container, as Docker sends it for `--gpus device=LIST`.
fn with_gpus(machine: &Machine, list: &str, script: &str) -> Bundle {
    let hook = machine.host.path("bin/nvidia-container-runtime-hook");
    (machine.host.bundle(script).env("NVIDIA_VISIBLE_DEVICES", "all"))
        .push("/process/env", json!(format!("NVIDIA_VISIBLE_DEVICES={list}")))
        .push("/hooks/prestart", json!({ "path": hook, "env": ["PATH=/usr/bin"] }))
}

fn cards_for(machine: &Machine, list: &str) -> String {
    machine.host.wrapper().run(&with_gpus(machine, list, CARDS)).ok()
}

#[test]
fn named_cards_are_leased_in_place_of_the_hook() {
    let machine = machine("");
    nvidia_hook(&machine);
    assert_eq!(cards_for(&machine, "0"), "nvidia2");
    assert_eq!(cards_for(&machine, &format!(" 2, {} ,1,", uuid(1))), "nvidia0 nvidia1");
    assert_eq!(cards_for(&machine, "all"), "nvidia0 nvidia1 nvidia2");
    let wrapper = machine.host.wrapper();
    let holder = wrapper.create(&with_gpus(&machine, "0", IDLE));
    for list in ["0", "0,1", "all"] {
        assert_mentions(&wrapper.refusal(&with_gpus(&machine, list, IDLE)), &[holder.id()]);
    }
    // `all` may be the image's, so a request wins over it.
    assert_eq!(wrapper.run(&with_gpus(&machine, "all", CARDS).request("gpu")).ok(), "nvidia0");
    assert_eq!(hook_log(&machine), [""; 0]);
}

#[test]
fn hook_stays_where_it_hands_out_no_managed_card() {
    let machine = machine("");
    nvidia_hook(&machine);
    let lists = ["void", "none", "", "7", "0,none", "none,all", "1,void"];
    for list in lists {
        assert_eq!(cards_for(&machine, list), "nvidia[0-9]");
    }
    assert_eq!(hook_log(&machine), lists);
    assert_eq!(machine.host.syslog("granted"), [""; 0]);
}

#[test]
fn spelling_that_might_mean_a_managed_card_is_refused() {
    let machine = machine("");
    let endless = "0,".repeat(3000);
    let cases =
        [(&uuid(0)[..12], "whole UUID"), ("00", "\"00\""), ("0,7", "\"7\""), (&endless, "4 KiB")];
    for (list, cause) in cases {
        assert_mentions(
            &machine.host.wrapper().refusal(&with_gpus(&machine, list, IDLE)),
            &[cause],
        );
    }
}

#[test]
fn card_in_mig_mode_is_refused_with_its_instances() {
    let machine = Machine::new().with_cards(&[0, 1]);
    machine.divide_first_card(&[1, 2]);
    nvidia_hook(&machine);
    let wrapper = machine.host.wrapper();
    for list in ["0", &uuid(0), "0,1"] {
        assert_mentions(
            &wrapper.refusal(&with_gpus(&machine, list, IDLE)),
            &["divided", "MIG-1, MIG-2"],
        );
    }
    assert_mentions(&wrapper.run(&with_gpus(&machine, "0:1", DEVICES)).ok(), &["gpu:MIG-"]);
    machine.configure(r#"named_devices = "log""#);
    wrapper.run(&with_gpus(&machine, "0", "true")).ok();
    assert_eq!(hook_log(&machine), ["0"]);
}

#[test]
fn old_image_and_containerds_hook_are_read_as_the_toolkit_reads_them() {
    let machine = machine("");
    let (host, hook) = (&machine.host, nvidia_hook(&machine));
    let old = host.bundle(CARDS).env("CUDA_VERSION", "8.0");
    let old = old.push("/hooks/prestart", json!({ "path": hook }));
    assert_eq!(host.wrapper().run(&old).ok(), "nvidia0 nvidia1 nvidia2");

    let args = ["containerd", "oci-hook", "--", "/usr/bin/nvidia-container-cli", "--device=1"];
    let by_ctr =
        host.bundle(CARDS).push("/hooks/prestart", json!({ "path": "/bin/false", "args": args }));
    assert_eq!(host.wrapper().run(&by_ctr).ok(), "nvidia0");
}

#[test]
fn count_is_a_request_even_where_naming_is_denied() {
    let machine = machine(&format!("{COUNT}\nnamed_devices = \"deny\""));
    let _holder = machine.host.wrapper().create(&with_gpus(&machine, "0", IDLE));
    assert_eq!(cards_for(&machine, "0,1"), "nvidia0 nvidia1");
    let message = machine.host.wrapper().refusal(&with_gpus(&machine, "2", IDLE));
    assert_mentions(&message, &[&uuid(2), "named_devices"]);
}

#[test]
fn reused_bundle_gets_its_hook_and_variables_back() {
    let machine = machine(COUNT);
    nvidia_hook(&machine);
    let bundle = with_gpus(&machine, "0", "echo $NVIDIA_VISIBLE_DEVICES").env("AFTER", "1");
    let before = bundle.spec().to_string();
    for _ in 0..2 {
        assert_eq!(machine.host.wrapper().run(&bundle).ok(), "void");
    }
    machine.configure(r#"named_devices = "log""#);
    assert_eq!(machine.host.wrapper().run(&bundle).ok(), "0");
    assert_eq!((bundle.spec().to_string(), hook_log(&machine)), (before, vec!["0".into()]));
    assert_mentions(&machine.host.syslog("unleased")[0], &[&uuid(0)]);
}

#[test]
fn count_takes_the_first_cards_cdi_nodes_and_rules_out() {
    let machine = machine(COUNT);
    let host = &machine.host;
    machine.node("/dev/dri/renderD128");
    machine.write(&format!("/sys/bus/pci/devices/{}/drm/renderD128/dev", bus_id(0)), "");
    let _holder = host.wrapper().create(&host.idle_bundle().request("gpu,id=0"));

    let nodes = ["/dev/nvidia2", "/dev/dri/renderD128", "/dev/nvidiactl"];
    let add = |bundle, path: &&str| with_device(bundle, &host.node(&path[1..]), path);
    let rule = crate::rule(&host.node("dev/nvidia2"));
    let script = format!(
        "probe {} /dev/nvidia0; mknod /dev/again c {} {} && probe /dev/again",
        nodes.join(" "),
        rule["major"],
        rule["minor"]
    );
    let bundle = nodes.iter().fold(host.bundle(&script), add);
    // Without the toolkit's hook these are `--device`, which means this very card.
    assert_mentions(&host.wrapper().refusal(&bundle), &["held by"]);

    let hook = host.hook_script("nvidia-cdi-hook", "");
    let bundle = bundle.push("/hooks/createContainer", json!({ "path": hook }));
    assert_eq!(words(&host.wrapper().run(&bundle).ok()), "missing missing allowed allowed denied");
}

#[test]
fn variable_is_read_as_the_flag_where_nvidias_runtime_is_wrapped() {
    let machine = machine("");
    let host = &machine.host;
    let runc = test_bundles::Runtime::default().path();
    let runtime = host.script("nvidia-container-runtime", &format!(r#"exec {runc:?} "$@""#));
    let script = format!("{CARDS} $NVIDIA_VISIBLE_DEVICES");
    let image = |list| host.bundle(&script).env("NVIDIA_VISIBLE_DEVICES", list);
    let _holder = host.wrapper().create(&host.idle_bundle().request("gpu,id=0"));
    assert_eq!(host.wrapper().run(&image("all")).ok(), "nvidia[0-9] all");

    machine.configure(&format!("runtime = {runtime:?}"));
    assert_mentions(&host.wrapper().refusal(&image("all")), &["held by"]);
    assert_eq!(host.wrapper().run(&image("all").request("gpu,id=1")).ok(), "nvidia0 void");
    assert_eq!(host.wrapper().run(&image("nvidia.com/gpu=2")).ok(), "nvidia1 void");
    assert_eq!(host.wrapper().run(&image("none")).ok(), "nvidia[0-9] none");
}
