//! Programming: clears each reserved device of another user's data, and makes it hold its IP.

use anyhow::anyhow;

use super::reservation::{Reservation, Reserved};
use super::work::{Failures, Work, any_stuck, work_on};
use crate::host::Progress;
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::parallel::side_by_side;
use crate::lifecycle::resolve;
use crate::model::{Design, DeviceRef, Ip, Reprogram, Request, printable};
use crate::store;

/// The rounds of failures after which a request is given no further card.
const ROUNDS: usize = 3;

const NOTHING_TO_LOAD: &str = "it may have another user's data, which only a load wipes. Name an \
    IP, or load one with `devlease program`, or set `blank` in the pool if its vendor has that. \
    `reset = false` passes it on as it is";

/// The cards that have failed a request so far.
#[derive(Default)]
pub(super) struct Attempts {
    pub(super) failed: Vec<DeviceRef>,
    rounds: usize,
    report: String,
    is_of_making: bool,
}

impl Attempts {
    /// Notes a round's failures. It is an error if no other card may be tried.
    pub(super) fn note(
        &mut self,
        reservation: &Reservation<'_>,
        failures: Failures,
    ) -> Result<(), AcquireError> {
        self.rounds += 1;
        let devices = &reservation.devices;
        for (index, error) in &failures {
            let (device, error) = (&devices[*index], printable(&format!("{error:#}")));
            let ip = device.ip.as_ref().map(|ip| format!(" with {}", ip.id)).unwrap_or_default();
            self.report += &format!("\n  {}{ip}: {error}", device.name());
            self.failed.push(device.name());
            self.is_of_making = device.device.is_on_demand();
            // All that is left then is to drop an optional claim, or to start unprogrammed.
            let others = reservation.pools[device.pick.pool]
                .devices()
                .iter()
                .filter(|_| self.rounds >= ROUNDS);
            let others = others.map(|other| DeviceRef { id: other.id.clone(), ..device.name() });
            self.failed.extend(others.filter(|other| devices.iter().all(|it| it.name() != *other)));
        }
        if any_stuck(&failures) { Err(self.failure(&reservation.lease.request)) } else { Ok(()) }
    }

    /// A shortage that failed cards have caused is reported as their failure.
    pub(super) fn explain(&self, error: AcquireError, request: &Request) -> AcquireError {
        match error {
            AcquireError::Busy(_) | AcquireError::Impossible(_) if self.rounds > 0 => {
                self.failure(&request.to_string())
            }
            error => error,
        }
    }

    fn failure(&self, request: &str) -> AcquireError {
        if self.is_of_making {
            let (request, report) = (printable(request), &self.report);
            let text =
                format!("cannot make the devices for `{request}`, so nothing was leased:{report}");
            return AcquireError::Programming(text);
        }
        AcquireError::Programming(format!(
            "cannot program the cards for `{}`, so nothing was leased:{}\n\
             Check the file with `devlease ip inspect`, and the cards with `devlease doctor`.",
            printable(request),
            self.report
        ))
    }
}

pub(super) fn program(
    reservation: &mut Reservation<'_>,
    progress: Option<&Progress>,
) -> Result<Failures, AcquireError> {
    let all = 0..reservation.devices.len();
    let (mut failures, reloaded) = clear(reservation, progress)?;
    if !failures.is_empty() {
        // Their designs would be forgotten otherwise.
        failures.extend(work_on(reservation, Work::Load, &reloaded, progress)?.0);
        return Ok(failures);
    }
    let with_ip: Vec<usize> = all.filter(|it| reservation.devices[*it].ip.is_some()).collect();
    let holds = side_by_side(&with_ip, |it| holds_its_ip(reservation, &reservation.devices[*it]));
    let lacking =
        with_ip.into_iter().zip(holds).filter(|(_, holds)| !holds).map(|(index, _)| index);
    let (joined, loads): (Vec<usize>, Vec<usize>) =
        lacking.partition(|index| reservation.devices[*index].pick.is_joined);
    for index in joined {
        failures.insert(index, anyhow!("it no longer holds this IP, and others are using it"));
    }
    failures.extend(work_on(reservation, Work::Load, &loads, progress)?.0);
    // The holder has not asked for these, and may well load its own.
    reloaded.into_iter().for_each(|index| reservation.devices[index].ip = None);
    Ok(failures)
}

/// Clears the devices that need it. Also returns those that it has given an IP, because only a
/// load finishes their clearing and the request names none.
fn clear(
    reservation: &mut Reservation<'_>,
    progress: Option<&Progress>,
) -> Result<(Failures, Vec<usize>), AcquireError> {
    let devices = &reservation.devices;
    let last = Vec::from_iter(devices.iter().map(|it| it.design.last_loaded()?.id.clone()));
    let unclean = Vec::from_iter((0..devices.len()).filter(|it| devices[*it].pick.needs_clearing));
    let (mut failures, unfinished) = work_on(reservation, Work::Clear, &unclean, progress)?;
    let mut reloaded = Vec::new();
    for (index, former) in unfinished {
        let reserved = &mut reservation.devices[index];
        if reserved.ip.is_some() || failures.contains_key(&index) {
            continue;
        }
        let (pool, found) = (reserved.pool, &reservation.pools[reserved.pick.pool]);
        let ledger = store::read(&reservation.setup.store)?.ledger;
        let is_wiped = former.is_some();
        let brought =
            ledger.card(&pool.name, &reserved.device.id).and_then(|it| it.brought.clone());
        let id = brought.map_or_else(|| former.or_else(|| last[index].clone()), |it| it.replaced);
        let builds = id.map(|id| resolve::look_up(reservation.setup, pool, found, &id, false));
        let fits = |ip: &&Ip| pool.vendor.fits(&reserved.device, ip).is_ok();
        reserved.ip = builds.iter().flatten().flatten().find(fits).cloned();
        match (&reserved.ip, builds) {
            (Some(_), _) => reloaded.push(index),
            // What the vendor would put back is the last user's own, or one that the host refuses.
            (None, _) if is_wiped => {}
            (None, Some(Err(why))) => {
                failures.insert(index, anyhow!("{NOTHING_TO_LOAD}. As for its last IP: {why:#}"));
            }
            (None, _) => _ = failures.insert(index, anyhow!(NOTHING_TO_LOAD)),
        }
    }
    Ok((failures, reloaded))
}

fn holds_its_ip(reservation: &Reservation<'_>, reserved: &Reserved<'_>) -> bool {
    let Reserved { pool, pick, device, ip: Some(ip), design } = reserved else { return true };
    let rule = pool.policy.reprogram;
    if *design == Design::Changing || (rule == Reprogram::Always && !pick.is_joined) {
        return false;
    }
    // An engineer's builds share one identity, so the card's word alone says nothing of this one.
    if ip.is_own && !pick.is_joined && !design.last_loaded().is_some_and(|it| it.is(ip)) {
        return false;
    }
    let (call, asked) =
        (reservation.setup.call(&reservation.pools[pick.pool]), (device.clone(), ip.clone()));
    let answers = pool.look(call, move |vendor, call| {
        Ok((vendor.holds(call, &asked.0, &asked.1)?, vendor.vouches(call, &asked.0)))
    });
    let Ok((answer, vouches)) = answers else { return false };
    if pick.is_joined {
        // Its other sharers have asked for the same build, and a load would break them.
        return answer != Some(false);
    }
    let mut design = design.clone();
    if !vouches {
        design.lend(true);
    }
    design.holds(&ip.into(), device, answer, rule)
}
