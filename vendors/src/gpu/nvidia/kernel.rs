//! What the kernel module tells in /proc, and the nodes that it leaves for others to make.
//!
//! The files come from kernel-open/nvidia/nv-procfs.c in NVIDIA/open-gpu-kernel-modules, and the
//! nodes' numbers and modes follow NVIDIA/nvidia-modprobe.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use allocator_lib::{Call, NodeNumber};
use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;

use super::places::Places;
use crate::gpu::field;
use crate::sysroot::{entries, read_attribute};
use allocator_lib::host::Sysroot;
use allocator_lib::host::tool::Tool;

pub(super) const VERSION: &str = "/proc/driver/nvidia/version";
const GPUS: &str = "/proc/driver/nvidia/gpus";
pub(super) const MIG_MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";
const PARAMS: &str = "/proc/driver/nvidia/params";
const CAPABILITIES: &str = "/proc/driver/nvidia/capabilities";

/// The module that CUDA needs, and the start of its nodes' names.
pub(super) const UVM: &str = "nvidia-uvm";
const CAPS: &str = "nvidia-caps";

/// The bit of a GPU instance's folder that marks it as made by devlease.
pub(super) const STICKY: u32 = 0o1000;

const MAJOR: u32 = 195;
const CONTROL_MINOR: u32 = 255;

pub(super) struct Kernel(pub(super) Sysroot);

impl Kernel {
    /// The version of the loaded module, which the libraries must match exactly.
    pub(super) fn version(&self) -> Result<String> {
        let text = read_attribute(self.0.path(VERSION))
            .context("NVIDIA's driver is not loaded: install it, or run `modprobe nvidia`")?;
        let is_version =
            |w: &&str| w.contains('.') && w.split('.').all(|n| n.parse::<u32>().is_ok());
        let version = text.split_whitespace().find(is_version);
        Ok(version.with_context(|| format!("{VERSION} has no version in it"))?.to_owned())
    }

    /// The version, the names of the cards and MIG instances, and the instances' major. It reads no
    /// card's `information`, which would wake a sleeping GPU.
    pub(super) fn fingerprint(&self) -> Option<String> {
        let gpus = entries(self.0.path(CAPABILITIES), "gpu");
        let gpu_instances = gpus.iter().flat_map(|gpu| entries(gpu.join("mig"), "gi"));
        let with_parts = |dir: PathBuf| {
            let own = dir.join(if is_marked(&dir) { "ours" } else { "" });
            entries(dir, "ci").into_iter().chain([own])
        };
        let instances: Vec<_> = gpu_instances.flat_map(with_parts).collect();
        let major = instances.first().and_then(|_| self.major(CAPS).ok());
        let all: Vec<_> = entries(self.0.path(GPUS), "").into_iter().chain(instances).collect();
        Some(format!("{} {all:?} {major:?}", self.version().ok()?))
    }

    /// The PCI address and the `information` of each `wanted` card of the module, dead ones too.
    pub(super) fn cards(&self, wanted: impl Fn(&str) -> bool) -> Vec<(String, String)> {
        let card = |dir: PathBuf| {
            let address = dir.file_name()?.to_str().filter(|address| wanted(address))?;
            Some((address.to_owned(), read_attribute(dir.join("information")).unwrap_or_default()))
        };
        entries(self.0.path(GPUS), "").into_iter().filter_map(card).collect()
    }

    pub(super) fn card_node(&self, minor: u32) -> Result<PathBuf> {
        self.node(&format!("nvidia{minor}"), minor)
    }

    /// The folder that has one for each GPU instance of a card.
    pub(super) fn instances_folder(&self, card_minor: u32) -> PathBuf {
        self.0.path(format!("{CAPABILITIES}/gpu{card_minor}/mig"))
    }

    /// The node that grants a MIG capability of a card, such as `gi2` or `gi2/ci0`.
    pub(super) fn capability_node(&self, card_minor: u32, capability: &str) -> Result<PathBuf> {
        let name = format!("gpu{card_minor}/{capability}/access");
        let minors = read_attribute(self.0.path(MIG_MINORS))?;
        let minor = field(&minors, &name, ' ').and_then(|minor| minor.parse().ok());
        let minor: u32 = minor.with_context(|| format!("the driver has no capability {name}"))?;
        let rules = format!("{CAPABILITIES}/gpu{card_minor}/mig/{capability}/access");
        self.dynamic_node(&format!("nvidia-caps/nvidia-cap{minor}"), Some(&rules), CAPS, minor)
    }

    /// The nodes that every holder needs. After a boot, nothing has made those of nvidia-uvm until
    /// a CUDA program has run on the host.
    pub(super) fn control_nodes(&self, places: &Places, call: &Call) -> Result<Vec<PathBuf>> {
        let mut nodes = vec![self.node("nvidiactl", CONTROL_MINOR)?];
        for (minor, name) in (0..).zip([UVM, "nvidia-uvm-tools"]) {
            match self.uvm_node(name, minor, places, call) {
                Ok(node) => nodes.push(node),
                Err(error) => {
                    log::warn!("CUDA may not work: {error:#}");
                    break;
                }
            }
        }
        nodes.extend(Some(self.0.path("/dev/nvidia-modeset")).filter(|node| node.exists()));
        Ok(nodes)
    }

    pub(super) fn has_uvm(&self) -> bool {
        self.major(UVM).is_ok() || (self.is_sandbox() && self.0.path("/dev").join(UVM).exists())
    }

    /// Whether it is sure that nobody computes on any card. Each CUDA or OpenCL process has
    /// nvidia-uvm open, which counts as a reference to that module. Monitors, display servers and
    /// the persistence daemon do without it.
    pub(super) fn is_cuda_idle(&self) -> bool {
        let references = |name| read_attribute(self.0.path(format!("/sys/module/{name}/refcnt")));
        match references("nvidia_uvm") {
            Ok(count) => count == "0",
            // A sandbox may show no module at all.
            Err(_) => references("nvidia").is_ok() && !self.has_uvm(),
        }
    }

    fn uvm_node(&self, name: &str, minor: u32, places: &Places, call: &Call) -> Result<PathBuf> {
        let node = || self.dynamic_node(name, None, UVM, minor);
        node().or_else(|error| {
            // NVIDIA's program is setuid, so it also makes the nodes for a rootless engine.
            let theirs = places.tool("nvidia-modprobe");
            let theirs = theirs.map(|program| Tool::new(program).args(["-u", "-c", "0"]));
            let loader = theirs.or_else(|| Some(Tool::new(places.tool("modprobe")?).arg(UVM)));
            loader.ok_or_else(|| anyhow!("{error:#}, and there is no modprobe"))?.run(call)?;
            node()
        })
    }

    /// A node of a `driver` that gets its major when it is loaded. Nodes outlast their module, and
    /// their major may be another driver's by now.
    fn dynamic_node(
        &self,
        name: &str,
        rules: Option<&str>,
        driver: &str,
        minor: u32,
    ) -> Result<PathBuf> {
        let path = self.0.path("/dev").join(name);
        let found = NodeNumber::of(&path).ok();
        let major = match self.major(driver) {
            Err(_) if found.is_some() && self.is_sandbox() => return Ok(path),
            major => major.with_context(|| format!("{} can't be used", path.display()))?,
        };
        if found != Some(NodeNumber { block: false, major, minor }) {
            let fault =
                if found.is_some() { "is left from an earlier driver" } else { "is missing" };
            self.make(name, rules, major, minor)
                .with_context(|| format!("{} {fault}, and can't be made", path.display()))?;
            let old_link = found.map(|old| self.link(old.major, old.minor));
            let is_ours = |link: &PathBuf| link.read_link().is_ok_and(|to| to.ends_with(name));
            let _ = old_link.filter(is_ours).map(fs::remove_file);
        }
        Ok(path)
    }

    /// Whether /proc/devices lacks even the loaded driver, and so says nothing of its other parts.
    fn is_sandbox(&self) -> bool {
        ["nvidia", "nvidia-frontend"].iter().all(|name| self.major(name).is_err())
    }

    fn major(&self, driver: &str) -> Result<u32> {
        let devices = read_attribute(self.0.path("/proc/devices"))?;
        let mut lines = devices.lines().filter_map(|line| line.trim().split_once(' '));
        let major = lines.find(|(_, name)| *name == driver).and_then(|(n, _)| n.parse().ok());
        major.with_context(|| format!("/proc/devices has no {driver}"))
    }

    /// The node `name` in /dev, which has the driver's fixed major. It is made if it is missing.
    fn node(&self, name: &str, minor: u32) -> Result<PathBuf> {
        let path = self.0.path("/dev").join(name);
        if !path.exists() {
            self.make(name, Some(PARAMS), MAJOR, minor)
                .with_context(|| format!("{} is missing, and can't be made", path.display()))?;
        }
        Ok(path)
    }

    /// Makes or replaces a node, with the owner and mode in the driver's file `rules`.
    fn make(&self, name: &str, rules: Option<&str>, major: u32, minor: u32) -> Result<()> {
        let rules = rules.and_then(|file| read_attribute(self.0.path(file)).ok());
        make_node(&self.0.path("/dev").join(name), major, minor, &rules.unwrap_or_default())?;
        // Without this link, systemd takes the node away from a container when it reloads.
        let _ = symlink(Path::new("..").join(name), self.link(major, minor));
        Ok(())
    }

    fn link(&self, major: u32, minor: u32) -> PathBuf {
        self.0.path(format!("/dev/char/{major}:{minor}"))
    }
}

pub(super) fn is_marked(gpu_instance: &Path) -> bool {
    gpu_instance.metadata().is_ok_and(|folder| folder.permissions().mode() & STICKY != 0)
}

fn make_node(path: &Path, major: u32, minor: u32, rules: &str) -> Result<()> {
    let rule = |key| field(rules, key, ':').and_then(|value| value.parse::<u32>().ok());
    ensure!(
        rule("ModifyDeviceFiles").or(rule("DeviceFileModify")) != Some(0),
        "the driver is set to leave that to the administrator"
    );
    path.parent().map(fs::create_dir_all).transpose()?;
    // Another start may be doing the same, and neither must see the node with the wrong mode.
    let unfinished = path.with_extension(std::process::id().to_string());
    match mknodat(CWD, &unfinished, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))
    {
        Ok(()) | Err(Errno::EXIST) => {}
        Err(error) => return Err(error.into()),
    }
    chown(&unfinished, rule("DeviceFileUID"), rule("DeviceFileGID"))?;
    fs::set_permissions(
        &unfinished,
        Permissions::from_mode(rule("DeviceFileMode").unwrap_or(0o666)),
    )?;
    Ok(fs::rename(&unfinished, path)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_nvidia_proc_files() {
        let files = [
            (VERSION, "NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15  Thu\n"),
            (
                "/proc/driver/nvidia/gpus/0000:3b:00.0/information",
                "Model: H100\nGPU UUID: GPU-a\nDevice Minor: 0\nGPU Excluded: No\n",
            ),
            ("/proc/devices", "Character devices:\n195 nvidia\n509 nvidia-uvm\n"),
        ];
        devlease_fuzz::files(files, |root| {
            let kernel = Kernel(Sysroot::new(root));
            let cards = crate::gpu::nvidia::cards::listed(&kernel, |_| true);
            kernel.fingerprint().is_some() & kernel.has_uvm() & cards[0].minor.is_some()
        });
    }
}
