//! How AMD's container runtime reads `AMD_VISIBLE_DEVICES`, which Docker 29 sets for `--gpus` where
//! there is no CDI spec. See `parseGPUsList` and `GetAMDGPUs` in AMD's container-toolkit.

use std::path::Path;

use allocator_lib::{Device, Inventory};

pub(super) const VARIABLE: &str = "AMD_VISIBLE_DEVICES";

pub(super) fn is_runtime(program: &Path) -> bool {
    let is_it = |path: &Path| path.ends_with("amd-container-runtime");
    is_it(program) || program.canonicalize().is_ok_and(|path| is_it(&path))
}

/// The devices that `name` means: an index, a range of them, or a card's unique id in hexadecimal.
/// The indices go by PCI address, where KFD's, which are the aliases, go by the order of loading.
pub(super) fn devices<'a>(inventory: &'a Inventory, name: &str) -> Vec<&'a Device> {
    let mut devices: Vec<_> = inventory.devices.iter().collect();
    devices.sort_by_key(|device| &device.bus_id);
    let lower = name.to_ascii_lowercase();
    let digits = lower.strip_prefix("0x").or(Some(lower.as_str()).filter(|it| it.len() > 8));
    if let Some(unique) = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()) {
        let id = format!("GPU-{unique:016x}");
        devices.retain(|device| device.parent_id().unwrap_or(&device.id).as_str() == id);
        return devices;
    }
    let (first, last) = name.split_once('-').unwrap_or((name, name));
    let range = first.parse().ok().zip(last.parse().ok());
    range.and_then(|(first, last): (usize, usize)| devices.get(first..=last)).unwrap_or(&[]).into()
}
