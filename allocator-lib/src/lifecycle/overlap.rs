//! One device in two pools, each of which could lease it.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::discovery;
use super::setup::Setup;
use crate::model::{Device, DeviceId, NodeNumber, PoolDevices, are_one_device};
use crate::store::Taken;
use crate::vendor::{Pool, VendorError};

/// Refuses a pool that has a device of another. A pool that was never discovered has no leases, and
/// is compared with this one when it is. Devices that are `taken` are held under any name.
pub(super) fn check(
    setup: &Setup,
    pool: &Pool,
    ours: &PoolDevices,
    taken: &[Arc<Taken>],
) -> Result<(), VendorError> {
    check_against(setup, pool, ours, setup.pools.iter(), taken)
}

/// What [`check`] says of each pool. `found` has their current devices, where those are known.
pub(super) fn check_all(setup: &Setup, found: &[Option<&PoolDevices>]) -> Vec<Option<VendorError>> {
    let with_former: Vec<_> = (setup.pools.iter().zip(found))
        .map(|(pool, found)| found.cloned().or_else(|| discovery::former(setup, pool)))
        .collect();
    let mut pools_with = BTreeMap::<_, BTreeSet<usize>>::new();
    for (position, pool) in with_former.iter().enumerate() {
        for part in pool.iter().flat_map(parts) {
            pools_with.entry(part).or_default().insert(position);
        }
    }
    let verdict = |(pool, ours): (&Pool, &Option<&PoolDevices>)| {
        let near: BTreeSet<_> = parts((*ours)?).flat_map(|part| &pools_with[&part]).collect();
        check_against(setup, pool, (*ours)?, near.into_iter().map(|it| &setup.pools[*it]), &[])
            .err()
    };
    setup.pools.iter().zip(found).map(verdict).collect()
}

/// Pools with no part in common have no device in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Part<'a> {
    Node(NodeNumber),
    /// A card on which devices are made.
    Card(Option<&'a DeviceId>),
}

fn parts(pool: &PoolDevices) -> impl Iterator<Item = Part<'_>> {
    let on_demand = pool.devices().iter().filter(|device| device.is_on_demand());
    let nodes = pool.numbers.iter().flatten().copied().map(Part::Node);
    nodes.chain(on_demand.map(|device| Part::Card(device.parent_id())))
}

fn check_against<'a>(
    setup: &Setup,
    pool: &Pool,
    ours: &PoolDevices,
    others: impl Iterator<Item = &'a Pool>,
    taken: &[Arc<Taken>],
) -> Result<(), VendorError> {
    // A pool of licences needs no look at the others.
    if parts(ours).next().is_none() {
        return Ok(());
    }
    let index = LazyCell::new(|| Index::new(ours));
    // Discovery has taken a guarded pool's devices out of the others.
    let alike = others.filter(|it| it.vendor.is_guarded() == pool.vendor.is_guarded());
    for other in alike.filter(|other| other.name != pool.name) {
        let former =
            discovery::former_less(setup, other, taken.iter().find(|it| *it.pool() == other.name));
        let Some(former) = former.filter(|theirs| index.common_device(theirs).is_some()) else {
            continue;
        };
        // It may have been put right since.
        let theirs = discovery::current(setup, other).unwrap_or(former);
        if let Some((a, b)) = index.common_device(&theirs) {
            return Err(VendorError::of(pool, "discovery")(anyhow::anyhow!(
                "one device is both {}:{} ({}) and {}:{} ({}), at {}. Take it out of one pool",
                pool.name,
                a.id,
                pool.origin,
                other.name,
                b.id,
                other.origin,
                a.nodes.first().map_or(a.card().id.to_string(), |node| node.display().to_string()),
            )));
        }
    }
    Ok(())
}

/// A pool's devices, ready to be sought in the others.
struct Index<'a> {
    pool: &'a PoolDevices,
    on_demand: Vec<&'a Device>,
    by_number: BTreeMap<NodeNumber, Vec<usize>>,
}

impl<'a> Index<'a> {
    fn new(pool: &'a PoolDevices) -> Self {
        let mut by_number: BTreeMap<NodeNumber, Vec<usize>> = BTreeMap::new();
        for (position, numbers) in pool.numbers.iter().enumerate() {
            numbers.iter().for_each(|number| by_number.entry(*number).or_default().push(position));
        }
        let on_demand = pool.devices().iter().filter(|device| device.is_on_demand()).collect();
        Self { pool, on_demand, by_number }
    }

    fn common_device<'t>(&self, theirs: &'t PoolDevices) -> Option<(&'a Device, &'t Device)> {
        // One that is yet to be made has no nodes.
        let twin =
            |ours: &'a Device| Some((ours, theirs.devices().iter().find(|it| it.overlaps(ours))?));
        if let Some(pair) = self.on_demand.iter().copied().find_map(twin) {
            return Some(pair);
        }
        theirs.devices().iter().zip(&theirs.numbers).find_map(|(device, numbers)| {
            let mut near = numbers.iter().filter_map(|number| self.by_number.get(number)).flatten();
            let same = near.find(|at| are_one_device(&self.pool.numbers[**at], numbers))?;
            Some((&self.pool.devices()[*same], device))
        })
    }
}
