//! The programs of the tests with faults, in one static file: a vendor's plugin, a workload, a light
//! runtime, and the storm that calls devlease and kills it.
//!
//! The file lies in a host's folder `rig`, beside a file for each card and the log that they all write.
//! `tests/faults/rig` sets that up, and judges the log.

mod cards;
mod plugin;
mod runtime;
mod storm;
mod workload;

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;

use anyhow::{Result, bail};

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    PathBuf::from(std::env::args_os().next().expect("the program's path")).with_file_name("")
});

fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    run(&Vec::from_iter(args.iter().map(String::as_str))).unwrap_or_else(|error| {
        eprintln!("rig: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(args: &[&str]) -> Result<ExitCode> {
    match *args {
        ["--root", root, verb, ref rest @ ..] => return runtime::run(root.as_ref(), verb, rest),
        ["work", ip, count] => workload::run(ip, count.parse()?)?,
        ["storm", runtime, has_fence, calls, seed] => {
            storm::run(runtime.as_ref(), has_fence.parse()?, calls.parse()?, seed.parse()?)?;
        }
        [verb] => plugin::run(verb)?,
        _ => bail!("cannot understand {args:?}"),
    }
    Ok(ExitCode::SUCCESS)
}

/// Appends a line to the log in one write, so that the log has the order in which things happened.
fn log(line: impl AsRef<str>) {
    static LOG: LazyLock<File> =
        LazyLock::new(|| File::options().append(true).open(FOLDER.join("log")).expect("the log"));
    let line = line.as_ref().trim_end().replace('\n', " | ") + "\n";
    (&*LOG).write_all(line.as_bytes()).expect("write the log");
}

fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
