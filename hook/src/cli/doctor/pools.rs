//! Checks of each pool's vendor and devices.

use std::path::{Path, PathBuf};

use allocator_lib::{Allocator, DeviceStatus, Mark, MarkKind, Pool, Status};
use devlease_config::Config;

use super::Finding;
use crate::cli::output::{counted, listed};
use crate::cli::select::Target;
use crate::systemd;

pub(super) fn all(config: &Config, allocator: &Allocator) -> Vec<Finding> {
    if config.pools.is_empty() {
        return vec![Finding::failure(
            "pool",
            "no devices were detected, and the configuration defines no pool",
            "Load the devices' driver, or define a pool: `devlease init` begins a configuration",
        )];
    }
    // A store that can't be read has its own finding, and the vendors can still be asked.
    let status = allocator.status().unwrap_or_default();
    let mut findings = Vec::new();
    for pool in allocator.pools() {
        findings.push(vendor(allocator, pool, &status));
    }
    findings.extend(status.devices.iter().filter(|device| !device.healthy).map(unhealthy));
    findings.extend(allocator.marks().iter().flatten().map(marked));
    findings.push(links(&status));
    findings
}

fn vendor(allocator: &Allocator, pool: &Pool, status: &Status) -> Finding {
    let subject = format!("{} ({}, {})", pool.name, pool.vendor.kind(), pool.origin);
    let found = allocator.diagnose(pool).and_then(|()| allocator.inventory(pool));
    let overlap =
        status.pools.iter().find(|it| it.name == pool.name).and_then(|it| it.error.as_ref());
    let fix = format!("Mend that, or the pool's settings, then: devlease refresh {}", pool.name);
    match (found, overlap) {
        (Err(error), _) => Finding::failure("pool", error, fix),
        (_, Some(error)) => Finding::error("pool", error),
        (Ok(inventory), _) if inventory.devices.iter().any(|device| device.healthy) => Finding::ok(
            "pool",
            format!("{subject}: {}", counted(inventory.devices.len(), "device")),
        ),
        // Nobody has asked for this pool, so the host may well do without it.
        _ if pool.origin == Config::DETECTED && !pool.vendor.is_guarded() => {
            Finding::ok("pool", format!("{subject}: no device is in service"))
        }
        _ => Finding::failure(
            "pool",
            format!("{subject} has no healthy device"),
            format!(
                "Check the driver and the pool's settings, then: devlease refresh {}",
                pool.name
            ),
        ),
    }
}

fn unhealthy(DeviceStatus { pool, id, status, .. }: &DeviceStatus) -> Finding {
    let why = status.as_deref().unwrap_or("no reason given");
    let fix = format!("Mend or replace it, then: devlease refresh {pool}");
    Finding::warning("device", format!("{pool}:{id} is unhealthy: {why}"), fix)
}

fn marked(mark: &Mark) -> Finding {
    let target = Target::from(mark);
    let when = match mark.kind {
        MarkKind::Quarantined => "Check the card and reset it, then",
        _ => "When it is ready",
    };
    let word = shlex::try_quote(&target.spelling()).map(String::from).unwrap_or_default();
    let message = format!("{target} is {}: {:?}", mark.kind, mark.reason);
    Finding::warning("device", message, format!("{when}: devlease uncordon {word}"))
}

fn links(status: &Status) -> Finding {
    if !systemd::is_running() {
        return Finding::ok("dev_links", "without systemd, no links in /dev/char are needed");
    }
    let nodes = status.devices.iter().flat_map(|device| &device.nodes).map(PathBuf::as_path);
    let unlinked: Vec<_> =
        nodes.filter(|node| systemd::lacks_link(node)).map(Path::display).collect();
    match unlinked[..] {
        [] => Finding::ok("dev_links", "every node has its link in /dev/char or /dev/block"),
        _ => Finding::warning(
            "dev_links",
            format!(
                "no link in /dev/char or /dev/block leads to {}, so a reload of systemd can revoke \
                 a running container's access",
                listed(unlinked)
            ),
            "As root: devlease refresh",
        ),
    }
}
