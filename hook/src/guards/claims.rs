//! Turns the devices that a container reaches into claims of its request.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allocator_lib::{Claim, Count, DeviceRef, Inventory, PoolName, Request};

/// Asks for `count` devices of `pool`, unless the request itself has a word on that pool.
pub(super) fn ask_for(request: &mut Request, pool: &PoolName, count: Count) {
    if request.claims.iter().all(|claim| claim.pool != *pool) {
        request.claims.push(Claim::new(pool.clone(), count));
    }
}

/// Asks for exactly the `named` devices. They count towards the request's first open claim on
/// their pool, and are programmed and shared as that says.
pub(super) fn add(
    request: &mut Request,
    named: &[DeviceRef],
    inventory_of: impl Fn(&PoolName) -> Option<Arc<Inventory>>,
) {
    let mut pools = BTreeMap::<_, BTreeSet<_>>::new();
    for device in named {
        pools.entry(&device.pool).or_default().insert(device.id.as_str());
    }
    for (pool, mut ids) in pools {
        let inventory = inventory_of(pool).unwrap_or_default();
        // Should such a claim end up without the device, the verdict refuses the grant.
        for claim in request.claims.iter().filter(|claim| claim.pool == *pool) {
            if (claim.count == Count::All || claim.observe) && claim.ids.is_empty() {
                ids.clear();
            }
            for name in &claim.ids {
                let found = inventory.position(name).map(|it| inventory.devices[it].id.as_str());
                ids.retain(|id| *id != found.unwrap_or(name));
            }
        }
        if !ids.is_empty() {
            add_ids(&mut request.claims, pool, ids.into_iter().map(String::from).collect());
        }
    }
}

fn add_ids(claims: &mut Vec<Claim>, pool: &PoolName, ids: Vec<String>) {
    let mut claim = Claim::new(pool.clone(), Count::Exactly(ids.len()));
    if let Some(index) = claims.iter().position(|it| it.pool == *pool && it.ids.is_empty()) {
        let open = &mut claims[index];
        (claim.ip, claim.shared) = (open.ip.clone(), open.shared);
        claim.memory = open.memory.filter(|_| open.shared);
        match open.count {
            Count::Exactly(count) if count > ids.len() => {
                open.count = Count::Exactly(count - ids.len());
            }
            _ => drop(claims.remove(index)),
        }
    }
    claim.ids = ids;
    claims.push(claim);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn named_devices_count_towards_the_request() {
        let named = ["b", "a", "b"]
            .map(|id| DeviceRef { pool: "fpga".parse().unwrap(), id: id.parse().unwrap() });
        for (asked, result) in [
            ("", "fpga,id=a,id=b"),
            ("gpu", "gpu,fpga,id=a,id=b"),
            ("fpga,ip=vadd,shared,optional", "fpga,id=a,id=b,ip=vadd,shared"),
            ("fpga=3,ip=vadd", "fpga,ip=vadd,fpga,id=a,id=b,ip=vadd"),
            ("fpga,id=a,ip=aes", "fpga,id=a,ip=aes,fpga,id=b"),
            ("fpga=all", "fpga=all"),
            ("fpga,observe", "fpga,observe"),
        ] {
            let mut request: Request = asked.parse().unwrap();
            add(&mut request, &named, |_| None);
            assert_eq!(request.to_string(), result);
        }
    }
}
