//! `devlease hold`: keeps devices across commands.

use std::path::PathBuf;
use std::process::ExitCode;

use allocator_lib::{printable, span, uptime};
use anyhow::Result;

use super::Context;
use super::output::{listed, say};
use super::select::Labels;

/// Keep devices for a time, with no command
///
/// It returns once you have them. Work inside the lease with `devlease run --join`, or with join= in a
/// container's request. It ends when its time is up and nothing is inside, or with `devlease release`.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease hold gpu,for=4h --name mine
  devlease hold gpu,id=2,for=1h    # the card that you are on already")]
pub(super) struct Args {
    /// A request with a time limit
    request: String,
    /// A name to join it by
    #[arg(long)]
    name: Option<String>,
    /// Load this file of your own onto the FPGAs first, if their pool has own_ip set
    #[arg(long, value_name = "FILE")]
    ip: Option<PathBuf>,
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let leases = context.leases_with(args.ip.as_deref())?;
    let lease = leases.hold(args.name, &leases.request(&args.request)?, &context.asking())?;
    let labels = Labels::new(&leases);
    let devices = listed(lease.devices.iter().map(|it| labels.of_device(&it.pool, &it.id)));
    let left = lease.until.unwrap_or_default().saturating_sub(uptime());
    let left = span(std::time::Duration::from_secs_f64(left.as_secs_f64().round()));
    let id = printable(&lease.owner.id);
    say(format_args!(
        "Holding {devices} as {} for {left}\n  devlease run --join {id} -- COMMAND\n  devlease release {id}",
        lease.owner
    ))?;
    let all = leases.leases()?;
    for adopted in all.iter().filter(|it| it.joins.as_ref() == Some(&lease.id)) {
        say(format_args!("{} was on it already, and now runs inside the hold", adopted.owner))?;
    }
    Ok(ExitCode::SUCCESS)
}
