//! `devlease-nri`: leases devices to the containers of containerd and CRI-O, as their NRI plugin.
//!
//! An engine makes one call at a time, and holds up all its other containers meanwhile. So one thread
//! answers, always in time, and whatever may block is done on others.

mod adjustment;
mod background;
mod job;
mod launch;
mod leases;
mod messages;
mod plugin;
mod spec;
mod ttrpc;

use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use allocator_lib::{Liveness, Process};
use anyhow::{Context, Result};
use clap::Parser;
use devlease::engines::nri::Args;
use devlease::logging;
use devlease_config::PartialConfig;

use leases::Node;
use plugin::Plugin;

/// The time between two tries to reach the engine, or to start the server.
const PAUSE: Duration = Duration::from_millis(250);

fn main() -> ExitCode {
    let args = Args::parse();
    logging::init("devlease-nri", PartialConfig::read(args.config.as_deref()).syslog_socket);
    logging::echo_warnings();
    let outcome = run(&args).inspect_err(|error| log::error!("{error:#}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(args: &Args) -> Result<()> {
    if args.engine.is_none() {
        launch::become_script_if_linked()?;
    }
    let engine = args.engine.map(Process::with_pid).transpose().context("the engine has ended")?;
    let is_wanted = || {
        engine.is_none_or(|engine| engine.liveness() != Liveness::Dead)
            && args.script.as_ref().is_none_or(|script| script.exists())
    };
    let mut given = if engine.is_some() { launch::take_connection()? } else { None };
    if engine.is_some() && !args.kept {
        return launch::keep_running(given, is_wanted);
    }

    let mut plugin = Plugin::new(Arc::new(Node::new(args.config.as_deref(), &args.socket)?));
    let mut is_reported = false;
    while is_wanted() {
        let stream = given.take().map_or_else(|| UnixStream::connect(&args.socket), Ok);
        match stream.map_err(Into::into).and_then(|stream| plugin.serve(stream, is_wanted)) {
            // Containers go unserved until the next connection, so that is made at once.
            Ok(()) => is_reported = false,
            Err(error) => {
                if !std::mem::replace(&mut is_reported, true) {
                    log::warn!("waiting for an engine with NRI on {:?}: {error:#}", args.socket);
                }
                std::thread::sleep(PAUSE);
            }
        }
    }
    drop(plugin);
    background::finish();
    Ok(())
}
