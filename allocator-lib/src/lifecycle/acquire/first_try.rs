//! A request's first try, which is spared the look at devices that are taken.

use std::sync::Arc;

use crate::lifecycle::facts::Facts;
use crate::lifecycle::setup::Setup;
use crate::model::{Claim, Count, Request, State, Waiter};
use crate::store::{Glance, Taken};

/// The devices that can be left out of their pools. A grant of others is sound without them.
pub(super) fn taken(
    setup: &Setup,
    waiter: &Waiter,
    request: &Request,
    glance: &Glance,
) -> Vec<Arc<Taken>> {
    // Others may be better served by what a dead holder has, and a model is matched against all.
    let takes_any = |claim: &Claim| {
        let has_wishes = !claim.ids.is_empty()
            || claim.ip.is_some()
            || claim.model.is_some()
            || claim.portion().is_some();
        claim.count == Count::Exactly(1) && !has_wishes && !claim.optional
    };
    let is_needless = |taken: &Taken| {
        let is_capped = setup.pool(taken.pool()).is_none_or(|it| it.policy.max_per_user.is_some());
        // A process of the host sees every node, so its vendor must number them all.
        let needs_all = is_capped || taken.has_queue || waiter.owner.is_on_host();
        let mut claims = request.claims.iter().filter(|claim| claim.pool == *taken.pool());
        claims.all(|claim| !needs_all && takes_any(claim))
    };
    glance.taken().into_iter().filter(is_needless).map(Arc::new).collect()
}

/// What is due to a waiter or a booking can't be told without the devices that are taken.
pub(super) fn can_decide(facts: &Facts<'_>, state: &State) -> bool {
    !facts.leave_any_out() || state.ledger.waiting.is_empty() && state.bookings.is_empty()
}
