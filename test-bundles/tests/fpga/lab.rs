//! A lab's boards on USB, which are plugged in and pulled out in a machine's /sys and /dev.

use std::fs;

use test_bundles::Run;

use crate::jtag;
use crate::machine::Machine;

/// A board with an FT2232.
#[derive(Clone, Copy)]
pub(crate) struct Board {
    pub(crate) serial: &'static str,
    pub(crate) port: &'static str,
}

pub(crate) const ARTY: Board = Board { serial: "210319A1", port: "1-2" };
pub(crate) const BASYS: Board = Board { serial: "210319B2", port: "1-1" };

/// A machine with nothing plugged in.
pub(crate) fn empty(keys: &str) -> Option<Machine> {
    let machine = jtag::machine(keys)?;
    for folder in ["/sys/bus/usb/devices", "/dev"] {
        fs::remove_dir_all(machine.path(folder)).unwrap();
    }
    Some(machine)
}

impl Board {
    /// The script that plugs it in at this USB `address`, with ttyUSB`tty` for its JTAG channel and
    /// the next for its UART. As in the kernel, a node's name says its minor number.
    pub(crate) fn plugging(self, machine: &Machine, address: u32, tty: u32) -> String {
        let (Self { serial, port }, root, uart) = (self, machine.path(""), tty + 1);
        format!(
            "cd {root:?}; mkdir -p dev/bus/usb/001 sys/bus/usb/devices new/{port}:1.0/ttyUSB{tty} \
                 new/{port}:1.1/ttyUSB{uart}
             mknod -m666 dev/bus/usb/001/{address:03} c 61 {address}
             for n in {tty} {uart}; do mknod -m666 dev/ttyUSB$n c 62 $n; done
             cd new; echo 0403 >idVendor; echo 6010 >idProduct; echo {serial} >serial
             echo ' 2' >bNumInterfaces; echo 1 >busnum; echo {address} >devnum
             cd ..; mv new sys/bus/usb/devices/{port}"
        )
    }

    /// The script that pulls it out. Its folder is kept aside, so that no later one has its inode.
    pub(crate) fn pulling(self, machine: &Machine) -> String {
        let (port, root) = (self.port, machine.path(""));
        format!(
            "cd {root:?}; gone=$(mktemp -dp .); mv sys/bus/usb/devices/{port} $gone
             rm dev/bus/usb/001/$(printf %03d $(cat $gone/*/devnum))
             for tty in $gone/*/*/ttyUSB*; do rm dev/${{tty##*/}}; done"
        )
    }

    pub(crate) fn plug(self, machine: &Machine, address: u32, tty: u32) {
        machine.host.shell(&format!("set -e; {}", self.plugging(machine, address, tty))).ok();
    }

    pub(crate) fn pull(self, machine: &Machine) {
        machine.host.shell(&format!("set -e; {}", self.pulling(machine))).ok();
    }
}
