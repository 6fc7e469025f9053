//! One look at devices and processes, and what that says of each lease.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::interval;
use crate::host::activity::Activity;
use crate::host::clock::uptime;
use crate::host::{Call, Liveness};
use crate::lifecycle::liveness;
use crate::lifecycle::parallel::side_by_side;
use crate::lifecycle::setup::Setup;
use crate::model::{
    Device, DeviceId, DeviceRef, Lease, LeaseId, LeasedDevice, Ledger, OwnerKind, PoolDevices,
    PoolName, Sample, Usage,
};
use crate::vendor::VendorError;

/// The most time that a vendor gets. Whoever takes a sample has other things to watch.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Survey {
    pub(super) devices: BTreeMap<DeviceRef, Usage>,
    /// Read after the devices, so that it has each of their processes that still runs.
    pub(super) activity: LazyCell<Activity>,
}

impl Survey {
    /// Asks the vendors about the devices that are wanted. Those that are unwell or being loaded
    /// may not answer, and are left alone.
    pub(super) fn take(
        setup: &Setup,
        ledger: &Ledger,
        pools: &[PoolDevices],
        is_wanted: impl Fn(&PoolName, &DeviceId) -> bool + Sync,
    ) -> Self {
        let worked_on = ledger.leases.iter().filter(|it| !is_held(it)).flat_map(|it| &it.devices);
        let worked_on: BTreeSet<_> = worked_on.map(|it| (&it.pool, &it.id)).collect();
        let of_pool = |pool: &&PoolDevices| {
            let asked = pool.devices().iter().enumerate().filter(|(position, it)| {
                is_wanted(&pool.name, &it.id)
                    && pool.fault(*position).is_none()
                    && !worked_on.contains(&(&pool.name, &it.id))
            });
            let looking = !ledger.leases.iter().any(|lease| lease.uses(&pool.name));
            let answer = ask(setup, pool, asked.map(|(_, it)| it.clone()).collect(), looking);
            let named = |it: Usage| (DeviceRef { pool: pool.name.clone(), id: it.id.clone() }, it);
            answer.into_iter().map(named).collect::<Vec<_>>()
        };
        let able: Vec<_> = pools.iter().filter(|pool| pool.capabilities.reports_usage).collect();
        let devices = side_by_side(&able, of_pool).into_iter().flatten().collect();
        Self { devices, activity: LazyCell::new(Activity::read) }
    }

    /// A sample of each of `leases` that there is anything to say about.
    pub(super) fn samples<'a>(
        &self,
        setup: &Setup,
        ledger: &Ledger,
        leases: impl IntoIterator<Item = &'a Lease>,
    ) -> Vec<(LeaseId, Sample)> {
        let is_known = |it: &LeasedDevice| self.usage(it).is_some_and(|it| it.busy.is_some());
        let leases = leases.into_iter().filter(|lease| is_held(lease));
        let told = leases.filter(|it| it.observed.is_some() || it.devices.iter().any(is_known));
        told.map(|lease| (lease.id.clone(), self.sample(setup, ledger, lease))).collect()
    }

    fn sample(&self, setup: &Setup, ledger: &Ledger, lease: &Lease) -> Sample {
        let mut members = self.members(setup, ledger, lease);
        let (at, interval) = (uptime(), interval(setup, lease));
        let mut sample = Sample { at, interval, busy: 0, quiet: 0, unknown: 0, cpu: None };
        for device in &lease.devices {
            match self.usage(device).and_then(|usage| Some((usage.busy?, usage))) {
                None => sample.unknown += 1,
                Some((0.0, _)) => sample.quiet += 1,
                Some((_, usage)) if device.shared && self.is_others_work(usage, &members) => {
                    sample.quiet += 1;
                }
                Some(_) => sample.busy += 1,
            }
        }
        // Whoever was on a card before the lease may be why it was leased.
        let whole = lease.devices.iter().filter(|device| !device.shared);
        let on_cards = whole.filter_map(|device| self.usage(device)?.pids.as_ref()).flatten();
        members.iter_mut().for_each(|members| members.extend(on_cards.clone()));
        Sample { cpu: members.map(|members| self.activity.cpu_use(&members)), ..sample }
    }

    fn usage(&self, device: &LeasedDevice) -> Option<&Usage> {
        self.devices.get(&device.device())
    }

    /// A card's figure doesn't say which sharer works, so only one that is not on it at all is quiet.
    fn is_others_work(&self, usage: &Usage, members: &Option<BTreeSet<u32>>) -> bool {
        let (Some(pids), Some(members)) = (&usage.pids, members) else { return false };
        !pids.is_empty() && pids.iter().all(|pid| self.activity.has(*pid) && !members.contains(pid))
    }

    /// The processes of a lease and of those that have joined it, if they can all be found.
    pub(super) fn members(
        &self,
        setup: &Setup,
        ledger: &Ledger,
        lease: &Lease,
    ) -> Option<BTreeSet<u32>> {
        let mut roots = Vec::new();
        let owners = ledger.with_joiners(&lease.id).map(|it| &it.owner);
        for owner in owners.filter(|owner| owner.life.liveness() != Liveness::Dead) {
            let running = owner.life.running();
            roots.extend(running.iter().map(|process| process.pid()));
            match owner.kind {
                OwnerKind::Container => {
                    let first = liveness::first_process(setup, owner)?;
                    roots.extend(self.activity.beside(first)?.into_iter().chain([first]));
                }
                OwnerKind::Hold => {}
                _ if running.is_empty() => return None,
                _ => {}
            }
        }
        Some(self.activity.family(roots))
    }
}

/// Whether its owner has its devices.
pub(super) fn is_held(lease: &Lease) -> bool {
    !lease.is_being_made() && !lease.is_releasing()
}

/// A vendor that fails says nothing, and no holder is idle for that.
fn ask(setup: &Setup, found: &PoolDevices, devices: Vec<Device>, looking: bool) -> Vec<Usage> {
    let Some(pool) = setup.pool(&found.name).filter(|_| !devices.is_empty()) else {
        return Vec::new();
    };
    let limit = pool.policy.timeout.min(PATIENCE);
    let call = Call { limit, deadline: Instant::now() + limit, looking, ..setup.call(found) };
    let answer = pool.call(call, move |vendor, call| vendor.usage(call, &devices));
    let failed = |error| log::info!("{}", VendorError::of(pool, "the look at its use")(error));
    answer.map_err(failed).unwrap_or_default()
}
