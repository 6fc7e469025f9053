//! Who may ask for what: a pool's users and groups, high priority, and a card that one is already on.

use std::borrow::Cow;

use super::error::AcquireError;
use super::setup::Setup;
use crate::model::{
    Account, Caller, Claim, DeviceRef, Identity, People, PoolDevices, Priority, Process, Request,
    Waiter,
};

/// The request, less the optional claims on pools that are closed to whoever makes it.
pub(super) fn admit<'r>(
    setup: &Setup,
    request: &'r Request,
    caller: Option<&Caller>,
) -> Result<Cow<'r, Request>, AcquireError> {
    let account = || Identity::of(request, caller).account;
    let admits = |people: &People| is_among(people, &account(), caller);
    let refuse = |what: String, keys: &str, advice: &str| {
        let (who, how) = match (account(), caller) {
            (Account::Named(name), _) => (format!("user {name:?}"), "Ask the operator"),
            (_, Some(caller)) => (format!("user {:?}", caller.name), "Ask the operator"),
            (_, None) => ("a container with no verified user".into(), advice),
        };
        AcquireError::Impossible(format!("{what} is not open to {who} ({keys}). {how}").into())
    };
    if request.terms.priority == Some(Priority::High) && !admits(&setup.policy.high_priority) {
        let keys = "high_priority_users and high_priority_groups";
        return Err(refuse("priority=high".into(), keys, "Leave it out"));
    }
    let is_closed = |claim: &Claim| {
        let people = setup.pool(&claim.pool).and_then(|pool| pool.policy.people.as_ref());
        (request.join.is_none() || claim.observe) && people.is_some_and(|people| !admits(people))
    };
    let mut request = Cow::Borrowed(request);
    while let Some(position) = request.claims.iter().position(is_closed) {
        let claim = request.to_mut().claims.remove(position);
        if !claim.optional {
            let advice = "Take the devices with `devlease hold`, and start it with join=HOLDER";
            return Err(refuse(format!("pool \"{}\"", claim.pool), "users and groups", advice));
        }
    }
    Ok(request)
}

/// Whether `people` admit whoever asks.
pub(super) fn is_among(people: &People, account: &Account, caller: Option<&Caller>) -> bool {
    match (account, caller) {
        (Account::Named(name), _) => people.has_user(name),
        (_, Some(caller)) => caller.is_root || people.has(caller),
        (_, None) => people.has_user("root"),
    }
}

/// Makes those cards of `pool` look free that the waiter names, and on which its user alone is working
/// without a lease. Returns those processes.
pub(super) fn overlook_own(pool: &mut PoolDevices, waiter: &Waiter) -> Vec<(DeviceRef, Process)> {
    // Root's processes may be anybody's containers.
    let Some(caller) = waiter.caller.as_ref().filter(|it| it.uid != 0) else { return Vec::new() };
    let claims = waiter.claims.iter().map(|it| &it.claim).filter(|claim| claim.pool == pool.name);
    let named: Vec<_> =
        claims.flat_map(|claim| &claim.ids).filter_map(|id| pool.inventory.position(id)).collect();
    let mut own = Vec::new();
    for (position, condition) in &mut pool.conditions {
        let Some(pids) = condition.pids.as_mut().filter(|_| named.contains(position)) else {
            continue;
        };
        let theirs =
            pids.iter().map(|pid| Process::with_pid(*pid).ok().filter(|it| caller.owns(it)));
        if let Some(processes) = theirs.collect::<Option<Vec<_>>>() {
            let device = DeviceRef { pool: pool.name.clone(), id: condition.id.clone() };
            own.extend(processes.into_iter().map(|process| (device.clone(), process)));
            pids.clear();
        }
    }
    own
}
