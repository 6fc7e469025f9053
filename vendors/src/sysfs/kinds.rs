//! The `sysfs` vendor, and the kinds of device whose tables come with it.

use allocator_lib::host::Sysroot;

use super::table::Keys;
use super::{build, found};
use crate::sysroot::entries;
use crate::udev::Folder;
use crate::{Detect, Kind};

/// A kind with the table of its name. Unless one of the `signs` exists, detection looks no further.
macro_rules! with_table {
    ($name:literal, $pool:literal, $signs:expr) => {{
        const TABLE: &str = include_str!(concat!("tables/", $name, ".toml"));
        Kind {
            name: $name,
            build: |settings| build($name, settings, parse(TABLE)),
            detect: Some(Detect { pool: $pool, present: |root| is_present(root, &$signs, TABLE) }),
        }
    }};
}

const INTEL_DRIVERS: [&str; 2] = ["/sys/bus/pci/drivers/i915", "/sys/bus/pci/drivers/xe"];

pub(crate) const KINDS: &[Kind] = &[
    with_table!("intel", "gpu", INTEL_DRIVERS),
    with_table!("igpu", "gpu", INTEL_DRIVERS),
    with_table!("gaudi", "gaudi", ["/sys/bus/pci/drivers/habanalabs"]),
    with_table!("npu", "npu", ["/sys/class/accel"]),
    with_table!("rdma", "rdma", ["/sys/class/infiniband_verbs"]),
    Kind { name: "sysfs", build: |it| build("sysfs", it, Keys::default()), detect: None },
];

fn parse(table: &str) -> Keys {
    toml::from_str(table).expect("a valid table")
}

fn is_present(root: &Sysroot, signs: &[&str], table: &str) -> bool {
    signs.iter().any(|sign| root.path(sign).exists()) && found::any(root, &parse(table))
}

/// Whether `kind` leaves the pool `gpu` to a card on the bus whose driver may be yet to load.
pub(crate) fn gives_way(kind: &str, root: &Sysroot) -> bool {
    let is_ahead = |function: Folder| {
        // The classes of display controllers and of accelerators.
        let is_of = |class| function.attribute("class").is_some_and(|it| it.starts_with(class));
        match function.attribute("vendor").as_deref() {
            Some("0x10de" | "0x1002") => is_of("0x03") || is_of("0x12"),
            Some("0x8086") if kind == "igpu" => {
                is_of("0x03") && !function.name().starts_with("0000:00:02.")
            }
            _ => false,
        }
    };
    matches!(kind, "intel" | "igpu")
        && entries(root.path("/sys/bus/pci/devices"), "").into_iter().map(Folder).any(is_ahead)
}
