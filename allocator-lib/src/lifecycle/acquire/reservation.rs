//! A reservation: the devices of a plan, from when they are taken until they are ready.

use crate::host::clock;
use crate::lifecycle::facts::Facts;
use crate::lifecycle::fence;
use crate::lifecycle::setup::Setup;
use crate::model::{
    Design, Device, DeviceRef, Ip, LastUser, Lease, LeasedDevice, Ledger, PoolDevices, Waiter,
    tenant,
};
use crate::schedule::{Pick, Plan};
use crate::vendor::Pool;

pub(super) struct Reservation<'a> {
    pub(super) setup: &'a Setup,
    pub(super) pools: Vec<PoolDevices>,
    /// Our copy of the lease.
    pub(super) lease: Lease,
    /// One for each device of the lease.
    pub(super) devices: Vec<Reserved<'a>>,
    /// Whether the lease is for a container that doesn't exist yet.
    is_pending: bool,
    /// The lease that it runs inside, whose devices those then are.
    joined: Option<Lease>,
}

pub(super) struct Reserved<'a> {
    pub(super) pool: &'a Pool,
    pub(super) pick: Pick,
    pub(super) device: Device,
    pub(super) ip: Option<Ip>,
    /// What is known of its design.
    pub(super) design: Design,
}

impl Reserved<'_> {
    pub(super) fn name(&self) -> DeviceRef {
        DeviceRef { pool: self.pool.name.clone(), id: self.device.id.clone() }
    }
}

impl<'a> Reservation<'a> {
    /// What `plan` gives `waiter`. It is not in the ledger yet.
    pub(super) fn new(
        facts: Facts<'a>,
        ledger: &Ledger,
        waiter: &Waiter,
        plan: Plan,
        is_pending: bool,
    ) -> Self {
        let (mut devices, mut leased) = (Vec::new(), Vec::new());
        for pick in plan.picks {
            let found = &facts.pools[pick.pool];
            let (device, ip) =
                (&found.devices()[pick.device], pick.build.map(|it| &facts.ips[pick.claim][it]));
            if ip.is_none() && !facts.ips[pick.claim].is_empty() {
                let (owner, card) = (&waiter.owner, &device.id);
                log::warn!("starting {owner} with {card} unprogrammed, as the pool is lenient");
            }
            leased.push(LeasedDevice {
                pool: found.name.clone(),
                id: device.id.clone(),
                nodes: device.nodes.clone(),
                numbers: found.numbers[pick.device].clone(),
                shared: waiter.claims[pick.claim].claim.shared,
                memory: waiter.claims[pick.claim].claim.portion(),
                on_demand: device.is_on_demand(),
                ip: ip.map(|ip| ip.id.clone()),
                sha256: ip.map(|ip| ip.sha256.clone()),
                digest: ip.and_then(|ip| ip.digest.clone()),
            });
            devices.push(Reserved {
                pool: facts
                    .setup
                    .pool(&found.name)
                    .expect("only a configured pool has healthy devices"),
                pick,
                device: device.clone(),
                ip: ip.cloned(),
                design: ledger
                    .card(&found.name, &device.id)
                    .map(|it| it.design.clone())
                    .unwrap_or_default(),
            });
        }
        let (id, owner, request) =
            (waiter.id.clone(), waiter.owner.clone(), waiter.request.clone());
        let mut lease = Lease::reserve(id, owner, request, leased, clock::both());
        (lease.user, lease.caller, lease.numa) =
            (waiter.user.clone(), waiter.caller.clone(), plan.numa);
        (lease.account, lease.terms) = (waiter.account.clone(), waiter.terms.clone());
        (lease.terms.booking, lease.terms.time) = (plan.booking, plan.time);
        fence::plan(facts.setup, &mut lease, &facts.pools);
        Self { setup: facts.setup, pools: facts.pools, lease, devices, is_pending, joined: None }
    }

    /// The `devices` of `joined`, for a `lease` that runs inside it and is ready.
    pub(super) fn inside(
        setup: &'a Setup,
        joined: &Lease,
        lease: Lease,
        pools: Vec<PoolDevices>,
        devices: Vec<Reserved<'a>>,
    ) -> Self {
        let (is_pending, joined) = (lease.is_pending(), Some(joined.clone()));
        Self { setup, pools, lease, devices, is_pending, joined }
    }

    /// The lease that has the devices.
    pub(super) fn holding(&self) -> &Lease {
        self.joined.as_ref().unwrap_or(&self.lease)
    }

    /// Whether a vendor may have to make, clear or load a device first.
    pub(super) fn may_need_work(&self) -> bool {
        self.devices.iter().any(|it| it.ip.is_some() || it.pick.needs_clearing)
            || self.lease.devices.iter().any(|it| it.on_demand)
    }

    /// Makes our copy of the lease ready, and notes in `ledger` whose the devices now are.
    pub(super) fn make_ready(&mut self, ledger: &mut Ledger) {
        self.lease.make_ready(self.is_pending);
        // The time that loading took is not the holder's.
        if let Some(time) = self.lease.terms.time {
            self.lease.last_until(clock::uptime().saturating_add(time));
        }
        let owner = &self.lease.owner;
        for Reserved { pool, pick, device, ip, .. } in &self.devices {
            let capabilities = self.pools[pick.pool].capabilities;
            if !capabilities.programs && !capabilities.clears {
                continue;
            }
            let card = ledger.card_mut(&pool.name, &device.id);
            card.note_connection(device);
            if let Some(ip) = ip.as_ref().filter(|_| !pick.is_joined) {
                card.was_revived = false;
                card.design = Design::Certain { ip: ip.into(), nodes: device.nodes.clone() };
            }
            if owner.is_maintenance() {
                continue;
            }
            // A process of the host has the vendor's tools, and every node.
            if !capabilities.guards_ip || owner.unconfined || owner.is_on_host() {
                card.design.lend(ip.is_some());
            }
            if capabilities.lends_probe {
                card.design.forget();
            }
            let user = LastUser::One(tenant(&self.lease.user, &self.lease.account));
            let is_mixed = pick.is_joined && card.last_user.as_ref() != Some(&user);
            card.nodes.clone_from(&device.nodes);
            card.last_user = Some(if is_mixed { LastUser::Several } else { user });
        }
    }
}
