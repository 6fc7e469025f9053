//! The vendors of devlease: one module for each kind of device, and the plugin client.

pub mod cdi;
mod fpga;
mod generic;
mod gpu;
mod kind;
mod pci;
pub mod plugin;
mod sysfs;
mod sysroot;
mod udev;
mod vfio;

use allocator_lib::host::Sysroot;

pub use gpu::nvidia::{imex, supply};
pub use kind::{Detect, Kind};

impl Kind {
    /// Every kind, in the order in which they are detected.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        [gpu::KINDS, fpga::KINDS, sysfs::KINDS, generic::KINDS, vfio::KINDS, plugin::KINDS]
            .into_iter()
            .flatten()
    }

    /// Whether it leaves its [`Detect::pool`] to other hardware, whose driver may be yet to load.
    pub fn gives_way(&self, root: &Sysroot) -> bool {
        sysfs::gives_way(self.name, root)
    }

    /// Whether it is the `sysfs` vendor with a table, and so has that one's keys.
    pub fn is_sysfs_table(&self) -> bool {
        self.detect.is_some() && sysfs::KINDS.iter().any(|kind| kind.name == self.name)
    }
}
