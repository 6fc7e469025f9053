//! How much of a device its sharers take: a slot each, and some of its memory.

use super::pool_view::PoolView;
use crate::model::LeasedDevice;

impl PoolView<'_> {
    /// The bytes that a sharer takes of the device at `position`. One that names no `memory` takes what
    /// falls to a slot, so that as many of those fit as there are slots.
    pub(super) fn portion(&self, position: usize, memory: Option<u64>) -> u64 {
        memory.unwrap_or_else(|| self.memory(position) / self.slots())
    }

    /// The bytes that `sharers` leave of it.
    pub(crate) fn memory_left<'l>(
        &self,
        position: usize,
        sharers: impl Iterator<Item = &'l LeasedDevice>,
    ) -> u64 {
        let portions = sharers.map(|sharer| self.portion(position, sharer.memory));
        portions.fold(self.memory(position), u64::saturating_sub)
    }

    /// The millionths of it that its sharers take. They gather on the fullest that has room.
    pub(super) fn fullness(&self, position: usize) -> usize {
        const WHOLE: u64 = 1_000_000;
        let part = |leased: &LeasedDevice| match leased.memory {
            Some(bytes) => bytes.saturating_mul(WHOLE) / self.memory(position).max(1),
            None => WHOLE / self.slots(),
        };
        let sharers = self.holders(position).iter().filter(|(_, leased)| leased.shared);
        let parts = sharers.map(|(_, leased)| part(leased).clamp(1, WHOLE));
        usize::try_from(parts.sum::<u64>()).unwrap_or(usize::MAX)
    }

    fn memory(&self, position: usize) -> u64 {
        self.pool.devices()[position].memory.unwrap_or(0)
    }

    fn slots(&self) -> u64 {
        u64::try_from(self.pool.policy.max_shared.max(1)).unwrap_or(u64::MAX)
    }
}
