//! The ledger: everything that ends with the boot.

mod queue;
mod shares;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::booking::Booking;
use super::card::{Card, LastUser};
use super::demand::Demand;
use super::device::Device;
use super::lease::{Lease, LeasedDevice};
use super::marks::Marks;
use super::names::{DeviceId, LeaseId, PoolName};
use super::owner::{LifeSigns, Owner, OwnerKind, Process};
use super::waiter::Waiter;
use queue::Turn;
use shares::Shares;

/// How many former holders are remembered, besides those whose devices are kept.
const MOST_FORMER: usize = 32;

/// How long devices stay kept after the first request of a boot, if their holder doesn't come.
const KEPT_AFTER_BOOT: Duration = Duration::from_secs(120);

/// All that the store holds, at one moment.
#[derive(Debug, Default)]
pub(crate) struct State {
    pub(crate) ledger: Ledger,
    pub(crate) marks: Marks,
    pub(crate) bookings: Vec<Booking>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Ledger {
    pub(crate) version: u32,
    /// What those in the queue have earned, if anything.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) turns: BTreeMap<LeaseId, Turn>,
    /// They are counted only while the order is fair.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) shares: Option<Shares>,
    pub(crate) former: Vec<FormerHolder>,
    pub(crate) cards: BTreeMap<PoolName, BTreeMap<DeviceId, Card>>,
    pub(crate) demand: BTreeMap<PoolName, Demand>,
    /// Whether devices were used before it began, so that one without a last user may have had any.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_gaps: bool,
    /// The processes that were at work on it in format 1, and may still read it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) format_1_readers: Vec<Process>,
    /// In the order of their grants.
    pub(crate) leases: Vec<Lease>,
    /// The queue, in order.
    pub(crate) waiting: Vec<Waiter>,
}

/// A container that has ended, and gets the same devices if it starts again before another has them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct FormerHolder {
    pub(crate) owner: Owner,
    pub(crate) devices: Vec<LeasedDevice>,
    /// Until when since boot they are kept for it, because its engine is going to start it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) kept_until: Option<Duration>,
}

impl FormerHolder {
    /// An ordinary user can give a container any id, but no engine that brings it back.
    pub(crate) fn is(&self, owner: &Owner) -> bool {
        (self.owner.kind, &self.owner.id) == (owner.kind, &owner.id)
            && (self.owner.returns.is_none() || owner.returns.is_some())
    }

    pub(crate) fn is_awaited(&self, now: Duration) -> bool {
        self.kept_until.is_some_and(|until| now < until)
    }
}

impl Ledger {
    pub(crate) fn lease(&self, id: &LeaseId) -> Option<&Lease> {
        self.leases.iter().find(|lease| lease.id == *id)
    }

    pub(crate) fn lease_mut(&mut self, id: &LeaseId) -> Option<&mut Lease> {
        self.leases.iter_mut().find(|lease| lease.id == *id)
    }

    /// The lease with this id, and those that run inside it.
    pub(crate) fn with_joiners<'a>(&'a self, id: &'a LeaseId) -> impl Iterator<Item = &'a Lease> {
        self.leases.iter().filter(move |it| it.id == *id || it.joins.as_ref() == Some(id))
    }

    /// Sets each lease's `is_joined`. After a reboot nobody runs inside anything.
    pub(crate) fn note_joiners(&mut self) {
        let live = self.leases.iter().filter(|lease| !lease.is_releasing());
        let joined: BTreeSet<_> = live.filter_map(|lease| lease.joins.clone()).collect();
        self.leases.iter_mut().for_each(|lease| lease.is_joined = joined.contains(&lease.id));
    }

    pub(crate) fn card(&self, pool: &PoolName, id: &DeviceId) -> Option<&Card> {
        self.cards.get(pool)?.get(id)
    }

    pub(crate) fn card_mut(&mut self, pool: &PoolName, id: &DeviceId) -> &mut Card {
        self.cards.entry(pool.clone()).or_default().entry(id.clone()).or_default()
    }

    /// Whether the device's memory may have data of someone other than `user`.
    pub(crate) fn has_others_data(
        &self,
        card: Option<&Card>,
        device: &Device,
        user: &Option<String>,
    ) -> bool {
        let is_others = |card: &Card| match &card.last_user {
            None => self.has_gaps,
            Some(LastUser::Nobody) => false,
            Some(LastUser::One(last)) => last != user,
            Some(LastUser::Several) => true,
        };
        // A device with other nodes than it had may be the one that had them, under another's id.
        let mut all = self.cards.values().flat_map(BTreeMap::values);
        card.map_or(self.has_gaps, |card| {
            let has_moved = card.nodes != device.nodes && !device.nodes.is_empty();
            is_others(card) || has_moved && all.any(|it| it.nodes == device.nodes && is_others(it))
        })
    }

    /// Counts what has been held before the lease `new`, which begins `now`.
    pub(crate) fn count_shares_before(&mut self, new: &LeaseId, now: Duration) {
        let shares = self.shares.get_or_insert_with(|| Shares::starting_at(now));
        shares.count(self.leases.iter().filter(|lease| lease.id != *new), now);
    }

    /// Adds a new lease. Its devices are no former holder's any more.
    pub(crate) fn add(&mut self, lease: Lease) {
        let held = BTreeSet::from_iter(lease.devices.iter().map(|it| (&it.id, &it.pool)));
        self.former.retain_mut(|former| {
            let is_taken = |it: &LeasedDevice| !it.shared && held.contains(&(&it.id, &it.pool));
            former.devices.retain(|device| !is_taken(device));
            !former.devices.is_empty() && !former.is(&lease.owner)
        });
        self.leases.push(lease);
        self.note_joiners();
    }

    /// Takes a lease out, and remembers what its container had.
    pub(crate) fn remove(&mut self, lease: &Lease, kept_until: Option<Duration>, now: Duration) {
        self.shares.iter_mut().for_each(|shares| shares.count(self.leases.iter(), now));
        self.leases.retain(|other| other.id != lease.id);
        self.note_joiners();
        let was_granted = lease.cause().is_some() && !lease.devices.is_empty();
        if lease.owner.kind != OwnerKind::Container || !was_granted {
            return;
        }
        self.former.retain(|former| !former.is(&lease.owner));
        if self.former.len() >= MOST_FORMER
            && let Some(oldest) = self.former.iter().position(|former| !former.is_awaited(now))
        {
            self.former.remove(oldest);
        }
        let mut owner = Owner::new(lease.owner.kind, &lease.owner.id, LifeSigns::default());
        if kept_until.is_some() {
            (owner.name, owner.returns) = (lease.owner.name.clone(), lease.owner.returns.clone());
        }
        let name_only = |device: &LeasedDevice| LeasedDevice {
            nodes: Vec::new(),
            numbers: Vec::new(),
            ip: None,
            sha256: None,
            digest: None,
            ..device.clone()
        };
        let devices = lease.devices.iter().map(name_only).collect();
        self.former.push(FormerHolder { owner, devices, kept_until });
    }

    /// Takes over what still matters of an earlier boot: the clean-ups that it owed, who is to come
    /// back, whose data a warm reboot may have left, which IPs were in demand, and the shares.
    pub(crate) fn inherit(&mut self, mut earlier: Self, now: Duration) {
        earlier.leases.iter_mut().for_each(Lease::outlive_boot);
        self.leases.extend(earlier.leases);
        for mut former in earlier.former {
            former.kept_until = former.kept_until.map(|_| now + KEPT_AFTER_BOOT);
            self.former.push(former);
        }
        for (pool, cards) in earlier.cards {
            for (id, card) in cards.into_iter().filter(|(_, card)| card.last_user.is_some()) {
                *self.card_mut(&pool, &id) =
                    Card { last_user: card.last_user, nodes: card.nodes, ..Card::default() };
            }
        }
        if let Some(mut shares) = earlier.shares {
            shares.at = now;
            self.shares = Some(shares);
        }
        self.demand.extend(earlier.demand);
        self.has_gaps |= earlier.has_gaps;
    }
}
