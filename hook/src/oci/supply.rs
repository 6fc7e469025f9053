//! The part of a grant that depends on the container's variables and image.

use std::path::Path;

use allocator_lib::{Grant, Mount};
use anyhow::{Context, Result};
use devlease_vendors::supply::{Supply, Variables};
use serde_json::Value;

use super::spec::{Spec, arguments, items};

/// What a lease's vendors have left in `file`.
pub(crate) fn read(file: &Path) -> Result<Vec<Supply>> {
    let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(file)?)?);
    read().with_context(|| format!("cannot read {file:?}, so the container's lease may have ended"))
}

/// The container's variables. As in runc, the last of a name counts.
pub(crate) fn variables(spec: &Spec) -> Variables<'_> {
    let own = spec.list("/process/env").iter().filter_map(|entry| entry.as_str()?.split_once('='));
    own.chain(hooks_capabilities(&spec.0)).collect()
}

/// The variable that stands for flags of NVIDIA's hook. containerd's clients ask by those alone.
pub(crate) fn hooks_capabilities(spec: &Value) -> Option<(&'static str, &'static str)> {
    let mut hooks = items(spec, "/hooks/prestart").iter().map(arguments);
    let flags = hooks.find(|args| args.iter().any(|it| it.ends_with("nvidia-container-cli")))?;
    let is_beyond_compute =
        |flag: &&str| matches!(*flag, "--video" | "--graphics" | "--display" | "--compat32");
    let wanted = if flags.iter().any(is_beyond_compute) { "all" } else { "compute,utility" };
    Some(("NVIDIA_DRIVER_CAPABILITIES", wanted))
}

/// The mounts that `supplies` have for the container, or why it must not start.
pub(crate) fn mounts(supplies: &[Supply], spec: &Spec) -> Result<Vec<Mount>> {
    let (mut mounts, variables) = (Vec::<Mount>::new(), variables(spec));
    for supply in supplies {
        mounts.extend(supply.mounts(&variables)?);
    }
    Ok(distinct(mounts))
}

/// The mounts that `supplies` have for a container that nobody has seen, and that a hook may not reach.
pub(crate) fn fallback(supplies: &[Supply]) -> Vec<Mount> {
    distinct(supplies.iter().flat_map(Supply::fallback).collect())
}

fn distinct(mut mounts: Vec<Mount>) -> Vec<Mount> {
    mounts.sort_by(|a, b| a.container.cmp(&b.container));
    mounts.dedup_by(|a, b| a.container == b.container);
    mounts
}

/// Moves the container's mounts into `grant`, for its runtime to make. The hook would refuse the same
/// containers, but crun and Podman don't show why.
pub(crate) fn settle(grant: &mut Grant, spec: &Spec) -> Result<()> {
    add_mounts(grant, |supplies| mounts(supplies, spec))
}

/// Gives `grant` the whole driver, for containers that are yet unknown. Under gVisor or Kata they keep it.
pub fn settle_for_any(grant: &mut Grant) -> Result<()> {
    add_mounts(grant, |supplies| Ok(fallback(supplies)))
}

fn add_mounts(
    grant: &mut Grant,
    choose: impl FnOnce(&[Supply]) -> Result<Vec<Mount>>,
) -> Result<()> {
    let Some(file) = &grant.supply_file else { return Ok(()) };
    let supplies = read(file)?;
    grant.mounts.extend(choose(&supplies)?);
    grant.mounts.sort_by_key(|mount| mount.container.components().count());
    grant.supply_file.take_if(|_| supplies.iter().all(Supply::is_empty));
    Ok(())
}
