//! Reclaiming: finds dead holders and waiters, and takes back what they had.
//!
//! Each `state` here was read without the lock or has left it, as probes and vendors take their time.

use std::collections::{BTreeMap, BTreeSet};

use super::parallel::side_by_side;
use super::setup::Setup;
use super::{liveness, release, wake};
use crate::host::Liveness;
use crate::host::clock::uptime;
use crate::model::{FormerHolder, Lease, LeaseId, LifeSigns, ReleaseCause, State};
use crate::schedule::Holders;
use crate::store::{self, StoreError};

/// Releases every lease whose holder is dead. Returns how many there were.
pub(super) fn all(setup: &Setup) -> Result<usize, StoreError> {
    let state = store::read(&setup.store)?;
    end(setup, &find_dead(setup, &state, state.ledger.leases.iter())?)
}

/// Checks the holders of `leases`, and the queue. Leases that need no clean-up are released at once.
pub(super) fn check_and_release(
    setup: &Setup,
    state: &State,
    leases: &[LeaseId],
) -> Result<Holders, StoreError> {
    let (slow, quick): (Vec<&Lease>, Vec<&Lease>) = find_dead(setup, state, named(state, leases))?
        .into_iter()
        .partition(|lease| release::needs_clean_up(setup, lease));
    end(setup, &quick)?;
    let mut dead: Vec<_> = slow.into_iter().map(|lease| lease.id.clone()).collect();
    dead.sort_unstable();
    Ok(Holders { dead, absent: liveness::absent(setup, state) })
}

/// Releases those of these leases whose holders are dead.
pub(super) fn clean_up(setup: &Setup, state: &State, leases: &[LeaseId]) -> Result<(), StoreError> {
    end(setup, &find_dead(setup, state, named(state, leases))?).map(drop)
}

fn named<'s>(state: &'s State, ids: &[LeaseId]) -> impl Iterator<Item = &'s Lease> {
    let ids = BTreeSet::from_iter(ids);
    state.ledger.leases.iter().filter(move |lease| ids.contains(&lease.id))
}

fn end(setup: &Setup, dead: &[&Lease]) -> Result<usize, StoreError> {
    let freed =
        side_by_side(dead, |lease| release::end(setup, lease, Some(ReleaseCause::Reclaimed)));
    freed.into_iter().map(|freed| freed.map(usize::from)).sum()
}

/// Also records what else the search shows: a holder's process, a waiter that has gone, and a former
/// holder that is not coming back after all.
fn find_dead<'s>(
    setup: &Setup,
    state: &'s State,
    leases: impl Iterator<Item = &'s Lease>,
) -> Result<Vec<&'s Lease>, StoreError> {
    let (mut dead, mut found) = (Vec::new(), BTreeMap::new());
    for lease in leases {
        match liveness::of_lease(setup, lease) {
            (Liveness::Dead, _) => dead.push(lease),
            (_, Some(pid)) => {
                let life = LifeSigns::default().or_running(pid);
                found.extend(life.map(|life| (&lease.id, (&lease.owner.life, life))));
            }
            _ => {}
        }
    }
    let gone: Vec<_> = state.ledger.waiting.iter().filter(|it| liveness::is_gone(it)).collect();
    let stays_away = |former: &&FormerHolder| {
        former.is_awaited(uptime()) && liveness::returns_within(setup, &former.owner).is_none()
    };
    let away: Vec<_> = state.ledger.former.iter().filter(stays_away).collect();
    if found.is_empty() && gone.is_empty() && away.is_empty() {
        return Ok(dead);
    }

    let mut transaction = store::lock(&setup.store)?;
    let (ledger, mut followers) = (&mut transaction.state.ledger, Vec::new());
    for waiter in gone {
        followers.extend(ledger.dequeue(&waiter.id));
        // One that was only stopped still has its FIFO, and removes it itself.
        if liveness::is_dead(waiter) {
            let _ = std::fs::remove_file(setup.store.fifo(&waiter.id));
        }
    }
    for lease in &mut ledger.leases {
        if let Some((_, life)) = found.remove(&lease.id).filter(|it| *it.0 == lease.owner.life) {
            lease.owner.life = life;
        }
    }
    for former in ledger.former.iter_mut().filter(|former| away.contains(&&**former)) {
        former.kept_until = None;
    }
    wake::commit(setup, transaction, &followers).map(|()| dead)
}
