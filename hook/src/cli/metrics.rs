//! `devlease metrics`: the status in Prometheus's text format.
//!
//! <https://prometheus.io/docs/instrumenting/exposition_formats/#text-based-format>

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use allocator_lib::{DeviceState, DeviceStatus, History, LeaseStatus, MarkKind, Status, printable};
use anyhow::{Context as _, Result};

use super::history::events::word;
use super::history::{self, users};
use super::status::words::{self, Holders};
use super::{Context, output};

/// Every pool and device has a sample for each, so that an alert never meets a missing series.
const STATES: [DeviceState; 9] = {
    use DeviceState::*;
    [Free, Leased, Shared, Releasing, Cordoned, Quarantined, Unhealthy, Occupied, Kept]
};
const EVENTS: [&str; 9] = [
    "granted",
    "refused",
    "released",
    "reclaimed",
    "evicted",
    "ended",
    "lapsed",
    "programmed",
    "program_failed",
];
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);

/// Print metrics for Prometheus
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease metrics
  devlease metrics --output /var/lib/prometheus/node-exporter/devlease.prom")]
pub(super) struct Args {
    /// Replace this file atomically, for node_exporter's textfile collector
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let allocator = context.leases()?;
    let (status, history) = (allocator.status()?, history::read(&allocator)?);
    let mut gauges = Gauges::default();
    gauges.pools(&status);
    gauges.devices(&status);
    gauges.bookings(&status);
    gauges.last_hour(&history);
    gauges.last_day(&history, &status);
    let text = gauges.to_text();
    match args.output {
        Some(path) => {
            replace(&path, &text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        None => output::write_raw(&text)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// A device that is marked while it is held is in both states, so that an alert on marks sees it.
fn is_in(device: &DeviceStatus, state: DeviceState) -> bool {
    let marked = device.mark.as_ref().map(|mark| match mark.kind {
        MarkKind::Cordoned => DeviceState::Cordoned,
        _ => DeviceState::Quarantined,
    });
    device.state == state || marked == Some(state)
}

fn text(value: &Option<String>) -> &str {
    value.as_deref().unwrap_or_default()
}

fn unix(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// The gauges of a device's use. What its vendor can't tell has no value.
#[rustfmt::skip]
fn of_device(it: &DeviceStatus) -> [(Metric, Option<f64>); 5] {
    let bytes = |bytes: Option<u64>| bytes.map(|bytes| bytes as f64);
    [
        (("device_busy_ratio", "How busy the device is, from 0 to 1."), it.busy),
        (("device_memory_bytes", "The device's memory."), bytes(it.memory)),
        (("device_memory_used_bytes", "Its memory in use."), bytes(it.memory_used)),
        (("device_power_watts", "The power that the device draws."), it.power),
        (("device_unleased_processes", "Processes on the device that have no lease."), Some(it.unleased_pids.len() as f64)),
    ]
}

#[rustfmt::skip]
fn of_lease(it: &LeaseStatus) -> [(Metric, Option<f64>); 8] {
    let seen = |seconds| (it.observed_seconds > 0.0).then_some(seconds);
    [
        (("lease_start_time_seconds", "When a holder got the device, in Unix time."), Some(unix(it.since))),
        (("lease_end_time_seconds", "When its time is up, in Unix time."), it.until.map(unix)),
        (("lease_overdue", "Whether it is past its time, or has been idle for too long."), Some(it.overdue.into())),
        (("lease_ending", "Whether it is being ended for a waiter."), Some(it.ending.is_some().into())),
        (("lease_joiners", "Those that run inside the lease."), Some(it.joined.len() as f64)),
        (("lease_observed_seconds", "For how long samples have covered it."), seen(it.observed_seconds)),
        (("lease_used_seconds", "For how much of that its devices were busy."), seen(it.used_seconds)),
        (("lease_idle_seconds", "For how long it has been idle."), seen(it.idle_seconds)),
    ]
}

/// The draft's name doesn't end in `.prom`, so the collector passes over it.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
    Ok(draft.persist(&path).map(drop)?)
}

/// A name, less its prefix, and its help.
type Metric = (&'static str, &'static str);

/// Samples by metric and labels, so that no series can appear twice.
///
/// There are no counters: the history drops old events, which would look like a reset.
#[derive(Default)]
struct Gauges(BTreeMap<Metric, BTreeMap<String, f64>>);

impl Gauges {
    fn set(&mut self, metric: Metric, labels: &[(&str, &str)], value: f64) {
        // The format has an escape for no other control character.
        let line = |text: &str| printable(text).replace('\\', r"\\").replace('"', "\\\"");
        let escape = |text: &str| text.split('\n').map(line).collect::<Vec<_>>().join(r"\n");
        let given = labels.iter().filter(|(_, text)| !text.is_empty());
        let labels: Vec<_> =
            given.map(|(name, text)| format!("{name}=\"{}\"", escape(text))).collect();
        self.0.entry(metric).or_default().insert(labels.join(","), value);
    }

    fn pools(&mut self, status: &Status) {
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for waiter in &status.waiting {
            waiter.pools.iter().for_each(|pool| queues.entry(pool).or_default().push(waiter));
        }
        for (pool, devices) in words::by_pool(status) {
            let of_pool = ("pool", pool.name.as_str());
            let up = ("pool_up", "Whether the pool's discovery works.");
            self.set(up, &[of_pool, ("vendor", &pool.vendor)], pool.error.is_none().into());
            for state in STATES {
                let count = devices.iter().filter(|device| is_in(device, state)).count() as f64;
                let devices = ("devices", "Devices in each state.");
                self.set(devices, &[of_pool, ("state", &state.to_string())], count);
            }
            let queue = || queues.get(&pool.name).into_iter().flatten();
            let waiting = ("waiting_requests", "Requests in the queue.");
            self.set(waiting, &[of_pool], queue().count() as f64);
            let waits = queue().map(|waiter| waiter.since.elapsed().unwrap_or_default().as_secs());
            let longest = ("longest_wait_seconds", "How long the oldest request has been queued.");
            self.set(longest, &[of_pool], waits.max().unwrap_or_default() as f64);
            if let Some(time) = queue().next().and_then(|first| first.starts) {
                let help = "When the first in the queue is expected to start, in Unix time.";
                self.set(("next_start_time_seconds", help), &[of_pool], unix(time));
            }
        }
    }

    fn devices(&mut self, status: &Status) {
        let holders = Holders::new(status);
        for device in &status.devices {
            let mut set = |metric, more: &[(&str, &str)], value| {
                let own = [("pool", device.pool.as_str()), ("device", device.id.as_str())];
                self.set(metric, &[&own[..], more].concat(), value);
            };
            let facts = [
                ("model", text(&device.model)),
                ("bus_id", text(&device.bus_id)),
                ("ip", text(&device.ip)),
            ];
            set(("device_info", "What a device is, and the IP that it holds."), &facts, 1.0);
            for state in STATES {
                let metric = ("device_state", "Whether the device is in this state.");
                set(metric, &[("state", &state.to_string())], is_in(device, state).into());
            }
            let healthy = ("device_healthy", "Whether its vendor finds the device healthy.");
            set(healthy, &[], device.healthy.into());
            set(("device_holders", "Live leases on the device."), &[], device.leases.len() as f64);
            for (metric, value) in of_device(device) {
                value.into_iter().for_each(|value| set(metric, &[], value));
            }
            for lease in holders.of(device) {
                let who = [
                    ("owner", &*lease.owner),
                    ("name", text(&lease.name)),
                    ("user", text(&lease.user)),
                ];
                for (metric, value) in of_lease(lease) {
                    value.into_iter().for_each(|value| set(metric, &who, value));
                }
                let terms = [
                    ("verified", &*lease.verified.to_string()),
                    ("priority", &lease.priority.to_string()),
                    ("booking", lease.booking.as_ref().map_or("", |name| name.as_str())),
                ];
                set(("lease_info", "The terms of a lease."), &[who, terms].concat(), 1.0);
            }
        }
    }

    fn bookings(&mut self, status: &Status) {
        for booking in &status.bookings {
            let labels = [("booking", booking.name.as_str()), ("user", text(&booking.user))];
            let leases = words::under(booking, status).len() as f64;
            for (name, help, value) in [
                ("booking_start_time_seconds", "When it begins, in Unix time.", unix(booking.from)),
                ("booking_end_time_seconds", "When it ends, in Unix time.", unix(booking.until)),
                ("booking_leases", "The live leases that have taken the booking up.", leases),
            ] {
                self.set((name, help), &labels, value);
            }
        }
    }

    fn last_day(&mut self, history: &History, status: &Status) {
        let now = SystemTime::now();
        for it in users::of(history.since(now - DAY), status, now - DAY..now, |_| true) {
            let labels = [("user", text(&it.user)), ("verified", &it.verified.to_string())];
            for (name, help, value) in [
                ("user_held_seconds", "Device time held in the last day.", it.held_seconds),
                ("user_observed_seconds", "How much of that was sampled.", it.observed_seconds),
                ("user_used_seconds", "How much of that was found busy.", it.used_seconds),
                ("user_waited_seconds", "Time spent queued in the last day.", it.waited_seconds),
            ] {
                self.set((name, help), &labels, value);
            }
        }
    }

    fn last_hour(&mut self, history: &History) {
        let recent = history.since(SystemTime::now() - HOUR);
        let words: Vec<_> = recent.map(|event| word(&event.kind)).collect();
        for event in EVENTS {
            let count = words.iter().filter(|word| **word == event).count() as f64;
            self.set(("events_last_hour", "Events of the last hour."), &[("event", event)], count);
        }
    }

    fn to_text(&self) -> String {
        let mut text = String::new();
        for ((name, help), samples) in &self.0 {
            text += &format!("# HELP devlease_{name} {help}\n# TYPE devlease_{name} gauge\n");
            for (labels, value) in samples {
                text += &format!("devlease_{name}{{{labels}}} {value}\n");
            }
        }
        text
    }
}
