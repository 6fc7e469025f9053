//! The status as text: a section for each pool, and one for each table that has rows.

use allocator_lib::{DeviceState, DeviceStatus, Mark, PoolStatus, Status, age, printable};

use super::tables;
use super::words::{Holders, UNVERIFIED, by_pool, has_unverified};
use crate::cli::output::{self, BAD, BOLD, DIM, WARNING};

pub(super) fn page(status: &Status, wide: bool) -> String {
    let (holders, width) = (Holders::new(status), output::width().filter(|_| !wide));
    let section = |heading: String, devices: &[&DeviceStatus], has_models| {
        let table = tables::devices(devices, &holders, wide, has_models);
        let table = table.within(width, &["NUMA", "MODEL", "MEMORY", "POWER"]);
        format!("{heading}\n{table}").trim_end().to_owned()
    };
    let mut sections = Vec::new();
    for (pool, devices) in by_pool(status) {
        // Where room counts, a model that all have is named once.
        let model = devices.first().and_then(|first| first.model.as_ref()).filter(|model| {
            width.is_some() && devices.iter().all(|it| it.model.as_ref() == Some(model))
        });
        sections.push(section(pool_heading(pool, &devices, model), &devices, model.is_none()));
    }
    if status.pools.is_empty() {
        sections.push(
            "There are no pools: no devices were detected, and the configuration defines none.\n\
             Run `devlease doctor` to see why, or `devlease init` to begin a configuration."
                .into(),
        );
    }
    let strays: Vec<_> = status.devices.iter().filter(|device| device.vendor.is_none()).collect();
    if !strays.is_empty() {
        let heading = format!("{BOLD}Still held{BOLD:#}, in pools that are no longer configured");
        sections.push(section(heading, &strays, true));
    }
    let waiting = format!(": {} waiting", status.waiting.len());
    for (title, more, table) in [
        ("Leases", "", tables::leases(status)),
        ("Processes", "", tables::processes(status, &holders)),
        ("NUMA bindings", "", tables::bindings(status)),
        ("Queue", &waiting, tables::queue(&status.waiting)),
        ("Bookings", "", tables::bookings(status)),
    ] {
        let table = table.within(width, &[]).to_string();
        sections
            .extend((!table.is_empty()).then(|| format!("{BOLD}{title}{BOLD:#}{more}\n{table}")));
    }
    sections.extend(has_unverified(status).then(|| format!("{DIM}{UNVERIFIED}{DIM:#}")));
    sections.join("\n\n")
}

fn pool_heading(pool: &PoolStatus, devices: &[&DeviceStatus], model: Option<&String>) -> String {
    let PoolStatus { name, vendor, error, mark, .. } = pool;
    let free = devices.iter().filter(|device| device.state == DeviceState::Free).count();
    let state = match (error, devices.len()) {
        (Some(_), _) => format!("{BAD}unusable{BAD:#}"),
        (None, 0) => "no devices".into(),
        (None, total) => format!("{free} of {total} free"),
    };
    let model = model.map(|model| format!(", {}", printable(model))).unwrap_or_default();
    let mut heading = format!("{BOLD}Pool {name}{BOLD:#} ({vendor}{model}): {state}");
    if let Some(Mark { kind, since, reason, .. }) = mark {
        heading += &format!(", {WARNING}{kind}{WARNING:#} for {}: {reason:?}", age(*since));
    }
    for line in error.iter().flat_map(|error| error.lines()) {
        heading += &format!("\n  {}", printable(line));
    }
    heading
}
