//! The facts that have been gathered for the scheduler, all without the store's lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use super::setup::Setup;
use super::{discovery, inspection, liveness};
use crate::host::clock::uptime;
use crate::host::host_nodes;
use crate::model::{
    Capabilities, Ip, Policy, PoolDevices, PoolName, PoolPolicy, State, Waiter, numa,
};
use crate::schedule::{Choices, Holders, Rules, Snapshot};

impl Rules for Setup {
    fn host(&self) -> &Policy {
        &self.policy
    }

    fn pool(&self, name: &PoolName) -> Option<&PoolPolicy> {
        Setup::pool(self, name).map(|pool| &pool.policy)
    }
}

pub(super) struct Facts<'a> {
    pub(super) setup: &'a Setup,
    pub(super) pools: Vec<PoolDevices>,
    pub(super) numa_nodes: Option<Vec<numa::Node>>,
    pub(super) holders: Option<Holders>,
    pub(super) knows_renames: bool,
    /// For each claim of the request, the file of each build.
    pub(super) ips: Vec<Vec<Ip>>,
    pub(super) choices: Choices,
}

impl<'a> Facts<'a> {
    pub(super) fn new(setup: &'a Setup) -> Self {
        let (pools, numa_nodes, holders, ips, choices) = Default::default();
        Self { setup, knows_renames: false, pools, numa_nodes, holders, ips, choices }
    }

    /// Those for a question about `pools` that leases nothing.
    pub(super) fn around<'p>(
        setup: &'a Setup,
        state: &State,
        pools: impl Iterator<Item = &'p PoolName>,
    ) -> Self {
        let mut facts = Self::new(setup);
        for name in pools {
            if facts.position(name).is_none() {
                let found = setup.pool(name).and_then(|pool| discovery::current(setup, pool).ok());
                facts.pools.push(found.unwrap_or_else(|| last_known(setup, name)));
            }
        }
        facts.add_queue(state);
        facts.holders = Some(Holders { dead: Vec::new(), absent: liveness::absent(setup, state) });
        facts
    }

    /// These facts beside `state`, now. `asking` is the request of this process.
    pub(super) fn snapshot<'s>(
        &'s self,
        state: &'s State,
        asking: Option<&'s Waiter>,
    ) -> Snapshot<'s> {
        Snapshot {
            state,
            pools: &self.pools,
            numa_nodes: self.numa_nodes.as_deref(),
            holders: self.holders.as_ref(),
            knows_renames: self.knows_renames,
            asking: asking.map(|waiter| (waiter, &self.choices)),
            now: uptime(),
            wall: SystemTime::now(),
            rules: self.setup,
            supposed: Default::default(),
        }
    }

    pub(super) fn position(&self, name: &PoolName) -> Option<usize> {
        self.pools.iter().position(|pool| pool.name == *name)
    }

    /// Whether any pool lacks its taken devices.
    pub(super) fn leave_any_out(&self) -> bool {
        self.pools.iter().any(|pool| pool.left_out.is_some())
    }

    /// Adds a pool whose devices may be granted.
    pub(super) fn add_pool(&mut self, mut pool: PoolDevices) {
        inspection::note_need(&mut pool);
        self.pools.push(pool);
    }

    pub(super) fn add_numa_nodes(&mut self) {
        self.numa_nodes.get_or_insert_with(|| numa_nodes(self.setup));
    }

    /// Adds what the queue waits for, as it was last known. Each waiter looks for itself before it
    /// takes anything, so no vendor's tool is run for it here if that can be helped.
    pub(super) fn add_queue(&mut self, state: &State) {
        for waiter in &state.ledger.waiting {
            for name in waiter.pools() {
                if self.position(name).is_none() {
                    self.pools.push(last_known(self.setup, name));
                }
            }
            if waiter.binds() {
                self.add_numa_nodes();
            }
        }
    }
}

fn last_known(setup: &Setup, name: &PoolName) -> PoolDevices {
    // A pool that this process has not detected is in the configuration all the same.
    let pool = setup.pool(name).or_else(|| setup.reloaded().pool(name));
    let found = pool.and_then(|pool| {
        let is_cached = pool.vendor.fingerprint().is_some() && !pool.vendor.never_blocks();
        if is_cached {
            discovery::former(setup, pool)
        } else {
            discovery::current(setup, pool).ok()
        }
    });
    found.unwrap_or_else(|| PoolDevices {
        name: name.clone(),
        vendor: String::new(),
        policy: PoolPolicy::default(),
        capabilities: Capabilities::default(),
        inventory: Arc::default(),
        numbers: Vec::new(),
        is_fresh: false,
        conditions: BTreeMap::new(),
        needs_inspection: false,
        left_out: None,
    })
}

/// The host's NUMA nodes, as the policy gives them or else as sysfs does.
pub(super) fn numa_nodes(setup: &Setup) -> Vec<numa::Node> {
    if !setup.policy.numa_nodes.is_empty() {
        return setup.policy.numa_nodes.clone();
    }
    host_nodes(&setup.policy.sysroot).unwrap_or_else(|error| {
        log::warn!("cannot read the NUMA nodes: {error}");
        Vec::new()
    })
}
