//! A grant: a lease's edits, resolved against the host and ready to apply.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::edits::{Hook, NodeNumber, Permissions};
use super::names::{DeviceRef, LeaseId};

/// Where a holder finds `lease.json` and `env`.
pub const LEASE_DIR: &str = "/run/devlease";

/// Where a container that may load files of its own finds the broker's socket for that.
pub const LOAD_DIR: &str = "/run/devlease.load";

/// The name of that socket.
pub const LOAD_SOCKET: &str = "socket";

/// Everything that the holder of a new lease must be given.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Grant {
    /// The lease.
    pub lease: LeaseId,
    /// The leased devices, claim by claim.
    pub devices: Vec<DeviceRef>,
    /// Their nodes, and those that their vendors add.
    pub nodes: Vec<Node>,
    /// The mounts, each after those that it lies in. One is `/run/devlease`.
    pub mounts: Vec<Mount>,
    /// Variables, which replace those of the same name.
    pub env: BTreeMap<String, String>,
    /// Entries to put in front of colon-separated variables.
    pub prepend_env: BTreeMap<String, String>,
    /// Supplementary groups, with those that the nodes can only be opened by.
    pub groups: Vec<u32>,
    /// Programs for the holder's runtime to run.
    pub hooks: Vec<Hook>,
    /// The runtime that a vendor would like. Whether it gets it is up to the host.
    pub runtime: Option<String>,
    /// The CPUs and memory nodes to confine the holder to.
    pub cpuset: Option<Cpuset>,
    /// The file of the vendors' [`supplies`](super::Edits::supplies), if they have any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub supply_file: Option<PathBuf>,
    /// What its holder should be told.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// A device node, as it is at the time of the grant.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Node {
    /// Its path on the host.
    pub host: PathBuf,
    /// Its path in the container.
    pub container: PathBuf,
    /// What the kernel knows it by.
    pub number: NodeNumber,
    /// What the holder may do with it.
    pub permissions: Permissions,
    /// Its permission bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
}

/// A mount whose source is known.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mount {
    /// A file or folder on the host, or the source of `file_system`.
    pub host: PathBuf,
    /// Where it appears.
    pub container: PathBuf,
    /// Whether the holder is kept from writing to it.
    pub read_only: bool,
    /// More mount options, such as `noexec`.
    pub options: Vec<String>,
    /// A file system, such as `tmpfs`, to mount in place of binding `host`.
    pub file_system: Option<String>,
}

/// CPUs and memory nodes, in the kernel's list format (`0-3,8`).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpuset {
    /// The CPUs.
    pub cpus: String,
    /// The memory nodes.
    pub mems: String,
}

impl Mount {
    /// A writable bind mount, with no options.
    pub fn bind(host: impl Into<PathBuf>, container: impl Into<PathBuf>) -> Self {
        let (host, container) = (host.into(), container.into());
        Self { host, container, read_only: false, options: Vec::new(), file_system: None }
    }
}

impl Grant {
    /// A grant of nothing.
    pub fn new(lease: LeaseId) -> Self {
        Self {
            lease,
            devices: Vec::new(),
            nodes: Vec::new(),
            mounts: Vec::new(),
            env: BTreeMap::new(),
            prepend_env: BTreeMap::new(),
            groups: Vec::new(),
            hooks: Vec::new(),
            runtime: None,
            cpuset: None,
            supply_file: None,
            notes: Vec::new(),
        }
    }

    /// The variables to set, for a process in which `current` looks up what they are now.
    pub fn variables(&self, current: impl Fn(&str) -> Option<String>) -> BTreeMap<String, String> {
        let mut variables = self.env.clone();
        for (name, entries) in &self.prepend_env {
            let value = match variables.remove(name).or_else(|| current(name)) {
                Some(rest) if format!("{rest}:").starts_with(&format!("{entries}:")) => rest,
                Some(rest) if !rest.is_empty() => format!("{entries}:{rest}"),
                _ => entries.clone(),
            };
            variables.insert(name.clone(), value);
        }
        variables
    }
}
