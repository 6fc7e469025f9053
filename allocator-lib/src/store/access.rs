//! What leases leave on the host besides the fence: entries in nodes' lists, and cgroups.
//!
//! Each is recorded before it is made, or else swept up, and is taken back before the ledger forgets it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use crate::host::{acl, crash_point, enclosure};
use crate::model::{AclEntry, Lease, Ledger, NodeNumber};

/// What the leases of a ledger have. For most ledgers that is nothing.
#[derive(Default)]
pub(super) struct Belongings {
    entries: BTreeMap<(NodeNumber, u32, PathBuf), AclEntry>,
    cgroups: BTreeSet<PathBuf>,
}

impl Belongings {
    pub(super) fn of(leases: &[Lease]) -> Self {
        let cgroups =
            leases.iter().filter(|it| !it.access.is_over).flat_map(|it| &it.access.cgroups);
        let keyed = |it: &AclEntry| ((it.number, it.uid, it.node.clone()), it.clone());
        Self {
            entries: entries(leases).map(keyed).collect(),
            cgroups: cgroups.filter(|it| it.is_made).map(|it| it.path.clone()).collect(),
        }
    }

    /// Whether there is something that `leases` no longer have.
    pub(super) fn exceed(&self, leases: &[Lease]) -> bool {
        let now = Self::of(leases);
        self.gone_entries(&now).next().is_some() || self.gone_cgroups(&now).next().is_some()
    }

    /// Takes that back. Unless there is nothing, the ledger must be whole.
    pub(super) fn reduce_to(&mut self, Ledger { leases, waiting, .. }: &Ledger) {
        let now = Self::of(leases);
        for entry in self.gone_entries(&now) {
            // A node that has been made again since has no entry of ours.
            if NodeNumber::of(&entry.node).is_ok_and(|number| number == entry.number)
                && let Err(error) = acl::remove(&entry.node, entry.uid)
            {
                log::warn!("user {} can still open {}: {error}", entry.uid, entry.node.display());
            }
            crash_point("fence-access-taken");
        }
        let living = leases.iter().filter(|it| !it.access.is_over).map(|it| &it.id);
        let living = living.chain(waiting.iter().map(|waiter| &waiter.id));
        let parents = self.gone_cgroups(&now).filter_map(|it| it.parent());
        parents.for_each(|parent| enclosure::sweep(parent, living.clone()));
        *self = now;
    }

    fn gone_entries<'a>(&'a self, now: &'a Self) -> impl Iterator<Item = &'a AclEntry> {
        self.entries.iter().filter(|(key, _)| !now.entries.contains_key(key)).map(|(_, it)| it)
    }

    fn gone_cgroups<'a>(&'a self, now: &'a Self) -> impl Iterator<Item = &'a PathBuf> {
        self.cgroups.difference(&now.cgroups)
    }
}

/// The entries that devlease has made and that are still needed. A joiner needs its own only for
/// nodes that the lease's first holder had no use for.
pub(crate) fn entries(leases: &[Lease]) -> impl Iterator<Item = &AclEntry> {
    let holders = leases.iter().filter(|it| it.access.opens_nodes() && !it.is_releasing());
    holders.flat_map(|lease| &lease.access.entries)
}
