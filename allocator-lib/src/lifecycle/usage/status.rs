//! Adds use to the status: each device's figures and processes, and each lease's times.

use std::collections::{BTreeMap, BTreeSet};

use super::survey::{Survey, is_held};
use super::{lapses, record};
use crate::host::clock::uptime;
use crate::host::{activity, scan};
use crate::lifecycle::fence;
use crate::lifecycle::setup::Setup;
use crate::model::{Caller, DeviceProcess, DeviceRef, LeaseId, Ledger, PoolDevices, State, Usage};
use crate::report::{DeviceStatus, Status};
use crate::schedule::sole_owners;
use crate::store::{self, history};

/// What a look at all devices has found.
pub(in crate::lifecycle) struct Look(Survey);

/// Samples every lease of `state`. Whoever can write the store keeps the samples there too.
pub(in crate::lifecycle) fn look(setup: &Setup, state: &mut State, pools: &[PoolDevices]) -> Look {
    let ledger = &mut state.ledger;
    let mut survey = Survey::take(setup, ledger, pools, |_, _| true);
    let openers = openers(&survey, pools, ledger);
    let samples = survey.samples(setup, ledger, &ledger.leases);
    record(ledger, &samples);
    let has_news = !samples.is_empty() || !lapses::note(setup, ledger, uptime()).is_empty();
    if let Some(mut kept) = has_news.then(|| store::try_lock(&setup.store)).flatten() {
        record(&mut kept.state.ledger, &samples);
        let events = lapses::note(setup, &mut kept.state.ledger, uptime());
        if kept.save_ledger().is_ok() {
            drop(kept);
            events.into_iter().for_each(|event| history::record(&setup.store, event));
        }
    }
    for (name, pids) in openers {
        let unknown = Usage::unknown(name.id.clone());
        survey.devices.entry(name).or_insert(unknown).pids = Some(pids);
    }
    Look(survey)
}

/// Who has each leased device open whose vendor names no processes, apart from monitors.
fn openers(
    survey: &Survey,
    pools: &[PoolDevices],
    ledger: &Ledger,
) -> BTreeMap<DeviceRef, Vec<u32>> {
    let held = ledger.leases.iter().filter(|lease| is_held(lease));
    let leased: BTreeSet<_> = held.flat_map(|lease| lease.device_refs()).collect();
    let mut nodes = BTreeMap::new();
    for pool in pools {
        let owners = sole_owners(pool.numbers.iter().map(|numbers| numbers.iter().copied()));
        for (device, numbers) in pool.devices().iter().zip(&pool.numbers) {
            let name = DeviceRef { pool: pool.name.clone(), id: device.id.clone() };
            if leased.contains(&name)
                && survey.devices.get(&name).is_none_or(|it| it.pids.is_none())
            {
                let own = numbers.iter().filter(|number| owners[*number].is_some());
                nodes.extend(own.map(|number| (*number, name.clone())));
            }
        }
    }
    let mut found = BTreeMap::<_, Vec<_>>::new();
    if scan::may_be_open(nodes.keys().copied()) {
        let monitors = fence::observers(&ledger.leases);
        for (number, mut pids) in scan::openers(&nodes.keys().copied().collect()) {
            pids.retain(|pid| !monitors.contains(pid));
            found.entry(nodes[&number].clone()).or_default().extend(pids);
        }
    }
    found
}

impl Look {
    pub(in crate::lifecycle) fn add_to(
        &self,
        setup: &Setup,
        state: &State,
        mut status: Status,
    ) -> Status {
        let (ledger, now) = (&state.ledger, uptime());
        let leases: BTreeMap<_, _> = ledger.leases.iter().map(|lease| (&lease.id, lease)).collect();
        for lease in &mut status.leases {
            let Some(seen) = leases.get(&lease.lease).and_then(|it| it.observed.as_ref()) else {
                continue;
            };
            [lease.observed_seconds, lease.used_seconds, lease.idle_seconds] =
                [seen.observed(), seen.used(), seen.idle_for(now)]
                    .map(|time| time.as_millis() as f64 / 1000.0);
        }
        let (mut members, mut users) = (BTreeMap::new(), BTreeMap::new());
        for device in &mut status.devices {
            self.add_figures(device);
            for id in device.leases.iter().filter(|_| !device.pids.is_empty()) {
                let find = || self.0.members(setup, ledger, leases.get(id)?);
                members.entry(id.clone()).or_insert_with(find);
            }
            self.add_processes(device, &members, &mut users);
        }
        status
    }

    fn add_figures(&self, device: &mut DeviceStatus) {
        let name = DeviceRef { pool: device.pool.clone(), id: device.id.clone() };
        let mut pids = BTreeSet::from_iter(device.unleased_pids.iter().copied());
        if let Some(usage) = self.0.devices.get(&name) {
            (device.busy, device.memory_used, device.power) =
                (usage.busy, usage.memory_used, usage.power);
            pids.extend(usage.pids.iter().flatten().filter(|pid| !scan::has_ended(**pid)));
        }
        device.pids = pids.into_iter().collect();
    }

    /// A process on a leased device is said to have no lease only where that is sure.
    fn add_processes(
        &self,
        device: &mut DeviceStatus,
        members: &BTreeMap<LeaseId, Option<BTreeSet<u32>>>,
        users: &mut BTreeMap<u32, String>,
    ) {
        for &pid in &device.pids {
            let has_it = |id: &&LeaseId| members[*id].as_ref().is_some_and(|it| it.contains(&pid));
            let lease = device.leases.iter().find(has_it).cloned();
            let are_all_known = device.leases.iter().all(|id| members[id].is_some());
            if lease.is_none()
                && !device.leases.is_empty()
                && are_all_known
                && self.0.activity.has(pid)
            {
                device.unleased_pids.push(pid);
            }
            let (uid, program) = activity::identify(pid).unzip();
            let name = |uid: u32| {
                users.entry(uid).or_insert_with(|| Caller::new(uid, vec![]).name).clone()
            };
            device.processes.push(DeviceProcess { pid, user: uid.map(name), program, lease });
        }
    }
}
