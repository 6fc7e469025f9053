//! The fence's rules, and what a lease needs the kernel to let through.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::edits::{NodeNumber, Permissions};
use super::names::PoolName;
use super::owner::Cgroup;

/// Which of a pool's devices the kernel closes to all but their holders.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FenceMode {
    /// Those that are leased.
    #[default]
    Leased,
    /// Free ones too.
    All,
    /// None.
    Off,
}

/// The host's fence.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct FenceRules {
    /// The mode of a pool that sets none.
    pub mode: FenceMode,
    /// The cgroup v2 folder below which it holds, if that is not the root.
    pub cgroup: Option<PathBuf>,
}

/// Those rules and the pools' own, on a host that has cgroup v2.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct FenceSettings {
    pub(crate) cgroup: PathBuf,
    pub(crate) modes: FenceModes,
}

/// The mode of every pool.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FenceModes {
    pub(crate) host: FenceMode,
    pub(crate) pools: BTreeMap<PoolName, FenceMode>,
}

impl FenceModes {
    pub(crate) fn of(&self, pool: &PoolName) -> FenceMode {
        self.pools.get(pool).copied().unwrap_or(self.host)
    }

    pub(crate) fn are_all_off(&self) -> bool {
        self.pools.values().chain([&self.host]).all(|mode| *mode == FenceMode::Off)
    }
}

/// What the kernel is to allow the holder of a lease.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Access {
    /// Whether its holder passes the fence. If not, as under an earlier release, its devices stay open.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_fenced: bool,
    /// Whether its holder has been found dead, and all of this taken back.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_over: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) cgroups: Vec<OwnCgroup>,
    /// That of the vendor's program which holds a sharer to its memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) limiter: Option<OwnCgroup>,
    /// The pools whose other devices those are kept from. A vendor's numbering may count on that, so
    /// it outlasts a change of the rules.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) confined_in: Vec<PoolName>,
    /// Those of its devices' nodes that other devices have too, and that are never closed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) common: Vec<NodeNumber>,
    /// The nodes that it may open without holding them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) observes: Vec<NodeNumber>,
    /// The entries that its user needs in nodes' access control lists.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) entries: Vec<AclEntry>,
}

impl Access {
    pub(crate) fn is_none(&self) -> bool {
        *self == Self::default()
    }

    /// Whether its user can open nodes only for the time of the lease.
    pub fn opens_nodes(&self) -> bool {
        !self.entries.is_empty() && !self.is_over
    }

    /// Whether a vendor's program runs beside its holder, and holds that to its memory.
    pub fn is_limited(&self) -> bool {
        self.limiter.is_some()
    }

    /// Whether it opens devices that it doesn't hold, as a monitor does.
    pub fn is_observer(&self) -> bool {
        !self.observes.is_empty()
    }

    /// Whether devlease has had to make its holder a cgroup.
    pub fn is_enclosed(&self) -> bool {
        self.made_cgroup().is_some()
    }

    pub(crate) fn made_cgroup(&self) -> Option<&OwnCgroup> {
        self.cgroups.iter().find(|cgroup| cgroup.is_made)
    }

    /// The ids that the fence knows its cgroups by.
    pub(crate) fn cgroup_ids(&self) -> impl Iterator<Item = u64> {
        self.cgroups.iter().chain(&self.limiter).filter(|it| !it.is_v1).map(|it| it.inode)
    }
}

/// A cgroup that has only a holder's processes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OwnCgroup {
    pub(crate) path: PathBuf,
    /// Under v2, this is also its id.
    pub(crate) inode: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_v1: bool,
    /// Whether devlease has made it, and so removes it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_made: bool,
}

impl OwnCgroup {
    pub(crate) fn cgroup(&self) -> Cgroup {
        Cgroup { path: self.path.clone(), inode: self.inode }
    }
}

/// One user's entry in a node's access control list.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct AclEntry {
    /// The node itself, and not a link to it.
    pub(crate) node: PathBuf,
    pub(crate) number: NodeNumber,
    pub(crate) uid: u32,
    pub(crate) permissions: Permissions,
}

impl AclEntry {
    /// Whether both are one entry of the list, whatever they allow.
    pub(crate) fn is(&self, other: &Self) -> bool {
        (&self.node, self.number, self.uid) == (&other.node, other.number, other.uid)
    }
}

/// For each pool, the nodes that belong to one device alone. They are sorted.
pub(crate) type PoolNodes = BTreeMap<PoolName, Vec<NodeNumber>>;
