//! Runs another program within a time limit, in a clean environment, and leaves nothing running.

mod output;
mod supervisor;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, PipeReader, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use crate::host::Progress;
use crate::host::call::Call;
use crate::host::progress::without_styles;
use crate::model::printable;
use anyhow::{Context, Result, anyhow};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, LinkNameSpaceType};

use self::output::{Stream, collect};
use self::supervisor::{Kept, Supervisor};

/// Where programs are looked for. Engines start runtimes and hooks with no `PATH`, or the
/// container's.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The most that a program may print on each stream.
pub const MAX_OUTPUT_BYTES: usize = 16 << 20;

/// How long a killed process gets to die. One that is stuck in a driver may never.
const DYING: Duration = Duration::from_millis(250);

/// The program `name` in [`PATH`].
pub fn find(name: &str) -> Option<PathBuf> {
    std::env::split_paths(PATH).map(|dir| dir.join(name)).find(|path| path.is_file())
}

/// A program to run once.
#[derive(Debug)]
pub struct Tool {
    command: Command,
    input: Vec<u8>,
    user_namespace: Option<File>,
    answers: bool,
}

/// How a program ended, and what it printed.
#[derive(Debug)]
pub struct Output {
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
    name: String,
}

impl Tool {
    /// The program at a path, or of that name in [`PATH`].
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", PATH).env("LC_ALL", "C").current_dir("/");
        Self { command, input: Vec::new(), user_namespace: None, answers: false }
    }

    /// Adds an argument.
    pub fn arg(self, arg: impl AsRef<OsStr>) -> Self {
        self.args([arg])
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    /// Sets the name that it finds itself called by.
    pub fn arg0(mut self, name: impl AsRef<OsStr>) -> Self {
        self.command.arg0(name);
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// Sets the folder that it runs in, which is `/` otherwise.
    pub fn current_dir(mut self, dir: impl AsRef<Path>) -> Self {
        self.command.current_dir(dir);
        self
    }

    /// Makes it run as root of a user namespace, with none of our ids and groups.
    pub fn user_namespace(mut self, namespace: File) -> Self {
        self.user_namespace = Some(namespace);
        self
    }

    /// Sets its standard input, which is empty otherwise.
    pub fn input(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.input = input.into();
        self
    }

    /// Says that its standard output is an answer for us, and is not shown as progress.
    pub fn answering(mut self) -> Self {
        self.answers = true;
        self
    }

    /// Runs it for a vendor's `call`, and returns its standard output if it succeeds.
    pub fn run(self, call: &Call) -> Result<String> {
        self.output(call)?.success()
    }

    /// Runs it for a vendor's `call`, and returns what it printed however it exits.
    pub fn output(self, call: &Call) -> Result<Output> {
        self.finish(call.deadline, call.limit, call.lock.as_deref(), call.progress.as_ref())
    }

    /// Runs it for at most `limit`, and returns what it printed however it exits.
    pub fn output_within(self, limit: Duration) -> Result<Output> {
        self.finish(Instant::now() + limit, limit, None, None)
    }

    /// A tool with a work `lock` is changing a device. So it outlives us until its deadline, and we
    /// never go on before it is dead. Any other dies with us.
    fn finish(
        mut self,
        deadline: Instant,
        limit: Duration,
        lock: Option<&File>,
        progress: Option<&Progress>,
    ) -> Result<Output> {
        let words = std::iter::once(self.command.get_program()).chain(self.command.get_args());
        let name =
            printable(&words.collect::<Vec<_>>().join(&OsString::from(" ")).to_string_lossy());
        let failed = || format!("cannot run `{name}`");
        let (mut child, [stdout, stderr]) = self.spawn(deadline, lock).with_context(failed)?;
        let mut streams = [
            Stream::new(stdout, progress.filter(|_| !self.answers)),
            Stream::new(stderr, progress),
        ];
        let collected = collect(&mut child, &mut streams, deadline, limit);
        if matches!(child.try_wait(), Ok(None)) {
            kill(Pid::from_raw(child.id().cast_signed()), supervisor::END)?;
        }
        let status = if lock.is_some() { Some(child.wait()?) } else { reap_promptly(child)? };
        let [stdout, stderr] = streams.map(Stream::into_text);
        let stuck = if status.is_none() { " but is stuck in the kernel" } else { "" };
        collected.map_err(|problem| anyhow!("`{name}` {problem}{stuck}{}", last_words(&stderr)))?;
        Ok(Output { status: status.with_context(failed)?, stdout, stderr, name })
    }

    /// Starts it, and returns its supervisor with its standard output and error.
    fn spawn(
        &mut self,
        deadline: Instant,
        lock: Option<&File>,
    ) -> io::Result<(Child, [PipeReader; 2])> {
        // A file, not a pipe: a program that never reads its input can't block us.
        let mut input = File::from(memfd_create("input", MemfdFlags::CLOEXEC)?);
        input.write_all(&self.input)?;
        input.rewind()?;
        let ((stdout, its_stdout), (stderr, its_stderr)) = (io::pipe()?, io::pipe()?);
        let kept = lock.map(|lock| Kept::copy(lock, [&stdout, &stderr])).transpose()?;
        let (supervisor, namespace) = (Supervisor::new(deadline, kept), self.user_namespace.take());
        let prepare = move || {
            supervisor.split()?;
            namespace.as_ref().map_or(Ok(()), become_root_of)
        };
        #[allow(unsafe_code)]
        // SAFETY: the closure makes only system calls, neither allocates nor takes a lock, and
        // keeps its descriptors open itself.
        unsafe {
            self.command.pre_exec(prepare);
        }
        let child = self.command.stdin(input).stdout(its_stdout).stderr(its_stderr).spawn()?;
        // The command has our copies of the ends that are written to.
        self.command.stdout(Stdio::null()).stderr(Stdio::null());
        Ok((child, [stdout, stderr]))
    }
}

fn become_root_of(namespace: &File) -> io::Result<()> {
    match thread::set_thread_groups(&[]) {
        // Without root, setgroups is forbidden, and the groups are the user's own.
        Ok(()) | Err(rustix::io::Errno::PERM) => {}
        Err(error) => return Err(error.into()),
    }
    thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?;
    thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    Ok(thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?)
}

/// How a child ended, if it has or does so promptly. Otherwise a thread waits for it.
fn reap_promptly(mut child: Child) -> io::Result<Option<ExitStatus>> {
    let deadline = Instant::now() + DYING;
    loop {
        match child.try_wait()? {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(1)),
            None => break,
            ended => return Ok(ended),
        }
    }
    let _ = std::thread::Builder::new().spawn(move || child.wait());
    Ok(None)
}

/// The end of what a program printed, on one line, ready to follow a sentence.
fn last_words(text: &str) -> String {
    let text = without_styles(text);
    // Of a line that was redrawn, a terminal would show only the last.
    let lines = text.lines().filter_map(|line| line.trim_end().rsplit('\r').next());
    let text = lines.collect::<Vec<_>>().join("\n");
    let start = text.char_indices().rev().nth(600).map_or(0, |(index, _)| index);
    let lines: Vec<&str> = text[start..].lines().map(str::trim).filter(|l| !l.is_empty()).collect();
    if lines.is_empty() { String::new() } else { format!(": {}", printable(&lines.join(" | "))) }
}

impl Output {
    /// The standard output if the program succeeded, and otherwise its [`failure`](Self::failure).
    pub fn success(self) -> Result<String> {
        if self.status.success() { Ok(self.stdout) } else { Err(self.failure()) }
    }

    /// An error that names the command, how it ended and the last that it said.
    pub fn failure(&self) -> anyhow::Error {
        let said = if self.stderr.trim().is_empty() { &self.stdout } else { &self.stderr };
        anyhow!("`{}` failed ({}){}", self.name, self.status, last_words(said))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    fn shell(script: &str, limit: Duration) -> Result<Output> {
        Tool::new("sh").args(["-c", script]).input("hello").output_within(limit)
    }

    const LONG: Duration = Duration::from_secs(60);

    #[test]
    fn a_tool_gets_its_input_and_none_of_our_environment() {
        let output = shell("cat; echo \"[$HOME$CARGO]\"", LONG).unwrap();
        assert_eq!(output.success().unwrap(), "hello[]\n");
    }

    #[test]
    fn a_failure_quotes_the_tool() {
        let message = shell("echo no card >&2; exit 3", LONG).unwrap().failure().to_string();
        assert!(message.ends_with("failed (exit status: 3): no card"), "{message}");
    }

    #[test]
    fn a_tools_fatal_signal_and_a_missing_tool_are_reported() {
        for (name, number) in [("TERM", 15), ("SEGV", 11), ("PIPE", 13)] {
            let output = shell(&format!("ulimit -c 0; kill -{name} $$"), LONG).unwrap();
            assert_eq!(output.status.signal(), Some(number));
        }
        let error = Tool::new("/nonexistent").output_within(LONG).unwrap_err();
        assert!(format!("{error:#}").contains("No such file"), "{error:#}");
    }

    #[test]
    fn a_tool_that_hangs_or_floods_is_killed() {
        let hung = shell("sleep 600", Duration::from_millis(50)).unwrap_err().to_string();
        assert!(hung.contains("did not finish in 50ms"), "{hung}");
        let flood = shell("yes", LONG).unwrap_err().to_string();
        assert!(flood.contains("more than 16 MiB"), "{flood}");
    }

    #[test]
    fn a_child_that_keeps_the_pipes_open_is_not_waited_for() {
        assert_eq!(shell("sleep 600 & echo done", LONG).unwrap().stdout, "done\n");
    }
}
