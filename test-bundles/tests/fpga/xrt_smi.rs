//! The `xrt` vendor with the real `xrt-smi`, up to the driver's door.

use std::fs;

use test_bundles::{Run, assert_mentions, tool};

use crate::driver::{self, received};
use crate::machine::Machine;
use crate::xrt::{self, FIRST, SHELL};

const XRT_SMI: &str = "/opt/xilinx/xrt/bin/xrt-smi";

fn machine() -> Option<(Machine, Vec<u8>)> {
    let machine = xrt::machine()?;
    driver::install(&machine, XRT_SMI, &tool("xrt-smi")?);
    for (name, value) in [
        ("kds_numcdmas", "0"),
        ("kds_custat_raw", ""),
        ("kds_scustat_raw", ""),
        ("dev_offline", "0"),
    ] {
        machine.write(&format!("{FIRST}/{name}"), value);
    }
    let xclbin = fs::read(machine.host.path("ip/vadd.xclbin")).unwrap();
    Some((machine, xclbin))
}

#[test]
fn xrt_smi_finds_the_same_card_and_gives_its_driver_the_file() {
    let Some((machine, xclbin)) = machine() else { return };
    let report = machine.host.command(machine.path(XRT_SMI)).arg("examine").ok();
    assert_mentions(&report, &["[0000:3b:00.1]", SHELL, "inst=128"]);
    assert_eq!(machine.devices(&["id", "board"]), [format!("0000:3b:00.1 {SHELL}")]);

    machine.run("fpga,ip=vadd");
    assert!(received(&machine) == Some(xclbin));
    machine.run("fpga,ip=vadd");
    assert_eq!(received(&machine), None);
}

/// The driver skips the xclbin that it has, unless it is forced.
#[test]
fn a_card_that_cannot_be_reset_is_really_loaded_for_its_next_user() {
    let Some((machine, _)) = machine() else { return };
    fs::remove_file(machine.path("/sys/bus/pci/devices/0000:3b:00.0")).unwrap();
    let is_loaded_for = |user: &str| {
        machine.run(&format!("fpga,ip=vadd,user={user}"));
        received(&machine).is_some()
    };
    assert!(is_loaded_for("ann") && is_loaded_for("bob"));

    // AMD's packages put a script in front of the program, and Debian's don't.
    let unwrapped = machine.path("/opt/xilinx/xrt/bin/unwrapped/xrt-smi");
    fs::create_dir(unwrapped.parent().unwrap()).unwrap();
    fs::rename(machine.path(XRT_SMI), &unwrapped).unwrap();
    machine.tool(XRT_SMI, &format!("{unwrapped:?} \"$@\""));
    assert!(is_loaded_for("ann"));
}

#[test]
fn xrt_smi_resets_a_card_and_its_failures_are_noticed() {
    let Some((machine, _)) = machine() else { return };
    machine.tools_will("fail");
    assert_mentions(&machine.refusal("fpga,ip=vadd"), &["Could not program device"]);

    machine.tools_will("work");
    machine.configure("xrt", "reset = true");
    machine.run("fpga,ip=vadd");
    assert_eq!(machine.read(&format!("{FIRST}/xclbinuuid")).replace(['0', '-'], ""), "");
    assert_eq!(machine.devices(&["state"]), ["free"]);
    machine.tools_will("fail");
    machine.run("fpga");
    assert_eq!(machine.devices(&["state"]), ["quarantined"]);
}
