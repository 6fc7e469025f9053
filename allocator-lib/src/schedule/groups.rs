//! The devices of a pool that stand alike towards every request, and so need no look each.
//!
//! In a large pool nearly all are simply free, held, or kept for the head of the queue. So a decision
//! costs what is special in the pool, and a walk along the queue looks at each device about once.

use super::availability::is_stuck;
use super::pool_view::{Groups, Kept, PoolView};
use super::snapshot::Snapshot;
use crate::model::MarkKind;

impl Groups {
    /// The groups before anything is kept.
    pub(super) fn new(snapshot: &Snapshot<'_>, view: &PoolView<'_>) -> Self {
        let (pool, mut groups) = (view.pool, Self::default());
        for (at, device) in pool.devices().iter().enumerate() {
            let known = &view.devices[at];
            if known.mark.is_some_and(|mark| mark.kind == MarkKind::Cordoned)
                && !view.holders(at).iter().any(is_stuck)
            {
                groups.cordoned.insert(at);
            }
            let is_plain = !device.is_on_demand()
                && pool.fault(at).is_none()
                && known.mark.is_none()
                && known.heir.is_none()
                && known.booked.is_empty()
                && !known.former.iter().any(|(former, _)| former.is_awaited(snapshot.now));
            if !is_plain {
                continue;
            }
            groups.plain.insert(at);
            let holders = view.holders(at);
            let mut live = holders.iter().filter(|(lease, _)| !snapshot.is_over(lease)).zip(1..);
            if live.any(|((_, leased), count)| !leased.shared || count >= pool.policy.max_shared) {
                groups.held.insert(at);
            } else if holders.is_empty() && view.closed_by.is_none() && !view.is_occupied(at) {
                groups.free.insert(at);
            }
        }
        groups
    }

    /// Notes that the device at `position` is now kept in this way.
    pub(super) fn keep(&mut self, position: usize, kept: &Kept<'_>) {
        self.free.remove(position);
        if kept.sharers.is_none() && self.plain.contains(position) {
            self.kept.insert(position);
            self.lending.until = self.lending.until.max(kept.lending.until);
            self.lending.low_until = self.lending.low_until.max(kept.lending.low_until);
        }
    }
}
