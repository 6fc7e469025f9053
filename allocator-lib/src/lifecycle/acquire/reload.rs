//! Loading again: a holder's own file goes onto cards that it has already.

use std::fs::File;
use std::sync::Arc;

use super::programming::{self, Failures, Work};
use super::reservation::{Reservation, Reserved};
use super::{joining, own_ip};
use crate::host::clock::uptime;
use crate::host::{Liveness, Progress};
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::setup::{Allocator, Setup};
use crate::lifecycle::{ending, insider, liveness, release, resolve, wake};
use crate::model::{
    Account, Allowed, Caller, Ip, IpId, Lease, LeaseState, LeasedDevice, LeasedIp, Ledger,
    OwnerKind, Process, ReleaseCause, list, printable,
};
use crate::store::{self, StoreError, Transaction, lease_file, records};

/// What somebody wants loaded.
pub struct Load {
    /// The file's name in the allocator's catalogue.
    pub ip: IpId,
    /// The cards, by any of their names. With none, all that the lease has.
    pub devices: Vec<String>,
    /// The process that asks.
    pub process: Process,
    /// Its user, unless it is in a container, where ids mean nothing.
    pub caller: Option<Caller>,
    /// Is told how the load goes.
    pub progress: Option<Progress>,
}

impl Allocator {
    /// Loads a file onto cards of the lease that the asker runs inside, or else of its user's hold. The
    /// lease stays, whatever comes of it.
    pub fn load(&self, load: &Load) -> Result<Vec<LeasedIp>, AcquireError> {
        let setup = self.setup();
        // A holder that has outlived a signal whose waiter has left is active again.
        ending::call_off_unwanted(setup, &store::read(&setup.store)?)?;
        let ledger = store::read(&setup.store)?.ledger;
        let (mut reservation, cards) = find_cards(setup, &ledger, load)?;
        for card in &cards {
            reservation.devices[*card].ip = Some(build_for(&reservation, *card, load)?);
        }
        let lock = Arc::new(begin(&reservation, &cards, load)?);
        let progress = load.progress.as_ref();
        let (failures, none) =
            programming::carry_out(&mut reservation, Work::Load, &cards, &lock, progress);
        let recorded = programming::record(&mut reservation, Work::Load, &cards, &failures, &none)
            .and_then(|_| finish(&reservation, &cards, &failures));
        programming::unlock(&lock, &failures);
        let Some(lease) = recorded?.filter(|lease| !lease.is_releasing()) else {
            release::by_id(setup, &reservation.lease.id, Some(ReleaseCause::Returned))?;
            return Err(load.refusal("the lease ended during the load"));
        };
        if !failures.is_empty() {
            return Err(failure(&reservation, &failures, load));
        }
        let is_loaded =
            |it: &LeasedIp| cards.iter().any(|at| reservation.devices[*at].name() == it.device);
        Ok(lease.ips().into_iter().filter(is_loaded).collect())
    }
}

impl Load {
    fn refusal(&self, why: &str) -> AcquireError {
        own_ip::refusal(&self.ip, why)
    }
}

/// The lease that is meant, and the positions in it of the cards.
fn find_cards<'a>(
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
    let mut found = Vec::new();
    for lease in &leases {
        let (pools, devices) = joining::devices_of(setup, lease)?;
        let reservation = Reservation::inside(setup, lease, (*lease).clone(), pools, devices);
        found.extend(named_cards(&reservation, &load.devices).map(|cards| (reservation, cards)));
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
fn build_for(reservation: &Reservation<'_>, at: usize, load: &Load) -> Result<Ip, AcquireError> {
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

/// Returns the work lock. Whoever ends the lease marks it first, and then waits for that lock.
fn begin(
    reservation: &Reservation<'_>,
    cards: &[usize],
    load: &Load,
) -> Result<File, AcquireError> {
    let (store, id) = (&reservation.setup.store, &reservation.lease.id);
    let mut transaction = store::lock(store)?;
    if let Some(why) = too_late(reservation, cards, &transaction.state.ledger) {
        return Err(load.refusal(why));
    }
    let busy = || load.refusal("another load is under way in this lease. Try again after it");
    let lock = records::work_lock(store, id)?.ok_or_else(busy)?;
    programming::note_start(reservation, Work::Load, cards, &mut transaction.state.ledger);
    publish(reservation, transaction, cards, |_, card| {
        (card.ip, card.sha256, card.digest) = (None, None, None)
    })?;
    Ok(lock)
}

/// Why no load may begin, if none may. A waiter's patience can end before a load does, and so can the
/// next one's. So only one load of a lease can ever hold a signal up.
fn too_late(
    reservation: &Reservation<'_>,
    cards: &[usize],
    ledger: &Ledger,
) -> Option<&'static str> {
    let id = &reservation.lease.id;
    let is_ending = ledger.with_joiners(id).any(|part| part.state() == LeaseState::Ending);
    let limits = cards.iter().map(|at| reservation.devices[*at].pool.policy.program_timeout);
    let over = uptime().saturating_add(limits.max().unwrap_or_default());
    match ledger.lease(id).filter(|it| it.state() == LeaseState::Active && !is_ending) {
        None => Some("the lease is being ended, or is not ready yet"),
        Some(lease) if lease.ending.as_ref().is_some_and(|it| it.signal_at < over) => {
            Some("somebody is waiting, and your time would be up before a load is sure to be over")
        }
        Some(lease) if lease.reported.has_delayed => {
            Some("an earlier load has held up a waiter. Use `devlease extend`, or take a new lease")
        }
        Some(_) => None,
    }
}

/// Returns the lease as it is afterwards.
fn finish(
    reservation: &Reservation<'_>,
    cards: &[usize],
    failures: &Failures,
) -> Result<Option<Lease>, StoreError> {
    publish(reservation, store::lock(&reservation.setup.store)?, cards, |at, card| {
        let ip = reservation.devices[at].ip.as_ref().filter(|_| !failures.contains_key(&at));
        (card.ip, card.sha256) = ip.map(|ip| (ip.id.clone(), ip.sha256.clone())).unzip();
    })
}

/// Changes the lease's `cards` in the ledger, in its record, and for its holder and its joiners.
fn publish(
    reservation: &Reservation<'_>,
    mut transaction: Transaction<'_>,
    cards: &[usize],
    change: impl Fn(usize, &mut LeasedDevice),
) -> Result<Option<Lease>, StoreError> {
    let (setup, ledger) = (reservation.setup, &mut transaction.state.ledger);
    let Some(lease) = ledger.lease_mut(&reservation.lease.id) else { return Ok(None) };
    cards.iter().for_each(|at| change(*at, &mut lease.devices[*at]));
    let lease = lease.clone();
    records::write(&setup.store, &lease)?;
    for part in ledger.with_joiners(&lease.id) {
        match lease_file::set_ips(&setup.store.lease_dir(&part.id), &lease.devices) {
            // A process that was on the card before its lease has no such file.
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                log::warn!("the lease.json of {} is out of date: {error}", part.owner);
            }
            _ => {}
        }
    }
    wake::commit_lease(setup, transaction, &lease).map(|()| Some(lease))
}

fn failure(reservation: &Reservation<'_>, failures: &Failures, load: &Load) -> AcquireError {
    let lines = failures.iter().map(|(at, error)| {
        format!("\n  {}: {}", reservation.devices[*at].name(), printable(&format!("{error:#}")))
    });
    AcquireError::Programming(format!(
        "cannot load {}:{}\nThe lease goes on. What such a card holds is unknown until a load succeeds.",
        load.ip,
        lines.collect::<String>()
    ))
}
