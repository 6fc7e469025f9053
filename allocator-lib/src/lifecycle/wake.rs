//! Changes the ledger, and wakes the waiters that the change concerns.

use super::facts::Facts;
use super::liveness;
use super::setup::Setup;
use crate::host::clock::uptime;
use crate::host::fence::Gates;
use crate::host::wake;
use crate::model::{Lease, LeaseId, State};
use crate::schedule::{Decision, Wait, queue, schedule};
use crate::store::{self, Focus, StoreError, Transaction, records};

/// Saves, unlocks, and wakes `followers` and all whose decision may have changed.
pub(super) fn commit(
    setup: &Setup,
    mut transaction: Transaction<'_>,
    followers: &[LeaseId],
) -> Result<(), StoreError> {
    let mut moved = queue::arrange(&mut transaction.state.ledger, setup.policy.order, uptime());
    moved.extend_from_slice(followers);
    transaction.save_ledger()?;
    after(setup, &transaction.unlock(), &moved);
    Ok(())
}

/// The waking of [`commit`], for a change that has been saved.
pub(super) fn after(setup: &Setup, state: &State, followers: &[LeaseId]) {
    followers.iter().for_each(|follower| call(setup, follower));
    concerned(setup, state);
}

/// Like [`commit`], for a change of one lease. A queue for other pools is not looked at.
pub(super) fn commit_lease(
    setup: &Setup,
    mut transaction: Transaction<'_>,
    lease: &Lease,
) -> Result<(), StoreError> {
    if has_rivals(&transaction.state, lease) {
        return commit(setup, transaction, &[]);
    }
    transaction.save_ledger()
}

fn has_rivals(state: &State, lease: &Lease) -> bool {
    state.ledger.waiting.iter().any(|waiter| {
        waiter.pools().any(|pool| lease.uses(pool)) || (waiter.binds() && lease.numa.is_some())
    })
}

/// Changes a lease and its record, if it is still there and `change` returns true. Returns that.
pub(super) fn change_lease(
    setup: &Setup,
    id: &LeaseId,
    change: impl FnOnce(&mut Lease) -> bool,
) -> Result<bool, StoreError> {
    let mut transaction = store::lock_part(&setup.store, &Focus::lease(id).and_rivals())?;
    let Some(lease) = transaction.state.ledger.lease_mut(id) else { return Ok(false) };
    let before = lease.clone();
    if !change(lease) {
        return Ok(false);
    }
    let lease = lease.clone();
    records::write(&setup.store, &lease)?;
    if Gates::are_alike_for(&before, &lease) && !has_rivals(&transaction.state, &lease) {
        transaction.save_ledger_alone()?;
    } else {
        commit_lease(setup, transaction, &lease)?;
    }
    Ok(true)
}

/// Wakes the waiters whose turn has come, and those that watch a holder or a device, since they may
/// now have another to watch. Waking all would make a long queue slow.
pub(super) fn concerned(setup: &Setup, state: &State) {
    if state.ledger.waiting.is_empty() {
        return;
    }
    let mut facts = Facts::new(setup);
    facts.add_queue(state);
    let decisions = loop {
        // What can't be taken by those whose turn it is goes to the next.
        let decisions = schedule(&facts.snapshot(state, None)).decisions;
        let due = decisions.iter().filter(|(_, decision)| matches!(decision, Decision::Grant(_)));
        let absent = due.filter(|(waiter, _)| liveness::is_absent(setup, waiter));
        match absent.map(|(waiter, _)| waiter.id.clone()).collect::<Vec<_>>() {
            none if none.is_empty() => break decisions,
            absent => facts.holders.get_or_insert_default().absent.extend(absent),
        }
    };
    for (waiter, decision) in decisions {
        let only_follows =
            |wait: &Wait<'_>| wait.leases.is_empty() && !wait.polls && !wait.waiters.is_empty();
        let stays_asleep = matches!(&decision, Decision::Wait(wait) if only_follows(wait));
        // A process of the last release decides by rules of its own.
        if !stays_asleep || waiter.format_1.is_some() {
            call(setup, &waiter.id);
        }
    }
}

/// Wakes the waiters whose turn has come by `facts`, or who can now end a holder. That may be news
/// to them.
pub(super) fn due(facts: &Facts<'_>, state: &State, besides: &LeaseId) {
    if state.ledger.waiting.iter().all(|waiter| waiter.id == *besides) {
        return;
    }
    for (waiter, decision) in schedule(&facts.snapshot(state, None)).decisions {
        let is_due = match decision {
            Decision::Wait(wait) => wait
                .ends
                .iter()
                .any(|end| end.lease.ending.as_ref().is_none_or(|ending| ending.heir != waiter.id)),
            other => matches!(other, Decision::Grant(_)),
        };
        if is_due && waiter.id != *besides {
            call(facts.setup, &waiter.id);
        }
    }
}

pub(super) fn call(setup: &Setup, waiter: &LeaseId) {
    wake::wake(&setup.store.fifo(waiter));
}
