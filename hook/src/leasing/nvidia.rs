//! What a container's NVIDIA variables mean for its request.

use allocator_lib::{Allocator, Claim, Request};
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

/// Refuses a container that no card would do for, before it waits for one or has a holder ended.
pub(super) fn check_requirements(request: &Request, spec: &Spec, pools: &Allocator) -> Result<()> {
    let check = |claim: &Claim| {
        let pool = pools.pool(&claim.pool).filter(|pool| pool.vendor.kind() == "nvidia")?;
        let variables = oci::supply::variables(spec);
        // What was last found costs no discovery, but may be of an earlier driver.
        supply::check_pool(&*pools.known_inventory(pool)?, &variables).err()?;
        Some(supply::check_pool(&*pools.inventory(pool).ok()?, &variables))
    };
    request.claims.iter().filter(|claim| !claim.optional).filter_map(check).collect()
}
