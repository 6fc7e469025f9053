//! Status and explanations: the scheduler's decisions, with nothing changed and nothing downloaded.

use std::time::Duration;

use super::error::AcquireError;
use super::facts::Facts;
use super::resolve::{self, Means};
use super::setup::Setup;
use super::{discovery, inspection, liveness, overlap, usage};
use crate::host::Liveness;
use crate::model::{Caller, Ip, LifeSigns, Owner, OwnerKind, ReleaseCause, Request, State};
use crate::report::{self, Explanation, PoolStatus, Status, Waited};
use crate::schedule::{Decision, Holders, Question, schedule, uninspected};
use crate::store::{self, StoreError, records};

pub(super) fn status(setup: &Setup) -> Result<Status, StoreError> {
    let (mut state, mut facts, mut pools) = (live_state(setup)?, Facts::new(setup), Vec::new());
    let found: Vec<_> = setup.pools.iter().map(|pool| discovery::current(setup, pool)).collect();
    let overlaps =
        overlap::check_all(setup, &Vec::from_iter(found.iter().map(|it| it.as_ref().ok())));
    for ((pool, found), overlap) in setup.pools.iter().zip(found).zip(overlaps) {
        pools.push(PoolStatus {
            name: pool.name.clone(),
            vendor: pool.vendor.kind().to_owned(),
            error: found.as_ref().err().or(overlap.as_ref()).map(ToString::to_string),
            mark: state.marks.on_pool(&pool.name).cloned(),
            links: found.as_ref().map(|it| it.inventory.links.clone()).unwrap_or_default(),
        });
        found.into_iter().for_each(|found| facts.add_pool(found));
    }
    if state.ledger.waiting.iter().any(|waiter| waiter.binds()) {
        facts.add_numa_nodes();
    }
    facts.holders = Some(Holders { dead: Vec::new(), absent: liveness::absent(setup, &state) });
    let open = uninspected(&facts.snapshot(&state, None));
    let open = facts.pools.iter_mut().zip(open.iter().map(Vec::as_slice));
    inspection::inspect_all(setup, open.filter(|(_, devices)| !devices.is_empty()).collect());
    let seen = usage::look(setup, &mut state, &facts.pools);
    let snapshot = facts.snapshot(&state, None);
    let status = report::status(&snapshot, &schedule(&snapshot), pools);
    Ok(seen.add_to(setup, &state, report::fold_on_demand(status, &facts.pools)))
}

pub(super) fn explain(
    setup: &Setup,
    request: &Request,
    caller: Option<&Caller>,
) -> Result<Explanation, AcquireError> {
    let state = live_state(setup)?;
    let owner = Owner::new(OwnerKind::Process, "", LifeSigns::default());
    let mut waiter = resolve::arrive(setup, &owner, request, caller)?;
    (waiter.wait, waiter.unsaid.wait) = (Duration::ZERO, request.wait != Some(Duration::ZERO));
    let means = Means { is_preview: true, ..Means::default() };
    let mut facts = resolve::resolve(setup, &mut waiter, request, means)?;
    facts.add_queue(&state);
    facts.knows_renames = true;
    facts.holders = Some(Holders { dead: Vec::new(), absent: liveness::absent(setup, &state) });
    facts.pools.iter_mut().for_each(|pool| pool.capabilities.chooses = false);
    loop {
        let snapshot = facts.snapshot(&state, Some(&waiter));
        let mut schedule = schedule(&snapshot);
        match schedule.take_last() {
            Decision::Ask(Question::Inspect { pool, devices }) => {
                inspection::inspect(setup, &mut facts.pools[pool], &devices);
            }
            decision => {
                let missing =
                    |ips: &Vec<Ip>| Some(ips.iter().find(|ip| ip.needs_download)?.id.clone());
                let downloads = facts.ips.iter().map(missing).collect();
                let waited = Waited { time: None, limit: setup.policy.max_wait };
                return Ok(report::explain(
                    &snapshot,
                    &schedule,
                    &(&waiter, decision),
                    downloads,
                    waited,
                    !setup.policy.wait_of(request).is_zero(),
                ));
            }
        }
    }
}

/// The state as it would be after a reclaim.
pub(super) fn live_state(setup: &Setup) -> Result<State, StoreError> {
    let mut state = store::read(&setup.store)?;
    // Joiners go first, since they keep others alive.
    for is_joiner in [true, false] {
        state.ledger.leases.retain_mut(|lease| {
            let is_dead = lease.joins.is_some() == is_joiner
                && liveness::of_lease(setup, lease).0 == Liveness::Dead;
            if is_dead {
                lease.begin_release(None, ReleaseCause::Reclaimed);
            }
            !is_dead || records::is_worked_on(&setup.store, &lease.id)
        });
        state.ledger.note_joiners();
    }
    state.ledger.waiting.retain(|waiter| !waiter.cancelled && !liveness::is_gone(waiter));
    Ok(state)
}
