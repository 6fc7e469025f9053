//! Files that holders bring: who may, what they are given for it, and keeping them from other users.

use std::borrow::Cow;
use std::path::Path;
use std::{env, fs, io};

use super::asking::Asking;
use super::reservation::{Reservation, Reserved};
use crate::host::{files, tool};
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::setup::Setup;
use crate::lifecycle::{discovery, people};
use crate::model::{
    Account, Allowed, Brought, Card, Claim, Ip, IpId, LOAD_DIR, LastUser, Lease, Ledger, MountEdit,
    Owner, PoolName, Request, Reset, Waiter, tenant,
};
use crate::vendor::Pool;

/// Where a container that may load finds the program.
const PROGRAM: &str = "/usr/bin/devlease";

/// Makes the file of [`Asking::own_ip`] the IP of each claim that can have one and names none.
pub(super) fn add_to<'r>(
    setup: &Setup,
    owner: &'r Owner,
    request: Cow<'r, Request>,
    asking: &Asking,
) -> Result<(Cow<'r, Owner>, Cow<'r, Request>), AcquireError> {
    let Some(name) = &asking.own_ip else { return Ok((Cow::Borrowed(owner), request)) };
    if request.join.is_some() {
        return Err(refusal(name, "a joiner takes the cards as they are. Use `devlease load`"));
    }
    let (mut owner, mut request) = (owner.clone(), request.into_owned());
    let programs = |pool: &Pool| {
        pool.policy.own_ip != Allowed::Nobody
            || discovery::current(setup, pool).is_ok_and(|found| found.capabilities.programs)
    };
    let is_open = |claim: &&mut Claim| claim.ip.is_none() && !claim.observe;
    let takes_ip = |claim: &&mut Claim| setup.pool(&claim.pool).is_some_and(programs);
    for claim in request.claims.iter_mut().filter(is_open).filter(takes_ip) {
        if claim.shared {
            return Err(refusal(name, "others would share its card. Take `shared` out"));
        }
        (claim.ip, owner.brings_ip) = (Some(name.clone()), true);
    }
    if !owner.brings_ip {
        let advice = "Name a pool of FPGAs from `devlease status`, with no ip=";
        return Err(refusal(name, &format!("`{request}` has no card for it. {advice}")));
    }
    Ok((Cow::Owned(owner), Cow::Owned(request)))
}

/// The pools of `request` that let `waiter` load files of its own. It is an error if it has come with one
/// for another. A directory service may be asked, so the store must not be locked.
pub(super) fn allowed_pools(
    setup: &Setup,
    waiter: &Waiter,
    request: &Request,
    asking: &Asking,
) -> Result<Vec<PoolName>, AcquireError> {
    let mut allowed = Vec::new();
    for claim in request.claims.iter().filter(|claim| !claim.observe) {
        let Some(pool) = setup.pool(&claim.pool) else { continue };
        let allows = match &pool.policy.own_ip {
            Allowed::Nobody => false,
            Allowed::Only(people) => {
                people::is_among(people, &waiter.account, asking.caller.as_ref())
            }
            Allowed::Everyone => true,
        };
        match asking.own_ip.as_ref().filter(|name| claim.ip.as_ref() == Some(name)) {
            Some(name) if !allows => return Err(refusal(name, &not_allowed(pool))),
            _ => allowed.extend(allows.then(|| pool.name.clone())),
        }
    }
    Ok(allowed)
}

pub(super) fn refusal(name: &IpId, why: &str) -> AcquireError {
    AcquireError::Impossible(format!("cannot load {name}: {why}").into())
}

/// Why somebody may not load a file in `pool`.
pub(super) fn not_allowed(pool: &Pool) -> String {
    let name = &pool.name;
    match pool.policy.own_ip {
        Allowed::Nobody => format!(
            "pool \"{name}\" loads only the operator's IP. Ask them to add the file with \
             `devlease ip add`, or to set own_ip = true for the pool"
        ),
        _ => format!(
            "pool \"{name}\" takes such files only from certain people, as of when the card is \
             leased (own_ip_users and own_ip_groups). Ask the operator"
        ),
    }
}

/// Notes in which of the `allowed` pools a new lease may load, since its user's groups are known only
/// now. A card that it gets with no IP is to be wiped of another user's design.
pub(super) fn plan(reservation: &mut Reservation<'_>, allowed: &[PoolName], ledger: &Ledger) {
    let Reservation { lease, devices, .. } = reservation;
    if lease.owner.is_maintenance() {
        return;
    }
    lease.loads_in = allowed.iter().filter(|pool| lease.uses(pool)).cloned().collect();
    for Reserved { pool, pick, device, ip, .. } in devices {
        let brought = ledger.card(&pool.name, &device.id).and_then(|card| card.brought.as_ref());
        pick.needs_clearing |= ip.is_none()
            && !pick.is_joined
            && pool.policy.reset != Reset::Never
            && brought.is_some_and(|it| it.is_foreign_to(&user_of(lease)));
    }
}

/// What a container needs for `devlease load`, if it may. It starts without, should the host lack that.
pub(super) fn mounts(reservation: &Reservation<'_>) -> Vec<MountEdit> {
    let may_load =
        !reservation.holding().loads_in.is_empty() && !reservation.lease.owner.is_on_host();
    let socket = reservation.setup.policy.load_socket.as_deref().filter(|_| may_load);
    let Some(folder) = socket.and_then(Path::parent) else { return Vec::new() };
    let beside_us = env::current_exe().map(|us| us.with_file_name("devlease"));
    let program = beside_us.ok().filter(|it| it.is_file()).or_else(|| tool::find("devlease"));
    // The folder outlasts the socket, which a broker makes anew when it starts.
    let (Some(program), Ok(())) = (program, files::make_dir(folder, 0o755)) else {
        log::warn!("{} can't load, for want of devlease or of {folder:?}", reservation.lease.owner);
        return Vec::new();
    };
    let mount = |host: &Path, inside| MountEdit {
        options: ["nosuid", "nodev"].map(String::from).into(),
        ..MountEdit::read_only(host, inside)
    };
    vec![mount(&program, PROGRAM), mount(folder, LOAD_DIR)]
}

/// Whose designs those of `lease` are. Unless the kernel vouches for its user, no later lease is theirs.
pub(super) fn user_of(lease: &Lease) -> LastUser {
    LastUser::One(match lease.account {
        Account::Uid(_) => tenant(&lease.user, &lease.account),
        Account::Shared | Account::Named(_) => Some(format!("LEASE {}", lease.id)),
    })
}

/// Notes that `card` is about to be cleared for a holder's file or, with a `loader`, loaded with it. A
/// load that fails may leave either design.
pub(super) fn begin(card: &mut Card, loader: Option<LastUser>) {
    let replaced = card.design.last_loaded().and_then(|ip| ip.id.clone());
    let brought = card.brought.get_or_insert(Brought { by: LastUser::Nobody, replaced });
    if let Some(user) = loader {
        brought.by = if brought.is_foreign_to(&user) { LastUser::Several } else { user };
    }
}

/// `ip` as a file in `folder`, where a tool finds it even if we are killed.
pub(super) fn copy_into(folder: &Path, ip: &Ip) -> io::Result<Ip> {
    let mut copy = ip.clone();
    copy.path = folder.join(&ip.sha256).with_extension(&ip.format);
    files::make_dir(folder, 0o700)?;
    // A load that was killed may have left part of one.
    let _ = fs::remove_file(&copy.path);
    if fs::hard_link(&ip.path, &copy.path).is_err() {
        io::copy(&mut fs::File::open(&ip.path)?, &mut files::create(&copy.path, b"", 0o600)?)?;
    }
    Ok(copy)
}
