//! Takes and ends a container's lease. Every way in comes through here.

use std::path::Path;
use std::time::{Duration, Instant};

use allocator_lib::{
    AcquireError, Asking, Cancel, EVENT_TARGET, Grant, Lease, LeaseId, Owner, Process, Request,
    StoreError, printable,
};
use anyhow::{Result, bail};
use devlease_config::Config;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::dockerd::Dockerd;
use super::watch::CancelSigns;
use super::{client, image, shipped_ip, variables};
use crate::broker::{BrokerError, Leases};
use crate::oci::docker::Record;
use crate::oci::{Spec, request, shm, supply};

/// How long processes that a runtime has just killed are given to end.
const DYING_TIME: Duration = Duration::from_secs(2);

/// Leases what `request` asks for to the container of `spec`, which lies in `bundle`.
///
/// `signs` tell when to stop waiting, and are made only for a request that may queue.
pub fn acquire(
    config: &mut Config,
    spec: &Spec,
    bundle: &Path,
    owner: &Owner,
    mut request: Request,
    asking: Asking,
    signs: impl FnOnce() -> Result<CancelSigns>,
) -> Result<(Leases, Grant)> {
    if let Some(holder) = &request.join {
        // Only Podman's precreate stage has no place for its container yet.
        let has_bundle = !asking.is_pending || bundle.is_absolute();
        image::check_join(spec, &owner.id, has_bundle.then_some(bundle), holder)?;
    }
    config.detect_for(&request)?;
    let environment = supply::variables(spec);
    if config.env_requests {
        variables::add_companions(&mut request, &environment, config)?;
    }
    let may_queue = !config.policy.wait_of(&request).is_zero();
    let docker = may_queue.then(|| Record::of(spec, &owner.id)).flatten();
    let docker = docker.and_then(|record| Some((Dockerd::find(record.data_root())?, record)));
    // Nobody could stop a holder while a container in the queue held up Docker's start.
    let is_unqueued = docker.as_ref().is_some_and(|(dockerd, _)| dockerd.is_starting());
    if is_unqueued {
        config.policy.max_wait = Duration::ZERO;
    }
    let allocator = shipped_ip::offer(Leases::of(config)?, config, spec, bundle);
    if config.env_requests {
        request::add_defaults(&mut request, spec, &allocator)?;
    }
    variables::apply_requirements(&mut request, &environment, &allocator)?;
    let has_ip = request.claims.iter().any(|claim| claim.ip.is_some());
    let progress = has_ip.then(|| client::progress(spec, &owner.id));
    let may_be_limited = request.join.is_some() || request.claims.iter().any(|claim| claim.shared);
    let asking =
        Asking { progress, shm: may_be_limited.then(|| shm::of(spec)).flatten(), ..asking };
    let mut grant = if is_unqueued {
        allocator.acquire_with(owner, &request, &asking).map_err(advise_later_start)?
    } else if may_queue {
        queue(&allocator, owner, &request, asking, signs()?.or_dockers(docker))?
    } else {
        allocator.acquire_with(owner, &request, &asking)?
    };
    supply::settle(&mut grant, spec).inspect_err(|_| give_back(&allocator, &grant.lease))?;
    allocator.find_paths(&mut grant);
    crate::systemd::link_nodes(&grant.nodes);
    Ok((allocator, grant))
}

fn queue(
    allocator: &Leases,
    owner: &Owner,
    request: &Request,
    asking: Asking,
    signs: CancelSigns,
) -> Result<Grant> {
    let cancel = asking.cancel.clone().map_or_else(Cancel::new, Ok)?;
    let asking = Asking { cancel: Some(cancel.clone()), ..asking };
    let grant = signs.during(&cancel, || allocator.acquire_with(owner, request, &asking))??;
    if let Some(why) = cancel.reason() {
        give_back(allocator, &grant.lease);
        bail!("the wait for devices was cancelled: {why}");
    }
    Ok(grant)
}

/// Replaces a refusal's advice, which would be to wait.
fn advise_later_start(mut error: anyhow::Error) -> anyhow::Error {
    const ADVICE: &str =
        "Docker is still starting, and a wait would hold it up. Use `docker start` once it is up.";
    if let Some(AcquireError::Busy(refusal)) = error.downcast_mut() {
        refusal.advice = Some(ADVICE.into());
    }
    error
}

/// Runs `leasing` on `request`. A container that has only the host's NUMA default to thank for its
/// request must start even with a broken store, and then there is `None`.
pub fn unless_dispensable<T>(
    request: Request,
    leasing: impl FnOnce(Request) -> Result<T>,
) -> Result<Option<T>> {
    let is_dispensable = request::is_dispensable(&request);
    let is_the_stores = |error: &anyhow::Error| {
        error.is::<StoreError>()
            || error.is::<BrokerError>()
            || matches!(error.downcast_ref(), Some(AcquireError::Store(_)))
    };
    match leasing(request) {
        Err(error) if is_dispensable && is_the_stores(&error) => {
            log::warn!("a container starts without the default NUMA binding: {error:#}");
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// Ends the lease of a container that has failed or is gone. A failure here must not hide that
/// outcome, and a dead holder is reclaimed anyway.
pub fn give_back(allocator: &Leases, lease: &LeaseId) {
    if let Err(error) = allocator.release(lease) {
        log::warn!("lease {lease} will be reclaimed later: {error}");
    }
}

/// Ends the lease of a container that its runtime says is gone, and tells whether it has ended.
///
/// The runtime's word stands, unless the container is seen to be alive. But one that `may_be_namesake`
/// of the holder, as a copy of its bundle can be, doesn't speak for processes that can't be seen.
pub fn release_if_ended(allocator: &Leases, id: &LeaseId, may_be_namesake: bool) -> Result<bool> {
    let Some(Lease { owner, .. }) = allocator.lease(id)? else { return Ok(true) };
    let began = Instant::now();
    // crun runs poststop, and returns from `delete --force`, without waiting for what it has killed.
    let mut dying = owner.life.running();
    dying.retain(|process| process.pid() != std::process::id());
    await_exits(&dying, DYING_TIME);
    if may_be_namesake && owner.life.process().is_some() {
        return allocator.release_if_dead(id);
    }
    // Processes that only a probe finds give no sign when they end.
    while allocator.has_started(&owner) {
        if began.elapsed() >= DYING_TIME {
            return Ok(false);
        }
        std::thread::sleep(DYING_TIME / 100);
    }
    Ok(allocator.release(id)? || !allocator.is_brokered())
}

/// Waits until `processes` have ended, but no longer than `limit`.
pub fn await_exits(processes: &[Process], limit: Duration) {
    let deadline = Instant::now() + limit;
    for exit in processes.iter().filter_map(Process::watch) {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
        let _ = poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&left.unwrap_or_default()));
    }
}

/// Logs why the container `id` can't start, unless the allocator has done so.
pub fn log_refusal(id: &str, error: &anyhow::Error) {
    if !error.is::<AcquireError>() {
        log::warn!(target: EVENT_TARGET, "refused {}: {error:#}", printable(id));
    }
}

/// The message for an error, which may quote the container: its lines are kept, and no other
/// control character.
pub fn message(error: &anyhow::Error) -> String {
    let lines: Vec<_> = format!("devlease: {error:#}").lines().map(printable).collect();
    lines.join("\n")
}
