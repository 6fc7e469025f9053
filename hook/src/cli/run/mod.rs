//! `devlease run`: a process of the host takes a lease.
//!
//! devlease starts a second copy of itself, which takes the lease under its own PID and then
//! becomes the command. So the lease is the workload's from its first moment to its last, whatever
//! happens to the first copy. That one only passes signals on, and sees to the release.

mod confine;
mod detach;
mod ending;

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use allocator_lib::{LeaseId, LifeSigns, Owner, OwnerKind, Process, Request};
use anyhow::{Context as _, Result, anyhow};
use devlease_config::Config;
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::{SigHandler, Signal, raise};

use self::detach::{DETACHED, Report};
use super::output::listed;
use super::{Context, output};
use crate::child;

/// Tells the second copy what it is. The first finds the lease again by this scope.
const SCOPE: &str = "DEVLEASE_RUN_SCOPE";

// The codes of env(1), timeout(1) and docker run.
const FAILED: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Run a command on the host with a lease
///
/// It gets DEVLEASE_DEVICES, DEVLEASE_NODES, DEVLEASE_HOLDER and the vendors' variables, and can open no
/// other device of its pools. The lease lasts until all that it has started has ended.
///
/// Signals and the exit code pass through. The code is 125 if there was no lease, 126 if the
/// command can't be run, and 127 if it isn't found, for which it doesn't queue.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease run gpu=2,wait=1h -- python train.py
  devlease run --name bring-up fpga,ip=vadd -- bash
  devlease run fpga --ip build/top.bit -- pytest
  devlease run --join bring-up -- ./watch-uart
  devlease run --detach gpu,for=2h -- python train.py --seed 7")]
pub(super) struct Args {
    /// What status calls the holder [default: the command's name]
    #[arg(long)]
    name: Option<String>,
    /// Run inside this lease of your own, and take nothing new
    #[arg(long, value_name = "HOLDER")]
    join: Option<String>,
    /// Load this file of your own onto the FPGAs first, if their pool has own_ip set
    #[arg(long, value_name = "FILE", conflicts_with = "join")]
    ip: Option<PathBuf>,
    /// Queue it in the background, and return. Without wait=, it waits as long as the host allows
    #[arg(long)]
    detach: bool,
    /// With --detach, where its output is appended [default: a new devlease-*.out]
    #[arg(long, value_name = "FILE", requires = "detach")]
    output: Option<PathBuf>,
    /// A request, as in DEVLEASE_REQUEST
    #[arg(required_unless_present = "join")]
    request: Option<String>,
    /// The command and its arguments
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let outcome = match (env::var(SCOPE), env::var(ending::OUTWAIT)) {
        (Ok(scope), _) => become_command(&args, scope, context),
        (_, Ok(scope)) => ending::outwait(context, &scope).map(|()| ExitCode::SUCCESS),
        _ if args.detach && env::var_os(DETACHED).is_none() => {
            detach::start(args.output.as_deref()).map(|()| ExitCode::SUCCESS)
        }
        _ => supervise_second_copy(&args, context),
    };
    Ok(outcome.unwrap_or_else(|error| {
        output::complain(&error);
        FAILED.into()
    }))
}

fn supervise_second_copy(args: &Args, context: &Context) -> Result<ExitCode> {
    if args.detach {
        // Its terminal's hang-up and keys no longer reach it.
        nix::unistd::setsid()?;
    }
    // Read now, as the file may change or break while the command runs.
    let allocator = context.leases()?;
    // Not our PID, which the lease may outlive.
    let scope = format!("run-{}", LeaseId::random()?);
    let us = env::current_exe().context("cannot tell where devlease is")?;
    let line: Vec<OsString> = [us.into()].into_iter().chain(env::args_os().skip(1)).collect();
    let line: Vec<_> = line.iter().map(OsString::as_os_str).collect();
    let status = child::supervise(&line, (SCOPE, &scope)).context("cannot start the command")?;
    // The command's own exit code matters more, and the next request reclaims the lease.
    if let Err(error) = ending::release_or_leave(&allocator, &scope)
        && status.code() != Some(FAILED.into())
    {
        log::warn!("cannot release the lease now: {error}");
    }
    Ok(end_like(status))
}

/// Dies of the command's signal, if it had one: a shell stops its script only when it sees that.
fn end_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal().and_then(|number| Signal::try_from(number).ok()) {
        // A core dump of ours would replace the command's.
        let _ = prctl::set_dumpable(false);
        super::set_action(signal, SigHandler::SigDfl);
        let _ = raise(signal);
    }
    child::exit_code(status).into()
}

/// Returns only if the command could not be started.
fn become_command(args: &Args, scope: String, context: &Context) -> Result<ExitCode> {
    let (pid, program) = (std::process::id(), &args.command[0]);
    let life = LifeSigns::default().or_running(pid)?;
    let mut owner = Owner::new(OwnerKind::Process, format!("pid-{pid}"), life);
    owner.program = Path::new(program).file_name().map(|name| name.to_string_lossy().into());
    (owner.scope, owner.name) = (scope, args.name.clone().or_else(|| owner.program.clone()));

    let report = Arc::new(Report::take()?);
    let mut request = request(args, context.config()?)?;
    // A slip must not queue for hours, or have a holder ended. But a vendor may yet add to PATH.
    let is_there = exists(program, env::var_os("PATH"));
    if !is_there {
        request.wait = Some(Duration::ZERO);
    }
    let allocator = context.leases_with(args.ip.as_deref())?;
    let mut asking = context.asking();
    if args.detach {
        let report = report.clone();
        asking.on_wait = Some(Arc::new(move |words| report.send(words)));
    }
    let grant = match allocator.acquire_with(&owner, &request, &asking) {
        Err(_) if !is_there => return Ok(cannot_run(program, &Errno::ENOENT.into())),
        grant => grant?,
    };
    if !allocator.is_brokered() {
        // Only now, so that no service that a vendor's tool has started counts as the command's.
        allocator.enclose(&grant.lease, Process::current()?)?;
    }
    grant.cpuset.as_ref().map_or(Ok(()), confine::to)?;
    grant.notes.iter().for_each(|note| log::warn!("{note}"));

    // So far we would die with the first copy, which takes a killed waiter out of the queue.
    prctl::set_pdeathsig(None)?;
    let mut variables = grant.variables(|name| env::var(name).ok());
    if is_there || exists(program, variables.get("PATH").map(Into::into)) {
        report.send(&format!("started on {}", listed(&grant.devices)));
    }
    variables.insert("DEVLEASE_HOLDER".into(), owner.id);
    let error = Command::new(program)
        .args(&args.command[1..])
        .envs(variables)
        .env_remove(SCOPE)
        .env_remove(DETACHED)
        .exec();
    Ok(cannot_run(program, &error))
}

/// Whether there is a file that `program` could mean, as execvp(3) looks for it.
fn exists(program: &OsStr, path: Option<OsString>) -> bool {
    if program.as_encoded_bytes().contains(&b'/') {
        return Path::new(program).exists();
    }
    env::split_paths(&path.unwrap_or("/bin:/usr/bin".into())).any(|it| it.join(program).exists())
}

fn cannot_run(program: &OsStr, error: &io::Error) -> ExitCode {
    output::complain(&anyhow!("cannot run {program:?}: {error}"));
    if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }.into()
}

fn request(args: &Args, config: &Config) -> Result<Request> {
    let join = args.join.iter().map(|holder| format!("join={holder}"));
    let items: Vec<_> = args.request.iter().cloned().chain(join).collect();
    let mut request = config.request(&items.join(","))?;
    request.wait = request.wait.or(args.detach.then_some(config.policy.max_wait));
    let named = config.user_variable.as_ref().and_then(|name| env::var(name).ok());
    let named = named.map(|user| allocator_lib::user_label(&user)).transpose();
    let named = named.map_err(anyhow::Error::msg)?.filter(|user| !user.is_empty());
    request.is_vouched = named.is_some();
    request.user = named.or(request.user);
    request.limits = confine::present_limits();
    Ok(request)
}
