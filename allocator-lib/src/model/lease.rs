//! A lease, its states, and every transition between them.
//!
//! ```text
//! reserved ─► programming ─► pending ─► active ─► ending ─► releasing
//! ```
//!
//! A lease skips the states that it doesn't need, and can go to `releasing` from any.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::edits::NodeNumber;
use super::ending::{Ending, Reported, Stage};
use super::fence::Access;
use super::names::{DeviceId, DeviceRef, IpId, LeaseId, PoolName, VolumeName};
use super::numa::Binding;
use super::owner::{LifeSigns, Owner, OwnerKind, Process};
use super::people::{Account, Caller};
use super::terms::Terms;
use super::usage::Observed;

/// The devices that one request was granted.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// Its id.
    pub id: LeaseId,
    state: LeaseState,
    /// Who holds it.
    pub owner: Owner,
    /// The name of its user.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Who asked for it, if the kernel could say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<Caller>,
    /// Whom it counts against.
    #[serde(default, skip_serializing_if = "Account::is_shared")]
    pub account: Account,
    /// The lease that it runs inside. It then has no devices of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joins: Option<LeaseId>,
    /// Whether another lease runs inside it. The ledger keeps this up to date.
    #[serde(skip)]
    pub is_joined: bool,
    /// Its terms, as the host has allowed them.
    #[serde(default, skip_serializing_if = "Terms::is_default")]
    pub terms: Terms,
    /// When its time is up, by the time since boot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Duration>,
    /// Why and for whom it is being ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ending: Option<Ending>,
    /// Whether the history knows that it is overdue or idle.
    #[serde(default, skip_serializing_if = "Reported::is_nothing")]
    pub(crate) reported: Reported,
    /// What has been seen of its use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed: Option<Observed>,
    /// What the kernel is to allow its holder.
    #[serde(default, skip_serializing_if = "Access::is_none")]
    pub access: Access,
    /// The request, in its plainest spelling.
    pub request: String,
    /// The devices, claim by claim.
    pub devices: Vec<LeasedDevice>,
    /// The pools on whose cards its holder may load files of its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) loads_in: Vec<PoolName>,
    /// The pool that it keeps to itself while the vendor cleans that up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) whole_pool: Option<PoolName>,
    /// What it takes of the NUMA nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) numa: Option<Binding>,
    /// When it was made.
    #[serde(with = "humantime_serde")]
    pub since: SystemTime,
    /// The same in seconds since boot, which no setting of the clock changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) began: Option<u64>,
    /// The volumes that it uses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) volumes: Vec<VolumeName>,
    /// Those to delete on its release, or once no other lease uses them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) volumes_to_delete: Vec<VolumeName>,
}

/// Where a lease is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LeaseState {
    /// Its devices are taken, and not yet known to be ready.
    Reserved,
    /// A vendor is clearing or loading them.
    Programming,
    /// They are ready, and the container that is to have them doesn't exist yet.
    Pending,
    /// Its owner has them.
    Active,
    /// Its owner has been told to end.
    Ending,
    /// It has ended, and its devices are being cleaned up.
    Releasing {
        /// The process that does so. With none, or a dead one, whoever needs the devices does.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        by: Option<Process>,
        /// Why it ended. A lease that was never granted has no cause, and no place in the history.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cause: Option<ReleaseCause>,
        /// Whether a reboot ended it.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        earlier_boot: bool,
    },
}

/// Why a lease ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReleaseCause {
    /// Its holder gave it back.
    Returned,
    /// Its holder was found dead.
    Reclaimed,
    /// An operator ended its holder.
    Evicted,
    /// Its holder was ended for somebody who waits.
    Ended,
}

/// The transitions. Those that return false were not open to the lease, which is then unchanged.
impl Lease {
    /// A lease that is reserved at `now`, by the wall clock and by the time since boot.
    pub(crate) fn reserve(
        id: LeaseId,
        owner: Owner,
        request: String,
        devices: Vec<LeasedDevice>,
        now: (SystemTime, Duration),
    ) -> Self {
        Self {
            id,
            state: LeaseState::Reserved,
            owner,
            user: None,
            caller: None,
            account: Account::Shared,
            joins: None,
            is_joined: false,
            terms: Terms::default(),
            until: None,
            ending: None,
            reported: Reported::default(),
            observed: None,
            access: Access::default(),
            request,
            devices,
            loads_in: Vec::new(),
            whole_pool: None,
            numa: None,
            since: now.0,
            began: Some(now.1.as_secs()),
            volumes: Vec::new(),
            volumes_to_delete: Vec::new(),
        }
    }

    /// reserved → programming
    pub(crate) fn begin_programming(&mut self) -> bool {
        self.step(self.is_being_made(), LeaseState::Programming)
    }

    /// reserved or programming → pending or active
    pub(crate) fn make_ready(&mut self, is_pending: bool) -> bool {
        let next = if is_pending { LeaseState::Pending } else { LeaseState::Active };
        self.step(self.is_being_made(), next)
    }

    /// pending → active
    pub(crate) fn hand_over(&mut self, heir: &Owner) -> bool {
        let is_open = self.is_pending();
        if is_open {
            self.owner = heir.clone();
        }
        self.step(is_open, LeaseState::Active)
    }

    /// Makes a pending lease expire now, and for good. Returns whether it is one.
    pub(crate) fn expire_if_pending(&mut self) -> bool {
        if self.is_pending() {
            self.owner.life = LifeSigns::default();
            (self.owner.life.until, self.access.is_over) = (Some(0), true);
        }
        self.is_pending()
    }

    /// Any state but releasing → ending
    pub(crate) fn begin_ending(&mut self) -> bool {
        self.step(!self.is_releasing(), LeaseState::Ending)
    }

    /// ending → active, or a notice is taken back.
    pub(crate) fn call_off_ending(&mut self) -> bool {
        let is_open = self.ending.is_some() && !self.is_releasing();
        if is_open {
            self.step(self.is_signalled(), LeaseState::Active);
            self.ending = None;
        }
        is_open
    }

    /// Sets when its time is up. A hold lives for just that long.
    pub(crate) fn last_until(&mut self, until: Duration) {
        self.until = Some(until);
        self.reported = Reported { idle: self.reported.idle, ..Reported::default() };
        if self.owner.kind == OwnerKind::Hold {
            self.owner.life.until = Some(until.as_secs().saturating_add(1));
        }
    }

    /// A hold has no process to end, so it loses its time, and lasts only while a joiner does.
    pub(crate) fn cut_short(&mut self) {
        if self.owner.kind == OwnerKind::Hold {
            self.owner.life = LifeSigns::default();
        }
    }

    /// Any state → releasing. A release that is taken up again keeps its first cause.
    pub(crate) fn begin_release(&mut self, by: Option<Process>, cause: ReleaseCause) {
        let (cause, earlier_boot) = match self.state {
            LeaseState::Reserved | LeaseState::Programming => (None, false),
            LeaseState::Pending | LeaseState::Active => (Some(cause), false),
            LeaseState::Ending if self.is_signalled() => (Some(ReleaseCause::Ended), false),
            LeaseState::Ending => (Some(ReleaseCause::Evicted), false),
            LeaseState::Releasing { cause, earlier_boot, .. } => (cause, earlier_boot),
        };
        self.state = LeaseState::Releasing { by, cause, earlier_boot };
    }

    /// Any state → releasing, for a lease whose owner never got to know of it.
    pub(crate) fn give_up(&mut self) {
        if !self.is_releasing() {
            self.state = LeaseState::Releasing { by: None, cause: None, earlier_boot: false };
        }
    }

    /// Any state → releasing, since the boot that it was made in is over.
    pub(crate) fn outlive_boot(&mut self) {
        self.begin_release(None, ReleaseCause::Reclaimed);
        self.state = LeaseState::Releasing { by: None, cause: self.cause(), earlier_boot: true };
        (self.owner.life, self.began) = (LifeSigns::default(), None);
    }

    fn step(&mut self, is_open: bool, next: LeaseState) -> bool {
        if is_open {
            self.state = next;
        }
        is_open
    }
}

impl Lease {
    /// Where it is in its life.
    pub fn state(&self) -> LeaseState {
        self.state
    }

    /// Whether its container doesn't exist yet.
    pub fn is_pending(&self) -> bool {
        self.state == LeaseState::Pending
    }

    /// Whether it has ended, and its devices are being cleaned up.
    pub fn is_releasing(&self) -> bool {
        matches!(self.state, LeaseState::Releasing { .. })
    }

    /// Whether a waiter has begun to send it its signal.
    pub(crate) fn is_signalled(&self) -> bool {
        self.ending.as_ref().is_some_and(|ending| ending.stage >= Stage::Signalling)
    }

    /// Whether it has an ending that nobody has carried on with.
    pub(crate) fn is_forsaken(&self, now: Duration) -> bool {
        self.ending.as_ref().is_some_and(|ending| now >= ending.forsaken_at())
    }

    /// Whether to call off its ending. A signal can't be taken back, and the history should say why
    /// the holder went. So from then on, even one that nobody needs stands for its grace.
    pub(crate) fn may_be_spared(&self, is_needless: bool, now: Duration) -> bool {
        (is_needless && !self.is_signalled()) || self.is_forsaken(now)
    }

    /// Whether its devices may yet be cleared or loaded. Until then nobody may share them.
    pub(crate) fn is_being_made(&self) -> bool {
        matches!(self.state, LeaseState::Reserved | LeaseState::Programming)
    }

    pub(crate) fn cause(&self) -> Option<ReleaseCause> {
        match self.state {
            LeaseState::Releasing { cause, .. } => cause,
            _ => None,
        }
    }

    /// Its devices in `pool`.
    pub fn in_pool<'a>(&'a self, pool: &'a PoolName) -> impl Iterator<Item = &'a LeasedDevice> {
        self.devices.iter().filter(move |device| device.pool == *pool)
    }

    /// Whether it is under the caps of `account`.
    pub(crate) fn counts_against(&self, account: &Account) -> bool {
        self.account == *account && !self.owner.is_maintenance()
    }

    /// Whether it has anything in `pool`.
    pub(crate) fn uses(&self, pool: &PoolName) -> bool {
        self.whole_pool.as_ref() == Some(pool) || self.in_pool(pool).next().is_some()
    }

    /// Whether it has this device, or a slot on it.
    pub fn holds(&self, pool: &PoolName, id: &DeviceId) -> bool {
        self.in_pool(pool).any(|device| device.id == *id)
    }

    pub(crate) fn device_refs(&self) -> Vec<DeviceRef> {
        self.devices.iter().map(LeasedDevice::device).collect()
    }

    pub(crate) fn ips(&self) -> Vec<LeasedIp> {
        let ip = |it: &LeasedDevice| {
            let (sha256, digest) = (it.sha256.clone(), it.digest.clone());
            Some(LeasedIp { device: it.device(), ip: it.ip.clone()?, sha256, digest })
        };
        self.devices.iter().filter_map(ip).collect()
    }
}

/// One device of a [`Lease`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeasedDevice {
    /// The device's pool.
    pub pool: PoolName,
    /// The device's id there.
    pub id: DeviceId,
    /// The nodes that it had at the grant, by which it is known again if its pool or id changes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<PathBuf>,
    /// Their numbers then, which the holder can open whatever has become of the device.
    #[serde(default, skip_serializing_if = "Vec::is_empty", with = "as_triples")]
    pub numbers: Vec<NodeNumber>,
    /// Whether the lease has only a slot on it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
    /// The bytes of its memory that a sharer has asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// Whether it is made for the lease, and destroyed at the release.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub on_demand: bool,
    /// The IP that it was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ip: Option<IpId>,
    /// The hash of that build.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    /// The digest of the artifact that it came in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
}

impl LeasedDevice {
    /// The device.
    pub fn device(&self) -> DeviceRef {
        DeviceRef { pool: self.pool.clone(), id: self.id.clone() }
    }
}

/// The build that one card of a lease runs, for status and the history.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeasedIp {
    /// The card.
    #[serde(flatten)]
    pub device: DeviceRef,
    /// The IP's name.
    pub ip: IpId,
    /// The hash of its file.
    pub sha256: Option<String>,
    /// The digest of the artifact that it came in.
    pub digest: Option<String>,
}

/// Every start reads every lease, so numbers are stored without their fields' names.
mod as_triples {
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::model::edits::NodeNumber;

    pub(super) fn serialize<S: Serializer>(all: &[NodeNumber], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(all.iter().map(|it| (if it.block { 'b' } else { 'c' }, it.major, it.minor)))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Vec<NodeNumber>, D::Error> {
        let number = |(kind, major, minor)| NodeNumber { block: kind == 'b', major, minor };
        Ok(Vec::<(char, u32, u32)>::deserialize(from)?.into_iter().map(number).collect())
    }
}
