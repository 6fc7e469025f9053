//! `static` pools that find their devices by udev's properties.

use std::fs;

use serde_json::json;
use test_bundles::{Run, Way, assert_mentions, tool};

use crate::machine::Machine;

const HUB: &str = "/sys/devices/pci0000:00/0000:00:14.0/usb1";

const BOARDS: &str = "[pools.port]\nvendor = 'static'\n\
    udev = { subsystem = 'tty', ID_VENDOR_ID = '10C4 | 0403' }\n";

fn machine(pools: &str) -> Machine {
    let machine = Machine::new();
    machine.pci_function("pci0000:00/0000:00:14.0", "xhci_hcd", &[]);
    machine.sysfs_device(HUB, "bus/usb", &[("uevent", "DEVTYPE=usb_device")]);
    machine.configure(pools);
    machine
}

/// Plugs in a serial board, whose interfaces get the `nodes`, and returns the first one's numbers.
fn plug(machine: &Machine, port: &str, serial: &str, nodes: &[&str]) -> String {
    let device = format!("{HUB}/{port}");
    let mut files = vec![
        ("uevent", "DEVTYPE=usb_device"),
        ("idVendor", "0403"),
        ("idProduct", "6010"),
        ("bcdDevice", "0700"),
        ("manufacturer", " Acme, Inc."),
        ("product", "Dual  RS232/HS"),
    ];
    files.extend((!serial.is_empty()).then_some(("serial", serial)));
    machine.sysfs_device(&device, "bus/usb", &files);
    let numbers = nodes.iter().enumerate().map(|(index, node)| {
        let (interface, number) = (format!("{device}/{port}:1.{index}"), format!("0{index}"));
        let files = [
            ("uevent", "DEVTYPE=usb_interface"),
            ("bInterfaceNumber", &number),
            ("bInterfaceClass", "ff"),
        ];
        machine.sysfs_device(&interface, "bus/usb", &files);
        machine.link_up(&format!("{interface}/driver"), "/sys/bus/usb/drivers/ftdi_sio");
        machine.sysfs_device(&format!("{interface}/{node}"), "bus/usb-serial", &[]);
        machine.class_node(&format!("{interface}/{node}"), "tty", node)
    });
    Vec::from_iter(numbers).remove(0)
}

fn unplug(machine: &Machine, port: &str) {
    fs::remove_dir_all(machine.path(&format!("{HUB}/{port}"))).unwrap();
}

#[test]
fn board_keeps_its_id_and_its_names_when_it_is_plugged_in_elsewhere() {
    let machine = machine(BOARDS);
    plug(&machine, "1-1", "A1", &["ttyUSB0", "ttyUSB1"]);
    plug(&machine, "1-2", "B2", &["ttyUSB2"]);
    assert_eq!(machine.column("id"), json!(["A1", "B2"]));
    assert_eq!(machine.column("model")[0], "Dual RS232 HS");
    let names = "/dev/devlease/port/A1/ttyUSB0,/dev/devlease/port/A1/ttyUSB1";
    assert_eq!(machine.run(Way::Wrapper, "port,id=A1", "echo $DEVLEASE_NODES"), names);

    unplug(&machine, "1-1");
    plug(&machine, "1-3", "A1", &["ttyUSB5", "ttyUSB3"]);
    let script = "echo $DEVLEASE_NODES /dev/ttyUSB*; probe /dev/devlease/port/A1/ttyUSB0
        stat -c %T /dev/devlease/port/A1/ttyUSB0 /dev/ttyUSB5 | uniq | wc -l";
    for way in [Way::Wrapper, Way::Prestart] {
        let seen = machine.run(way, "port,id=A1", &format!(". /run/devlease/env; {script}"));
        assert_eq!(seen, format!("{names} /dev/ttyUSB3 /dev/ttyUSB5\nallowed\n1"));
    }
}

#[test]
fn boards_without_a_serial_number_of_their_own_go_by_their_ports() {
    let machine = machine("[pools.port]\nvendor = 'static'\nudev = { ID_MODEL = 'dual*' }");
    for (index, serial) in
        ["0001", "0001", "", "a,b", "../..", "1-1", "1-8", ""].into_iter().enumerate()
    {
        plug(&machine, &format!("1-{}", index + 1), serial, &[&format!("ttyUSB{index}")]);
    }
    assert_eq!(
        machine.column("id"),
        json!(["1-1", "1-2", "1-3", "1-4", ".._..", "1-6", "1-7", "1-8"])
    );
}

#[test]
fn listed_device_is_unhealthy_unless_exactly_one_board_matches() {
    let machine = machine(&format!(
        "{BOARDS}devices = [{{ id = 'left', udev = {{ ID_SERIAL_SHORT = 'A1' }} }}]"
    ));
    assert_mentions(&machine.refusal("port"), &["nothing is plugged in", "ID_SERIAL_SHORT=A1"]);
    plug(&machine, "1-1", "B2", &["ttyUSB0"]);
    plug(&machine, "1-2", "A1", &["ttyUSB1"]);
    assert_eq!(machine.column("id"), json!(["left", "B2"]));
    assert_eq!(machine.nodes(), json!([["/dev/ttyUSB1"], ["/dev/ttyUSB0"]]));
    plug(&machine, "1-3", "A1", &["ttyUSB2"]);
    assert_mentions(&machine.refusal("port,id=left"), &["1-2, 1-3", "ID_PATH"]);
}

#[test]
fn udevs_own_properties_match_and_its_links_arrive() {
    let machine = machine("[pools.port]\nvendor = 'static'\nudev = { BENCH = 'north' }");
    let number = plug(&machine, "1-1", "A1", &["ttyUSB0"]);
    plug(&machine, "1-2", "B2", &["ttyUSB1"]);
    let record = "S:serial/by-id/acme\nS:serial/by-id/lost\nI:5\nE:BENCH=north\nG:systemd\nV:1\n";
    machine.write(&format!("/run/udev/data/c{number}"), record);
    machine.link_up("/dev/serial/by-id/acme", "/dev/ttyUSB0");
    machine.link_up("/dev/serial/by-id/lost", "/dev/ttyUSB1");
    assert_eq!(machine.run(Way::Wrapper, "port=all", "ls /dev/serial/by-id"), "acme");
    assert_mentions(&machine.variable_on_host("port", "DEVLEASE_NODES"), &["/dev/port/A1/ttyUSB0"]);
}

#[test]
fn every_property_that_udevadm_shows_or_works_out_matches() {
    let Some(udevadm) = tool("udevadm") else { return };
    let machine = machine("");
    let number = plug(&machine, "1-2.3", "A 1/x", &["ttyUSB0"]);
    let ask = |args: &str| {
        let mut command = machine.real(&udevadm, &machine.path("/dev"));
        command.env("SYSTEMD_DEVICE_VERIFY_SYSFS", "0").args(args.split(' '));
        command.arg("/sys/class/tty/ttyUSB0").ok()
    };
    let assert_match = |shown: &str, names: &str| {
        let line = |name| shown.lines().find(|line| line.starts_with(&format!("{name}=")));
        let lines =
            names.split(' ').map(|name| line(name).unwrap_or_else(|| panic!("{name}: {shown}")));
        let table: String = lines.map(|line| line.replacen('=', " = '", 1) + "'\n").collect();
        machine.configure(&format!("[pools.port]\nvendor = 'static'\n[pools.port.udev]\n{table}"));
        assert_eq!(machine.column("id"), json!(["A_1_x"]), "{table}");
    };
    assert_match(
        &[ask("test-builtin usb_id"), ask("test-builtin path_id")].join("\n"),
        "ID_BUS ID_VENDOR ID_VENDOR_ID ID_MODEL ID_MODEL_ID ID_REVISION ID_SERIAL ID_SERIAL_SHORT \
         ID_USB_INTERFACE_NUM ID_USB_DRIVER ID_PATH",
    );
    let record = "S:serial/by-id/acme\nI:5\nE:BENCH=a=b c\nG:systemd\nQ:systemd\nV:1\n";
    machine.write(&format!("/run/udev/data/c{number}"), record);
    let names = "DEVNAME DEVPATH SUBSYSTEM MAJOR MINOR DEVLINKS TAGS BENCH";
    assert_match(&ask("info --query=property"), names);
}

#[test]
fn table_that_is_no_rule_is_refused() {
    let machine = Machine::new();
    for (table, why) in [
        ("{}", "every node"),
        ("{ 'ATTRS{idVendor}' = '0403' }", "is no property"),
        ("{ ID_MODEL = '[a' }", "not a pattern"),
    ] {
        machine.configure(&format!("[pools.port]\nvendor = 'static'\nudev = {table}"));
        assert_mentions(&machine.host.devlease(&["status"]).fails(), &[why, "config.toml"]);
    }
}
