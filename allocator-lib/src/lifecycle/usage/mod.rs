//! Samples how busy devices and their holders are, and keeps that with their leases.

pub(super) mod lapses;
mod status;
mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::discovery;
use super::setup::Setup;
use crate::host::clock::uptime;
use crate::model::{Lease, LeaseId, Ledger, Sample, sampling_interval};
use crate::store::{self, StoreError};
pub(super) use status::look;
use survey::Survey;

/// The time between the samples of `lease`.
pub(super) fn interval(setup: &Setup, lease: &Lease) -> Duration {
    let limits = lease.devices.iter().filter_map(|it| setup.pool(&it.pool)?.policy.idle_after);
    sampling_interval(limits.min())
}

/// Samples those of `leases` that nobody else has just sampled. Call it without the store's lock.
pub(super) fn sample(setup: &Setup, leases: &[LeaseId]) -> Result<(), StoreError> {
    let ledger = store::read(&setup.store)?.ledger;
    let is_due = |lease: &&Lease| {
        lease.observed.as_ref().is_none_or(|seen| seen.at + interval(setup, lease) / 2 <= uptime())
    };
    let leases: BTreeSet<_> = leases.iter().collect();
    let due: Vec<_> =
        ledger.leases.iter().filter(|it| leases.contains(&it.id)).filter(is_due).collect();
    let wanted: BTreeSet<_> =
        due.iter().flat_map(|it| &it.devices).map(|it| (&it.pool, &it.id)).collect();
    let pools = setup.pools.iter().filter(|pool| due.iter().any(|lease| lease.uses(&pool.name)));
    let found =
        |pool| discovery::known(setup, pool).or_else(|| discovery::current(setup, pool).ok());
    let pools: Vec<_> = pools.filter_map(found).collect();
    let is_wanted = |pool: &_, id: &_| wanted.contains(&(pool, id));
    let samples = Survey::take(setup, &ledger, &pools, is_wanted).samples(setup, &ledger, due);
    if samples.is_empty() {
        return Ok(());
    }
    let mut transaction = store::lock(&setup.store)?;
    record(&mut transaction.state.ledger, &samples);
    transaction.save_ledger()
}

fn record(ledger: &mut Ledger, samples: &[(LeaseId, Sample)]) {
    let samples: BTreeMap<_, _> = samples.iter().map(|(id, sample)| (id, sample)).collect();
    for lease in &mut ledger.leases {
        if let Some(sample) = samples.get(&lease.id) {
            let observed = lease.observed.get_or_insert_default();
            observed.add(sample);
            // The next time that it is idle for too long is news again.
            lease.reported.idle &= !observed.idle.is_zero();
        }
    }
}
