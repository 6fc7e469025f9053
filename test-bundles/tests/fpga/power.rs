//! Boards that lose their power: by a hand on the cable, or by their `power_cycle`.

use serde_json::json;
use test_bundles::{Host, IDLE, Run, Way, assert_mentions, wait_until};

use crate::jtag::changes;
use crate::lab::{self, ARTY, BASYS};
use crate::machine::Machine;

/// Does what udev's rule does for a board's last node.
fn announce(machine: &Machine, event: &str, node: &str) {
    machine.host.devlease(&["refresh", event]).arg(machine.path(node)).ok();
}

#[test]
fn a_board_comes_back_to_its_holders_under_its_names_and_without_its_design() {
    let Some(machine) = lab::empty("debug = true") else { return };
    let host = &machine.host;
    ARTY.plug(&machine, 37, 0);
    let container = host.wrapper().start(&machine.workload("fpga,ip=blink").script(IDLE));
    let watch = "while :; do stat -Lc uart=%Lr $DEVLEASE_NODE_UART || echo gone; sleep 0.1; done";
    let mut command =
        host.devlease(&["run", "--join", container.id(), "--", "sh", "-c", watch]).job();
    command.wait_for("uart=1");

    // Nobody tells of its leaving, and another board takes its numbers.
    ARTY.pull(&machine);
    BASYS.plug(&machine, 38, 0);
    announce(&machine, "--added", "/dev/ttyUSB1");
    let before = command.stdout().len();
    wait_until("its link has gone", || command.stdout()[before..].contains("gone"));
    assert_eq!(machine.run("fpga"), "fpga:210319B2");

    ARTY.plug(&machine, 39, 2);
    announce(&machine, "--added", "/dev/ttyUSB3");
    command.wait_for("uart=3");
    let look = "mknod /dev/old c 62 1; echo $(stat -c %T $DEVLEASE_NODE_UART $DEVLEASE_NODE_PROBE) \
        /dev/ttyUSB* /dev/bus/usb/*/* $(probe $DEVLEASE_NODE_UART /dev/bus/usb/001/039 /dev/old)";
    assert_eq!(
        container.exec(look).ok(),
        "3 27 /dev/ttyUSB2 /dev/ttyUSB3 /dev/bus/usb/001/039 allowed allowed denied"
    );
    let told = container.exec("cat /run/devlease/lease.json").ok();
    assert_mentions(&told, &["\"ip\": null", "/dev/ttyUSB3"]);
    let join = format!("fpga,ip=blink,join={}", container.id());
    assert_mentions(&machine.refusal(&join), &["doesn't hold"]);
}

#[test]
fn a_request_waits_for_a_board_and_loads_it_again_when_it_is_back_at_its_old_address() {
    let Some(machine) = lab::empty("") else { return };
    for request in ["fpga,ip=blink,wait=1h", "fpga,id=210319A1,ip=blink,wait=1h"] {
        let (host, id) = (&machine.host, machine.host.id("waiter"));
        let mut waiter = host.wrapper().launch("run", &machine.workload(request), &id).job();
        wait_until("it queues", || host.status()["waiting"] != json!([]));
        ARTY.plug(&machine, 37, 0);
        announce(&machine, "--added", "/dev/ttyUSB1");
        assert_eq!(waiter.wait().ok(), "fpga:210319A1");
        assert_eq!(changes(&machine).len(), 1);
        assert_ne!(machine.devices(&["ip"]), ["-"]);
        ARTY.pull(&machine);
    }
    ARTY.plug(&machine, 37, 0);
    announce(&machine, "--added", "/dev/ttyUSB1");
    assert_eq!(machine.devices(&["ip"]), ["-"]);
}

#[test]
fn a_board_is_not_granted_before_udev_has_set_its_uart_up() {
    let Some(machine) = lab::empty("") else { return };
    machine.write("/run/udev/control", "");
    machine.write("/run/udev/data/c62:0", "");
    ARTY.plug(&machine, 37, 0);
    // It counts as new for some seconds, which a busy machine may have used up.
    let outcome = machine.host.devlease(&["run", "fpga", "--", "true"]).outcome();
    let age = machine.path("/dev/bus/usb/001/037").metadata().unwrap().created().unwrap().elapsed();
    if age.unwrap().as_secs() < 5 {
        assert_mentions(&outcome.fails(), &["being plugged in", "Add wait="]);
    }
    machine.write("/run/udev/data/c62:1", "");
    machine.run("fpga");
}

#[test]
fn a_board_that_is_unplugged_at_its_release_is_not_quarantined() {
    let Some(machine) = lab::empty("reset = true\nprobes = ['210319A1']") else { return };
    ARTY.plug(&machine, 37, 0);
    machine.host.devlease(&["run", "fpga", "--", "sh", "-c", &ARTY.pulling(&machine)]).ok();
    ARTY.plug(&machine, 38, 0);
    assert_eq!(machine.devices(&["state"]), ["free"]);
}

#[test]
fn power_cycle_resets_a_board_and_has_one_try_at_ending_its_quarantine() {
    let Some(machine) = lab::empty("") else { return };
    let (host, off, on) = (&machine.host, ARTY.pulling(&machine), ARTY.plugging(&machine, 40, 4));
    let jams = machine.path("/jams");
    let script = format!(
        "if [ -s {jams:?} ]; then sed -i 1d {jams:?}; echo the relay is jammed >&2; exit 1; fi\n{off}\n{on}"
    );
    machine.tool("/usr/bin/relay", &script);
    let command = format!("{} $DEVLEASE_DEVICE", machine.path("/usr/bin/relay").display());
    let board = format!("{{ serial = '210319A1', id = 'arty', power_cycle = {command:?} }}");
    machine.configure("jtag", &format!("cable = 'digilent'\nreset = true\nboards = [{board}]"));
    ARTY.plug(&machine, 37, 0);
    for (failures, tries, state) in [(0, 1, "free"), (1, 2, "free"), (1, 1, "quarantined")] {
        machine.write("/jams", "jam\n".repeat(failures));
        Way::Wrapper.run(host, "fpga", "true");
        assert_eq!(machine.calls(), vec!["relay arty"; tries]);
        assert_eq!(machine.devices(&["state"]), [state]);
    }
    machine.write("/jams", "jam\n");
    let uncordon = || host.devlease(&["uncordon", "fpga:arty"]);
    assert_mentions(&uncordon().fails(), &["stays quarantined", "jammed"]);
    assert_mentions(&uncordon().ok(), &["Power-cycled"]);
    assert_eq!(Way::Wrapper.run(host, "fpga", "stat -c %T $DEVLEASE_NODE_UART"), "5");
}

#[test]
fn a_static_device_is_reset_by_its_power_cycle_and_quarantined_if_it_stays_away() {
    let host = Host::new();
    let node = host.node("cam0");
    let back = format!("rm {node}; mknod -m666 {node} c 60 200");
    for (command, state) in [(back, "free"), (format!("rm -f {node}"), "quarantined")] {
        let device =
            format!("{{ id = 'a', nodes = [{node:?}], power_cycle = ['sh', '-c', {command:?}] }}");
        let limit = if state == "free" { "3m" } else { "1s" };
        host.configure(&format!(
            "[pools.cam]\nvendor = 'static'\nreset = true\nprogram_timeout = '{limit}'\ndevices = [{device}]"
        ));
        let seen = Way::Wrapper.run(&host, "cam", &format!("stat -c %T {node}"));
        assert_eq!(seen == "c8", state == "quarantined");
        assert_eq!(host.device("cam", "a")["state"], state);
    }
}

#[test]
fn a_container_that_is_yet_to_start_is_refused_once_its_board_has_lost_its_design() {
    let Some(machine) = lab::empty("") else { return };
    let (host, bundle) = (&machine.host, machine.workload("fpga,ip=blink"));
    ARTY.plug(&machine, 37, 0);
    let printed = host.hook("precreate").input(bundle.spec().to_string()).ok();
    let bundle = bundle.edit(|spec| *spec = serde_json::from_str(&printed).unwrap());
    ARTY.pull(&machine);
    ARTY.plug(&machine, 38, 0);
    announce(&machine, "--added", "/dev/ttyUSB1");
    assert_mentions(&host.runtime().run(&bundle).fails(), &["expired"]);
    assert_eq!(machine.run("fpga,ip=blink"), "fpga:210319A1");
    assert_eq!(changes(&machine).len(), 2);
}
