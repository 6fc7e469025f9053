//! Finds the devices that the ledger names among the snapshot's pools, under any of their names.

use std::cell::{Cell, OnceCell};
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::path::{Path, PathBuf};

use super::compact::Few;
use crate::model::{DeviceId, LeasedDevice, NodeNumber, PoolDevices, PoolName, are_one_device};

/// A pool's position in the snapshot, and a device's in that pool.
type Place = (usize, usize);

/// For each node, the pools that have it, each with its device unless several there have it.
type Owners<N> = HashMap<N, Few<(usize, Option<usize>)>>;

/// Its maps are made when they are first needed, which for most starts is never.
pub(super) struct Index<'a> {
    pools: &'a [PoolDevices],
    names: BTreeMap<&'a PoolName, usize>,
    ids: Vec<OnceCell<HashMap<&'a str, usize>>>,
    /// Devices are handed out in order, so a lease's is often the one after the last that was found.
    next: Cell<Place>,
    nodes: OnceCell<(Owners<&'a Path>, Owners<NodeNumber>)>,
}

impl<'a> Index<'a> {
    pub(super) fn new(pools: &'a [PoolDevices]) -> Self {
        let names = pools.iter().enumerate().map(|(at, pool)| (&pool.name, at)).collect();
        let (ids, next, nodes) =
            (vec![OnceCell::new(); pools.len()], Cell::default(), OnceCell::new());
        Self { pools, names, ids, next, nodes }
    }

    pub(super) fn pool(&self, name: &PoolName) -> Option<usize> {
        let (last, _) = self.next.get();
        if self.pools.get(last)?.name == *name { Some(last) } else { self.names.get(name).copied() }
    }

    /// The position of each id in a pool.
    pub(super) fn ids(&self, pool: usize) -> &HashMap<&'a str, usize> {
        let ids = self.pools[pool].devices().iter().map(|device| device.id.as_str());
        self.ids[pool].get_or_init(|| ids.enumerate().map(|(at, id)| (id, at)).collect())
    }

    pub(super) fn by_name(&self, pool: &PoolName, id: &DeviceId) -> Option<Place> {
        let (pool, (last, next)) = (self.pool(pool)?, self.next.get());
        let guess = if pool == last { next } else { 0 };
        let at = match self.pools[pool].devices().get(guess) {
            Some(device) if device.id == *id => guess,
            _ => *self.ids(pool).get(id.as_str())?,
        };
        self.next.set((pool, at + 1));
        Some((pool, at))
    }

    /// Fills `found` with every device that the holder of `leased` may be using: the one of its name,
    /// those at its paths, and any that has numbers which it was given. None of them is free.
    pub(super) fn find(&self, leased: &LeasedDevice, found: &mut Vec<Place>) {
        let nodes = |(pool, at): Place| &self.pools[pool].devices()[at].nodes;
        let numbers = |(pool, at): Place| &self.pools[pool].numbers[at];
        let named = self.by_name(&leased.pool, &leased.id);
        found.clear();
        if let Some(named) = named {
            found.push(named);
        }
        let unchanged = named
            .filter(|it| are_same(nodes(*it), &leased.nodes) && *numbers(*it) == leased.numbers);
        if leased.nodes.is_empty() || (unchanged.is_some() && self.pools.len() == 1) {
            return;
        }
        let (by_path, by_number) = self.nodes.get_or_init(|| self.owners());
        let is_in_doubt = |it: &Place| unchanged.is_none_or(|(pool, _)| pool != it.0);
        for node in &leased.nodes {
            let at_its_path = sole(by_path, &node.as_path()).filter(is_in_doubt);
            found.extend(at_its_path.filter(|it| are_one_device(&leased.nodes, nodes(*it))));
        }
        for (node, number) in leased.nodes.iter().zip(&leased.numbers) {
            // Parts of one card may be in two pools, and then have a node in common.
            let is_other_part = |it: &Place| {
                leased.pool != self.pools[it.0].name
                    && nodes(*it).contains(node)
                    && !are_one_device(&leased.numbers, numbers(*it))
            };
            found
                .extend(sole(by_number, number).filter(|it| is_in_doubt(it) && !is_other_part(it)));
        }
        found.sort_unstable();
        found.dedup();
    }

    fn owners(&self) -> (Owners<&'a Path>, Owners<NodeNumber>) {
        let size = self.pools.iter().map(|pool| pool.numbers.len()).sum();
        let (mut by_path, mut by_number) =
            (Owners::with_capacity(size), Owners::with_capacity(size));
        for (pool, found) in self.pools.iter().enumerate() {
            for (at, (device, numbers)) in found.devices().iter().zip(&found.numbers).enumerate() {
                device.nodes.iter().for_each(|it| note(&mut by_path, it.as_path(), (pool, at)));
                numbers.iter().for_each(|it| note(&mut by_number, *it, (pool, at)));
            }
        }
        (by_path, by_number)
    }
}

/// Bytes are compared several times faster than paths.
fn are_same(ours: &[PathBuf], theirs: &[PathBuf]) -> bool {
    let is_same = |(a, b): (&PathBuf, &PathBuf)| a.as_os_str() == b.as_os_str() || a == b;
    ours.len() == theirs.len() && ours.iter().zip(theirs).all(is_same)
}

fn note<N: Eq + Hash>(owners: &mut Owners<N>, node: N, (pool, at): Place) {
    let owners = owners.entry(node).or_default();
    match owners.last_mut() {
        Some((last, owner)) if *last == pool => *owner = owner.filter(|first| *first == at),
        _ => owners.push((pool, Some(at))),
    }
}

/// A node that several devices of a pool have tells nothing there.
fn sole<'o, N: Eq + Hash>(
    owners: &'o Owners<N>,
    node: &N,
) -> impl Iterator<Item = Place> + use<'o, N> {
    let owners: &[_] = owners.get(node).map(|it| &**it).unwrap_or_default();
    owners.iter().filter_map(|(pool, at)| Some((*pool, (*at)?)))
}

/// For each node, the position of its device, unless several devices have it.
pub(crate) fn sole_owners<N: Eq + Hash>(
    devices: impl Iterator<Item = impl IntoIterator<Item = N>>,
) -> HashMap<N, Option<usize>> {
    let mut owners = HashMap::new();
    for (position, nodes) in devices.enumerate() {
        for node in nodes {
            let owner = owners.entry(node).or_insert(Some(position));
            *owner = owner.filter(|first| *first == position);
        }
    }
    owners
}
