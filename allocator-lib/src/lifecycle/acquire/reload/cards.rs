//! Which cards a load is meant for, and whether the file may go there.

use super::Load;
use crate::host::Liveness;
use crate::lifecycle::acquire::reservation::{Reservation, Reserved};
use crate::lifecycle::acquire::{joining, own_ip};
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::setup::Setup;
use crate::lifecycle::{insider, liveness, resolve};
use crate::model::{Account, Allowed, Ip, Lease, Ledger, OwnerKind, list, printable};

/// The lease that is meant, and the positions in it of the cards.
pub(super) fn find<'a>(
    setup: &'a Setup,
    ledger: &Ledger,
    load: &Load,
) -> Result<(Reservation<'a>, Vec<usize>), AcquireError> {
    let mut leases = insider::leases_of(setup, ledger, load.process, load.caller.as_ref());
    let is_outside = leases.is_empty();
    if let Some(caller) = load.caller.as_ref().filter(|_| is_outside) {
        leases.extend(ledger.leases.iter().filter(|it| {
            (it.owner.kind, &it.account) == (OwnerKind::Hold, &Account::Uid(caller.uid))
                && liveness::of_lease(setup, it).0 == Liveness::Alive
        }));
    }
    let (mut found, mut trouble) = (Vec::new(), None);
    for lease in &leases {
        let is_its_pool = |name: &String| {
            lease.devices.iter().any(|it| it.pool.as_str().eq_ignore_ascii_case(name.trim()))
        };
        let (pools, devices) = match joining::devices_of(setup, lease) {
            // The cards that are named may well be another lease's.
            Err(error) if !load.devices.is_empty() && !load.devices.iter().any(is_its_pool) => {
                trouble.get_or_insert(error);
                continue;
            }
            devices => devices?,
        };
        let reservation = Reservation::inside(setup, lease, (*lease).clone(), pools, devices);
        found.extend(named_cards(&reservation, &load.devices).map(|cards| (reservation, cards)));
    }
    if let Some(error) = trouble.filter(|_| found.is_empty()) {
        return Err(error);
    }
    let held = |leases: &[&Lease]| {
        let names: Vec<_> =
            leases.iter().flat_map(|it| it.device_refs()).map(|it| it.to_string()).collect();
        list(names.iter().map(String::as_str))
    };
    Err(load.refusal(&match found.len() {
        2.. if is_outside => {
            format!("you have several holds. Name the card, out of {}", held(&leases))
        }
        1.. => return Ok(found.swap_remove(0)),
        0 if leases.is_empty() => "this runs in no lease, and you have no hold. Get a card with \
            `devlease run REQUEST --ip FILE -- COMMAND`, or with `devlease hold`"
            .into(),
        0 if load.devices.is_empty() => {
            format!("none of your devices can be programmed: {}", held(&leases))
        }
        0 => format!(
            "no lease of yours has the FPGA {}. You have {}",
            printable(&load.devices.join(" and ")),
            held(&leases)
        ),
    }))
}

/// The lease's cards that have these `names`, unless one is missing or there are none.
fn named_cards(reservation: &Reservation<'_>, names: &[String]) -> Option<Vec<usize>> {
    let answers = |Reserved { pool, pick, .. }: &Reserved<'_>, name: &str| {
        let (inventory, name) = (&reservation.pools[pick.pool].inventory, name.trim());
        let in_pool = name
            .split_once(':')
            .filter(|(first, _)| first.eq_ignore_ascii_case(pool.name.as_str()));
        name.eq_ignore_ascii_case(pool.name.as_str())
            || inventory.position(in_pool.map_or(name, |(_, id)| id)) == Some(pick.device)
    };
    let all = reservation.devices.iter().enumerate();
    let cards: Vec<_> = all
        .filter(|(_, card)| reservation.pools[card.pick.pool].capabilities.programs)
        .filter(|(_, card)| names.is_empty() || names.iter().any(|name| answers(card, name)))
        .collect();
    let has_all = names.iter().all(|name| cards.iter().any(|(_, card)| answers(card, name)));
    (has_all && !cards.is_empty()).then(|| cards.iter().map(|(at, _)| *at).collect())
}

/// The file as a build for the card at this position, if it may be loaded there.
pub(super) fn build_for(
    reservation: &Reservation<'_>,
    at: usize,
    load: &Load,
) -> Result<Ip, AcquireError> {
    let (lease, card) = (&reservation.lease, &reservation.devices[at]);
    let (pool, name) = (card.pool, card.name());
    if pool.policy.own_ip == Allowed::Nobody || !lease.loads_in.contains(&pool.name) {
        return Err(load.refusal(&own_ip::not_allowed(pool)));
    } else if lease.devices[at].shared {
        return Err(
            load.refusal(&format!("{name} is shared with others. Lease it without `shared`"))
        );
    }
    let found = &reservation.pools[card.pick.pool];
    let builds = resolve::look_up(reservation.setup, pool, found, &load.ip, false);
    let ip = builds
        .map_err(|error| load.refusal(&format!("{error:#}")))?
        .into_iter()
        .find(|it| it.is_own);
    let ip =
        ip.ok_or_else(|| load.refusal("the vendor has an IP of that name. Rename the file"))?;
    let unfit = |why| load.refusal(&format!("it does not fit {name}: {why}"));
    pool.vendor.fits(&card.device, &ip).map_err(unfit).map(|()| ip)
}
