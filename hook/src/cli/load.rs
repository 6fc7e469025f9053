//! `devlease load`: programs the caller's own cards again.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use allocator_lib::{Asking, LEASE_DIR, LeasedIp};
use anyhow::Result;
use devlease_ip::HandedFile;

use super::Context;
use super::output::say;
use crate::{broker, progress};

/// Load a file of your own onto cards that you have leased
///
/// It works inside `devlease run` and in a container, and for your hold from anywhere on the host. The
/// pool must have own_ip set. You keep the cards, even if the load fails.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease load build/top.bit
  devlease load build/left.bit fpga:210319B0C0FE")]
pub(super) struct Args {
    /// The design. Its suffix says what format it is in
    file: PathBuf,
    /// Where [default: every card of the lease]
    #[arg(value_name = "POOL|DEVICE")]
    devices: Vec<String>,
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    // Only a container has that file, and it has neither config nor store.
    let loaded = if Path::new(LEASE_DIR).join("lease.json").exists() {
        let asking = Asking { progress: Some(progress::on_stderr()), ..Asking::default() };
        broker::load_from_container(&args.file, args.devices, &asking)?
    } else {
        let config = context.config()?;
        let file = HandedFile::read(&args.file, config.max_ip_size)?;
        context.leases()?.load(config, file, args.devices, &context.asking())?
    };
    for LeasedIp { device, ip, sha256, .. } in loaded {
        say(format_args!("{device} holds {ip} (sha256 {})", sha256.unwrap_or_default()))?;
    }
    Ok(ExitCode::SUCCESS)
}
