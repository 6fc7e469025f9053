//! The driver's libraries, programs and other files, and where a container gets them.
//!
//! The places are those of the toolkit's pkg/nvcdi and internal/discover.

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::capabilities::Capabilities;
use super::elf;
use super::places::Places;
use crate::sysroot::entries;
use allocator_lib::host::Sysroot;

const PROGRAMS: [(&str, Capabilities); 8] = [
    ("nvidia-smi", Capabilities::UTILITY),
    ("nvidia-debugdump", Capabilities::UTILITY),
    ("nvidia-persistenced", Capabilities::UTILITY),
    ("nvidia-imex", Capabilities::UTILITY),
    ("nvidia-imex-ctl", Capabilities::UTILITY),
    ("nvidia-cuda-mps-control", Capabilities::COMPUTE),
    ("nvidia-cuda-mps-server", Capabilities::COMPUTE),
    ("nvidia-xconfig", Capabilities::GRAPHICS),
];

/// Libraries that have versions of their own: the compiler for older GPUs, and EGL's platforms.
const OWN_VERSIONS: [&str; 2] = ["libnvidia-nvvm70.so.", "libnvidia-egl-"];

/// Other paths that programs open a library by, from its folder.
const ALIASES: [(&str, &str); 5] = [
    ("libcuda.so.", "libcuda.so"),
    ("libnvidia-opticalflow.so.", "libnvidia-opticalflow.so"),
    ("libnvidia-vulkan-producer.so.", "libnvidia-vulkan-producer.so"),
    ("libGLX_nvidia.so.", "libGLX_indirect.so.0"),
    ("libnvidia-allocator.so.", "gbm/nvidia-drm_gbm.so"),
];

/// What leads the OpenCL, Vulkan and EGL loaders and X to the libraries, and OptiX's data. The host may
/// have each in any of `CONFIG_DIRS`.
const CONFIGS: [&str; 14] = [
    "/etc/OpenCL/vendors/nvidia.icd",
    "/etc/vulkan/icd.d/nvidia_icd.json",
    "/etc/vulkan/icd.d/nvidia_icd.ARCH.json",
    "/etc/vulkan/icd.d/nvidia_layers.json",
    "/etc/vulkan/implicit_layer.d/nvidia_layers.json",
    "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
    "/usr/share/egl/egl_external_platform.d/09_nvidia_wayland2.json",
    "/usr/share/egl/egl_external_platform.d/10_nvidia_wayland.json",
    "/usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json",
    "/usr/share/egl/egl_external_platform.d/20_nvidia_xcb.json",
    "/usr/share/egl/egl_external_platform.d/20_nvidia_xlib.json",
    "/usr/share/nvidia/nvoptix.bin",
    "/usr/share/X11/xorg.conf.d/10-nvidia.conf",
    "/usr/share/X11/xorg.conf.d/nvidia-drm-outputclass.conf",
];
const CONFIG_DIRS: [&str; 3] = ["/etc", "/usr/local/share", "/usr/share"];

/// Where X's modules are, below a folder of libraries.
const X_DIRS: [&str; 5] = [
    "nvidia/xorg",
    "xorg/modules/drivers",
    "xorg/modules/extensions",
    "xorg/modules/updates/drivers",
    "xorg/modules/updates/extensions",
];

const SOCKETS: [&str; 2] = ["/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket"];
const MPS_DIR: &str = "/tmp/nvidia-mps";

/// The host's files that belong to the loaded module.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Driver {
    pub(super) files: Vec<DriverFile>,
}

/// A file or folder, and the paths that a container has it by.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct DriverFile {
    pub(super) host: PathBuf,
    pub(super) inside: Option<PathBuf>,
    /// Links to that.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) links: Vec<PathBuf>,
    /// The names that a library is loaded by.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) names: Vec<String>,
    /// The capabilities that need it.
    pub(super) serves: Capabilities,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_32_bit: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_writable: bool,
}

impl DriverFile {
    pub(super) fn new(host: PathBuf, inside: impl Into<PathBuf>, serves: Capabilities) -> Self {
        Self { host, inside: Some(inside.into()), serves, ..Self::default() }
    }

    /// The library at `host`, at the same path, and with the links that ldconfig and its package make.
    pub(super) fn library(root: &Sysroot, host: &Path) -> Option<Self> {
        let name = host.file_name()?.to_str()?;
        // Opening a FIFO would wait for a writer.
        let file = File::open(Some(host).filter(|path| path.is_file())?).ok()?;
        let elf::Library { soname, is_32_bit } = elf::library(file, name)?;
        let short = soname.find(".so.").map(|at| soname[..at + 3].to_owned());
        let short = short.filter(|short| host.with_file_name(short).is_symlink());
        let alias = ALIASES.iter().find(|(start, _)| name.starts_with(start));
        let names = [Some(soname), short, alias.map(|(_, alias)| (*alias).to_owned())];
        let mut names = Vec::from_iter(BTreeSet::from_iter(names.into_iter().flatten()));
        let (host, serves) = (host.to_owned(), Capabilities::of_library(name));
        let inside = root.host_path(&host);
        let links = names.iter().map(|name| inside.with_file_name(name)).collect();
        names.retain(|name| !name.contains('/'));
        // One host's folder for 32-bit libraries is another image's for 64-bit ones.
        let inside = (!is_32_bit).then_some(inside);
        Some(Self { host, inside, links, names, serves, is_32_bit, is_writable: false })
    }
}

impl Driver {
    pub(super) fn find(places: &Places, version: &str) -> Self {
        let (root, dirs) = (&places.root, places.library_dirs());
        let mut files = libraries(root, &dirs, version);
        files.extend(x_modules(root, &dirs, version));
        for (name, serves) in PROGRAMS {
            let inside = Path::new("/usr/bin").join(name);
            files.extend(places.tool(name).map(|path| DriverFile::new(path, inside, serves)));
        }
        for inside in CONFIGS.map(|path| path.replace("ARCH", ARCH)) {
            let rest = inside.trim_start_matches("/etc/").trim_start_matches("/usr/share/");
            let found =
                CONFIG_DIRS.iter().map(|dir| root.path(dir).join(rest)).find(|it| it.is_file());
            let is_opencl = rest.starts_with("OpenCL");
            let serves = if is_opencl { Capabilities::COMPUTE } else { Capabilities::GRAPHICS };
            files.extend(found.map(|path| DriverFile::new(path, &inside, serves)));
        }
        let folder = Path::new("nvidia").join(version);
        for path in places.firmware_dirs().iter().flat_map(|dir| entries(dir.join(&folder), "gsp"))
        {
            let inside = Path::new("/lib/firmware").join(&folder);
            let inside = inside.join(path.file_name().unwrap_or_default());
            files.push(DriverFile::new(path, inside, Capabilities::ANY));
        }
        Self { files }
    }

    /// Fails unless CUDA and nvidia-smi have their libraries.
    pub(super) fn check(&self, version: &str) -> Result<()> {
        for name in ["libcuda.so", "libnvidia-ml.so"] {
            let soname = format!("{name}.1");
            ensure!(
                self.files.iter().any(|file| !file.is_32_bit && file.names.contains(&soname)),
                "the host has no {name}.{version} to match its kernel module: install it, reboot if \
                 the driver was upgraded, or name its folder in driver_dirs"
            );
        }
        Ok(())
    }

    /// Adds the ways to the daemons that run now.
    pub(super) fn with_daemons(mut self, root: &Sysroot) -> Self {
        for socket in SOCKETS.into_iter().filter(|socket| root.path(socket).exists()) {
            self.files.push(DriverFile::new(root.path(socket), socket, Capabilities::UTILITY));
        }
        // Anyone can put a link there, or a folder to swap for one.
        let mps = root.path(MPS_DIR);
        if mps.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == 0) {
            let folder = DriverFile::new(mps, MPS_DIR, Capabilities::COMPUTE);
            self.files.push(DriverFile { is_writable: true, ..folder });
        }
        self
    }
}

/// The first library of each name and word size.
fn libraries(root: &Sysroot, dirs: &[PathBuf], version: &str) -> Vec<DriverFile> {
    let suffix = format!(".so.{version}");
    let is_ours = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let has_own_version = OWN_VERSIONS.iter().any(|start| name.starts_with(start));
        // Debian keeps X's module among the libraries.
        (name.ends_with(&suffix) && !name.starts_with("libglx"))
            || (has_own_version && !path.is_symlink())
    };
    let paths = dirs.iter().flat_map(|dir| entries(dir, "lib")).filter(is_ours);
    let mut seen = BTreeSet::new();
    let files = paths.filter_map(|path| DriverFile::library(root, &path));
    let is_first = |file: &DriverFile| {
        let new = file.names.iter().filter(|name| seen.insert(((*name).clone(), file.is_32_bit)));
        new.count() > 0
    };
    files.filter(is_first).collect()
}

fn x_modules(root: &Sysroot, library_dirs: &[PathBuf], version: &str) -> Vec<DriverFile> {
    let below = library_dirs.iter().flat_map(|dir| X_DIRS.map(|below| dir.join(below)));
    let dirs: Vec<_> = below.chain(library_dirs.iter().cloned()).collect();
    let module = |name: String| {
        let host = dirs.iter().map(|dir| dir.join(&name)).find(|path| path.is_file())?;
        let inside = root.host_path(&host);
        let link = name.strip_suffix(&format!(".{version}")).map(|it| inside.with_file_name(it));
        let file = DriverFile::new(host, inside, Capabilities::GRAPHICS);
        Some(DriverFile { links: Vec::from_iter(link), ..file })
    };
    let names = ["nvidia_drv.so".into(), format!("libglxserver_nvidia.so.{version}")];
    names.into_iter().filter_map(module).collect()
}
