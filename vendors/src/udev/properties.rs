//! What `udevadm info` says of a node, also where udev doesn't run or has yet to see it.
//!
//! The database is written by systemd's sd-device/device-private.c, and the names come from its
//! udev-builtin-usb_id.c and udev-builtin-path_id.c.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use allocator_lib::host::Sysroot;

use super::Folder;
use crate::sysroot::read_attribute;

pub(super) type Properties = BTreeMap<String, String>;

/// Those of the device in `folder`, if it has a node.
pub(super) fn read(root: &Sysroot, folder: &Folder) -> Option<Properties> {
    let mut all = folder.uevent();
    let node = Path::new("/dev").join(all.get("DEVNAME")?);
    let subsystem = folder.linked("subsystem")?;
    let kind = if subsystem == "block" { 'b' } else { 'c' };
    let record = format!("/run/udev/data/{kind}{}:{}", all.get("MAJOR")?, all.get("MINOR")?);
    let record = read_attribute(root.path(record)).unwrap_or_default();
    let lines = |prefix| record.lines().filter_map(move |line| line.strip_prefix(prefix));

    let path = folder.0.strip_prefix(root.path("/sys").canonicalize().ok()?).ok()?;
    let known = [
        ("DEVNAME", node.to_string_lossy().into_owned()),
        ("DEVPATH", format!("/{}", path.display())),
        ("SUBSYSTEM", subsystem),
        ("ID_PATH", place(folder)),
        ("DEVLINKS", Vec::from_iter(lines("S:").map(|it| format!("/dev/{it}"))).join(" ")),
        ("TAGS", lines("G:").map(|tag| format!(":{tag}:")).collect::<String>().replace("::", ":")),
    ];
    let known = known.into_iter().chain(usb(folder).unwrap_or_default());
    all.extend(known.filter(|(_, value)| !value.is_empty()).map(|(name, it)| (name.into(), it)));
    all.extend(lines("E:").filter_map(|it| it.split_once('=')).map(|(a, b)| (a.into(), b.into())));
    Some(all)
}

/// What udev has recorded under `name` of hardware that has no node, such as a PCI function.
pub(crate) fn recorded(root: &Sysroot, folder: &Folder, name: &str) -> Option<String> {
    let record = format!("/run/udev/data/+{}:{}", folder.linked("subsystem")?, folder.name());
    let (record, start) = (read_attribute(root.path(record)).ok()?, format!("E:{name}="));
    record.lines().find_map(|line| line.strip_prefix(&start)).map(String::from)
}

/// The links that udev has made to a node with these properties.
pub(super) fn links(properties: &Properties) -> impl Iterator<Item = PathBuf> {
    properties.get("DEVLINKS").into_iter().flat_map(|it| it.split(' ')).map(PathBuf::from)
}

/// That of a USB device. One with odd characters counts as none.
pub(super) fn serial_number(usb: &Folder) -> Option<String> {
    let is_odd = |c: char| !c.is_ascii() || c < ' ' || c == ',';
    usb.attribute("serial").filter(|it| !it.contains(is_odd)).map(|it| plain(&it))
}

fn usb(folder: &Folder) -> Option<Vec<(&'static str, String)>> {
    let device = folder.usb_device()?;
    let (vendor_id, model_id) = (device.attribute("idVendor")?, device.attribute("idProduct")?);
    let vendor = plain(device.attribute("manufacturer").as_ref().unwrap_or(&vendor_id));
    let model = plain(device.attribute("product").as_ref().unwrap_or(&model_id));
    let serial = serial_number(&device);
    let whole = [Some(vendor.as_str()), Some(model.as_str()), serial.as_deref()];
    let whole = Vec::from_iter(whole.into_iter().flatten()).join("_");
    let interface = folder.buses().find(|(bus, _)| bus == "usb").filter(|(_, it)| *it != device);
    let interface =
        interface.map(|(_, it)| (it.attribute("bInterfaceNumber"), it.linked("driver")));
    let (number, driver) = interface.unwrap_or_default();
    Some(vec![
        ("ID_BUS", "usb".into()),
        ("ID_VENDOR_ID", vendor_id),
        ("ID_MODEL_ID", model_id),
        ("ID_VENDOR", vendor),
        ("ID_MODEL", model),
        ("ID_REVISION", device.attribute("bcdDevice").unwrap_or_default()),
        ("ID_SERIAL", whole),
        ("ID_SERIAL_SHORT", serial.unwrap_or_default()),
        ("ID_USB_INTERFACE_NUM", number.unwrap_or_default()),
        ("ID_USB_DRIVER", driver.unwrap_or_default()),
    ])
}

/// The way to a device, by the nearest device on each bus: `pci-0000:00:14.0-usb-0:2.3:1.0`.
fn place(folder: &Folder) -> String {
    let mut buses: Vec<_> = folder.buses().collect();
    buses.dedup_by(|above, below| above.0 == below.0);
    let steps = buses.iter().rev().filter_map(|(bus, device)| match bus.as_str() {
        "pci" | "platform" => Some(format!("{bus}-{}", device.name())),
        "usb" => Some(format!("usb-0:{}", device.name().split_once('-')?.1)),
        _ => None,
    });
    Vec::from_iter(steps).join("-")
}

/// A device's own words, as udev spells them.
fn plain(text: &str) -> String {
    let is_odd = |c: char| c.is_ascii() && !c.is_ascii_alphanumeric() && !"#+-.:=@_".contains(c);
    Vec::from_iter(text.split_ascii_whitespace()).join("_").replace(is_odd, "_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_udev_database() {
        let rule = [("ID_SERIAL".to_owned(), "FTDI_*|other".to_owned())];
        let rule = crate::udev::Rule::try_from(Properties::from(rule)).unwrap();
        let files = [
            ("/sys/devices/tty0/uevent", "MAJOR=188\nMINOR=0\nDEVNAME=ttyUSB0\n"),
            ("/sys/devices/tty0/serial", "FT 4/2\n"),
            ("/run/udev/data/c188:0", "S:serial/by-id/a\nG:systemd\nE:ID_SERIAL=FTDI_1\n"),
        ];
        devlease_fuzz::files(files, |root| {
            let folder = Folder::behind(&root.join("sys/devices/tty0")).unwrap();
            let _ = std::os::unix::fs::symlink("../../class/tty", folder.0.join("subsystem"));
            serial_number(&folder).inspect(|it| assert!(!it.contains([' ', '/', ','])));
            read(&Sysroot::new(root), &folder)
                .is_some_and(|all| links(&all).count() > 0 && rule.matches(&all))
        });
    }
}
