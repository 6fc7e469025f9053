//! Explaining: what a request would get now, and why not each other device, without leasing.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::outlook::Standing;
use super::refusal::{Waited, describe, refuse, shown};
use crate::model::{Cpuset, DeviceId, IpId, PoolName, Reprogram, Waiter};
use crate::schedule::{Availability, ClaimView, Decision, Schedule, Snapshot, When};

/// What would become of a request. A vendor that chooses for itself is not asked.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The refusal that it would get if it didn't wait.
    pub refusal: Option<String>,
    /// Whether waiting could get it granted.
    pub waiting_helps: bool,
    /// The place that it would have among those that wait for the same pools, from 1.
    pub place: Option<usize>,
    /// When it could then expect to start, if that is known.
    #[serde(with = "humantime_serde")]
    pub starts: Option<SystemTime>,
    /// The holders that would be ended for it even if it didn't ask to wait.
    pub ends: Vec<String>,
    /// Its claims, less optional ones for which the host has no pool.
    pub claims: Vec<ClaimExplanation>,
    /// What it would be confined to.
    pub cpuset: Option<Cpuset>,
}

/// One claim of an [`Explanation`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClaimExplanation {
    /// The claim, in its plainest spelling.
    pub claim: String,
    /// Its pool.
    pub pool: PoolName,
    /// The IP that would have to be downloaded first. It is taken to fit every card.
    pub download: Option<IpId>,
    /// Every device there.
    pub devices: Vec<DeviceExplanation>,
}

/// One device of a [`ClaimExplanation`].
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceExplanation {
    /// The device.
    pub id: DeviceId,
    /// Its other names.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// Whether the claim would get it.
    pub chosen: bool,
    /// Where it stands, in words.
    pub reason: String,
    /// The IP that would have to be loaded first.
    pub load: Option<IpId>,
}

/// Explains the decision on `waiter`. `downloads` has, for each claim, the IP that isn't here yet.
pub(crate) fn explain<'a>(
    snapshot: &Snapshot<'a>,
    schedule: &Schedule<'a>,
    (waiter, decision): &(&'a Waiter, Decision<'_>),
    downloads: Vec<Option<IpId>>,
    waited: Waited,
    would_wait: bool,
) -> Explanation {
    let (plan, shortage) = match decision {
        Decision::Grant(plan) => (Some(plan), None),
        Decision::Wait(wait) => (None, Some(&wait.shortage)),
        Decision::Refuse(shortage) => (None, Some(shortage)),
        _ => (None, None),
    };
    let picks = plan.map_or(&[][..], |plan| &plan.picks);
    let takers: Takers = picks.iter().map(|it| ((it.pool, it.device), it.claim)).collect();
    let claim = |(index, download): (usize, Option<IpId>)| {
        let claim = &schedule.claims[index];
        let is_met = picks.iter().any(|pick| pick.claim == index);
        let device = |it| explain_device(snapshot, schedule, &takers, (index, claim, is_met), it);
        ClaimExplanation {
            claim: claim.resolved.claim.to_string(),
            pool: claim.resolved.claim.pool.clone(),
            download,
            devices: shown(&schedule.pools[claim.pool], claim).into_iter().map(device).collect(),
        }
    };
    let curable = shortage.filter(|shortage| shortage.when != When::Never);
    let standing = curable.map(|shortage| Standing::new(snapshot, schedule, waiter, shortage));
    let ends = match decision {
        Decision::Wait(wait) => wait.ends.iter().map(|end| end.lease.owner.to_string()).collect(),
        _ => Vec::new(),
    };
    let refusal = shortage.map(|it| refuse(snapshot, schedule, waiter, it, waited));
    let refusal = refusal.map(|mut refusal| {
        if would_wait && curable.is_some() {
            refusal.advice = Some("It would wait in the queue.".into());
        }
        refusal.to_string()
    });
    Explanation {
        place: standing.as_ref().map(|standing| standing.place),
        starts: standing.and_then(|standing| snapshot.by_the_wall(standing.start?)),
        ends,
        refusal,
        waiting_helps: curable.is_some(),
        claims: downloads.into_iter().enumerate().map(claim).collect(),
        cpuset: plan.and_then(|plan| Some(plan.numa.as_ref()?.cpuset.clone())),
    }
}

/// The claim that gets each device, by pool and position.
type Takers = BTreeMap<(usize, usize), usize>;

fn explain_device(
    snapshot: &Snapshot<'_>,
    schedule: &Schedule<'_>,
    takers: &Takers,
    (index, claim, is_met): (usize, &ClaimView<'_>, bool),
    (position, availability): (usize, Availability<'_>),
) -> DeviceExplanation {
    let view = &schedule.pools[claim.pool];
    let taker = takers.get(&(claim.pool, position)).copied();
    let is_free = availability.when() == When::Now;
    let build = claim.build(position).map(|build| &build.ip);
    let is_warm = view.pool.policy.reprogram != Reprogram::Always
        && build.zip(view.loaded(position)).is_some_and(|(ip, loaded)| loaded.is_build(ip));
    let ip = build.and_then(|ip| ip.id.clone());
    let mut words = describe(snapshot, view, claim, (position, availability));
    if let Some(ip) = ip.as_ref().filter(|_| is_warm && is_free) {
        words += &format!(", and holds {ip} already");
    }
    DeviceExplanation {
        id: view.pool.devices()[position].id.clone(),
        aliases: view.pool.devices()[position].aliases.clone(),
        chosen: taker == Some(index),
        reason: match taker {
            _ if !is_free => words,
            Some(other) if other != index => "goes to another claim of this request".into(),
            None if is_met => {
                format!("{words}, but no better")
            }
            _ => words,
        },
        load: ip.filter(|_| !is_warm),
    }
}
