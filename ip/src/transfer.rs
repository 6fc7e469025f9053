//! Has another process talk to a server, so that no container's start pays for HTTP or TLS.
//!
//! That process is `devlease`, with [`ARGUMENT`]. It reads a [`Job`] as a line of JSON, and then
//! whatever it is to upload. It prints a line with the length of the answer, if that is known, and
//! then the answer. It fails with a line on stderr, and a [`Failure`] as its exit code.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fmt};

use allocator_lib::host::tool;
use allocator_lib::printable;
use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_no_new_privs,
};
use serde::{Deserialize, Serialize};

use crate::reference::Reference;

/// The only argument of a program that is to do a [`Job`].
pub const ARGUMENT: &str = "--transfer";

/// All that a download keeps of the environment: where the engines' credential files are.
const VARIABLES: [&str; 5] =
    ["HOME", "DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"];

static RUNS_HERE: AtomicBool = AtomicBool::new(false);

/// Says that this program does jobs itself, and so needs no `devlease` beside it.
pub fn runs_in_this_program() {
    RUNS_HERE.store(true, Ordering::Relaxed);
}

/// One attempt. It travels on stdin, as URLs may hold passwords and anyone can read a command line.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    /// What to do.
    pub task: Task,
    /// How to get there.
    pub route: Route,
    /// When to give up.
    pub limit: Duration,
}

/// What is asked of a server.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Task {
    /// The file at a URL.
    Get(String),
    /// A manifest. The answer is empty if it still has the digest that is given with it.
    GetManifest(Reference, Option<String>),
    /// A file of an artifact, by its digest.
    GetBlob(Reference),
    /// Upload a file of this digest and length, unless the repository has it.
    PutBlob(Reference, u64),
    /// Upload a manifest.
    PutManifest(Reference),
}

impl Task {
    /// Whether it uploads, which only a person's own command does.
    pub fn is_push(&self) -> bool {
        matches!(self, Self::PutBlob(..) | Self::PutManifest(_))
    }
}

/// How a server is reached.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Route {
    /// A proxy's URL.
    pub proxy: Option<String>,
    /// Certificates to trust, besides the host's.
    pub ca_file: Option<PathBuf>,
    /// The credential file to read, in place of the engines'.
    pub auth_file: Option<PathBuf>,
}

/// The kinds of failure that are told apart. Their numbers are those of sysexits.h.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// The server has no such thing.
    Missing = 66,
    /// It may pass: no name, no connection, a busy server, a transfer that broke or stalled.
    Passing = 75,
}

impl Failure {
    /// An error of this kind.
    pub fn because(self, message: impl fmt::Display) -> anyhow::Error {
        Failed(self, message.to_string()).into()
    }

    /// The kind that `error` was given, if any.
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        error.downcast_ref::<Failed>().map(|failed| failed.0)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct Failed(Failure, String);

/// Tasks that share a route and a time limit.
pub(crate) struct Transfer {
    route: Route,
    timeout: Duration,
    retries: u8,
    pub(crate) deadline: Instant,
}

impl Transfer {
    pub(crate) fn new(route: Route, timeout: Duration, retries: u8) -> Self {
        Self { route, timeout, retries, deadline: Instant::now() + timeout }
    }

    /// At each attempt, `read` gets the answer and its announced length.
    pub(crate) fn receive<T>(
        &self,
        task: &Task,
        read: impl Fn(&mut dyn Read, Option<u64>) -> Result<T>,
    ) -> Result<T> {
        self.retry(|| self.attempt(task, &|_| Ok(()), &read))
    }

    /// An answer that is kept in memory.
    pub(crate) fn receive_up_to(&self, task: &Task, limit: u64) -> Result<Vec<u8>> {
        self.receive(task, |answer, _| {
            let mut bytes = Vec::new();
            answer.take(limit + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= limit, "the answer is larger than {}", ByteSize(limit));
            Ok(bytes)
        })
    }

    /// At each attempt, `write` supplies the upload.
    pub(crate) fn send(
        &self,
        task: &Task,
        write: impl Fn(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.retry(|| self.attempt(task, &write, &|_, _| Ok(())))
    }

    fn retry<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let (mut attempts, mut pause) = (0_u32, Duration::from_millis(250));
        loop {
            let error = match attempt() {
                Err(error) if Failure::of(&error) == Some(Failure::Passing) => error,
                result => return result,
            };
            attempts += 1;
            if Instant::now() + pause >= self.deadline {
                let limit = humantime::format_duration(self.timeout);
                return Err(error.context(format!("its timeout of {limit} ran out")));
            }
            if attempts > self.retries.into() {
                return Err(error.context(format!("gave up after attempt {attempts}")));
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_secs(10));
        }
    }

    /// The answer comes through a pipe, which a [`tool::Tool`] doesn't offer: that way it is hashed
    /// and bounded as it arrives.
    fn attempt<T>(
        &self,
        task: &Task,
        write: &impl Fn(&mut dyn Write) -> Result<()>,
        read: &impl Fn(&mut dyn Read, Option<u64>) -> Result<T>,
    ) -> Result<T> {
        let limit = self.deadline.saturating_duration_since(Instant::now());
        let job = Job { task: task.clone(), route: self.route.clone(), limit };
        let line = serde_json::to_string(&job)? + "\n";
        let mut child = start(task)?;
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        let mut answer = BufReader::new(output);
        let talk = || {
            input.write_all(line.as_bytes())?;
            write(&mut input)?;
            drop(input);
            let mut length = String::new();
            answer.read_line(&mut length)?;
            read(&mut answer, length.trim().parse().ok())
        };
        let result = talk();
        if result.is_err() {
            child.kill()?;
        }
        let output = child.wait_with_output()?;
        let result = result?;
        if output.status.success() {
            return Ok(result);
        }
        let said = printable(String::from_utf8_lossy(&output.stderr).trim());
        let kinds = [Failure::Missing, Failure::Passing];
        Err(match kinds.into_iter().find(|kind| output.status.code() == Some(*kind as i32)) {
            Some(kind) => kind.because(said),
            None if said.is_empty() => anyhow!("the transfer ended with {}", output.status),
            None => anyhow!(said),
        })
    }
}

fn start(task: &Task) -> Result<Child> {
    let program = program()?;
    let mut command = Command::new(&program);
    if !task.is_push() {
        let kept = VARIABLES.iter().filter_map(|name| Some((name, env::var_os(name)?)));
        command.env_clear().envs(kept).env("PATH", tool::PATH);
    }
    command.arg0("devlease").arg(ARGUMENT);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    confine(&mut command).spawn().with_context(|| format!("cannot run {}", program.display()))
}

fn program() -> Result<PathBuf> {
    if RUNS_HERE.load(Ordering::Relaxed) {
        // This leads to the program even after an upgrade, or from another root.
        return Ok("/proc/self/exe".into());
    }
    let beside = env::current_exe().map(|us| us.with_file_name("devlease"));
    let found = beside.ok().filter(|path| path.is_file()).or_else(|| tool::find("devlease"));
    found.context("the program devlease downloads IP: install it beside this one")
}

/// It parses what a server sends, so of root's capabilities it keeps only the one that reading any
/// `ca_file` takes, and can gain no other.
#[expect(unsafe_code, reason = "a step between fork and exec")]
fn confine(command: &mut Command) -> &mut Command {
    let give_up = || -> io::Result<()> {
        let kept = capabilities(None)?.permitted & CapabilitySet::DAC_READ_SEARCH;
        let inheritable = CapabilitySet::empty();
        set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;
        Ok(set_no_new_privs(true)?)
    };
    // SAFETY: the closure makes three system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(give_up) }
}
