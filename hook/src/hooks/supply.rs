//! Gives a created container the part of its grant that depends on its variables and its image.

use std::path::{Path, PathBuf};

use allocator_lib::Mount;
use anyhow::Result;
use devlease_vendors::supply::Supply;

use super::State;
use crate::live;
use crate::oci::spec::{arguments, flag_values};
use crate::oci::{Spec, SpecFile, supply};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    file: PathBuf,
    /// It runs in the container's namespaces, at the createContainer stage.
    #[arg(long)]
    inside: bool,
}

/// Runs as the DRA driver's createRuntime hook, on the `supply_file` of a grant that is
/// [settled for any container](supply::settle_for_any). Reads the container's state on stdin.
pub fn as_hook(file: &Path) -> Result<()> {
    let state = State::read()?;
    let spec = SpecFile::read(&state.bundle.join("config.json"))?.spec;
    // Each claim brings a hook. The first works for all, so that none takes away what another needs.
    let hooks = spec.list("/hooks/createRuntime").iter().map(arguments);
    let hooks = hooks.filter(|args| args.first() == Some(&"devlease-dra"));
    let files = hooks.flat_map(|args| flag_values(&args, "--supply")).map(Path::new);
    let files: Vec<_> = files.collect();
    if files.iter().position(|it| *it == file).is_some_and(|position| position > 0) {
        return Ok(());
    }
    let mut supplies = supply::read(file)?;
    for other in files.into_iter().filter(|it| *it != file) {
        supplies.extend(supply::read(other)?);
    }
    let wanted = supply::mounts(&supplies, &spec)?;
    let mut surplus = supply::fallback(&supplies);
    surplus.retain(|mount| wanted.iter().all(|it| it.container != mount.container));
    let (missing, rootfs) = (not_in(&spec, wanted), spec.rootfs(&state.bundle));
    let give = |pid| live::supply(Some(pid), &rootfs, &spec, &missing, &surplus, &supplies);
    state.pid().and_then(give).unwrap_or_else(|error| go_without(&state, &error));
    Ok(())
}

pub(super) fn run(state: &State, args: &Args) -> Result<()> {
    let spec = SpecFile::read(&state.bundle.join("config.json"))?.spec;
    let pid = if args.inside { None } else { Some(state.pid()?) };
    give(state, pid, &spec, &supply::read(&args.file)?);
    Ok(())
}

/// For a container that has been given its mounts since its runtime read `spec`.
pub(super) fn apply(state: &State, spec: &Spec, file: &Path) -> Result<()> {
    give(state, Some(state.pid()?), spec, &supply::read(file)?);
    Ok(())
}

fn give(state: &State, pid: Option<u32>, spec: &Spec, supplies: &[Supply]) {
    if let Err(error) = live::supply(pid, &spec.rootfs(&state.bundle), spec, &[], &[], supplies) {
        go_without(state, &error);
    }
}

fn not_in(spec: &Spec, mut mounts: Vec<Mount>) -> Vec<Mount> {
    let made = spec.list("/mounts").iter().filter_map(|mount| mount["destination"].as_str());
    let made: Vec<_> = made.map(Path::new).collect();
    mounts.retain(|mount| !made.contains(&&*mount.container));
    mounts
}

/// As under a sandboxing runtime or an old kernel, where the mounts have to serve.
fn go_without(state: &State, error: &anyhow::Error) {
    log::warn!("{} has the driver, but not in its linker's cache: {error:#}", state.id);
}
