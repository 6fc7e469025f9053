//! `devlease refresh`: renews the cache of discovery, and follows devices that are plugged in again.

use std::cell::Cell;
use std::env;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use allocator_lib::{
    Allocator, Containers, EVENT_TARGET, Followed, Lease, Node, NodeEdit, NodeNumber, Occasion,
    PoolName,
};
use anyhow::{Context as _, Result, bail};

use super::output::{counted, exit_code, for_each, listed, say};
use super::{Context, select};
use crate::replug::Live;
use crate::systemd;

/// Discover the devices again
///
/// It also brings the fence in line with the config, makes the links in /dev/char that systemd needs,
/// and gives holders the new nodes of devices that have been plugged in again.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease refresh
  devlease refresh gpu")]
pub(super) struct Args {
    /// Only these pools
    #[arg(value_name = "POOL")]
    pools: Vec<PoolName>,
    /// Only see to the holders and waiters that this new node concerns. For udev
    #[arg(long, value_name = "NODE")]
    added: Option<PathBuf>,
    /// The same for a node that has gone
    #[arg(long, value_name = "NODE", conflicts_with = "added")]
    removed: Option<PathBuf>,
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let allocator = context.allocator()?;
    if args.added.is_some() || args.removed.is_some() {
        // It may have gone again already.
        let added = args.added.and_then(|node| NodeNumber::of(&node).ok());
        allocator.tidy()?;
        return follow_for_udev(&allocator, added.map_or(Occasion::Removed, Occasion::Added));
    }
    let pools = select::pools(&allocator, &args.pools)?;
    // Discovery goes without a cache that it can't write, which here would be no refresh at all.
    allocator.check_store()?;
    if pools.is_empty() {
        say("There are no pools")?;
    }
    let discovered = for_each(pools, |pool| {
        let devices = &allocator.refresh(pool)?.devices;
        let paths = devices.iter().flat_map(|device| &device.nodes);
        let nodes = paths.filter_map(|path| Node::resolve(&NodeEdit::new(path)).ok());
        systemd::link_nodes(&nodes.collect::<Vec<_>>());
        let health = match devices.iter().filter(|device| !device.healthy).count() {
            0 => String::new(),
            unhealthy => format!(", {unhealthy} unhealthy"),
        };
        say(format_args!("Pool {}: {}{health}", pool.name, counted(devices.len(), "device")))
    });
    allocator.refresh_fence()?;
    let followed = report(allocator.follow(Occasion::Refresh, &Live(&allocator))?)?;
    Ok(exit_code([discovered, followed] == [ExitCode::SUCCESS; 2]))
}

/// The `SystemCallFilter` of systemd-udevd.service has no `@mount`, so what a container needs is left to
/// a unit of its own. Without systemd, udev has no such filter.
fn follow_for_udev(allocator: &Allocator, occasion: Occasion) -> Result<ExitCode> {
    if env::var_os("SEQNUM").is_none() || !systemd::is_running() {
        return report(allocator.follow(occasion, &Live(allocator))?);
    }
    let deferred = Deferred::default();
    let mut followed = allocator.follow(occasion, &deferred)?;
    if !deferred.0.get() {
        return report(followed);
    }
    followed.iter_mut().for_each(|it| it.errors.clear());
    report(followed)?;
    let mut unit = Command::new("systemd-run");
    unit.env("PATH", allocator_lib::host::tool::PATH);
    // This waits for its end as --wait does, but needs no D-Bus daemon.
    unit.args(["--quiet", "--collect", "--service-type=oneshot"]);
    let status = unit.arg(env::current_exe()?).args(env::args_os().skip(1)).status();
    Ok(exit_code(status.context("cannot run systemd-run")?.success()))
}

/// Leaves containers as they are, and notes whether any needs a change.
#[derive(Default)]
struct Deferred(Cell<bool>);

impl Containers for Deferred {
    fn take(&self, _: &Lease, _: &[NodeNumber]) -> Result<()> {
        self.0.set(true);
        bail!("that is left for later")
    }

    fn give(&self, _: &Lease, _: &[(usize, Vec<Node>)]) -> Result<()> {
        self.0.set(true);
        Ok(())
    }
}

fn report(followed: Vec<Followed>) -> Result<ExitCode> {
    let mut failures = Vec::new();
    for Followed { owner, left, returned, errors } in followed {
        if !left.is_empty() {
            log::warn!(target: EVENT_TARGET, "revoked {owner}: {} was unplugged", listed(&left));
            say(format_args!("Took the old nodes of {} from {owner}", listed(&left)))?;
        }
        if !returned.is_empty() && errors.is_empty() {
            log::info!(target: EVENT_TARGET, "returned {} to {owner}", listed(&returned));
            say(format_args!("Gave the new nodes of {} to {owner}", listed(&returned)))?;
        }
        errors.iter().for_each(|error| log::warn!(target: EVENT_TARGET, "{error:#}"));
        failures.extend(errors);
    }
    Ok(for_each(failures, Err))
}
