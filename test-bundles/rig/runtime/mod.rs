//! A light runtime, with as much of runc as matters to devlease: its command line, hooks, a PID file,
//! and a process with a root, mounts and a v2 cgroup of its own. It confines nothing.

mod init;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use rustix::process::{Pid, WaitOptions, waitpid};
use serde_json::{Value, json};

use crate::{items, log, text};

struct Container<'a> {
    id: &'a str,
    /// Has the `record` once it is created, and the FIFO `start` until it is started.
    folder: PathBuf,
    cgroup: PathBuf,
}

pub(crate) fn run(root: &Path, verb: &str, args: &[&str]) -> Result<ExitCode> {
    let value = |flag| args.windows(2).find(|pair| pair[0] == flag).map(|pair| pair[1]);
    let id = if verb == "kill" { args.first() } else { args.last() }.context("no id")?;
    let it = Container { id, folder: root.join(id), cgroup: Path::new("/sys/fs/cgroup").join(id) };
    match verb {
        "create" | "run" => {
            let bundle = value("--bundle").context("no bundle")?;
            let pid = it.create(bundle.as_ref(), value("--pid-file"), verb == "create")?;
            if verb == "run" {
                let (_, status) = waitpid(Some(pid), WaitOptions::empty())?.context("no status")?;
                it.delete()?;
                return Ok(u8::try_from(status.exit_status().unwrap_or(137))?.into());
            }
        }
        "start" => it.start()?,
        "state" => println!("{}", it.state()?),
        "kill" => fs::write(it.cgroup.join("cgroup.kill"), "1")?,
        "delete" => it.delete()?,
        _ => bail!("no command {verb}"),
    }
    Ok(ExitCode::SUCCESS)
}

impl Container<'_> {
    fn create(&self, bundle: &Path, pid_file: Option<&str>, awaits_start: bool) -> Result<Pid> {
        let spec: Value = serde_json::from_slice(&fs::read(bundle.join("config.json"))?)?;
        fs::create_dir_all(&self.folder)?;
        fs::create_dir(&self.cgroup)?;
        let fifo = self.folder.join("start");
        let open_fifo = || -> Result<File> {
            mkfifoat(CWD, &fifo, Mode::RWXU)?;
            Ok(File::options().read(true).write(true).open(&fifo)?)
        };
        let start = awaits_start.then(open_fifo).transpose()?;
        let (pid, mut go_on) = init::spawn(&spec, bundle, &self.cgroup, start)?;

        let state = json!({
            "ociVersion": "1.0.2", "id": self.id, "status": "creating", "pid": pid.as_raw_pid(),
            "bundle": bundle,
        });
        let record = json!({"state": state, "poststop": spec["hooks"]["poststop"]});
        let mut finish = || {
            run_hooks(&spec["hooks"]["prestart"], &state)?;
            run_hooks(&spec["hooks"]["createRuntime"], &state)?;
            fs::write(self.folder.join("draft"), record.to_string())?;
            fs::rename(self.folder.join("draft"), self.folder.join("record"))?;
            pid_file.map_or(Ok(()), |file| fs::write(file, pid.as_raw_pid().to_string()))?;
            anyhow::Ok(go_on.write_all(b"\n")?)
        };
        finish().map(|()| pid).or_else(|error| self.destroy(record).and(Err(error)))
    }

    fn start(&self) -> Result<()> {
        ensure!(self.state()?["status"] == "created", "the container can't be started");
        let fifo = self.folder.join("start");
        let writer = rustix::fs::open(&fifo, OFlags::WRONLY | OFlags::NONBLOCK, Mode::empty())?;
        File::from(writer).write_all(b"\n")?;
        Ok(fs::remove_file(fifo)?)
    }

    fn record(&self) -> Result<Value> {
        let bytes = fs::read(self.folder.join("record")).context("container does not exist")?;
        Ok(serde_json::from_slice(&bytes)?)
    }

    fn state(&self) -> Result<Value> {
        let mut state = self.record()?["state"].take();
        let is_empty = fs::read(self.cgroup.join("cgroup.procs")).unwrap_or_default().is_empty();
        state["status"] = json!(match (is_empty, self.folder.join("start").exists()) {
            (true, _) => "stopped",
            (false, true) => "created",
            (false, false) => "running",
        });
        Ok(state)
    }

    fn delete(&self) -> Result<()> {
        self.destroy(self.record().unwrap_or_default())
    }

    fn destroy(&self, mut record: Value) -> Result<()> {
        while fs::remove_dir(&self.cgroup).is_err() && self.cgroup.exists() {
            let _ = fs::write(self.cgroup.join("cgroup.kill"), "1");
            std::thread::sleep(Duration::from_millis(1));
        }
        let _ = fs::remove_dir_all(&self.folder);
        let mut state = record["state"].take();
        (state["status"], state["pid"]) = (json!("stopped"), json!(0));
        if let Err(error) = run_hooks(&record["poststop"], &state) {
            eprintln!("rig: {error:#}");
        }
        Ok(())
    }
}

fn run_hooks(hooks: &Value, state: &Value) -> Result<()> {
    for hook in items(hooks) {
        let args: Vec<_> = items(&hook["args"]).iter().skip(1).map(text).collect();
        let stage = if args.contains(&"poststop") { "poststop" } else { "prestart" };
        let mut command = Command::new(text(&hook["path"]));
        command.args(args).env_clear().envs(variables(&hook["env"]));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
        log(format!("call hook {stage}: process {} for {}", child.id(), text(&state["id"])));
        // It may have been killed already.
        let _ = child.stdin.take().context("no pipe")?.write_all(state.to_string().as_bytes());
        let status = child.wait()?;
        ensure!(status.success(), "a {stage} hook has failed: {status}");
    }
    Ok(())
}

fn variables(env: &Value) -> impl Iterator<Item = (&str, &str)> {
    items(env).iter().filter_map(|it| text(it).split_once('='))
}
