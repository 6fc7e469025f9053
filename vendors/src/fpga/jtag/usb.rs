//! Lists the USB devices in sysfs, without opening any.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::fpga::sysfs;
use crate::sysroot::entries;
use allocator_lib::NodeNumber;
use allocator_lib::host::Sysroot;

/// The name of a board's main serial port.
const UART: &str = "uart";

/// The longest that the kernel and udev take to set a probe up.
const ARRIVAL: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Probe {
    dir: PathBuf,
    /// Where it is plugged in, such as `1-1.4`.
    pub(super) port: String,
    /// Its vendor and product, such as `0403:6010`.
    pub(super) usb_id: String,
    /// Its serial number, with `_` for whatever a device id can't have.
    pub(super) serial: Option<String>,
    /// Its bus and its number there, which changes whenever it is plugged in. They have no leading
    /// zeros, which older versions of openFPGALoader would take for octal.
    pub(super) address: String,
}

pub(super) fn all(root: &Sysroot) -> Vec<Probe> {
    let probe = |dir: PathBuf| {
        let value = |name| sysfs::value(dir.join(name));
        let number = |name| sysfs::number(dir.join(name));
        Some(Probe {
            port: sysfs::name(&dir),
            usb_id: format!("{}:{}", value("idVendor")?, value("idProduct")?),
            serial: value("serial").as_deref().map(plain),
            address: format!("{}:{}", number("busnum")?, number("devnum")?),
            dir,
        })
    };
    entries(root.path("/sys/bus/usb/devices"), "").into_iter().filter_map(probe).collect()
}

pub(super) fn plain(serial: &str) -> String {
    serial.trim().replace(|c: char| !c.is_ascii_graphic() || ",;/".contains(c), "_")
}

impl Probe {
    /// Whether `name` is its serial number or its port.
    pub(super) fn is(&self, name: &str) -> bool {
        self.port == name || self.serial.as_ref().is_some_and(|s| s.eq_ignore_ascii_case(name))
    }

    pub(super) fn product(&self) -> Option<String> {
        sysfs::value(self.dir.join("product"))
    }

    /// Its own node, where libusb looks for it.
    pub(super) fn node(&self, root: &Sysroot) -> PathBuf {
        let (bus, number) = self.address.split_once(':').unwrap_or_default();
        root.path(format!("/dev/bus/usb/{bus:0>3}/{number:0>3}"))
    }

    /// A text that changes whenever it is plugged in. An address comes round again, but sysfs never
    /// gives a folder the inode of an earlier one.
    pub(super) fn connection(&self) -> String {
        format!("{} {}", self.address, self.dir.metadata().map_or(0, |folder| folder.ino()))
    }

    /// Its serial ports, by their names: `uart` for the first that is not the JTAG channel of this
    /// `cable`, and for the others `serial` and the number of their USB interface.
    pub(super) fn terminals(&self, root: &Sysroot, cable: &str) -> Vec<(String, PathBuf)> {
        let jtag = self.has_channels().then_some(if cable.ends_with("_b") { "1" } else { "0" });
        let (mut terminals, mut uart) = (Vec::new(), Some(UART.to_owned()));
        for interface in entries(&self.dir, &format!("{}:", self.port)) {
            let name = sysfs::name(&interface);
            let number = name.rsplit('.').next().unwrap_or_default();
            let found = [entries(&interface, "ttyUSB"), entries(interface.join("tty"), "ttyACM")];
            let nodes = found.iter().flatten().map(|it| root.path("/dev").join(sysfs::name(it)));
            for node in nodes.filter(|node| node.exists()) {
                let name = uart.take_if(|_| jtag != Some(number));
                terminals.push((name.unwrap_or_else(|| format!("serial{number}")), node));
            }
        }
        terminals
    }

    /// Whether it has only just been plugged in, and its `terminals` still lack their driver, or the
    /// group and mode that udev gives them.
    pub(super) fn is_arriving(&self, root: &Sysroot, terminals: &[(String, PathBuf)]) -> bool {
        let made = || self.node(root).metadata().and_then(|node| node.created()).ok();
        let is_set_up = |(_, node): &(String, PathBuf)| {
            let entry = |it: NodeNumber| format!("/run/udev/data/c{}:{}", it.major, it.minor);
            NodeNumber::of(node).is_ok_and(|number| root.path(entry(number)).exists())
        };
        let lacks_uart = self.has_channels() && terminals.iter().all(|(name, _)| name != UART);
        root.path("/run/udev/control").exists()
            && made().and_then(|time| time.elapsed().ok()).is_some_and(|age| age < ARRIVAL)
            && (lacks_uart || !terminals.iter().all(is_set_up))
    }

    /// Whether it is one of FTDI's chips with several channels, each of which looks like a serial port.
    fn has_channels(&self) -> bool {
        self.is_ftdi() && sysfs::number(self.dir.join("bNumInterfaces")).is_some_and(|it| it > 1)
    }

    /// FTDI's chips also come under Olimex's and Numato's ids.
    fn is_ftdi(&self) -> bool {
        ["0403:", "15ba:", "2a19:"].iter().any(|id| self.usb_id.starts_with(id))
    }

    /// Whether openFPGALoader can pick it by its address. It can for FTDI's chips, and for the CH347.
    /// Its other drivers take the first they find.
    pub(super) fn addressable(&self) -> bool {
        self.is_ftdi() || self.usb_id == "1a86:55dd"
    }
}
