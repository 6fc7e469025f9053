//! `devlease explain`: what a request would get, without leasing.

use std::process::ExitCode;

use allocator_lib::{AcquireError, ClaimExplanation, Explanation, Request, printable};
use anyhow::Result;
use serde::Serialize;

use super::Context;
use super::output::{self, BAD, BOLD, GOOD, exit_code, listed, say};
use super::select::label;
use super::table::{Cell, Table};
use crate::broker::message::Operation;

/// Show what a request would get now, and why not each other device
///
/// It changes nothing, and exits with 1 if the request would be refused or queued.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease explain gpu=2,memory=40G
  devlease explain fpga,ip=vadd --json")]
pub(super) struct Args {
    /// A request, as in DEVLEASE_REQUEST
    request: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    request: String,
    granted: bool,
    #[serde(flatten)]
    explanation: Explanation,
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let request: Request = match context.config()?.request(&args.request) {
        Ok(request) => request,
        Err(error) => return refuse(args.request, anyhow::Error::new(error), args.json),
    };
    let allocator = context.leases()?;
    if request.join.is_some() {
        let why =
            anyhow::anyhow!("join= takes nothing new. `devlease status` shows what its holder has");
        return refuse(request.to_string(), why, args.json);
    }
    let explanation =
        match allocator.look::<Explanation>(Operation::Explain { request: request.to_string() }) {
            Ok(explanation) => explanation,
            Err(error) if matches!(error.downcast_ref(), Some(AcquireError::Store(_))) => {
                return Err(error);
            }
            Err(error) => return refuse(request.to_string(), error, args.json),
        };
    let granted = explanation.refusal.is_none();
    if args.json {
        output::json(&Report { request: request.to_string(), granted, explanation })?;
    } else {
        let claims = explanation.claims.iter().map(claim);
        say(claims.chain([verdict(&explanation)]).collect::<Vec<_>>().join("\n\n"))?;
    }
    Ok(exit_code(granted))
}

/// Reports a request that is refused before any device is looked at.
fn refuse(request: String, error: anyhow::Error, json: bool) -> Result<ExitCode> {
    if !json {
        return Err(error);
    }
    let mut explanation = Explanation::default();
    explanation.refusal = Some(format!("{error:#}"));
    output::json(&Report { request, granted: false, explanation })?;
    Ok(ExitCode::FAILURE)
}

fn claim(claim: &ClaimExplanation) -> String {
    let mut table = Table::new(["DEVICE", "CHOSEN", "REASON"]);
    for device in &claim.devices {
        let load = device.load.as_ref().filter(|_| device.chosen);
        let load = load.map(|ip| format!(", and would be programmed with {ip}"));
        table.row([
            Cell::new(label(&claim.pool, &device.id, &device.aliases)),
            if device.chosen { Cell::styled("yes", GOOD) } else { Cell::new("no") },
            Cell::new(format_args!("{}{}", device.reason, load.unwrap_or_default())),
        ]);
    }
    let heading = format!("{BOLD}Claim {}{BOLD:#}", printable(&claim.claim));
    let download = claim.download.as_ref().map(|ip| {
        format!("\n{ip} would be downloaded first, and only then is it known which cards it fits")
    });
    match claim.devices[..] {
        [] => format!("{heading}: the pool has no devices"),
        _ => format!("{heading}\n{table}{}", download.unwrap_or_default()),
    }
}

fn verdict(explanation: &Explanation) -> String {
    if let Some(refusal) = &explanation.refusal {
        if !explanation.ends.is_empty() {
            let holders = listed(explanation.ends.iter().cloned());
            return format!("{BAD}Not granted now:{BAD:#} it would start after ending {holders}");
        }
        // The indented lines say who has each device, as the tables above have done.
        let summary: Vec<_> = refusal.lines().filter(|line| !line.starts_with(' ')).collect();
        let text = if explanation.claims.is_empty() { refusal } else { &summary.join("\n") };
        return format!("{BAD}Not granted now:{BAD:#} {text}");
    }
    let chosen = explanation.claims.iter().flat_map(|claim| {
        let devices = claim.devices.iter().filter(|device| device.chosen);
        devices.map(|device| printable(&label(&claim.pool, &device.id, &device.aliases)))
    });
    let devices = Some(listed(chosen)).filter(|devices| !devices.is_empty());
    let binding = (explanation.cpuset.as_ref())
        .map(|set| format!(", bound to CPUs {} and memory nodes {}", set.cpus, set.mems));
    format!(
        "{GOOD}Would be granted:{GOOD:#} {}{}",
        devices.as_deref().unwrap_or("no device"),
        binding.unwrap_or_default()
    )
}
