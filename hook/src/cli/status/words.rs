//! What people are told of devices, holders and times, in `status` and wherever else they are shown.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use allocator_lib::{
    Booking, DeviceProcess, DeviceState, DeviceStatus, LeaseId, LeaseStatus, PoolStatus, Priority,
    Status, WaiterStatus, span,
};
use bytesize::ByteSize;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::cli::output::{BAD, PLAIN, WARNING, listed};
use crate::cli::select::{self, Who};
use crate::cli::table::Cell;

/// Explains the mark of [`user`].
pub(in crate::cli) const UNVERIFIED: &str =
    "A user with ? is a label, which the kernel doesn't vouch for.";

/// A shorter pause is not worth a word.
const NOTABLY_IDLE: f64 = 60.0;

pub(in crate::cli) fn label(device: &DeviceStatus) -> String {
    select::label(&device.pool, &device.id, &device.aliases)
}

pub(in crate::cli) fn holder(lease: &LeaseStatus) -> Who<'_> {
    Who { id: &lease.owner, name: lease.name.as_deref() }
}

pub(in crate::cli) fn waiter(waiter: &WaiterStatus) -> Who<'_> {
    Who { id: &waiter.owner, name: waiter.name.as_deref() }
}

/// The live leases on each device.
pub(in crate::cli) struct Holders<'a>(BTreeMap<&'a LeaseId, &'a LeaseStatus>);

impl<'a> Holders<'a> {
    pub(in crate::cli) fn new(status: &'a Status) -> Self {
        Self(status.leases.iter().map(|lease| (&lease.lease, lease)).collect())
    }

    pub(in crate::cli) fn of(&self, device: &DeviceStatus) -> Vec<&'a LeaseStatus> {
        device.leases.iter().filter_map(|id| self.0.get(id).copied()).collect()
    }
}

/// Each pool, with its devices.
pub(in crate::cli) fn by_pool(
    status: &Status,
) -> impl Iterator<Item = (&PoolStatus, Vec<&DeviceStatus>)> {
    let mut devices = BTreeMap::<_, Vec<_>>::new();
    status.devices.iter().for_each(|device| devices.entry(&device.pool).or_default().push(device));
    status.pools.iter().map(move |pool| (pool, devices.remove(&pool.name).unwrap_or_default()))
}

/// `ann`, or `ann?` if anyone could have typed that.
pub(in crate::cli) fn user(name: &Option<String>, verified: bool) -> Cell {
    Cell::maybe(name.as_ref().map(|name| format!("{name}{}", if verified { "" } else { "?" })))
}

/// Whether any [`user`] of the status has the mark.
pub(in crate::cli) fn has_unverified(status: &Status) -> bool {
    status.leases.iter().any(|it| it.user.is_some() && !it.verified)
        || status.waiting.iter().any(|it| it.user.is_some() && !it.verified)
}

/// `87%`. Only nothing at all is `0%`.
pub(in crate::cli) fn percent(part: f64) -> String {
    format!("{:.0}%", if part > 0.0 { (part * 100.0).max(1.0) } else { 0.0 })
}

/// `80.0 GiB`, or `12.5/80.0 GiB` if its use is known.
pub(in crate::cli) fn memory(device: &DeviceStatus) -> Option<String> {
    let size = |bytes| format!("{:.1}", ByteSize(bytes).display());
    let gibibytes = |bytes| bytes as f64 / f64::from(1 << 30);
    match (device.memory_used, device.memory) {
        (Some(used), Some(all)) if all >= 1 << 30 => {
            Some(format!("{:.1}/{:.1} GiB", gibibytes(used), gibibytes(all)))
        }
        (Some(used), Some(all)) => Some(format!("{}/{}", size(used), size(all))),
        (Some(used), None) => Some(format!("{} used", size(used))),
        (None, all) => all.map(size),
    }
}

pub(in crate::cli) fn power(device: &DeviceStatus) -> Option<String> {
    device.power.map(|watts| format!("{watts:.0} W"))
}

/// Seconds as a length of time. What can't be one is none.
pub(in crate::cli) fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

/// The local time, with no more of its date than is needed: `14:05`, `Fri 09:00` or `Jan 20 09:00`.
pub(in crate::cli) fn moment(time: SystemTime) -> String {
    let zone = TimeZone::system();
    let then = zone.to_datetime(Timestamp::try_from(time).unwrap_or(Timestamp::MAX));
    let days =
        then.date().duration_since(zone.to_datetime(Timestamp::now()).date()).as_hours() / 24;
    let format = match days {
        0 => "%R",
        1..7 => "%a %R",
        -180..180 => "%b %-d %R",
        _ => "%F %R",
    };
    then.strftime(format).to_string()
}

/// What keeps the device out of service, and who is on it without a lease. A pool's cordon is in
/// its heading.
pub(in crate::cli) fn device_note(device: &DeviceStatus) -> String {
    let mark = device.mark.as_ref().filter(|mark| mark.id.is_some());
    let mark = mark.map(|mark| (mark.kind.to_string(), mark.reason.as_str()));
    let why = device.status.as_deref().unwrap_or("no reason given");
    let health = (!device.healthy).then(|| (DeviceState::Unhealthy.to_string(), why));
    let unless_shown = |(what, why): (String, &str)| match what == device.state.to_string() {
        true => why.to_owned(),
        false => format!("{what}: {why}"),
    };
    let strangers = device.processes.iter().filter(|it| device.unleased_pids.contains(&it.pid));
    let users = (!device.unleased_pids.is_empty())
        .then(|| format!("no lease: {}", listed(strangers.map(process))));
    let kept = device.kept_for.as_ref().map(|heir| format!("for {heir}"));
    let notes = mark.into_iter().chain(health).map(unless_shown).chain(users).chain(kept);
    let room = device.room.as_ref().filter(|room| !room.is_empty());
    let room = room.map(|profiles| format!("on demand: {}", listed(profiles)));
    let left =
        device.memory_left.map(|bytes| format!("{:.1} left to share", ByteSize(bytes).display()));
    notes.chain(room).chain(left).collect::<Vec<_>>().join("; ")
}

/// `python (pid 4242, ann)`
fn process(process: &DeviceProcess) -> String {
    match (process.pid, &process.program, &process.user) {
        (0, ..) => "a process".into(),
        (pid, Some(program), Some(user)) => format!("{program} (pid {pid}, {user})"),
        (pid, ..) => format!("pid {pid}"),
    }
}

/// What is to become of a lease, and on what terms it is held.
pub(in crate::cli) fn lease_note(lease: &LeaseStatus) -> Cell {
    let ending = lease.ending.map(|reason| {
        let at = lease.ends.map(|time| format!(" at {}", moment(time))).unwrap_or_default();
        let heir = lease.ending_for.as_ref().map(|heir| format!(" for {heir}"));
        format!("being ended{at}{} ({reason})", heir.unwrap_or_default())
    });
    let is_idle = lease.idle_seconds >= NOTABLY_IDLE;
    let notes = [
        ending.or_else(|| lease.overdue.then(|| "overdue".into())),
        is_idle.then(|| format!("idle {}", span(duration(lease.idle_seconds)))),
        (lease.priority != Priority::Normal).then(|| format!("{} priority", lease.priority)),
        lease.booking.as_ref().map(|name| format!("booking {name}")),
        (lease.memory_enforced == Some(false)).then(|| "memory not enforced".into()),
        (!lease.joined.is_empty()).then(|| format!("joined by {}", listed(&lease.joined))),
    ];
    let style = match () {
        () if lease.ending.is_some() => BAD,
        () if lease.overdue || is_idle => WARNING,
        () => PLAIN,
    };
    Cell::styled(Vec::from_iter(notes.into_iter().flatten()).join("; "), style)
}

/// For what part of the time that was observed the leases were at work.
pub(in crate::cli) fn used<'a>(
    leases: impl IntoIterator<Item = &'a LeaseStatus>,
) -> Option<String> {
    let add = |(used, seen), it: &LeaseStatus| (used + it.used_seconds, seen + it.observed_seconds);
    let (used, observed) = leases.into_iter().fold((0.0, 0.0), add);
    (observed > 0.0).then(|| percent(used / observed))
}

/// The leases that have taken a booking up.
pub(in crate::cli) fn under<'a>(booking: &Booking, status: &'a Status) -> Vec<&'a LeaseStatus> {
    status.leases.iter().filter(|lease| lease.booking.as_ref() == Some(&booking.name)).collect()
}
