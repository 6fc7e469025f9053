//! How much each device was held, from the events and the live leases.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, SystemTime};

use allocator_lib::{DeviceRef, Event, EventKind, Status, span};
use serde::Serialize;

use super::events::seconds;
use crate::cli::select::Labels;
use crate::cli::status::words::duration;
use crate::cli::table::{Cell, Table};

#[derive(Serialize)]
pub(super) struct Usage {
    #[serde(flatten)]
    pub(super) device: DeviceRef,
    leases: usize,
    /// How long it had at least one holder.
    held_seconds: f64,
    /// That time as a part of the period.
    held_ratio: f64,
    loads: usize,
    failed_loads: usize,
    /// The time that its successful loads took.
    load_seconds: f64,
}

#[derive(Default)]
struct Tally {
    holds: Vec<Range<SystemTime>>,
    loads: Vec<f64>,
    failed_loads: usize,
}

#[derive(Default)]
pub(super) struct Tallies(BTreeMap<DeviceRef, Tally>);

impl Tallies {
    pub(super) fn add(&mut self, Event { time, kind }: &Event) {
        match kind {
            EventKind::Released { devices, held_seconds, .. } => {
                let start = time.checked_sub(duration(*held_seconds)).unwrap_or(*time);
                devices.iter().for_each(|device| self.of(device).holds.push(start..*time));
            }
            EventKind::Programmed { device, load_seconds, error: None, .. } => {
                self.of(device).loads.push(*load_seconds);
            }
            EventKind::Programmed { device, .. } => self.of(device).failed_loads += 1,
            _ => {}
        }
    }

    /// The host's devices in their order, idle ones too, and then those that it no longer has.
    pub(super) fn sum_up(mut self, status: &Status, period: Range<SystemTime>) -> Vec<Usage> {
        for lease in &status.leases {
            for device in &lease.devices {
                self.of(device).holds.push(lease.since..period.end);
            }
        }
        let mut usages = Vec::new();
        for device in &status.devices {
            let name = DeviceRef { pool: device.pool.clone(), id: device.id.clone() };
            usages.push(self.0.remove(&name).unwrap_or_default().sum_up(name, &period));
        }
        usages.extend(self.0.into_iter().map(|(name, tally)| tally.sum_up(name, &period)));
        usages
    }

    fn of(&mut self, device: &DeviceRef) -> &mut Tally {
        self.0.entry(device.clone()).or_default()
    }
}

impl Tally {
    fn sum_up(mut self, device: DeviceRef, period: &Range<SystemTime>) -> Usage {
        // Sharers overlap, so each hold counts only from where the earlier ones reached.
        self.holds.sort_by_key(|hold| hold.start);
        let (mut held, mut reached) = (Duration::ZERO, period.start);
        for hold in &self.holds {
            let end = hold.end.min(period.end);
            held += end.duration_since(hold.start.max(reached)).unwrap_or_default();
            reached = reached.max(end);
        }
        let whole = period.end.duration_since(period.start).unwrap_or_default();
        let ratio = if whole.is_zero() { 0.0 } else { held.div_duration_f64(whole) };
        Usage {
            device,
            leases: self.holds.len(),
            held_seconds: held.as_secs_f64().floor(),
            held_ratio: (ratio * 1000.0).round() / 1000.0,
            loads: self.loads.len(),
            failed_loads: self.failed_loads,
            load_seconds: self.loads.iter().fold(0.0, |sum, seconds| sum + seconds),
        }
    }
}

pub(super) fn table(usages: &[Usage], labels: &Labels) -> Table {
    let mut table =
        Table::new(["DEVICE", "LEASES", "HELD", "SHARE", "LOADS", "MEAN LOAD", "FAILED LOADS"]);
    for usage in usages {
        let loads = Some(usage.loads).filter(|loads| *loads > 0);
        table.row([
            Cell::new(labels.of_device(&usage.device.pool, &usage.device.id)),
            Cell::new(usage.leases),
            Cell::new(span(duration(usage.held_seconds))),
            Cell::new(format_args!("{:.0}%", usage.held_ratio * 100.0)),
            Cell::maybe(loads),
            Cell::maybe(loads.map(|loads| seconds(usage.load_seconds / loads as f64))),
            Cell::maybe(Some(usage.failed_loads).filter(|failed| *failed > 0)),
        ]);
    }
    table
}
