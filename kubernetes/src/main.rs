//! `devlease-dra`: offers a node's pools to Kubernetes, and leases what the scheduler picks.

mod admit;
mod capacity;
mod cdi;
mod claim;
mod driver;
mod grpc;
mod host;
mod jobs;
mod leases;
mod messages;
mod names;
mod parameters;
mod publish;
mod quantity;
mod slices;
mod survey;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use allocator_lib::{LeaseId, printable};
use anyhow::{Context, Result};
use clap::Parser;
use rustix::fs::Mode;
use rustix::process::umask;
use tokio::signal::unix::{SignalKind, signal};

use driver::Driver;
use host::Host;

/// The driver's name in slices, classes and claims.
const DRIVER: &str = "devlease.io";

/// Offers this node's devices to Kubernetes as the DRA driver devlease.io.
///
/// It reaches the API server as $KUBECONFIG says or, failing that, as its pod's service account.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// This node's name in the cluster
    #[arg(long, env = "NODE_NAME", value_name = "NAME", required_unless_present_any = ["admit", "supply"])]
    node_name: Option<String>,
    /// The configuration [default: /etc/devlease/config.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the node's / is mounted, in a container. Every other path is looked up there
    #[arg(long, value_name = "DIR")]
    host_root: Option<PathBuf>,
    /// The kubelet's --root-dir
    #[arg(long, value_name = "DIR", default_value = "/var/lib/kubelet")]
    kubelet_dir: PathBuf,
    /// A folder in which the container engine looks for CDI specs
    #[arg(long, value_name = "DIR", default_value = "/var/run/cdi")]
    cdi_dir: PathBuf,
    /// Let a container through the fence, as a hook. The driver adds this to a claim's CDI spec itself
    #[arg(long, value_name = "LEASE", hide = true)]
    admit: Option<LeaseId>,
    /// Give a container the driver, as a hook. That is added in the same way
    #[arg(long, value_name = "FILE", hide = true)]
    supply: Option<PathBuf>,
}

/// Dropping the runtime waits for blocking work, so a signal never cuts a load short.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    devlease_transfer::serve_if_asked();
    // The socket has the umask's mode from the moment that it is bound.
    umask(umask(Mode::all()) | Mode::WGRP | Mode::WOTH);
    log::set_logger(&Stderr).expect("the first logger");
    log::set_max_level(log::LevelFilter::Info);
    match run(Args::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(args: Args) -> Result<()> {
    if let Some(lease) = &args.admit {
        return admit::run(args.config.as_deref(), lease);
    }
    if let Some(file) = &args.supply {
        return devlease::hooks::supply::as_hook(file);
    }
    let node = names::node(&args.node_name.unwrap_or_default())?;
    let mut api = kube::Config::infer().await.context("cannot find the API server")?;
    // Longer than a watch lasts, so that only a dead connection reaches it.
    api.read_timeout = Some(Duration::from_secs(300));
    let shares_mounts = match &args.host_root {
        Some(root) => host::enter(root, &mut api)?,
        None => true,
    };
    let client = kube::Client::try_from(api).context("cannot use the API credentials")?;
    let socket = grpc::Socket::reserve(&args.kubelet_dir)?;
    let hook = admit::install(&args.kubelet_dir)?;
    let Args { config, cdi_dir, .. } = args;
    let host = Arc::new(Host { node, config, cdi_dir, hook, shares_mounts });
    let driver = Arc::new(Driver::new(host.clone(), client.clone()));
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        served = socket.serve(driver.clone()) => served,
        () = publish::keep_current(host, client) => Ok(()),
        () = driver.keep_sweeping() => Ok(()),
        _ = terminate.recv() => Ok(()),
        interrupted = tokio::signal::ctrl_c() => Ok(interrupted?),
    }
}

/// Gives up on API calls that take so long that the connection must be lost.
async fn ask_api<T>(calls: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = tokio::time::timeout(Duration::from_secs(30), calls).await;
    match answer.context("the API server did not answer in 30s")? {
        Err(kube::Error::Api(status)) => anyhow::bail!("the API server says: {}", status.message),
        answer => Ok(answer?),
    }
}

/// The log, whose lines the engine stamps with the time.
struct Stderr;

impl log::Log for Stderr {
    /// The libraries' errors come back as results, and are logged with their context.
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        ["devlease", "allocator_lib"].iter().any(|ours| metadata.target().starts_with(ours))
    }

    fn log(&self, record: &log::Record<'_>) {
        if self.enabled(record.metadata()) {
            let text = printable(&record.args().to_string());
            let _ = writeln!(std::io::stderr(), "{} {text}", record.level());
        }
    }

    fn flush(&self) {}
}
