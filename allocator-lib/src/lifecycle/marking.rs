//! Cordons and quarantines: taking devices out of service, and putting them back.

use super::setup::Setup;
use super::{discovery, wake};
use crate::host::clock;
use crate::model::{DeviceId, EventKind, Lease, Mark, MarkKind, MarkedNode, PoolName, StoredMark};
use crate::store::{self, StoreError, history, marks};

const NO_REASON: &str = "no reason given";

pub(super) fn quarantine(pool: &PoolName, id: &DeviceId, reason: String) -> Mark {
    let (pool, id) = (pool.clone(), Some(id.clone()));
    Mark { kind: MarkKind::Quarantined, pool, id, reason, since: clock::now() }
}

/// Why the devices of `lease` are taken out of service when `who` of it outlive SIGKILL.
pub(super) fn undying(lease: &Lease, who: &str) -> String {
    format!("{} would not die: {who}", lease.owner)
}

/// Lifts the quarantines that an [`undying`] holder has caused, now that it is gone.
pub(super) fn lift_after(setup: &Setup, lease: &Lease) -> Result<(), StoreError> {
    let reason = undying(lease, "");
    let is_its = |it: &Mark| it.kind == MarkKind::Quarantined && it.reason.starts_with(&reason);
    lift_where(setup, |stored| is_its(&stored.mark)).map(drop)
}

/// With no `reason`, a cordon that is there already stays as it is.
pub(super) fn cordon(
    setup: &Setup,
    pool: &PoolName,
    id: Option<&DeviceId>,
    reason: Option<&str>,
) -> Result<(), StoreError> {
    let is_there = |mark: &Mark| mark.kind == MarkKind::Cordoned && mark.names(pool, id);
    if reason.is_none() && marks::read(&setup.store)?.iter().any(is_there) {
        return Ok(());
    }
    let (pool, id, reason) = (pool.clone(), id.cloned(), reason.unwrap_or(NO_REASON).to_owned());
    set(setup, vec![Mark { kind: MarkKind::Cordoned, pool, id, reason, since: clock::now() }])
}

pub(super) fn set(setup: &Setup, marks: Vec<Mark>) -> Result<(), StoreError> {
    if marks.is_empty() {
        return Ok(());
    }
    let with_nodes = |mark: &Mark| StoredMark {
        nodes: mark.id.iter().flat_map(|id| nodes(setup, &mark.pool, id)).collect(),
        ..mark.clone().into()
    };
    let stored: Vec<_> = marks.iter().map(with_nodes).collect();
    let mut transaction = store::lock(&setup.store)?;
    stored.into_iter().for_each(|mark| transaction.state.marks.set(mark));
    transaction.save_marks()?;
    wake::concerned(setup, &transaction.unlock());
    marks.into_iter().for_each(|mark| history::record(&setup.store, mark.into()));
    Ok(())
}

/// Lifts the marks of a device under any of its names or, with no `id`, a pool's own. Returns them.
pub(super) fn lift(
    setup: &Setup,
    pool: &PoolName,
    id: Option<&DeviceId>,
) -> Result<Vec<Mark>, StoreError> {
    let nodes = id.iter().flat_map(|id| nodes(setup, pool, id));
    let numbers: Vec<_> = nodes.filter_map(|node| node.number(&setup.store.boot_id)).collect();
    lift_where(setup, |stored| match id {
        Some(id) => stored.is_on(pool, id, &numbers),
        None => stored.mark.names(pool, None),
    })
}

pub(super) fn lift_where(
    setup: &Setup,
    is_lifted: impl FnMut(&mut StoredMark) -> bool,
) -> Result<Vec<Mark>, StoreError> {
    let mut transaction = store::lock(&setup.store)?;
    let lifted = transaction.state.marks.marks.extract_if(.., is_lifted);
    let lifted: Vec<Mark> = lifted.map(|stored| stored.mark).collect();
    if !lifted.is_empty() {
        transaction.save_marks()?;
        wake::concerned(setup, &transaction.unlock());
    }
    let mut names: Vec<_> =
        lifted.iter().map(|mark| (mark.pool.clone(), mark.id.clone())).collect();
    names.dedup();
    for (pool, id) in names {
        history::record(&setup.store, EventKind::Uncordoned { pool, id });
    }
    Ok(lifted)
}

/// The nodes by which a device is known again, if its id is only what a link or the config calls it.
/// Other vendors' ids are the hardware's own, and their nodes may pass to another card.
fn nodes(setup: &Setup, pool: &PoolName, id: &DeviceId) -> Vec<MarkedNode> {
    let found = setup.pool(pool).and_then(|pool| discovery::known(setup, pool));
    let found = found.filter(|found| found.capabilities.follows_links);
    let paths =
        found.iter().filter_map(|found| found.inventory.device(id)).flat_map(|it| &it.nodes);
    paths.filter_map(|path| MarkedNode::at(path, &setup.store.boot_id)).collect()
}
