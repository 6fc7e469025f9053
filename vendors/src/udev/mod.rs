//! Finds hardware by udev's properties, and knows it again when it is plugged in again.

mod folder;
pub(crate) mod names;
mod properties;
mod rule;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use allocator_lib::host::Sysroot;
use allocator_lib::{Device, DeviceId};
use anyhow::Result;

pub(crate) use self::folder::Folder;
pub(crate) use self::properties::recorded;
pub(crate) use self::rule::{Patterns, Rule};
use crate::sysroot::{entries, sort_naturally};

/// What is plugged in as one piece, with those of its nodes that match a rule.
pub(crate) struct Hardware {
    /// Its name on its bus: a USB port such as `1-2.3`, or a PCI address.
    pub(crate) place: String,
    pub(crate) nodes: Vec<PathBuf>,
    /// The inode of its folder in sysfs, which is new whenever it is plugged in.
    connection: String,
    serial_number: Option<String>,
    model: Option<String>,
    bus_id: Option<String>,
}

/// All that matches `rule` now, in the order of its places.
pub(crate) fn find(root: &Sysroot, rule: &Rule) -> Vec<Hardware> {
    let folders: Vec<Folder> = match rule.subsystems() {
        Some(names) => names.iter().flat_map(|name| Folder::all_of(root, name)).collect(),
        None => (["/sys/dev/char", "/sys/dev/block"].into_iter())
            .flat_map(|list| entries(root.path(list), ""))
            .filter_map(|link| Folder::behind(&link))
            .collect(),
    };
    let mut found = BTreeMap::<Folder, (Hardware, Vec<PathBuf>)>::new();
    for folder in folders {
        let Some(all) = properties::read(root, &folder).filter(|it| rule.matches(it)) else {
            continue;
        };
        // The database can lag behind the kernel, so a USB device is asked itself.
        let (whole, serial_number) = match folder.usb_device() {
            Some(usb) => (usb.clone(), properties::serial_number(&usb)),
            None => (
                folder.buses().next().map_or(folder.clone(), |(_, device)| device),
                all.get("ID_SERIAL_SHORT").cloned(),
            ),
        };
        let hardware = Hardware {
            place: whole.name(),
            nodes: Vec::new(),
            connection: whole.0.metadata().map_or(0, |folder| folder.ino()).to_string(),
            serial_number,
            model: all.get("ID_MODEL").map(|model| model.replace('_', " ")),
            bus_id: folder.pci_function().map(|function| function.name()),
        };
        let (hardware, folders) = found.entry(whole).or_insert((hardware, Vec::new()));
        hardware.nodes.push(root.path(&all["DEVNAME"]));
        folders.push(folder.0);
    }
    found.into_values().map(|(hardware, folders)| hardware.in_order_of(folders)).collect()
}

impl Hardware {
    /// The kernel gives each interface the lowest free number, so only the `folders` keep their order.
    fn in_order_of(mut self, mut folders: Vec<PathBuf>) -> Self {
        let mut nodes: BTreeMap<_, _> = folders.iter().cloned().zip(self.nodes).collect();
        sort_naturally(&mut folders);
        self.nodes = folders.iter().filter_map(|folder| nodes.remove(folder)).collect();
        self
    }

    /// Its serial number, unless another of `all` could go by that too, and else its place.
    pub(crate) fn id(&self, all: &[Self]) -> Result<DeviceId> {
        let same = all.iter().filter(|other| {
            other.serial_number == self.serial_number
                || self.serial_number.as_ref() == Some(&other.place)
        });
        let serial_number = self.serial_number.as_ref().filter(|_| same.count() == 1);
        Ok(serial_number.and_then(|it| it.parse().ok()).map_or_else(|| self.place.parse(), Ok)?)
    }

    /// Gives `device` its nodes, and what the configuration has not said of it.
    pub(crate) fn describe(&self, device: &mut Device) {
        device.nodes.extend(self.nodes.iter().cloned());
        device.aliases.extend((device.id.as_str() != self.place).then(|| self.place.clone()));
        device.model = device.model.take().or_else(|| self.model.clone());
        device.bus_id = device.bus_id.take().or_else(|| self.bus_id.clone());
        device.names = names::lasting(&device.nodes);
        device.connection = Some(self.connection.clone());
    }
}

/// Whether `device` was found by its properties.
pub(crate) fn has_found(device: &Device) -> bool {
    device.connection.is_some()
}
