//! `devlease ip`: the files that FPGAs are programmed with.

mod progress;
mod report;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use allocator_lib::{IpId, printable};
use anyhow::{Context as _, Result, bail, ensure};
use devlease_ip::{AddOptions, Build, BuildState, FileCatalogue, PushOptions};

use super::Context;
use super::output::{for_each, say};
use progress::with_bar;
pub(super) use report::Cards;
use report::Report;

/// List, add, publish and remove the files that FPGAs are programmed with
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease ip add build/vadd.xclbin
  devlease ip list")]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show every IP, and the cards that it fits
    #[command(after_help = "Examples:\n  devlease ip list\n  devlease ip list --json")]
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Check files, and copy them into the first of ip_dirs
    #[command(after_help = "Examples:
  devlease ip add vadd.xclbin
  devlease ip add --name vadd u250/top.xclbin u280/top.xclbin")]
    Add {
        /// The files. An overlay (.dtbo) of the same name comes along, and so do signatures
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
        /// The IP's name, and perhaps a version, as in vadd:1.4 [default: the file's, less its suffix]
        #[arg(long)]
        name: Option<IpId>,
        /// Overwrite the IP's file for the same board
        #[arg(long)]
        replace: bool,
        /// Take a file whatever its header says, for a plugin with a format of its own
        #[arg(long)]
        unchecked: bool,
    },
    /// Show what a file's header says, and why it fits each card or doesn't
    #[command(
        after_help = "Examples:\n  devlease ip inspect vadd\n  devlease ip inspect ./top.bit"
    )]
    Inspect {
        /// An IP, or any file
        #[arg(value_name = "NAME|FILE")]
        subject: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Download IP now, so that no container has to wait for it
    #[command(after_help = "Examples:\n  devlease ip fetch\n  devlease ip fetch vadd vadd:1.4")]
    Fetch {
        /// Only these of the configuration's [[ip]] entries, or versions of their artifacts
        #[arg(value_name = "NAME")]
        names: Vec<IpId>,
    },
    /// Publish files as an OCI artifact, with the credentials of `docker login`, and print its digest
    #[command(after_help = "Examples:
  devlease ip push registry.example/fpga/vadd:1.4 u250/top.xclbin u280/top.xclbin
  devlease ip push vadd:1.5 build/vadd.bit")]
    Push {
        /// The artifact, or the name of its [[ip]] entry and a version
        #[arg(value_name = "ARTIFACT")]
        target: String,
        /// A file for each board. Overlays (.dtbo) of the same name and signatures come along
        #[arg(value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
        /// Trust these certificates too
        #[arg(long, value_name = "FILE")]
        ca_file: Option<PathBuf>,
        /// Take files whatever their headers say, for a plugin with a format of its own
        #[arg(long)]
        unchecked: bool,
    },
    /// Delete an IP's files. Cards keep what they hold
    #[command(after_help = "Examples:
  devlease ip remove vadd
  devlease ip remove /var/lib/devlease/ip/vadd/u280.xclbin")]
    Remove {
        /// An IP, or the path of one of its files
        #[arg(value_name = "NAME|FILE", required = true)]
        subjects: Vec<PathBuf>,
    },
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let catalogue = &context.config()?.catalogue();
    match args.command {
        Command::List { json } => list(catalogue, &Cards::find(context)?, json),
        Command::Add { files, name, replace, unchecked } => {
            let (options, cards) = (AddOptions { name, replace, unchecked }, Cards::find(context)?);
            Ok(for_each(&files, |file| add(catalogue, &cards, file, &options)))
        }
        Command::Inspect { subject, json } => {
            inspect(catalogue, &Cards::find(context)?, &subject, json)
        }
        Command::Fetch { names } => fetch(catalogue, &names),
        Command::Push { target, files, ca_file, unchecked } => {
            let options = PushOptions { ca_file, unchecked };
            let pushed = with_bar("Pushing", |it| catalogue.push(&target, &files, &options, it))?;
            say(pushed).map(|()| ExitCode::SUCCESS)
        }
        Command::Remove { subjects } => {
            // All are found first, so that a slip in any name deletes nothing.
            let found = subjects.iter().map(|subject| stored(catalogue, subject));
            let builds = found.collect::<Result<Vec<_>>>()?.concat();
            Ok(for_each(&builds, |build| remove(catalogue, build)))
        }
    }
}

fn list(catalogue: &FileCatalogue, cards: &Cards, json: bool) -> Result<ExitCode> {
    let mut reports = Vec::new();
    let code = for_each(catalogue.names()?, |name| {
        reports.extend(builds_of(catalogue, &name)?.into_iter().map(|build| cards.judge(build)));
        Ok(())
    });
    match reports[..] {
        _ if json => report::json(&reports)?,
        [] if code != ExitCode::SUCCESS => {}
        [] => say("There is no IP. Add some with `devlease ip add FILE`.")?,
        _ => say(report::table(&reports))?,
    }
    Ok(code)
}

fn add(catalogue: &FileCatalogue, cards: &Cards, file: &Path, options: &AddOptions) -> Result<()> {
    let build = with_bar(shown(file), |progress| catalogue.add(file, options, progress))
        .with_context(|| format!("cannot add {}", shown(file)))?;
    let (name, place) = (build.ip.id.clone(), shown(&build.ip.path));
    say(format_args!("Added {name} as {place}. It fits {}", cards.judge(build).fitting()))
}

fn inspect(
    catalogue: &FileCatalogue,
    cards: &Cards,
    subject: &Path,
    json: bool,
) -> Result<ExitCode> {
    let builds = match as_name(catalogue, subject) {
        Some(name) => builds_of(catalogue, &name)?,
        None => vec![with_bar(shown(subject), |progress| catalogue.inspect(subject, progress))?],
    };
    let reports: Vec<Report> = builds.into_iter().map(|build| cards.judge(build)).collect();
    if json {
        report::json(&reports)?;
    } else {
        say(reports.iter().map(Report::in_full).collect::<Vec<_>>().join("\n\n"))?;
    }
    Ok(for_each(reports.iter().filter_map(Report::complaint), |complaint| bail!(complaint)))
}

fn fetch(catalogue: &FileCatalogue, names: &[IpId]) -> Result<ExitCode> {
    let mut sources = if names.is_empty() { catalogue.sources().to_vec() } else { Vec::new() };
    for name in names {
        let named = catalogue.sources_of(name)?;
        ensure!(
            !named.is_empty(),
            "IP \"{name}\" has no artifact or URL: give it an [[ip]] entry in the configuration"
        );
        sources.extend(named);
    }
    if sources.is_empty() {
        say("There is nothing to fetch: the configuration has no [[ip]] entry")?;
    }
    Ok(for_each(&sources, |source| {
        let (name, url) = (source.name(), printable(&source.to_string()));
        let builds = with_bar(name, |progress| catalogue.fetch(source, progress))
            .with_context(|| format!("cannot fetch {name} from {url}"))?;
        let problem = builds.iter().find_map(|build| match &build.state {
            BuildState::BadHeader(problem) => Some(problem),
            _ => None,
        });
        let digest =
            builds.iter().find_map(|it| it.ip.digest.as_ref()).filter(|it| !url.ends_with(*it));
        let digest = digest.map(|digest| format!("@{digest}")).unwrap_or_default();
        match problem {
            Some(problem) => say(format_args!("Fetched {name}, but {problem}")),
            None => say(format_args!("Fetched {name} from {url}{digest}")),
        }
    }))
}

/// The builds in the catalogue that `subject` stands for.
fn stored(catalogue: &FileCatalogue, subject: &Path) -> Result<Vec<Build>> {
    if let Some(name) = as_name(catalogue, subject) {
        return builds_of(catalogue, &name);
    }
    let build = catalogue.build_at(subject)?;
    let unknown = || format!("{} is no file in ip_dirs. See `devlease ip list`", shown(subject));
    Ok(vec![build.with_context(unknown)?])
}

fn remove(catalogue: &FileCatalogue, build: &Build) -> Result<()> {
    let name = &build.ip.id;
    if build.size.is_some() || build.url.is_none() {
        catalogue.remove(build)?;
        say(format_args!("Removed {}", shown(&build.ip.path)))?;
    }
    if build.url.is_some() {
        say(format_args!("{name} is downloaded again on demand until its [[ip]] entry is gone"))?;
    }
    Ok(())
}

/// A word is an IP's name, unless no IP has it and a file here does.
fn as_name(catalogue: &FileCatalogue, subject: &Path) -> Option<IpId> {
    let name = subject.to_str()?.parse().ok()?;
    (catalogue.names().is_ok_and(|names| names.contains(&name)) || !subject.is_file())
        .then_some(name)
}

fn builds_of(catalogue: &FileCatalogue, name: &IpId) -> Result<Vec<Build>> {
    with_bar(name, |progress| catalogue.builds(name, progress))
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}
