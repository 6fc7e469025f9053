//! What a container's variables mean for its request, as the vendors of its pools read them.

use allocator_lib::{Allocator, Claim, Count, DeviceId, Inventory, Request};
use anyhow::Result;
use devlease_config::Config;
use devlease_vendors::supply::Variables;

/// Has the container ask for the devices that go with those of its request.
pub(super) fn add_companions(
    request: &mut Request,
    variables: &Variables<'_>,
    config: &mut Config,
) -> Result<()> {
    let asked = config.pools.iter().filter(|it| request.claims.iter().any(|c| c.pool == it.name));
    let vendors: Vec<_> = asked.map(|pool| pool.vendor.clone()).collect();
    let mut pools_of = |kind: &str| {
        config.detect_pools()?;
        let pools = config.pools.iter().filter(|pool| pool.vendor.kind() == kind);
        Ok(pools.map(|pool| pool.name.clone()).collect())
    };
    vendors.iter().try_for_each(|vendor| vendor.add_companions(request, variables, &mut pools_of))
}

/// Keeps each claim off the cards that don't meet the container's requirements. One that can't do without
/// them is refused, before it waits for a card or has a holder ended.
pub(super) fn apply_requirements(
    request: &mut Request,
    variables: &Variables<'_>,
    pools: &Allocator,
) -> Result<()> {
    if request.join.is_some() {
        return Ok(());
    }
    for claim in request.claims.iter_mut().filter(|it| !it.observe && it.count != Count::Exactly(0))
    {
        let pool = pools.pool(&claim.pool).filter(|it| it.vendor.has_requirements(variables));
        let Some(pool) = pool else { continue };
        let judge = |inventory: &Inventory| {
            let mut verdicts = pool.vendor.judge_cards(inventory, variables);
            verdicts.retain(|card, _| may_mean(claim, inventory, card));
            verdicts
        };
        // What was last found costs no discovery, but may be of an earlier driver.
        let known = pools.known_inventory(pool).map(|it| judge(&it)).unwrap_or_default();
        if !known.is_empty() && known.values().all(Result::is_ok) {
            continue;
        }
        let verdicts = pools.inventory(pool).map(|it| judge(&it)).unwrap_or_default();
        let is_hopeless = !claim.optional && verdicts.values().all(Result::is_err);
        for (card, verdict) in verdicts {
            match verdict {
                Err(why) if is_hopeless => return Err(why),
                Err(_) => claim.unfit.push(card),
                Ok(()) => {}
            }
        }
    }
    Ok(())
}

/// Whether `claim` names `card` or one of its parts, or else names none.
fn may_mean(claim: &Claim, inventory: &Inventory, card: &DeviceId) -> bool {
    let card_of = |name: &String| match inventory.position(name).map(|at| &inventory.devices[at]) {
        Some(device) => Some(device.parent_id().unwrap_or(&device.id)),
        None => inventory.parent(name).map(|parent| &parent.id),
    };
    // A part that is yet to be made may be any card's.
    claim.ids.is_empty() || claim.ids.iter().any(|name| card_of(name).is_none_or(|it| it == card))
}
