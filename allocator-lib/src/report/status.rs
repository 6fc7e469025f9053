//! Status: the devices, the live leases and the queue, read without changing anything.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::model::{
    Account, Booking, BookingName, Cpuset, Device, DeviceId, DeviceProcess, DeviceRef, EndReason,
    Lease, LeaseId, LeasedIp, Link, LoadedIp, Mark, MarkKind, Owner, OwnerKind, PoolName, Priority,
    State, Waiter, is_verified,
};
use crate::schedule::{Forecast, Outlook, PoolView, Schedule, Snapshot, Tenure, slots};

/// The host at one moment. Its JSON form is that of `devlease status --json`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The pools.
    pub pools: Vec<PoolStatus>,
    /// Their devices, and any that have vanished and are still held or marked.
    pub devices: Vec<DeviceStatus>,
    /// The leases of live holders.
    pub leases: Vec<LeaseStatus>,
    /// The queue, in order.
    pub waiting: Vec<WaiterStatus>,
    /// The bookings, the earliest first.
    pub bookings: Vec<Booking>,
}

/// One pool of a [`Status`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolStatus {
    /// Its name.
    pub name: PoolName,
    /// Its vendor's kind.
    pub vendor: String,
    /// Why it can't be used, if it can't.
    pub error: Option<String>,
    /// The cordon on the whole pool.
    pub mark: Option<Mark>,
    /// The links that its vendor reports.
    pub links: Vec<Link>,
}

/// One device of a [`Status`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the other fields are those of Device")]
pub struct DeviceStatus {
    pub pool: PoolName,
    pub id: DeviceId,
    /// What it is doing.
    pub state: DeviceState,
    /// The name of the IP that it holds or, failing that, the hardware's identifier for it.
    pub ip: Option<String>,
    /// The ids of its live holders.
    pub holders: Vec<String>,
    /// Their leases.
    pub leases: Vec<LeaseId>,
    /// What keeps it from being leased again, even if it is leased now.
    pub mark: Option<Mark>,
    /// Its vendor's kind.
    pub vendor: Option<String>,
    pub healthy: bool,
    pub status: Option<String>,
    pub model: Option<String>,
    pub memory: Option<u64>,
    /// The bytes of that memory which its sharers leave, if it has any.
    pub memory_left: Option<u64>,
    pub profile: Option<String>,
    /// Whether it is made for a lease, or is the card that stands for those which could be.
    #[serde(default)]
    pub on_demand: bool,
    /// Of such a card, the profiles that can be made now.
    pub room: Option<Vec<String>>,
    pub board: Option<String>,
    pub bus_id: Option<String>,
    pub pci_path: Vec<String>,
    pub numa_node: Option<u32>,
    pub aliases: Vec<String>,
    pub nodes: Vec<PathBuf>,
    /// The processes that are using it without a lease, with 0 for one that has no PID here.
    pub unleased_pids: Vec<u32>,
    /// The waiter, restarting container or booking that it is kept for. A device that is booked for
    /// later is still free, for requests that end in time.
    pub kept_for: Option<String>,
    /// How busy it is, from 0 to 1.
    pub busy: Option<f64>,
    /// The bytes of its memory that are in use.
    pub memory_used: Option<u64>,
    /// The watts that it draws.
    pub power: Option<f64>,
    /// The processes that work on it.
    pub pids: Vec<u32>,
    /// Who those processes are, and those without a lease.
    pub processes: Vec<DeviceProcess>,
}

/// What a device is doing. Of several that apply, it is the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceState {
    /// One owner holds it.
    Leased,
    /// Its holders have a slot each.
    Shared,
    /// It is being cleaned up.
    Releasing,
    /// An operator has taken it out of service.
    Cordoned,
    /// devlease has taken it out of service.
    Quarantined,
    /// Its vendor has found fault with it.
    Unhealthy,
    /// A process is using it without a lease.
    Occupied,
    /// It is kept for a waiter, a booking or a container that is about to restart.
    Kept,
    /// It can be leased.
    Free,
}

impl std::fmt::Display for DeviceState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One lease of a [`Status`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are those of Lease and Owner")]
pub struct LeaseStatus {
    pub lease: LeaseId,
    pub owner: String,
    pub kind: OwnerKind,
    pub name: Option<String>,
    pub user: Option<String>,
    /// Whether the kernel vouches for `user`.
    pub verified: bool,
    pub account: Account,
    /// The booking that it has taken up.
    pub booking: Option<BookingName>,
    pub pid: Option<u32>,
    pub priority: Priority,
    /// When its time is up.
    #[serde(with = "humantime_serde")]
    pub until: Option<SystemTime>,
    /// Whether it is past that time, or has been idle for too long.
    pub overdue: bool,
    /// Why it is being ended.
    pub ending: Option<EndReason>,
    /// The name or id of the waiter that it is being ended for.
    pub ending_for: Option<String>,
    /// When it gets its signal then.
    #[serde(with = "humantime_serde")]
    pub ends: Option<SystemTime>,
    /// For how long samples have covered it.
    pub observed_seconds: f64,
    /// For how much of that its devices were busy.
    pub used_seconds: f64,
    /// For how long it has been idle.
    pub idle_seconds: f64,
    /// Those that have joined it.
    pub joined: Vec<String>,
    pub request: String,
    pub devices: Vec<DeviceRef>,
    pub ips: Vec<LeasedIp>,
    /// Whether it is held to its memory, if it is a sharer that has named some.
    pub memory_enforced: Option<bool>,
    pub cpuset: Option<Cpuset>,
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
}

/// One waiter of a [`Status`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named as in LeaseStatus")]
pub struct WaiterStatus {
    pub lease: LeaseId,
    pub owner: String,
    pub name: Option<String>,
    pub user: Option<String>,
    pub verified: bool,
    pub account: Account,
    pub priority: Priority,
    /// When it is expected to start, if that is known.
    #[serde(with = "humantime_serde")]
    pub starts: Option<SystemTime>,
    /// The devices that it is expected to get then.
    pub devices: Vec<DeviceRef>,
    /// For how long it wants them.
    pub time_seconds: Option<f64>,
    pub request: String,
    /// The pools whose devices it waits for.
    pub pools: BTreeSet<PoolName>,
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
}

/// `pools` are all that are configured, and the snapshot has those whose devices are known.
pub(crate) fn status<'a>(
    snapshot: &Snapshot<'a>,
    schedule: &Schedule<'a>,
    pools: Vec<PoolStatus>,
) -> Status {
    let state = snapshot.state;
    let mut devices = Vec::new();
    for view in &schedule.pools {
        devices.extend((0..view.size()).map(|position| found(snapshot, view, position)));
    }
    for (name, holders) in missing(state, schedule, &pools) {
        let mut device = Device::new(name.id.clone());
        device.set_unhealthy("it is no longer found");
        let mark = state.marks.on(&name.pool, &device, &[]);
        let loaded = state.ledger.card(&name.pool, &name.id).and_then(|card| card.design.ip());
        let vendor = pools.iter().find(|pool| pool.name == name.pool).map(|it| it.vendor.clone());
        let status = device_status(&name.pool, device, &holders, mark, loaded);
        devices.push(DeviceStatus { vendor, ..status });
    }
    let holds_something = |lease: &&Lease| !lease.devices.is_empty() || lease.numa.is_some();
    let leases = state.ledger.leases.iter().filter(|it| !it.is_releasing()).filter(holds_something);
    let mut joiners = BTreeMap::<_, Vec<_>>::new();
    for lease in &state.ledger.leases {
        lease.joins.iter().for_each(|id| joiners.entry(id).or_default().push(lease));
    }
    let inside = |lease: &Lease| joiners.get(&lease.id).map(Vec::as_slice).unwrap_or_default();
    let leases = leases.map(|lease| lease_status(snapshot, lease, inside(lease))).collect();
    let outlooks = Forecast::new(snapshot, schedule).outlooks;
    let queue = schedule.decisions.iter().zip(outlooks).filter(|((it, _), _)| !it.cancelled);
    let waiting = queue.map(|((it, _), outlook)| expecting(snapshot, it, &outlook)).collect();
    let bookings = slots(snapshot).iter().map(|slot| slot.booking.clone()).collect();
    Status { pools, devices, leases, waiting, bookings }
}

fn found(snapshot: &Snapshot<'_>, view: &PoolView<'_>, position: usize) -> DeviceStatus {
    let (pool, known, all) = (view.pool, &view.devices[position], view.holders(position));
    let mut device = pool.devices()[position].clone();
    pool.fault(position).into_iter().for_each(|fault| device.set_unhealthy(fault));
    // Those of the devices that it overlaps are in its way, and don't hold it.
    let own = all.iter().filter(|(_, it)| !device.is_on_demand() || it.id == device.id);
    let holders: Vec<_> = own.map(|(lease, it)| (*lease, it.shared)).collect();
    let mut status = device_status(&pool.name, device, &holders, known.mark, view.loaded(position));
    status.room = (status.on_demand && all.is_empty()).then(Vec::new);
    if status.state == DeviceState::Shared && status.memory.is_some() {
        status.memory_left = Some(view.memory_left(position, all.iter().map(|it| it.1)));
    }
    status.vendor = Some(pool.vendor.clone());
    status.unleased_pids = pool.unleased_pids(position).to_vec();
    let awaited = known.former.iter().find(|(former, _)| former.is_awaited(snapshot.now));
    let heir = known.heir.map(|heir| &heir.owner).or(awaited.map(|(former, _)| &former.owner));
    let heir = heir.or(known.kept.map(|it| &it.waiter.owner)).map(called);
    let booked = known.booked.iter().find(|slot| slot.from <= snapshot.now);
    let heir = booked.map(|slot| format!("booking {}", slot.booking.name)).or(heir);
    if status.state == DeviceState::Free {
        let next = known.booked.iter().min_by_key(|slot| slot.from);
        let next = next.map(|slot| format!("booking {}", slot.booking.name));
        status.kept_for = heir.clone().or(next);
        status.state = match () {
            () if view.closed_by.is_some() => DeviceState::Releasing,
            () if view.is_occupied(position) => DeviceState::Occupied,
            () if heir.is_some() => DeviceState::Kept,
            () => DeviceState::Free,
        };
    }
    status
}

/// The devices that no pool has, and that a lease or a mark still names, with their holders.
fn missing<'a>(
    state: &'a State,
    schedule: &Schedule<'_>,
    pools: &[PoolStatus],
) -> BTreeMap<DeviceRef, Vec<(&'a Lease, bool)>> {
    let mut found = BTreeSet::new();
    for view in &schedule.pools {
        for (at, device) in view.pool.devices().iter().enumerate() {
            let own = [&device.id].into_iter().chain(device.parent_id());
            found.extend(own.map(|id| (&view.pool.name, id)));
            // A device that has another name now is not missing under its old one.
            found.extend(
                view.devices[at].mark.and_then(|mark| Some((&mark.pool, mark.id.as_ref()?))),
            );
        }
    }
    let mut missing = BTreeMap::<_, Vec<_>>::new();
    for lease in &state.ledger.leases {
        for leased in lease.devices.iter().filter(|it| !found.contains(&(&it.pool, &it.id))) {
            missing.entry(leased.device()).or_default().push((lease, leased.shared));
        }
    }
    for mark in state.marks.iter().filter(|mark| pools.iter().any(|pool| pool.name == mark.pool)) {
        if let Some(id) = mark.id.as_ref().filter(|id| !found.contains(&(&mark.pool, *id))) {
            missing.entry(DeviceRef { pool: mark.pool.clone(), id: id.clone() }).or_default();
        }
    }
    missing
}

fn device_status(
    pool: &PoolName,
    device: Device,
    holders: &[(&Lease, bool)],
    mark: Option<&Mark>,
    loaded: Option<&LoadedIp>,
) -> DeviceStatus {
    let by_holder = holders.iter().map(|(lease, shared)| match (lease.is_releasing(), shared) {
        (true, _) => DeviceState::Releasing,
        (_, true) => DeviceState::Shared,
        _ => DeviceState::Leased,
    });
    let idle = match mark.map(|mark| mark.kind) {
        Some(MarkKind::Cordoned) => DeviceState::Cordoned,
        Some(MarkKind::Quarantined) => DeviceState::Quarantined,
        None if device.healthy => DeviceState::Free,
        None => DeviceState::Unhealthy,
    };
    let active = holders.iter().filter(|(lease, _)| !lease.is_releasing());
    DeviceStatus {
        pool: pool.clone(),
        on_demand: device.is_on_demand(),
        id: device.id,
        state: by_holder.min().unwrap_or(idle),
        ip: loaded.and_then(|ip| ip.id.as_ref().map(ToString::to_string).or(ip.identity.clone())),
        holders: active.clone().map(|(lease, _)| lease.owner.id.clone()).collect(),
        leases: active.map(|(lease, _)| lease.id.clone()).collect(),
        mark: mark.cloned(),
        vendor: None,
        healthy: device.healthy,
        status: device.status,
        model: device.model,
        memory: device.memory,
        memory_left: None,
        profile: device.profile,
        room: None,
        board: device.board,
        bus_id: device.bus_id,
        pci_path: device.pci_path,
        numa_node: device.numa_node,
        aliases: device.aliases,
        nodes: device.nodes,
        unleased_pids: Vec::new(),
        kept_for: None,
        busy: None,
        memory_used: None,
        power: None,
        pids: Vec::new(),
        processes: Vec::new(),
    }
}

fn called(owner: &Owner) -> String {
    owner.name.as_ref().unwrap_or(&owner.id).clone()
}

fn lease_status(snapshot: &Snapshot<'_>, lease: &Lease, joiners: &[&Lease]) -> LeaseStatus {
    let (state, tenure) = (snapshot.state, Tenure::of(snapshot, lease));
    let ending = lease.ending.as_ref().and_then(|it| Some((it, state.ledger.waiter(&it.heir)?)));
    LeaseStatus {
        lease: lease.id.clone(),
        owner: lease.owner.id.clone(),
        kind: lease.owner.kind,
        name: lease.owner.name.clone(),
        user: lease.user.clone(),
        verified: is_verified(&lease.user, &lease.caller),
        priority: lease.terms.priority.unwrap_or_default(),
        account: lease.account.clone(),
        booking: lease.terms.booking.clone(),
        until: lease.until.and_then(|until| snapshot.by_the_wall(until)),
        overdue: tenure.lapse.is_some(),
        ending: ending.map(|(ending, _)| ending.reason),
        ending_for: ending.map(|(_, heir)| called(&heir.owner)),
        ends: ending.and_then(|(ending, _)| snapshot.by_the_wall(ending.signal_at)),
        observed_seconds: 0.0,
        used_seconds: 0.0,
        idle_seconds: 0.0,
        joined: joiners.iter().map(|it| called(&it.owner)).collect(),
        pid: lease.owner.life.process().map(|process| process.pid()),
        request: lease.request.clone(),
        devices: lease.device_refs(),
        ips: lease.ips(),
        memory_enforced: lease.devices.iter().any(|it| it.memory.is_some()).then(|| {
            let mut workloads = joiners.iter().chain([&lease]);
            workloads.all(|it| it.owner.kind == OwnerKind::Hold || it.access.is_limited())
        }),
        cpuset: lease.numa.as_ref().map(|binding| binding.cpuset.clone()),
        since: lease.since,
    }
}

/// The queue, in order.
pub(crate) fn queue(state: &State) -> Vec<WaiterStatus> {
    state.ledger.waiting.iter().filter(|waiter| !waiter.cancelled).map(waiter_status).collect()
}

fn expecting(snapshot: &Snapshot<'_>, waiter: &Waiter, outlook: &Outlook<'_>) -> WaiterStatus {
    let name = |&(pool, at): &(usize, usize)| {
        let pool = &snapshot.pools[pool];
        DeviceRef { pool: pool.name.clone(), id: pool.devices()[at].id.clone() }
    };
    WaiterStatus {
        starts: outlook.start.and_then(|start| snapshot.by_the_wall(start)),
        devices: outlook.devices.iter().map(name).collect(),
        ..waiter_status(waiter)
    }
}

fn waiter_status(waiter: &Waiter) -> WaiterStatus {
    WaiterStatus {
        lease: waiter.id.clone(),
        owner: waiter.owner.id.clone(),
        name: waiter.owner.name.clone(),
        user: waiter.user.clone(),
        verified: is_verified(&waiter.user, &waiter.caller),
        account: waiter.account.clone(),
        priority: waiter.terms.priority.unwrap_or_default(),
        starts: None,
        devices: Vec::new(),
        time_seconds: waiter.terms.time.map(|time| time.as_secs_f64()),
        request: waiter.request.clone(),
        pools: waiter.pools().cloned().collect(),
        since: waiter.since,
    }
}
