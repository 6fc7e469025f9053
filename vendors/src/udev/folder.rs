//! A device's folder in sysfs, and the folders of the hardware that it hangs on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use allocator_lib::host::Sysroot;

use crate::sysroot::{entries, read_attribute};

/// A folder below /sys/devices.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Folder(pub(crate) PathBuf);

impl Folder {
    /// The one that a link, such as /sys/class/tty/ttyUSB0, leads to.
    pub(crate) fn behind(link: &Path) -> Option<Self> {
        link.canonicalize().ok().map(Self)
    }

    /// The devices of a class or a bus.
    pub(crate) fn all_of(root: &Sysroot, subsystem: &str) -> Vec<Self> {
        let lists = [format!("/sys/class/{subsystem}"), format!("/sys/bus/{subsystem}/devices")];
        let links = lists.into_iter().flat_map(|list| entries(root.path(list), ""));
        links.filter_map(|link| Self::behind(&link)).collect()
    }

    pub(crate) fn name(&self) -> String {
        self.0.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// The text of one of its files, unless that is missing or empty.
    pub(crate) fn attribute(&self, file: &str) -> Option<String> {
        read_attribute(self.0.join(file)).ok().filter(|text| !text.is_empty())
    }

    /// The name of what its link `subsystem` or `driver` leads to.
    pub(crate) fn linked(&self, link: &str) -> Option<String> {
        Some(self.0.join(link).read_link().ok().map(Self)?.name())
    }

    /// The properties that the kernel gives it.
    pub(crate) fn uevent(&self) -> BTreeMap<String, String> {
        let text = self.attribute("uevent").unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// Itself and the devices above it that are on a bus, the nearest first, each with its bus.
    pub(crate) fn buses(&self) -> impl Iterator<Item = (String, Self)> {
        self.0.ancestors().take_while(|path| !path.ends_with("sys/devices")).filter_map(|path| {
            let subsystem = path.join("subsystem").read_link().ok()?;
            let is_bus = subsystem.parent()?.ends_with("bus");
            is_bus.then(|| (Self(subsystem).name(), Self(path.into())))
        })
    }

    pub(crate) fn pci_function(&self) -> Option<Self> {
        self.buses().find(|(bus, _)| bus == "pci").map(|(_, function)| function)
    }

    /// The nearest USB device, and not one of its interfaces, whose names have a colon.
    pub(crate) fn usb_device(&self) -> Option<Self> {
        self.buses().find(|(bus, it)| bus == "usb" && !it.name().contains(':')).map(|(_, it)| it)
    }
}
