//! The folders in which hosts keep the driver.

use std::env::consts::ARCH;
use std::path::PathBuf;

use crate::sysroot::{entries, read_attribute};
use allocator_lib::host::{Sysroot, tool};

/// Those after Debian's own. The last three are for 32-bit libraries.
const LIBRARY_DIRS: [&str; 7] = [
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/nvidia/lib64",
    "/run/opengl-driver/lib",
    "/usr/lib/i386-linux-gnu",
    "/usr/lib32",
    "/run/opengl-driver-32/lib",
];

/// Where the host keeps the driver.
pub(super) struct Places {
    pub(super) root: Sysroot,
    /// The operator's folders, which are searched first.
    pub(super) dirs: Vec<PathBuf>,
    /// The operator's nvidia-smi, or its folder.
    pub(super) smi: Option<PathBuf>,
}

impl Places {
    pub(super) fn tool(&self, name: &str) -> Option<PathBuf> {
        if let Some(named) = self.smi.as_ref().filter(|_| name == "nvidia-smi") {
            return [named.clone(), named.join(name)].into_iter().find(|path| path.is_file());
        }
        let usual = tool::PATH.split(':').chain(["/usr/local/nvidia/bin"]);
        let dirs = self.dirs.iter().cloned().chain(usual.map(|dir| self.root.path(dir)));
        dirs.map(|dir| dir.join(name)).find(|path| path.is_file())
    }

    pub(super) fn library_dirs(&self) -> Vec<PathBuf> {
        let multiarch = format!("/usr/lib/{ARCH}-linux-gnu");
        let usual = [multiarch.as_str()].into_iter().chain(LIBRARY_DIRS);
        let mut dirs = self.dirs.clone();
        for dir in usual.map(|dir| self.root.path(dir)) {
            // Debian keeps each series of the driver in a folder of its own.
            let series = entries(dir.join("nvidia"), "");
            dirs.extend([dir.join("nvidia"), dir.join("vdpau"), dir].into_iter().chain(series));
        }
        dirs
    }

    /// The kernel's search path for firmware.
    pub(super) fn firmware_dirs(&self) -> Vec<PathBuf> {
        let read = |file| read_attribute(self.root.path(file)).unwrap_or_default();
        let (custom, release) = (
            read("/sys/module/firmware_class/parameters/path"),
            read("/proc/sys/kernel/osrelease"),
        );
        let usual = ["/lib/firmware/updates", "/lib/firmware"];
        let usual = usual.into_iter().flat_map(|dir| [format!("{dir}/{release}"), dir.to_owned()]);
        let dirs = Some(custom).filter(|dir| !dir.is_empty()).into_iter().chain(usual);
        dirs.map(|dir| self.root.path(dir)).collect()
    }
}
