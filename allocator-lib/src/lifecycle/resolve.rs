//! Resolving: judges a request by host policy, and finds its pools' devices and its IP.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::error::AcquireError;
use super::facts::Facts;
use super::fence::observe;
use super::setup::Setup;
use super::{discovery, overlap, seen};
use crate::host::clock;
use crate::model::{
    Build, Caller, Claim, Count, Identity, Ip, IpId, LATER_OPTIONS, LeaseId, OPTIONS, Owner,
    PoolDevices, PoolName, Request, Reset, ResolvedClaim, Unsaid, Waiter, list, nearest, spell,
};
use crate::store::{StoreError, Taken, marks};
use crate::vendor::Pool;

/// A request as it arrives, with its claims yet to be resolved.
pub(super) fn arrive(
    setup: &Setup,
    owner: &Owner,
    request: &Request,
    caller: Option<&Caller>,
) -> Result<Waiter, StoreError> {
    let ((since, began), policy) = (clock::both(), &setup.policy);
    let Identity { user, account } = Identity::of(request, caller);
    Ok(Waiter {
        id: LeaseId::random().map_err(StoreError::at(&setup.store.root))?,
        owner: owner.clone(),
        user,
        account,
        terms: request.terms.clone(),
        unsaid: Unsaid { wait: request.wait.is_none(), time: request.terms.time.is_none() },
        caller: caller.cloned(),
        request: request.to_string(),
        claims: Vec::new(),
        numa: request.numa.unwrap_or(policy.numa),
        limits: request.limits.clone(),
        since,
        began,
        wait: policy.wait_of(request),
        settle: policy.settle_of(request),
        process: None,
        cancelled: false,
        format_1: None,
    })
}

/// What resolving may do, and what it can fall back on.
#[derive(Clone, Copy, Default)]
pub(super) struct Means<'a> {
    /// Whether IP is only previewed, and not downloaded.
    pub(super) is_preview: bool,
    /// What a request that is already queued found at its last look.
    pub(super) earlier: &'a [PoolDevices],
    /// Devices that need not be looked at.
    pub(super) taken: &'a [Arc<Taken>],
}

/// Gives `waiter` the claims of `request`, less the optional ones that this host can't serve.
pub(super) fn resolve<'a>(
    setup: &'a Setup,
    waiter: &mut Waiter,
    request: &Request,
    means: Means<'_>,
) -> Result<Facts<'a>, AcquireError> {
    let mut facts = Facts::new(setup);
    waiter.claims.clear();
    observe::resolve(setup, request, &waiter.owner, waiter.caller.as_ref())?;
    for claim in request.claims.iter().filter(|claim| !claim.observe) {
        match resolve_claim(&mut facts, &waiter.owner, claim, means) {
            Ok(resolved) => waiter.claims.push(resolved),
            Err(error @ (AcquireError::Impossible(_) | AcquireError::Vendor(_)))
                if claim.optional =>
            {
                log::info!("going without the optional {claim}: {error}");
            }
            Err(error) => return Err(error),
        }
    }
    waiter.terms.time = time(&facts, waiter, request)?;
    if waiter.binds() {
        facts.add_numa_nodes();
    }
    Ok(facts)
}

/// The time of a lease: its request's, or else the shortest default or limit of its pools.
fn time(
    facts: &Facts<'_>,
    waiter: &Waiter,
    request: &Request,
) -> Result<Option<Duration>, AcquireError> {
    let held = |pool: &&PoolDevices| waiter.claims.iter().any(|it| it.claim.pool == pool.name);
    let pools = || facts.pools.iter().filter(held).filter(|_| !waiter.owner.is_maintenance());
    let strictest = pools().filter_map(|pool| Some((pool.policy.max_time?, &pool.name))).min();
    match (request.terms.time, strictest) {
        (Some(time), Some((limit, pool))) if time > limit => {
            let (time, limit) = (spell(time), spell(limit));
            Err(AcquireError::Impossible(
                format!(
                    "cannot lease from pool \"{pool}\" for {time}: the longest time there is {limit} \
                     (max_time). Ask for at most for={limit}"
                )
                .into(),
            ))
        }
        (Some(time), _) => Ok(Some(time)),
        (None, _) => {
            let defaults = pools().filter_map(|pool| pool.policy.default_time);
            Ok(defaults.chain(strictest.map(|(limit, _)| limit)).min())
        }
    }
}

fn resolve_claim(
    facts: &mut Facts<'_>,
    owner: &Owner,
    claim: &Claim,
    means: Means<'_>,
) -> Result<ResolvedClaim, AcquireError> {
    let setup = facts.setup;
    let position = facts.position(&claim.pool).unwrap_or(facts.pools.len());
    if position == facts.pools.len() {
        let devices = devices(facts, claim, means)?;
        facts.add_pool(devices);
    }
    let (found, pool) = (&facts.pools[position], setup.pool(&claim.pool));
    let origin = pool.map_or("", |pool| &pool.origin);
    admit(found, claim, origin).map_err(|reason| AcquireError::Impossible(reason.into()))?;
    let ips = match pool {
        Some(pool) => ips(setup, pool, found, claim, means.is_preview),
        None => Ok(Vec::new()),
    };
    let ips = ips.or_else(|error| {
        if !found.policy.is_lenient_to(owner) {
            return Err(error);
        }
        log::warn!("starting unprogrammed, as the pool is lenient: {error}");
        Ok(Vec::new())
    })?;
    let builds = pool.iter().flat_map(|pool| ips.iter().map(|ip| build(pool, found, ip))).collect();
    facts.ips.push(ips);
    Ok(ResolvedClaim { claim: claim.clone(), builds, failed: Vec::new() })
}

/// A pool is cordoned so that its driver can be taken away, and requests can queue meanwhile. One that
/// is queued already leaves that driver alone, and outlasts a discovery that fails too.
fn devices(
    facts: &Facts<'_>,
    claim: &Claim,
    means: Means<'_>,
) -> Result<PoolDevices, AcquireError> {
    let (setup, earlier) = (facts.setup, means.earlier.iter().find(|it| it.name == claim.pool));
    let unknown = |mut pool: PoolDevices, why: &str| {
        pool.mark_unknown(why);
        pool
    };
    if let Some(earlier) = earlier
        && let Some(cordon) = cordon_on(setup, &claim.pool)
    {
        return Ok(unknown(earlier.clone(), &cordon));
    }
    let pool = setup.pool(&claim.pool).ok_or_else(|| unknown_pool(facts, claim))?;
    let found = if means.is_preview {
        discovery::current(setup, pool)
    } else {
        discovery::for_lease(setup, pool, means.taken.iter().find(|it| *it.pool() == pool.name))
    };
    let error =
        match found.and_then(|it| overlap::check(setup, pool, &it, means.taken).map(|()| it)) {
            Ok(found) => return Ok(seen::with_unplugged(setup, pool, found)),
            Err(error) => error,
        };
    let last_known = match (earlier, cordon_on(setup, &claim.pool)) {
        (Some(earlier), _) => earlier.clone(),
        (None, Some(cordon)) => discovery::former(setup, pool)
            .ok_or_else(|| AcquireError::Impossible(format!("{cordon}, and {error}").into()))?,
        (None, None) => return Err(error.into()),
    };
    Ok(unknown(last_known, &error.to_string()))
}

/// The cordon on a whole pool, in words.
fn cordon_on(setup: &Setup, pool: &PoolName) -> Option<String> {
    let marks = marks::read(&setup.store).ok()?;
    marks.on_pool(pool).map(|mark| format!("pool \"{pool}\" is {}: {:?}", mark.kind, mark.reason))
}

fn ips(
    setup: &Setup,
    pool: &Pool,
    found: &PoolDevices,
    claim: &Claim,
    is_preview: bool,
) -> Result<Vec<Ip>, AcquireError> {
    let Some(ip) = claim.ip.as_ref().filter(|_| !found.devices().is_empty()) else {
        return Ok(Vec::new());
    };
    let error = match look_up(setup, pool, found, ip, is_preview) {
        Ok(ips) if !ips.is_empty() => return Ok(ips),
        Ok(_) => anyhow::anyhow!("it has no build for this vendor"),
        Err(error) => error,
    };
    Err(AcquireError::Ip { ip: ip.clone(), pool: claim.pool.clone(), error })
}

/// The builds of `ip` that the vendor or the catalogue has.
pub(super) fn look_up(
    setup: &Setup,
    pool: &Pool,
    found: &PoolDevices,
    ip: &IpId,
    is_preview: bool,
) -> anyhow::Result<Vec<Ip>> {
    let formats = found.capabilities.formats;
    match (pool.vendor.builtin_ip(ip), &setup.catalogue) {
        _ if !found.capabilities.programs => Err(anyhow::anyhow!(
            "{} devices can't be programmed. Take ip= out of the request",
            found.vendor
        )),
        (Some(builtin), Some(catalogue)) => catalogue.admit_builtin(ip).map(|()| vec![builtin]),
        (Some(builtin), None) => Ok(vec![builtin]),
        (None, Some(catalogue)) if is_preview => catalogue.preview(ip, &pool.name, formats),
        (None, Some(catalogue)) => catalogue.find(ip, &pool.name, formats),
        (None, None) => Err(anyhow::anyhow!("there is no IP catalogue")),
    }
}

fn build(pool: &Pool, found: &PoolDevices, ip: &Ip) -> Build {
    // A cached copy is named after its hash, which tells nobody anything.
    let file = ip.path.file_name().map(|name| name.to_string_lossy());
    let file = file.filter(|file| !file.starts_with(&ip.sha256) && !ip.is_own);
    let name = file.as_deref().unwrap_or(ip.id.as_str());
    let unfit = found.devices().iter().filter(|_| !ip.needs_download).filter_map(|device| {
        let why = pool.vendor.fits(device, ip).err()?;
        Some((device.id.clone(), format!("{name} does not fit: {why}")))
    });
    Build { ip: ip.into(), unfit: unfit.collect() }
}

fn unknown_pool(facts: &Facts<'_>, claim: &Claim) -> AcquireError {
    if let Some(cordon) = cordon_on(facts.setup, &claim.pool) {
        let reason = format!("{cordon}, and its devices are not there now. Try again later");
        return AcquireError::Impossible(reason.into());
    }
    let names: Vec<&str> = facts.setup.pools.iter().map(|pool| pool.name.as_str()).collect();
    let guess =
        nearest(claim.pool.as_str(), names.iter().copied().chain(OPTIONS).chain(LATER_OPTIONS));
    let is_device = |pool: &PoolDevices| pool.inventory.position(claim.pool.as_str()).is_some();
    let is_value = claim.pool.as_str() == "all"
        || claim.pool.as_str().parse::<u32>().is_ok()
        || facts.pools.iter().any(is_device);
    let reason = match (names.as_slice(), guess) {
        ([pool, ..], _) if is_value => format!(
            "there is no pool \"{}\". A count is written as in {pool}=2, and a choice of \
                 devices as in {pool},id=0,id=1. The pools are: {}.",
            claim.pool,
            names.join(", ")
        ),
        ([_, ..], Some(option)) if option == claim.pool.as_str() => format!(
            "there is no pool \"{option}\", and the option {option}= takes a name. The pools are: {}.",
            names.join(", ")
        ),
        ([], _) => format!(
            "there is no pool \"{}\": no devices were detected, and the configuration defines \
                 none. Run `devlease doctor`, or add `optional` to start without",
            claim.pool
        ),
        (names, guess) => format!(
            "there is no pool \"{}\". The pools are: {}.{}",
            claim.pool,
            names.join(", "),
            guess.map(|guess| format!(" Did you mean {guess}?")).unwrap_or_default()
        ),
    };
    AcquireError::Impossible(reason.into())
}

fn admit(pool: &PoolDevices, claim: &Claim, origin: &str) -> Result<(), String> {
    let name = &pool.name;
    if claim.shared && pool.policy.max_shared < 2 {
        return Err(format!(
            "pool \"{name}\" does not share its devices. Take `shared` out of the request, or set \
             max_shared for the pool"
        ));
    }
    if claim.shared && claim.ip.is_some() && pool.capabilities.lends_probe {
        return Err(format!(
            "holders in pool \"{name}\" get the probe, so no sharer can count on an IP. Take \
             `shared` out of the request"
        ));
    }
    if pool.policy.reset == Reset::Always && !pool.capabilities.resets {
        return Err(format!(
            "pool \"{name}\" has reset = true, but its {} vendor can't reset devices. Take that out \
             of {origin}",
            pool.vendor
        ));
    }
    let is_card =
        |id: &&String| pool.inventory.position(id).is_none() && pool.inventory.parent(id).is_some();
    match claim.ids.iter().find(is_card) {
        Some(_) if claim.profile.is_some() => {
            let mut others = claim.clone();
            others.ids.retain(|id| !is_card(&id));
            others.count = Count::All;
            return admit(pool, &others, origin);
        }
        Some(card) => {
            return Err(format!(
                "card {card:?} of pool \"{name}\" is divided. Add a profile with mig=, or name one \
                 of its parts, which `devlease status` shows"
            ));
        }
        None => {}
    }
    if let (Count::Exactly(count), named) = (claim.count, claim.ids.len())
        && (1..count).contains(&named)
    {
        return Err(format!(
            "`{claim}` asks for {count} devices among the {named} that it names. Name more, or leave \
             the count out"
        ));
    }
    let find = |id: &String| {
        pool.inventory.position(id).ok_or_else(|| {
            let ids = pool.inventory.clone().existing();
            let ids = list(ids.devices.iter().map(|device| device.id.as_str()));
            format!("pool \"{name}\" has no device {id:?}. It has: {ids}")
        })
    };
    let distinct = claim.ids.iter().map(find).collect::<Result<BTreeSet<_>, _>>()?.len();
    match claim.count {
        Count::Exactly(count) if distinct < claim.ids.len() && distinct < count => {
            Err(format!("`{claim}` names the same device twice. Keep one of its names"))
        }
        _ => Ok(()),
    }
}
