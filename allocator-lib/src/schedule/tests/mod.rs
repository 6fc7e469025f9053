//! The scheduler's rules, with no disk and no clock.

mod bookings;
mod devices;
mod endings;
mod growth;
mod model;
mod order;
mod pieces;
mod replay;
mod world;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::decision::Decision;
use super::queue::{self, Stay};
use super::snapshot::{Choices, Holders, Rules, Snapshot};
use super::walk::schedule;
use crate::model::{
    Account, Booking, Capabilities, Device, Inventory, Lease, LeaseId, LeasedDevice, LifeSigns,
    Mark, MarkKind, NodeNumber, Owner, OwnerKind, Policy, PoolDevices, PoolName, PoolPolicy,
    Process, Request, ResolvedClaim, State, Unsaid, Waiter,
};

const NOW: Duration = Duration::from_secs(1000);

/// The pool `gpu`, whose devices are `0`, `1` and so on, and its ledger.
struct Host {
    pool: PoolDevices,
    policy: Policy,
    state: State,
    holders: Holders,
    now: Duration,
}

fn id(name: &str) -> LeaseId {
    format!("{:0>32}", hex::encode(name)).parse().unwrap()
}

fn span(text: &str) -> Duration {
    humantime::parse_duration(text).unwrap()
}

fn owner(name: &str) -> Owner {
    Owner::new(OwnerKind::Container, name, LifeSigns::default())
}

fn number(minor: usize) -> NodeNumber {
    NodeNumber { block: false, major: 60, minor: minor.try_into().unwrap() }
}

fn request(name: &str, text: &str) -> Waiter {
    let request: Request = text.parse().unwrap();
    let resolve = |claim| ResolvedClaim { claim, builds: Vec::new(), failed: Vec::new() };
    Waiter {
        account: request.user.clone().map_or(Account::Shared, Account::Named),
        terms: request.terms.clone(),
        unsaid: Unsaid { wait: request.wait.is_none(), time: request.terms.time.is_none() },
        id: id(name),
        owner: owner(name),
        user: request.user,
        caller: None,
        request: text.into(),
        claims: request.claims.into_iter().map(resolve).collect(),
        numa: Default::default(),
        limits: Default::default(),
        since: SystemTime::UNIX_EPOCH,
        began: NOW,
        wait: request.wait.unwrap_or_default(),
        settle: Duration::from_secs(30),
        process: None,
        cancelled: false,
        format_1: None,
    }
}

impl Rules for Host {
    fn host(&self) -> &Policy {
        &self.policy
    }

    fn pool(&self, _: &PoolName) -> Option<&PoolPolicy> {
        Some(&self.pool.policy)
    }
}

impl Host {
    fn new(count: usize) -> Self {
        let device = |index: usize| Device {
            nodes: vec![format!("/dev/gpu{index}").into()],
            ..Device::new(index.to_string().parse().unwrap())
        };
        let pool = PoolDevices {
            name: "gpu".parse().unwrap(),
            vendor: "test".into(),
            policy: PoolPolicy::default(),
            capabilities: Capabilities::default(),
            inventory: Arc::new(Inventory::new((0..count).map(device).collect())),
            numbers: (0..count).map(|index| vec![number(index)]).collect(),
            is_fresh: true,
            conditions: BTreeMap::new(),
            needs_inspection: false,
            left_out: None,
        };
        Self {
            pool,
            policy: Default::default(),
            state: State::default(),
            holders: Holders::default(),
            now: NOW,
        }
    }

    fn device(&mut self, index: usize) -> &mut Device {
        &mut Arc::make_mut(&mut self.pool.inventory).devices[index]
    }

    fn wall(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + self.now
    }

    fn hold(&mut self, name: &str, index: usize) -> Lease {
        self.lease(name, "gpu", &[index])
    }

    /// Gives these devices to a request, whatever the scheduler would say.
    fn lease(&mut self, name: &str, text: &str, devices: &[usize]) -> Lease {
        self.grant(&self.arrival(name, text), devices)
    }

    fn grant(&mut self, waiter: &Waiter, devices: &[usize]) -> Lease {
        let leased = |index: &usize| LeasedDevice {
            pool: self.pool.name.clone(),
            id: self.pool.devices()[*index].id.clone(),
            nodes: self.pool.devices()[*index].nodes.clone(),
            numbers: self.pool.numbers[*index].clone(),
            shared: waiter.claims[0].claim.shared,
            memory: waiter.claims[0].claim.portion(),
            on_demand: self.pool.devices()[*index].is_on_demand(),
            ip: None,
            sha256: None,
            digest: None,
        };
        let (devices, now) = (devices.iter().map(leased).collect(), (self.wall(), self.now));
        let mut lease =
            Lease::reserve(waiter.id.clone(), waiter.owner.clone(), "gpu".into(), devices, now);
        (lease.account, lease.terms) = (waiter.account.clone(), waiter.terms.clone());
        lease.make_ready(false);
        lease.until = waiter.terms.time.map(|time| self.now + time);
        self.state.ledger.add(lease.clone());
        queue::serve(&mut self.state.ledger, waiter, self.policy.order, self.now);
        lease
    }

    fn release(&mut self, name: &str) {
        let lease = self.held(name).clone();
        self.state.ledger.remove(&lease, None, self.now);
        queue::arrange(&mut self.state.ledger, self.policy.order, self.now);
    }

    fn held(&mut self, name: &str) -> &mut Lease {
        self.state.ledger.lease_mut(&id(name)).unwrap()
    }

    /// Cordons one device, or the whole pool.
    fn cordon(&mut self, id: Option<&str>) {
        let (kind, pool, since) = (MarkKind::Cordoned, self.pool.name.clone(), self.wall());
        let id = id.map(|id| id.parse().unwrap());
        self.state.marks.set(Mark { kind, pool, id, reason: String::new(), since }.into());
    }

    fn pass(&mut self, time: &str) {
        self.now += span(time);
    }

    fn arrival(&self, name: &str, text: &str) -> Waiter {
        Waiter { since: self.wall(), began: self.now, ..request(name, text) }
    }

    fn queue(&mut self, name: &str, text: &str) {
        self.join(self.arrival(name, &format!("{text},wait=1d")), Stay::default());
    }

    /// Returns whether the ledger has changed.
    fn join(&mut self, waiter: Waiter, stay: Stay) -> bool {
        let mut waiter = Waiter { process: Some(Process { pid: 1, start: 0, ns: 0 }), ..waiter };
        queue::join(&mut self.state.ledger, &mut waiter, stay, self.policy.order, self.now)
            .is_some()
    }

    /// A booking that begins after `delay`. It is not among the host's.
    fn booking(&self, name: &str, text: &str, delay: Duration) -> Booking {
        let (request, theirs): (Request, _) = (text.parse().unwrap(), request(name, text));
        let (from, time) = (self.wall() + delay, request.terms.time.unwrap());
        Booking::new(name.parse().unwrap(), theirs.user, theirs.account, &request, from, time)
    }

    fn snapshot<'a>(&'a self, asking: Option<(&'a Waiter, &'a Choices)>) -> Snapshot<'a> {
        let (pools, holders) = (std::slice::from_ref(&self.pool), Some(&self.holders));
        Snapshot {
            state: &self.state,
            pools,
            numa_nodes: None,
            knows_renames: true,
            holders,
            asking,
            now: self.now,
            wall: self.wall(),
            rules: self,
            supposed: Default::default(),
        }
    }

    /// The decision for each waiter, in words.
    fn decisions(&self) -> Vec<String> {
        schedule(&self.snapshot(None)).decisions.iter().map(|(_, it)| words(it)).collect()
    }

    fn ask(&self, name: &str, text: &str) -> String {
        let (waiter, choices) = (self.arrival(name, text), Choices::new());
        words(&schedule(&self.snapshot(Some((&waiter, &choices)))).take_last())
    }
}

fn words(decision: &Decision<'_>) -> String {
    match decision {
        Decision::Grant(plan) => plan.picks.iter().map(|pick| pick.device.to_string()).collect(),
        Decision::Wait(wait) if !wait.ends.is_empty() => {
            let mut names: Vec<_> =
                wait.ends.iter().map(|end| end.lease.owner.id.as_str()).collect();
            names.sort_unstable();
            format!("end {}", names.join(" "))
        }
        Decision::Wait(wait) => format!("wait {:?}", wait.shortage.when),
        Decision::Refuse(shortage) => format!("refuse {:?}", shortage.when),
        Decision::Ask(question) => format!("{question:?}"),
        Decision::Cancelled => "cancelled".into(),
        Decision::Absent => "absent".into(),
    }
}
