//! `devlease uncordon`: puts devices back into service.

use std::process::ExitCode;

use allocator_lib::Mark;
use anyhow::Result;

use super::Context;
use super::output::say;
use super::select::Target;

/// Put cordoned or quarantined devices back into service
///
/// Naming a pool or a divided card leaves its devices' own cordons. A quarantined device that has a
/// `power_cycle` is turned off and on first, and stays quarantined if it doesn't come back.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease uncordon gpu:3
  devlease uncordon gpu")]
pub(super) struct Args {
    /// What to put back
    #[arg(value_name = "POOL|DEVICE", required = true)]
    targets: Vec<String>,
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let allocator = context.allocator()?;
    let targets = Target::find_all(&allocator, &args.targets)?;
    for target in &targets {
        if let Some(id) = &target.id
            && allocator.revive(&target.pool, id)?
        {
            say(format_args!("Power-cycled {target}, which ends its quarantine"))?;
            allocator.uncordon(&target.pool, Some(id))?;
            continue;
        }
        match allocator.uncordon(&target.pool, target.id.as_ref())?.is_empty() {
            true => say(format_args!("There was no cordon on {target}"))?,
            false => say(format_args!("Uncordoned {target}"))?,
        }
    }
    let parts = Target::parts(&allocator);
    let concerns = |mark: &&Mark| {
        let marked = Target::from(*mark);
        let related = |(part, card): &(Target, Target)| {
            (marked == *card && targets.contains(part))
                || (marked == *part && targets.contains(card))
        };
        let mut in_its_pool = targets.iter().filter(|target| target.pool == mark.pool);
        in_its_pool.any(|target| target.id.is_none() || mark.id.is_none())
            || parts.iter().any(related)
    };
    for mark in allocator.marks()?.iter().filter(concerns) {
        say(format_args!("Still {}: {} ({:?})", mark.kind, Target::from(mark), mark.reason))?;
    }
    Ok(ExitCode::SUCCESS)
}
