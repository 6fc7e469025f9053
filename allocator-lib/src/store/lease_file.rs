//! The files that tell a holder about its lease: `lease.json`, `env` and `notice`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::host::{clock, files};
use crate::model::{
    Cpuset, Device, DeviceId, Grant, IpId, Lease, LeaseId, LeasedDevice, LifeSigns, Node, Owner,
    OwnerKind, PoolName,
};

const FILE: &str = "lease.json";
const NOTICE: &str = "notice";

/// Where a container has its nodes under their lasting names. On the host, they are in the lease's folder.
pub(crate) const LASTING_NAMES: &str = "/dev/devlease";

/// What `lease.json` holds.
#[derive(Serialize, Deserialize)]
struct LeaseFile {
    lease: LeaseId,
    owner: String,
    user: Option<String>,
    request: String,
    #[serde(with = "humantime_serde")]
    since: SystemTime,
    #[serde(default, with = "humantime_serde")]
    until: Option<SystemTime>,
    devices: Vec<Entry>,
    cpuset: Option<Cpuset>,
    env: BTreeMap<String, String>,
    #[serde(default)]
    notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    pool: PoolName,
    id: DeviceId,
    shared: bool,
    #[serde(default)]
    memory: Option<u64>,
    #[serde(default)]
    on_demand: bool,
    ip: Option<IpId>,
    sha256: Option<String>,
    digest: Option<String>,
    vendor: String,
    model: Option<String>,
    bus_id: Option<String>,
    numa_node: Option<u32>,
    nodes: Vec<PathBuf>,
}

/// `devices` has the vendor's kind and the device, for each device of the lease.
pub(crate) fn write<'a>(
    folder: &Path,
    lease: &Lease,
    devices: impl Iterator<Item = (&'a str, &'a Device)>,
    grant: &Grant,
) -> io::Result<()> {
    let mut places = HashMap::<_, Vec<_>>::new();
    for (place, node) in grant.nodes.iter().enumerate() {
        places.entry(&node.host).or_default().push(place);
    }
    let entry = |(leased, (vendor, device)): (&LeasedDevice, (&str, &Device))| {
        let own = device.nodes.iter().filter_map(|node| places.get(node)).flatten();
        let own = BTreeSet::from_iter(own).into_iter().map(|place| &grant.nodes[*place]);
        Entry {
            pool: leased.pool.clone(),
            id: leased.id.clone(),
            shared: leased.shared,
            memory: leased.memory,
            on_demand: leased.on_demand,
            ip: leased.ip.clone(),
            sha256: leased.sha256.clone(),
            digest: leased.digest.clone(),
            vendor: vendor.to_owned(),
            model: device.model.clone(),
            bus_id: device.bus_id.clone(),
            numa_node: device.numa_node,
            nodes: paths(folder, own),
        }
    };
    let file = LeaseFile {
        lease: lease.id.clone(),
        owner: lease.owner.id.clone(),
        user: lease.user.clone(),
        request: lease.request.clone(),
        since: lease.since,
        until: lease.until.map(time_of_day),
        devices: lease.devices.iter().zip(devices).map(entry).collect(),
        cpuset: grant.cpuset.clone(),
        env: grant.variables(|_| None),
        notes: grant.notes.clone(),
    };
    files::make_dir(folder, 0o755)?;
    files::create(&folder.join(FILE), &text(&file)?, 0o644)?;
    files::create(&folder.join("env"), shell_script(grant).as_bytes(), 0o644).map(drop)
}

/// Leaves the vendors' `supplies` in that folder, if there are any, and returns their file.
pub(crate) fn write_supplies(
    folder: &Path,
    supplies: &[serde_json::Value],
) -> io::Result<Option<PathBuf>> {
    let file = folder.join("supplies.json");
    let write =
        || files::create(&file, &serde_json::to_vec(supplies)?, 0o644).map(|_| file.clone());
    (!supplies.is_empty()).then(write).transpose()
}

/// What a holder is told for a moment that counts from the boot: the time of day, to the second.
pub(crate) fn time_of_day(moment: Duration) -> SystemTime {
    let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let then = wall.saturating_add(moment).saturating_sub(clock::uptime());
    SystemTime::UNIX_EPOCH + Duration::from_secs(then.as_secs())
}

/// Makes the `lease.json` in `folder` name the owner that its lease has been handed to.
pub(crate) fn rename_owner(folder: &Path, owner: &Owner) -> io::Result<()> {
    rewrite(folder, &LeaseFile { owner: owner.id.clone(), ..read(folder)? })
}

/// Gives the `lease.json` in `folder` a new end. The caller has the store's lock.
pub(crate) fn set_until(folder: &Path, until: SystemTime) -> io::Result<()> {
    rewrite(folder, &LeaseFile { until: Some(until), ..read(folder)? })
}

/// Makes the `lease.json` in `folder` say what `devices` hold now. The caller has the store's lock.
pub(crate) fn set_ips(folder: &Path, devices: &[LeasedDevice]) -> io::Result<()> {
    let mut file = read(folder)?;
    for (entry, device) in file.devices.iter_mut().zip(devices) {
        (entry.ip, entry.sha256) = (device.ip.clone(), device.sha256.clone());
        entry.digest.clone_from(&device.digest);
    }
    rewrite(folder, &file)
}

/// Makes it name the `nodes` that its device at `position` has now. The caller has the store's lock.
pub(crate) fn set_nodes(folder: &Path, position: usize, nodes: &[Node]) -> io::Result<()> {
    let mut file = read(folder)?;
    if let Some(entry) = file.devices.get_mut(position) {
        entry.nodes = paths(folder, nodes.iter());
    }
    rewrite(folder, &file)
}

/// The holder's paths of `nodes`, without the lasting names, which would list each a second time.
fn paths<'a>(folder: &Path, nodes: impl Iterator<Item = &'a Node>) -> Vec<PathBuf> {
    let is_lasting = |path: &Path| path.starts_with(LASTING_NAMES) || path.starts_with(folder);
    let own = nodes.filter(|node| node.container == node.host || !is_lasting(&node.container));
    own.map(|node| node.container.clone()).collect()
}

/// When the grant made `folder`, by the clock that stamps files.
pub(crate) fn written_at(folder: &Path) -> Option<SystemTime> {
    folder.join("env").metadata().and_then(|file| file.modified()).ok()
}

/// Leaves `notice` for the holder, whose grant may not have made `folder` yet. The caller has the
/// store's lock.
pub(crate) fn give_notice(folder: &Path, notice: &str) -> io::Result<()> {
    files::make_dir(folder, 0o755)?;
    files::replace(&folder.join(NOTICE), format!("{notice}\n").as_bytes(), 0o644, |_| Ok(()))
}

pub(crate) fn has_notice(folder: &Path) -> bool {
    folder.join(NOTICE).exists()
}

/// Returns whether there was one.
pub(crate) fn withdraw_notice(folder: &Path) -> bool {
    std::fs::remove_file(folder.join(NOTICE)).is_ok()
}

fn rewrite(folder: &Path, file: &LeaseFile) -> io::Result<()> {
    files::replace(&folder.join(FILE), &text(file)?, 0o644, |_| Ok(()))
}

/// The lease that the `lease.json` in `folder` describes, held by the container of `pid`.
pub(super) fn recover(folder: &Path, pid: u32) -> Option<Lease> {
    let (file, life) = (read(folder).ok()?, LifeSigns::default().or_running(pid).ok()?);
    let owner = Owner::new(OwnerKind::Container, file.owner, life);
    // An entry's `nodes` are the container's, and say nothing of the host's.
    let leased =
        |Entry { pool, id, shared, memory, on_demand, ip, sha256, digest, .. }| LeasedDevice {
            pool,
            id,
            nodes: Vec::new(),
            numbers: Vec::new(),
            shared,
            memory,
            on_demand,
            ip,
            sha256,
            digest,
        };
    let devices = file.devices.into_iter().map(leased).collect();
    let now = (file.since, clock::uptime());
    let mut lease = Lease::reserve(file.lease, owner, file.request, devices, now);
    lease.user = file.user;
    lease.make_ready(false);
    Some(lease)
}

fn read(folder: &Path) -> io::Result<LeaseFile> {
    Ok(serde_json::from_slice(&std::fs::read(folder.join(FILE))?)?)
}

fn text(file: &LeaseFile) -> io::Result<Vec<u8>> {
    Ok((serde_json::to_string_pretty(file)? + "\n").into_bytes())
}

/// The names are checked words, and the values are quoted, so nothing in it runs.
fn shell_script(grant: &Grant) -> String {
    let quote = |value: &str| format!("'{}'", value.replace('\'', r"'\''"));
    let set = grant.env.iter().map(|(name, value)| format!("export {name}={}\n", quote(value)));
    let prepend = grant.prepend_env.iter();
    let prepend = prepend
        .map(|(name, value)| format!("export {name}={}\"${{{name}:+:${name}}}\"\n", quote(value)));
    set.chain(prepend).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sourcing_the_env_file_gives_every_value_back_as_text() {
        let awkward = "it's $(false) `false` \"x\" \\ \n;";
        let mut grant = Grant::new(LeaseId::random().unwrap());
        grant.env.insert("A".into(), awkward.into());
        grant.prepend_env.insert("B".into(), "/new".into());
        let script = shell_script(&grant) + r#"printf '%s|%s' "$A" "$B""#;
        let output =
            std::process::Command::new("sh").args(["-ec", &script]).env("B", "/old").output();
        assert_eq!(
            String::from_utf8(output.unwrap().stdout).unwrap(),
            format!("{awkward}|/new:/old")
        );
    }
}
