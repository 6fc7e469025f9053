//! Finds the pools, devices and owners that an operator names.

use std::collections::BTreeMap;
use std::fmt;

use allocator_lib::{
    Allocator, Caller, DeviceId, DeviceRef, Lease, LifeSigns, Mark, Owner, OwnerKind, Pool,
    PoolName, nearest,
};
use anyhow::{Result, anyhow, bail};

use super::output::listed;

/// One device, or a whole pool.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Target {
    pub(super) pool: PoolName,
    pub(super) id: Option<DeviceId>,
}

impl Target {
    /// Takes `POOL`, `POOL:DEVICE`, or a `DEVICE` that only one pool has. A device is named by its
    /// id or an alias. One that has vanished is still found while it is held or marked.
    pub(super) fn find(allocator: &Allocator, text: &str) -> Result<Self> {
        let text = text.trim();
        let named = |name: &str| allocator.pool(&name.parse().ok()?);
        if let Some(pool) = named(text) {
            return Ok(Self { pool: pool.name.clone(), id: None });
        }
        let marks = allocator.marks()?;
        let leases = allocator.leases()?;
        let held = leases.iter().flat_map(|lease| &lease.devices).map(|held| held.device().into());
        let mut remembered = marks.iter().map(Self::from).chain(held);
        if let Some(target) = remembered.find(|target| target.spelling() == text) {
            return Ok(target);
        }
        let within = |pool: &Pool, name: &str| -> Result<Option<Self>> {
            let id = allocator.device_named(pool, name.trim())?;
            Ok(id.map(|id| Self { pool: pool.name.clone(), id: Some(id) }))
        };
        if let Some((pool, name)) = text.split_once(':').and_then(|(p, n)| Some((named(p)?, n))) {
            return within(pool, name)?.ok_or_else(|| {
                anyhow!("pool \"{}\" has no device {name:?}. See `devlease status`", pool.name)
            });
        }
        let found = allocator.pools().iter().filter_map(|pool| within(pool, text).ok()?);
        match &found.collect::<Vec<_>>()[..] {
            [] => bail!("there is no pool or device {text:?}. {}", known_pools(allocator, text)),
            [only] => Ok(only.clone()),
            several => bail!("{text:?} could be any of {}. Name one of those", listed(several)),
        }
    }

    /// Finds every one, so that a slip in any name changes nothing. `POOL:CARD` may also be a card
    /// that is divided into devices.
    pub(super) fn find_all(allocator: &Allocator, texts: &[String]) -> Result<Vec<Self>> {
        let find = |text: &String| {
            Self::find(allocator, text).or_else(|error| Self::parent(allocator, text).ok_or(error))
        };
        texts.iter().map(find).collect()
    }

    fn parent(allocator: &Allocator, text: &str) -> Option<Self> {
        let (pool, name) = text.trim().split_once(':')?;
        let pool = allocator.pool(&pool.parse().ok()?)?;
        let id = allocator.known_inventory(pool)?.parent(name.trim())?.id.clone();
        Some(Self { pool: pool.name.clone(), id: Some(id) })
    }

    /// `targets`, and the devices that they are divided into.
    pub(super) fn with_parts(allocator: &Allocator, targets: &[Self]) -> Vec<Self> {
        let is_whole = |(_, parent): &(Self, Self)| targets.contains(parent);
        let parts = Self::parts(allocator).into_iter().filter(is_whole).map(|(part, _)| part);
        targets.iter().cloned().chain(parts).collect()
    }

    /// Each device that is known to be part of a card, with that card.
    pub(super) fn parts(allocator: &Allocator) -> Vec<(Self, Self)> {
        let mut parts = Vec::new();
        for pool in allocator.pools() {
            let target = |id: &DeviceId| Self { pool: pool.name.clone(), id: Some(id.clone()) };
            let devices = &allocator.known_inventory(pool).unwrap_or_default().devices;
            parts.extend(
                devices.iter().filter_map(|d| Some((target(&d.id), target(d.parent_id()?)))),
            );
        }
        parts
    }

    pub(super) fn covers(&self, pool: &PoolName, id: &DeviceId) -> bool {
        self.pool == *pool && self.id.as_ref().is_none_or(|ours| ours == id)
    }

    /// As it is typed.
    pub(super) fn spelling(&self) -> String {
        self.id.as_ref().map_or(self.pool.to_string(), |id| format!("{}:{id}", self.pool))
    }
}

impl From<&Mark> for Target {
    fn from(mark: &Mark) -> Self {
        Self { pool: mark.pool.clone(), id: mark.id.clone() }
    }
}

impl From<DeviceRef> for Target {
    fn from(DeviceRef { pool, id }: DeviceRef) -> Self {
        Self { pool, id: Some(id) }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.id.is_none() { "pool " } else { "" }, self.spelling())
    }
}

/// What a device is called in tables. Every command takes it.
pub(super) fn label(pool: &PoolName, id: &DeviceId, aliases: &[String]) -> String {
    format!("{pool}:{}", id.label(aliases))
}

/// The [`label`]s of the devices that are known without asking a vendor.
#[derive(Default)]
pub(super) struct Labels(BTreeMap<Target, String>);

impl Labels {
    pub(super) fn new(allocator: &Allocator) -> Self {
        let mut labels = BTreeMap::new();
        for pool in allocator.pools() {
            let inventory = allocator.known_inventory(pool).unwrap_or_default();
            for device in &inventory.devices {
                let parent = device.parent.as_ref().map(|parent| (&parent.id, &parent.aliases));
                for (id, aliases) in parent.into_iter().chain([(&device.id, &device.aliases)]) {
                    let target = Target { pool: pool.name.clone(), id: Some(id.clone()) };
                    labels.insert(target, label(&pool.name, id, aliases));
                }
            }
        }
        Self(labels)
    }

    pub(super) fn of(&self, target: &Target) -> String {
        self.0.get(target).cloned().unwrap_or_else(|| target.spelling())
    }

    pub(super) fn of_device(&self, pool: &PoolName, id: &DeviceId) -> String {
        self.of(&Target { pool: pool.clone(), id: Some(id.clone()) })
    }
}

/// The pools of these names or, with none, every pool.
pub(super) fn pools<'a>(allocator: &'a Allocator, names: &[PoolName]) -> Result<Vec<&'a Pool>> {
    if names.is_empty() {
        return Ok(allocator.pools().iter().collect());
    }
    let missing = |name: &PoolName| {
        anyhow!("there is no pool \"{name}\". {}", known_pools(allocator, name.as_str()))
    };
    names.iter().map(|name| allocator.pool(name).ok_or_else(|| missing(name))).collect()
}

fn known_pools(allocator: &Allocator, wanted: &str) -> String {
    let names = || allocator.pools().iter().map(|pool| pool.name.as_str());
    match nearest(wanted, names()) {
        _ if names().next().is_none() => "There are no pools: run `devlease doctor`".into(),
        Some(guess) => format!("The pools are: {}. Did you mean {guess}?", listed(names())),
        None => format!("The pools are: {}", listed(names())),
    }
}

/// Who holds or waits, as far as an operator can name them.
pub(super) struct Who<'a> {
    pub(super) id: &'a str,
    pub(super) name: Option<&'a str>,
}

impl Who<'_> {
    pub(super) fn of(lease: &Lease) -> Who<'_> {
        Who { id: &lease.owner.id, name: lease.owner.name.as_deref() }
    }

    pub(super) fn answers_to(&self, text: &str) -> bool {
        allocator_lib::answers_to(self.id, self.name, text)
    }
}

/// As an `Owner` prints.
impl fmt::Display for Who<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut owner = Owner::new(OwnerKind::Container, self.id, LifeSigns::default());
        owner.name = self.name.map(str::to_owned);
        owner.fmt(f)
    }
}

/// Those of `candidates` that belong to the one owner that `text` names. `role` is what they are.
pub(super) fn of_one_owner<'a, T>(
    candidates: &'a [T],
    who: impl Fn(&T) -> Who<'_>,
    text: &str,
    role: &str,
) -> Result<Vec<&'a T>> {
    let exact = candidates.iter().any(|candidate| who(candidate).id == text);
    let matches = |c: &&T| if exact { who(c).id == text } else { who(c).answers_to(text) };
    let found: Vec<&T> = candidates.iter().filter(matches).collect();
    let Some(first) = found.first() else {
        bail!("there is no {role} {text:?}. `devlease status` shows the names and ids");
    };
    if found.iter().any(|other| who(other).id != who(first).id) {
        let all = listed(found.iter().map(|candidate| who(candidate)));
        bail!("{text:?} could be any of {all}. Name one by its id");
    }
    Ok(found)
}

/// Narrows `candidates` to the caller's own, if one of those answers to `text`. Many people's
/// commands are called `python`.
pub(super) fn prefer_own<T>(
    candidates: &mut Vec<T>,
    who: impl Fn(&T) -> Who<'_>,
    is_own: impl Fn(&T) -> bool,
    text: &str,
) {
    if candidates.iter().any(|it| is_own(it) && who(it).answers_to(text)) {
        candidates.retain(is_own);
    }
}

/// The leases of the one holder that `caller` means by `text`. `role` is what it may be.
pub(super) fn holder(
    mut leases: Vec<Lease>,
    caller: &Caller,
    text: &str,
    role: &str,
) -> Result<Vec<Lease>> {
    prefer_own(&mut leases, Who::of, |it| caller.may_change(&it.account), text);
    Ok(of_one_owner(&leases, Who::of, text, role)?.into_iter().cloned().collect())
}
