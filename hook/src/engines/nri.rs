//! The script in an engine's folder of NRI plugins, by which it launches `devlease-nri`.
//!
//! <https://github.com/containerd/nri#plugin-registration>

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::text_file::TextFile;
use super::toml::{Layers, under};
use super::{Plan, Programs, Registration, Way, programs};

/// What the engine calls the plugin.
pub const NAME: &str = super::NAME;

/// Its place among the engine's plugins: late, so that the guards see the devices that others add.
pub const INDEX: &str = "90";

/// Where both engines listen for plugins unless they are told otherwise.
const DEFAULT_SOCKET: &str = "/var/run/nri/nri.sock";

const DEFAULT_FOLDER: &str = "/opt/nri/plugins";

/// Lease devices to the containers of containerd or CRI-O, as an NRI plugin
///
/// After `devlease configure ENGINE --nri` the engine runs this itself. Run in any other way, it
/// stays in the foreground, and connects to the engine whenever that is up.
#[derive(clap::Parser)]
#[command(name = "devlease-nri", version)]
pub struct Args {
    /// As devlease's --config
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The engine's socket for NRI plugins
    #[arg(long, value_name = "FILE", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,
    /// The engine that has launched the plugin, with a connection on stdin. The plugin ends with it
    #[arg(long, value_name = "PID", hide = true, requires = "script")]
    pub engine: Option<u32>,
    /// The script that the engine has run. The plugin ends when that has gone
    #[arg(long, value_name = "FILE", hide = true)]
    pub script: Option<PathBuf>,
    /// This is the child that a launched plugin keeps running
    #[arg(long, hide = true)]
    pub kept: bool,
}

/// What one engine calls NRI's settings.
pub(super) struct Keys {
    pub(super) table: &'static [&'static str],
    pub(super) folder: &'static str,
    pub(super) socket: &'static str,
    /// The switches that keep the plugin from working, each with the value that does.
    pub(super) obstacles: [(&'static str, bool); 2],
    /// The switches that together have the engine refuse the plugin's hooks.
    pub(super) no_hooks: [&'static str; 2],
}

/// The plugin's place in one engine.
pub(super) struct Script<'a> {
    pub(super) keys: &'a Keys,
    pub(super) layers: &'a Layers,
}

impl Script<'_> {
    pub(super) fn register(&self, programs: &Programs) -> Result<Plan> {
        self.check_settings()?;
        let socket = self.setting(self.keys.socket).unwrap_or_else(|| DEFAULT_SOCKET.into());
        let file = self.read()?;
        let more =
            [format!("--socket={socket}"), format!("--script={}", programs::text(&file.path)?)];
        let line = [programs.plugin()?, more.into()].concat();
        let command = shlex::try_join(line.iter().map(String::as_str))?;
        let script = format!("#!/bin/sh\n{}\n{}", self.mark(), launch(&command));
        let mut plan = Plan::default();
        plan.write_with_mode(&file, &script, 0o755);
        Ok(plan)
    }

    pub(super) fn remove(&self, plan: &mut Plan) {
        if let Some(file) = self.own() {
            plan.delete(&file);
        }
    }

    pub(super) fn registration(&self) -> Option<Registration> {
        let file = self.own()?;
        let program = shlex::split(&file.text())?.first()?.into();
        Some(Registration { way: Way::Plugin, file: file.path, program, entry: None })
    }

    fn check_settings(&self) -> Result<()> {
        let file_with = |keys: &[&str], value: bool| {
            let (item, file) = self.layers.find(&under(self.keys.table, keys))?;
            (item.as_bool() == Some(value)).then_some((keys.join("."), value, file))
        };
        let [validates, rejects] =
            self.keys.no_hooks.map(|key| file_with(&["default_validator", key], true));
        let obstacle =
            self.keys.obstacles.iter().find_map(|(key, value)| file_with(&[key], *value));
        match obstacle.or(validates.and(rejects)) {
            Some((key, value, file)) => bail!(
                "the NRI plugin can't work with `{key} = {value}` in {}. Make that {}, or register \
                 the wrapper instead",
                file.display(),
                !value
            ),
            None => Ok(()),
        }
    }

    /// The script, unless the operator or another engine has that name: they share their default folder.
    fn own(&self) -> Option<TextFile> {
        self.read().ok().filter(|file| file.text().lines().any(|line| line == self.mark()))
    }

    fn mark(&self) -> String {
        format!("# Written by devlease configure, for {:?}.", self.layers.edited.file.path)
    }

    /// It gets no backups, since the engine would launch those too.
    fn read(&self) -> Result<TextFile> {
        let folder = self.setting(self.keys.folder).unwrap_or_else(|| DEFAULT_FOLDER.into());
        let path = PathBuf::from(folder).join(format!("{INDEX}-{NAME}"));
        Ok(TextFile::read(&path)?.with_backups_in(None))
    }

    fn setting(&self, key: &str) -> Option<String> {
        self.layers.text(&under(self.keys.table, &[key]))
    }
}

/// Whether a plugin is running that an engine has launched by `script`.
pub(crate) fn is_running(script: &Path) -> bool {
    let argument = format!("--script={}", script.display());
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut lines = processes.filter_map(|it| fs::read_to_string(it.path().join("cmdline")).ok());
    lines.any(|line| line.split('\0').any(|it| it == argument))
}

/// The shell's lines that give `command` the connection with which an engine has launched the shell.
///
/// The engine kills what it has launched when an answer is late, and so only the shell.
pub fn launch(command: &str) -> String {
    format!("{command} --engine=\"$PPID\" <&3 3<&- &\nexec 3<&-\nwait\n")
}
