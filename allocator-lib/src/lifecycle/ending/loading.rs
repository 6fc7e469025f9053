//! Holds an ending back while a card of its lease is being loaded.

use crate::lifecycle::setup::Setup;
use crate::model::LeaseId;
use crate::store::{self, StoreError, records};

/// Whether a vendor is at work for the lease `id`, which must be in the state `ending` already. No load
/// begins in that state, so the answer turns false within the pool's `program_timeout`, and stays so.
pub(super) fn is_under_way(setup: &Setup, id: &LeaseId) -> Result<bool, StoreError> {
    let mut transaction = store::lock(&setup.store)?;
    let Some(lease) = transaction.state.ledger.lease_mut(id).filter(|it| !it.is_releasing()) else {
        return Ok(false);
    };
    if let Some(lock) = records::work_lock(&setup.store, id)? {
        // A process that another thread has just forked may have a copy.
        let _ = lock.unlock();
        return Ok(false);
    }
    if lease.is_signalled() && !std::mem::replace(&mut lease.reported.has_delayed, true) {
        transaction.save_ledger()?;
    }
    Ok(true)
}
