//! Docker's daemon.json.
//!
//! <https://docs.docker.com/reference/cli/dockerd/#configure-runtimes>

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::json::{JsonFile, object_at};
use super::{NAME, Plan, Programs, Registration, Way, file_at, rootless_docker};

pub(super) const DEFAULT: &str = "default-runtime";

pub(super) fn register(path: &Path, way: Way, programs: &Programs) -> Result<Plan> {
    ensure!(
        way != Way::Hooks,
        "Docker has no setting for hooks. Leave out --hook to register the wrapper, or run \
         `devlease cdi generate`, which needs no change to Docker 28.2 and later"
    );
    let command = programs.wrapper()?;
    // Docker pastes a runtime that has arguments into a shell script, unquoted.
    let is_plain = |word: &String| shlex::try_quote(word).is_ok_and(|quoted| quoted == **word);
    ensure!(
        command.len() == 1 || command.iter().all(is_plain),
        "Docker can't run {command:?}, as it quotes none of it. Use paths without spaces or \
         special characters"
    );

    let mut plan = Plan::default();
    let mut daemon = read(path)?;
    plan.note_other_runtime(default_runtime(&daemon).unwrap_or_default());
    let runtime = object_at(&mut daemon.object, "runtimes")
        .and_then(|runtimes| object_at(runtimes, NAME))
        .context(daemon.file.unreadable())?;
    runtime.insert("path".into(), command[0].clone().into());
    // Arguments of the operator's own, such as --debug, stay.
    let old = runtime.get("runtimeArgs").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let ours = if old.first().is_some_and(|first| first == "--devlease-config") { 2 } else { 0 };
    let new = command[1..].iter().cloned().map(Value::from).chain(old.iter().skip(ours).cloned());
    let new: Vec<Value> = new.collect();
    if new != old {
        runtime.insert("runtimeArgs".into(), new.into());
    }
    if way == Way::DefaultWrapper {
        daemon.object.insert(DEFAULT.into(), NAME.into());
    }
    daemon.save(&mut plan)?;
    plan.restart = rootless_docker::has(path)
        .then_some("Reload your Docker, which stops no container: systemctl --user reload docker");
    Ok(plan)
}

pub(super) fn remove(path: &Path) -> Result<Plan> {
    let mut daemon = read(path)?;
    if default_runtime(&daemon) == Some(NAME) {
        match earlier_default(&daemon) {
            Some(name) => daemon.object.insert(DEFAULT.into(), name.into()),
            None => daemon.object.shift_remove(DEFAULT),
        };
    }
    if let Some(Value::Object(runtimes)) = daemon.object.get_mut("runtimes")
        && runtimes.shift_remove(NAME).is_some()
        && runtimes.is_empty()
    {
        daemon.object.shift_remove("runtimes");
    }
    let mut plan = Plan::default();
    daemon.save(&mut plan)?;
    // A reload leaves a setting as it is once its key has gone from the file.
    Ok(plan.or_restart(if rootless_docker::has(path) {
        "Restart your Docker, as a reload is not enough: systemctl --user restart docker"
    } else {
        "Restart Docker, as a reload is not enough: systemctl restart docker"
    }))
}

pub(super) fn registrations(path: &Path) -> Result<Vec<Registration>> {
    let daemon = read(path)?;
    let is_default = default_runtime(&daemon) == Some(NAME);
    let program = daemon.object.get("runtimes").and_then(|all| all[NAME]["path"].as_str());
    Ok(Vec::from_iter(program.map(|p| Registration::wrapper(&daemon.file.path, p, is_default))))
}

/// Where Docker keeps its containers, unless its command line says otherwise.
pub(super) fn data_root(path: &Path) -> Result<PathBuf> {
    let daemon = read(path)?;
    let named = daemon.object.get("data-root").and_then(Value::as_str).map(PathBuf::from);
    let own = || rootless_docker::data_root().filter(|_| rootless_docker::has(path));
    Ok(named.or_else(own).unwrap_or("/var/lib/docker".into()))
}

pub(super) fn read(path: &Path) -> Result<JsonFile> {
    JsonFile::read(&file_at(path, "daemon.json"))
}

pub(super) fn default_runtime(daemon: &JsonFile) -> Option<&str> {
    daemon.object.get(DEFAULT)?.as_str()
}

/// The default that devlease replaced, if Docker still knows it. With one that it doesn't know,
/// Docker refuses to start.
fn earlier_default(daemon: &JsonFile) -> Option<String> {
    let mut backups = daemon.file.backups().filter_map(|file| JsonFile::parse(file).ok());
    let before = backups.find(|backup| default_runtime(backup) != Some(NAME))?;
    let name = default_runtime(&before)?;
    let is_built_in = name == "runc" || name.starts_with("io.containerd.");
    (is_built_in || daemon.object.get("runtimes")?.get(name).is_some()).then(|| name.to_owned())
}
