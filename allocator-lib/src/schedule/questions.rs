//! The facts that must be gathered before a decision is acted on.

use std::collections::BTreeSet;

use super::availability::When;
use super::decision::{Decision, Pick, Plan, Question};
use super::device_set::DeviceSet;
use super::planner::Planner;
use crate::model::{Card, Lease, LeaseId, Waiter};

/// The first question whose answer could change `decision`, or else the decision itself.
pub(super) fn before<'a>(
    decision: Decision<'a>,
    planner: &Planner<'_, 'a>,
    ahead: &[(&'a Waiter, Decision<'a>)],
) -> Decision<'a> {
    let plan = match &decision {
        Decision::Grant(plan) => Some(plan),
        _ => None,
    };
    queue(planner, ahead)
        .or_else(|| holders(planner, plan))
        .or_else(|| inspection(planner))
        .or_else(|| renames(planner, plan?))
        .or_else(|| choice(planner, plan?))
        .map_or(decision, Decision::Ask)
}

/// A waiter that couldn't be decided on matters if it may want something that has been looked at.
fn queue(planner: &Planner<'_, '_>, ahead: &[(&Waiter, Decision<'_>)]) -> Option<Question> {
    let matters = |(waiter, decision): &(&'_ Waiter, Decision<'_>)| {
        matches!(decision, Decision::Ask(_))
            && (waiter.pools().any(|name| planner.pools.iter().any(|view| view.pool.name == *name))
                || (waiter.binds() && planner.snapshot.numa_nodes.is_some()))
    };
    ahead.iter().any(matters).then_some(Question::Queue)
}

/// Checking every holder is too slow for every start, so it is done where it could matter. A dead
/// holder's clean-up can be slower still, and is waited for only if the request needs its devices.
fn holders(planner: &Planner<'_, '_>, plan: Option<&Plan>) -> Option<Question> {
    let (ledger, waiter) = (&planner.snapshot.state.ledger, planner.waiter);
    let is_earlier_life = |lease: &Lease| lease.owner.is(&waiter.owner);
    let is_short = plan.is_none_or(|plan| plan.is_partial);
    // What the dead still have would send it to another card, which could have stayed whole.
    let takes_a_part = plan.iter().flat_map(|plan| &plan.picks).any(|pick| {
        planner.pools[pick.pool].pool.devices()[pick.device].is_on_demand()
            || planner.claims[pick.claim].resolved.claim.portion().is_some()
    });
    if let Some(checked) = planner.snapshot.holders {
        let dead =
            ledger.leases.iter().filter(|lease| checked.dead.binary_search(&lease.id).is_ok());
        let has_made = |lease: &Lease| takes_a_part && lease.devices.iter().any(|it| it.on_demand);
        let due = ids(dead.filter(|lease| is_short || is_earlier_life(lease) || has_made(lease)));
        return (!due.is_empty()).then_some(Question::CleanUp(due));
    }
    let could_be_better = plan.is_some_and(|plan| {
        let is_set = |picks: &[Pick]| picks[0].claim == picks[1].claim;
        plan.picks.iter().any(|pick| pick.needs_load) || plan.picks.windows(2).any(is_set)
    });
    if !is_short && !could_be_better && !takes_a_part && !ledger.leases.iter().any(is_earlier_life)
    {
        return None;
    }
    let elsewhere = ledger.leases.iter().filter(|lease| {
        let is_empty = lease.devices.is_empty();
        let in_our_pools = waiter.pools().any(|pool| lease.uses(pool));
        is_empty
            || in_our_pools
            || is_earlier_life(lease)
            || (waiter.binds() && lease.numa.is_some())
    });
    let rivals = ids(planner.pools.iter().flat_map(|view| view.leases()).chain(elsewhere));
    let is_awaited = ledger.former.iter().any(|former| former.is_awaited(planner.snapshot.now));
    (!rivals.is_empty() || !ledger.waiting.is_empty() || is_awaited)
        .then_some(Question::Holders(rivals))
}

fn ids<'a>(leases: impl Iterator<Item = &'a Lease>) -> Vec<LeaseId> {
    let ids: BTreeSet<_> = leases.map(|lease| &lease.id).collect();
    ids.into_iter().cloned().collect()
}

/// Every device without a lease is inspected at once, since one look costs as much as all.
fn inspection(planner: &Planner<'_, '_>) -> Option<Question> {
    planner.claims.iter().find_map(|claim| {
        let devices = planner.pools[claim.pool].uninspected();
        let suits = |device: &usize| claim.suited.contains(*device);
        devices.iter().any(suits).then_some(Question::Inspect { pool: claim.pool, devices })
    })
}

/// What is remembered of a card under another name must be known before its first lease under this.
fn renames(planner: &Planner<'_, '_>, plan: &Plan) -> Option<Question> {
    let is_new = |pick: &Pick| {
        let (view, capabilities) =
            (&planner.pools[pick.pool], planner.pools[pick.pool].pool.capabilities);
        (capabilities.programs || capabilities.clears)
            && view.card(pick.device).is_none_or(Card::is_forgotten)
    };
    let is_open =
        !planner.snapshot.knows_renames && !planner.snapshot.state.ledger.cards.is_empty();
    (is_open && plan.picks.iter().any(is_new)).then_some(Question::Renames)
}

/// The first choice that a vendor with a policy of its own has yet to make. It is not asked again
/// while its choice can be had, even if the plan has other devices, such as those of a container
/// that comes back.
fn choice(planner: &Planner<'_, '_>, plan: &Plan) -> Option<Question> {
    plan.picks.chunk_by(|a, b| a.claim == b.claim).find_map(|ours| {
        let Pick { claim, pool, .. } = ours[0];
        let (view, found) = (&planner.claims[claim], planner.pools[pool].pool);
        if !found.capabilities.chooses || !view.resolved.claim.ids.is_empty() {
            return None;
        }
        let devices = found.devices();
        let picked = |picks: &[Pick]| -> DeviceSet {
            picks.iter().filter(|it| it.pool == pool).map(|it| it.device).collect()
        };
        let (own, all) = (picked(ours), picked(&plan.picks));
        let nodes: BTreeSet<_> = ours.iter().map(|it| devices[it.device].numa_node).collect();
        // A binding has been found for these devices' nodes, and perhaps for no others.
        let is_near = |at: usize| plan.numa.is_none() || nodes.contains(&devices[at].numa_node);
        let is_offered = |at: &usize| {
            own.contains(*at) || (is_near(*at) && !view.has_failed(*at) && !all.contains(*at))
        };
        let free: Vec<usize> = view.within(When::Now).into_iter().filter(is_offered).collect();
        let is_open = planner.choice_among(claim, &free).is_none();
        is_open.then_some(Question::Choose { claim, pool, free, count: ours.len() })
    })
}
