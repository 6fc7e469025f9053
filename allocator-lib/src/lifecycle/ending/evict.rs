//! Evicts at a person's word: a holder, or the processes that are on a device without a lease.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::loading;
use super::workload::{Workload, name_pids};
use crate::host::Liveness;
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::setup::Setup;
use crate::lifecycle::{liveness, look, marking, release, wake};
use crate::model::{Caller, DeviceRef, Lease, LeaseId, Ledger, OwnerKind, Process, ReleaseCause};
use crate::store::{self, StoreError};

const LOOK_EVERY: Duration = Duration::from_millis(50);

/// A holder that is gone.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evicted {
    /// Whether its engine is going to try to start it again.
    pub restarts: bool,
}

pub(in crate::lifecycle) fn evict(
    setup: &Setup,
    caller: &Caller,
    id: &LeaseId,
    grace: Duration,
    timeout: Duration,
    force: bool,
) -> Result<Evicted, AcquireError> {
    let ledger = store::read(&setup.store)?.ledger;
    let lease = ledger.lease(id).ok_or_else(|| refusal("that lease has ended".into()))?;
    check_rights(caller, lease, force)?;
    if !force && let Some(hidden) = out_of_sight(setup, &ledger, id) {
        return Err(refusal(format!(
            "{} has no process that devlease can see, so it may still use its devices. End it \
             where it was started or, if it is gone, have root add --force",
            hidden.owner
        )));
    }
    let restarts = liveness::returns_within(setup, &lease.owner).is_some();
    begin(setup, id)?;
    while loading::is_under_way(setup, lease.joins.as_ref().unwrap_or(id))? {
        std::thread::sleep(LOOK_EVERY);
    }
    // Only now can nobody join it.
    let ledger = store::read(&setup.store)?.ledger;
    let joiners = || ledger.with_joiners(id).map(|it| &it.id).filter(|it| *it != id);
    joiners().try_for_each(|joiner| begin(setup, joiner))?;
    let survivors = end(&mut Workload::of(setup, &ledger, id), grace, timeout);
    if !survivors.is_empty() {
        return Err(give_up(setup, caller, lease, &survivors)?);
    }
    joiners().chain([id]).try_for_each(|part| free(setup, part))?;
    Ok(Evicted { restarts })
}

pub(in crate::lifecycle) fn evict_strays(
    setup: &Setup,
    caller: &Caller,
    device: &DeviceRef,
    grace: Duration,
    timeout: Duration,
) -> Result<Vec<u32>, AcquireError> {
    let unleased = || -> Result<Vec<u32>, StoreError> {
        let mut devices = look::status(setup)?.devices.into_iter();
        let found = devices.find(|it| it.pool == device.pool && it.id == device.id);
        Ok(found.map(|it| it.unleased_pids).unwrap_or_default())
    };
    let pinned = unleased()?.into_iter().filter_map(|pid| Process::with_pid(pid).ok());
    let mut strays: Vec<_> = pinned.filter(|it| caller.is_root || caller.owns(it)).collect();
    if !strays.is_empty() {
        // A PID may have passed to another process before it was pinned.
        let still = unleased()?;
        strays.retain(|stray| still.contains(&stray.pid()));
    }
    let pids = strays.iter().map(Process::pid).collect();
    match &end(&mut Workload::of_strays(strays), grace, timeout)[..] {
        [] => Ok(pids),
        survivors => Err(refusal(format!(
            "{} outlived SIGKILL on {device}, probably inside a driver or frozen",
            name_pids(survivors.iter().map(Process::pid))
        ))),
    }
}

fn refusal(text: String) -> AcquireError {
    AcquireError::Impossible(text.into())
}

fn check_rights(caller: &Caller, lease: &Lease, force: bool) -> Result<(), AcquireError> {
    let owner = &lease.owner;
    if !caller.may_change(&lease.account) {
        Err(AcquireError::not_yours(owner))
    } else if force && !caller.is_root {
        Err(refusal("only root can use --force".into()))
    } else if lease.is_releasing() {
        Err(refusal(format!(
            "{owner} has ended, and its devices are being cleaned up. They come free when the \
             vendor's tool has finished"
        )))
    } else {
        Ok(())
    }
}

/// A part of the lease `id` that may be alive, and has no process to end.
fn out_of_sight<'a>(setup: &Setup, ledger: &'a Ledger, id: &'a LeaseId) -> Option<&'a Lease> {
    ledger.with_joiners(id).filter(|it| it.owner.kind != OwnerKind::Hold).find(|part| {
        Workload::of_each(setup, [*part].into_iter()).processes().is_empty()
            && liveness::of_owner(setup, &part.owner).0 != Liveness::Dead
    })
}

/// Records the eviction, before any signal.
fn begin(setup: &Setup, id: &LeaseId) -> Result<(), StoreError> {
    let us = Process::current().map_err(StoreError::at("/proc/self".as_ref()))?;
    let change = |lease: &mut Lease| {
        // Otherwise it could end with its first process, while one that only we follow still runs.
        if lease.owner.kind == OwnerKind::Process && lease.owner.life.process().is_some() {
            lease.owner.life = lease.owner.life.clone().or_kept_by(us);
        }
        lease.begin_ending()
    };
    wake::change_lease(setup, id, change).map(drop)
}

/// Returns the processes that have outlived it all.
fn end(workload: &mut Workload, grace: Duration, timeout: Duration) -> Vec<Process> {
    let (mains, began) = (workload.main_processes(), Instant::now());
    mains.iter().for_each(|(process, signal)| process.signal(*signal));
    workload.rouse();
    // Its workers live until it has saved its work. Then nobody should have to wait for them.
    let has_saved = |_: &Workload| mains.iter().all(|(it, _)| it.liveness() == Liveness::Dead);
    if wait(workload, grace, has_saved) {
        workload.signal_all(Signal::TERM);
    }
    wait(workload, grace.saturating_sub(began.elapsed()), |it| it.processes().is_empty());
    wait(workload, timeout.max(LOOK_EVERY), |it| {
        it.signal_all(Signal::KILL);
        it.processes().is_empty()
    });
    workload.processes()
}

/// Returns whether `is_done` came to hold within `limit`.
fn wait(workload: &mut Workload, limit: Duration, is_done: impl Fn(&Workload) -> bool) -> bool {
    let began = Instant::now();
    while !is_done(workload) {
        if began.elapsed() >= limit {
            return false;
        }
        std::thread::sleep(LOOK_EVERY);
        workload.look();
    }
    true
}

/// The lease keeps its devices from others while a survivor lives. To take them out of service beyond
/// that is for root, or any user could by hanging a process.
fn give_up(
    setup: &Setup,
    caller: &Caller,
    lease: &Lease,
    survivors: &[Process],
) -> Result<AcquireError, StoreError> {
    let reason = marking::undying(lease, &name_pids(survivors.iter().map(Process::pid)));
    let devices: Vec<_> = lease.device_refs().iter().map(ToString::to_string).collect();
    let mut outcome = "Its lease ends once they are gone".to_owned();
    if caller.is_root && !devices.is_empty() {
        for held in &lease.devices {
            marking::cordon(setup, &held.pool, Some(&held.id), Some(&reason))?;
        }
        outcome =
            format!("Cordoned {}. Run `devlease uncordon` once they are gone", devices.join(", "));
    }
    Ok(refusal(format!("{reason} outlived SIGKILL, probably inside a driver or frozen. {outcome}")))
}

/// The holder's runtime may be releasing it too. Either way it has gone when this returns.
fn free(setup: &Setup, id: &LeaseId) -> Result<(), StoreError> {
    while !release::by_id(setup, id, Some(ReleaseCause::Returned))? {
        let state = store::read(&setup.store)?;
        match state.ledger.lease(id).filter(|lease| lease.is_releasing()) {
            Some(it) if liveness::of_lease(setup, it).0 != Liveness::Dead => {}
            _ => break,
        }
        std::thread::sleep(LOOK_EVERY);
    }
    Ok(())
}
