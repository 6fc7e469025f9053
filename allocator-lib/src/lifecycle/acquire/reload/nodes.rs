//! Keeps a card within its holder's reach when a load changes its nodes.

use super::Load;
use crate::host::Liveness;
use crate::lifecycle::acquire::reservation::Reservation;
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::liveness;
use crate::lifecycle::replug::{Containers, Occasion};
use crate::lifecycle::setup::Allocator;
use crate::model::{Lease, Ledger};
use crate::vendor::{Holding, VendorError};

fn renumbers(reservation: &Reservation<'_>, at: usize) -> bool {
    reservation.pools[reservation.devices[at].pick.pool].capabilities.renumbers
}

/// Refuses a load after which a container of the lease might not reach its card again.
pub(super) fn check_reach(
    allocator: &Allocator,
    reservation: &Reservation<'_>,
    cards: &[usize],
    ledger: &Ledger,
    load: &Load,
) -> Result<(), AcquireError> {
    let (setup, lease) = (reservation.setup, &reservation.lease);
    let is_container = |it: &&Lease| {
        !it.owner.is_on_host() && liveness::of_owner(setup, &it.owner).0 != Liveness::Dead
    };
    let containers = Vec::from_iter(ledger.with_joiners(&lease.id).filter(is_container));
    let Some(first) = containers.first() else { return Ok(()) };
    for card in
        cards.iter().filter(|at| renumbers(reservation, **at)).map(|at| &reservation.devices[*at])
    {
        let (pool, name) = (card.pool, card.name());
        if let Some(Lease { owner, .. }) =
            containers.iter().find(|it| allocator.containers_of(it).is_none())
        {
            return Err(load.refusal(&format!(
                "a load can change the nodes of {name}, and the processes of {owner}, which would \
                 need the new ones, are not known. It may be starting still"
            )));
        }
        let holding = Holding::new(lease.id.clone(), &lease.owner.id, vec![card.device.clone()]);
        let call = setup.call(&reservation.pools[card.pick.pool]);
        let edits = pool.look(call, move |vendor, call| vendor.prepare(call, &holding));
        let mounts = edits.map_err(VendorError::of(pool, "prepare"))?.mounts;
        let sysfs = pool.sysroot.join("sys/devices");
        if mounts.iter().filter_map(|it| it.host.as_ref()).any(|it| it.starts_with(&sysfs)) {
            return Err(load.refusal(&format!(
                "a load replaces the files in sysfs by which {} reaches {name}. Load into a hold \
                 while no container has joined it",
                first.owner
            )));
        }
    }
    Ok(())
}

/// Treats a card whose nodes have changed as one that was plugged in again. Returns what went wrong.
pub(super) fn pass_on(
    allocator: &Allocator,
    reservation: &Reservation<'_>,
    cards: &[usize],
    containers: &dyn Containers,
) -> Option<anyhow::Error> {
    cards.iter().find(|at| renumbers(reservation, **at))?;
    match allocator.follow(Occasion::Refresh, containers) {
        Ok(all) => all.into_iter().find(|it| it.owner.is(&reservation.lease.owner))?.errors.pop(),
        Err(error) => Some(error.into()),
    }
}
