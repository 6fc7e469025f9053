//! Looks at the node's devices and its store, for what pods may have.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allocator_lib::{Allocator, DeviceState, DeviceStatus, Lease, LeaseId, OwnerKind};
use anyhow::Result;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::capacity::{Room, Stock, Survey};
use crate::host::Host;
use crate::slices;

/// The least and the most time between two looks at the node, or two rounds of API calls.
pub(crate) const MIN_PAUSE: Duration = Duration::from_secs(1);
pub(crate) const MAX_PAUSE: Duration = Duration::from_secs(10);

/// Runs for ever. It polls, as neither a holder's death nor a card's ill health changes any file.
pub(crate) async fn keep_surveying(host: Arc<Host>, sender: watch::Sender<Option<Arc<Survey>>>) {
    let mut known = Vec::new();
    loop {
        let began = Instant::now();
        // What can't be surveyed can't be prepared either.
        let (survey, problems) = (host.with_allocator(|_, allocator| survey(allocator)).await)
            .unwrap_or_else(|error| (Survey::new(), vec![format!("{error:#}")]));
        for problem in problems.iter().filter(|problem| !known.contains(*problem)) {
            log::warn!("devices are withheld: {problem}");
        }
        known = problems;
        if sender.borrow().as_deref() != Some(&survey) {
            sender.send_replace(Some(Arc::new(survey)));
        }
        // A vendor's tool that is slow, or fails slowly, must not run all the time.
        sleep((began.elapsed() * 20).clamp(MIN_PAUSE, MAX_PAUSE)).await;
    }
}

/// What pods may have, and why any pool is left out.
fn survey(allocator: &Allocator) -> Result<(Survey, Vec<String>)> {
    let status = allocator.status()?;
    let leases = if status.leases.is_empty() { Vec::new() } else { allocator.leases()? };
    let leases: HashMap<_, _> = leases.iter().map(|lease| (&lease.id, lease)).collect();
    let sound = status.pools.iter().filter(|pool| pool.error.is_none());
    let mut survey: Survey = sound.map(|pool| (pool.name.clone(), Vec::new())).collect();
    for device in &status.devices {
        if let Some(stocks) = survey.get_mut(&device.pool)
            && let Some(pool) = allocator.pool(&device.pool)
            && device.healthy
            && !device.on_demand
            && device.mark.is_none()
            && !matches!(device.state, DeviceState::Kept | DeviceState::Occupied)
        {
            stocks.extend(stock(device, pool.policy.max_shared.try_into()?, &leases));
        }
    }
    Ok((survey, status.pools.iter().filter_map(|pool| pool.error.clone()).collect()))
}

fn stock(device: &DeviceStatus, slots: u64, leases: &HashMap<&LeaseId, &Lease>) -> Option<Stock> {
    let whole = Room { slots, memory: device.memory.unwrap_or(0) };
    let holders = || device.leases.iter().filter_map(|id| leases.get(id).copied());
    let memory = |lease: &Lease| {
        lease.devices.iter().find(|it| it.pool == device.pool && it.id == device.id)?.memory
    };
    // The scheduler keeps its own count of what it has allocated, so that stays in the slices.
    let outside = || holders().filter(|lease| lease.owner.kind != OwnerKind::Kubernetes);
    let is_taken = device.state == DeviceState::Leased;
    (!is_taken || outside().next().is_none()).then(|| Stock {
        device: slices::describe(device),
        whole,
        for_pods: whole.beside(outside().map(memory)),
        free: if is_taken { Room::default() } else { whole.beside(holders().map(memory)) },
    })
}
