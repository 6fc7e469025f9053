//! The `xrt` vendor, with files that the real `xclbinutil` makes and reads.

use std::process::Command;

use test_bundles::{Run, assert_mentions, tool};

use crate::machine::Machine;

pub(crate) const SHELL: &str = "xilinx_u250_gen3x16_xdma_shell_4_1";
const INTERFACE: &str = "11112222-3333-4444-5555-666677778888";
const NO_XCLBIN: &str = "00000000-0000-0000-0000-000000000000";
pub(crate) const FIRST: &str = "/sys/bus/pci/devices/0000:3b:00.1";
pub(crate) const LOAD: &str = "xrt-smi program --device 0000:3b:00.1 --user vadd.xclbin";

/// Like the real one, it exits with 0 after a failed reset.
const XRT_SMI: &str = r#"
loaded=$root/sys/bus/pci/devices/$3/xclbinuuid
case $1:$will in
    program:fail) echo "ERROR: Could not program device $3: Device or resource busy" >&2; exit 1 ;;
    program:work)
        grep -qx force_program_xclbin=true "$XRT_INI_PATH" || exit 2
        $root/xclbinutil --info --input "$5" | sed -n 's/.*UUID (xclbin): *//p' >$loaded ;;
    reset:fail) echo "Reset failed on Device[$3]"; exit ;;
    reset:*) echo 00000000-0000-0000-0000-000000000000 >$loaded; echo "Successfully reset Device[$3]"; exit ;;
esac
echo "INFO: ${0##*/} program succeeded on $3""#;

/// A machine with one card and the IP `vadd`.
pub(crate) fn machine() -> Option<Machine> {
    let machine = Machine::new();
    machine.link("/xclbinutil", tool("xclbinutil")?);
    machine.tool("/opt/xilinx/xrt/bin/xrt-smi", XRT_SMI);
    add_card(&machine, 0x3b, 128);
    build(&machine, "vadd", INTERFACE);
    Some(machine)
}

fn add_card(machine: &Machine, bus: u32, renderer: u32) {
    machine.pci(&format!("0000:{bus:x}:00.0"), &[("mgmt_pf", ""), ("ready", "1")]);
    let user = format!("0000:{bus:x}:00.1");
    let attributes = [
        ("user_pf", ""),
        ("ready", "0x1"),
        ("rom.u.0/VBNV", SHELL),
        ("rom.u.0/timestamp", "0"),
        ("interface_uuids", &INTERFACE.replace('-', "")),
        ("xclbinuuid", NO_XCLBIN),
        (&format!("drm/renderD{renderer}/dev"), ""),
    ];
    let function = machine.pci(&user, &attributes);
    machine.link(
        &format!("/sys/bus/pci/drivers/xocl/{user}"),
        function.replace("/sys", "../../../.."),
    );
    machine.node(&format!("/dev/dri/renderD{renderer}"));
    machine.node(&format!("/dev/xclmgmt{}", bus << 8));
    machine.node(&format!("/dev/xfpga/flash.m{}.0", bus << 8));
    machine.node(&format!("/dev/xfpga/dma.qdma.u{}.0", bus << 8 | 1));
}

/// Each build gets a new UUID.
fn build(machine: &Machine, name: &str, interface: &str) {
    let bitstream = machine.write("/design.bit", name);
    let kernels = "<project><platform><device><core><kernel name='vadd'/></core></device>\
                   </platform></project>";
    let kernels = machine.write("/kernels.xml", kernels);
    Command::new(machine.path("/xclbinutil"))
        .args(["--force", "--add-section", &format!("BITSTREAM:RAW:{}", bitstream.display())])
        .args(["--add-section", &format!("EMBEDDED_METADATA:RAW:{}", kernels.display())])
        .args(["--key-value", "SYS:PlatformVBNV:xilinx_u250_gen3x16_xdma_4_1_202210_1"])
        .args(["--key-value", &format!("SYS:InterfaceUUID:{interface}")])
        .args(["--key-value", "SYS:mode:hw_pr", "--output"])
        .arg(machine.host.path(format!("ip/{name}.xclbin")))
        .ok();
}

#[test]
fn a_container_gets_the_user_functions_nodes_and_never_the_management_functions() {
    let Some(machine) = machine() else { return };
    add_card(&machine, 0xd8, 129);
    machine.write(&format!("{FIRST}/ready"), "0x0\n");
    let devices = machine.devices(&["vendor", "id", "state"]);
    assert_eq!(devices, ["xrt 0000:3b:00.1 unhealthy", "xrt 0000:d8:00.1 free"]);
    let nodes = ["/dev/dri/renderD129", "/dev/xfpga/dma.qdma.u55297.0"];
    assert_eq!(machine.reach("fpga,model=*u250*,ip=vadd"), nodes);
    assert_eq!(machine.calls(), [LOAD.replace("3b", "d8")]);
}

#[test]
fn the_card_is_asked_what_it_holds_before_each_lease() {
    let Some(machine) = machine() else { return };
    machine.run("fpga,ip=vadd");
    machine.run("fpga");
    machine.run("fpga,ip=vadd");
    assert_eq!(machine.calls(), [LOAD]);

    // A tenant has loaded an xclbin of its own.
    machine.write(&format!("{FIRST}/xclbinuuid"), INTERFACE);
    machine.run("fpga,ip=vadd");
    assert_eq!(machine.calls(), [LOAD]);
}

#[test]
fn a_card_in_the_middle_of_a_load_holds_up_no_other() {
    let Some(machine) = machine() else { return };
    add_card(&machine, 0xd8, 129);
    // Like the driver's attribute during a load, a pipe keeps its reader waiting.
    let busy = machine.path(&format!("{FIRST}/xclbinuuid"));
    std::fs::remove_file(&busy).unwrap();
    Command::new("mkfifo").arg(busy).ok();
    assert_eq!(machine.run("fpga,id=0000:d8:00.1,ip=vadd"), "fpga:0000:d8:00.1");
}

#[test]
fn a_load_counts_only_if_the_uuid_reads_back() {
    let Some(machine) = machine() else { return };
    machine.tools_will("load nothing");
    assert_mentions(&machine.refusal("fpga,ip=vadd"), &["does not hold the IP"]);
    machine.tools_will("fail");
    assert_mentions(&machine.refusal("fpga,ip=vadd"), &["Could not program device"]);
}

#[test]
fn an_xclbin_for_another_shell_never_reaches_the_card() {
    let Some(machine) = machine() else { return };
    build(&machine, "foreign", &INTERFACE.replace('1', "9"));
    assert_mentions(&machine.refusal("fpga,ip=foreign"), &["foreign.xclbin", SHELL]);
    assert_eq!(machine.calls(), [""; 0]);
}

#[test]
fn xbutil_serves_where_there_is_no_xrt_smi() {
    let Some(machine) = machine() else { return };
    let [new, old] =
        ["xrt-smi", "xbutil"].map(|name| machine.path("/opt/xilinx/xrt/bin").join(name));
    std::fs::rename(new, old).unwrap();
    machine.run("fpga,ip=vadd");
    assert_eq!(machine.calls(), [LOAD.replace("xrt-smi", "xbutil")]);
}

#[test]
fn a_reset_that_fails_with_exit_status_0_quarantines_the_card() {
    let Some(machine) = machine() else { return };
    machine.configure("xrt", "reset = true");
    machine.run("fpga,ip=vadd");
    assert_eq!(machine.calls(), [LOAD, "xrt-smi reset --device 0000:3b:00.1 --force"]);
    assert_eq!(machine.devices(&["state"]), ["free"]);
    machine.tools_will("fail");
    machine.run("fpga");
    assert_eq!(machine.devices(&["state"]), ["quarantined"]);
}

#[test]
fn doctor_finds_a_missing_tool() {
    let Some(machine) = machine() else { return };
    assert_mentions(&machine.doctor(), &["xrt", "1 device"]);
    std::fs::remove_dir_all(machine.path("/opt/xilinx")).unwrap();
    assert_mentions(&machine.doctor(), &["set `xrt_smi`"]);
}

#[test]
fn explain_does_not_ask_for_the_uuid_of_a_file_that_is_not_downloaded() {
    let Some(machine) = machine() else { return };
    let source = "[[ip]]\nname = 'fft'\nurl = 'http://127.0.0.1/fft.xclbin'";
    machine.host.write("etc/conf.d/fft.toml", format!("{source}\nsha256 = '{}'", "0".repeat(64)));
    let text = machine.host.devlease(&["explain", "fpga,ip=fft"]).ok();
    assert_mentions(&text, &["would be downloaded", "Would be granted"]);
}

#[test]
fn a_pool_of_mixed_cards_gives_one_that_the_design_fits_or_queues_for_it() {
    const OTHER: &str = "99992222-3333-4444-5555-666677778888";
    let Some(machine) = machine() else { return };
    add_card(&machine, 0xd8, 129);
    machine.write("/sys/bus/pci/devices/0000:d8:00.1/interface_uuids", OTHER.replace('-', ""));
    machine.configure("xrt", "own_ip = true");
    build(&machine, "gzip", OTHER);
    assert_eq!(machine.run("fpga,ip=gzip"), "fpga:0000:d8:00.1");
    assert_eq!(machine.run("fpga,ip=vadd"), "fpga:0000:3b:00.1");

    build(&machine, "top", OTHER);
    let host = &machine.host;
    host.shell("mv ip/top.xclbin .").ok();
    let own = "devlease run fpga,wait=1h --ip top.xclbin -- printenv DEVLEASE_DEVICES";
    assert_eq!(host.shell(own).ok(), "fpga:0000:d8:00.1");
    let unfit = host.shell("devlease run fpga,ip=vadd -- devlease load top.xclbin").fails();
    assert_mentions(&unfit, &["does not fit fpga:0000:3b:00.1", "another shell"]);

    host.devlease(&["hold", "fpga,ip=gzip,for=1h", "--name=other"]).ok();
    let mut waiter = host.shell(own).job();
    test_bundles::wait_until("it is queued", || host.status()["waiting"][0].is_object());
    host.devlease(&["release", "other"]).ok();
    assert_eq!(waiter.wait().ok(), "fpga:0000:d8:00.1");
}
