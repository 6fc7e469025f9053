//! The guards: what every way in does about a container that reaches devices without a request.
//! docs/reference/security.md has the rules.

mod amd;
mod claims;
mod flag;
mod gpus;
mod managed;
mod removals;

use std::path::Path;

use allocator_lib::{
    Allocator, Claim, Count, DeviceRef, EVENT_TARGET, Grant, Lease, LifeSigns, Liveness, Owner,
    OwnerKind, Request,
};
use anyhow::{Result, bail};
use devlease_config::{Config, NamedDevices, PartialConfig, Privileged};

use self::managed::Effort;
pub use self::removals::Hidden;
use self::removals::Removals;
use crate::oci::journal::Journal;
use crate::oci::reach::{self, Pattern, Reach};
use crate::oci::{OwnHook, Spec, apply, container_name, request, revert};

/// What the guards have decided about one container.
#[derive(Debug, Default)]
pub struct Verdict {
    /// The devices that it names, and so must hold.
    named: Vec<DeviceRef>,
    /// How it names their nodes. The grant adds no access to those.
    patterns: Vec<Pattern>,
    removals: Removals,
}

/// How far a container has come when it meets devlease.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Its spec can still be edited.
    Spec,
    /// Its runtime has read the spec, and so hands out all that it names.
    Created,
}

/// The way by which a container has come.
#[derive(Debug, Clone, Copy)]
pub struct Way<'a> {
    /// How far it has come.
    pub stage: Stage,
    /// The config's file, if it isn't the system's.
    pub config_file: Option<&'a Path>,
    /// The runtime that the wrapper is about to call.
    pub runtime: Option<&'a Path>,
}

/// A container that may go on, and on what terms.
pub struct Admission {
    /// The config, with any pools that judging has detected.
    pub config: Config,
    /// What it must lease first, if anything.
    pub request: Option<Request>,
    /// What the guards have decided.
    pub verdict: Verdict,
}

/// Finds all that the container `id` asks for or reaches.
///
/// With a broken config only the store knows of devices. A container that asks for nothing and names
/// no held one then starts as it is, and there is `None`.
pub fn admit(
    spec: &Spec,
    id: &str,
    config: Result<Config>,
    way: Way<'_>,
) -> Result<Option<Admission>> {
    let mut config = match config {
        Ok(config) => config,
        Err(error) if request::is_made(spec) => return Err(error),
        Err(error) => return judge_by_store(way, spec, id, error).map(|()| None),
    };
    let mut request = request::stated(spec, &config)?;
    let verdict = judge(way, spec, id, &mut config, &mut request)?;
    let mut request = request::needs_lease(&request, spec, &config).then_some(request);
    request.iter_mut().try_for_each(|request| request::add_user(request, spec, &config))?;
    Ok(Some(Admission { config, request, verdict }))
}

/// Judges the container `id`, and adds to `request` the devices that it reaches by other ways.
///
/// One that names no device costs neither a look at the store nor a discovery.
fn judge(
    Way { stage, runtime, .. }: Way<'_>,
    spec: &Spec,
    id: &str,
    config: &mut Config,
    request: &mut Request,
) -> Result<Verdict> {
    let (reach, by_hook) = (Reach::of(spec), gpus::by_toolkit(spec, id, runtime)?);
    if reach.is_nothing() && by_hook.is_none() {
        return Ok(Verdict::default());
    }
    config.detect_guarded_pools()?;
    let pool = config.guards.gpus_pool.clone();
    if by_hook.is_some() {
        // NVIDIA's hook would load the driver itself, and hand out cards of a pool yet to appear.
        let mut any_gpu = Request::default();
        any_gpu.claims.push(Claim::new(pool, Count::Exactly(1)));
        config.allocator()?.await_drivers(&any_gpu);
        config.detect_guarded_pools()?;
    }
    if !config.pools.iter().any(|pool| pool.vendor.is_guarded()) {
        return Ok(Verdict::default());
    }
    let allocator = crate::oci::allocator(config)?;
    let mut case =
        Case { stage, spec, id, config, allocator, request, verdict: Verdict::default() };
    match reach {
        Reach::Nodes(patterns) => case.judge_nodes(&patterns, by_hook.is_some())?,
        Reach::Everything if config.guards.privileged == Privileged::Log => {
            case.log("privileged", "it can open every device that the fence doesn't close");
            return Ok(case.verdict);
        }
        Reach::Everything => {
            case.log("privileged", "the managed devices that it doesn't hold are hidden");
            case.verdict.removals.hidden =
                managed::nodes(&case.allocator, spec, Effort::AskVendors);
        }
    }
    by_hook.map_or(Ok(()), |gpus| case.judge_hook(&gpus))?;
    let inventory = |pool: &_| case.allocator.known_inventory(case.allocator.pool(pool)?);
    claims::add(case.request, &case.verdict.named, inventory);
    Ok(case.verdict)
}

/// Refuses the container `id` if it names a held device. `broken` says what ails the config.
fn judge_by_store(way: Way<'_>, spec: &Spec, id: &str, broken: anyhow::Error) -> Result<()> {
    let reach = Reach::of(spec);
    if let Reach::Nodes(patterns) = &reach
        && !patterns.is_empty()
        && let Some((device, holder)) = held_among(patterns, way, spec, id)
    {
        return Err(broken.context(format!(
            "the container names {device}, which is held by {holder}, and the config is broken"
        )));
    }
    if !reach.is_nothing() || !matches!(gpus::by_toolkit(spec, id, way.runtime), Ok(None)) {
        log::warn!("{} starts with devices that may be leased: {broken:#}", who(spec, id));
    }
    Ok(())
}

/// A device of another's that `patterns` name, with its holder. A broken store knows of none.
fn held_among(
    patterns: &[Pattern],
    way: Way<'_>,
    spec: &Spec,
    id: &str,
) -> Option<(DeviceRef, Owner)> {
    let config = PartialConfig::read(way.config_file);
    if matches!(config.named_devices, Some(NamedDevices::Allow | NamedDevices::Log)) {
        return None;
    }
    let allocator = crate::oci::allocator_at(&config.state_dir).ok()?;
    let leases = allocator.leases().ok()?;
    let mut nodes = managed::held(&allocator, spec, &leases);
    nodes.retain(|node| patterns.iter().any(|pattern| pattern.matches(node.number)));
    leases.into_iter().filter(|lease| lease.owner.id != id).find_map(|lease| {
        let node = nodes.iter().find(|node| lease.holds(&node.device.pool, &node.device.id))?;
        let is_live = allocator.liveness(&lease.owner) != Liveness::Dead;
        is_live.then(|| (node.device.clone(), lease.owner))
    })
}

impl Verdict {
    /// Whether `lease`, which precreate has written into `spec`, leaves the guards nothing to add.
    pub fn is_met_by(&self, spec: &Spec, lease: &Lease, runtime: &Path) -> bool {
        self.named.iter().all(|device| lease.holds(&device.pool, &device.id))
            && (self.removals.toolkit.is_none()
                || matches!(gpus::by_toolkit(spec, &lease.owner.id, Some(runtime)), Ok(None)))
    }

    /// Whether the spec must be changed, even if the container gets no lease.
    pub fn edits_spec(&self) -> bool {
        !self.removals.is_empty()
    }

    /// Tells someone who may have asked for nothing why there was a request at all.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match &self.named[..] {
            [] => error,
            named => error.context(format!("the container names {}", list(named))),
        }
    }

    /// Checks that `grant` has all that the container names, and keeps those nodes' access as narrow
    /// as it has named it.
    pub fn fit(&self, grant: &Grant) -> Result<Grant> {
        if let Some(device) = self.named.iter().find(|device| !grant.devices.contains(device)) {
            bail!(
                "it names {device}, which its request has not been granted. See `devlease status`"
            );
        }
        let mut grant = grant.clone();
        grant.nodes.iter_mut().for_each(|node| reach::limit(node, &self.patterns));
        Ok(grant)
    }

    /// What must be hidden from a container that has been created from `spec`, and has `grant`.
    pub fn hidden(&self, spec: &Spec, grant: Option<&Grant>) -> Hidden {
        self.removals.hidden(&spec.0, grant)
    }

    /// Writes the verdict and any `grant` into `spec`, in place of earlier ones.
    pub fn apply(&self, spec: &mut Spec, grant: Option<&Grant>, hook: &OwnHook) -> Result<()> {
        let grant = grant.map(|grant| self.fit(grant)).transpose()?;
        revert(spec);
        let mut journal = Journal::new(&mut spec.0);
        self.removals.make(&mut journal, grant.as_ref(), hook)?;
        match grant {
            Some(grant) => apply::write(journal, &grant, hook),
            None => hook.add_undo_record(journal, None),
        }
    }
}

/// A container that reaches something, while it is being judged.
struct Case<'a> {
    stage: Stage,
    spec: &'a Spec,
    id: &'a str,
    config: &'a Config,
    allocator: Allocator,
    request: &'a mut Request,
    verdict: Verdict,
}

impl Case<'_> {
    fn judge_nodes(&mut self, patterns: &[Pattern], has_hook: bool) -> Result<()> {
        let guards = &self.config.guards;
        if patterns.is_empty() {
            return Ok(());
        }
        let may_count = self.may_be_counted(has_hook);
        if guards.named_devices == NamedDevices::Allow && !may_count {
            return Ok(());
        }
        let is_everyday = patterns.iter().all(Pattern::is_everyday);
        let effort = if is_everyday { Effort::Recall } else { Effort::AskVendors };
        let mut nodes = managed::nodes(&self.allocator, self.spec, effort);
        nodes.retain(|node| patterns.iter().any(|pattern| pattern.matches(node.number)));
        if may_count {
            self.count_cdi_cards(&mut nodes);
        }
        let mut devices: Vec<_> = nodes.into_iter().map(|node| node.device).collect();
        devices.dedup();
        if self.rule_on(devices)? {
            self.verdict.patterns = patterns.into();
        }
        Ok(())
    }

    /// Applies `named_devices`, and returns whether the container is to lease any of `devices`.
    fn rule_on(&mut self, devices: Vec<DeviceRef>) -> Result<bool> {
        let Some(DeviceRef { pool, id }) = devices.first() else { return Ok(false) };
        match self.config.guards.named_devices {
            NamedDevices::Allow => {}
            NamedDevices::Log => self.log("unleased", &format!("it names {}", list(&devices))),
            NamedDevices::Deny => bail!(
                "the container names {}, and this host hands out managed devices only by request \
                 (named_devices = \"deny\"). Take that out, and ask for `{pool}` or `{pool},id={id}`",
                list(&devices)
            ),
            NamedDevices::Lease => {
                self.verdict.named.extend(devices);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn log(&self, event: &str, text: &str) {
        log::warn!(target: EVENT_TARGET, "{event} {}: {text}", who(self.spec, self.id));
    }
}

fn who(spec: &Spec, id: &str) -> Owner {
    let mut owner = Owner::new(OwnerKind::Container, id, LifeSigns::default());
    owner.name = container_name(spec, id);
    owner
}

fn list(devices: &[DeviceRef]) -> String {
    const MOST: usize = 8;
    let names: Vec<_> = devices.iter().take(MOST).map(DeviceRef::to_string).collect();
    match devices.len().saturating_sub(MOST) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}
