//! Which leases a process runs inside, by what the kernel says of it.

use super::liveness;
use super::setup::Setup;
use crate::model::{Caller, LEASE_DIR, Lease, Ledger, OwnerKind, Process};

/// The leases whose devices `process` has, as their holder or a joiner's. The innermost comes first.
/// `caller` is its user, if it is on the host.
pub(super) fn leases_of<'a>(
    setup: &Setup,
    ledger: &'a Ledger,
    process: Process,
    caller: Option<&Caller>,
) -> Vec<&'a Lease> {
    let parts = ledger.leases.iter().rev().filter(|it| is_inside(setup, it, process, caller));
    let holding = |it: &'a Lease| it.joins.as_ref().map_or(Some(it), |id| ledger.lease(id));
    parts.filter_map(holding).collect()
}

fn is_inside(setup: &Setup, lease: &Lease, process: Process, caller: Option<&Caller>) -> bool {
    let (owner, life) = (&lease.owner, &lease.owner.life);
    let is_enclosed = || lease.access.cgroups.iter().any(|it| it.pids().contains(&process.pid()));
    match owner.kind {
        OwnerKind::Process => {
            // Without a cgroup its processes are known by their lineage, which anybody can copy.
            let is_users = caller.is_some_and(|caller| caller.may_change(&lease.account));
            is_enclosed()
                || life.process().is_some_and(|first| process.descends_from(&first))
                || (is_users && life.without_starter().running().contains(&process))
        }
        OwnerKind::Container | OwnerKind::Kubernetes => {
            // Anybody can mount any lease's folder: in a user namespace of their own, or in ours by a
            // setuid launcher such as Apptainer's. So the mount settles it only where nothing else can.
            let is_in_container = || {
                let first = liveness::first_process(setup, owner).map(Process::with_pid);
                match first.and_then(Result::ok).filter(|_| owner.kind == OwnerKind::Container) {
                    Some(first) => process.shares("mnt", &first) || process.descends_from(&first),
                    None => Process::current().is_ok_and(|us| process.shares("user", &us)),
                }
            };
            process.has_mounted(&setup.store.lease_dir(&lease.id), LEASE_DIR)
                && (is_enclosed() || is_in_container())
        }
        OwnerKind::Hold | OwnerKind::Maintenance => false,
    }
}
