//! Owners: who holds a lease, or waits for one.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::names::printable;

/// Whoever asks for devices.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Owner {
    /// What sort of thing it is.
    pub kind: OwnerKind,
    /// Its id, such as a container's.
    pub id: String,
    /// Where that id is unique, such as a runtime's root folder.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub scope: String,
    /// What people call it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The image that it runs, for the history.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The name of its program, for the history. Arguments can hold secrets, so they are left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    /// Whether it reaches more of a card than its own nodes, as a privileged container does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unconfined: bool,
    /// Whether it has come with a file to load, without which it must not start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) brings_ip: bool,
    /// The subordinate id that a rootless container runs as, which must be its user's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runs_as: Option<u32>,
    /// The hint with which a probe is asked whether its engine will start it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub returns: Option<String>,
    /// How to tell whether it is alive.
    pub life: LifeSigns,
}

/// What sort of thing an [`Owner`] is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OwnerKind {
    /// A container.
    Container,
    /// A process on the host.
    Process,
    /// Devices that a user keeps for a time, with no command of its own.
    Hold,
    /// A Kubernetes claim.
    #[serde(rename = "claim")]
    Kubernetes,
    /// An operator's command that runs no workload, so that its cards need no reset.
    Maintenance,
}

impl Owner {
    /// An owner with no scope or name.
    pub fn new(kind: OwnerKind, id: impl Into<String>, life: LifeSigns) -> Self {
        Self {
            kind,
            id: id.into(),
            scope: String::new(),
            name: None,
            image: None,
            program: None,
            unconfined: false,
            brings_ip: false,
            runs_as: None,
            returns: None,
            life,
        }
    }

    /// Whether it runs no workload, so that it leaves no data and counts against no user.
    pub(crate) fn is_maintenance(&self) -> bool {
        self.kind == OwnerKind::Maintenance
    }

    /// Whether its processes are the host's, which get only variables and see every node.
    pub(crate) fn is_on_host(&self) -> bool {
        matches!(self.kind, OwnerKind::Process | OwnerKind::Hold)
    }

    /// Whether both have the same identity, though perhaps in different lives.
    pub fn is(&self, other: &Self) -> bool {
        self.kind == other.kind && self.id == other.id && self.scope == other.scope
    }
}

/// The name if there is one, and the id, which is shortened as engines do if it is a hash.
impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hash = self.id.len() == 64 && self.id.bytes().all(|b| b.is_ascii_hexdigit());
        let id = printable(if hash { &self.id[..12] } else { &self.id });
        match &self.name {
            Some(name) => f.pad(&format!("{} ({id})", printable(name))),
            None => f.pad(&id),
        }
    }
}

/// The signs of an owner's life. Any one of them is enough, and the default has none. The host layer
/// makes and reads them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LifeSigns {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) starter: Option<Process>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) process: Option<Process>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cgroup: Option<Cgroup>,
    /// What the process's descendants inherit, where it has no cgroup.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) lineage: Option<u64>,
    /// Seconds since boot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) until: Option<u64>,
    /// A file without which that time doesn't count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) unless_gone: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) probe: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) pinned: bool,
}

/// One process, and never a later one with the same PID.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub(crate) pid: u32,
    /// Clock ticks from boot to its start.
    pub(crate) start: u64,
    /// The inode of the PID namespace in which `pid` counts.
    pub(crate) ns: u64,
}

/// One cgroup, and never a later one at the same path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cgroup {
    pub(crate) path: PathBuf,
    pub(crate) inode: u64,
}
