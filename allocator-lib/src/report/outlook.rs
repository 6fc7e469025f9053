//! Puts a request's outlook into words: its place in the queue, when it starts, and after whom.

use std::collections::HashSet;
use std::fmt;
use std::time::Duration;

use crate::model::{Waiter, printable};
use crate::schedule::{
    Blocker, Decision, Forecast, Outlook, Schedule, Shortage, Slot, Snapshot, Tenure, Wait,
};

const MOST_NAMES: usize = 3;

/// Where a request stands. Two are equal unless more has changed between them than the time.
#[derive(Debug, Clone)]
pub(crate) struct Standing {
    /// Its place among those that want the same pools, from 1.
    pub(super) place: usize,
    /// When it is expected to start, by the time since boot.
    pub(super) start: Option<Duration>,
    now: Duration,
    /// What it starts after, or why that is unknown.
    cause: String,
}

/// The standing of `waiter`, which is the request that `schedule` was asked about.
pub(crate) fn standing<'a>(
    snapshot: &Snapshot<'a>,
    schedule: &Schedule<'a>,
    waiter: &'a Waiter,
    wait: &Wait<'_>,
) -> Standing {
    Standing::new(snapshot, schedule, waiter, &wait.shortage)
}

impl Standing {
    pub(super) fn new<'a>(
        snapshot: &Snapshot<'a>,
        schedule: &Schedule<'a>,
        waiter: &'a Waiter,
        shortage: &Shortage,
    ) -> Self {
        let is_ahead = |(other, decision): &&(&Waiter, Decision<'_>)| {
            !matches!(decision, Decision::Cancelled) && other.competes_with(waiter)
        };
        let place = schedule.decisions.iter().filter(is_ahead).count() + 1;
        let outlook = Forecast::new(snapshot, schedule).next(waiter, shortage);
        Self { place, start: outlook.start, now: snapshot.now, cause: cause(&outlook) }
    }
}

impl PartialEq for Standing {
    fn eq(&self, other: &Self) -> bool {
        (self.place, self.start.is_some(), &self.cause)
            == (other.place, other.start.is_some(), &other.cause)
    }
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "number {} in the queue, ", self.place)?;
        match self.start.map(|start| start.saturating_sub(self.now)) {
            Some(Duration::ZERO) => write!(f, "about to start"),
            Some(time) => write!(f, "expected to start in {}{}", roughly(time), self.cause),
            None => write!(f, "and its start is unknown{}", self.cause),
        }
    }
}

fn cause(outlook: &Outlook<'_>) -> String {
    let is_known = outlook.start.is_some();
    let words = |blocker: &Blocker<'_>| match blocker {
        Blocker::Holder(tenure) => match (&tenure.lease.owner, tenure.reason()) {
            (owner, Some(reason)) if is_known => format!("{owner} ({reason}) has been ended"),
            (owner, None) if is_known => format!("the time of {owner} is up"),
            (owner, _) if tenure.until.is_none() => format!("{owner} has no time limit"),
            (owner, _) => format!("{owner} may go on past its time"),
        },
        Blocker::Waiter(waiter) if is_known => format!("{} has had its turn", waiter.owner),
        Blocker::Waiter(waiter) if waiter.terms.time.is_none() => {
            format!("{} is ahead and has no time limit", waiter.owner)
        }
        Blocker::Waiter(waiter) => format!("that of {} is", waiter.owner),
        Blocker::Booking(slot) if outlook.start == Some(slot.from) => {
            format!("booking {} begins", slot.booking.name)
        }
        Blocker::Booking(slot) if !slot.booking.is_taken_up => {
            format!("booking {} is over (sooner if it lapses)", slot.booking.name)
        }
        Blocker::Booking(slot) => format!("booking {} is over", slot.booking.name),
    };
    match few(outlook.blockers.iter().map(words)) {
        none if none.is_empty() => none,
        all if is_known => format!(", when {all}"),
        all => format!(", as {all}"),
    }
}

/// The first few that differ, and how many more there are.
pub(super) fn few(all: impl Iterator<Item = String>) -> String {
    let mut seen = HashSet::new();
    let mut distinct: Vec<_> = all.filter(|words| seen.insert(words.clone())).collect();
    let more = distinct.len().saturating_sub(MOST_NAMES);
    distinct.truncate(MOST_NAMES);
    let more = (more > 0).then(|| format!(" (and {more} more)"));
    distinct.join(" and ") + &more.unwrap_or_default()
}

/// A length of time that is only expected, rounded up.
pub(super) fn roughly(time: Duration) -> String {
    let seconds = time.as_secs().saturating_add(u64::from(time.subsec_nanos() > 0));
    let minutes = seconds.div_ceil(60);
    match (minutes / 1440, minutes / 60 % 24, minutes % 60) {
        _ if seconds < 120 => format!("{seconds}s"),
        (0, 0, minutes) => format!("{minutes}m"),
        (0, hours, 0) => format!("{hours}h"),
        (0, hours, minutes) => format!("{hours}h {minutes}m"),
        (days, 0, _) => format!("{days}d"),
        (days, hours, _) => format!("{days}d {hours}h"),
    }
}

/// What follows a holder's name to say how long it stays, if anything is known of that.
pub(super) fn remaining(snapshot: &Snapshot<'_>, tenure: &Tenure<'_>) -> String {
    match (tenure.lapse, tenure.until) {
        _ if tenure.lease.ending.is_some() && tenure.reason().is_some() => ", being ended".into(),
        _ if tenure.lease.terms.is_low() => ", at low priority".into(),
        (Some(lapse), _) => format!(", {lapse}"),
        (None, Some(until)) => {
            format!(", with {} left", roughly(until.saturating_sub(snapshot.now)))
        }
        (None, None) => String::new(),
    }
}

/// A booking's name, user and hours.
pub(super) fn booking(snapshot: &Snapshot<'_>, slot: &Slot<'_>) -> String {
    let user = slot.booking.user.as_deref().map(|user| format!(" (user {})", printable(user)));
    let (from, until) =
        (slot.from.saturating_sub(snapshot.now), slot.until.saturating_sub(snapshot.now));
    let ends = slot.booking.ends((snapshot.wall, snapshot.now), snapshot.rules.host().lapse_after);
    let lapses = ends.duration_since(snapshot.wall).ok().filter(|_| ends < slot.booking.until);
    let hours = match from {
        Duration::ZERO if lapses.is_some() => {
            format!("lapses in {} unless it is taken up", roughly(lapses.unwrap_or_default()))
        }
        Duration::ZERO => format!("ends in {}", roughly(until)),
        _ => format!("begins in {} and lasts {}", roughly(from), roughly(until - from)),
    };
    format!("booking {}{}, which {hours}", slot.booking.name, user.unwrap_or_default())
}
