//! `devlease status`: the devices, their holders and the queue.

mod page;
pub(super) mod tables;
pub(super) mod words;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use allocator_lib::{PoolName, Status};
use anyhow::Result;

use super::output::{self, say};
use super::{Context, select};
use crate::broker::Leases;
use page::page;
pub(super) use words::{Holders, holder, label, waiter};

/// Show the devices, who holds them and who waits
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease status
  devlease status gpu --watch
  devlease status --json | jq -r '.leases[].owner'")]
pub(super) struct Args {
    /// Show only these pools
    #[arg(value_name = "POOL")]
    pools: Vec<PoolName>,
    /// Print JSON; with --watch, one line for each change
    #[arg(long)]
    json: bool,
    /// Also show full ids, PCI addresses, nodes and PIDs, and cut nothing to fit
    #[arg(long, conflicts_with = "json")]
    wide: bool,
    /// Keep showing it until interrupted
    #[arg(short, long)]
    watch: bool,
    /// How often --watch looks
    #[arg(long, value_name = "TIME", default_value = "1s", requires = "watch")]
    interval: humantime::Duration,
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let allocator = context.leases()?;
    select::pools(&allocator, &args.pools)?;
    if args.watch {
        watch(&allocator, &args)?;
    } else if args.json {
        output::json(&of_pools(&allocator, &args.pools)?)?;
    } else {
        say(page(&of_pools(&allocator, &args.pools)?, args.wide))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// What the command prints for the whole host.
pub(super) fn text(context: &Context) -> Result<String> {
    Ok(page(&context.leases()?.status()?, false))
}

/// The status of these pools or, with none, of the whole host.
pub(super) fn of_pools(allocator: &Leases, pools: &[PoolName]) -> Result<Status> {
    let mut status = allocator.status()?;
    if !pools.is_empty() {
        status.pools.retain(|pool| pools.contains(&pool.name));
        status.devices.retain(|device| pools.contains(&device.pool));
        status.leases.retain(|lease| lease.devices.iter().any(|held| pools.contains(&held.pool)));
        status.waiting.retain(|waiter| waiter.pools.iter().any(|pool| pools.contains(pool)));
        status.bookings.retain(|it| it.claims.iter().any(|claim| pools.contains(&claim.pool)));
    }
    Ok(status)
}

/// Redraws a terminal. Anything else gets the status again whenever it has changed.
fn watch(allocator: &Leases, args: &Args) -> Result<()> {
    const HOME_AND_CLEAR: &str = "\x1b[H\x1b[J";
    // Lines that wrapped would push the top off the screen.
    const WRAP_OFF: &str = "\x1b[?7l";
    const WRAP_ON: &str = "\x1b[?7h";
    let redraws = !args.json && std::io::stdout().is_terminal();
    let mut shown = String::new();
    loop {
        let status = of_pools(allocator, &args.pools)?;
        let now = without_figures(status.clone())?;
        if redraws {
            let screenful = fit_to_terminal(&page(&status, args.wide));
            let screenful = output::for_stdout(screenful);
            output::write_raw(&format!("{HOME_AND_CLEAR}{WRAP_OFF}{screenful}{WRAP_ON}\n"))?;
        } else if now != shown && args.json {
            output::write_raw(&(serde_json::to_string(&status)? + "\n"))?;
        } else if now != shown {
            let time = humantime::format_rfc3339_seconds(std::time::SystemTime::now());
            say(format_args!("--- {time}\n{}", page(&status, args.wide)))?;
        }
        shown = now;
        std::thread::sleep((*args.interval).max(Duration::from_millis(10)));
    }
}

/// All of the status but what differs at every look.
fn without_figures(mut status: Status) -> Result<String> {
    for device in &mut status.devices {
        (device.busy, device.memory_used, device.power) = (None, None, None);
    }
    for lease in &mut status.leases {
        (lease.observed_seconds, lease.used_seconds, lease.idle_seconds) = (0.0, 0.0, 0.0);
    }
    Ok(serde_json::to_string(&status)?)
}

fn fit_to_terminal(page: &str) -> String {
    let rows = rustix::termios::tcgetwinsize(std::io::stdout()).map_or(0, |size| size.ws_row);
    let lines: Vec<&str> = page.lines().collect();
    match usize::from(rows).checked_sub(2).filter(|room| lines.len() > room + 1) {
        Some(room) => format!("{}\n({} more lines)", lines[..room].join("\n"), lines.len() - room),
        None => page.to_owned(),
    }
}
