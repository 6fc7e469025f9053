//! Reads Docker's record of a container: `config.v2.json` and `hostconfig.json` in its folder.
//!
//! Asking dockerd won't do, since it holds a container's lock while the runtime runs. It replaces
//! both files by rename at each change of state (moby's `Container.CheckpointTo`).

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use allocator_lib::Count;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::spec::Spec;

/// Docker pauses for at most a minute between two restarts.
const RESTART_TIME: Duration = Duration::from_secs(90);

/// For dockerd to stop its other containers, or the host to boot, and for dockerd to come up.
const DAEMON_TIME: Duration = Duration::from_secs(300);

/// What Docker has written down about one container.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Record {
    #[serde(skip)]
    folder: PathBuf,
    #[serde(rename = "ID")]
    id: String,
    name: String,
    created: String,
    path: String,
    config: Config,
    state: State,
    restart_count: u64,
    has_been_started_before: bool,
    has_been_manually_stopped: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Config {
    image: String,
    tty: bool,
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct State {
    running: bool,
    restarting: bool,
    dead: bool,
    exit_code: i64,
    /// Why its last start failed.
    error: String,
    finished_at: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct HostConfig {
    runtime: String,
    restart_policy: RestartPolicy,
    device_requests: Option<Vec<DeviceRequest>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct RestartPolicy {
    name: String,
    maximum_retry_count: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct DeviceRequest {
    driver: String,
    count: i64,
    #[serde(rename = "DeviceIDs")]
    ids: Option<Vec<String>>,
}

impl Record {
    /// That of the container `id`, if it is Docker's.
    pub fn of(spec: &Spec, id: &str) -> Option<Self> {
        // These files lie beside the record, or beside that of a container whose network it shares.
        let files = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];
        let mounts = spec.list("/mounts").iter();
        mounts.filter(|mount| files.iter().any(|it| mount["destination"] == *it)).find_map(
            |mount| {
                let containers = Path::new(mount["source"].as_str()?).parent()?.parent()?;
                let folder = containers.ends_with("containers").then(|| containers.join(id))?;
                Self::read(&folder).ok().filter(|record| record.id == id)
            },
        )
    }

    /// Those of all containers below Docker's `data-root`.
    pub fn all(data_root: &Path) -> impl Iterator<Item = Self> + use<> {
        let entries = fs::read_dir(data_root.join("containers")).into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(&entry.path()).ok())
    }

    fn read(folder: &Path) -> io::Result<Self> {
        Ok(Self { folder: folder.into(), ..parse(&folder.join("config.v2.json"))? })
    }

    /// The folder that it lies in.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Docker's `data-root`.
    pub fn data_root(&self) -> &Path {
        self.folder.ancestors().nth(2).unwrap_or(&self.folder)
    }

    /// The container's whole id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The container's name.
    pub fn name(&self) -> &str {
        self.name.trim_start_matches('/')
    }

    /// Its image, as the user has spelt it.
    pub fn image(&self) -> &str {
        &self.config.image
    }

    /// Its program. With `--init`, the spec has Docker's own in that place.
    pub fn program(&self) -> &str {
        &self.path
    }

    /// Whether it was given `--tty`.
    pub fn has_terminal(&self) -> bool {
        self.config.tty
    }

    /// One of its labels.
    pub fn label(&self, name: &str) -> Option<&str> {
        self.config.labels.as_ref()?.get(name).map(String::as_str)
    }

    /// When it was created.
    pub fn created(&self) -> SystemTime {
        time(&self.created)
    }

    /// When it last ended, or else was created.
    pub fn idle_since(&self) -> SystemTime {
        self.created().max(time(&self.state.finished_at))
    }

    /// Whether it has ever run.
    pub fn has_run(&self) -> bool {
        self.has_been_started_before
    }

    /// Whether it is its restart policy that starts it, and no client.
    pub fn is_restarting(&self) -> bool {
        self.state.restarting
    }

    /// Whether Docker starts it with the runtime of this name.
    pub fn has_runtime(&self, name: &str) -> bool {
        self.host_config().is_ok_and(|config| config.runtime == name)
    }

    /// How many GPUs it asks for, if it names none.
    pub fn gpu_count(&self) -> Option<Count> {
        let requests = self.host_config().ok()?.device_requests?;
        let names_gpus = |request: &DeviceRequest| {
            let is_gpu = |id: &String| id.starts_with("nvidia.com/") || id.starts_with("amd.com/");
            request.ids.iter().flatten().any(|id| request.driver != "cdi" || is_gpu(id))
        };
        let counts = requests.iter().filter(|request| request.count != 0);
        // Each count stands for the first cards, and -1 for all.
        let most = counts.map(|request| usize::try_from(request.count).unwrap_or(usize::MAX)).max();
        let most = most.filter(|_| !requests.iter().any(names_gpus))?;
        Some(if most == usize::MAX { Count::All } else { Count::Exactly(most) })
    }

    /// Whether it was given `--gpus`, in any form.
    pub fn has_gpus_flag(&self) -> bool {
        let requests = self.host_config().unwrap_or_default().device_requests;
        requests.iter().flatten().any(|request| request.driver != "cdi")
    }

    fn host_config(&self) -> io::Result<HostConfig> {
        parse(&self.folder.join("hostconfig.json"))
    }

    /// This follows moby's `RestartManager.ShouldRestart` and `Daemon.restore`.
    fn restarts_within(&self, policy: &RestartPolicy) -> Option<Duration> {
        let State { running, restarting, dead, exit_code, ref error, .. } = self.state;
        // Docker never repeats a start that has failed.
        if dead || self.has_been_manually_stopped || !self.has_run() || !error.is_empty() {
            return None;
        }
        let is_due = match (policy.name.as_str(), policy.maximum_retry_count) {
            ("always" | "unless-stopped", _) => true,
            // One that is still down as running has only just ended, or was cut off by a boot.
            ("on-failure", most) => {
                restarting
                    || (running || exit_code != 0) && (most == 0 || self.restart_count < most)
            }
            _ => false,
        };
        // Only a dockerd that is going down leaves such a container stopped.
        is_due.then_some(if restarting { RESTART_TIME } else { DAEMON_TIME })
    }
}

/// How soon Docker will start the container whose record lies in `folder` again, if it will.
pub(crate) fn returns_within(folder: &Path) -> Option<Duration> {
    let answer = Record::read(folder)
        .and_then(|record| Ok(record.restarts_within(&record.host_config()?.restart_policy)));
    match answer {
        // An ordinary user's `status` must not call free what root would keep.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Some(DAEMON_TIME),
        answer => answer.ok()?,
    }
}

fn parse<T: DeserializeOwned>(file: &Path) -> io::Result<T> {
    // The path comes from a spec, and reading a FIFO would hang.
    if !file.metadata()?.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    Ok(serde_json::from_slice(&fs::read(file)?)?)
}

/// Docker writes the year 1 for "never".
fn time(text: &str) -> SystemTime {
    humantime::parse_rfc3339(text).unwrap_or(SystemTime::UNIX_EPOCH)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn returns(policy: &str, most: u64, state: Value) -> bool {
        let json = json!({ "HasBeenStartedBefore": true, "RestartCount": 2, "State": state });
        let policy = RestartPolicy { name: policy.into(), maximum_retry_count: most };
        Record::deserialize(json).unwrap().restarts_within(&policy).is_some()
    }

    #[test]
    fn on_failure_returns_only_after_a_failure_with_retries_left() {
        assert!(returns("on-failure", 0, json!({ "ExitCode": 1 })));
        assert!(returns("on-failure", 3, json!({ "Running": true })));
        assert!(returns("on-failure", 2, json!({ "Running": true, "Restarting": true })));
        assert!(!returns("on-failure", 2, json!({ "ExitCode": 1 })));
        assert!(!returns("on-failure", 0, json!({ "ExitCode": 0 })));
    }

    #[test]
    fn failed_start_is_not_repeated() {
        assert!(returns("always", 0, json!({})));
        assert!(!returns("always", 0, json!({ "Error": "no such runtime" })));
        assert!(!returns("no", 0, json!({ "Running": true })));
    }
}
