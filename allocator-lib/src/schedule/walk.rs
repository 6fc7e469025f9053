//! The walk along the queue, which decides on each request in turn.

use std::collections::BTreeSet;

use super::availability::When;
use super::decision::{Decision, Plan, Question, Reason, Schedule, Shortage, Way};
use super::keep::Claimed;
use super::planner::Planner;
use super::pool_view::{Groups, PoolView};
use super::snapshot::Snapshot;
use super::{calendar, questions, unplugged, watch, way};
use crate::model::{LeaseId, Waiter};

/// Decides for the queue. If the snapshot has a request of its own, that takes its place there, and
/// is the last to be decided: those behind it can't change what it gets.
pub(crate) fn schedule<'a>(snapshot: &Snapshot<'a>) -> Schedule<'a> {
    let mut pools = PoolView::all(snapshot);
    calendar::enter(snapshot, &mut pools);
    pools.iter_mut().for_each(|view| view.groups = Groups::new(snapshot, view));
    let (mut decisions, mut claims, mut claimed) = (Vec::new(), Vec::new(), Claimed::default());
    for waiter in snapshot.queue() {
        let decision = if waiter.cancelled {
            Decision::Cancelled
        } else if snapshot.is_absent(waiter) {
            Decision::Absent
        } else if let Some(planner) = Planner::new(snapshot, &pools, &claimed, waiter) {
            let (mut decision, way) = decide(&planner, &decisions);
            if snapshot.is_asking(waiter) {
                decision = questions::before(decision, &planner, &decisions);
                claims = planner.claims;
            } else {
                let theirs = planner.claims;
                claimed.keep(&mut pools, waiter, &theirs, (&decision, way.as_ref()));
            }
            decision
        } else {
            Decision::Ask(Question::Queue)
        };
        decisions.push((waiter, decision));
    }
    Schedule { pools, decisions, claims }
}

/// For each pool, the devices that must be inspected before their state is known.
pub(crate) fn uninspected(snapshot: &Snapshot<'_>) -> Vec<Vec<usize>> {
    PoolView::all(snapshot).iter().map(PoolView::uninspected).collect()
}

/// The leases that are being ended although no waiter needs that any more.
pub(crate) fn needless(snapshot: &Snapshot<'_>) -> Vec<LeaseId> {
    let leases = snapshot.state.ledger.leases.iter();
    let ending = leases.filter(|lease| lease.ending.is_some() && !lease.is_releasing());
    let mut ids: Vec<_> = ending.map(|lease| lease.id.clone()).collect();
    if !ids.is_empty() {
        let mut needed = BTreeSet::new();
        for (_, decision) in schedule(snapshot).decisions {
            if let Decision::Wait(wait) = decision {
                needed.extend(wait.ends.iter().map(|end| &end.lease.id));
            }
        }
        ids.retain(|id| !needed.contains(id));
    }
    ids
}

/// Grants what can be had now. Otherwise the request waits, if that can help in the time it has left.
fn decide<'a>(
    planner: &Planner<'_, 'a>,
    ahead: &[(&'a Waiter, Decision<'a>)],
) -> (Decision<'a>, Option<Way<'a>>) {
    let (waiter, now) = (planner.waiter, planner.snapshot.now);
    let until = |when| match when {
        When::Soon => waiter.deadline(),
        When::Later => waiter.began.saturating_add(waiter.wait),
        When::Now | When::Never => waiter.began,
    };
    let patience = [When::Later, When::Soon].into_iter().find(|when| now < until(*when));
    let plan = planner.plan(patience.unwrap_or(When::Now));
    let lacks = plan.as_ref().err().filter(|shortage| shortage.when == When::Later);
    let may_start = waiter.terms.booking.is_none() || planner.prospect.booking.is_some();
    let way = lacks.filter(|_| may_start).and_then(|shortage| way::find(planner, shortage));
    let shortage = match by_its_booking(planner, plan) {
        Ok(plan) => return (Decision::Grant(plan), None),
        Err(shortage) => shortage,
    };
    let stay = watch::stay(planner, &shortage, way.as_ref());
    let until = if !stay.inherits.is_empty() {
        waiter.deadline().max(stay.until)
    } else if (waiter.process.is_some() && planner.is_curable(&shortage))
        || unplugged::is_for_plugging_in(planner.pools, &planner.claims, &shortage)
    {
        // Ill health often passes, so it costs nobody the place that they have waited for.
        until(When::Later)
    } else {
        until(shortage.when)
    };
    if now >= until {
        return (Decision::Refuse(shortage), None);
    }
    (Decision::Wait(watch::wait(planner, ahead, shortage, (way.as_ref(), stay), until)), way)
}

/// A request that names a booking starts within it, or not at all.
fn by_its_booking(
    planner: &Planner<'_, '_>,
    plan: Result<Plan, Shortage>,
) -> Result<Plan, Shortage> {
    let when = match (planner.prospect.booking, &plan) {
        _ if planner.waiter.terms.booking.is_none() => return plan,
        (_, Err(shortage)) if shortage.when == When::Never => return plan,
        (Some(slot), _) if slot.from <= planner.snapshot.now => return plan,
        (Some(_), _) => When::Later,
        (None, _) => When::Never,
    };
    let claims = plan.err().map_or_else(|| (0..planner.claims.len()).collect(), |it| it.claims);
    Err(Shortage { reason: Reason::Booking, when, claims, room: None })
}
