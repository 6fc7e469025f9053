//! What a container's NVIDIA variables mean for its request.

use allocator_lib::{Allocator, Claim, Count, DeviceId, Inventory, Request};
use anyhow::{Context, Result, ensure};
use devlease_config::Config;
use devlease_vendors::{imex, supply};

use crate::oci::{self, Spec};

/// Has a container that leases GPUs ask for the IMEX channels that it names, unless its request has a
/// word on them.
pub(super) fn add_channels(request: &mut Request, spec: &Spec, config: &mut Config) -> Result<()> {
    let Some(value) = spec.variable(imex::VARIABLE).filter(|_| config.env_requests) else {
        return Ok(());
    };
    config.detect_pools()?;
    let pools_of = |kind| config.pools.iter().filter(move |pool| pool.vendor.kind() == kind);
    let asks_for = |kind| {
        pools_of(kind).any(|pool| request.claims.iter().any(|claim| claim.pool == pool.name))
    };
    if !asks_for("nvidia") || asks_for(imex::KIND) {
        return Ok(());
    }
    let pool = pools_of(imex::KIND).next().map(|pool| pool.name.clone());
    let claim = imex::claim(pool.clone().map_or_else(|| imex::KIND.parse(), Ok)?, value)
        .with_context(|| format!("cannot use the container's {}", imex::VARIABLE))?;
    ensure!(
        claim.is_none() || pool.is_some(),
        "the container names IMEX channels in {}, and this host has no pool of them. Make their \
         nodes, or empty the variable",
        imex::VARIABLE
    );
    request.claims.extend(claim);
    Ok(())
}

/// Keeps each claim off the cards that don't meet the container's requirements. One that can't do without
/// them is refused, before it waits for a card or has a holder ended.
pub(super) fn apply_requirements(
    request: &mut Request,
    spec: &Spec,
    pools: &Allocator,
) -> Result<()> {
    let variables = oci::supply::variables(spec);
    if request.join.is_some() || !supply::has_requirements(&variables) {
        return Ok(());
    }
    for claim in request.claims.iter_mut().filter(|it| !it.observe && it.count != Count::Exactly(0))
    {
        let is_nvidias = |kind: &str| matches!(kind, "nvidia" | "jetson" | "wsl");
        let Some(pool) = pools.pool(&claim.pool).filter(|it| is_nvidias(it.vendor.kind())) else {
            continue;
        };
        let judge = |inventory: &Inventory| {
            let mut verdicts = supply::judge_cards(inventory, &variables);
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
