//! What each kind of event is about, and how it is shown.

use std::collections::BTreeSet;
use std::time::SystemTime;

use allocator_lib::{Event, EventKind, Held, LeaseId, OwnerName, ReleaseCause, Slot, span};
use anstyle::Style;

use crate::cli::output::{BAD, BUSY, GOOD, PLAIN, WARNING, listed};
use crate::cli::select::{Labels, Target, Who};
use crate::cli::status::words::{duration, percent, user};
use crate::cli::table::Cell;

pub(super) fn who(event: &EventKind) -> Option<&OwnerName> {
    match event {
        EventKind::Granted { who, .. }
        | EventKind::Refused { who, .. }
        | EventKind::Released { who, .. } => Some(who),
        _ => held(event).map(|held| &held.who),
    }
}

pub(super) fn lease(event: &EventKind) -> Option<&LeaseId> {
    match event {
        EventKind::Granted { lease, .. } | EventKind::Released { lease, .. } => Some(lease),
        _ => held(event).map(|held| &held.lease),
    }
}

fn held(event: &EventKind) -> Option<&Held> {
    match event {
        EventKind::Overdue { held, .. }
        | EventKind::Idle { held, .. }
        | EventKind::Ending { held, .. }
        | EventKind::Spared { held }
        | EventKind::Extended { held, .. } => Some(held),
        _ => None,
    }
}

pub(super) fn slot(event: &EventKind) -> Option<&Slot> {
    match event {
        EventKind::Booked(slot) | EventKind::Unbooked(slot) | EventKind::Lapsed(slot) => Some(slot),
        _ => None,
    }
}

/// The devices or pools that an event is about.
pub(super) fn subjects(event: &EventKind) -> Vec<Target> {
    match event {
        EventKind::Granted { devices, .. }
        | EventKind::Released { devices, .. }
        | EventKind::Overdue { held: Held { devices, .. }, .. }
        | EventKind::Idle { held: Held { devices, .. }, .. }
        | EventKind::Ending { held: Held { devices, .. }, .. }
        | EventKind::Spared { held: Held { devices, .. } }
        | EventKind::Extended { held: Held { devices, .. }, .. } => {
            devices.iter().cloned().map(Target::from).collect()
        }
        EventKind::Refused { request, .. }
        | EventKind::Booked(Slot { request, .. })
        | EventKind::Unbooked(Slot { request, .. })
        | EventKind::Lapsed(Slot { request, .. }) => {
            let claims = request.parse().map(|it: allocator_lib::Request| it.claims);
            claims.into_iter().flatten().map(|it| Target { pool: it.pool, id: None }).collect()
        }
        EventKind::Programmed { device, .. } | EventKind::Cleared { device, .. } => {
            vec![device.clone().into()]
        }
        EventKind::Cordoned { pool, id, .. }
        | EventKind::Quarantined { pool, id, .. }
        | EventKind::Uncordoned { pool, id, .. } => {
            vec![Target { pool: pool.clone(), id: id.clone() }]
        }
    }
}

pub(super) const HEADINGS: [&str; 6] =
    ["TIME (UTC)", "EVENT", "HOLDER", "USER", "DEVICES", "DETAILS"];

pub(super) fn row(Event { time, kind }: &Event, labels: &Labels) -> [Cell; 6] {
    let (who, (style, details)) = (who(kind), describe(kind));
    let booker = || Cell::maybe(slot(kind).and_then(|slot| slot.user.as_ref()));
    [
        Cell::new(clock_time(*time)),
        Cell::styled(word(kind).replace('_', " "), style),
        Cell::maybe(who.map(|it| Who { id: &it.owner, name: it.name.as_deref() })),
        who.map_or_else(booker, |who| user(&who.user, who.verified)),
        Cell::new(listed(subjects(kind).iter().map(|target| labels.of(target)))),
        Cell::new(details),
    ]
}

/// What tables and metrics call an event.
pub(in crate::cli) fn word(event: &EventKind) -> &'static str {
    match event {
        EventKind::Granted { .. } => "granted",
        EventKind::Refused { .. } => "refused",
        EventKind::Programmed { error: None, .. } => "programmed",
        EventKind::Programmed { .. } => "program_failed",
        EventKind::Released { cause: ReleaseCause::Reclaimed, .. } => "reclaimed",
        EventKind::Released { cause: ReleaseCause::Evicted, .. } => "evicted",
        EventKind::Released { cause: ReleaseCause::Ended, .. } => "ended",
        EventKind::Released { .. } => "released",
        EventKind::Cleared { error: None, .. } => "cleared",
        EventKind::Cleared { .. } => "clear_failed",
        EventKind::Cordoned { .. } => "cordoned",
        EventKind::Quarantined { .. } => "quarantined",
        EventKind::Uncordoned { .. } => "uncordoned",
        EventKind::Overdue { .. } => "overdue",
        EventKind::Idle { .. } => "idle",
        EventKind::Ending { .. } => "ending",
        EventKind::Spared { .. } => "spared",
        EventKind::Extended { .. } => "extended",
        EventKind::Booked(_) => "booked",
        EventKind::Unbooked(_) => "unbooked",
        EventKind::Lapsed(_) => "lapsed",
    }
}

/// The starts of a file's hash and of its artifact's digest.
fn build(sha256: &Option<String>, digest: &Option<String>) -> String {
    let file = sha256.as_ref().and_then(|it| it.get(..12)).map(|it| format!("; build {it}"));
    let artifact = digest.as_ref().and_then(|it| it.get(..19)).map(|it| format!("; artifact {it}"));
    file.into_iter().chain(artifact).collect()
}

/// An event's colour, and what no other column says of it.
fn describe(event: &EventKind) -> (Style, String) {
    let first_line = |text: &str| text.lines().next().unwrap_or_default().to_owned();
    match event {
        EventKind::Granted { request, waited_seconds, image, program, ips, .. } => {
            let wait = (*waited_seconds > 0.0).then(|| seconds(*waited_seconds));
            let wait = wait.map(|wait| format!(" after waiting {wait}")).unwrap_or_default();
            let builds: BTreeSet<_> = ips.iter().map(|it| build(&it.sha256, &it.digest)).collect();
            let runs = image
                .iter()
                .map(|it| format!("; image {it}"))
                .chain(program.iter().map(|it| format!("; runs {it}")));
            (GOOD, format!("{request}{wait}{}", runs.chain(builds).collect::<String>()))
        }
        EventKind::Refused { reason, .. } => (BAD, first_line(reason)),
        EventKind::Programmed { ip, sha256, digest, load_seconds, error: None, .. } => {
            (BUSY, format!("{ip} in {}{}", seconds(*load_seconds), build(sha256, digest)))
        }
        EventKind::Programmed { ip, error: Some(error), .. } => {
            (BAD, format!("{ip}: {}", first_line(error)))
        }
        EventKind::Released {
            held_seconds, reason, heir, observed_seconds, used_seconds, ..
        } => {
            let used = (*observed_seconds > 0.0).then(|| percent(used_seconds / observed_seconds));
            let used = used.map(|used| format!(", {used} used")).unwrap_or_default();
            let why = reason
                .zip(heir.as_ref())
                .map(|(reason, heir)| format!("{reason}, for {}; ", named(heir)));
            let (style, held) =
                (if why.is_some() { BAD } else { PLAIN }, span(duration(*held_seconds)));
            (style, format!("{}held {held}{used}", why.unwrap_or_default()))
        }
        EventKind::Overdue { overdue_seconds, .. } => {
            (WARNING, format!("by {}", seconds(*overdue_seconds)))
        }
        EventKind::Idle { idle_seconds, .. } => {
            (WARNING, format!("for {}", seconds(*idle_seconds)))
        }
        EventKind::Ending { reason, heir, notice_seconds, .. } => (
            WARNING,
            format!("{reason}, for {}; {} of notice", named(heir), seconds(*notice_seconds)),
        ),
        EventKind::Spared { .. } => (GOOD, "its ending was called off".into()),
        EventKind::Extended { until, .. } => (PLAIN, format!("until {}", clock_time(*until))),
        EventKind::Booked(slot) | EventKind::Unbooked(slot) => (PLAIN, booked(slot)),
        EventKind::Lapsed(slot) => (WARNING, booked(slot)),
        EventKind::Cordoned { reason, .. } | EventKind::Quarantined { reason, .. } => {
            (WARNING, first_line(reason))
        }
        EventKind::Uncordoned { .. } => (PLAIN, String::new()),
        EventKind::Cleared { clear_seconds, error: None, .. } => {
            (BUSY, format!("in {}", seconds(*clear_seconds)))
        }
        EventKind::Cleared { error: Some(error), .. } => (BAD, first_line(error)),
    }
}

/// `train (pid-7) of ann`
fn named(who: &OwnerName) -> String {
    let of = who.user.as_ref().map(|_| format!(" of {}", user(&who.user, who.verified).text));
    format!("{}{}", Who { id: &who.owner, name: who.name.as_deref() }, of.unwrap_or_default())
}

fn booked(Slot { booking, request, from, .. }: &Slot) -> String {
    format!("{booking}: {request} from {}", clock_time(*from))
}

pub(super) fn seconds(seconds: f64) -> String {
    if seconds >= 60.0 { span(duration(seconds)) } else { format!("{seconds:.1}s") }
}

/// `2026-01-05 09:30:00`
pub(super) fn clock_time(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_history_line() {
        let old = include_str!("../../../../test-bundles/tests/faults/formats/2/history.jsonl");
        devlease_fuzz::seeds(old.lines()).text(|line| {
            let Ok(event) = serde_json::from_str::<Event>(line) else { return false };
            super::super::devices::Tallies::default().add(&event);
            let mut table = crate::cli::table::Table::new(HEADINGS);
            table.row(row(&event, &Labels::default()));
            !table.within(Some(60), &[]).to_string().is_empty()
        });
    }
}
