//! The `aws` vendor.

use std::fs;

use test_bundles::{Run, assert_mentions, corpus};

use crate::machine::Machine;

pub(crate) const AGFI: &str = "agfi-0fedcba9876543210";
pub(crate) const FUNCTION: &str = "/sys/devices/pci0000:00/0000:00:1d.0";

/// All four tools, for a machine with one slot. A load rescans the function, which comes back
/// with other memory regions and another DMA engine.
const TOOLS: &str = r#"
function=$root/sys/bus/pci/devices/0000:00:1d.0
case ${0##*/}:$will in
    *-slots:*) cat $root/slots; exit ;;
    fpga-load*:fail) echo 'Error: (5) invalid-afi-id'; exit 1 ;;
    fpga-load*:overheat) echo 'AFI  0  none  load-failed  7  afi-power-violation  17  0x04261818'; exit ;;
    fpga-load*:load-another) echo 'AFI  0  agfi-0123  loaded  0  ok  0  0x04261818' >$root/image ;;
    fpga-load*)
        echo "AFI  0  $4  loaded  0  ok  0  0x04261818" >$root/image
        rm -r $function/xdma
        for node in h2c_0 c2h_0 user control xvc; do mkdir -p $function/xdma/xdma1_$node; done
        touch $function/resource4 $function/resource4_wc ;;
    fpga-clear*) echo 'AFI  0  No AFI  cleared  1  ok  0  0x04261818' >$root/image ;;
esac
cat $root/image $root/slots"#;

pub(crate) fn machine() -> Machine {
    let machine = Machine::new();
    for name in [
        "describe-local-image-slots",
        "describe-local-image",
        "load-local-image",
        "clear-local-image",
    ] {
        machine.tool(&format!("/usr/local/bin/fpga-{name}"), TOOLS);
    }
    machine.write("/slots", "AFIDEVICE    0       0x1d0f      0x1042      0000:00:1d.0\n");
    machine.write("/image", "AFI  0  none  cleared  1  ok  0  0x04261818\n");
    let files = ["resource", "resource0", "config", "remove", "xdma/xdma0_user/dev"];
    machine.pci("0000:00:1d.0", &files.map(|name| (name, "")));
    machine.write(&format!("{FUNCTION}/vendor"), "0x1d0f\n");
    for node in ["0_user", "1_h2c_0", "1_c2h_0", "1_user", "1_control", "1_xvc"] {
        machine.node(&format!("/dev/xdma{node}"));
    }
    machine
}

fn changes(machine: &Machine) -> Vec<String> {
    machine.calls().into_iter().filter(|call| !call.starts_with("fpga-describe")).collect()
}

#[test]
fn nodes_are_those_after_the_load_without_the_management_ones() {
    let machine = machine();
    assert_eq!(machine.reach("fpga"), ["/dev/xdma0_user"]);
    let nodes = ["/dev/xdma1_h2c_0", "/dev/xdma1_c2h_0", "/dev/xdma1_user"];
    assert_eq!(machine.reach(&format!("fpga,ip={AGFI}")), nodes);
    assert_eq!(machine.run(&format!("fpga,ip={AGFI}")), "fpga:slot0");
    assert_eq!(changes(&machine), [format!("fpga-load-local-image -S 0 -I {AGFI}")]);
}

#[test]
fn only_the_memory_regions_of_the_loaded_image_are_mounted() {
    let machine = machine();
    let script = format!("cd {FUNCTION}; echo *; echo poked >resource4");
    let bundle = machine.host.bundle(&script).request(&format!("fpga,ip={AGFI}"));
    assert_eq!(machine.host.wrapper().run(&bundle).ok(), "resource0 resource4 resource4_wc");
    assert_eq!(machine.read(&format!("{FUNCTION}/resource4")), "poked");
}

#[test]
fn a_later_load_is_refused_while_a_container_has_the_memory_regions() {
    let (machine, mut file) = (machine(), test_bundles::samples::xclbin("aws", [1; 16], 1));
    machine.configure("aws", "own_ip = true");
    let host = &machine.host;
    // Its one section becomes a bitstream that is the image's id.
    file[456] = 0;
    file[488..496].copy_from_slice(&AGFI.len().to_le_bytes());
    file[536..536 + AGFI.len()].copy_from_slice(AGFI.as_bytes());
    host.write("top.awsxclbin", file);
    host.devlease(&["hold", "fpga,for=1h", "--name=mine"]).ok();
    let container = host.wrapper().start(&host.idle_bundle().request("join=mine"));
    assert_mentions(&host.devlease(&["load", "top.awsxclbin"]).fails(), &["files in sysfs"]);
    assert_eq!(changes(&machine), [""; 0]);
    container.delete();
    host.devlease(&["load", "top.awsxclbin"]).ok();
    assert_eq!(changes(&machine), [format!("fpga-load-local-image -S 0 -I {AGFI}")]);
}

#[test]
fn a_load_counts_only_if_the_slot_reports_that_image() {
    let machine = machine();
    let faults = [
        ("fail", "invalid-afi-id"),
        ("overheat", "load-failed (afi-power-violation)"),
        ("load-another", "does not hold the IP"),
    ];
    for (fault, message) in faults {
        machine.tools_will(fault);
        assert_mentions(&machine.refusal(&format!("fpga,ip={AGFI}")), &["slot0", message]);
    }
}

#[test]
fn a_named_image_is_loaded_and_cleared_between_holders() {
    let machine = machine();
    machine.configure("aws", &format!("reset = true\nimages = {{ vadd = '{AGFI}' }}"));
    machine.run("fpga,ip=vadd");
    let load = format!("fpga-load-local-image -S 0 -I {AGFI}");
    assert_eq!(changes(&machine), [&load, "fpga-clear-local-image -S 0"]);
    assert_eq!(machine.devices(&["state", "ip"]), ["free -"]);
}

#[test]
fn only_an_instance_with_amazons_hardware_is_detected_and_then_only_once() {
    let machine = machine();
    machine.link("/sys/bus/pci/drivers/xocl/0000:00:1d.0", machine.path(FUNCTION));
    assert_eq!(machine.devices(&["pool", "vendor"]), ["fpga aws"]);
    machine.write(&format!("{FUNCTION}/vendor"), "0x10ee\n");
    assert_eq!(machine.devices(&["pool", "vendor"]), ["fpga xrt"]);
}

#[test]
fn amazons_samples_are_read() {
    let Some(folder) = corpus("fpga") else { return };
    for (instance, last) in [("f1", "slot7 0000:00:1d.0"), ("f2", "slot7 0000:b4:00.0")] {
        let machine = machine();
        let sample = |name| fs::read(folder.join(format!("aws/{instance}-{name}.txt"))).unwrap();
        let own_slots = machine.read("/slots");
        machine.write("/slots", sample("slots"));
        assert_eq!(machine.devices(&["id", "bus_id"])[7..], [last]);

        machine.write("/slots", own_slots);
        machine.host.devlease(&["refresh"]).ok();
        machine.write("/image", sample("describe-cleared"));
        machine.link("/../ip/vadd.awsxclbin", folder.join("xclbin/aws-f1-vadd-2018.3.awsxclbin"));
        machine.run("fpga,ip=vadd");
        assert_eq!(changes(&machine), ["fpga-load-local-image -S 0 -I agfi-046565baf5ce48c86"]);
    }
}

#[test]
fn doctor_finds_a_missing_tool() {
    let machine = machine();
    assert_mentions(&machine.doctor(), &["aws", "1 device"]);
    fs::remove_file(machine.path("/usr/local/bin/fpga-load-local-image")).unwrap();
    assert_mentions(&machine.doctor(), &["cannot find fpga-load-local-image"]);
}

#[test]
fn an_image_that_is_asked_for_by_its_id_has_no_signature() {
    let machine = machine();
    machine.host.write("etc/conf.d/signed.toml", "ip_signers = ['/etc/devlease/lab.pub']");
    let refusal = machine.host.devlease(&["program", AGFI]).fails();
    assert_mentions(&refusal, &[AGFI, "only signed IP"]);
}

#[test]
fn a_lease_with_no_ip_gets_an_empty_slot_if_its_last_image_has_no_signature() {
    let machine = machine();
    machine.run(&format!("fpga,ip={AGFI},user=ann"));
    machine.calls();
    machine.host.write("etc/conf.d/signed.toml", "ip_signers = ['/etc/devlease/lab.pub']");
    machine.run("fpga,user=bob");
    assert_eq!(changes(&machine), ["fpga-clear-local-image -S 0"]);
}
