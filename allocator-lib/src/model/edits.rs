//! Edits: what a vendor wants a holder to get, as plain data.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use super::names::VolumeName;

/// What a holder needs besides its devices' own nodes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Edits {
    /// Variables, which replace those of the same name.
    pub env: BTreeMap<String, String>,
    /// Entries to put in front of colon-separated variables, such as `LD_LIBRARY_PATH`.
    pub prepend_env: BTreeMap<String, String>,
    /// More nodes. Naming one of the devices' own changes its path or permissions.
    pub devices: Vec<NodeEdit>,
    /// Files and folders.
    pub mounts: Vec<MountEdit>,
    /// Volumes to create before the start, or to delete after the release.
    pub volumes: Vec<VolumeEdit>,
    /// Supplementary groups.
    pub groups: Vec<u32>,
    /// Programs for the holder's runtime to run.
    pub hooks: Vec<Hook>,
    /// The runtime that the vendor would like the holder to run on.
    pub runtime: Option<String>,
    /// What a built-in vendor can settle only once it sees a container's variables and image.
    #[serde(skip)]
    pub supplies: Vec<serde_json::Value>,
}

/// A device node to supply.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeEdit {
    /// The node on the host.
    pub host: PathBuf,
    /// Its path in the container, if that differs.
    pub container: Option<PathBuf>,
    /// What the holder may do with it.
    #[serde(default)]
    pub permissions: Permissions,
    /// The numbers to use if the host has no such node.
    pub number: Option<NodeNumber>,
    /// Permission bits, in place of the host node's.
    pub mode: Option<u32>,
    /// An owner, in place of the host node's.
    pub uid: Option<u32>,
    /// A group, in place of the host node's.
    pub gid: Option<u32>,
}

impl NodeEdit {
    /// The host's node as it is, with all permissions.
    pub fn new(host: impl Into<PathBuf>) -> Self {
        Self { host: host.into(), ..Self::default() }
    }
}

/// What the kernel knows a node by.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeNumber {
    /// Whether it is a block device, and not a character device.
    #[serde(default)]
    pub block: bool,
    /// The driver's number.
    pub major: u32,
    /// The device's number there.
    pub minor: u32,
}

impl NodeNumber {
    /// As in the kernel's `dev_t`.
    pub(crate) const MAJOR_BITS: u32 = 12;
    pub(crate) const MINOR_BITS: u32 = 20;

    /// One number that stands for a node that exists, where many are stored.
    pub(crate) fn to_bits(self) -> u64 {
        let major = u64::from(self.block) << Self::MAJOR_BITS | u64::from(self.major);
        major << Self::MINOR_BITS | u64::from(self.minor)
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        let lowest = |bits: u64, count: u32| u32::try_from(bits % (1 << count)).unwrap_or_default();
        Self {
            block: bits >> (Self::MAJOR_BITS + Self::MINOR_BITS) != 0,
            major: lowest(bits >> Self::MINOR_BITS, Self::MAJOR_BITS),
            minor: lowest(bits, Self::MINOR_BITS),
        }
    }
}

/// Access to a node, written as the device cgroup does: some of `r`, `w` and `m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Permissions {
    /// Opening it to read.
    pub read: bool,
    /// Opening it to write.
    pub write: bool,
    /// Making a node with its numbers.
    pub mknod: bool,
}

impl Default for Permissions {
    fn default() -> Self {
        Self { read: true, write: true, mknod: true }
    }
}

impl TryFrom<String> for Permissions {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "" => Ok(Self::default()),
            "none" => Ok(Self { read: false, write: false, mknod: false }),
            s if s.chars().all(|c| "rwm".contains(c)) => {
                Ok(Self { read: s.contains('r'), write: s.contains('w'), mknod: s.contains('m') })
            }
            _ => Err(format!("{text:?} are not permissions: use some of r, w and m, or none")),
        }
    }
}

impl fmt::Display for Permissions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letters = [(self.read, 'r'), (self.write, 'w'), (self.mknod, 'm')];
        let text: String = letters.iter().filter(|(on, _)| *on).map(|(_, c)| c).collect();
        f.pad(if text.is_empty() { "none" } else { &text })
    }
}

impl From<Permissions> for String {
    fn from(permissions: Permissions) -> Self {
        permissions.to_string()
    }
}

/// A mount to supply, from either `host` or `volume`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MountEdit {
    /// A file or folder on the host.
    pub host: Option<PathBuf>,
    /// A volume.
    pub volume: Option<VolumeName>,
    /// Where it appears.
    pub container: PathBuf,
    /// Whether the holder is kept from writing to it.
    #[serde(default)]
    pub read_only: bool,
    /// More mount options, such as `noexec`.
    #[serde(default)]
    pub options: Vec<String>,
    /// A file system, such as `tmpfs`, to mount in place of binding `host`.
    #[serde(rename = "type")]
    pub file_system: Option<String>,
}

impl MountEdit {
    /// A read-only view of the host's file or folder.
    pub fn read_only(host: impl Into<PathBuf>, container: impl Into<PathBuf>) -> Self {
        Self { read_only: true, ..Self::writable(host, container) }
    }

    /// A writable view of the host's file or folder.
    pub fn writable(host: impl Into<PathBuf>, container: impl Into<PathBuf>) -> Self {
        Self { host: Some(host.into()), container: container.into(), ..Self::default() }
    }

    /// A writable volume, which is created if it doesn't exist.
    pub fn volume(name: VolumeName, container: impl Into<PathBuf>) -> Self {
        Self { volume: Some(name), container: container.into(), ..Self::default() }
    }
}

/// Something to do to a named folder that devlease keeps.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VolumeEdit {
    /// The volume.
    pub name: VolumeName,
    /// Only `local` exists.
    pub driver: Option<String>,
    /// What to do.
    pub operation: VolumeOperation,
}

impl VolumeEdit {
    /// An operation on a local volume.
    pub fn new(name: VolumeName, operation: VolumeOperation) -> Self {
        Self { name, driver: None, operation }
    }
}

/// What a [`VolumeEdit`] does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum VolumeOperation {
    /// Create it before the start, unless it exists.
    Create,
    /// Delete it once the last lease that uses it is released.
    Delete,
}

/// A program for the holder's runtime to run, written as in a CDI spec.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Hook {
    /// The stage at which it runs, such as `createContainer`.
    #[serde(rename = "hookName")]
    pub stage: String,
    /// The program.
    pub path: PathBuf,
    /// Its arguments, from the zeroth.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    /// Its whole environment.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    /// Its time limit, in seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<u32>,
}

impl Hook {
    /// A hook with no arguments, environment or time limit.
    pub fn new(stage: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        let (args, env, timeout) = Default::default();
        Self { stage: stage.into(), path: path.into(), args, env, timeout }
    }

    /// Refuses a stage that the OCI runtime spec doesn't have, and a variable with no value.
    pub fn validate(&self) -> anyhow::Result<()> {
        const STAGES: [&str; 6] = [
            "prestart",
            "createRuntime",
            "createContainer",
            "startContainer",
            "poststart",
            "poststop",
        ];
        let stage = self.stage.as_str();
        ensure!(STAGES.contains(&stage), "{stage:?} is not one of {}", STAGES.join(", "));
        ensure!(!self.path.as_os_str().is_empty(), "a {stage} hook has no path");
        for variable in &self.env {
            ensure!(variable.find('=') > Some(0), "the variable {variable:?} is not NAME=value");
        }
        Ok(())
    }
}

impl Edits {
    /// Adds `other`, whose variables and runtime win over ours. What both have is kept once.
    pub fn append(&mut self, other: Self) {
        fn add<T: PartialEq>(ours: &mut Vec<T>, theirs: Vec<T>) {
            for item in theirs {
                if !ours.contains(&item) {
                    ours.push(item);
                }
            }
        }
        self.env.extend(other.env);
        for (name, entries) in other.prepend_env {
            let ours = self.prepend_env.entry(name).or_default();
            *ours = if ours.is_empty() { entries } else { format!("{ours}:{entries}") };
        }
        add(&mut self.devices, other.devices);
        add(&mut self.mounts, other.mounts);
        add(&mut self.volumes, other.volumes);
        add(&mut self.groups, other.groups);
        add(&mut self.hooks, other.hooks);
        add(&mut self.supplies, other.supplies);
        self.runtime = other.runtime.or(self.runtime.take());
    }

    /// Checks what the types can't.
    pub fn validate(&self) -> anyhow::Result<()> {
        for (name, value) in self.env.iter().chain(&self.prepend_env) {
            let word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            ensure!(
                word && name.starts_with(|c: char| !c.is_ascii_digit()),
                "{name:?} is not a variable name: use letters, digits and _"
            );
            ensure!(!value.contains('\0'), "the variable {name} contains a NUL byte");
        }
        let nodes = self.devices.iter().flat_map(|n| [Some(&n.host), n.container.as_ref()]);
        let targets = self.mounts.iter().map(|m| &m.container);
        let binds = self.mounts.iter().filter(|m| m.file_system.is_none());
        let sources = binds.filter_map(|m| m.host.as_ref());
        let programs = self.hooks.iter().map(|h| &h.path);
        for path in nodes.flatten().chain(targets).chain(sources).chain(programs) {
            let climbs = path.components().any(|part| part == std::path::Component::ParentDir);
            ensure!(path.is_absolute() && !climbs, "{path:?} must be an absolute path without ..");
        }
        for mount in &self.mounts {
            ensure!(
                mount.host.is_some() != mount.volume.is_some(),
                "the mount at {:?} needs either host or volume",
                mount.container
            );
        }
        for VolumeEdit { name, driver, .. } in &self.volumes {
            let driver = driver.as_deref().unwrap_or("local");
            ensure!(
                driver == "local",
                "volume {name} has the driver {driver:?}: only local exists"
            );
        }
        self.hooks.iter().try_for_each(Hook::validate)
    }
}
