//! What the scheduler can decide for one request.

use std::time::Duration;

use super::availability::When;
use super::claim_view::ClaimView;
use super::pool_view::PoolView;
use super::queue::Stay;
use crate::model::numa::Binding;
use crate::model::{BookingName, EndReason, Lease, LeaseId, Waiter};

/// What the scheduler has decided.
pub(crate) struct Schedule<'a> {
    /// The snapshot's pools, with who has each device and whom it is kept for.
    pub(crate) pools: Vec<PoolView<'a>>,
    /// In the order of the queue.
    pub(crate) decisions: Vec<(&'a Waiter, Decision<'a>)>,
    /// What the last decision was based on: where each device stands towards each claim.
    pub(crate) claims: Vec<ClaimView<'a>>,
}

impl<'a> Schedule<'a> {
    /// Takes out the decision on the snapshot's own request.
    pub(crate) fn take_last(&mut self) -> Decision<'a> {
        self.decisions.pop().map_or(Decision::Absent, |(_, decision)| decision)
    }
}

pub(crate) enum Decision<'a> {
    /// It can have these devices now.
    Grant(Plan),
    /// It stays in the queue, or joins it.
    Wait(Wait<'a>),
    /// Waiting can't help, or it has waited for as long as it may.
    Refuse(Shortage),
    /// A fact is missing.
    Ask(Question),
    /// An operator has ended its wait.
    Cancelled,
    /// It keeps its place, and nothing is kept for it, until its process runs again.
    Absent,
}

/// A fact that the scheduler needs. Each is too costly to gather for every start.
#[derive(Debug, PartialEq)]
pub(crate) enum Question {
    /// The devices and NUMA nodes that others in the queue wait for.
    Queue,
    /// Whether the holders of these leases, and the waiters, are still there.
    Holders(Vec<LeaseId>),
    /// What these dead holders' devices are like once their vendors have cleaned up.
    CleanUp(Vec<LeaseId>),
    /// The health and the users of these free devices of one of the snapshot's pools.
    Inspect { pool: usize, devices: Vec<usize> },
    /// Whether any card that is remembered has lost its name.
    Renames,
    /// Which `count` of `free` the vendor chooses for one claim.
    Choose { claim: usize, pool: usize, free: Vec<usize>, count: usize },
}

/// The devices for each claim that is met.
pub(crate) struct Plan {
    pub(crate) picks: Vec<Pick>,
    pub(crate) numa: Option<Binding>,
    /// The booking that it takes up.
    pub(crate) booking: Option<BookingName>,
    /// The time of its lease: the request's own, or the rest of that booking.
    pub(crate) time: Option<Duration>,
    /// Whether it leaves out an optional claim or a preferred binding.
    pub(crate) is_partial: bool,
}

/// One device of a plan. Its numbers are positions: of the claim in the request, the pool in the
/// snapshot, the device in the pool and the build in the claim.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Pick {
    pub(crate) claim: usize,
    pub(crate) pool: usize,
    pub(crate) device: usize,
    pub(crate) build: Option<usize>,
    /// Whether others are already using it.
    pub(crate) is_joined: bool,
    /// Whether it has another user's data.
    pub(crate) needs_clearing: bool,
    /// Whether it seems not to hold the build.
    pub(crate) needs_load: bool,
}

/// Why there is no plan now.
pub(crate) struct Shortage {
    pub(crate) reason: Reason,
    /// When there could be one.
    pub(crate) when: When,
    /// The claims to wait for, which are all but the optional ones that can't be met in time.
    pub(crate) claims: Vec<usize>,
    /// The room on NUMA nodes to wait for, if that is what it lacks.
    pub(crate) room: Option<Box<Binding>>,
}

/// `count` is that of the request's claims on the pool of `claim`.
#[derive(Debug)]
pub(crate) enum Reason {
    Devices {
        claim: usize,
        count: usize,
    },
    RequestCap {
        claim: usize,
        count: usize,
        cap: usize,
    },
    /// `awaited` is what the user's earlier requests wait for.
    UserCap {
        claim: usize,
        count: usize,
        cap: usize,
        awaited: usize,
    },
    Numa(String),
    /// The booking that it names has not begun, or is none that it can take up.
    Booking,
}

/// A stay in the queue, and what besides a change of the ledger can end it.
pub(crate) struct Wait<'a> {
    pub(crate) shortage: Shortage,
    /// When to decide again in any case, by the time since boot.
    pub(crate) until: Duration,
    /// The holders whose death could serve it.
    pub(crate) leases: Vec<&'a Lease>,
    /// The nearest waiters ahead. They watch whatever is kept for them.
    pub(crate) waiters: Vec<&'a Waiter>,
    /// Whether it is first in line for a device that gives no sign when it comes free.
    pub(crate) polls: bool,
    /// All the holders that it needs ended now, with those whose ending is under way.
    pub(crate) ends: Vec<End<'a>>,
    /// The holders in its way that are overdue or idle, and may only be warned.
    pub(crate) warns: Vec<(&'a Lease, EndReason)>,
    /// The holders in its way whose use it is to sample, each with how long it may be idle.
    pub(crate) samples: Vec<(&'a Lease, Duration)>,
    pub(crate) stay: Stay,
}

/// A holder that a waiter is to end. An ending that is under way keeps the times that it has.
#[derive(Clone, Copy)]
pub(crate) struct End<'a> {
    pub(crate) lease: &'a Lease,
    pub(crate) reason: EndReason,
    pub(crate) notice: Duration,
    pub(crate) grace: Duration,
}

/// A waiter's way to its devices. Moments count from the boot.
pub(super) struct Way<'a> {
    /// When it can start, if the holders keep to their times.
    pub(super) start: Duration,
    /// When it can start if they all have to be ended.
    pub(super) latest: Duration,
    /// The holders to end now, with those whose ending is under way.
    pub(super) ends: Vec<End<'a>>,
    /// When the next of the others is to be ended.
    pub(super) next: Option<Duration>,
    /// The devices that it will get, by pool and position, if holders are being ended for it.
    pub(super) inherits: Option<Vec<(usize, usize)>>,
}
