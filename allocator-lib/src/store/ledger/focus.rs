//! A focus: what an operation is about, so that the rest of the ledger can stay unread.

use super::index::{Entry, Word};
use crate::model::{Lease, LeaseId, Owner, PoolDevices, PoolName};

pub(crate) struct Focus {
    /// The leases that have any of these are read. They are sorted.
    words: Vec<Word>,
    /// So are all the leases of these pools.
    pools: Vec<PoolName>,
    /// If what it does can change who gets what: the pools that it asks for.
    asks_for: Option<Vec<PoolName>>,
}

impl Focus {
    /// One lease, to read it or to change what nobody else goes by.
    pub(crate) fn lease(id: &LeaseId) -> Self {
        Self::name(id.as_str())
    }

    /// The leases whose own id or whose owner's is `name`.
    pub(crate) fn name(name: &str) -> Self {
        Self { words: vec![Word::name(name)], pools: Vec::new(), asks_for: None }
    }

    /// With the queue too, if that waits for the same pools.
    pub(crate) fn and_rivals(self) -> Self {
        Self { asks_for: Some(Vec::new()), ..self }
    }

    /// All that can stand in the way of a grant from `pools` to `owner`.
    pub(crate) fn grant(owner: &Owner, pools: &[PoolDevices]) -> Self {
        let mut words = vec![Word::name(&owner.id)];
        for pool in pools {
            for device in pool.devices() {
                words.push(Word::device(&pool.name, device.id.as_str()));
                words.extend(device.nodes.iter().map(|node| Word::path(node)));
            }
            words.extend(pool.numbers.iter().flatten().copied().map(Word::number));
        }
        words.sort_unstable();
        let name = |pool: &PoolDevices| pool.name.clone();
        Self {
            words,
            pools: pools.iter().filter(|pool| pool.left_out.is_none()).map(name).collect(),
            asks_for: Some(pools.iter().map(name).collect()),
        }
    }

    /// Whether what it does can change who gets what.
    pub(crate) fn has_rivals(&self) -> bool {
        self.asks_for.is_some()
    }

    pub(super) fn includes(&self, entry: Entry<'_>) -> bool {
        entry.pool.is_none_or(|pool| self.pools.contains(pool))
            || entry.words().any(|word| self.words.binary_search(&word).is_ok())
    }

    /// Whether it concerns a queue that waits for `pool`, given the `leases` that it includes.
    pub(super) fn concerns_queue_for(&self, pool: &PoolName, leases: &[Lease]) -> bool {
        let is_meant = |it: &&Lease| self.words.binary_search(&Word::name(it.id.as_str())).is_ok();
        self.asks_for.as_ref().is_some_and(|asks_for| {
            asks_for.contains(pool) || leases.iter().filter(is_meant).any(|it| it.uses(pool))
        })
    }
}
