//! The devices that ordinary leases have, as the index tells without any lease being read.

use super::index::{Index, Word};
use crate::host::DeviceSet;
use crate::model::{NodeNumber, PoolName};

/// Those of one pool.
#[derive(Debug)]
pub(crate) struct Taken {
    pool: PoolName,
    /// They are sorted.
    devices: Vec<Word>,
    pub(crate) numbers: Vec<NodeNumber>,
}

impl Taken {
    /// Those of each pool that has at least `least`, and no queue.
    pub(super) fn of(index: &Index, least: usize) -> Vec<Self> {
        let mut all = Vec::<Self>::new();
        for (pool, entry) in index.entries().filter_map(|entry| Some((entry.pool?, entry))) {
            let position = all.iter().rposition(|it| it.pool == *pool).unwrap_or_else(|| {
                all.push(Self { pool: pool.clone(), devices: Vec::new(), numbers: Vec::new() });
                all.len() - 1
            });
            all[position].devices.extend(entry.devices());
            all[position].numbers.extend(entry.numbers());
        }
        let is_calm =
            |pool: &PoolName| index.wanted.as_ref().is_some_and(|wanted| !wanted.contains(pool));
        all.retain(|it| it.devices.len() >= least && is_calm(&it.pool));
        all.iter_mut().for_each(|it| it.devices.sort_unstable());
        all
    }

    pub(crate) fn pool(&self) -> &PoolName {
        &self.pool
    }
}

impl DeviceSet for Taken {
    fn has(&self, id: &str) -> bool {
        self.devices.binary_search(&Word::device(&self.pool, id)).is_ok()
    }
}
