//! Runs a command under a cap on its memory, and shows how its cost grows with its input.

use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const CAP_BYTES: u64 = 256_000_000;
const ROUNDS: usize = 3;

pub(crate) struct Cost {
    time: Duration,
    /// The peak resident memory of the command, or of its largest child.
    megabytes: f64,
    /// The first line of its error, if it failed.
    refusal: Option<String>,
}

/// Runs `command` with only the variables that it sets. It may fail, but a crash or an abort panics.
pub(crate) fn cost(command: &Command) -> Cost {
    let account = tempfile::NamedTempFile::new().expect("a file");
    // The kernel's figure for a child of this program would include this program's own memory.
    let mut capped = Command::new("prlimit");
    capped.arg(format!("--data={CAP_BYTES}")).args(["time", "--quiet", "--format=%M", "--output"]);
    capped.arg(account.path()).arg(command.get_program()).args(command.get_args());
    capped.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    capped.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let began = Instant::now();
    let output = capped.stdout(Stdio::null()).output().expect("prlimit");
    let time = began.elapsed();

    let error = String::from_utf8_lossy(&output.stderr);
    let has_crashed = output.status.code().is_none_or(|code| code == 101 || code > 125);
    assert!(!has_crashed, "{command:?} ended with {} under the cap: {error}", output.status);
    let kibibytes = fs::read_to_string(account.path()).expect("the account");
    let megabytes = kibibytes.trim().parse::<f64>().expect("a size") * 1024.0 / 1e6;
    let first_line = || error.lines().next().unwrap_or_default().to_owned();
    Cost { time, megabytes, refusal: (!output.status.success()).then(first_line) }
}

/// Prints the cost at the `usual` size and at ten times it. Both must succeed.
pub(crate) fn tenfold(label: &str, usual: usize, run: impl Fn(usize) -> Cost) {
    let [small, large] = [usual, usual * 10].map(|size| quickest(|| run(size)));
    if let Some(refusal) = small.refusal.as_ref().or(large.refusal.as_ref()) {
        panic!("{label}: {refusal}");
    }
    let (time, memory) =
        (large.time.div_duration_f64(small.time), large.megabytes / small.megabytes);
    let missed = if time.max(memory) > 10.0 { ", MISSED" } else { "" };
    println!("  {:52}{small}", format!("{label}: {usual}"));
    println!("    {:<50}{large} {time:5.1}× {memory:4.1}×  (goal: 10×{missed})", usual * 10);
}

/// Prints the cost of one input, such as one at or past a limit, and whether it was refused.
pub(crate) fn single(label: &str, run: impl Fn() -> Cost) {
    let cost = quickest(run);
    println!("  {label:52}{cost}{}", if cost.refusal.is_some() { "  refused" } else { "" });
}

fn quickest(run: impl Fn() -> Cost) -> Cost {
    (0..ROUNDS).map(|_| run()).min_by_key(|cost| cost.time).expect("a round")
}

impl std::fmt::Display for Cost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:8.1} ms {:6.1} MB", self.time.as_secs_f64() * 1000.0, self.megabytes)
    }
}
