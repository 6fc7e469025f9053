//! PCI functions, as sysfs shows them.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::sysroot::{entries, read_attribute};

/// A vendor and device id, written `10ee:5000`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct PciId {
    vendor: u16,
    device: u16,
}

fn hexadecimal(text: &str) -> Option<u16> {
    u16::from_str_radix(text.trim().to_ascii_lowercase().trim_start_matches("0x"), 16).ok()
}

impl TryFrom<String> for PciId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.split_once(':').map(|(vendor, device)| [vendor, device].map(hexadecimal)) {
            Some([Some(vendor), Some(device)]) => Ok(Self { vendor, device }),
            _ => Err(format!(
                "{text:?} is not a PCI id: write vendor:device as `lspci -n` does, such as 10ee:5000"
            )),
        }
    }
}

impl fmt::Display for PciId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:04x}", self.vendor, self.device)
    }
}

/// One function's folder in sysfs.
pub(super) struct Function {
    pub(super) dir: PathBuf,
    pub(super) address: String,
}

impl Function {
    /// The functions that `dir` links to, in the order of their addresses.
    pub(super) fn all_in(dir: &Path) -> Vec<Self> {
        let mut dirs = entries(dir, "");
        dirs.sort();
        dirs.into_iter().filter_map(|dir| Some(Self { address: last_name(&dir)?, dir })).collect()
    }

    /// Its id, if that is one of `ids`.
    pub(super) fn id_among(&self, ids: &[PciId]) -> Option<PciId> {
        let read = |name| hexadecimal(&read_attribute(self.dir.join(name)).ok()?);
        let vendor = read("vendor").filter(|vendor| ids.iter().any(|id| id.vendor == *vendor))?;
        Some(PciId { vendor, device: read("device")? }).filter(|id| ids.contains(id))
    }

    /// The number of its IOMMU group.
    pub(super) fn group(&self) -> Option<String> {
        last_name(&self.dir.join("iommu_group").read_link().ok()?)
    }

    /// Everything in its IOMMU group, itself too.
    pub(super) fn group_members(&self) -> Vec<Self> {
        Self::all_in(&self.dir.join("iommu_group/devices"))
    }

    fn driver(&self) -> Option<String> {
        last_name(&self.dir.join("driver").read_link().ok()?)
    }

    /// Whether it is bound to vfio-pci, or to a variant such as mlx5_vfio_pci.
    pub(super) fn is_on_vfio(&self) -> bool {
        self.driver()
            .is_some_and(|name| name.contains("vfio") || self.dir.join("vfio-dev").exists())
    }

    /// Whether its driver keeps the group's DMA for the kernel. Besides VFIO's own, the two named
    /// here are the PCI drivers that set `driver_managed_dma`.
    pub(super) fn spoils_its_group(&self) -> bool {
        let harmless = |name: String| name == "pci-stub" || name == "pcieport";
        !(self.driver().is_none_or(harmless) || self.is_on_vfio())
    }
}

fn last_name(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_string_lossy().into_owned())
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} is bound to {}",
            self.address,
            self.driver().as_deref().unwrap_or("no driver")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_read_as_people_copy_them() {
        for text in ["10ee:500a", " 10EE : 500A ", "0x10ee:0X500a"] {
            assert_eq!(PciId::try_from(text.to_owned()).unwrap().to_string(), "10ee:500a");
        }
        for text in ["", "10ee", "10ee:", "0000:3b:00.0", "10ee:12345", "xilinx:u250"] {
            assert!(PciId::try_from(text.to_owned()).unwrap_err().contains("lspci"), "{text:?}");
        }
    }

    #[test]
    fn fuzz_pci_id() {
        devlease_fuzz::seeds(["0x10EE: 5000"]).text(|text| {
            let Ok(id) = PciId::try_from(text.to_owned()) else { return false };
            assert_eq!(id.to_string().try_into(), Ok(id));
            true
        });
    }
}
