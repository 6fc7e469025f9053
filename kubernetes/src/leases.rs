//! A claim's lease in the node's store. Everything here blocks, and can be repeated.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;

use allocator_lib::host::limiter::Shm;
use allocator_lib::{
    AcquireError, Allocator, Asking, Claim, Count, DeviceId, Grant, Lease, LifeSigns, Liveness,
    Owner, OwnerKind, PoolName, Process, Request,
};
use anyhow::{Context, Result, anyhow, ensure};
use devlease_config::Config;

use crate::cdi::ClaimSpec;
use crate::claim::Choice;
use crate::host::Host;
use crate::messages::ClaimRef;
use crate::{DRIVER, admit, names};

/// Leases and programs the chosen devices, and returns the CDI name of each.
pub(crate) fn prepare(
    host: &Host,
    allocator: &Allocator,
    claim: &ClaimRef,
    choices: &[Choice],
) -> Result<Vec<String>> {
    let mut request = Request::default();
    request.user = Some(claim.namespace.clone());
    for choice in choices {
        request.claims.push(locate(host, allocator, choice)?);
    }
    let spec = ClaimSpec::new(&host.cdi_dir, &claim.uid);
    let ids = (0..choices.len()).map(|index| spec.id(index)).collect();

    if let Some(lease) = held_by(allocator, &claim.uid)?.into_iter().find(is_prepared) {
        if lease.request == request.to_string() && spec.exists() {
            return Ok(ids);
        }
        ensure!(
            !unmounted(vec![lease.clone()]).is_empty(),
            "a container is still using its earlier lease ({}). Delete the claim's other pods",
            lease.request
        );
        allocator.release(&lease.id)?;
    }

    // Until it is pinned, the lease ends with this process, so a crash leaves nothing half made.
    let mut owner =
        Owner::new(OwnerKind::Kubernetes, &claim.uid, LifeSigns::starting(Process::current()?));
    owner.scope = DRIVER.to_owned();
    owner.name = Some(format!("{}/{}", claim.namespace, claim.name));
    let config = Config::load_undetected(host.config.as_deref())?.path;
    // No pod exists yet whose /dev/shm a limiter could have, so the claim brings its own.
    let shm = host.shares_mounts.then_some(Shm::New { size: None, noexec: false });
    let asking = Asking { shm, ..Asking::default() };
    let mut grant = allocator.acquire_with(&owner, &request, &asking).map_err(reword)?;
    grant.hooks.extend(grant.supply_file.iter().map(|file| admit::supply_hook(&host.hook, file)));
    if allocator_lib::host::cgroup::v2_root().is_some() {
        // Before the vendors' own, which may open the devices.
        grant.hooks.insert(0, admit::hook(&host.hook, config.as_deref(), &grant.lease));
    }
    let finish = || {
        devlease::oci::supply::settle_for_any(&mut grant)?;
        spec.write(&claim.name, &grant, &own_nodes(allocator, &grant)?)?;
        ensure!(
            allocator.bind(&grant.lease, LifeSigns::pinned())?,
            "its lease was ended on the node"
        );
        Ok(ids)
    };
    finish().inspect_err(|_| {
        if let Err(error) = allocator.release(&grant.lease) {
            log::warn!("{owner} keeps its devices until it is unprepared: {error}");
        }
    })
}

/// Ends whatever the claim holds.
pub(crate) fn unprepare(host: &Host, allocator: &Allocator, uid: &str) -> Result<()> {
    // First, so that no container starts on devices that are free.
    ClaimSpec::new(&host.cdi_dir, uid).remove()?;
    for lease in held_by(allocator, uid)? {
        allocator.release(&lease.id)?;
    }
    Ok(())
}

/// The claims that hold devices, though no container is using them.
pub(crate) fn idle(allocator: &Allocator) -> Result<Vec<ClaimRef>> {
    let mut leases = allocator.leases()?;
    leases.retain(|lease| holder(lease).is_some());
    // Those of an earlier boot, or of a prepare that was cut short, need nobody's word.
    if leases.iter().any(|lease| allocator.liveness(&lease.owner) == Liveness::Dead) {
        allocator.reclaim()?;
    }
    leases.retain(is_prepared);
    Ok(unmounted(leases).iter().filter_map(holder).collect())
}

fn is_prepared(lease: &Lease) -> bool {
    lease.owner.life.is_pinned() && !lease.is_releasing()
}

/// Leaves out the leases whose folder any process has mounted, as their containers do.
fn unmounted(mut leases: Vec<Lease>) -> Vec<Lease> {
    let mut namespaces = HashSet::new();
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        if leases.is_empty() {
            break;
        }
        if let Ok(namespace) = fs::read_link(process.path().join("ns/mnt"))
            && !namespaces.contains(&namespace)
            && let Ok(mounts) = fs::read(process.path().join("mountinfo"))
        {
            let mounts = String::from_utf8_lossy(&mounts);
            // A limiter's folder has the id too, at the end of a longer name.
            leases.retain(|lease| !mounts.contains(&format!("/{}", lease.id)));
            namespaces.insert(namespace);
        }
    }
    leases
}

/// A claim for this one device.
fn exactly(pool: &PoolName, id: &DeviceId) -> Claim {
    let mut claim = Claim::new(pool.clone(), Count::Exactly(1));
    claim.ids.push(id.to_string());
    claim
}

fn held_by(allocator: &Allocator, uid: &str) -> Result<Vec<Lease>> {
    let mut leases = allocator.leases()?;
    leases.retain(|lease| holder(lease).is_some_and(|claim| claim.uid == uid));
    Ok(leases)
}

fn holder(lease: &Lease) -> Option<ClaimRef> {
    let Owner { kind, id, scope, name, .. } = &lease.owner;
    let (namespace, name) = name.as_ref()?.split_once('/')?;
    let claim = ClaimRef { namespace: namespace.into(), uid: id.clone(), name: name.into() };
    (*kind == OwnerKind::Kubernetes && scope == DRIVER).then_some(claim)
}

/// Finds the device behind a published name. It may have left the slices since.
fn locate(host: &Host, allocator: &Allocator, choice: &Choice) -> Result<Claim> {
    let missing = || {
        let Choice { pool, device, .. } = choice;
        format!("node {} no longer has the device {pool}/{device}. {RESCHEDULE}", host.node)
    };
    let mut pools = allocator.pools().iter();
    let pool = pools.find(|pool| names::pool(&host.node, &pool.name) == choice.pool);
    let pool = pool.with_context(missing)?;
    let inventory = allocator.inventory(pool)?;
    let mut ids = inventory.devices.iter().map(|device| &device.id);
    let id = ids.find(|id| names::label(id.as_str()) == choice.device).with_context(missing)?;
    let mut claim = exactly(&pool.name, id);
    claim.ip.clone_from(&choice.ip);
    claim.shared = choice.share.is_some();
    claim.memory = choice.share.filter(|share| share.is_named).map(|share| share.memory);
    Ok(claim)
}

/// They are looked up after the grant, since a load can change them.
fn own_nodes(allocator: &Allocator, grant: &Grant) -> Result<Vec<Vec<PathBuf>>> {
    let nodes = |device: &allocator_lib::DeviceRef| {
        let inventory =
            allocator.inventory(allocator.pool(&device.pool).context("no such pool")?)?;
        let found =
            inventory.device(&device.id).with_context(|| format!("{device} has vanished"))?;
        Ok(found.nodes.clone())
    };
    grant.devices.iter().map(nodes).collect()
}

const RESCHEDULE: &str = "To have it scheduled anew, delete the pod";

/// A shortage comes with advice for a container's request, which a pod can't follow.
fn reword(error: AcquireError) -> anyhow::Error {
    let (refusal, advice) = match &error {
        AcquireError::Busy(refusal) => (refusal, "The pod starts once that changes."),
        AcquireError::Impossible(refusal) => (refusal, "See `devlease status` on the node."),
        _ => return error.into(),
    };
    match refusal.advice {
        Some(_) => anyhow!("{}\n{advice} {RESCHEDULE}", refusal.reason),
        None => error.into(),
    }
}
