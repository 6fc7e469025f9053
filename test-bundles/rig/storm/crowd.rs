//! The crowd: holders that stay through many stories, and keep a large pool nearly full.

use std::sync::atomic::{AtomicU32, Ordering};

use super::holder::Holder;
use super::{Worker, saw};

/// What each worker's lodgers hold between them. That leaves 6 of the pool's 48 devices.
const SHARE: u32 = 7;

pub(super) struct Crowd {
    pub(super) pool: &'static str,
    held: AtomicU32,
}

pub(super) struct Lodger {
    holder: Holder,
    count: u32,
}

impl Crowd {
    /// Most rounds crowd the pool that has no vendor to call.
    pub(super) fn of_round(seed: u64) -> Self {
        Self { pool: if seed % 8 == 1 { "farm" } else { "nic" }, held: AtomicU32::new(0) }
    }
}

impl Worker<'_> {
    /// Fills this worker's share: at first with one lease, and later with small ones.
    pub(super) fn move_in(&mut self) {
        let (crowd, is_first) = (&self.storm.crowd, self.serial == 0);
        while let room @ 1.. = SHARE - self.lodgers.iter().map(|it| it.count).sum::<u32>() {
            let count = if is_first { room } else { 1 + self.below(room.min(3)) };
            let (way, ask) = (self.way(), self.ask(&format!("{}={count}", crowd.pool), count));
            let holder = self.begin(way, &ask);
            if holder.is_settled() {
                self.note_crowded_grant();
                crowd.held.fetch_add(count, Ordering::Relaxed);
                self.lodgers.push_back(Lodger { holder, count });
            } else {
                self.finish(holder);
            }
        }
    }

    /// Ends the oldest lodger, which must have kept its devices all this time. Returns whether there was one.
    pub(super) fn move_out(&mut self) -> bool {
        let Some(Lodger { mut holder, count }) = self.lodgers.pop_front() else { return false };
        self.watch(&mut holder);
        self.storm.crowd.held.fetch_sub(count, Ordering::Relaxed);
        self.finish(holder);
        saw("workloads");
        true
    }

    /// Counts a grant in the crowd's pool, if that was full enough for devlease to leave devices unread.
    pub(super) fn note_crowded_grant(&self) {
        if self.storm.crowd.held.load(Ordering::Relaxed) >= 32 {
            saw("grants in a pool with 32 or more held");
        }
    }
}
