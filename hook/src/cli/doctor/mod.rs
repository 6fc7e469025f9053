//! `devlease doctor`: checks the host, and says how to mend what it finds.

mod engines;
mod fence;
mod host;
mod pools;

use std::fmt::{self, Display};
use std::process::ExitCode;

use allocator_lib::printable;
use anyhow::Result;
use devlease_config::Config;
use serde::Serialize;
use serde_json::json;

use super::Context;
use super::output::{self, BAD, BOLD, GOOD, WARNING, counted, exit_code, listed, say};

/// Check the host's set-up, and say how to mend it
///
/// It exits with 1 if a check fails, but not for a warning.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  devlease doctor
  devlease doctor --json | jq '.findings[] | select(.level != \"ok\")'")]
pub(super) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub(super) check: &'static str,
    pub(super) level: Level,
    message: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    Ok,
    Warning,
    Failure,
}

impl Finding {
    pub(super) fn ok(check: &'static str, message: impl Display) -> Self {
        Self { check, level: Level::Ok, message: format!("{message:#}"), fix: None }
    }

    pub(super) fn warning(
        check: &'static str,
        message: impl Display,
        fix: impl Into<String>,
    ) -> Self {
        Self { level: Level::Warning, fix: Some(fix.into()), ..Self::ok(check, message) }
    }

    pub(super) fn failure(
        check: &'static str,
        message: impl Display,
        fix: impl Into<String>,
    ) -> Self {
        Self { level: Level::Failure, ..Self::warning(check, message, fix) }
    }

    /// A failure whose error says what to do.
    pub(super) fn error(check: &'static str, error: impl Display) -> Self {
        Self { level: Level::Failure, ..Self::ok(check, error) }
    }
}

pub(super) fn run(args: Args, context: &Context) -> Result<ExitCode> {
    let mut findings = of_host(context);
    findings.extend(engines::all());
    let count = |level| findings.iter().filter(|finding| finding.level == level).count();
    let (failures, warnings) = (count(Level::Failure), count(Level::Warning));
    if args.json {
        output::json(&json!({"ok": failures == 0, "findings": findings}))?;
    } else {
        findings.iter().try_for_each(say)?;
        let summary = match (failures, warnings) {
            (0, 0) => "No problems".to_owned(),
            _ => format!("{}, {}", counted(failures, "failure"), counted(warnings, "warning")),
        };
        say(format_args!("\n{BOLD}{summary}{BOLD:#}"))?;
    }
    Ok(exit_code(failures == 0))
}

/// All but the engines. Whatever doesn't need the configuration is checked even if that is broken.
pub(super) fn of_host(context: &Context) -> Vec<Finding> {
    let mut findings = Vec::new();
    match context.config().and_then(|config| Ok((config, context.allocator()?))) {
        Ok((config, allocator)) => {
            findings.push(files(config));
            findings.extend(host::store(&allocator));
            findings.extend(host::runtimes(config));
            findings.extend(pools::all(config, &allocator));
            findings.push(fence::check(&allocator));
        }
        Err(error) => {
            let fix = "Correct it. Until then, no container that asks for a device can start";
            findings.push(Finding::failure("config", error, fix));
        }
    }
    findings.push(host::cgroups());
    findings
}

fn files(config: &Config) -> Finding {
    match config.files[..] {
        [] => Finding::ok("config", "there is no file, so the defaults apply"),
        _ => Finding::ok("config", listed(config.files.iter().map(|file| file.display()))),
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { check, level, message, fix } = self;
        let (word, style) = match level {
            Level::Ok => ("ok", GOOD),
            Level::Warning => ("warn", WARNING),
            Level::Failure => ("FAIL", BAD),
        };
        let fix = fix.iter().map(|fix| format!("{BOLD}Fix:{BOLD:#} {}", printable(fix)));
        let lines: Vec<_> = message.lines().map(printable).chain(fix).collect();
        write!(f, "{style}{word:4}{style:#}  {check:10}  {}", lines.join(&format!("\n{:18}", "")))
    }
}
