//! A pool's devices, and the rules that a host sets for a pool and for all requests.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::device::{Condition, Device, Inventory};
use super::edits::NodeNumber;
use super::fence::{FenceMode, FenceRules};
use super::names::PoolName;
use super::numa;
use super::owner::Owner;
use super::people::{Allowed, People};
use super::request::{NumaMode, Request};

/// A pool, with what has been found out about its devices.
#[derive(Debug, Clone)]
pub(crate) struct PoolDevices {
    pub(crate) name: PoolName,
    /// Its vendor's kind.
    pub(crate) vendor: String,
    pub(crate) policy: PoolPolicy,
    pub(crate) capabilities: Capabilities,
    pub(crate) inventory: Arc<Inventory>,
    /// For each device, the numbers of those of its nodes that exist.
    pub(crate) numbers: Vec<Vec<NodeNumber>>,
    /// Whether the vendor was asked just now, so that `Device::ip` is current.
    pub(crate) is_fresh: bool,
    /// What inspections have found, by the device's position.
    pub(crate) conditions: BTreeMap<usize, Condition>,
    /// Whether an inspection could find anything.
    pub(crate) needs_inspection: bool,
    /// If the devices that ordinary leases have are left out, the numbers of their nodes.
    pub(crate) left_out: Option<Vec<NodeNumber>>,
}

impl PoolDevices {
    pub(crate) fn devices(&self) -> &[Device] {
        &self.inventory.devices
    }

    /// Why the device at `position` is unfit for work, if it is.
    pub(crate) fn fault(&self, position: usize) -> Option<&str> {
        match &self.devices()[position] {
            device if !device.healthy => {
                Some(device.status.as_deref().unwrap_or("no reason given"))
            }
            _ => self.conditions.get(&position)?.fault.as_deref(),
        }
    }

    /// The processes that were found on the device at `position` while it had no lease.
    pub(crate) fn unleased_pids(&self, position: usize) -> &[u32] {
        self.conditions.get(&position).and_then(|it| it.pids.as_deref()).unwrap_or_default()
    }

    /// Whether a device is cleared when it passes between users.
    pub(crate) fn clears(&self) -> bool {
        self.capabilities.clears && self.policy.reset != Reset::Never
    }

    /// Lets requests queue for devices that can't be looked at now, but not lease them.
    pub(crate) fn mark_unknown(&mut self, why: &str) {
        let devices = &mut Arc::make_mut(&mut self.inventory).devices;
        devices.iter_mut().for_each(|device| device.set_unhealthy(why));
    }
}

/// The rules of one pool.
#[derive(Debug, Clone)]
pub struct PoolPolicy {
    /// The limit on each vendor call, but for loads and resets.
    pub timeout: Duration,
    /// The limit on a load or a reset.
    pub program_timeout: Duration,
    /// The age at which cached discovery is renewed.
    pub refresh_after: Duration,
    /// Holders per device that ask for `shared`. With less than 2, there is no sharing.
    pub max_shared: usize,
    /// The most devices that one request may take.
    pub max_per_request: Option<usize>,
    /// The most devices that one user may hold.
    pub max_per_user: Option<usize>,
    /// When a device is wiped.
    pub reset: Reset,
    /// When an IP is loaded.
    pub reprogram: Reprogram,
    /// Start the workload even if its IP is missing or fails to load.
    pub lenient: bool,
    /// Pass over devices that a process is using without a lease.
    pub skip_open: bool,
    /// Who may lease from it, if not everyone.
    pub people: Option<People>,
    /// Who of them may load files of their own.
    pub own_ip: Allowed,
    /// Which of its devices the kernel closes, if that is not as for the whole host.
    pub fence: Option<FenceMode>,
    /// Whether a monitor may open its devices without holding them.
    pub observe: bool,
    /// The time of a request that names none.
    pub default_time: Option<Duration>,
    /// The longest time of a lease, with its extensions.
    pub max_time: Option<Duration>,
    /// How long a holder may be idle before it counts as overdue.
    pub idle_after: Option<Duration>,
    /// From the warning to the signal.
    pub notice: Duration,
    /// From the signal to SIGKILL.
    pub grace: Duration,
    /// Whether an overdue or idle holder is only warned, and never ended.
    pub warn_only: bool,
    /// The most that one user may have booked, as devices times hours.
    pub max_booked: Duration,
}

impl PoolPolicy {
    /// Leniency is for workloads. An operator's load that didn't happen would be reported as done.
    pub(crate) fn is_lenient_to(&self, owner: &Owner) -> bool {
        self.lenient && !owner.is_maintenance() && !owner.brings_ip
    }
}

impl Default for PoolPolicy {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            program_timeout: Duration::from_secs(180),
            refresh_after: Duration::from_secs(600),
            max_shared: 1,
            max_per_request: None,
            max_per_user: None,
            reset: Reset::BetweenUsers,
            reprogram: Reprogram::UnlessSure,
            lenient: false,
            skip_open: true,
            people: None,
            own_ip: Allowed::Nobody,
            fence: None,
            observe: false,
            default_time: None,
            max_time: None,
            idle_after: None,
            notice: Duration::from_secs(600),
            grace: Duration::from_secs(120),
            warn_only: false,
            max_booked: Duration::from_secs(168 * 3600),
        }
    }
}

/// When a device is wiped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reset {
    /// When it passes to another user, if its driver doesn't see to that.
    BetweenUsers,
    /// After every lease.
    Always,
    /// Not at all.
    Never,
}

/// When a lease's IP is loaded.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reprogram {
    /// Unless the card confirms that it holds it, or no holder since its load could change it.
    UnlessSure,
    /// For every lease.
    Always,
    /// Unless it was the last to be loaded there, as in Hadoop YARN.
    UnlessRemembered,
}

/// The rules for every request.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Policy {
    /// How long a request without `wait` queues.
    pub default_wait: Duration,
    /// The longest that a request queues, whatever it asks.
    pub max_wait: Duration,
    /// How long any request waits for devices that are about to be free.
    pub settle: Duration,
    /// For how long after a boot a request waits for drivers that may still be loading.
    pub boot_grace: Duration,
    /// The mode of a request without `numa`.
    pub numa: NumaMode,
    /// The NUMA nodes. With none, they are read from sysfs.
    pub numa_nodes: Vec<numa::Node>,
    /// The folder that stands for `/` when they are.
    pub sysroot: PathBuf,
    /// The fence. With none, the kernel is left alone.
    pub fence: Option<FenceRules>,
    /// The order of the queue.
    pub order: Order,
    /// Who besides root may ask for high priority.
    pub high_priority: People,
    /// How long after its start a booking lapses, unless it is taken up.
    pub lapse_after: Duration,
    /// The socket on which the broker takes containers' loads. They are given its folder.
    pub load_socket: Option<PathBuf>,
    /// The program that gets each event.
    pub notify: Option<PathBuf>,
}

/// The order in which requests of one priority are served.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// As they came.
    #[default]
    Fifo,
    /// Those whose users have held less lately go first.
    Fair,
}

impl Policy {
    /// How long `request` may queue for devices that others hold.
    pub fn wait_of(&self, request: &Request) -> Duration {
        request.wait.unwrap_or(self.default_wait).min(self.max_wait)
    }

    /// How long `request` may wait for devices that are about to be free.
    pub(crate) fn settle_of(&self, request: &Request) -> Duration {
        if request.wait == Some(Duration::ZERO) { Duration::ZERO } else { self.settle }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            default_wait: Duration::ZERO,
            max_wait: Duration::from_secs(24 * 3600),
            settle: Duration::from_secs(30),
            boot_grace: Duration::ZERO,
            numa: NumaMode::Off,
            numa_nodes: Vec::new(),
            sysroot: "/".into(),
            fence: None,
            order: Order::Fifo,
            high_priority: People::default(),
            lapse_after: Duration::from_secs(900),
            load_socket: None,
            notify: None,
        }
    }
}

/// The optional parts of its trait that a vendor has.
#[derive(Debug, Clone, Copy, Default)]
pub struct Capabilities {
    /// It has `choose`.
    pub chooses: bool,
    /// It has `program`.
    pub programs: bool,
    /// It has `reset`.
    pub resets: bool,
    /// Its driver leaves one process's data in the device's memory for the next, and `clear` wipes it.
    pub clears: bool,
    /// Its `reset` leaves data behind, so `clear` is still needed between users.
    pub resets_partly: bool,
    /// It has `usage`.
    pub reports_usage: bool,
    /// It has `inspect`.
    pub inspects: bool,
    /// What a container is given is not enough to load a design, so a card keeps its IP.
    pub guards_ip: bool,
    /// Holders get what loads the device, so nothing is known of its design from the grant on.
    pub lends_probe: bool,
    /// It lists only what is plugged in, so the devices that it has had are remembered.
    pub omits_unplugged: bool,
    /// It has `release`.
    pub releases: bool,
    /// A load or reset can change its nodes, so discovery must run again after one.
    pub renumbers: bool,
    /// Its nodes may be links, so a device is leased only if one of them is its own by number.
    pub follows_links: bool,
    /// The suffixes of the IP files that it loads. With none it takes any file, unparsed.
    pub formats: &'static [&'static str],
}

impl Capabilities {
    /// Those of a vendor that loads files with these suffixes.
    pub fn programming(formats: &'static [&'static str]) -> Self {
        Self { programs: true, formats, ..Self::default() }
    }

    /// Sets [`resets`](Self::resets).
    pub fn with_resets(self, resets: bool) -> Self {
        Self { resets, ..self }
    }

    /// Sets [`renumbers`](Self::renumbers).
    pub fn with_renumbers(self, renumbers: bool) -> Self {
        Self { renumbers, ..self }
    }
}
