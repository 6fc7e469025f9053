//! The top-level keys, which are about the whole host.

use std::path::PathBuf;
use std::time::Duration;

use allocator_lib::{FenceMode, FenceRules, NumaMode, Order, Policy, PoolName, numa};
use serde::Deserialize;

use crate::people::{Name, people};
use crate::{Config, GpusFlag, Guards, NamedDevices, Privileged};
use devlease_settings::optional_keys;
use devlease_settings::{Absolute, Limit, Program, Size, Time};

pub(crate) const STATE_DIR: &str = "/var/lib/devlease";
pub(crate) const SOCKET: &str = "/run/devlease.sock";
const MAX_IP_SIZE: u64 = 4 << 30;
const BOOT_GRACE: Duration = Duration::from_secs(90);

optional_keys! {
    /// The store, caches and volumes. Default: `"/var/lib/devlease"`.
    state_dir: Absolute,
    /// What the wrapper runs, by name or path. Default: runc, else crun.
    runtime: Program,
    /// Other runtimes that a vendor may ask for.
    allowed_runtimes: Vec<Program>,
    /// Folders of IP files, the preferred first. Default: `ip` in `state_dir`.
    ip_dirs: Vec<Absolute>,
    /// The largest IP file. Default: `"4Gi"`.
    max_ip_size: Size,
    /// Files of cosign's public keys. With any, only IP that one of them has signed is loaded.
    ip_signers: Vec<Absolute>,
    /// Give each vendor that is found, and that no pool names, a pool. The first fills `gpu` or
    /// `fpga`, and others take their own names. Defining `gpu` or `fpga` turns off detection of
    /// that kind. Default: `true`.
    detect: bool,
    /// Where the host's /sys, /proc and /dev are. Default: `"/"`.
    sysroot: Absolute,
    /// Where syslog listens. Default: `"/dev/log"`.
    syslog_socket: Absolute,
    /// For this long after a boot, requests wait for drivers that may still be loading. Default:
    /// `"90s"`.
    boot_grace: Time,
    /// The NUMA mode of containers that name none, even those without devices: `"off"`, `"prefer"`
    /// or `"bind"`. Default: `"off"`.
    numa: NumaMode,
    /// The nodes to bind to, each with `id`, `cpus` and `memory`. Default: the kernel's.
    numa_nodes: Nodes,
    /// How long a request without `wait` queues. Default: `"0s"`.
    default_wait: Time,
    /// The longest that any request queues. Default: `"24h"`.
    max_wait: Time,
    /// How long requests wait for devices that are being released. `wait=0s` skips this and
    /// `boot_grace`. Default: `"30s"`.
    settle: Time,
    /// The order of the queue: `"fifo"`, or `"fair"`, in which those who have held less lately go
    /// first. Default: `"fifo"`.
    order: Order,
    /// The users, besides root, who may ask for `priority=high`.
    high_priority_users: Vec<Name>,
    /// The groups that may.
    high_priority_groups: Vec<Name>,
    /// How long after its start a booking lapses, unless it is taken up. Default: `"15m"`.
    lapse_after: Limit,
    /// A program that gets events that concern people, such as notices, as JSON on stdin.
    notify: Absolute,
    /// Where the broker listens, and ordinary users' programs connect. Default:
    /// `"/run/devlease.sock"`.
    socket: Absolute,
    /// Which devices the kernel closes to all but their holders: `"leased"`, `"all"` or `"off"`.
    /// Default: `"leased"`.
    fence: FenceMode,
    /// The cgroup v2 folder below which the fence holds. Default: the root.
    fence_cgroup: Absolute,
    /// A variable that names a container's user, such as `"JUPYTERHUB_USER"`. It wins over `user=`.
    user_variable: Variable,
    /// Whether `DEVLEASE_REQUEST` counts, which images can set. Default: `true`.
    env_requests: bool,
    /// For a container that names a managed device, as with `--device`.
    named_devices: NamedDevices,
    /// How `docker run --gpus N` is read: as any N free GPUs, or with `"exact"` as the first N.
    gpus_flag: GpusFlag,
    /// The pool that `--gpus` draws on. Default: `"gpu"`.
    gpus_pool: PoolName,
    /// For a privileged container, which sees every device.
    privileged: Privileged,
}

impl Keys {
    pub(crate) fn detect(&self) -> bool {
        self.detect.unwrap_or(true)
    }
}

impl From<Keys> for Config {
    fn from(keys: Keys) -> Self {
        let mut policy = Policy::default();
        policy.default_wait = keys.default_wait.map_or(policy.default_wait, |time| time.0);
        policy.max_wait = keys.max_wait.map_or(policy.max_wait, |time| time.0);
        policy.settle = keys.settle.map_or(policy.settle, |time| time.0);
        policy.boot_grace = keys.boot_grace.map_or(BOOT_GRACE, |time| time.0);
        policy.numa = keys.numa.unwrap_or(policy.numa);
        policy.numa_nodes = keys.numa_nodes.unwrap_or_default().0;
        policy.sysroot = keys.sysroot.map_or(policy.sysroot, |root| root.0);
        policy.order = keys.order.unwrap_or_default();
        policy.high_priority =
            people(keys.high_priority_users, keys.high_priority_groups).unwrap_or_default();
        policy.lapse_after = keys.lapse_after.map_or(policy.lapse_after, |time| time.0);
        policy.notify = keys.notify.map(|program| program.0);
        let cgroup = keys.fence_cgroup.map(|folder| folder.0);
        policy.fence = Some(FenceRules { mode: keys.fence.unwrap_or_default(), cgroup });
        let socket: PathBuf = keys.socket.map_or_else(|| SOCKET.into(), |path| path.0);
        policy.load_socket = Some(load_socket(&socket));
        let state_dir: PathBuf = keys.state_dir.map_or_else(|| STATE_DIR.into(), |dir| dir.0);
        Self {
            path: None,
            files: Vec::new(),
            runtime: keys.runtime.map(|runtime| runtime.0),
            allowed_runtimes: keys.allowed_runtimes.into_iter().flatten().map(|it| it.0).collect(),
            ip_dirs: match keys.ip_dirs {
                Some(dirs) => dirs.into_iter().map(|dir| dir.0).collect(),
                None => vec![state_dir.join("ip")],
            },
            state_dir,
            max_ip_size: keys.max_ip_size.map_or(MAX_IP_SIZE, |size| size.0),
            ip_signers: keys.ip_signers.into_iter().flatten().map(|file| file.0).collect(),
            ip: Vec::new(),
            syslog_socket: keys.syslog_socket.map_or_else(|| "/dev/log".into(), |path| path.0),
            socket,
            user_variable: keys.user_variable.map(|variable| variable.0),
            env_requests: keys.env_requests.unwrap_or(true),
            guards: Guards {
                named_devices: keys.named_devices.unwrap_or_default(),
                gpus_flag: keys.gpus_flag.unwrap_or_default(),
                gpus_pool: keys.gpus_pool.unwrap_or_else(|| Guards::default().gpus_pool),
                privileged: keys.privileged.unwrap_or_default(),
            },
            policy,
            pools: Vec::new(),
            ip_from_container: Vec::new(),
            source: Default::default(),
        }
    }
}

/// Where a broker that listens on `socket` takes containers' loads.
pub fn load_socket(socket: &std::path::Path) -> PathBuf {
    socket.with_extension("load").join(allocator_lib::LOAD_SOCKET)
}

#[derive(Default, Deserialize)]
#[serde(try_from = "Vec<numa::Node>")]
struct Nodes(Vec<numa::Node>);

impl TryFrom<Vec<numa::Node>> for Nodes {
    type Error = String;

    fn try_from(mut nodes: Vec<numa::Node>) -> Result<Self, String> {
        nodes.sort_by_key(|node| node.id);
        match nodes.windows(2).find(|pair| pair[0].id == pair[1].id) {
            Some(pair) => Err(format!("two nodes have the id {}", pair[0].id)),
            None => Ok(Self(nodes)),
        }
    }
}

/// The name of an environment variable.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Variable(String);

impl TryFrom<String> for Variable {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = text.trim();
        if name.is_empty() || name.contains(['$', '=', ' ']) {
            return Err(format!(
                "{text:?} is not a variable's bare name, such as \"JUPYTERHUB_USER\""
            ));
        }
        Ok(Self(name.to_owned()))
    }
}
