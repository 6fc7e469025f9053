//! `devlease configure`: registers devlease with an engine, or takes it out again.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::ExitCode;

use allocator_lib::Liveness;
use anyhow::{Result, ensure};

use super::Context;
use super::output::{for_each, say, write_raw};
use crate::engines::{Engine, Place, Plan, Programs, RECORDS, Way, dependents};

/// Register devlease with a container engine
///
/// It changes only devlease's own settings, keeps a backup, and says what to restart. Without
/// sudo, `configure docker` is about your own rootless Docker, if you have one.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease configure docker --dry-run
  devlease configure containerd --as-default
  devlease configure crio --nri
  devlease configure podman --hook
  devlease configure runc --path mybundle
  devlease configure --remove --all")]
pub(super) struct Args {
    /// The engine
    #[arg(ignore_case = true, required_unless_present = "all")]
    engine: Option<Engine>,
    /// Make the wrapper the engine's default runtime
    #[arg(long, conflicts_with_all = ["hook", "remove"])]
    as_default: bool,
    /// Register hooks, not the wrapper
    #[arg(long, conflicts_with = "remove")]
    hook: bool,
    /// Register the NRI plugin, not the wrapper (containerd and CRI-O)
    #[arg(long, conflicts_with_all = ["as_default", "hook", "remove"])]
    nri: bool,
    /// Take devlease out of the engine's configuration
    #[arg(long)]
    remove: bool,
    /// With --remove: out of every engine, and delete the generated CDI specs
    #[arg(long, requires = "remove", conflicts_with_all = ["engine", "path"])]
    all: bool,
    /// With --remove: even if containers that use devlease could not be started again
    #[arg(long, requires = "remove")]
    force: bool,
    /// The engine's file, or its folder
    #[arg(long)]
    path: Option<PathBuf>,
    /// Only show a diff
    #[arg(long)]
    dry_run: bool,
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let Some(engine) = args.engine else {
        return remove(&Place::all(RECORDS.as_ref())?, args.force, args.dry_run, context);
    };
    let place = Place::new(Some(engine), &args.path.unwrap_or_else(|| engine.callers_path()))?;
    if args.remove {
        return remove(&[place], args.force, args.dry_run, context);
    }
    let way = match (args.hook, args.as_default) {
        _ if args.nri => Way::Plugin,
        (true, _) => Way::Hooks,
        (_, true) => Way::DefaultWrapper,
        _ => Way::Wrapper,
    };
    let plan = engine.register(&place.path, way, &Programs::installed(context.config_path())?)?;
    register(&place, &plan, args.dry_run)?;
    Ok(ExitCode::SUCCESS)
}

/// Carries out a `plan` that puts devlease into `place`.
pub(super) fn register(place: &Place, plan: &Plan, dry_run: bool) -> Result<()> {
    // First, so that no registration goes unrecorded. What other users register is their own.
    if !dry_run && rustix::process::geteuid().is_root() {
        place.remember(RECORDS.as_ref())?;
    }
    if plan.is_empty() {
        tell(&format!("Nothing to change in {}", place.path.display()), dry_run)?;
    }
    carry_out(plan, dry_run)
}

/// Takes devlease out of `places`, or out of none if that would strand containers.
pub(super) fn remove(
    places: &[Place],
    force: bool,
    dry_run: bool,
    context: &Context,
) -> Result<ExitCode> {
    if let Some(objection) = (!force).then(|| objection(places, context)).flatten() {
        ensure!(dry_run, objection);
        tell(&objection, dry_run)?;
    }
    let mut found = false;
    let code = for_each(places, |place| take_out(place, dry_run).map(|changed| found |= changed));
    if !found && code == ExitCode::SUCCESS {
        let from = if let [place] = places {
            format!(" from {}", place.path.display())
        } else {
            String::new()
        };
        tell(&format!("Nothing to remove{from}"), dry_run)?;
    }
    Ok(code)
}

/// Names the containers that need `places`. Removal must work with a broken config or store, and
/// itself reports an engine's file that can't be read.
fn objection(places: &[Place], context: &Context) -> Option<String> {
    const MOST: usize = 20;
    let holders = || {
        let allocator = context.allocator().ok()?;
        let owners = allocator.leases().ok()?.into_iter().map(|lease| lease.owner);
        Some(owners.filter(|owner| allocator.liveness(owner) != Liveness::Dead).collect())
    };
    let holders: Vec<_> = holders().unwrap_or_default();
    let in_use = places.iter().filter(|place| place.removal().is_ok_and(|plan| !plan.is_empty()));
    let names: BTreeSet<_> = in_use.flat_map(|it| dependents(it, &holders)).flatten().collect();
    let mut lines: Vec<_> = names.iter().take(MOST).map(|name| format!("  {name}\n")).collect();
    lines.extend((names.len() > MOST).then(|| format!("  and {} more\n", names.len() - MOST)));
    (!names.is_empty()).then(|| {
        format!(
            "these containers use devlease, and could not be started again without it:\n{}\
             Remove them first, or add --force.",
            lines.concat()
        )
    })
}

/// Returns whether there was anything to take out.
fn take_out(place: &Place, dry_run: bool) -> Result<bool> {
    let plan = place.removal()?;
    carry_out(&plan, dry_run)?;
    if !dry_run && rustix::process::geteuid().is_root() {
        place.forget(RECORDS.as_ref())?;
    }
    Ok(!plan.is_empty())
}

fn carry_out(plan: &Plan, dry_run: bool) -> Result<()> {
    if dry_run {
        write_raw(&plan.diff())?;
    } else {
        plan.apply()?.into_iter().try_for_each(say)?;
    }
    let restart = plan.restart.filter(|_| !dry_run && !plan.is_empty());
    plan.notes.iter().map(String::as_str).chain(restart).try_for_each(|line| tell(line, dry_run))
}

/// The output of a dry run is a patch, so remarks on it go to stderr.
fn tell(remark: &str, dry_run: bool) -> Result<()> {
    if dry_run {
        eprintln!("{remark}");
        return Ok(());
    }
    say(remark)
}
