//! What each user has held, used and waited for, from the events and the status.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::SystemTime;

use allocator_lib::{DeviceRef, Event, EventKind, Status, span};
use serde::Serialize;

use crate::cli::status::words::{duration, percent, user};
use crate::cli::table::{Cell, Table};

/// A lease's times count once for each of its devices.
#[derive(Default, Serialize)]
pub(in crate::cli) struct Totals {
    pub(in crate::cli) user: Option<String>,
    pub(in crate::cli) verified: bool,
    leases: usize,
    pub(in crate::cli) held_seconds: f64,
    /// How much of that samples have covered.
    pub(in crate::cli) observed_seconds: f64,
    /// For how much of that the devices were busy.
    pub(in crate::cli) used_seconds: f64,
    waits: usize,
    pub(in crate::cli) waited_seconds: f64,
}

struct Tally {
    start: SystemTime,
    totals: BTreeMap<(Option<String>, bool), Totals>,
}

/// Those who have held most come first. Only devices that `counts` admits are counted.
pub(in crate::cli) fn of(
    events: impl IntoIterator<Item = impl Borrow<Event>>,
    status: &Status,
    period: Range<SystemTime>,
    counts: impl Fn(&DeviceRef) -> bool,
) -> Vec<Totals> {
    let count = |devices: &[DeviceRef]| devices.iter().filter(|it| counts(it)).count();
    let (start, now) = (period.start, period.end);
    let mut tally = Tally { start, totals: BTreeMap::new() };
    for event in events.into_iter().filter(|it| it.borrow().time >= start) {
        let Event { time, kind } = event.borrow();
        match kind {
            EventKind::Granted { who, waited_seconds, .. }
            | EventKind::Refused { who, waited_seconds, .. } => {
                tally.add_wait((&who.user, who.verified), *time, *waited_seconds);
            }
            EventKind::Released {
                who,
                devices,
                held_seconds,
                observed_seconds,
                used_seconds,
                ..
            } => {
                let times = [*held_seconds, *observed_seconds, *used_seconds];
                tally.add_lease((&who.user, who.verified), *time, times, count(devices));
            }
            _ => {}
        }
    }
    let since = |then| now.duration_since(then).unwrap_or_default().as_secs_f64();
    for lease in &status.leases {
        let times = [since(lease.since), lease.observed_seconds, lease.used_seconds];
        tally.add_lease((&lease.user, lease.verified), now, times, count(&lease.devices));
    }
    for waiter in &status.waiting {
        tally.add_wait((&waiter.user, waiter.verified), now, since(waiter.since));
    }
    let mut totals: Vec<_> = tally.totals.into_values().collect();
    totals.sort_by(|a, b| b.held_seconds.total_cmp(&a.held_seconds));
    totals
}

impl Tally {
    fn add_lease(
        &mut self,
        who: (&Option<String>, bool),
        end: SystemTime,
        [held, observed, used]: [f64; 3],
        devices: usize,
    ) {
        if devices == 0 {
            return;
        }
        // When in a lease its devices were busy is not kept, so that is taken to be even.
        let part = if held > 0.0 { self.within(end, held) / held } else { 1.0 };
        let (sum, weight) = (self.of_user(who), part * devices as f64);
        sum.leases += 1;
        sum.held_seconds += rounded(held.max(observed) * weight);
        sum.observed_seconds += rounded(observed * weight);
        sum.used_seconds += rounded(used * weight);
    }

    fn add_wait(&mut self, who: (&Option<String>, bool), end: SystemTime, seconds: f64) {
        if seconds > 0.0 {
            let seconds = self.within(end, seconds);
            let sum = self.of_user(who);
            sum.waits += 1;
            sum.waited_seconds += rounded(seconds);
        }
    }

    /// How many of the `seconds` before `end` lie in the period. Events' times are whole seconds.
    fn within(&self, end: SystemTime, seconds: f64) -> f64 {
        seconds.min(end.duration_since(self.start).unwrap_or_default().as_secs_f64().max(1.0))
    }

    fn of_user(&mut self, (user, verified): (&Option<String>, bool)) -> &mut Totals {
        let new = || Totals { user: user.clone(), verified, ..Totals::default() };
        self.totals.entry((user.clone(), verified)).or_insert_with(new)
    }
}

/// To an eighth of a second, so that sums stay short.
fn rounded(seconds: f64) -> f64 {
    (seconds * 8.0).round() / 8.0
}

pub(super) fn table(totals: &[Totals]) -> Table {
    let mut table = Table::new(["USER", "LEASES", "HELD", "OBSERVED", "USED", "WAITS", "WAITED"]);
    let time = |seconds| span(duration(seconds));
    for it in totals {
        let (seen, waits) = (it.observed_seconds > 0.0, it.waits > 0);
        let used = || {
            format!(
                "{} ({})",
                time(it.used_seconds),
                percent(it.used_seconds / it.observed_seconds)
            )
        };
        table.row([
            if it.user.is_some() {
                user(&it.user, it.verified)
            } else {
                Cell::new("(nobody named)")
            },
            Cell::new(it.leases),
            Cell::new(time(it.held_seconds)),
            Cell::maybe(seen.then(|| time(it.observed_seconds))),
            Cell::maybe(seen.then(used)),
            Cell::maybe(waits.then_some(it.waits)),
            Cell::maybe(waits.then(|| time(it.waited_seconds))),
        ]);
    }
    table
}
