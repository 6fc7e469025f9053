//! `jtag` pools of different boards, with their companions and their probes.

use test_bundles::{Run, Way, assert_mentions};

use crate::jtag::{ARTIX, changes};
use crate::lab::{self, ARTY, BASYS};
use crate::machine::{Machine, full_bit};

const MIXED: &str = "[[pools.fpga.boards]]
    serial = ' 210319a1 '\nid = 'arty'\nmodel = 'Arty A7'\nboard = 'xc7a35t'
    [[pools.fpga.boards]]
    serial = '1-1'\nboard = 'xc7a100t'\ncable = 'ft2232'\nfrequency = 1000000";

fn both(keys: &str) -> Option<Machine> {
    let machine = lab::empty(keys)?;
    ARTY.plug(&machine, 37, 0);
    BASYS.plug(&machine, 38, 2);
    Some(machine)
}

fn chip(machine: &Machine, model: &str, idcode: u32) {
    let chip =
        format!("idcode {idcode:#x}\n\tmanufacturer xilinx\n\tfamily artix\n\tmodel  {model}");
    machine.write("/chain", format!("index 0:\n\t{chip}\n\tirlength 6\n"));
}

#[test]
fn each_board_of_a_pool_has_its_own_name_part_and_cable() {
    let Some(machine) = both(MIXED) else { return };
    machine.ip("large.bit", full_bit("7a100tcsg324", 0x0363_1093));
    assert_eq!(machine.run("fpga,ip=blink"), "fpga:arty");
    assert_mentions(&changes(&machine).concat(), &["--cable digilent --busdev-num 1:37 --write"]);
    chip(&machine, "xc7a100", 0x0363_1093);
    assert_eq!(machine.run("fpga,ip=large"), "fpga:1-1");
    assert_mentions(&changes(&machine).concat(), &["ft2232 --busdev-num 1:38 --freq 1000000"]);
    for request in ["fpga,id=210319A1", "fpga,id=1-2", "fpga,board=arty"] {
        assert_eq!(machine.run(request), "fpga:arty");
    }
}

#[test]
fn nothing_is_loaded_into_a_chip_that_is_not_what_the_config_says() {
    let Some(machine) = both(MIXED) else { return };
    machine.ip("raw.bin", [0x20; 200]);
    chip(&machine, "xc7a35", ARTIX);
    assert_mentions(&machine.refusal("fpga,id=1-1,ip=raw"), &["1-1", "xc7a100t", "xc7a35"]);
    machine.configure("jtag", &format!("cable = 'digilent'\n{MIXED}\nidcode = 0x13631093"));
    assert_mentions(&machine.refusal("fpga,id=1-1,ip=raw"), &["0x13631093", "0x0362d093"]);
    assert_eq!(changes(&machine), [""; 0]);
    chip(&machine, "xc7a100", 0x0363_1093);
    machine.run("fpga,id=1-1,ip=raw");
}

#[test]
fn the_uart_and_the_companions_have_lasting_names_in_a_container_and_on_the_host() {
    let keys = "boards = [{ serial = '210319A1', companions = { Camera = '/dev/video7' } }]";
    let Some(machine) = both(keys) else { return };
    assert_mentions(&machine.refusal("fpga"), &["/dev/video7"]);
    let camera = machine.node("/dev/video7");
    let script =
        "stat -Lc %Hr:%Lr $DEVLEASE_NODE_UART $DEVLEASE_NODE_CAMERA $DEVLEASE_NODE_SERIAL0";
    let on_host = machine.host.devlease(&["run", "fpga", "--", "sh", "-c", script]).ok();
    assert_eq!(on_host, format!("62:1\n60:{camera}\n62:0"));
    for way in Way::BOTH {
        let script = "cd /dev/devlease/fpga/210319A1; echo $DEVLEASE_NODE_UART * \
                      $(stat -c %T uart /dev/ttyUSB1) $(probe uart camera /dev/bus/usb/001/037)";
        assert_eq!(
            way.run(&machine.host, "fpga", script),
            "/dev/devlease/fpga/210319A1/uart camera serial0 uart 1 1 allowed allowed missing"
        );
    }
}

#[test]
fn the_variable_and_the_lease_file_list_each_serial_port_once_and_in_order() {
    let Some(machine) = both("probes = ['210319A1']") else { return };
    let script = r#"echo $(stat -Lc %T $(echo $DEVLEASE_NODES | tr , ' ')) \
        $(sed -n '/"nodes"/,/]/s|.*/\(.*\)".*|\1|p' ${DEVLEASE_DIR:-/run/devlease}/lease.json)"#;
    let on_host = machine.host.devlease(&["run", "fpga", "--", "sh", "-c", script]).ok();
    for seen in [on_host, Way::Wrapper.run(&machine.host, "fpga", script)] {
        assert_eq!(seen, "0 1 ttyUSB0 ttyUSB1");
    }
}

#[test]
fn a_holder_that_may_debug_gets_the_probe_and_leaves_an_unknown_design() {
    let Some(machine) = both("debug = true\nreprogram = false") else { return };
    let script = "mknod /dev/other c 61 38; echo $(probe /dev/bus/usb/001/037 /dev/other)";
    for _ in 0..2 {
        let seen = Way::Wrapper.run(&machine.host, "fpga,id=210319A1,ip=blink", script);
        assert_eq!(seen, "allowed denied");
        assert_eq!(changes(&machine).len(), 1);
        assert_eq!(machine.devices(&["ip"]), ["-", "-"]);
    }
    machine.configure("jtag", "cable = 'digilent'\ndebug = true\nmax_shared = 2");
    assert_mentions(&machine.refusal("fpga,shared,ip=blink"), &["probe", "shared"]);
}

#[test]
fn mistakes_in_a_boards_entry_are_named() {
    let machine = Machine::new();
    for (board, message) in [
        ("{ serial = 'a' }", "cable"),
        ("{ cable = 'x' }", "serial"),
        ("{ serial = 'a', cable = 'x' }, { serial = 'A', cable = 'x' }", "twice"),
        ("{ serial = 'a', companion = {} }", "companions"),
        ("{ serial = 'a', companions = { '../x' = '/dev/a' } }", "no name"),
        ("{ serial = 'a', companions = { uart = 'ttyUSB0' } }", "absolute"),
        ("{ serial = 'a', companions = { uart = {} } }", "every node"),
        ("{ serial = 'a', power_cycle = [] }", "empty"),
    ] {
        machine.configure("jtag", &format!("boards = [{board}]"));
        assert_mentions(&machine.host.devlease(&["status"]).fails(), &[message]);
    }
}
