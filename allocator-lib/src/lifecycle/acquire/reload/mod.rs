//! Loading again: a holder's own file goes onto cards that it has already.

mod cards;
mod nodes;

use std::fs::File;
use std::sync::Arc;

use super::own_ip;
use super::reservation::Reservation;
use super::work::{self, Failures, Work};
use crate::host::Progress;
use crate::host::clock::uptime;
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::replug::Containers;
use crate::lifecycle::setup::Allocator;
use crate::lifecycle::{ending, release, wake};
use crate::model::{
    Caller, IpId, Lease, LeaseState, LeasedDevice, LeasedIp, Ledger, Process, ReleaseCause,
    printable,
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
    /// lease stays, whatever comes of it, and its `containers` get the nodes that the cards have afterwards.
    pub fn load(
        &self,
        load: &Load,
        containers: &dyn Containers,
    ) -> Result<Vec<LeasedIp>, AcquireError> {
        let setup = self.setup();
        // A holder that has outlived a signal whose waiter has left is active again.
        ending::call_off_unwanted(setup, &store::read(&setup.store)?)?;
        let ledger = store::read(&setup.store)?.ledger;
        let (mut reservation, cards) = cards::find(setup, &ledger, load)?;
        for card in &cards {
            reservation.devices[*card].ip = Some(cards::build_for(&reservation, *card, load)?);
        }
        nodes::check_reach(self, &reservation, &cards, &ledger, load)?;
        let lock = Arc::new(begin(&reservation, &cards, load)?);
        let progress = load.progress.as_ref();
        let (failures, none) =
            work::carry_out(&mut reservation, Work::Load, &cards, &lock, progress);
        // First, since a card that is found with other nodes is taken to have lost its design.
        let unreached = nodes::pass_on(self, &reservation, &cards, containers);
        let recorded = work::record(&mut reservation, Work::Load, &cards, &failures, &none)
            .and_then(|_| finish(&reservation, &cards, &failures));
        work::unlock(&lock, &failures);
        let Some(lease) = recorded?.filter(|lease| !lease.is_releasing()) else {
            release::by_id(setup, &reservation.lease.id, Some(ReleaseCause::Returned))?;
            return Err(load.refusal("the lease ended during the load"));
        };
        if !failures.is_empty() {
            return Err(failure(&reservation, &failures, load));
        }
        if let Some(error) = unreached {
            return Err(AcquireError::Programming(format!(
                "{} is loaded, but the card's nodes have changed: {error:#}. Ask the operator to run \
                 `devlease refresh`",
                load.ip
            )));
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
    work::note_start(reservation, Work::Load, cards, &mut transaction.state.ledger);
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
