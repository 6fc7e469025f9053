//! Devices that are unplugged just now. Unlike other ill health, that is worth joining the queue for.

use super::availability::{Availability, When};
use super::claim_view::ClaimView;
use super::decision::{Reason, Shortage};
use super::pool_view::PoolView;

/// Whether plugging devices in would end `shortage`.
pub(crate) fn is_for_plugging_in(
    pools: &[PoolView<'_>],
    claims: &[ClaimView<'_>],
    shortage: &Shortage,
) -> bool {
    let unplugged = |claim: &ClaimView<'_>| {
        let pool = pools[claim.pool].pool;
        // Nothing is known yet of what may come.
        if pool.capabilities.omits_unplugged && pool.devices().is_empty() {
            return claim.count;
        }
        let unhealthy = claim.those(|it| matches!(it, Availability::Unhealthy(_)));
        unhealthy.into_iter().filter(|at| pool.devices()[*at].unplugged).count()
    };
    let claims = || shortage.claims.iter().map(|claim| &claims[*claim]);
    matches!(shortage.reason, Reason::Devices { .. })
        && shortage.when == When::Never
        && claims().any(|claim| unplugged(claim) > 0)
        && claims().all(|it| it.within(When::Later).len() + unplugged(it) >= it.count)
}
