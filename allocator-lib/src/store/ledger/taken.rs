//! The devices that ordinary leases have, as the index tells without any lease being read.

use super::index::{Index, Word};
use crate::host::DeviceIds;
use crate::model::{NodeNumber, PoolName};

/// Those of one pool.
#[derive(Debug)]
pub(crate) struct Taken {
    pool: PoolName,
    /// They are sorted.
    devices: Vec<Word>,
    pub(crate) numbers: Vec<NodeNumber>,
    pub(crate) has_queue: bool,
}

impl Taken {
    /// Those of each pool that has at least `least`.
    pub(super) fn of(index: &Index, least: usize) -> Vec<Self> {
        let mut all = Vec::<Self>::new();
        for (pool, entry) in index.entries().filter_map(|entry| Some((entry.pool?, entry))) {
            let position = all.iter().rposition(|it| it.pool == *pool).unwrap_or_else(|| {
                let has_queue = index.wanted.as_ref().is_none_or(|wanted| wanted.contains(pool));
                let (devices, numbers) = Default::default();
                all.push(Self { pool: pool.clone(), devices, numbers, has_queue });
                all.len() - 1
            });
            all[position].devices.extend(entry.devices());
            all[position].numbers.extend(entry.numbers());
        }
        all.retain(|it| it.devices.len() >= least);
        all.iter_mut().for_each(|it| it.devices.sort_unstable());
        all
    }

    pub(crate) fn pool(&self) -> &PoolName {
        &self.pool
    }
}

impl DeviceIds for Taken {
    fn has(&self, id: &str) -> bool {
        self.devices.binary_search(&Word::device(&self.pool, id)).is_ok()
    }
}
