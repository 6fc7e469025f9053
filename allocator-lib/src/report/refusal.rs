//! Puts a shortage into words: what was asked, what there is, who has it and what to do.

use std::fmt::{self, Write};
use std::time::Duration;

use bytesize::ByteSize;

use super::outlook::{self, Standing, remaining, roughly};
use crate::host::clock::age;
use crate::model::{Waiter, list, printable};
use crate::schedule::{
    Availability, ClaimView, Mismatch, PoolView, Reason, Schedule, Shortage, Snapshot, Tenure,
    When, is_for_plugging_in, length, may_name, slots,
};

/// Engines show a refusal in full, so a large pool's is cut short.
const MOST_LINES: usize = 16;

/// Why devices can't be had. It prints as its reason, with its advice on a last line.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Refusal {
    /// What was asked, and what stood in the way.
    pub reason: String,
    /// What to do about a shortage, for whoever wrote the request. A caller whose user wrote none
    /// gives advice of its own.
    pub advice: Option<String>,
}

impl From<String> for Refusal {
    fn from(reason: String) -> Self {
        Self { reason, advice: None }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)?;
        self.advice.iter().try_for_each(|advice| write!(f, "\n{advice}"))
    }
}

/// For how long a request has queued, if it has, and the host's limit on that.
#[derive(Clone, Copy)]
pub(crate) struct Waited {
    pub(crate) time: Option<Duration>,
    pub(crate) limit: Duration,
}

/// The refusal of `waiter`, which is the request that `schedule` was asked about.
pub(crate) fn refuse<'a>(
    snapshot: &Snapshot<'a>,
    schedule: &Schedule<'a>,
    waiter: &'a Waiter,
    shortage: &Shortage,
    waited: Waited,
) -> Refusal {
    let pool = |claim: usize| &schedule.claims[claim].resolved.claim.pool;
    let cannot =
        |claim, count| format!("cannot lease {} from pool \"{}\"", devices(count), pool(claim));
    let mut reason = match shortage.reason {
        Reason::Devices { claim, count } => {
            let view = &schedule.claims[claim];
            cannot(claim, count) + &too_few(snapshot, &schedule.pools[view.pool], view, count)
        }
        Reason::RequestCap { claim, count, cap } => {
            format!(
                "{}: the limit for one request is {cap} (max_per_request)",
                cannot(claim, count)
            )
        }
        Reason::UserCap { claim, count, cap, awaited } => {
            let leases = snapshot.state.ledger.leases.iter();
            let theirs =
                leases.filter(|it| it.counts_against(&waiter.account) && it.uses(pool(claim)));
            let held = theirs.clone().flat_map(|lease| lease.in_pool(pool(claim))).count();
            let who = match waiter.user.as_ref().filter(|_| !waiter.account.is_shared()) {
                Some(user) => format!("user {user:?} holds {held}"),
                None => {
                    format!("containers with no verified user count as one, which holds {held}")
                }
            };
            let awaited = (awaited > 0).then(|| format!(" and already waits for {awaited}"));
            let lines = theirs
                .take(MOST_LINES)
                .map(|it| format!("\n  held by {}", holder(snapshot, &Tenure::of(snapshot, it))));
            format!(
                "{}: {who}{}, and the limit is {cap} (max_per_user){}",
                cannot(claim, count),
                awaited.unwrap_or_default(),
                lines.collect::<String>()
            )
        }
        Reason::Numa(ref problem) => problem.clone(),
        Reason::Booking => named_booking(snapshot, waiter, shortage.when),
    };
    let standing = Standing::new(snapshot, schedule, waiter, shortage);
    if shortage.when != When::Never {
        let is = if waited.time.is_some() { "was" } else { "would be" };
        let _ = write!(reason, "\nIt {is} {standing}.");
    }
    let needs = standing.start.map(|start| start.saturating_sub(snapshot.now));
    let overhead = length(snapshot, waiter, Some(Duration::ZERO)).unwrap_or_default();
    let advice = match (shortage.when, waited.time, &shortage.reason) {
        (When::Never, _, Reason::Numa(_)) => "Waiting can't help.".into(),
        (When::Never, ..) if !is_for_plugging_in(&schedule.pools, &schedule.claims, shortage) => {
            "Waiting can't help: change the request, or see `devlease status`.".into()
        }
        _ if waited.time.unwrap_or_default() >= waited.limit => format!(
            "Gave up after waiting {}, the longest that this host allows (max_wait). \
             Try again later.",
            humantime::format_duration(waited.limit)
        ),
        (_, Some(waited), _) => {
            let waited = humantime::format_duration(Duration::from_secs(waited.as_secs()));
            format!("Gave up after waiting {waited}. Try again, or with a longer wait=.")
        }
        _ if needs.is_some_and(|needs| needs > waited.limit) => {
            "That is later than this host lets a request wait (max_wait).".into()
        }
        _ => format!("Add wait={} to the request to queue for them.", ample(needs, overhead)),
    };
    let advice = before_booking(snapshot, schedule, waiter, shortage).unwrap_or_default() + &advice;
    Refusal { reason, advice: Some(advice) }
}

/// A `wait` that outlasts the expected one, and the notice and grace of a holder that overstays.
fn ample(needs: Option<Duration>, overhead: Duration) -> String {
    match needs.map_or(0, |time| time.saturating_add(overhead).as_secs().saturating_add(5 * 60)) {
        ..=1800 => "30m".into(),
        seconds => format!("{}h", seconds.div_ceil(3600)),
    }
}

/// How to get devices that are booked for later.
fn before_booking(
    snapshot: &Snapshot<'_>,
    schedule: &Schedule<'_>,
    waiter: &Waiter,
    shortage: &Shortage,
) -> Option<String> {
    let Reason::Devices { claim, .. } = shortage.reason else { return None };
    let (claim, view) = (&schedule.claims[claim], &schedule.pools[schedule.claims[claim].pool]);
    let free_until = claim.each(view).into_iter().enumerate().filter_map(|(at, it)| match it {
        Availability::Booked(slot) if view.holders(at).is_empty() => Some(slot.from),
        other => (other.when() == When::Now).then_some(Duration::MAX),
    });
    let mut free_until: Vec<_> = free_until.collect();
    free_until.sort_unstable();
    let from = *free_until.iter().rev().nth(claim.count - 1).filter(|it| **it < Duration::MAX)?;
    let overhead = length(snapshot, waiter, Some(Duration::ZERO))?;
    let minutes = from.checked_sub(snapshot.now.saturating_add(overhead))?.as_secs() / 60;
    let time = if minutes >= 120 { format!("{}h", minutes / 60) } else { format!("{minutes}m") };
    let shorter = match waiter.terms.time {
        _ if minutes < 2 => None,
        None if minutes > 120 => Some("give a time, such as for=2h, or ".into()),
        _ => Some(format!("ask for less than for={time}, or ")),
    };
    Some(format!("To start before the booking, {}add priority=low. ", shorter.unwrap_or_default()))
}

/// Why the booking that a request names is of no use to it now.
fn named_booking(snapshot: &Snapshot<'_>, waiter: &Waiter, when: When) -> String {
    let name = waiter.terms.booking.as_ref().map(ToString::to_string).unwrap_or_default();
    let slot = slots(snapshot).into_iter().find(|slot| slot.booking.name.as_str() == name);
    let why = match slot {
        None => "there is none of that name, or it has ended or lapsed".into(),
        Some(slot) if when == When::Later => {
            format!("it begins only in {}", roughly(slot.from.saturating_sub(snapshot.now)))
        }
        Some(slot) if waiter.claims.is_empty() => {
            let claims: Vec<_> = slot.booking.claims.iter().map(ToString::to_string).collect();
            format!("name its devices too, as in {},booking={name}", printable(&claims.join(",")))
        }
        Some(slot) if may_name(slot.booking, waiter) => {
            format!("it is for other devices ({})", printable(&slot.booking.request))
        }
        Some(_) if waiter.caller.is_none() => "it is another user's, and nobody can tell who has \
            started this container. Take it up with `devlease hold`, and add join= here"
            .into(),
        Some(_) => "it is another user's".into(),
    };
    format!("cannot take up booking {name}: {why}")
}

fn too_few(
    snapshot: &Snapshot<'_>,
    view: &PoolView<'_>,
    claim: &ClaimView<'_>,
    count: usize,
) -> String {
    let mut text = format!(" ({})", view.pool.vendor);
    let options = claim.resolved.claim.options().into_iter().map(|option| match option {
        (name, Some(value)) => format!("{name}={}", printable(&value)),
        (name, None) => name.to_owned(),
    });
    let options: Vec<String> = options.collect();
    if !options.is_empty() {
        text += &format!(" with {}", list(options.iter().map(String::as_str)));
    }
    let (free, suited, shown) =
        (claim.within(When::Now).len(), claim.suited.len(), shown(view, claim));
    let total = shown.len();
    let is = if free == 1 { "is" } else { "are" };
    let _ = match total {
        _ if view.size() == 0 => write!(text, ": it has none"),
        _ if suited == 0 => write!(text, ": no device matches"),
        _ if free >= count
            && claim.within(When::Now).iter().any(|at| view.pool.devices()[at].is_on_demand()) =>
        {
            write!(text, ": they don't all fit on the cards together")
        }
        _ if suited < total => write!(text, ": {free} of {suited} matching {is} free"),
        _ if total < count => write!(text, ": it has only {total}"),
        _ => write!(text, ": {free} of {total} {is} free"),
    };
    let mut groups: Vec<(String, Vec<&str>)> = Vec::new();
    for (position, availability) in shown.into_iter().filter(|(_, it)| it.when() != When::Now) {
        let device = &view.pool.devices()[position];
        let why = describe(snapshot, view, claim, (position, availability));
        match groups.iter_mut().take(MOST_LINES).find(|(other, _)| *other == why) {
            Some((_, ids)) => ids.push(device.id.label(&device.aliases)),
            None => groups.push((why, vec![device.id.label(&device.aliases)])),
        }
    }
    let rows: Vec<_> =
        groups.iter().take(MOST_LINES).map(|(why, ids)| (list(ids.iter().copied()), why)).collect();
    let width = rows.iter().map(|(ids, _)| ids.len()).max().unwrap_or_default().min(44);
    for (ids, why) in rows {
        let _ = write!(text, "\n  {ids:width$}  {why}");
    }
    if groups.len() > MOST_LINES {
        text += "\n  and more, which `devlease status` shows";
    }
    let on_demand = view.pool.devices().iter().filter(|it| it.is_on_demand());
    let mut profiles: Vec<_> = on_demand.filter_map(|it| it.profile.as_deref()).collect();
    profiles.sort_unstable();
    profiles.dedup();
    if !profiles.is_empty() && (suited == 0 || claim.resolved.claim.profile.is_none()) {
        let profiles = printable(&list(profiles.into_iter()));
        text += &format!("\nOn demand, with mig= and without `shared`, it makes: {profiles}.");
    }
    text
}

/// Where each device that is worth a word stands. A card can make dozens, and of those it is only the
/// ones that suit the claim.
pub(super) fn shown<'a>(
    view: &PoolView<'_>,
    claim: &ClaimView<'a>,
) -> Vec<(usize, Availability<'a>)> {
    let is_shown = |at: usize| !view.pool.devices()[at].is_on_demand() || claim.suited.contains(at);
    claim.each(view).into_iter().enumerate().filter(|(at, _)| is_shown(*at)).collect()
}

/// What stands between a claim and the device at `position`, as words that follow its id.
pub(super) fn describe(
    snapshot: &Snapshot<'_>,
    view: &PoolView<'_>,
    claim: &ClaimView<'_>,
    (position, availability): (usize, Availability<'_>),
) -> String {
    let device = &view.pool.devices()[position];
    let portion = claim.resolved.claim.portion();
    let unenforced = if portion.is_some() && !device.can_limit {
        ", where memory= is counted but not enforced"
    } else {
        ""
    };
    let memory_left = || {
        let live = view.holders(position).iter().filter(|it| !snapshot.is_over(it.0));
        let is_by_memory = claim.resolved.claim.shared
            && live.clone().all(|(_, it)| it.shared)
            && (portion.is_some() || live.clone().any(|(_, it)| it.memory.is_some()));
        let left = ByteSize(view.memory_left(position, live.map(|it| it.1)));
        if is_by_memory { format!(", with {} left", left.display().si()) } else { String::new() }
    };
    match availability {
        Availability::Free if device.is_on_demand() => "can be made".into(),
        Availability::Free => format!("free{unenforced}"),
        Availability::Slot(sharers) => {
            format!("has a free slot beside {sharers}{}{unenforced}", memory_left())
        }
        Availability::Settling => "being released or handed over".into(),
        Availability::Joining => "being made ready for its sharers".into(),
        Availability::Spared => "free, and left whole since a shared one is nearly ready".into(),
        Availability::Held => {
            let live = view.tenures(snapshot, position).filter(|it| !snapshot.is_over(it.lease));
            let mut holders: Vec<_> = live.map(|it| holder(snapshot, &it)).collect();
            let what = if device.is_on_demand() { "its slices are held" } else { "held" };
            holders.dedup();
            format!("{what} by {}{}", list(holders.iter().map(String::as_str)), memory_left())
        }
        Availability::Kept(waiter) => {
            format!("kept for {}, which has waited {}", waiter.owner, age(waiter.since))
        }
        Availability::Booked(slot) => format!("kept for {}", outlook::booking(snapshot, &slot)),
        Availability::Awaited(owner) => format!("kept for {owner}, which is about to restart"),
        Availability::InUse(pids) => in_use(pids),
        Availability::Marked(mark) | Availability::Stuck(mark) => {
            format!("{}: {:?}", mark.kind, mark.reason)
        }
        Availability::Unhealthy(why) => format!("unhealthy: {}", printable(why)),
        Availability::Failed if device.is_on_demand() => "could not be made".into(),
        Availability::Failed => "failed to load the IP".into(),
        Availability::Mismatch(Mismatch::Id) => "not asked for".into(),
        Availability::Mismatch(Mismatch::Model) => match &device.model {
            Some(model) => format!("model {model:?} does not match"),
            None => "its model is unknown".into(),
        },
        Availability::Mismatch(Mismatch::Memory) => match device.memory {
            Some(memory) => format!("has only {}", ByteSize(memory).display().si()),
            None => "its memory is unknown".into(),
        },
        Availability::Mismatch(Mismatch::Profile) => match &device.profile {
            Some(profile) => format!("its profile is {}", printable(profile)),
            None => "it is no part of a card".into(),
        },
        Availability::Mismatch(Mismatch::OnDemand) => "made only for mig=, and not shared".into(),
        Availability::Mismatch(Mismatch::Board) => match &device.board {
            Some(board) => format!("its board is {}", printable(board)),
            None => "its board is unknown: set `board` in the configuration".into(),
        },
        Availability::Mismatch(Mismatch::Unfit) => "does not meet the image's requirements".into(),
        Availability::Mismatch(Mismatch::Ip(why)) => printable(why),
    }
}

fn in_use(pids: &[u32]) -> String {
    let known: Vec<_> = pids.iter().filter(|pid| **pid > 0).map(u32::to_string).collect();
    match &known[..] {
        [] => "in use by a process that has no lease".into(),
        [pid] => format!("open in process {pid}, which has no lease"),
        _ => format!(
            "open in processes {}, which have no lease",
            list(known.iter().map(String::as_str))
        ),
    }
}

fn devices(count: usize) -> String {
    format!("{count} device{}", if count == 1 { "" } else { "s" })
}

fn holder(snapshot: &Snapshot<'_>, tenure: &Tenure<'_>) -> String {
    let lease = tenure.lease;
    let user = lease.user.as_deref().map(|user| format!(" (user {})", printable(user)));
    let rest = remaining(snapshot, tenure);
    format!("{}{} for {}{rest}", lease.owner, user.unwrap_or_default(), age(lease.since))
}
