//! One `[pools.NAME]` table: the keys that every pool has, and its vendor.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroUsize;
use std::path::Path;

use allocator_lib::{Allowed, FenceMode, Pool, PoolName, PoolPolicy, Reprogram, Reset};
use serde::Deserialize;
use serde_json::Value;

use crate::host;
use crate::people::{Name, people};
use allocator_lib::host::Sysroot;
use devlease_settings::{Absolute, Group, Limit, Time};
use devlease_settings::{ConfigError, Settings};
use devlease_settings::{Entry, Table, optional_keys};
use devlease_vendors::Kind;

optional_keys! {
    /// Required: one of those below, each of which adds its own keys.
    vendor: Named,
    /// As at the top level, for this pool.
    sysroot: Absolute,
    /// The limit on each call to the vendor. Default: `"10s"`, for nvidia `"1m"`.
    timeout: Limit,
    /// The limit on a load or a reset. Default: `"3m"`.
    program_timeout: Limit,
    /// The age at which cached discovery is renewed. Default: `"10m"`.
    refresh_after: Time,
    /// Holders per device that ask for `shared`. Default: `1`.
    max_shared: NonZeroUsize,
    /// The most devices for one request.
    max_per_request: NonZeroUsize,
    /// The most devices for one user. Containers with no verified user count as one.
    max_per_user: NonZeroUsize,
    /// The users who may lease from it, besides root. Default: everyone.
    users: Vec<Name>,
    /// The groups that may, by name. Default: everyone.
    groups: Vec<Group>,
    /// As at the top level, for this pool.
    fence: FenceMode,
    /// Let monitors open its devices with `observe`. Default: `false`.
    observe: bool,
    /// The time of a request without `for`. Default: its `max_time`.
    default_time: Limit,
    /// The longest time of a lease, with its extensions.
    max_time: Limit,
    /// A holder that has been idle for this long counts as overdue.
    idle_after: Limit,
    /// From an overdue holder's warning to its signal. Default: `"10m"`.
    notice: Time,
    /// From that signal to SIGKILL. Default: `"2m"`.
    grace: Time,
    /// Only warn overdue and idle holders, and never end them. Default: `false`.
    warn_only: bool,
    /// The most that one user may have booked, as devices times time. Default: `"168h"`.
    max_booked: Time,
    /// Unset, a device is cleared between different users if its driver doesn't do that. `true`
    /// resets it after every lease, and `false` never. A failure quarantines it.
    reset: bool,
    /// Unset, an IP is loaded unless the card surely holds it. `true` always loads, and `false`
    /// trusts the record of the last load, as YARN does.
    reprogram: bool,
    /// Start the workload even if its IP is missing or fails to load. Default: `false`.
    lenient: bool,
    /// Pass over devices that are in use without a lease. Default: `true`.
    skip_open: bool,
    /// Load IP that containers bring in /devlease/ip. Default: `false`.
    ip_from_container: bool,
    /// Let holders load files of their own, with `--ip` and `devlease load`. A design can damage a
    /// card and reach the host's memory. Default: `false`, unless one of the next two is set.
    own_ip: bool,
    /// The users who may do that, besides root. Default: everyone.
    own_ip_users: Vec<Name>,
    /// The groups that may. Default: everyone.
    own_ip_groups: Vec<Name>,
}

/// A pool, as its table defines it.
pub(crate) struct Defined {
    pub(crate) pool: Pool,
    pub(crate) kind: Kind,
    pub(crate) ip_from_container: bool,
}

pub(crate) fn read(table: Entry<'_>, hosts_root: &Path) -> Result<Defined, ConfigError> {
    let name: PoolName = table.key.parse().map_err(|e| ConfigError::new(e).at(table.place))?;
    let (ours, mut vendors): (Vec<_>, Vec<_>) =
        table.table()?.into_iter().partition(|entry| KEYS.iter().any(|key| entry.is(key)));
    let mut keys = Keys::deserialize(Table::new(&ours))?;
    let in_pool = |error: ConfigError| error.at_value(table.place, &format!("pool \"{name}\""));
    let kind = keys.vendor.ok_or_else(|| in_pool(no_vendor(&name, &vendors)))?.0;
    let root = keys.sysroot.as_ref().map_or(hosts_root, |root| &root.0);
    let misplaced = misplaced(&vendors);
    // That vendor has a key of the same name, for numbers.
    if kind.name == "static" {
        vendors.extend(ours.iter().filter(|entry| entry.is("groups")));
        keys.groups.iter_mut().for_each(|all| all.retain(|it| matches!(it, Group::Name(_))));
        keys.groups.take_if(|names| names.is_empty());
    }
    let groups = keys.groups.take().map(|all| all.into_iter().map(Name::try_from).collect());
    let groups = groups.transpose().map_err(|why: String| in_pool(ConfigError::new(why)))?;
    let mut pool = build(name.clone(), &kind, root, vendors)
        .map_err(|error| misplaced.unwrap_or_else(|| in_pool(error)))?;
    pool.origin = table.place.to_string();
    pool.policy = keys.overlay(pool.policy);
    pool.policy.people = people(keys.users, groups);
    pool.policy.own_ip = match (keys.own_ip, people(keys.own_ip_users, keys.own_ip_groups)) {
        (Some(false), _) | (None, None) => Allowed::Nobody,
        (_, Some(people)) => Allowed::Only(people),
        (Some(true), None) => Allowed::Everyone,
    };
    if pool.policy.max_time.is_some_and(|most| pool.policy.default_time > Some(most)) {
        return Err(in_pool(ConfigError::new("its default_time is longer than its max_time")));
    }
    // What a plugin can do is known only once it has been run.
    if pool.policy.reset == Reset::Always
        && kind.name != "plugin"
        && !pool.vendor.capabilities(&Value::Null).resets
    {
        return Err(in_pool(ConfigError::new(format!(
            "it has reset = true, but {} can't reset its devices. Take reset out or, if the \
             vendor has the key blank, name a blank design there",
            kind.name
        ))));
    }
    Ok(Defined { pool, kind, ip_from_container: keys.ip_from_container.unwrap_or_default() })
}

/// A pool with the default rules, whose vendor has the settings `entries`.
pub(crate) fn build(
    name: PoolName,
    kind: &Kind,
    root: &Path,
    entries: Vec<Entry<'_>>,
) -> Result<Pool, ConfigError> {
    let mut hasher = DefaultHasher::new();
    (kind.name, root, &entries).hash(&mut hasher);
    let vendor = (kind.build)(Settings { root: Sysroot::new(root), entries, common_keys: KEYS })
        .map_err(|error| {
            error.downcast().unwrap_or_else(|error| ConfigError::new(format!("{error:#}")))
        })?;
    let mut pool = Pool::new(name, vendor);
    pool.revision = format!("{:016x}", hasher.finish());
    pool.sysroot = root.to_owned();
    Ok(pool)
}

/// A top-level key that was added at the end of a file, where TOML gives it to the last table.
fn misplaced(entries: &[Entry<'_>]) -> Option<ConfigError> {
    let entry = entries.iter().find(|entry| host::KEYS.iter().any(|key| entry.is(key)))?;
    let problem = format!("{} is not a key of pools. Move it above the first [table]", entry.key);
    Some(ConfigError::new(problem).at(entry.place))
}

/// A key of pools that stands before any pool's table.
pub(crate) fn misplaced_at_top(entry: &Entry<'_>) -> Option<ConfigError> {
    let is_in = |keys: &[&str]| keys.iter().any(|key| entry.is(key));
    (!is_in(host::KEYS) && is_in(KEYS)).then(|| {
        let problem = format!("{} is a key of pools. Move it below a [pools.NAME]", entry.key);
        ConfigError::new(problem).at(entry.place)
    })
}

fn no_vendor(name: &PoolName, entries: &[Entry<'_>]) -> ConfigError {
    let misspelt =
        |entry: &&Entry<'_>| strsim::osa_distance(&entry.key.to_lowercase(), "vendor") < 3;
    if let Some(entry) = entries.iter().find(misspelt) {
        return ConfigError::unknown("key", entry.key, &["vendor"]).at(entry.place);
    }
    ConfigError::new(match entries {
        [inner, ..] if inner.table().is_ok_and(|keys| keys.iter().any(|it| it.is("vendor"))) => {
            format!(
                "it has no vendor. A name with a dot needs quotes: [pools.\"{name}.{}\"]",
                inner.key
            )
        }
        _ => format!("it has no vendor. Add vendor = \"NAME\", one of: {}", names().join(", ")),
    })
}

fn names() -> Vec<&'static str> {
    Kind::all().map(|kind| kind.name).collect()
}

/// The vendor that a pool names.
#[derive(Clone, Copy)]
struct Named(Kind);

impl<'de> Deserialize<'de> for Named {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        let found = Kind::all().find(|kind| kind.name.eq_ignore_ascii_case(name.trim()));
        let unknown = || serde::de::Error::custom(ConfigError::unknown("vendor", &name, &names()));
        found.copied().map(Self).ok_or_else(unknown)
    }
}

impl Keys {
    fn overlay(&self, mut policy: PoolPolicy) -> PoolPolicy {
        policy.timeout = self.timeout.map_or(policy.timeout, |limit| limit.0);
        policy.program_timeout = self.program_timeout.map_or(policy.program_timeout, |it| it.0);
        policy.refresh_after = self.refresh_after.map_or(policy.refresh_after, |time| time.0);
        policy.max_shared = self.max_shared.map_or(policy.max_shared, usize::from);
        policy.max_per_request = self.max_per_request.map(usize::from);
        policy.max_per_user = self.max_per_user.map(usize::from);
        policy.reset =
            self.reset.map_or(policy.reset, |on| if on { Reset::Always } else { Reset::Never });
        let rule = |on| if on { Reprogram::Always } else { Reprogram::UnlessRemembered };
        policy.reprogram = self.reprogram.map_or(policy.reprogram, rule);
        policy.lenient = self.lenient.unwrap_or(policy.lenient);
        policy.skip_open = self.skip_open.unwrap_or(policy.skip_open);
        policy.fence = self.fence;
        policy.observe = self.observe.unwrap_or(policy.observe);
        policy.default_time = self.default_time.map(|limit| limit.0);
        policy.max_time = self.max_time.map(|limit| limit.0);
        policy.idle_after = self.idle_after.map(|limit| limit.0);
        policy.notice = self.notice.map_or(policy.notice, |time| time.0);
        policy.grace = self.grace.map_or(policy.grace, |time| time.0);
        policy.warn_only = self.warn_only.unwrap_or(policy.warn_only);
        policy.max_booked = self.max_booked.map_or(policy.max_booked, |time| time.0);
        policy
    }
}
