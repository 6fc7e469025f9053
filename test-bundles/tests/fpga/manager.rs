//! The `fpga-manager` vendor. Plain files stand in for sysfs and configfs.

use std::fs;
use std::process::Command;

use test_bundles::{Run, assert_mentions, samples};

use crate::machine::{Machine, assert_in_order, full_bit};

const STATE: &str = "/sys/class/fpga_manager/fpga0/state";
const FLAGS: &str = "/sys/class/fpga_manager/fpga0/flags";
pub(crate) const FIRMWARE: &str = "/sys/class/fpga_manager/fpga0/firmware";
pub(crate) const OVERLAY: &str = "/sys/kernel/config/device-tree/overlays/devlease-fpga0";
const IDCODE: u32 = 0x04a4_9093;

/// A Kria with the IP `vadd`.
pub(crate) fn machine() -> Machine {
    let machine = Machine::new();
    machine.write("/sys/class/fpga_manager/fpga0/name", "Xilinx ZynqMP FPGA Manager\n");
    machine.write(STATE, "operating\n");
    machine.write(FLAGS, "1\n");
    machine.write(FIRMWARE, "");
    machine.ip("vadd.bit", full_bit("xck26-sfvc784-2LV-c", IDCODE));
    machine
}

pub(crate) fn add_overlay(machine: &Machine, property: &str) {
    let source = format!("/dts-v1/; /plugin/; &fpga_full {{ #size-cells = <2>; {property}; }};");
    let overlay = machine.host.path("ip/vadd.dtbo");
    Command::new("dtc").args(["-q", "-@", "-O", "dtb", "-o"]).arg(overlay).input(source).ok();
}

/// Gives `vadd` an overlay, and runs it where configfs gives the overlay this `status`.
pub(crate) fn run_with_overlay(
    machine: &Machine,
    property: &str,
    status: &str,
) -> (test_bundles::Outcome, String) {
    add_overlay(machine, property);
    machine.write(&format!("{OVERLAY}/status"), status);
    let paths = [FIRMWARE, OVERLAY, &format!("{OVERLAY}/path"), "/lib/firmware/kv/vadd.bit.bin"];
    // Only in configfs can a folder with files in it be removed.
    machine.trace("fpga,ip=vadd", &paths, Some("?rmdir,unlinkat"))
}

fn assert_no_firmware_is_left(machine: &Machine) {
    assert_eq!(
        Command::new("find").arg(machine.path("/lib/firmware")).args(["!", "-type", "d"]).ok(),
        ""
    );
}

#[test]
fn a_bit_file_reaches_the_kernel_without_its_header_and_with_its_words_swapped() {
    let machine = machine();
    assert_eq!(machine.devices(&["vendor", "id", "state"]), ["fpga-manager fpga0 free"]);
    let link = "/lib/firmware/devlease-fpga0.bin";
    let (outcome, trace) = machine.trace("fpga,ip=vadd", &[link, FLAGS, FIRMWARE], None);
    outcome.ok();
    assert_in_order(&trace, &["symlink", "flags>, \"0\"", "firmware>, \"devlease-fpga0.bin\""]);
    let image = trace.split('"').find(|text| text.ends_with("/image.bin")).unwrap();
    let swapped = [0xffff_ffff, 0xaa99_5566, 0x3001_8001, IDCODE].map(u32::to_le_bytes);
    assert_eq!(fs::read(image).unwrap(), swapped.concat());
    assert_no_firmware_is_left(&machine);

    machine.write(FIRMWARE, "");
    machine.run("fpga,ip=vadd");
    assert_eq!(machine.read(FIRMWARE), "", "it was loaded again");
}

#[test]
fn a_bin_file_reaches_a_zynq_in_its_byte_order_whichever_tool_wrote_it() {
    let words = [0xffff_ffff, 0xaa99_5566, 0x6655_99aa, IDCODE];
    let [vivado, bootgen] = [u32::to_be_bytes, u32::to_le_bytes].map(|to| words.map(to).concat());
    let machine = machine();
    machine.ip("vivado.bin", &vivado);
    machine.ip("bootgen.bin", &bootgen);
    let received = |request| {
        machine.run(request);
        fs::read(machine.host.path("state/pools/fpga/image.bin")).unwrap()
    };
    assert_eq!(received("fpga,ip=vivado"), bootgen);
    assert_eq!(received("fpga,ip=bootgen"), bootgen);
    machine.write("/sys/class/fpga_manager/fpga0/name", "Xilinx Slave Serial FPGA Manager\n");
    assert_eq!(received("fpga,ip=vivado"), vivado);
}

#[test]
fn a_load_counts_only_if_the_manager_is_operating() {
    let machine = machine();
    machine.write(STATE, "write complete error\n");
    assert_mentions(&machine.refusal("fpga,ip=vadd"), &["write complete error"]);
    assert_no_firmware_is_left(&machine);
}

#[test]
fn a_bitstream_that_is_partial_or_for_another_family_never_reaches_the_kernel() {
    let machine = machine();
    machine.ip("partial.bit", samples::bit("xck26-sfvc784-2LV-c"));
    assert_mentions(&machine.refusal("fpga,ip=partial"), &["partial.bit", "whole FPGA"]);
    machine.ip("old.bit", full_bit("7z020clg400", 0x0372_7093));
    assert_mentions(&machine.refusal("fpga,ip=old"), &["7z020clg400", "UltraScale+"]);
    assert_eq!(machine.read(FIRMWARE), "");
}

#[test]
fn an_overlay_that_names_the_bitstream_loads_it_itself() {
    let machine = machine();
    let (outcome, trace) =
        run_with_overlay(&machine, r#"firmware-name = "kv/vadd.bit.bin""#, "applied");
    outcome.ok();
    assert_in_order(&trace, &["kv/vadd.bit.bin", "INJECTED", "path>, \"devlease-fpga0.dtbo\""]);
    assert_eq!(machine.read(FIRMWARE), "");
}

#[test]
fn any_other_overlay_is_applied_after_the_load_and_must_take() {
    let machine = machine();
    let (outcome, trace) = run_with_overlay(&machine, "external-fpga-config", "unapplied");
    assert_in_order(&trace, &["INJECTED", "firmware>, \"devlease-fpga0.bin\"", "path>, "]);
    assert_mentions(&outcome.fails(), &["did not apply the overlay"]);
}

#[test]
fn a_container_gets_only_the_nodes_that_the_pool_names() {
    let machine = machine();
    for node in ["/dev/uio0", "/dev/uio4", "/dev/uio5", "/dev/mtd0", "/dev/fpga0"] {
        machine.node(node);
    }
    assert_eq!(machine.reach("fpga"), [""; 0]);
    machine.configure("fpga-manager", "nodes = ['/dev/uio[4-7]']");
    assert_eq!(machine.reach("fpga,ip=vadd"), ["/dev/uio4", "/dev/uio5"]);
}

#[test]
fn doctor_finds_a_kernel_that_cannot_load() {
    let machine = machine();
    machine.configure("fpga-manager", "");
    assert_mentions(&machine.doctor(), &["fpga-manager", "1 device"]);
    fs::remove_file(machine.path(FIRMWARE)).unwrap();
    assert_mentions(&machine.doctor(), &["no way to load a bitstream"]);
}

#[test]
fn a_pools_folder_that_all_may_write_to_is_repaired_by_the_next_load() {
    let machine = machine();
    let make = "umask 0; mkdir -p state/pools/fpga; : >state/pools/fpga/old; chmod 755 state";
    machine.host.shell(make).ok();
    machine.run("fpga,ip=vadd");
    assert_eq!(machine.host.shell("find state/pools -perm /022").ok(), "");
}
