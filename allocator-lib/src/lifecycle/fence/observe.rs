//! Claims that only observe: a monitor opens devices that others hold, and holds none itself.

use crate::lifecycle::discovery;
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::setup::Setup;
use crate::model::{Caller, Claim, Device, Lease, Owner, PoolDevices, Request, list};
use crate::vendor::Pool;

/// The devices of one pool that a request observes.
pub(crate) struct Observed<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) found: PoolDevices,
    pub(crate) devices: Vec<Device>,
}

/// Judges the claims of `request` that observe, and finds their devices: those that they name, or else
/// all of the pool's. The scheduler never sees such a claim.
pub(crate) fn resolve<'a>(
    setup: &'a Setup,
    request: &Request,
    owner: &Owner,
    caller: Option<&Caller>,
) -> Result<Vec<Observed<'a>>, AcquireError> {
    let is_roots_own = is_roots_own(owner, caller);
    let mut observed = Vec::new();
    for claim in request.claims.iter().filter(|claim| claim.observe) {
        match find(setup, request, claim, is_roots_own) {
            Ok(found) => observed.push(found),
            Err(error) if claim.optional => {
                log::info!("going without the optional {claim}: {error}")
            }
            Err(error) => return Err(error),
        }
    }
    Ok(observed)
}

/// The same for the request that `lease` was granted for.
pub(crate) fn of_lease<'a>(
    setup: &'a Setup,
    lease: &Lease,
) -> Result<Vec<Observed<'a>>, AcquireError> {
    let find = |request| resolve(setup, &request, &lease.owner, lease.caller.as_ref());
    request_of(lease).map_or(Ok(Vec::new()), find)
}

/// The devices that `lease` may observe now, if it is a monitor's and that needs no vendor's tool.
pub(crate) fn known<'a>(setup: &'a Setup, lease: &Lease) -> Option<Vec<Observed<'a>>> {
    let mut observed = Vec::new();
    for claim in request_of(lease)?.claims.iter().filter(|claim| claim.observe) {
        match setup.pool(&claim.pool) {
            Some(pool)
                if pool.policy.observe || is_roots_own(&lease.owner, lease.caller.as_ref()) =>
            {
                let found = discovery::known(setup, pool)?;
                let named = claim.ids.iter().filter_map(|id| found.inventory.position(id));
                let named = Vec::from_iter(named);
                observed.push(present(pool, found, (!claim.ids.is_empty()).then_some(named)));
            }
            None if !claim.optional => return None,
            _ => {}
        }
    }
    Some(observed)
}

fn request_of(lease: &Lease) -> Option<Request> {
    lease.request.contains("observe").then(|| lease.request.parse().ok())?
}

fn is_roots_own(owner: &Owner, caller: Option<&Caller>) -> bool {
    owner.is_on_host() && caller.is_some_and(|caller| caller.is_root)
}

fn find<'a>(
    setup: &'a Setup,
    request: &Request,
    claim: &Claim,
    is_roots_own: bool,
) -> Result<Observed<'a>, AcquireError> {
    let name = &claim.pool;
    let refuse =
        |why: String| AcquireError::Impossible(format!("cannot observe \"{name}\": {why}").into());
    let Some(pool) = setup.pool(name) else {
        let names = list(setup.pools.iter().map(|pool| pool.name.as_str()));
        return Err(refuse(format!("there is no such pool. The pools are: {names}")));
    };
    if !pool.policy.observe && !is_roots_own {
        return Err(refuse("the pool doesn't allow it. To do so, set observe = true there".into()));
    }
    if claim.ip.is_some() || claim.shared {
        return Err(refuse("`ip` and `shared` are for holders. Take them out of the claim".into()));
    }
    if request.claims.iter().filter(|other| other.pool == *name).count() > 1 {
        return Err(refuse("the request has another claim on it. Keep one of them".into()));
    }
    let found = discovery::current(setup, pool)?;
    let position = |id: &String| {
        found.inventory.position(id).ok_or_else(|| {
            let ids = list(found.devices().iter().map(|device| device.id.as_str()));
            refuse(format!("it has no device {id:?}. It has: {ids}"))
        })
    };
    let named = claim.ids.iter().map(position).collect::<Result<Vec<_>, _>>()?;
    Ok(present(pool, found, Some(named).filter(|it| !it.is_empty())))
}

/// The devices at the `named` positions, or else all.
fn present(pool: &Pool, found: PoolDevices, named: Option<Vec<usize>>) -> Observed<'_> {
    // One whose nodes are gone must not keep a monitor from the others.
    let is_meant = |(at, device): &(usize, &Device)| {
        named.as_ref().is_none_or(|named| named.contains(at))
            && device.exists()
            && found.numbers[*at].len() == device.nodes.len()
    };
    let devices = found.devices().iter().enumerate().filter(is_meant);
    let devices = devices.map(|(_, device)| device.clone()).collect();
    Observed { pool, found, devices }
}
