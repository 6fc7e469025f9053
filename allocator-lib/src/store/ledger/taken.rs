//! The devices that ordinary leases have, as the index tells without any lease being read.

use super::index::Word;
use super::text::Unread;
use crate::host::DeviceIds;
use crate::model::{NodeNumber, PoolName};
use crate::store::folders::{LEDGER, Store};

/// Leaving fewer out of a pool gains nothing.
const MANY: usize = 32;

/// A long ledger's index, read without the lock. It serves under the lock too, unless the ledger has changed.
pub(crate) struct Glance(pub(super) Unread);

/// Those of one pool.
#[derive(Debug)]
pub(crate) struct Taken {
    pool: PoolName,
    /// They are sorted.
    devices: Vec<Word>,
    pub(crate) numbers: Vec<NodeNumber>,
    pub(crate) has_queue: bool,
}

impl Glance {
    pub(crate) fn at(store: &Store) -> Option<Self> {
        // No lease is shorter, so most hosts are spared the look.
        const LEAST_BYTES: u64 = 100 * MANY as u64;
        let path = store.boot.join(LEDGER);
        let is_long = path.metadata().is_ok_and(|it| it.len() >= LEAST_BYTES);
        is_long.then(|| Unread::open(&path))?.map(Self)
    }

    /// Those of each pool that has many.
    pub(crate) fn taken(&self) -> Vec<Taken> {
        let index = &self.0.index;
        let mut all = Vec::<Taken>::new();
        for (pool, entry) in index.entries().filter_map(|entry| Some((entry.pool?, entry))) {
            let position = all.iter().rposition(|it| it.pool == *pool).unwrap_or_else(|| {
                let has_queue = index.wanted.as_ref().is_none_or(|wanted| wanted.contains(pool));
                let (devices, numbers) = Default::default();
                all.push(Taken { pool: pool.clone(), devices, numbers, has_queue });
                all.len() - 1
            });
            all[position].devices.extend(entry.devices());
            all[position].numbers.extend(entry.numbers());
        }
        all.retain(|it| it.devices.len() >= MANY);
        all.iter_mut().for_each(|it| it.devices.sort_unstable());
        all
    }
}

impl Taken {
    pub(crate) fn pool(&self) -> &PoolName {
        &self.pool
    }
}

impl DeviceIds for Taken {
    fn has(&self, id: &str) -> bool {
        self.devices.binary_search(&Word::device(&self.pool, id)).is_ok()
    }
}
