//! The prestart and createRuntime stages: lease devices to a container that has just been created.

use std::fs;
use std::os::unix::process::parent_id;
use std::path::Path;

use allocator_lib::{Asking, Grant, Lease, LeaseId, Owner, Process, Request, crash_point};
use anyhow::{Context, Result, ensure};
use caps::Capability::{CAP_DAC_OVERRIDE, CAP_NET_ADMIN, CAP_SYS_ADMIN};
use devlease_config::Config;

use super::{State, hide, supply, vendor};
use crate::broker::Leases;
use crate::guards::{self, Admission, Stage, Verdict, Way};
use crate::leasing::watch::CancelSigns;
use crate::leasing::{lease, pending};
use crate::live;
use crate::oci::{self, Spec, SpecFile, WRAPPING};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    /// Ask for these devices. The requests of all the container's hooks make one lease.
    #[arg(long, value_name = "TEXT")]
    request: Vec<String>,
    /// The lease that devlease wrote into the container's spec.
    #[arg(long, value_name = "TOKEN")]
    lease: Option<LeaseId>,
    /// The runtime that the vendor of that lease's devices asks for.
    #[arg(long, value_name = "NAME", requires = "lease", hide = true)]
    runtime: Option<String>,
    /// It was devlease-runtime that took that lease.
    #[arg(long, requires = "lease", hide = true)]
    wrapped: bool,
}

impl Args {
    /// The lease, if the wrapper has called the runtime, and so has just written this spec's grant.
    pub(super) fn settled_by_wrapper(&self) -> Option<LeaseId> {
        let is_mark = |entry: &[u8]| entry.starts_with(WRAPPING.as_bytes());
        let environment = || fs::read(format!("/proc/{}/environ", parent_id()));
        let is_wrapped = |all: Vec<u8>| all.split(|byte| *byte == 0).any(is_mark);
        self.lease.clone().filter(|_| self.wrapped && environment().is_ok_and(is_wrapped))
    }
}

pub(super) fn run(
    config: Result<Config>,
    config_file: Option<&Path>,
    state: &State,
    args: &Args,
) -> Result<()> {
    let Some(SpecFile { spec, .. }) = SpecFile::read_if_ours(&state.bundle.join("config.json"))?
    else {
        return Ok(());
    };
    if let Some(lease_id) = args.lease.clone().or_else(|| oci::granted_lease(&spec)) {
        adopt(&config?, state, &spec, &lease_id)?;
        return vendor::check_runtime(args.runtime.as_deref());
    }
    ensure!(
        args.request.is_empty() || spec.is_sandbox() || oci::request::is_made(&spec),
        "the spec lists no hook named devlease-hook with this --request. \
         Give the program its own name in the hook's path"
    );
    let way = Way { stage: Stage::Created, config_file, runtime: None };
    let Some(Admission { config, request, verdict }) =
        guards::admit(&spec, &state.id, config, way)?
    else {
        return Ok(());
    };
    let leasing = |request| lease(config, state, &spec, request, &verdict);
    if request.map_or(Ok(None), |request| lease::unless_dispensable(request, leasing))?.is_none() {
        hide::apply(state, &spec, &verdict.hidden(&spec, None));
    }
    Ok(())
}

fn lease(
    mut config: Config,
    state: &State,
    spec: &Spec,
    request: Request,
    verdict: &Verdict,
) -> Result<()> {
    live::ensure_privileged()?;
    let mut owner = state.owner(spec)?;
    // The hook may be listed several times, as it is for several CDI devices.
    if oci::allocator(&config)?.leases_of(&owner.id)?.iter().any(|it| is_held(it, &owner)) {
        return Ok(());
    }
    owner.life = owner.life.or_kept_by(Process::current()?);
    let signs = || Ok(CancelSigns::of_hook(&owner));
    let (allocator, grant) =
        lease::acquire(&mut config, spec, &state.bundle, &owner, request, Asking::default(), signs)
            .map_err(|it| verdict.explain(it))?;
    crash_point("prestart-leased");
    // crun calls no poststop after a failed create.
    admit(&allocator, state, &grant.lease)
        .and_then(|()| apply(state, spec, verdict, &grant))
        .inspect_err(|_| lease::give_back(&allocator, &grant.lease))
}

/// Lets the container through the fence, before its workload or a vendor's hook opens a device.
pub(super) fn admit(leases: &Leases, state: &State, lease: &LeaseId) -> Result<()> {
    let init = Process::with_pid(state.pid()?).context("cannot look at the container's process")?;
    leases.admit(lease, init)
}

fn apply(state: &State, spec: &Spec, verdict: &Verdict, grant: &Grant) -> Result<()> {
    let grant = &verdict.fit(grant)?;
    vendor::check_runtime(grant.runtime.as_deref())?;
    let hooks = vendor::Hooks::of(grant)?;
    let access = live::apply(state.pid()?, &spec.rootfs(&state.bundle), &spec.0, grant)?;
    if let Some(file) = &grant.supply_file {
        supply::apply(state, spec, file)?;
    }
    hide::apply(state, spec, &verdict.hidden(spec, Some(grant)));
    crash_point("prestart-applied");
    hooks.run(state)?;
    access.keep();
    Ok(())
}

/// The spec holds a grant already, so the container may start only if that lease is its own.
fn adopt(config: &Config, state: &State, spec: &Spec, lease_id: &LeaseId) -> Result<()> {
    let (allocator, owner) = (Leases::of(config)?, state.owner(spec)?);
    // The store needs the first, and the fence the others.
    live::keep_capabilities(&[CAP_DAC_OVERRIDE, CAP_NET_ADMIN, CAP_SYS_ADMIN])?;
    let own = if allocator.lease(lease_id)?.is_some_and(|lease| pending::is_pending(&lease)) {
        allocator.hand_over(lease_id, &owner)?.then(|| lease_id.clone())
    } else {
        // Not by its id: a later start from the same bundle may have replaced it by now.
        let is_its = |it: &Lease| is_held(it, &owner) || is_being_wrapped(it, state);
        allocator.leases_of(&state.id)?.into_iter().find(is_its).map(|lease| lease.id)
    };
    crash_point("prestart-adopted");
    let hands_over =
        |args: Vec<_>| args.contains(&lease_id.as_str()) && !args.contains(&"--wrapped");
    let fix = if spec.creation_hooks().any(hands_over) {
        "Start the container again or, in a pod, create it again. \
         If Podman takes long to create it, raise precreate's --expire-after"
    } else {
        "Run the bundle with devlease-runtime, on the same config as this hook, \
         or write its spec afresh"
    };
    let own = own.with_context(|| {
        format!(
            "the container's spec holds the devices of lease {lease_id}, \
         which has expired or belongs to another container. {fix}"
        )
    });
    admit(&allocator, state, &own?)
}

/// Whether `lease` is held by `owner` in this life, and not by an earlier container of its id.
fn is_held(lease: &Lease, owner: &Owner) -> bool {
    let holder = &lease.owner;
    // Not by its scope, which the broker replaces.
    !lease.is_releasing() && holder.id == owner.id && holder.life.process() == owner.life.process()
}

/// Whether the wrapper that took `lease` is the one that has had the runtime call us.
fn is_being_wrapped(lease: &Lease, state: &State) -> bool {
    let keepers = lease.owner.life.running();
    !lease.is_releasing()
        && lease.owner.id == state.id
        && oci::ancestors().any(|pid| keepers.iter().any(|keeper| keeper.pid() == pid))
}
