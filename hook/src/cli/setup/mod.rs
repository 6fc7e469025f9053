//! `devlease setup`: from a fresh install to a host on which a container has had a lease.

mod container;
mod steps;
mod test_pool;

use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use allocator_lib::host::is_host_root;
use anyhow::{Context as _, Result, bail, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use nix::sys::signal::{SigSet, Signal};

use self::container::Test;
use self::steps::{Step, Survey};
use self::test_pool::TestPool;
use super::doctor::{self, Finding, Level};
use super::output::{BOLD, exit_code, say, write_raw};
use super::{Context, status};
use crate::engines::Engine;

/// Register devlease with the host's engines, and test that with a container
///
/// It shows the devices, the engines and its changes, and asks first. It stops no container, and
/// restarts nothing. The test needs no network and no image, and uses none of the host's devices.
///
/// It can be repeated, and exits with 0 only if nothing is left to do.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease setup
  devlease setup --dry-run
  devlease setup --yes docker podman")]
pub(super) struct Args {
    /// Only these engines [default: all that are installed]
    #[arg(value_name = "ENGINE", ignore_case = true, value_parser = engine_of_the_host())]
    engines: Vec<Engine>,
    /// Don't ask
    #[arg(short, long)]
    yes: bool,
    /// Only show what it would do
    #[arg(long)]
    dry_run: bool,
    /// This is the test container's program
    #[arg(long, hide = true)]
    in_container: bool,
}

/// runc is not offered, but is understood, so that its refusal can say what to do instead.
fn engine_of_the_host() -> impl TypedValueParser<Value = Engine> {
    let values = Engine::value_variants()
        .iter()
        .filter_map(|it| Some(it.to_possible_value()?.hide(!Engine::OF_THE_HOST.contains(it))));
    PossibleValuesParser::new(values).try_map(|name| Engine::from_str(&name, true))
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    if args.in_container {
        return container::open_device().map(|()| ExitCode::SUCCESS);
    }
    ensure!(
        args.dry_run || is_host_root(),
        "setup changes the host. Run it as root, or add --dry-run"
    );
    let mut report = Report::default();
    show_host(&mut report, context)?;
    let survey = Survey::take(&args.engines, context)?;
    show_plan(&mut report, &survey)?;
    if args.dry_run {
        say("\nNothing was changed. To do this, leave out --dry-run.")?;
        return Ok(exit_code(!report.has_failed));
    }
    if !args.yes {
        ask()?;
        // Whatever was saved meanwhile would be overwritten.
        ensure!(
            Survey::take(&args.engines, context)?.diff() == survey.diff(),
            "an engine's file has been edited meanwhile, so nothing was changed. Run this again"
        );
    }
    uninterrupted(|| carry_out(&mut report, survey.steps, context))?;
    report.close(context)
}

/// Shows doctor's findings and the devices. Without a sound config, store and runtime, an engine
/// that went through devlease would be worse off than before.
fn show_host(report: &mut Report, context: &Context) -> Result<()> {
    heading("This host")?;
    let has_pools = context.config().is_ok_and(|config| !config.pools.is_empty());
    let mut is_sound = true;
    for mut finding in doctor::of_host(context) {
        if finding.check != "pool" {
            is_sound &= finding.level != Level::Failure;
        } else if !has_pools {
            finding.level = Level::Warning;
        }
        report.add(&finding)?;
    }
    ensure!(is_sound, "nothing was changed. Mend what has failed, and run this again");
    let socket = &context.config()?.socket;
    if !socket.exists() {
        report.add(&Finding::warning(
            "broker",
            format!("nothing listens on {}, so only root can lease", socket.display()),
            "systemctl start devlease.socket. Without systemd, run `devlease serve` at boot",
        ))?;
    }
    if has_pools {
        say(format_args!("\n{}", status::text(context)?))?;
    }
    Ok(())
}

fn show_plan(report: &mut Report, survey: &Survey) -> Result<()> {
    heading("Engines")?;
    survey.findings.iter().try_for_each(|finding| report.add(finding))?;
    heading("Changes")?;
    match survey.diff() {
        diff if diff.is_empty() => say("No file needs a change.")?,
        diff => write_raw(&diff)?,
    }
    survey.steps.iter().flat_map(Step::remarks).try_for_each(say)?;
    say("A test container then leases a simulated card, which is added for that moment.")
}

fn ask() -> Result<()> {
    ensure!(
        io::stdin().is_terminal(),
        "nothing was changed, as there is no terminal to ask on. To go ahead, add --yes"
    );
    // On stderr, where it is seen even if the output goes to a file.
    eprint!("\nGo ahead? [y/N] ");
    let answer = io::stdin().lines().next().transpose().context("cannot read the answer")?;
    match answer.unwrap_or_default().trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => bail!("nothing was changed"),
    }
}

/// Holds back Ctrl-C and its kin until `work` has cleared up after itself.
fn uninterrupted<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let signals = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGPIPE, Signal::SIGTERM];
    let signals = SigSet::from_iter(signals);
    signals.thread_block()?;
    let outcome = work();
    signals.thread_unblock()?;
    outcome
}

/// One engine's failure doesn't keep the others from their turn.
fn carry_out(report: &mut Report, steps: Vec<Step>, context: &Context) -> Result<()> {
    heading("Setting up")?;
    let mut tests = Vec::from_iter(steps.is_empty().then(|| Test::bare(None)).transpose()?);
    for step in steps {
        match step.carry_out() {
            Ok(test) => tests.push(test),
            Err(finding) => report.add_unfinished(&finding)?,
        }
    }
    if tests.is_empty() {
        return Ok(());
    }
    let pool = TestPool::add(context)?;
    tests.iter().try_for_each(|test| report.add(&test.run(&pool)))?;
    pool.remove(context)
}

/// Whether `condition` comes to hold before an engine can be given up on.
fn eventually(mut condition: impl FnMut() -> Result<bool>) -> Result<bool> {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition()? {
        if Instant::now() > deadline {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(true)
}

fn heading(title: &str) -> Result<()> {
    say(format_args!("\n{BOLD}{title}{BOLD:#}"))
}

/// Prints findings as they come, and remembers whether anything is left to do.
#[derive(Default)]
struct Report {
    has_failed: bool,
}

impl Report {
    fn add(&mut self, finding: &Finding) -> Result<()> {
        self.has_failed |= finding.level == Level::Failure;
        say(finding)
    }

    fn add_unfinished(&mut self, finding: &Finding) -> Result<()> {
        self.has_failed = true;
        say(finding)
    }

    fn close(self, context: &Context) -> Result<ExitCode> {
        // The configuration was read with any test pool that a killed run had left.
        let mut pools = context.config()?.pools.iter().map(|pool| pool.name.as_str());
        let verdict = match pools.find(|name| *name != test_pool::NAME) {
            _ if self.has_failed => {
                "Not ready yet. Do what is named above, and run this again.".into()
            }
            Some(pool) => format!("Ready. Containers ask with DEVLEASE_REQUEST={pool}."),
            None => {
                "Ready, and waiting for a device. GPUs and FPGAs are found by themselves.".into()
            }
        };
        heading(&verdict)?;
        Ok(exit_code(!self.has_failed))
    }
}
