//! The running dockerd of a daemon.json: how to reach it, and have it read that file again.
//!
//! <https://docs.docker.com/reference/cli/dockerd/#configuration-reload-behavior>

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use allocator_lib::host::tool::Tool;
use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::{NAME, docker};

const PID_FILE: &str = "/var/run/docker.pid";
const ADDRESS: &str = "unix:///var/run/docker.sock";
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

/// A dockerd that is running.
pub(crate) struct Dockerd {
    pid: Pid,
    /// What follows its name on its command line, with `--flag=value` as two words.
    words: Vec<String>,
    file: PathBuf,
    settings: Value,
}

impl Dockerd {
    /// The one that the file or folder `path` configures. Its socket may be systemd's, and a
    /// question there would start it.
    pub(crate) fn find(path: &Path) -> Result<Option<Self>> {
        let daemon = docker::read(path)?;
        let (file, settings) = (daemon.file.path, Value::from(daemon.object));
        let running = || {
            let pid = fs::read_to_string(settings["pidfile"].as_str().unwrap_or(PID_FILE)).ok()?;
            let pid = Pid::from_raw(pid.trim().parse().ok()?);
            let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
            let mut words = line.split('\0').flat_map(|word| word.splitn(2, '='));
            let is_dockerd = Path::new(words.next()?).ends_with("dockerd");
            is_dockerd.then(|| (pid, words.map(String::from).collect()))
        };
        Ok(running().map(|(pid, words)| Self { pid, words, file, settings }))
    }

    /// Refuses a dockerd that would overlook our settings, or not start again with them.
    pub(crate) fn check_command_line(&self) -> Result<()> {
        let file = self.file.display();
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if let Some(other) =
            self.values(&["--config-file"]).find(|it| real(it.as_ref()) != real(&self.file))
        {
            bail!(
                "dockerd reads {other}, not {file}. Register it there, and then run this again: \
                 devlease configure docker --as-default --path {}",
                shlex::try_quote(other)?
            );
        }
        let clashes = |word: &&String| ["--add-runtime", "--default-runtime"].contains(&&***word);
        if let Some(flag) = self.words.iter().find(clashes) {
            bail!(
                "dockerd runs with {flag}, and would refuse to start with runtimes in {file} too. \
                 Move that setting there, and restart Docker"
            );
        }
        Ok(())
    }

    /// `docker`, for this daemon whichever context its user has chosen.
    pub(crate) fn client(&self) -> Tool {
        let listed = self.settings["hosts"].as_array().into_iter().flatten();
        let mut hosts = self.values(&["-H", "--host"]).chain(listed.filter_map(Value::as_str));
        let address = hosts.find(|host| host.starts_with("unix:///")).unwrap_or(ADDRESS);
        Tool::new("docker").args(["--host", address])
    }

    /// Whether it runs devlease as its file says.
    pub(crate) fn is_up_to_date(&self) -> Result<bool> {
        let info = self.client().args(["info", "--format={{json .}}"]);
        let info = info.output_within(ANSWER_LIMIT)?.success()?;
        let info: Value = serde_json::from_str(&info).context("cannot read `docker info`")?;
        let command = |runtime: &Value| {
            let args = runtime["runtimeArgs"].as_array().cloned().unwrap_or_default();
            (runtime["path"].clone(), args)
        };
        Ok(command(&info["Runtimes"][NAME]) == command(&self.settings["runtimes"][NAME])
            && (info["DefaultRuntime"] == NAME || self.settings[docker::DEFAULT] != NAME))
    }

    /// Does what `systemctl reload docker` does, which stops no container and doesn't wait.
    pub(crate) fn reload(&self) -> Result<()> {
        kill(self.pid, Signal::SIGHUP).context("cannot signal dockerd")
    }

    fn values<'a>(&'a self, flags: &'a [&str]) -> impl Iterator<Item = &'a str> {
        let pairs = self.words.windows(2).filter(|pair| flags.contains(&pair[0].as_str()));
        pairs.map(|pair| pair[1].as_str())
    }
}
