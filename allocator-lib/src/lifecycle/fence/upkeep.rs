//! Brings the fence up to date outside a lease's own steps, checks it, and takes it away.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};

use super::grant::own_nodes;
use crate::host::fence::Gates;
use crate::host::{Liveness, is_host_root};
use crate::lifecycle::setup::Allocator;
use crate::lifecycle::setup::Setup;
use crate::lifecycle::{discovery, liveness};
use crate::model::{FenceMode, FenceSettings, Lease, Owner, PoolNodes};
use crate::store::fence::{self, Notes};
use crate::store::{self, StoreError, Transaction, records};

/// How the fence stands.
#[derive(Debug)]
pub enum FenceState {
    /// No pool wants it.
    Off,
    /// It holds, or will from the first lease on.
    Holds {
        /// The cgroup below which it does.
        cgroup: PathBuf,
        /// How many nodes are closed.
        closed: usize,
        /// The holders that it can't tell from others, and whose devices are therefore open.
        unfenced: Vec<Owner>,
    },
}

impl Allocator {
    /// Takes back at once what dead holders could open, and has the fence follow the configuration and
    /// the devices. It runs no vendor's tool, and leaves the leases to be reclaimed. Without root, or if
    /// nobody has died and the store is busy, it does nothing.
    pub fn tidy(&self) -> Result<(), StoreError> {
        let setup = self.0.current();
        if !is_host_root() {
            return Ok(());
        }
        let leases = store::read(&setup.store)?.ledger.leases;
        let has_access = |it: &Lease| !it.access.is_none() && !it.access.is_over;
        let mut dead = leases.clone();
        dead.retain(|it| has_access(it) && is_dead(setup, it, &leases));
        dead.iter().for_each(crate::host::limiter::stop);
        let transaction = match dead[..] {
            [] => setup.store.fence.as_ref().and_then(|_| store::try_lock(&setup.store)),
            _ => Some(store::lock(&setup.store)?),
        };
        transaction.map_or(Ok(()), |mut transaction| update(setup, &mut transaction, &dead))
    }

    /// Like [`tidy`](Self::tidy), and loads the fence afresh, even if it has been refused or removed.
    pub fn refresh_fence(&self) -> Result<(), StoreError> {
        self.tidy()?;
        let setup = self.setup();
        if setup.store.fence.is_some() || Notes::read(&setup.store).is_removed {
            let mut transaction = store::lock(&setup.store)?;
            update(setup, &mut transaction, &[])?;
            if let Err(error) = fence::renew(&setup.store, &transaction.state.ledger.leases) {
                log::warn!("there is no fence: {error:#}");
            }
        }
        Ok(())
    }

    /// Says how the fence stands, or why there can be none.
    pub fn check_fence(&self) -> Result<FenceState> {
        let Setup { store, policy, pools, .. } = self.setup();
        let is_off = |mode| mode == FenceMode::Off;
        let host = policy.fence.as_ref().map_or(FenceMode::Off, |rules| rules.mode);
        if is_off(host) && pools.iter().all(|pool| pool.policy.fence.is_none_or(is_off)) {
            return Ok(FenceState::Off);
        }
        ensure!(is_host_root(), "only root can check it");
        self.tidy()?;
        let fence = fence::open(store)?;
        let (leases, notes) = (store::read(store)?.ledger.leases, Notes::read(store));
        let FenceSettings { cgroup, modes } = store.fence.clone().expect("an open fence's");
        let gates = Gates::of(&leases, &[], &modes, &notes.pools);
        if !fence.is_up() {
            ensure!(!notes.is_removed, "it has been taken away, until the next `devlease refresh`");
            notes.refusal.clone().map_or(Ok(()), |why| Err(anyhow!(why)))?;
            fence.load(0)?;
            ensure!(gates.is_empty(), "its program is not attached. Run `devlease refresh`");
        }
        let is_unfenced = |it: &&Lease| {
            let has_nodes = |pool| notes.pools.get(pool).is_none_or(|nodes| !nodes.is_empty());
            let mut pools = it.devices.iter().map(|device| &device.pool);
            let is_wanted = pools.any(|pool| store.is_fenced(pool) && has_nodes(pool));
            is_wanted && !it.access.is_fenced && !is_dead(self.setup(), it, &leases)
        };
        let unfenced = leases.iter().filter(is_unfenced).map(|it| it.owner.clone()).collect();
        Ok(FenceState::Holds { cgroup, closed: gates.closed(), unfenced })
    }

    /// Takes away the fence, and every user's access to closed nodes. Returns whether there was a fence.
    /// It stays down until it is [refreshed](Self::refresh_fence).
    pub fn remove_fence(&self) -> Result<bool> {
        let store = &self.setup().store;
        // A store that is missing or damaged must not keep the fence up.
        let mut transaction = store::try_lock(store);
        if let Some(transaction) = &mut transaction
            && transaction.state.ledger.leases.iter().any(|lease| lease.access.opens_nodes())
        {
            transaction.state.ledger.leases.iter_mut().for_each(|it| it.access.entries.clear());
            transaction.save_ledger()?;
        }
        fence::take_down(store)
    }
}

/// Whether its holder has gone, and all who have joined it.
fn is_dead(setup: &Setup, lease: &Lease, leases: &[Lease]) -> bool {
    if !lease.is_joined {
        return liveness::of_lease(setup, lease).0 == Liveness::Dead;
    }
    let mut joiners = leases.iter().filter(|it| it.joins.as_ref() == Some(&lease.id));
    liveness::of_owner(setup, &lease.owner).0 == Liveness::Dead
        && joiners.all(|joiner| is_dead(setup, joiner, leases))
}

fn update(
    setup: &Setup,
    transaction: &mut Transaction<'_>,
    dead: &[Lease],
) -> Result<(), StoreError> {
    let store = &setup.store;
    if let Some(settings) = &store.fence {
        let closed = setup.pools.iter().filter(|it| settings.modes.of(&it.name) == FenceMode::All);
        let known = closed.filter_map(|pool| discovery::known(setup, pool));
        let known: PoolNodes = known.map(|pool| (pool.name.clone(), own_nodes(&pool))).collect();
        let leases = &transaction.state.ledger.leases;
        Notes::change(store, |notes| {
            let is_used = |pool: &_| leases.iter().any(|lease| lease.uses(pool));
            notes.pools.retain(|pool, _| setup.pool(pool).is_some() || is_used(pool));
            notes.pools.extend(known);
        });
    }
    let leases = transaction.state.ledger.leases.clone();
    let has_new_joiner = |lease: &Lease| {
        let mut joiners = leases.iter().filter(|it| it.joins.as_ref() == Some(&lease.id));
        joiners.any(|it| !it.access.is_over && !it.access.is_none() && !dead.contains(it))
    };
    let mut has_changed = false;
    for lease in &mut transaction.state.ledger.leases {
        let before = lease.access.clone();
        lease.access.is_over |= dead.contains(lease) && !has_new_joiner(lease);
        if lease.access != before {
            has_changed = true;
            records::write(store, lease)?;
        }
    }
    if has_changed {
        return transaction.save_ledger();
    }
    transaction.reconcile();
    Ok(())
}
