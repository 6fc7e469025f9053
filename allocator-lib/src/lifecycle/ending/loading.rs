//! Holds an ending back while a card of its lease is being loaded.

use crate::lifecycle::setup::Setup;
use crate::model::LeaseId;
use crate::store::{self, StoreError, records};

/// Whether a vendor is at work for the lease `id`, which must be in the state `ending` already. No load
/// begins in that state, so the answer turns false within the pool's `program_timeout`, and stays so.
pub(super) fn is_under_way(setup: &Setup, id: &LeaseId) -> Result<bool, StoreError> {
    let transaction = store::lock(&setup.store)?;
    if transaction.state.ledger.lease(id).is_none_or(|lease| lease.is_releasing()) {
        return Ok(false);
    }
    let lock = records::work_lock(&setup.store, id)?;
    // A process that another thread has just forked may have a copy.
    Ok(lock.inspect(|lock| drop(lock.unlock())).is_none())
}
