//! Acquiring: from a request to a grant.

mod applicant;
mod asking;
pub(super) mod drivers;
mod first_try;
mod joining;
mod limiting;
mod making;
mod own_ip;
mod prepare;
mod programming;
mod reload;
mod reservation;
mod sleep;
mod work;

use std::time::Duration;

use super::error::AcquireError;
use super::people;
use super::setup::Setup;
use crate::model::{EventKind, Grant, Identity, Lease, Owner, OwnerName, Request};
use crate::store::{StoreError, history};
use applicant::Applicant;
pub use asking::{Asking, OnWait};
use programming::Attempts;
pub use reload::Load;

pub(super) fn acquire(
    setup: &Setup,
    owner: &Owner,
    request: &Request,
    asking: &Asking,
) -> Result<Grant, AcquireError> {
    let user = Identity::of(request, asking.caller.as_ref()).user;
    let who = OwnerName::new(owner, &user, &asking.caller);
    let mut waited = Duration::ZERO;
    let outcome = people::admit(setup, request, asking.caller.as_ref()).and_then(|request| {
        let (owner, request) = own_ip::add_to(setup, owner, request, asking)?;
        if let Some(holder) = &request.join {
            return joining::join(setup, &owner, &request, asking, holder);
        }
        let mut applicant = Applicant::new(setup, &owner, &request, asking)?;
        let granted = until_granted(&mut applicant);
        waited = applicant.waited.unwrap_or_default();
        let (lease, grant) = granted?;
        joining::adopt(setup.latest(), &lease, &applicant.on_cards, asking);
        Ok((lease, grant))
    });
    let (store, request) = (&setup.latest().store, request.to_string());
    let waited_seconds = waited.as_secs_f64();
    let event = match &outcome {
        Ok((lease, _)) => EventKind::Granted {
            lease: lease.id.clone(),
            who: OwnerName::new(owner, &lease.user, &lease.caller),
            request,
            devices: lease.device_refs(),
            waited_seconds,
            image: owner.image.clone(),
            program: owner.program.clone(),
            ips: lease.ips(),
        },
        Err(error) => {
            EventKind::Refused { who, request, reason: error.to_string(), waited_seconds }
        }
    };
    match outcome {
        // A later release's store is left as it is, with its history.
        Err(AcquireError::Store(StoreError::Newer { .. })) => history::log(&event),
        _ => history::record(store, event),
    }
    outcome.map(|(_, grant)| grant)
}

/// Dropped before `keep`, an applicant leaves the queue and gives its devices back.
fn until_granted(applicant: &mut Applicant<'_>) -> Result<(Lease, Grant), AcquireError> {
    let mut attempts = Attempts::default();
    loop {
        match attempt(applicant, &mut attempts) {
            Ok(Some(granted)) => return Ok(granted),
            Ok(None) => {}
            Err(AcquireError::Store(error)) if error.is_full() && applicant.await_space() => {}
            Err(error) => return Err(attempts.explain(error, applicant.request)),
        }
    }
}

/// There is no grant yet if cards have failed, and others are to be tried.
fn attempt(
    applicant: &mut Applicant<'_>,
    attempts: &mut Attempts,
) -> Result<Option<(Lease, Grant)>, AcquireError> {
    let mut reservation = applicant.reserve(&attempts.failed)?;
    let mut failures = making::make(&mut reservation)?;
    if failures.is_empty() {
        failures = programming::program(&mut reservation, applicant.asking.progress.as_ref())?;
    }
    if !failures.is_empty() {
        return attempts.note(&reservation, failures).map(|()| None);
    }
    let grant = prepare::prepare(&mut reservation, applicant.asking)?;
    applicant.keep();
    Ok(Some((reservation.lease, grant)))
}
