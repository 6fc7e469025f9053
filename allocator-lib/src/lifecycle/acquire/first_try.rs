//! A request's first try, which is spared the look at devices that are taken.

use std::sync::Arc;

use crate::lifecycle::facts::Facts;
use crate::lifecycle::setup::Setup;
use crate::model::{Claim, Count, Request, State, Waiter};
use crate::store::{self, Taken};

/// The devices that can be left out of the pools of `request`. A grant of others is sound without them.
pub(super) fn taken(setup: &Setup, waiter: &Waiter, request: &Request) -> Vec<Arc<Taken>> {
    // A process of the host sees every node, so its vendor must number them all.
    if waiter.owner.is_on_host() {
        return Vec::new();
    }
    // Others may be better served by what a dead holder has.
    let takes_any = |claim: &Claim| {
        let is_choosy = !claim.ids.is_empty() || claim.ip.is_some() || claim.portion().is_some();
        claim.count == Count::Exactly(1) && !is_choosy && !claim.optional
    };
    let is_needless = |taken: &Taken| {
        request.claims.iter().filter(|claim| claim.pool == *taken.pool()).all(takes_any)
            && setup.pool(taken.pool()).is_some_and(|pool| pool.policy.max_per_user.is_none())
    };
    store::taken(&setup.store).into_iter().filter(is_needless).map(Arc::new).collect()
}

/// What is due to a waiter or a booking can't be told without the devices that are taken.
pub(super) fn can_decide(facts: &Facts<'_>, state: &State) -> bool {
    !facts.leave_any_out() || state.ledger.waiting.is_empty() && state.bookings.is_empty()
}
