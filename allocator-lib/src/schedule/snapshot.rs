//! The snapshot: all that the scheduler is told.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use super::queue;
use crate::model::{
    DeviceId, Lease, LeaseId, Policy, PoolDevices, PoolName, PoolPolicy, State, Waiter, numa,
};

/// The host at one moment.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot<'a> {
    pub(crate) state: &'a State,
    /// The pools that have been looked at. They need not be all.
    pub(crate) pools: &'a [PoolDevices],
    /// The NUMA nodes, if they have been looked at.
    pub(crate) numa_nodes: Option<&'a [numa::Node]>,
    /// What a check of the holders and waiters has found, if there has been one.
    pub(crate) holders: Option<&'a Holders>,
    /// Whether the ledger has been checked for cards that have lost their names.
    pub(crate) knows_renames: bool,
    /// The request of the process that asks, and the choices that vendors have made for it.
    pub(crate) asking: Option<(&'a Waiter, &'a Choices)>,
    /// The time since boot.
    pub(crate) now: Duration,
    /// The same moment by the wall clock, which only bookings and reports go by.
    pub(crate) wall: SystemTime,
    pub(crate) rules: &'a dyn Rules,
    pub(crate) supposed: Supposed<'a>,
}

/// The host's configuration. A lease can reach into pools whose devices have not been looked at.
pub(crate) trait Rules {
    fn host(&self) -> &Policy;
    fn pool(&self, name: &PoolName) -> Option<&PoolPolicy>;
}

/// What the scheduler pretends, to find out what would follow from it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Supposed<'a> {
    /// These leases, in the order of their ids, are over.
    pub(super) ended: &'a [&'a LeaseId],
    /// A request is granted no earlier than this.
    pub(super) start: Duration,
    /// This lease lasts until then.
    pub(super) extended: Option<(&'a LeaseId, Duration)>,
}

/// The devices that vendors have chosen, by the claim's position.
pub(crate) type Choices = BTreeMap<usize, Vec<DeviceId>>;

/// The outcome of a check. Whoever it doesn't name counts as alive.
#[derive(Debug, Default)]
pub(crate) struct Holders {
    /// Leases whose holder is dead, and whose devices still need the vendor's clean-up, sorted.
    pub(crate) dead: Vec<LeaseId>,
    /// Waiters that couldn't take their turn now, being stopped or frozen.
    pub(crate) absent: Vec<LeaseId>,
}

impl<'a> Snapshot<'a> {
    /// The requests to decide on, in order.
    pub(super) fn queue(&self) -> impl Iterator<Item = &'a Waiter> + use<'a> {
        let (ledger, asking) = (&self.state.ledger, self.asking.map(|(waiter, _)| waiter));
        let place = |waiter| queue::place(ledger, waiter, self.rules.host().order, self.now);
        ledger.waiting[..asking.map_or(ledger.waiting.len(), place)].iter().chain(asking)
    }

    /// The whole queue and the request that asks, in no order.
    pub(super) fn everyone(&self) -> impl Iterator<Item = &'a Waiter> {
        let others = self.state.ledger.waiting.iter().filter(|it| !self.is_asking(it));
        others.chain(self.asking.map(|(waiter, _)| waiter))
    }

    /// The waiter with this id, if it could take its turn.
    pub(crate) fn present(&self, id: &LeaseId) -> Option<&'a Waiter> {
        self.state.ledger.waiter(id).filter(|it| !it.cancelled && !self.is_absent(it))
    }

    /// A time of the wall clock, counted from the boot.
    pub(super) fn since_boot(&self, time: SystemTime) -> Duration {
        match time.duration_since(self.wall) {
            Ok(ahead) => self.now.saturating_add(ahead),
            Err(past) => self.now.saturating_sub(past.duration()),
        }
    }

    /// A time since the boot by the wall clock, to the nearest second, unless no calendar has it.
    pub(crate) fn by_the_wall(&self, time: Duration) -> Option<SystemTime> {
        const YEAR_10000: u64 = 253_402_300_800;
        let exact = self.since_epoch(time)?.checked_add(Duration::from_millis(500))?;
        let seconds = Some(exact.as_secs()).filter(|seconds| *seconds < YEAR_10000)?;
        Some(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
    }

    /// A time since the boot, put off until the wall clock's next full minute.
    pub(super) fn on_the_minute(&self, time: Duration) -> Duration {
        let past = |it: Duration| Duration::new(it.as_secs() % 60, it.subsec_nanos());
        let past = self.since_epoch(time).map(past).unwrap_or_default();
        time.saturating_add(Duration::from_secs(60) - past)
    }

    fn since_epoch(&self, time: Duration) -> Option<Duration> {
        let now = self.wall.duration_since(SystemTime::UNIX_EPOCH).ok()?;
        now.checked_add(time)?.checked_sub(self.now)
    }

    pub(super) fn is_asking(&self, waiter: &Waiter) -> bool {
        self.asking.is_some_and(|(asking, _)| asking.id == waiter.id)
    }

    pub(super) fn is_absent(&self, waiter: &Waiter) -> bool {
        !self.is_asking(waiter) && self.holders.is_some_and(|it| it.absent.contains(&waiter.id))
    }

    /// Whether only a clean-up stands between the lease's devices and their next holder.
    pub(crate) fn is_over(&self, lease: &Lease) -> bool {
        lease.is_releasing()
            || self.supposed.ended.binary_search(&&lease.id).is_ok()
            || self.holders.is_some_and(|it| it.dead.binary_search(&lease.id).is_ok())
    }
}
