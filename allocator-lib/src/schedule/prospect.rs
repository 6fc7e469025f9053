//! A request's prospect: which booking it takes up, and until when it would have its devices.

use std::time::Duration;

use super::calendar;
use super::pool_view::{DeviceView, Lending, PoolView, Slot};
use super::snapshot::Snapshot;
use super::tenure::{self, Leeway};
use crate::model::Waiter;

#[derive(Clone, Copy)]
pub(super) struct Prospect<'a> {
    pub(super) booking: Option<Slot<'a>>,
    /// The time that its lease would get.
    pub(super) time: Option<Duration>,
    /// For how long it could keep the devices from others, at the worst.
    pub(super) length: Duration,
    /// When that would be over, by the time since boot.
    back_by: Duration,
    pub(super) leeway: Leeway,
    is_low: bool,
}

impl<'a> Prospect<'a> {
    pub(super) fn new(snapshot: &Snapshot<'a>, pools: &[PoolView<'a>], waiter: &Waiter) -> Self {
        let booking = taken_up(snapshot, pools, waiter);
        let start = snapshot.now.max(snapshot.supposed.start);
        let start = booking.map_or(start, |slot| slot.from.max(start));
        let time = booking.map_or(waiter.terms.time, |slot| time_in(snapshot, pools, waiter, slot));
        let mut length = tenure::length(snapshot, waiter, time).unwrap_or(Duration::MAX);
        if let Some((slot, time)) = booking.zip(time)
            && time <= slot.until.saturating_sub(slot.from.max(snapshot.now))
        {
            // The next booking may follow right on this one.
            length = length.min(slot.until.saturating_sub(start));
        }
        let (leeway, is_low) = (Leeway::of_request(snapshot, waiter), waiter.terms.is_low());
        Self { booking, time, length, back_by: start.saturating_add(length), leeway, is_low }
    }

    pub(super) fn takes_up(&self, slot: &Slot<'_>) -> bool {
        self.booking.is_some_and(|ours| ours.is(slot))
    }

    pub(super) fn has_booked(&self, device: &DeviceView<'_>) -> bool {
        device.booked.iter().any(|slot| self.takes_up(slot))
    }

    /// The first of others' bookings that would not find the device free.
    pub(super) fn clash(&self, device: &DeviceView<'a>) -> Option<Slot<'a>> {
        let others = device.booked.iter().filter(|slot| !self.takes_up(slot));
        others.filter(|slot| slot.from < self.back_by).min_by_key(|slot| slot.from).copied()
    }

    /// Backfill: whether it may use a device that is kept for a waiter.
    pub(super) fn may_borrow(&self, lending: Lending) -> bool {
        let limit = if self.is_low { lending.low_until } else { lending.until };
        self.leeway.is_enforced && self.back_by <= limit
    }
}

/// The booking that the request names, or else one of its user's that has begun and has room.
fn taken_up<'a>(
    snapshot: &Snapshot<'a>,
    pools: &[PoolView<'a>],
    waiter: &Waiter,
) -> Option<Slot<'a>> {
    if snapshot.state.bookings.is_empty() {
        return None;
    }
    let is_named = waiter.terms.booking.is_some();
    waiter.claims.iter().find_map(|resolved| {
        let view = pools.iter().find(|view| view.pool.name == resolved.claim.pool)?;
        view.bookings.iter().find(|it| calendar::is_meant_for(it.booking, waiter))?;
        (view.suited(&resolved.claim) & &view.booked).into_iter().find_map(|at| {
            let device = &view.devices[at];
            let is_in_use = |slot: &Slot<'_>| {
                view.holders(at).iter().any(|(it, _)| slot.is_taken_by(it) && !snapshot.is_over(it))
            };
            let is_open = |slot: &Slot<'_>| {
                slot.from <= snapshot.now && (resolved.claim.shared || !is_in_use(slot))
            };
            let meant =
                device.booked.iter().filter(|it| calendar::is_meant_for(it.booking, waiter));
            meant.copied().find(|slot| is_named || is_open(slot))
        })
    })
}

/// A request that names its booking and no time gets the rest of that. So does one that would run
/// into the next booking, if it names no time or has come a little late.
fn time_in(
    snapshot: &Snapshot<'_>,
    pools: &[PoolView<'_>],
    waiter: &Waiter,
    slot: Slot<'_>,
) -> Option<Duration> {
    let rest = slot.until.saturating_sub(slot.from.max(snapshot.now));
    let time = match waiter.terms.time {
        _ if waiter.unsaid.time && waiter.terms.booking.is_some() => return Some(rest),
        Some(default) if waiter.unsaid.time => Some(default.max(rest)),
        time => time,
    };
    let length = tenure::length(snapshot, waiter, time).unwrap_or(Duration::MAX);
    let end = slot.from.max(snapshot.now).saturating_add(length);
    let devices = pools.iter().flat_map(|view| view.booked.iter().map(|at| &view.devices[at]));
    let mut ours = devices.filter(|device| device.booked.iter().any(|it| it.is(&slot)));
    let is_followed = ours.any(|it| it.booked.iter().any(|next| next.overlaps(slot.until, end)));
    let is_near = |time| time <= rest.saturating_add(snapshot.rules.host().lapse_after);
    let is_cut = is_followed && (waiter.unsaid.time || time.is_some_and(is_near));
    if is_cut { Some(time.unwrap_or(rest).min(rest)) } else { time }
}
