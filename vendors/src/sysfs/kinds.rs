//! The `sysfs` vendor, and the kinds of device whose tables come with it.

use allocator_lib::host::Sysroot;

use super::table::Keys;
use super::{build, found};
use crate::sysroot::entries;
use crate::udev::Folder;
use crate::{Detect, Kind};

/// A kind with the table of its name. Unless one of the `signs` exists, detection looks no further.
macro_rules! with_table {
    ($name:literal, $pool:literal, $signs:expr, $gives_way:expr) => {{
        const TABLE: &str = include_str!(concat!("tables/", $name, ".toml"));
        Kind {
            name: $name,
            build: |settings| build($name, settings, parse(TABLE)),
            detect: Some(Detect {
                pool: $pool,
                present: |root| is_present(root, &$signs, TABLE),
                gives_way: $gives_way,
                is_sysfs_table: true,
            }),
        }
    }};
}

const INTEL_DRIVERS: [&str; 2] = ["/sys/bus/pci/drivers/i915", "/sys/bus/pci/drivers/xe"];

pub(crate) const KINDS: &[Kind] = &[
    with_table!("intel", "gpu", INTEL_DRIVERS, |root| has_card(root, is_of_another_make)),
    with_table!("igpu", "gpu", INTEL_DRIVERS, |root| has_card(root, is_discrete)),
    with_table!("gaudi", "gaudi", ["/sys/bus/pci/drivers/habanalabs"], |_| false),
    with_table!("npu", "npu", ["/sys/class/accel"], |_| false),
    with_table!("rdma", "rdma", ["/sys/class/infiniband_verbs"], |_| false),
    Kind { name: "sysfs", build: |it| build("sysfs", it, Keys::default()), detect: None },
];

fn parse(table: &str) -> Keys {
    toml::from_str(table).expect("a valid table")
}

fn is_present(root: &Sysroot, signs: &[&str], table: &str) -> bool {
    signs.iter().any(|sign| root.path(sign).exists()) && found::any(root, &parse(table))
}

/// Whether the bus has such a card, with a driver or without.
fn has_card(root: &Sysroot, is_wanted: fn(&Folder) -> bool) -> bool {
    entries(root.path("/sys/bus/pci/devices"), "").into_iter().any(|it| is_wanted(&Folder(it)))
}

const DISPLAY: &str = "0x03";
const ACCELERATOR: &str = "0x12";

fn is_of_class(function: &Folder, class: &str) -> bool {
    function.attribute("class").is_some_and(|it| it.starts_with(class))
}

/// NVIDIA's or AMD's.
fn is_of_another_make(function: &Folder) -> bool {
    matches!(function.attribute("vendor").as_deref(), Some("0x10de" | "0x1002"))
        && (is_of_class(function, DISPLAY) || is_of_class(function, ACCELERATOR))
}

fn is_discrete(function: &Folder) -> bool {
    is_of_another_make(function)
        || (function.attribute("vendor").as_deref() == Some("0x8086")
            && is_of_class(function, DISPLAY)
            && !function.name().starts_with("0000:00:02."))
}
