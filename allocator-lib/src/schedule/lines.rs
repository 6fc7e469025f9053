//! The future of one pool's devices, as the forecast hands them from one waiter to the next.

use std::collections::BTreeSet;
use std::ops::Index;
use std::time::Duration;

use super::device_set::DeviceSet;
use super::pool_view::{PoolView, Slot};
use super::snapshot::Snapshot;
use super::tenure::Tenure;
use crate::model::Waiter;

pub(super) const NEVER: Duration = Duration::MAX;

/// Up to so many devices are looked at one by one, rather than sought in the order of the whole pool.
const FEW: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Blocker<'a> {
    Holder(Tenure<'a>),
    Waiter(&'a Waiter),
    Booking(Slot<'a>),
}

/// One device's future.
#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    pub(super) free: Duration,
    /// When it is free if everyone until then overstays, and has to be ended.
    pub(super) latest: Duration,
    /// Who has it until then.
    pub(super) last: Option<Blocker<'a>>,
}

pub(super) struct Lines<'a> {
    now: Duration,
    /// By position.
    each: Vec<Line<'a>>,
    /// The devices as they come free for other requests, and for low ones.
    orders: [BTreeSet<(Duration, usize)>; 2],
}

impl<'a> Lines<'a> {
    pub(super) fn new(snapshot: &Snapshot<'a>, view: &PoolView<'a>) -> Self {
        let each = (0..view.size()).map(|at| line(snapshot, view, at)).collect();
        let mut lines = Self { now: snapshot.now, each, orders: Default::default() };
        let order = |is_low| (0..view.size()).map(|at| (lines.free_for(at, is_low), at)).collect();
        lines.orders = [false, true].map(order);
        lines
    }

    /// When a device comes free for a request. A low one ends nobody.
    pub(super) fn free_for(&self, at: usize, is_low: bool) -> Duration {
        match self.each[at].last {
            Some(Blocker::Holder(it)) if is_low => {
                it.until.filter(|until| *until > self.now).unwrap_or(NEVER)
            }
            _ => self.each[at].free,
        }
    }

    /// At least the first `count` of `among` to come free, in no order, each after its time.
    pub(super) fn first(
        &self,
        among: &DeviceSet,
        is_low: bool,
        count: usize,
    ) -> Vec<(Duration, usize)> {
        if among.len() <= FEW.max(count) {
            return among.iter().map(|at| (self.free_for(at, is_low), at)).collect();
        }
        let order = self.orders[usize::from(is_low)].iter().copied();
        order.filter(|(_, at)| among.contains(*at)).take(count).collect()
    }

    /// Keeps those of `among` that come free before `start` for the waiter that starts then.
    pub(super) fn keep(&mut self, among: &DeviceSet, start: Duration, waiter: &'a Waiter) {
        let early: Vec<_> = if among.len() <= FEW {
            among.iter().filter(|at| self.each[*at].free < start).collect()
        } else {
            let early = self.orders[0].range(..(start, 0)).map(|(_, at)| *at);
            early.filter(|at| among.contains(*at)).collect()
        };
        early.into_iter().for_each(|at| self.set(at, start, waiter));
    }

    /// Gives a device to a waiter until `end`, or at the worst until `latest`.
    pub(super) fn lend(&mut self, at: usize, waiter: &'a Waiter, end: Duration, latest: Duration) {
        self.each[at].latest = latest;
        if self.each[at].free <= end {
            self.set(at, end, waiter);
        }
    }

    fn set(&mut self, at: usize, free: Duration, waiter: &'a Waiter) {
        let before = [false, true].map(|is_low| self.free_for(at, is_low));
        for (order, before) in self.orders.iter_mut().zip(before).filter(|it| it.1 != free) {
            order.remove(&(before, at));
            order.insert((free, at));
        }
        (self.each[at].free, self.each[at].last) = (free, Some(Blocker::Waiter(waiter)));
    }
}

impl<'a> Index<usize> for Lines<'a> {
    type Output = Line<'a>;

    fn index(&self, at: usize) -> &Line<'a> {
        &self.each[at]
    }
}

fn line<'a>(snapshot: &Snapshot<'a>, view: &PoolView<'a>, at: usize) -> Line<'a> {
    let (device, tenures) = (&view.devices[at], Vec::from_iter(view.tenures(snapshot, at)));
    let ends = tenures.iter().map(|tenure| (tenure.expected().unwrap_or(NEVER), *tenure));
    let is_taken = view.is_occupied(at)
        || (device.heir.is_none() && device.former.iter().any(|it| it.0.is_awaited(snapshot.now)));
    let (free, last) = match ends.max_by_key(|(end, _)| *end) {
        Some((end, tenure)) => (end, Some(Blocker::Holder(tenure))),
        None if is_taken => (NEVER, None),
        None => (snapshot.now, None),
    };
    let latest = tenures.iter().filter_map(Tenure::promised).fold(free, Duration::max);
    Line { free, latest, last }
}
