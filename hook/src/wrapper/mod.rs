//! `devlease-runtime`: takes runc's command line, and wraps a low-level runtime.

mod command_line;
mod delete;
mod exec;
mod help;
mod launch;
mod note;
mod queued;
mod report;

use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{env, path};

use anyhow::{Context, Result, ensure};
use devlease_config::{Config, PartialConfig};

use self::command_line::CommandLine;
use self::help::CONFIG_FLAG;
pub use self::help::help;
use self::note::{Note, NoteFile};
use self::queued::QueuedFile;
use crate::oci::{Runtime, Session, WRAPPING};
use crate::{child, logging};

/// Names the runtime that the engine has run in the same `--root`. It has the containers that we haven't
/// created, and is wrapped unless the config names another.
pub(crate) const ENGINE_RUNTIME: &str = "DEVLEASE_ENGINE_RUNTIME";

/// One call of the wrapper.
struct Call<'a> {
    line: CommandLine<'a>,
    /// The file that `--devlease-config` names.
    config: Option<&'a Path>,
    /// The runtime's `--root`, as an absolute path.
    root: Option<PathBuf>,
}

/// Runs the program with the arguments after its name, and returns its exit code.
pub fn main(args: &[OsString]) -> u8 {
    let (config, args) = split_config(args);
    let line = CommandLine::parse(args);
    let root = line.value("root").and_then(|root| path::absolute(root).ok());
    let call = Call { line, config, root };
    call.run().unwrap_or_else(|error| {
        report::failure(&call.line, &error);
        1
    })
}

/// Engines can put arguments before their own, but not all can set a variable.
fn split_config(args: &[OsString]) -> (Option<&Path>, &[OsString]) {
    let joined =
        args.first().and_then(|arg| arg.to_str()?.strip_prefix(CONFIG_FLAG)?.strip_prefix('='));
    match (args, joined) {
        ([_, rest @ ..], Some(file)) => (Some(file.as_ref()), rest),
        ([flag, file, rest @ ..], _) if flag == CONFIG_FLAG => (Some(file.as_ref()), rest),
        _ => (None, args),
    }
}

impl Call<'_> {
    fn run(&self) -> Result<u8> {
        ensure!(
            env::var_os(WRAPPING).is_none(),
            "devlease-runtime cannot wrap itself, and its runtime has called it again. \
             Set runtime in the config to one that doesn't"
        );
        let command = self.line.command.map(|(command, _)| command);
        if let (Some("create" | "run" | "restore"), Some(id)) = (command, self.line.id()) {
            return launch::run(self, id);
        }
        match (command, self.find_note()) {
            (Some("delete"), Some((file, note))) => delete::run(self, &file, &note),
            (Some("exec"), Some((_, note))) => exec::run(self, &note),
            (_, Some((_, note))) => become_runtime(&note.runtime, self.line.args),
            (Some("delete" | "kill"), None) if self.cancel_creation() => Ok(0),
            (_, None) => {
                if command == Some("delete") {
                    let files = self.line.operands.iter().filter_map(|id| self.note_file(id));
                    files.for_each(|file| file.remove_if_empty());
                }
                let theirs = engines_runtime().filter(|_| !self.line.operands.is_empty());
                let runtime = theirs.map_or_else(|| self.config_and_runtime().1, Ok)?;
                become_runtime(&runtime, self.line.args)
            }
        }
    }

    /// The note of the container that the command is about. Whichever operand has one is the id,
    /// so that the flags of `update` and the like needn't be known.
    fn find_note(&self) -> Option<(NoteFile, Note)> {
        let found = |file: NoteFile| file.read().map(|note| (file, note));
        let mut notes = self.line.operands.iter().filter_map(|id| found(self.note_file(id)?));
        // Only `kill` has an operand after the id.
        if matches!(self.line.command, Some(("kill", _))) {
            notes.next()
        } else {
            notes.next_back()
        }
    }

    /// Ends the wait of the container that a `delete` or `kill` is about, if it is queued.
    fn cancel_creation(&self) -> bool {
        let [id, rest @ ..] = &self.line.operands[..] else { return false };
        let cancel = |note| QueuedFile::beside(&note).cancel(rest.first().copied());
        self.note_file(id).is_some_and(cancel)
    }

    fn note_file(&self, id: &OsStr) -> Option<NoteFile> {
        NoteFile::of(self.root.as_deref(), id)
    }

    fn load_config(&self) -> Result<Config> {
        load_config(self.config)
    }

    /// The config, and the runtime for new containers.
    ///
    /// With a broken config, containers that ask for nothing must still start. The runtime that it
    /// names may be their sandbox, so that is kept if it can be read.
    fn config_and_runtime(&self) -> (Result<Config>, Result<PathBuf>) {
        let (config, name) = load_config_or_part(self.config);
        let theirs = name.is_none().then(engines_runtime).flatten();
        let runtime = theirs.map_or_else(|| Runtime::find(name.as_deref()), Ok);
        if let (Err(error), Ok(runtime)) = (&config, &runtime) {
            let which = if name.is_some() { "its runtime" } else { "the default runtime" };
            log::warn!("the config is broken, so only {which} {runtime:?} is used: {error:#}");
        }
        (config, runtime)
    }

    /// What stands in for `--root`, if there is none.
    fn session(&self) -> Option<Session> {
        self.root.is_none().then(Session::current)
    }

    /// The runtime that has created the container of `note`.
    fn runtime_of(&self, note: &Note) -> Runtime {
        let (program, session) = (note.runtime.clone(), note.session.clone());
        Runtime { program, root: self.root.clone(), session }
    }
}

fn engines_runtime() -> Option<PathBuf> {
    Runtime::find(Some(&env::var(ENGINE_RUNTIME).ok()?)).ok()
}

fn load_config(file: Option<&Path>) -> Result<Config> {
    load_config_or_part(file).0
}

/// Starts the log too. With the config comes the runtime that it names, even if it is broken.
fn load_config_or_part(file: Option<&Path>) -> (Result<Config>, Option<String>) {
    let config = Config::load_undetected(file);
    let PartialConfig { runtime, syslog_socket, .. } =
        PartialConfig::of(config.as_ref().ok(), file);
    logging::init("devlease-runtime", syslog_socket);
    (config.map_err(Into::into), runtime)
}

/// Replaces this process with the runtime, and so returns only an error.
fn become_runtime(program: &Path, args: &[OsString]) -> Result<u8> {
    let error = Command::new(program).args(args).env(WRAPPING, "1").exec();
    Err(error).with_context(|| cannot_run(program))
}

/// Runs the runtime as a child, for when there is work left after it.
fn supervise_runtime(program: &Path, args: &[OsString]) -> Result<ExitStatus> {
    // A runtime takes over systemd's sockets only if LISTEN_PID names its own process.
    let is_activated = env::var("LISTEN_PID").is_ok_and(|it| it == std::process::id().to_string());
    let shell = ["/bin/sh", "-c", r#"LISTEN_PID=$$ exec "$0" "$@""#].map(OsStr::new);
    let shell = shell.into_iter().filter(|_| is_activated);
    let line = shell.chain([program.as_os_str()]).chain(args.iter().map(OsString::as_os_str));
    child::supervise(&line.collect::<Vec<_>>(), (WRAPPING, "1"))
        .with_context(|| cannot_run(program))
}

fn cannot_run(program: &Path) -> String {
    format!("cannot run the runtime {program:?}")
}
