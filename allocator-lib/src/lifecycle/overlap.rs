//! One device in two pools, each of which could lease it.

use std::collections::BTreeMap;

use super::discovery;
use super::setup::Setup;
use crate::model::{Device, NodeNumber, PoolDevices, are_one_device};
use crate::vendor::{Pool, VendorError};

/// Refuses a pool that has a device of another. A pool that was never discovered has no leases, and
/// is compared with this one when it is.
pub(super) fn check(setup: &Setup, pool: &Pool, ours: &PoolDevices) -> Result<(), VendorError> {
    // Discovery has taken a guarded pool's devices out of the others.
    let alike = setup.pools.iter().filter(|it| it.vendor.is_guarded() == pool.vendor.is_guarded());
    for other in alike.filter(|other| other.name != pool.name) {
        let former = discovery::former(setup, other);
        let Some(former) = former.filter(|theirs| common_device(ours, theirs).is_some()) else {
            continue;
        };
        // It may have been put right since.
        let theirs = discovery::current(setup, other).unwrap_or(former);
        if let Some((a, b)) = common_device(ours, &theirs) {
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

fn common_device<'a>(
    ours: &'a PoolDevices,
    theirs: &'a PoolDevices,
) -> Option<(&'a Device, &'a Device)> {
    // One that is yet to be made has no nodes.
    let mut on_demand = ours.devices().iter().filter(|device| device.is_on_demand());
    let twin =
        |ours: &'a Device| Some((ours, theirs.devices().iter().find(|it| it.overlaps(ours))?));
    if let Some(pair) = on_demand.find_map(twin) {
        return Some(pair);
    }
    let mut by_number: BTreeMap<NodeNumber, Vec<usize>> = BTreeMap::new();
    for (position, numbers) in ours.numbers.iter().enumerate() {
        numbers.iter().for_each(|number| by_number.entry(*number).or_default().push(position));
    }
    theirs.devices().iter().zip(&theirs.numbers).find_map(|(device, numbers)| {
        let mut near = numbers.iter().filter_map(|number| by_number.get(number)).flatten();
        let same = near.find(|position| are_one_device(&ours.numbers[**position], numbers))?;
        Some((&ours.devices()[*same], device))
    })
}
