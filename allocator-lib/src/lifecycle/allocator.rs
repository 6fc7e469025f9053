//! The allocator's operations on leases, pools and the store. Holds, bookings and the fence have theirs
//! in files of their own.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::acquire::{self, Asking};
use super::admin::{self, Rebuilt};
use super::ending::{self, Evicted, Extended};
use super::error::AcquireError;
use super::setup::{Allocator, Configured, Setup};
use super::{discovery, facts, liveness, look, marking, people, reclaim, release, wake};
use crate::host::{Liveness, Probe};
use crate::model::{
    Caller, DeviceId, DeviceRef, Event, Grant, Inventory, Lease, LeaseId, LifeSigns, Mark, Owner,
    Policy, PoolName, ReleaseCause, Request, RequestError, numa,
};
use crate::report::{self, Explanation, Status, WaiterStatus};
use crate::store::{self, Focus, StoreError, history, lease_file, marks, records};
use crate::vendor::{Catalogue, Pool, VendorError};

/// Setting up.
impl Allocator {
    /// An allocator whose store is in `state_dir`, which is made when it is first needed.
    pub fn new(state_dir: impl Into<PathBuf>, pools: Vec<Pool>) -> Result<Self, StoreError> {
        Setup::new(state_dir.into(), pools, Policy::default(), None).map(Self)
    }

    /// An allocator that follows its configuration while a request waits.
    pub fn configured(with: Configured) -> Result<Self, StoreError> {
        let mut setup = Setup::new(with.state_dir, with.pools, with.policy, Some(with.source))?;
        setup.catalogue = Some(with.catalogue);
        Ok(Self(setup))
    }

    /// Sets the rules for every request.
    pub fn with_policy(mut self, policy: Policy) -> Self {
        self.0.policy = policy;
        self
    }

    /// Sets where IP is found.
    pub fn with_catalogue(mut self, catalogue: Arc<dyn Catalogue>) -> Self {
        (self.0.catalogue, self.0.keeps_catalogue) = (Some(catalogue), true);
        self
    }

    /// Sets who is asked about owners with [`LifeSigns::or_probed`]. Without one they count as alive.
    pub fn with_probe(mut self, probe: Arc<dyn Probe>) -> Self {
        self.0.probe = Some(probe);
        self
    }

    pub(super) fn setup(&self) -> &Setup {
        self.0.latest()
    }
}

/// The life of a lease.
impl Allocator {
    /// Leases everything that `request` asks for, programmed and ready, or nothing. It blocks
    /// while the request waits. `owner` must be alive by its life signs from this call on.
    pub fn acquire(&self, owner: &Owner, request: &Request) -> Result<Grant, AcquireError> {
        self.acquire_with(owner, request, &Asking::default())
    }

    /// Like [`acquire`](Self::acquire), with what the caller knows besides the request.
    pub fn acquire_with(
        &self,
        owner: &Owner,
        request: &Request,
        asking: &Asking,
    ) -> Result<Grant, AcquireError> {
        acquire::acquire(self.setup(), owner, request, asking)
    }

    /// Just after a boot, waits until the pools of `request` have its devices, as `acquire` does.
    pub fn await_drivers(&self, request: &Request) {
        acquire::drivers::wait_for(self.setup(), request, None);
    }

    /// Gives a lease new life signs, once its owner's process is known. Returns false if the lease has
    /// ended meanwhile, and the owner must then not use the devices.
    pub fn bind(&self, id: &LeaseId, life: LifeSigns) -> Result<bool, StoreError> {
        wake::change_lease(self.0.current(), id, |lease| {
            let has_expired = lease.is_pending() && lease.access.is_over;
            lease.owner.life = life;
            !lease.is_releasing() && !has_expired
        })
    }

    /// Gives a pending lease to its container. Returns false if it has expired, or another came first.
    pub fn hand_over(&self, id: &LeaseId, heir: &Owner) -> Result<bool, StoreError> {
        let is_heirs = wake::change_lease(self.setup(), id, |lease| {
            lease.owner.life.liveness() == Liveness::Alive && lease.hand_over(heir)
        })?;
        let store = &self.setup().store;
        let folder = store.lease_dir(id);
        let rename = || lease_file::rename_owner(&folder, heir).map_err(StoreError::at(&folder));
        if is_heirs && let Err(error) = records::unless_ended(store, id, rename) {
            log::warn!("the lease.json of {heir} still names its stand-in: {error}");
        }
        Ok(is_heirs)
    }

    /// Ends a lease, whether or not its owner is alive. Returns whether this call freed it: it may
    /// be gone, or being released already.
    pub fn release(&self, id: &LeaseId) -> Result<bool, StoreError> {
        release::by_id(self.0.current(), id, Some(ReleaseCause::Returned))
    }

    /// Releases a lease unless its owner is, or may be, alive. The process that started the owner
    /// doesn't count, since that is often who asks.
    pub fn release_if_dead(&self, id: &LeaseId) -> Result<bool, StoreError> {
        match self.lease(id)? {
            Some(it) if liveness::without_starter(self.setup(), &it.owner) == Liveness::Dead => {
                release::end(self.setup(), &it, Some(ReleaseCause::Returned))
            }
            _ => Ok(false),
        }
    }

    /// Releases every lease whose holder is dead. Returns how many there were.
    pub fn reclaim(&self) -> Result<usize, StoreError> {
        reclaim::all(self.setup())
    }

    /// Whether an owner is alive, by its life signs and, if they can't tell, by the probe.
    pub fn liveness(&self, owner: &Owner) -> Liveness {
        liveness::of_owner(self.setup(), owner).0
    }

    /// Whether an owner is known to run by itself, whatever has become of its starter.
    pub fn has_started(&self, owner: &Owner) -> bool {
        liveness::without_starter(self.setup(), owner) == Liveness::Alive
    }

    /// The PID of an owner's own first process, by its life signs or the probe, if that runs.
    pub fn pid_of(&self, owner: &Owner) -> Option<u32> {
        liveness::first_process(self.setup(), owner)
    }
}

/// Looking.
impl Allocator {
    /// The host as it is. A dead holder's devices show as free, since the next request gets them.
    pub fn status(&self) -> Result<Status, StoreError> {
        look::status(self.setup())
    }

    /// Says what `request` would get. It is an error if its pools or IP can't be looked at.
    pub fn explain(
        &self,
        request: &Request,
        caller: Option<&Caller>,
    ) -> Result<Explanation, AcquireError> {
        // With a label, root asks on behalf of a container.
        let caller = caller.filter(|it| !it.is_root || request.user.is_none());
        look::explain(self.setup(), &*people::admit(self.setup(), request, caller)?, caller)
    }

    /// The queue, in order. Unlike [`status`](Self::status), this asks no vendor.
    pub fn waiting(&self) -> Result<Vec<WaiterStatus>, StoreError> {
        Ok(report::queue(&look::live_state(self.setup())?))
    }

    /// Every lease in the store, whether or not its holder is alive.
    pub fn leases(&self) -> Result<Vec<Lease>, StoreError> {
        Ok(store::read(&self.0.current().store)?.ledger.leases)
    }

    /// The lease with this id.
    pub fn lease(&self, id: &LeaseId) -> Result<Option<Lease>, StoreError> {
        let leases = store::read_part(&self.0.current().store, &Focus::lease(id))?.ledger.leases;
        Ok(leases.into_iter().find(|lease| lease.id == *id))
    }

    /// The leases of the owners that have this id, whether or not those are alive.
    pub fn leases_of(&self, owner: &str) -> Result<Vec<Lease>, StoreError> {
        let leases = store::read_part(&self.0.current().store, &Focus::name(owner))?.ledger.leases;
        Ok(leases.into_iter().filter(|lease| lease.owner.id == owner).collect())
    }

    /// Every cordon and quarantine.
    pub fn marks(&self) -> Result<Vec<Mark>, StoreError> {
        Ok(marks::read(&self.setup().store)?.iter().cloned().collect())
    }

    /// What has happened, oldest first, as far back as it is kept.
    pub fn history(&self) -> Result<Vec<Event>, StoreError> {
        history::read(&self.setup().store).map_err(StoreError::at(self.state_dir()))
    }

    /// Reads a request for these pools.
    pub fn request(&self, text: &str) -> Result<Request, RequestError> {
        Request::read(text, |word| self.pools().iter().any(|pool| pool.name.as_str() == word))
    }

    /// The pools.
    pub fn pools(&self) -> &[Pool] {
        &self.setup().pools
    }

    /// The pool of this name.
    pub fn pool(&self, name: &PoolName) -> Option<&Pool> {
        self.setup().pool(name)
    }

    /// The pool's devices, less those that are yet to be made. The vendor is asked only if something may have changed.
    pub fn inventory(&self, pool: &Pool) -> Result<Arc<Inventory>, VendorError> {
        Ok(discovery::current(self.setup(), pool)?.inventory.existing())
    }

    /// The device of the pool that a user means by `name`, even if it is yet to be made.
    pub fn device_named(&self, pool: &Pool, name: &str) -> Result<Option<DeviceId>, VendorError> {
        let all = discovery::current(self.setup(), pool)?.inventory;
        let find = |it: &Inventory| Some(it.devices[it.position(name)?].id.clone());
        Ok(find(&all).or_else(|| find(&all.existing())))
    }

    /// The devices of the pool that are known without running a vendor's tool.
    pub fn known_inventory(&self, pool: &Pool) -> Option<Arc<Inventory>> {
        Some(discovery::known(self.setup(), pool)?.inventory.existing())
    }

    /// Whether the devices of a pool are known to be programmable.
    pub fn takes_ip(&self, name: &PoolName) -> bool {
        let found = self.pool(name).and_then(|pool| discovery::current(self.setup(), pool).ok());
        found.is_some_and(|found| found.capabilities.programs)
    }

    /// The host's NUMA nodes, as the policy gives them or else as sysfs does.
    pub fn numa_nodes(&self) -> Vec<numa::Node> {
        facts::numa_nodes(self.setup())
    }

    /// Where the store is.
    pub fn state_dir(&self) -> &Path {
        &self.setup().store.root
    }
}

/// Ending a holder, and putting that off.
impl Allocator {
    /// Takes back the notices of waiters that were killed, unless another waiter carries on for them.
    pub fn call_off_endings(&self) -> Result<(), StoreError> {
        ending::call_off_endings(self.setup())
    }

    /// Ends a holder of `caller`'s own with its joiners, and returns once its devices are free.
    /// `grace` is the time until SIGKILL, and `timeout` that from there to giving up. With `force`,
    /// root frees a holder whose processes are out of sight.
    pub fn evict(
        &self,
        caller: &Caller,
        id: &LeaseId,
        grace: Duration,
        timeout: Duration,
        force: bool,
    ) -> Result<Evicted, AcquireError> {
        ending::evict(self.setup(), caller, id, grace, timeout, force)
    }

    /// Ends those of `caller`'s own processes that `status` shows on `device` without a lease, and
    /// returns their PIDs. For root, that is all of them.
    pub fn evict_strays(
        &self,
        caller: &Caller,
        device: &DeviceRef,
        grace: Duration,
        timeout: Duration,
    ) -> Result<Vec<u32>, AcquireError> {
        ending::evict_strays(self.setup(), caller, device, grace, timeout)
    }

    /// Gives a lease of `caller`'s own `time` more, from now if it is overdue. A joiner stands for the
    /// lease that it runs in. It is refused if a waiter or a booking would be delayed.
    pub fn extend(
        &self,
        caller: &Caller,
        id: &LeaseId,
        time: Duration,
    ) -> Result<Extended, AcquireError> {
        ending::extend(self.setup(), caller, id, time)
    }
}

/// What an operator does.
impl Allocator {
    /// Takes a device or, with no `id`, a whole pool out of service. Holders keep what they have. With
    /// no `reason`, a cordon that is there already keeps its own.
    pub fn cordon(
        &self,
        pool: &PoolName,
        id: Option<&DeviceId>,
        reason: Option<&str>,
    ) -> Result<(), StoreError> {
        marking::cordon(self.setup(), pool, id, reason)
    }

    /// Lifts the cordon and quarantine of a device or, with no `id`, a pool's own cordon. Returns
    /// the marks that it lifted.
    pub fn uncordon(
        &self,
        pool: &PoolName,
        id: Option<&DeviceId>,
    ) -> Result<Vec<Mark>, StoreError> {
        marking::lift(self.setup(), pool, id)
    }

    /// Ends a wait of `caller`'s own with [`AcquireError::Cancelled`]. Returns whether it was still in the
    /// queue.
    pub fn cancel(&self, caller: &Caller, waiter: &LeaseId) -> Result<bool, AcquireError> {
        admin::cancel(self.setup(), caller, waiter)
    }

    /// The pool's devices, from the vendor itself. Waiters learn of them too.
    pub fn refresh(&self, pool: &Pool) -> Result<Arc<Inventory>, VendorError> {
        let found = discovery::renewed(self.setup(), pool)?;
        if let Ok(state) = store::read(&self.setup().store) {
            wake::concerned(self.setup(), &state);
        }
        Ok(found.inventory.existing())
    }

    /// Has the pool's vendor check its driver and tools.
    pub fn diagnose(&self, pool: &Pool) -> Result<(), VendorError> {
        admin::diagnose(self.setup(), pool)
    }

    /// Has the pool's vendor undo its set-up. It is refused while the pool has a lease, dead
    /// holders' too, so [`reclaim`](Self::reclaim) first.
    pub fn cleanup(&self, pool: &Pool) -> Result<(), AcquireError> {
        admin::cleanup(self.setup(), pool)
    }

    /// Checks that the store is sound and can be locked, which makes it if it doesn't exist yet.
    pub fn check_store(&self) -> Result<(), StoreError> {
        store::lock(&self.setup().store).map(drop)
    }

    /// Mends a damaged store from the copies of its leases and marks, and releases the leases whose
    /// holders are dead. A sound store loses nothing.
    pub fn rebuild(&self) -> Result<Rebuilt, StoreError> {
        admin::rebuild(self.setup())
    }
}
