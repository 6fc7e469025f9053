//! Where a device sits in the PCI tree.

use std::fs;
use std::path::Path;

use crate::model::Device;

/// Fills in the device's `pci_path` and, unless it is set, its `numa_node`, from the sysfs under
/// `root`. A device that sysfs doesn't list by its `bus_id` is left as it is.
pub fn locate(root: &Path, device: &mut Device) {
    let Some(address) = device.bus_id.as_deref().and_then(sysfs_address) else { return };
    let entry = root.join("sys/bus/pci/devices").join(address);
    if let Ok(target) = fs::read_link(&entry) {
        let steps = target.iter().filter_map(|step| step.to_str());
        device.pci_path = steps.skip_while(|step| !is_root(step)).map(str::to_owned).collect();
    }
    if device.numa_node.is_none() {
        // The kernel says -1 where it doesn't know.
        let text = fs::read_to_string(entry.join("numa_node"));
        device.numa_node = text.ok().and_then(|text| text.trim().parse().ok());
    }
}

/// nvidia-smi writes `00000000:3B:00.0` and aocl `3b:00.00` for sysfs's `0000:3b:00.0`.
fn sysfs_address(bus_id: &str) -> Option<String> {
    let numbers = bus_id.trim().split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok());
    let (domain, bus, slot, function) = match numbers.collect::<Option<Vec<_>>>()?[..] {
        [domain, bus, slot, function] => (domain, bus, slot, function),
        [bus, slot, function] => (0, bus, slot, function),
        _ => return None,
    };
    Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"))
}

/// `pci0000:3a`, but not a platform device above it, such as `pcie@14100000`.
fn is_root(step: &str) -> bool {
    let numbers = step.strip_prefix("pci").and_then(|rest| rest.split_once(':'));
    numbers.is_some_and(|(domain, _)| u32::from_str_radix(domain, 16).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_pci_address() {
        devlease_fuzz::seeds(["00000000:3B:00.0", "3b:00.1"]).text(|text| {
            is_root(text);
            let Some(address) = sysfs_address(text) else { return false };
            assert_eq!(sysfs_address(&address), Some(address));
            true
        });
    }
}
