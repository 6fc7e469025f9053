//! The `dfl` vendor.

use std::fs;
use std::path::Path;
use std::process::Command;

use test_bundles::samples::{self, AFU, INTERFACE};
use test_bundles::{Run, assert_mentions, corpus};

use crate::machine::{Machine, assert_in_order};

const ADDRESS: &str = "0000:3b:00.0";
const OTHER: &str = "f7df405cbd7acf7222f144b0b93acd18";

/// The names under one of the two drivers.
pub(crate) struct Driver {
    card: &'static str,
    port: &'static str,
    engine: &'static str,
    interface: &'static str,
}

pub(crate) const DFL: Driver = Driver {
    card: "fpga_region/region0",
    port: "dfl-port.0",
    engine: "dfl-fme.0",
    interface: "dfl-fme-region.1/fpga_region/region1/compat_id",
};

const INTEL_FPGA: Driver = Driver {
    card: "fpga/intel-fpga-dev.0",
    port: "intel-fpga-port.0",
    engine: "intel-fpga-fme.0",
    interface: "pr/interface_id",
};

/// It loads the function that the file's description names.
pub(crate) const FPGACONF: &str = r#"
case $will in
    fail) echo 'Error writing bitstream to FPGA: exception' >&2; exit 5 ;;
    work) grep -aoP 'type-uuid": ?"\K[^"]+' "$2" | tr -d - | tee $root/sys/class/*/*/*-port.0/afu_id >/dev/null ;;
esac"#;

/// A machine with one card, which holds another function than the IP `nlb`.
pub(crate) fn machine(Driver { card, port, engine, interface }: &Driver) -> Machine {
    let machine = Machine::new();
    let (afu, interface) =
        (format!("{card}/{port}/afu_id"), format!("{card}/{engine}/{interface}"));
    let function =
        machine.pci(ADDRESS, &[("device", "0x0b2b"), (&afu, OTHER), (&interface, INTERFACE)]);
    machine.link(&format!("/sys/class/{card}"), machine.path(&format!("{function}/{card}")));
    machine.node(&format!("/dev/{port}"));
    machine.node(&format!("/dev/{engine}"));
    machine.ip("nlb.gbs", samples::gbs(INTERFACE, AFU));
    machine
}

/// A file that sets no user clock.
fn unclocked(interface: &str, afu: &str) -> Vec<u8> {
    let mut file = samples::gbs(interface, afu);
    let clock = file.windows(5).position(|bytes| bytes == b"312.5").unwrap();
    file[clock..clock + 5].copy_from_slice(b"null ");
    file
}

/// A machine with one of Intel's sample trees, from `folder`, and the names in it.
pub(crate) fn sample_machine(folder: &Path, tree: &str) -> (Machine, Driver) {
    let machine = Machine::new();
    let archive = folder.join(format!("mock_sys_{tree}.tar.gz"));
    let mut unpack = Command::new("tar");
    unpack.arg("-xf").arg(archive).args(["--strip-components=1", "-C"]).arg(machine.path("/")).ok();
    let driver = if machine.path("/dev/dfl-port.0").exists() { DFL } else { INTEL_FPGA };
    for name in [driver.port, driver.engine] {
        machine.node(&format!("/dev/{name}"));
    }
    (machine, driver)
}

/// A [`machine`] with nodes that can be opened, and that refuse every ioctl.
fn machine_to_trace(driver: &Driver) -> (Machine, [String; 2]) {
    let machine = machine(driver);
    machine.ip("nlb.gbs", unclocked(INTERFACE, AFU));
    let nodes = [driver.port, driver.engine].map(|name| format!("/dev/{name}"));
    machine.link(&nodes[0], "/dev/full");
    machine.link(&nodes[1], "/dev/zero");
    (machine, nodes)
}

#[test]
fn under_both_drivers_a_container_gets_the_port_and_never_the_engine() {
    for driver in [DFL, INTEL_FPGA] {
        let machine = machine(&driver);
        machine.tool("/usr/bin/fpgaconf", FPGACONF);
        let devices = machine.devices(&["vendor", "id", "model", "numa_node", "ip"]);
        assert_eq!(devices, [format!("dfl {ADDRESS} Intel PAC D5005 1 {OTHER}")]);
        assert_eq!(machine.reach("fpga,ip=nlb"), [format!("/dev/{}", driver.port)]);
        machine.run("fpga,ip=nlb");
        assert_eq!(machine.calls(), [format!("fpgaconf {ADDRESS} nlb.gbs")]);
    }
}

#[test]
fn a_rebuilt_file_of_the_same_afu_is_loaded_even_after_a_lease_that_named_no_ip() {
    let machine = machine(&DFL);
    machine.tool("/usr/bin/fpgaconf", FPGACONF);
    for request in ["fpga,ip=nlb", "fpga", "fpga,ip=nlb", "fpga"] {
        machine.run(request);
    }
    machine.ip("nlb.gbs", [samples::gbs(INTERFACE, AFU), b"rebuilt".to_vec()].concat());
    machine.run("fpga,ip=nlb");
    assert_eq!(machine.calls(), vec![format!("fpgaconf {ADDRESS} nlb.gbs"); 2]);
}

#[test]
fn an_own_file_is_loaded_onto_a_card_that_had_its_afu_id_from_the_start() {
    let machine = machine(&DFL);
    machine.tool("/usr/bin/fpgaconf", FPGACONF);
    machine.configure("dfl", "own_ip = true\ntrust_afu_id = true");
    machine.host.write("top.gbs", samples::gbs(INTERFACE, OTHER));
    let loads = [(); 2].map(|()| {
        machine.host.devlease(&["run", "fpga", "--ip=top.gbs", "--", "true"]).ok();
        machine.calls().len()
    });
    assert_eq!(loads, [1, 0]);
}

#[test]
fn a_load_counts_only_if_the_afu_id_reads_back() {
    let machine = machine(&DFL);
    machine.tool("/usr/bin/fpgaconf", FPGACONF);
    machine.tools_will("load nothing");
    assert_mentions(&machine.refusal("fpga,ip=nlb"), &["does not hold the IP"]);
    machine.tools_will("fail");
    assert_mentions(&machine.refusal("fpga,ip=nlb"), &["exit status: 5", "writing bitstream"]);
}

#[test]
fn files_for_another_interface_or_for_flash_never_reach_the_card() {
    let machine = machine(&DFL);
    machine.tool("/usr/bin/fpgaconf", FPGACONF);
    machine.tool("/usr/bin/fpgasupdate", "");
    machine.ip("foreign.gbs", samples::gbs(OTHER, AFU));
    assert_mentions(&machine.refusal("fpga,ip=foreign"), &["foreign.gbs", OTHER, INTERFACE]);
    // An update of the flash or the board controller is a bare signature block.
    machine.ip("update.gbs", [&0xb6ea_fd19_u32.to_le_bytes()[..], &[0; 1020]].concat());
    assert_mentions(&machine.refusal("fpga,ip=update"), &["update.gbs", "no .gbs file"]);
    assert_eq!(machine.calls(), [""; 0]);
}

#[test]
fn a_file_that_asks_for_clocks_is_refused_without_fpgaconf() {
    assert_mentions(&machine(&DFL).refusal("fpga,ip=nlb"), &["user clocks", "install OPAE"]);
}

/// strace names the request from the kernel's own headers, which lack the older driver.
#[test]
fn without_fpgaconf_the_ioctl_is_made_while_the_port_is_held_exclusively() {
    for (driver, request) in [(DFL, "DFL_FPGA_FME_PORT_PR"), (INTEL_FPGA, "0xb5, 0x80")] {
        let (machine, [port, engine]) = machine_to_trace(&driver);
        assert_mentions(&machine.refusal("fpga,ip=nlb"), &[&engine, "refused the reconfiguration"]);

        let (outcome, trace) = machine.trace("fpga,ip=nlb", &[&port, &engine], Some("ioctl"));
        let steps =
            [&format!("{port}\", O_RDWR|O_EXCL"), &engine, request, "close(", "</dev/full>"];
        assert_in_order(&trace, &steps);
        assert_mentions(&outcome.fails(), &["does not hold the IP"]);
    }
}

#[test]
fn a_card_that_cannot_name_its_function_is_loaded_once_and_reset_by_ioctl() {
    let (machine, [port, engine]) = machine_to_trace(&DFL);
    fs::remove_file(machine.path("/sys/class/fpga_region/region0/dfl-port.0/afu_id")).unwrap();
    machine.trace("fpga,ip=nlb", &[&port, &engine], Some("ioctl")).0.ok();

    machine.configure("dfl", "reset = true");
    let (outcome, trace) = machine.trace("fpga,ip=nlb", &[&port, &engine], Some("ioctl"));
    outcome.ok();
    assert!(trace.contains("DFL_FPGA_PORT_RESET") && !trace.contains("PORT_PR"), "{trace}");
    assert_eq!(machine.devices(&["state", "ip"]), ["free -"]);
    assert_mentions(&machine.refusal("fpga,user=bob"), &["only a load wipes", "`blank`"]);
}

#[test]
fn intels_sample_trees_each_give_one_port() {
    let Some(folder) = corpus("fpga/dfl") else { return };
    let trees = [
        ("dfl_d5005_nlb0", "0000:05:00.0 9346116d f7df405c"),
        ("dfl_n6000_sku1_nlb0", "0000:b1:00.0 ce3139c9 -"),
        ("dfl_c6100_nlb0", "0000:15:00.0 - -"),
        ("tmp-dcp-rc-dfl0_patchset2-nlb0", "0000:05:00.0 f64e598b d8424dc4"),
        ("tmp-dcp-rc-nlb3", "0000:05:00.0 f64e598b d8424dc4"),
        ("tmp-dcp-vc", "0000:05:00.0 cf9b1c50 9aeffe5f"),
    ];
    for (tree, expected) in trees {
        let (machine, driver) = sample_machine(&folder, tree);
        let [device] = &machine.devices(&["id", "board", "ip"])[..] else { panic!("in {tree}") };
        let short = device.split(' ').map(|word| if word.len() == 32 { &word[..8] } else { word });
        assert_eq!(Vec::from_iter(short).join(" "), expected, "in {tree}");
        assert_eq!(machine.reach("fpga"), [format!("/dev/{}", driver.port)]);
    }
}

#[test]
fn doctor_finds_a_missing_tool_and_a_missing_driver() {
    let machine = machine(&DFL);
    assert_mentions(&machine.doctor(), &["dfl", "1 device"]);
    machine.configure("dfl", "fpgaconf = '/no/fpgaconf'");
    assert_mentions(&machine.doctor(), &["cannot find /no/fpgaconf"]);
    fs::remove_file(machine.path("/sys/class/fpga_region/region0")).unwrap();
    assert_mentions(&machine.doctor(), &["dfl-pci"]);
}

#[test]
fn a_card_without_an_interface_id_takes_no_file_unless_the_config_names_one_or_allows_any() {
    let (machine, nodes) = machine_to_trace(&DFL);
    let nodes = nodes.each_ref().map(String::as_str);
    machine.tool("/usr/bin/fpgaconf", FPGACONF);
    let Driver { card, port, engine, interface } = DFL;
    for absent in [format!("{engine}/{interface}"), format!("{port}/afu_id")] {
        fs::remove_file(machine.path(&format!("/sys/class/{card}/{absent}"))).unwrap();
    }
    machine.ip("foreign.gbs", unclocked(OTHER, OTHER));
    machine.ip("clocked.gbs", samples::gbs(INTERFACE, AFU));
    let load = |request| {
        let (outcome, trace) = machine.trace(request, &nodes, Some("ioctl"));
        outcome.ok();
        assert_mentions(&trace, &["DFL_FPGA_FME_PORT_PR"]);
    };
    assert_mentions(&machine.refusal("fpga,ip=nlb"), &["`board`", "`any_interface = true`"]);
    machine.configure("dfl", "any_interface = true");
    load("fpga,ip=foreign");

    machine.configure("dfl", &format!("board = {:?}", INTERFACE.to_uppercase()));
    load("fpga,ip=nlb");
    assert_mentions(&machine.refusal("fpga,ip=foreign"), &[OTHER, INTERFACE]);
    assert_mentions(&machine.refusal("fpga,ip=clocked"), &["user clocks", "interface id"]);
    assert_eq!(machine.calls(), [""; 0], "fpgaconf would not find the card");
}

#[test]
fn cdi_offers_only_the_ip_that_has_a_file_in_the_pools_format() {
    let machine = machine(&DFL);
    for file in ["alveo.xclbin", "both/u250.xclbin", "both/d5005.GBS", "others/u50.xclbin"] {
        machine.ip(file, "unread");
    }
    let offered = machine.host.devlease(&["cdi", "generate", "--dir", "cdi"]).ok();
    assert_mentions(&offered, &["all, ip-both, ip-nlb, id-"]);
}
