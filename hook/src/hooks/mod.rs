//! `devlease-hook`: the OCI hooks.

mod exec;
mod hide;
mod nodes;
mod poststop;
mod precreate;
mod prestart;
mod state;
pub mod supply;
mod vendor;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use allocator_lib::LeaseId;
use allocator_lib::host::cgroup;
use anyhow::Result;
use clap::{Parser, Subcommand};
use devlease_config::{Config, PartialConfig};

use self::state::State;
use crate::broker::Leases;
use crate::leasing::{client, lease};
use crate::logging;

/// Leases devices to a container, as an OCI hook.
#[derive(Debug, Parser)]
#[command(name = "devlease-hook", version)]
pub struct Cli {
    /// Use this config, and not /etc/devlease/config.toml.
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    stage: Stage,
}

#[derive(Debug, Subcommand)]
enum Stage {
    /// Lease devices to a container that has been created. Reads its state on stdin.
    ///
    /// List it at the prestart or the createRuntime stage, together with poststop.
    Prestart(prestart::Args),
    /// Write a lease into a spec, for Podman. Reads the spec on stdin, and prints the new one.
    Precreate(precreate::Args),
    /// Take back the devices of a container that has ended. Reads its state on stdin.
    Poststop {
        /// The lease that devlease wrote into the container's spec.
        #[arg(long, value_name = "TOKEN")]
        lease: Option<LeaseId>,
    },
    /// Copy nodes into a user namespace. devlease adds this hook to a spec itself.
    #[command(hide = true)]
    Nodes(nodes::Args),
    /// Have a container's loader find the driver. devlease adds this hook to a spec itself.
    #[command(hide = true)]
    Supply(supply::Args),
    /// Deny devices to a privileged container. devlease adds this hook to a spec itself.
    #[command(hide = true)]
    Hide(hide::Args),
    /// Add a container's lease to the process of a `podman exec`.
    #[command(hide = true)]
    Exec { process: PathBuf },
}

/// Runs the program.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let is_a_start = matches!(cli.stage, Stage::Prestart(_) | Stage::Precreate(_));
    match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let message = lease::message(&error);
            let _ = writeln!(io::stderr(), "{message}");
            if is_a_start {
                client::report_if_dropped(&message);
            }
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<()> {
    // This runs in every start that the wrapper has leased to, so it does no more than it must.
    let settled = match &cli.stage {
        Stage::Prestart(args) => args.settled_by_wrapper(),
        _ => None,
    };
    if settled.is_some() && cgroup::v2_root().is_none() {
        // crun before 1.17 fails the start if a hook has ended before it could write the state.
        io::copy(&mut io::stdin(), &mut io::sink())?;
        return Ok(());
    }
    let file = cli.config.as_deref();
    let needs_no_pools = settled.is_some() || matches!(cli.stage, Stage::Supply(_));
    let config = if needs_no_pools { Config::load_undetected(file) } else { Config::load(file) };
    let config = config.map_err(anyhow::Error::from);
    logging::init("devlease-hook", PartialConfig::of(config.as_ref().ok(), file).syslog_socket);
    match cli.stage {
        // crun and Podman drop a hook's stderr, so a refusal must reach syslog.
        Stage::Prestart(args) => {
            let state = State::read().inspect_err(refused("a container"))?;
            let outcome = match settled {
                Some(lease) => {
                    config.and_then(|it| prestart::admit(&Leases::of(&it)?, &state, &lease))
                }
                None => prestart::run(config, file, &state, &args),
            };
            outcome.inspect_err(refused(&state.id))
        }
        Stage::Precreate(args) => {
            precreate::run(config, file, &args).inspect_err(refused("a container"))
        }
        Stage::Poststop { lease } => {
            poststop::run(config, &State::read()?, lease.as_ref());
            Ok(())
        }
        Stage::Supply(args) => {
            let state = State::read()?;
            supply::run(&state, &args).inspect_err(refused(&state.id))
        }
        Stage::Hide(args) => hide::run(&State::read()?, args),
        Stage::Exec { process } => {
            exec::run(config, &process).inspect_err(|error| log::warn!("{error:#}"))
        }
        Stage::Nodes(args) => nodes::run(&State::read()?, &args),
    }
}

fn refused(id: &str) -> impl Fn(&anyhow::Error) {
    move |error| lease::log_refusal(id, error)
}
