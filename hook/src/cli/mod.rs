//! The command line of `devlease`. Each command has a file with its `Args` and its `run`.

mod book;
mod cancel;
mod cdi;
mod cleanup;
mod configure;
mod cordon;
mod doctor;
mod evict;
mod explain;
mod extend;
mod history;
mod hold;
mod import_yarn;
mod init;
mod ip;
mod load;
mod metrics;
mod output;
mod plugin;
mod program;
mod rebuild;
mod refresh;
mod release;
mod run;
mod select;
mod serve;
mod setup;
mod status;
mod table;
mod top;
mod topology;
mod unbook;
mod uncordon;
mod unfence;

use std::cell::OnceCell;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use allocator_lib::{Allocator, Asking, Caller};
use anyhow::Result;
use clap::Parser;
use devlease_config::Config;
use devlease_ip::HandedFile;
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::broker::Leases;
use crate::{logging, progress};

/// Leases FPGAs, GPUs and other devices to containers and commands
///
/// Commands that only look, or that concern your own leases, need no root. A device is POOL:ID, POOL:ALIAS, or an id that only one
/// pool has. A holder or waiter is its name, its id, or 4 or more digits of its hash. The exit code
/// is 1 after a failure, and 2 for a wrong command line.
#[derive(Parser)]
#[command(name = "devlease", version, max_term_width = 100, after_help = EXAMPLES)]
pub struct Cli {
    /// Read this in place of /etc/devlease/config.toml [env: DEVLEASE_CONFIG]
    #[arg(long, global = true, value_name = "FILE", display_order = 100)]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "Examples:
  devlease setup            # after installing
  devlease status           # who has the devices?
  devlease explain gpu=2    # why won't my container start?
  devlease doctor           # is this host set up well?
  devlease help run         # more on one command";

/// The help of each comes from its `Args`, and ends with "Examples:".
#[derive(clap::Subcommand)]
enum Command {
    Status(status::Args),
    Doctor(doctor::Args),
    Explain(explain::Args),
    Topology(topology::Args),
    History(history::Args),
    Metrics(metrics::Args),
    Run(run::Args),
    Hold(hold::Args),
    Load(load::Args),
    Release(release::Args),
    Book(book::Args),
    Unbook(unbook::Args),
    Extend(extend::Args),
    Top(top::Args),
    Ip(ip::Args),
    Program(program::Args),
    Setup(setup::Args),
    Configure(configure::Args),
    Cdi(cdi::Args),
    Cordon(cordon::Args),
    Uncordon(uncordon::Args),
    Cancel(cancel::Args),
    Evict(evict::Args),
    Refresh(refresh::Args),
    Cleanup(cleanup::Args),
    Rebuild(rebuild::Args),
    Unfence(unfence::Args),
    Init(init::Args),
    ImportYarn(import_yarn::Args),
    Plugin(plugin::Args),
    Serve(serve::Args),
}

impl Command {
    fn run(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Status(args) => status::run(args, context),
            Self::Doctor(args) => doctor::run(args, context),
            Self::Explain(args) => explain::run(args, context),
            Self::Topology(args) => topology::run(args, context),
            Self::History(args) => history::run(args, context),
            Self::Metrics(args) => metrics::run(args, context),
            Self::Run(args) => run::run(args, context),
            Self::Hold(args) => hold::run(args, context),
            Self::Load(args) => load::run(args, context),
            Self::Release(args) => release::run(args, context),
            Self::Book(args) => book::run(args, context),
            Self::Unbook(args) => unbook::run(args, context),
            Self::Extend(args) => extend::run(args, context),
            Self::Top(args) => top::run(args, context),
            Self::Ip(args) => ip::run(args, context),
            Self::Program(args) => program::run(args, context),
            Self::Setup(args) => setup::run(args, context),
            Self::Configure(args) => configure::run(args, context),
            Self::Cdi(args) => cdi::run(args, context),
            Self::Cordon(args) => cordon::run(args, context),
            Self::Uncordon(args) => uncordon::run(args, context),
            Self::Cancel(args) => cancel::run(args, context),
            Self::Evict(args) => evict::run(args, context),
            Self::Refresh(args) => refresh::run(args, context),
            Self::Cleanup(args) => cleanup::run(args, context),
            Self::Unfence(args) => unfence::run(args, context),
            Self::Rebuild(args) => rebuild::run(args, context),
            Self::Init(args) => init::run(args, context),
            Self::ImportYarn(args) => import_yarn::run(args, context),
            Self::Serve(args) => serve::run(args, context),
            Self::Plugin(args) => plugin::run(args, context),
        }
    }
}

/// The whole program. It exits with 1 after a failure, and with 2 after a wrong command line.
pub fn main() -> ExitCode {
    // Rust ignores this signal, which would turn `devlease history | head` into an error.
    set_action(Signal::SIGPIPE, SigHandler::SigDfl);
    let Cli { config, command } = Cli::parse();
    let from_env = || std::env::var_os("DEVLEASE_CONFIG").filter(|path| !path.is_empty());
    let context =
        Context { path: config.or_else(|| from_env().map(PathBuf::from)), config: OnceCell::new() };
    command.run(&context).unwrap_or_else(|error| {
        output::complain(&error);
        ExitCode::FAILURE
    })
}

/// Has a signal ignored, or gives it its default action.
#[expect(unsafe_code, reason = "it changes a signal's handler")]
fn set_action(of: Signal, to: SigHandler) {
    assert!(matches!(to, SigHandler::SigDfl | SigHandler::SigIgn));
    // SAFETY: neither action runs our code, and the handler that it replaces is not looked at.
    let _ = unsafe { signal(of, to) };
}

/// What every command is given. The configuration is read only for those that ask.
struct Context {
    path: Option<PathBuf>,
    config: OnceCell<Config>,
}

impl Context {
    /// The file that `--config` or `DEVLEASE_CONFIG` names. It need not exist.
    fn config_path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    fn config(&self) -> Result<&Config> {
        if let Some(config) = self.config.get() {
            return Ok(config);
        }
        let config = Config::load(self.config_path())?;
        logging::init("devlease", Some(config.syslog_socket.clone()));
        logging::echo_warnings();
        Ok(self.config.get_or_init(|| config))
    }

    /// Who has typed the command.
    fn caller(&self) -> Caller {
        Caller::current()
    }

    /// For a request of the caller's, who is told on stderr while it waits and its cards are loaded.
    fn asking(&self) -> Asking {
        let tell = |words: &str| _ = writeln!(std::io::stderr(), "devlease: {words}");
        let (caller, progress) = (Some(self.caller()), Some(progress::on_stderr()));
        Asking { caller, progress, on_wait: Some(Arc::new(tell)), ..Asking::default() }
    }

    /// For what any user may do.
    fn leases(&self) -> Result<Leases> {
        Leases::of(self.config()?)
    }

    /// The same for a request that may come with a `file` to load.
    fn leases_with(&self, file: Option<&Path>) -> Result<Leases> {
        let (config, leases) = (self.config()?, self.leases()?);
        let Some(path) = file else { return Ok(leases) };
        Ok(leases.with_file(config, HandedFile::read(path, config.max_ip_size)?))
    }

    /// For what only root may do.
    fn allocator(&self) -> Result<Allocator> {
        crate::oci::allocator(self.config()?)
    }
}
