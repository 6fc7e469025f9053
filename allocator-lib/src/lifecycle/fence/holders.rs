//! Lets a holder's processes through the fence, by their cgroup.

use anyhow::{Context, Result, bail, ensure};

use super::grant::ordinary_user;
use crate::host::{Liveness, crash_point};
use crate::lifecycle::setup::Allocator;
use crate::lifecycle::setup::Setup;
use crate::model::{Lease, LeaseId, Ledger, OwnCgroup, OwnerKind, Process};
use crate::store::{self, Focus, Store, Transaction, records};

const ENDED: &str = "the lease was ended before its holder began";

impl Allocator {
    /// Moves `process` into a cgroup of its own, below the one that it is in, and lets that through the
    /// fence. The lease then lasts while anything runs there, and the cgroup goes with it. A process of
    /// the host is also kept from the other devices of its pools.
    ///
    /// Where no cgroup can be made, the devices are left open, and its descendants are followed by
    /// their lineage.
    pub fn enclose(&self, id: &LeaseId, process: Process) -> Result<()> {
        enclose(self.setup(), id, process, true)
    }

    /// Lets a container through the fence, by the cgroup that its runtime has made for its first
    /// `process`, which must not have started others yet. If there is no such cgroup, it is
    /// [enclosed](Self::enclose).
    pub fn admit(&self, id: &LeaseId, process: Process) -> Result<()> {
        let store = &self.setup().store;
        if store.fence.is_none() {
            return Ok(());
        }
        let mut transaction = store::lock_part(store, &Focus::lease(id))?;
        let (lease, holding) = with_holding(&transaction.state.ledger, id)?;
        if holding.devices.iter().all(|it| it.nodes.is_empty()) && !lease.access.is_observer() {
            return Ok(());
        }
        match OwnCgroup::of(process, ordinary_user(lease)) {
            Some(own) => change(store, &mut transaction, id, |lease| add(lease, own)),
            None if lease.access.cgroups.iter().any(|it| it.pids().contains(&process.pid())) => {
                Ok(())
            }
            None => {
                drop(transaction);
                self.enclose(id, process)
            }
        }
    }

    /// Moves `process`, which is about to enter the container of a lease, into the cgroup that was made
    /// for that. A runtime knows only the cgroups that it has made itself.
    pub fn let_in(&self, id: &LeaseId, process: Process) -> Result<()> {
        let lease = self.lease(id)?.filter(|lease| lease.owner.kind == OwnerKind::Container);
        let made = lease.as_ref().and_then(|lease| lease.access.made_cgroup());
        Ok(made.map_or(Ok(()), |cgroup| cgroup.take(process))?)
    }
}

/// Encloses a process that was at work before its lease. It keeps all else that it could open, and
/// with that its numbering of the cards.
pub(crate) fn adopt(setup: &Setup, id: &LeaseId, process: Process) -> Result<()> {
    enclose(setup, id, process, false)
}

fn enclose(setup: &Setup, id: &LeaseId, process: Process, confines: bool) -> Result<()> {
    // Not under the lock, since moving a process waits for every CPU.
    let made = OwnCgroup::make(process, id);
    crash_point("fence-enclosed");
    let store = &setup.store;
    let mut transaction = store::lock_part(store, &Focus::lease(id))?;
    let ledger = &transaction.state.ledger;
    let Ok((_, holding)) = with_holding(ledger, id) else {
        // The release removes only the cgroups that the lease names.
        let stray = made
            .filter(|it| ledger.lease(id).is_none_or(|lease| !lease.access.cgroups.contains(it)));
        drop(transaction);
        stray.inspect(|it| it.unmake(process));
        bail!(ENDED);
    };
    let mut pools: Vec<_> = holding.devices.iter().map(|device| device.pool.clone()).collect();
    pools.dedup();
    pools.retain(|pool| confines && holding.access.is_fenced && store.is_fenced(pool));
    if made.as_ref().is_none_or(|it| it.is_v1) && holding.access.is_fenced {
        ensure!(process.liveness() == Liveness::Alive, "process {} has ended", process.pid());
        log::warn!("{} has no cgroup of its own, so its devices stay open", holding.owner);
        let holding = holding.id.clone();
        change(store, &mut transaction, &holding, |it| it.access.is_fenced = false)?;
    }
    change(store, &mut transaction, id, |lease| {
        let (is_on_host, life) = (lease.owner.is_on_host(), &mut lease.owner.life);
        let is_first = life.process == Some(process);
        match made {
            Some(made) => {
                life.cgroup = is_first.then(|| made.cgroup()).or(life.cgroup.take());
                lease.access.confined_in = if is_on_host { pools } else { Vec::new() };
                add(lease, made);
            }
            None if is_first && is_on_host => life.add_lineage(process).unwrap_or_else(|error| {
                log::warn!("the lease will end with process {}: {error}", process.pid());
            }),
            None => {}
        }
    })
}

fn change(
    store: &Store,
    transaction: &mut Transaction<'_>,
    id: &LeaseId,
    edit: impl FnOnce(&mut Lease),
) -> Result<()> {
    let lease = transaction.state.ledger.lease_mut(id).context(ENDED)?;
    edit(lease);
    records::write(store, lease)?;
    Ok(transaction.save_ledger()?)
}

/// The lease `id`, and the one whose devices it has: itself, or the one that it joins.
fn with_holding<'a>(ledger: &'a Ledger, id: &LeaseId) -> Result<(&'a Lease, &'a Lease)> {
    let lease = ledger.lease(id).filter(|it| !it.is_releasing() && !it.access.is_over);
    let lease = lease.context(ENDED)?;
    Ok((lease, lease.joins.as_ref().and_then(|joined| ledger.lease(joined)).unwrap_or(lease)))
}

/// A Kubernetes claim outlasts any number of containers, so those that have gone are forgotten.
fn add(lease: &mut Lease, new: OwnCgroup) {
    let is_made = lease.access.cgroups.iter().any(|it| it.is_made && it.cgroup() == new.cgroup());
    lease.access.cgroups.retain(|old| old.exists() && old.cgroup() != new.cgroup());
    lease.access.cgroups.push(OwnCgroup { is_made: new.is_made || is_made, ..new });
}

/// The processes of all leases that observe. They have devices open, and keep nobody from them.
pub(crate) fn observers(leases: &[Lease]) -> Vec<u32> {
    let pids = |lease: &Lease| {
        let running = Process::with_descendants(&lease.owner.life.running());
        let members: Vec<_> = lease.access.cgroups.iter().flat_map(OwnCgroup::pids).collect();
        running.into_iter().map(|process| process.pid()).chain(members)
    };
    leases.iter().filter(|lease| lease.access.is_observer()).flat_map(pids).collect()
}
