//! Clearings that only a load can finish, and those that the host can't make.

use std::fs;

use test_bundles::samples::{self, AFU, INTERFACE};
use test_bundles::{Run, assert_mentions};

use crate::machine::Machine;
use crate::{aocl, dfl, jtag, xrt};

fn dfl_machine() -> Machine {
    let machine = dfl::machine(&dfl::DFL);
    machine.tool("/usr/bin/fpgaconf", dfl::FPGACONF);
    machine
}

#[track_caller]
fn assert_refused_without_a_mark(machine: &Machine, request: &str, words: &[&str]) {
    assert_mentions(&machine.refusal(request), words);
    assert!(machine.devices(&["state"]).iter().all(|state| state == "free"));
}

#[test]
fn an_alveo_that_someone_has_open_is_loaded_afresh_and_never_reset() {
    let Some(machine) = xrt::machine() else { return };
    machine.link("/dev/dri/renderD128", machine.host.loop_device("card"));
    machine.write(&format!("{}/kdsstat", xrt::FIRST), "client pid:\n");
    let script = "exec 3<machine/dev/dri/renderD128; echo open; exec sleep 600";
    let mut neighbour = machine.host.shell(script).job();
    neighbour.wait_for("open");
    for request in ["fpga,ip=vadd,user=ann", "fpga,ip=vadd,user=bob", "fpga,user=cy"] {
        machine.run(request);
        assert_eq!(machine.calls(), [xrt::LOAD]);
    }
}

#[test]
fn a_lease_with_no_ip_gets_the_operators_ip_loaded_afresh_for_each_new_user() {
    let machine = dfl_machine();
    let loads = |request: &str| (machine.run(request), machine.calls().len()).1;
    let requests = ["fpga,ip=nlb,user=ann", "fpga,user=bob", "fpga,user=bob", "fpga,user=cy"];
    assert_eq!(requests.map(loads), [1, 1, 0, 1]);
}

#[test]
fn a_card_with_nothing_to_load_is_passed_over_until_the_operator_acts() {
    let machine = aocl::machine(2);
    let first = machine.run("fpga,id=acl0,user=ann");
    assert_ne!(machine.run("fpga,user=bob"), first);
    for _ in 0..2 {
        assert_refused_without_a_mark(&machine, "fpga,user=cy", &["`blank`", "`reset = false`"]);
    }
    assert_eq!(machine.run("fpga,user=ann"), first);
    machine.host.devlease(&["program", "gzip"]).ok();
    machine.run("fpga,user=cy");
    machine.configure("intel-opencl", "reset = false");
    machine.run("fpga=2,user=di");
}

#[test]
fn a_tenants_own_design_is_never_loaded_for_the_next() {
    let machine = dfl_machine();
    machine.configure("dfl", "ip_from_container = true");
    let bundle = machine.workload("fpga,ip=own,user=ann");
    machine.host.write(bundle.rootfs().join("devlease/ip/own.gbs"), samples::gbs(INTERFACE, AFU));
    machine.host.wrapper().run(&bundle).ok();
    for request in ["fpga,user=ann", "fpga,user=bob"] {
        assert_refused_without_a_mark(&machine, request, &["only a load wipes"]);
    }
    assert_eq!(machine.calls().len(), 1);
}

#[test]
fn a_port_that_nothing_can_load_stays_with_its_user() {
    let machine = dfl_machine();
    fs::remove_dir_all(machine.path("/sys/class/fpga_region/region0/dfl-fme.0")).unwrap();
    machine.run("fpga,user=ann");
    assert_refused_without_a_mark(&machine, "fpga,user=bob", &["`reset = false`"]);
}

#[test]
fn an_unclear_chain_or_a_missing_loader_quarantines_no_board() {
    let Some(machine) = jtag::machine("") else { return };
    machine.run("fpga=2,user=ann");
    machine.write("/chain", format!("{0}\n{0}\n", machine.read("/chain")));
    assert_refused_without_a_mark(&machine, "fpga,user=bob", &["chain_index"]);
    fs::remove_file(machine.path("/usr/bin/openFPGALoader")).unwrap();
    assert_refused_without_a_mark(&machine, "fpga,user=bob", &["cannot find openfpgaloader"]);
}

#[test]
fn a_missing_blank_or_a_closed_sysfs_file_quarantines_no_card() {
    let machine = dfl_machine();
    machine.run("fpga,ip=nlb,user=ann");
    machine.configure("dfl", "blank = '/no/blank.gbs'");
    assert_refused_without_a_mark(&machine, "fpga,user=bob", &["/no/blank.gbs"]);

    machine.configure("dfl", "");
    let control =
        machine.write("/sys/class/fpga_region/region0/dfl-fme.0/dfl_dev.4/inf0_clear", "");
    machine.host.shell(&format!("mount --bind -o ro {control:?} {control:?}")).ok();
    assert_refused_without_a_mark(&machine, "fpga,ip=nlb,user=bob", &["inf0_clear"]);
}
