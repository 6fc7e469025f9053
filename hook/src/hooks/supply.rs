//! Gives a created container the part of its grant that depends on its variables and its image.

use std::path::{Path, PathBuf};

use allocator_lib::Mount;
use anyhow::Result;

use super::State;
use crate::live;
use crate::oci::{Spec, SpecFile, supply};

#[derive(Debug, clap::Args)]
pub(super) struct Args {
    file: PathBuf,
    /// It runs in the container's namespaces, at the createContainer stage.
    #[arg(long)]
    inside: bool,
}

/// Runs as a createRuntime hook, on the `supply_file` of a grant. Reads the container's state on stdin.
pub fn as_hook(file: &Path) -> Result<()> {
    run(&State::read()?, &Args { file: file.into(), inside: false })
}

pub(super) fn run(state: &State, args: &Args) -> Result<()> {
    let spec = SpecFile::read(&state.bundle.join("config.json"))?.spec;
    let pid = if args.inside { None } else { Some(state.pid()?) };
    give(state, pid, &spec, &args.file, &[])
}

/// For a container that has been given `mounted` since its runtime read `spec`.
pub(super) fn apply(state: &State, spec: &Spec, file: &Path, mounted: &[Mount]) -> Result<()> {
    give(state, Some(state.pid()?), spec, file, mounted)
}

fn give(
    state: &State,
    pid: Option<u32>,
    spec: &Spec,
    file: &Path,
    mounted: &[Mount],
) -> Result<()> {
    let supplies = supply::read(file)?;
    let in_spec = spec.list("/mounts").iter().filter_map(|mount| mount["destination"].as_str());
    let made: Vec<_> =
        in_spec.map(Path::new).chain(mounted.iter().map(|it| &*it.container)).collect();
    let mut missing = supply::mounts(&supplies, spec)?;
    missing.retain(|mount| !made.contains(&&*mount.container));
    let rootfs = spec.rootfs(&state.bundle);
    match live::supply(pid, &rootfs, spec, &missing, &supplies) {
        // As under a sandboxing runtime or an old kernel, where LD_LIBRARY_PATH has to serve.
        Err(error) if missing.is_empty() => {
            log::warn!("{} has the driver, but not in its linker's cache: {error:#}", state.id);
            Ok(())
        }
        outcome => outcome,
    }
}
