//! Joining: an owner runs inside another's lease, and takes nothing new.
//!
//! The joiner has a lease of its own with no devices, so that every way in can treat it as any other.
//! The lease that it joins lasts for as long as any joiner does.

use std::collections::BTreeMap;

use super::asking::Asking;
use super::prepare;
use super::reservation::{Reservation, Reserved};
use crate::host::{Liveness, clock};
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::setup::Setup;
use crate::lifecycle::{discovery, ending, fence, liveness, release, wake};
use crate::model::{
    Account, Caller, Claim, Count, Design, DeviceId, DeviceRef, Grant, Identity, Lease, LeaseId,
    LeaseState, Ledger, LifeSigns, Owner, OwnerKind, PoolDevices, Process, Request, answers_to,
    list, printable,
};
use crate::schedule::Pick;
use crate::store::{self, StoreError, records};

pub(super) fn join(
    setup: &Setup,
    owner: &Owner,
    request: &Request,
    asking: &Asking,
    holder: &str,
) -> Result<(Lease, Grant), AcquireError> {
    let refuse =
        |why: String| AcquireError::Impossible(format!("cannot join {holder:?}: {why}").into());
    // A holder that has outlived a signal whose waiter has left is active again.
    ending::call_off_unwanted(setup, &store::read(&setup.store)?)?;
    let ledger = store::read(&setup.store)?.ledger;
    let joined = find(setup, &ledger, holder, request, asking.caller.as_ref()).map_err(refuse)?;
    let (pools, devices) = devices_of(setup, joined)?;
    if let Some(claim) = request.claims.iter().find(|claim| !covers(joined, claim, &pools)) {
        return Err(refuse(format!("it doesn't hold `{claim}`, and joining takes nothing new")));
    }
    let lease = enter(setup, joined, owner, request, asking)?
        .ok_or_else(|| refuse("its lease has just ended".into()))?;
    let mut reservation = Reservation::inside(setup, joined, lease, pools, devices);
    match prepare::prepare(&mut reservation, asking) {
        Ok(grant) => Ok((reservation.lease, grant)),
        Err(error) => {
            Err(release::give_up(setup, &reservation.lease.id).map_or_else(Into::into, |_| error))
        }
    }
}

/// Makes joiners of the processes that were on the devices of `lease` before it was granted, so that they
/// can open them again.
pub(super) fn adopt(setup: &Setup, lease: &Lease, found: &[(DeviceRef, Process)], asking: &Asking) {
    let ours = found.iter().filter(|(device, _)| lease.holds(&device.pool, &device.id));
    let processes: BTreeMap<_, _> = ours.map(|(_, process)| (process.pid(), *process)).collect();
    let request = Request { join: Some(lease.owner.id.clone()), ..Request::default() };
    for (pid, process) in processes {
        let owner = Owner::new(OwnerKind::Process, format!("pid-{pid}"), LifeSigns::of(process));
        let joiner = enter(setup, lease, &owner, &request, asking).map_err(anyhow::Error::from);
        let outcome =
            joiner.and_then(|it| it.map_or(Ok(()), |it| fence::adopt(setup, &it.id, process)));
        if let Err(error) = outcome {
            log::warn!("process {pid} stays outside the lease of {}: {error}", lease.owner);
        }
    }
}

/// Records that `owner` runs inside `joined`, unless that is no longer active.
fn enter(
    setup: &Setup,
    joined: &Lease,
    owner: &Owner,
    request: &Request,
    asking: &Asking,
) -> Result<Option<Lease>, StoreError> {
    let id = LeaseId::random().map_err(StoreError::at(&setup.store.root))?;
    let mut lease =
        Lease::reserve(id, owner.clone(), request.to_string(), Vec::new(), clock::both());
    (lease.user, lease.account) = (joined.user.clone(), joined.account.clone());
    (lease.joins, lease.caller) = (Some(joined.id.clone()), asking.caller.clone());
    lease.terms.signal = request.terms.signal.or(joined.terms.signal);
    lease.make_ready(asking.is_pending);

    let mut transaction = store::lock(&setup.store)?;
    let ledger = &mut transaction.state.ledger;
    if ledger.lease(&joined.id).is_none_or(|it| it.state() != LeaseState::Active) {
        return Ok(None);
    }
    for device in joined.devices.iter().filter(|_| owner.is_on_host() || owner.unconfined) {
        let card = ledger.cards.get_mut(&device.pool).and_then(|cards| cards.get_mut(&device.id));
        card.into_iter().for_each(|card| card.design.lend(device.ip.is_some()));
    }
    ledger.add(lease.clone());
    transaction.save_ledger()?;
    records::write(&setup.store, &lease)?;
    wake::concerned(setup, &transaction.unlock());
    Ok(Some(lease))
}

/// The lease that `holder` names, among those that are open to whoever asks. The asker's own come first.
fn find<'a>(
    setup: &Setup,
    ledger: &'a Ledger,
    holder: &str,
    request: &Request,
    caller: Option<&Caller>,
) -> Result<&'a Lease, String> {
    let is_named = |it: &&Lease| answers_to(&it.owner.id, it.owner.name.as_deref(), holder);
    let outermost = |it: &'a Lease| it.joins.as_ref().map_or(Some(it), |id| ledger.lease(id));
    let is_live =
        |it: &&Lease| !it.is_releasing() && liveness::of_lease(setup, it).0 != Liveness::Dead;
    let named = ledger.leases.iter().filter(is_named).filter(is_live);
    let mut found: Vec<_> = named.filter_map(outermost).collect();
    found.sort_by_key(|lease| &lease.id);
    found.dedup_by_key(|lease| &lease.id);

    let account = Identity::of(request, caller).account;
    // Whoever drives root's engine can do anything, and can't be named.
    let is_root = match account {
        Account::Named(_) => false,
        _ => caller.is_none_or(|caller| caller.is_root),
    };
    let has_own = account != Account::Shared && found.iter().any(|it| it.account == account);
    let (open, others): (Vec<_>, Vec<_>) =
        found.into_iter().partition(|it| it.account == account || (is_root && !has_own));
    match (&open[..], others.first()) {
        ([], None) => {
            Err("there is no such holder. `devlease status` shows the names and ids".into())
        }
        ([], Some(other)) => Err(format!(
            "that lease is not yours, but {}",
            other.user.as_deref().map_or("a container's".into(), |user| printable(user) + "'s")
        )),
        ([lease], _) if lease.owner.kind == OwnerKind::Kubernetes => {
            Err("it is a Kubernetes claim, which only its pods can use".into())
        }
        ([lease], _) if lease.state() != LeaseState::Active || lease.owner.is_maintenance() => {
            Err("its lease is not active: it is being made ready, or ended".into())
        }
        ([lease], _) => Ok(lease),
        (several, _) => {
            let names: Vec<_> = several.iter().map(|lease| lease.owner.to_string()).collect();
            Err(format!(
                "it could be any of {}. Name one by its id",
                list(names.iter().map(String::as_str))
            ))
        }
    }
}

/// The devices of `lease`, as their vendors know them now.
pub(super) fn devices_of<'a>(
    setup: &'a Setup,
    lease: &Lease,
) -> Result<(Vec<PoolDevices>, Vec<Reserved<'a>>), AcquireError> {
    let (mut pools, mut devices) = (Vec::<PoolDevices>::new(), Vec::new());
    for leased in &lease.devices {
        let gone =
            || AcquireError::Impossible(format!("{} is no longer found", leased.device()).into());
        let pool = setup.pool(&leased.pool).ok_or_else(gone)?;
        let at = pools.iter().position(|it| it.name == pool.name).unwrap_or(pools.len());
        if at == pools.len() {
            pools.push(discovery::current(setup, pool)?);
        }
        let all = pools[at].devices();
        let device = all.iter().position(|it| it.id == leased.id).ok_or_else(gone)?;
        let pick = Pick {
            claim: 0,
            pool: at,
            device,
            build: None,
            is_joined: true,
            needs_clearing: false,
            needs_load: false,
        };
        let device = all[device].clone();
        devices.push(Reserved { pool, pick, device, ip: None, design: Design::Unknown });
    }
    Ok((pools, devices))
}

/// Whether `lease` has what `claim` asks for. An engine's `--gpus` or `--device` adds such a claim.
fn covers(lease: &Lease, claim: &Claim, pools: &[PoolDevices]) -> bool {
    let Some(pool) = pools.iter().find(|it| it.name == claim.pool) else { return claim.optional };
    let is_named = |id: &DeviceId| {
        let mut named = claim.ids.iter().filter_map(|name| pool.inventory.position(name));
        claim.ids.is_empty() || named.any(|position| pool.devices()[position].id == *id)
    };
    let held = lease.in_pool(&claim.pool).filter(|it| claim.ip.is_none() || claim.ip == it.ip);
    let held = held.filter(|it| is_named(&it.id)).count();
    match claim.count {
        Count::Exactly(count) => held >= count,
        Count::All => held > 0,
    }
}
