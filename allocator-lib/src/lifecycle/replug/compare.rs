//! Compares the nodes that leases were given with their devices as they are now.
//!
//! A device that has only taken another name, in the config or by a link, is still behind a node that is
//! older than the grant. Its holder keeps that, whatever the name has come to mean.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Occasion;
use crate::host::nodes::{kernels_node, made_at};
use crate::lifecycle::setup::Setup;
use crate::model::{Device, Lease, LeasedDevice, NodeNumber, PoolDevices, are_one_device};
use crate::schedule::sole_owners;
use crate::store::lease_file;

/// What is to become of one device of a lease.
pub(super) struct Change<'a> {
    /// Its place in the lease.
    pub(super) position: usize,
    /// The numbers that are no longer its own.
    pub(super) lost: Vec<NodeNumber>,
    /// Whether it has numbers that its holder lacks.
    pub(super) has_gained: bool,
    /// Its nodes from now on: one for each of `numbers`, and then those at which it may come back.
    pub(super) nodes: Vec<PathBuf>,
    pub(super) numbers: Vec<NodeNumber>,
    /// The device, if it is found and those are its nodes.
    pub(super) now: Option<(&'a PoolDevices, &'a Device)>,
}

pub(super) struct Comparison<'a> {
    setup: &'a Setup,
    leases: &'a [&'a Lease],
    pools: &'a [PoolDevices],
    occasion: Occasion,
    /// The former and the present numbers of granted paths that now lead elsewhere.
    redirected: BTreeSet<NodeNumber>,
}

/// Whether anything has happened to the nodes of `held`, as far as can be told without its vendor.
pub(super) fn is_stirred(held: &LeasedDevice, occasion: Occasion) -> bool {
    let now = held.nodes.iter().map(|node| NodeNumber::of(node).ok());
    now.enumerate().any(|(at, number)| number.as_ref() != held.numbers.get(at))
        || matches!(occasion, Occasion::Added(number) if held.numbers.contains(&number))
}

impl<'a> Comparison<'a> {
    pub(super) fn new(
        setup: &'a Setup,
        leases: &'a [&'a Lease],
        pools: &'a [PoolDevices],
        occasion: Occasion,
    ) -> Self {
        let granted = leases.iter().flat_map(|lease| &lease.devices).flat_map(granted);
        let moves = granted.filter_map(|(path, then)| Some([then, NodeNumber::of(path).ok()?]));
        let redirected = moves.filter(|[then, now]| then != now).flatten().collect();
        Self { setup, leases, pools, occasion, redirected }
    }

    pub(super) fn changes(&self, lease: &Lease) -> Vec<Change<'a>> {
        (0..lease.devices.len()).filter_map(|position| self.change(lease, position)).collect()
    }

    fn change(&self, lease: &Lease, position: usize) -> Option<Change<'a>> {
        let held = &lease.devices[position];
        let is_unknown = self.setup.pool(&held.pool).is_some()
            && !self.pools.iter().any(|pool| pool.name == held.pool);
        if is_unknown {
            return None;
        }
        let kept = self.kept(lease, held);
        let now = self.find(held).filter(|(pool, device)| {
            let own = Vec::from_iter(present(device).map(|(_, number)| number));
            let mut new = own.iter().filter(|number| !held.numbers.contains(number));
            kept.iter().all(|(_, number)| own.contains(number))
                && !new.any(|number| self.is_anothers(held, pool, *number))
        });
        let nodes = now.map_or_else(|| kept.clone(), |(_, device)| present(device).collect());
        let (paths, numbers): (Vec<&Path>, Vec<_>) = nodes.into_iter().unzip();
        let lost = Vec::from_iter(held.numbers.iter().copied().filter(|it| !numbers.contains(it)));
        let has_gained = numbers.iter().any(|number| !held.numbers.contains(number));
        let former = held.nodes.iter().map(PathBuf::as_path);
        let awaited =
            former.filter(|it| now.is_none() && !paths.contains(it) && self.is_awaited(it));
        let missing = now.iter().flat_map(|(_, device)| &device.nodes).map(PathBuf::as_path);
        let missing = missing.filter(|path| !paths.contains(path));
        let nodes =
            paths.iter().copied().chain(awaited).chain(missing).map(PathBuf::from).collect();
        // A node that was made again has lost its list of users, even if it has its old numbers.
        let is_remade = || match self.occasion {
            Occasion::Added(number) => numbers.contains(&number),
            Occasion::Removed => false,
            Occasion::Refresh => paths.iter().any(|it| made_at(it) > Some(self.granted_at(lease))),
        };
        let is_changed = nodes != held.nodes || numbers != held.numbers;
        (is_changed || (now.is_some() && is_remade())).then_some(Change {
            position,
            lost,
            has_gained,
            nodes,
            numbers,
            now,
        })
    }

    /// The nodes of `held` whose numbers still lead to the device that it was given.
    fn kept<'l>(&self, lease: &Lease, held: &'l LeasedDevice) -> Vec<(&'l Path, NodeNumber)> {
        let own = self.find(held).into_iter().flat_map(|(_, device)| present(device));
        let own = Vec::from_iter(own.map(|(_, number)| number));
        let is_as_granted = |path: &Path, number| {
            let in_pools = self.devices().flat_map(|(_, device)| &device.nodes).cloned();
            let mut paths =
                [path.to_owned()].into_iter().chain(kernels_node(number)).chain(in_pools);
            let is_old = |path: &Path| made_at(path) <= Some(self.granted_at(lease));
            !self.redirected.contains(&number)
                && paths.any(|it| NodeNumber::of(&it).ok() == Some(number) && is_old(&it))
        };
        granted(held).filter(|(path, it)| own.contains(it) || is_as_granted(path, *it)).collect()
    }

    /// The device of its name or, if paths are all that a pool knows, the one at its paths.
    fn find(&self, held: &LeasedDevice) -> Option<(&'a PoolDevices, &'a Device)> {
        let named = self.devices().find(|(pool, it)| pool.name == held.pool && it.id == held.id);
        named.or_else(|| {
            self.devices().find(|(pool, device)| {
                pool.capabilities.follows_links
                    && device.connection.is_none()
                    && are_one_device(&held.nodes, &device.nodes)
            })
        })
    }

    /// Whether `number` is one device's alone, and a holder has that under another name than `held`.
    fn is_anothers(&self, held: &LeasedDevice, pool: &PoolDevices, number: NodeNumber) -> bool {
        let owners = sole_owners(pool.numbers.iter().map(|numbers| numbers.iter().copied()));
        let keeps_it = |lease: &&Lease| {
            let mut others = lease.devices.iter().filter(|other| other.device() != held.device());
            others.any(|other| self.kept(lease, other).iter().any(|(_, it)| *it == number))
        };
        owners.get(&number).is_some_and(Option::is_some) && self.leases.iter().any(keeps_it)
    }

    /// Whether a device that is not found now may be what is, or will be, at this former `path` of its.
    fn is_awaited(&self, path: &Path) -> bool {
        let mut there = self.devices().filter(|(_, it)| it.nodes.iter().any(|node| node == path));
        there.next().map_or(!path.exists(), |(_, device)| device.connection.is_none())
    }

    fn devices(&self) -> impl Iterator<Item = (&'a PoolDevices, &'a Device)> + use<'a> {
        self.pools.iter().flat_map(|pool| pool.devices().iter().map(move |device| (pool, device)))
    }

    fn granted_at(&self, lease: &Lease) -> SystemTime {
        lease_file::written_at(&self.setup.store.lease_dir(&lease.id)).unwrap_or(lease.since)
    }
}

fn granted(held: &LeasedDevice) -> impl Iterator<Item = (&Path, NodeNumber)> {
    held.nodes.iter().map(PathBuf::as_path).zip(held.numbers.iter().copied())
}

fn present(device: &Device) -> impl Iterator<Item = (&Path, NodeNumber)> {
    device.nodes.iter().filter_map(|node| Some((node.as_path(), NodeNumber::of(node).ok()?)))
}
