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

pub use gpu::nvidia::supply;
pub use kind::{Detect, Kind};

impl Kind {
    /// Every kind, in the order in which they are detected.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        [gpu::KINDS, fpga::KINDS, sysfs::KINDS, generic::KINDS, vfio::KINDS, plugin::KINDS]
            .into_iter()
            .flatten()
    }
}
