//! Requests: what a container asks for.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::names::{DeviceId, IpId, PoolName};
use super::numa;
use super::terms::{Terms, spell};

/// Claims that are granted together or not at all.
///
/// ```
/// use allocator_lib::{Count, Request};
///
/// let request: Request = "GPU=2, memory=40G; fpga, ip=vadd".parse()?;
/// assert_eq!(request.claims[0].count, Count::Exactly(2));
/// assert_eq!(request.to_string(), "gpu=2,memory=40G,fpga,ip=vadd");
/// # Ok::<(), allocator_lib::RequestError>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Request {
    /// The claims, in the order given.
    pub claims: Vec<Claim>,
    /// How long to queue. The host has a default and a maximum.
    pub wait: Option<Duration>,
    /// Whether to bind CPUs and memory to NUMA nodes. The host has a default.
    pub numa: Option<NumaMode>,
    /// A label for status and history.
    pub user: Option<String>,
    /// Whether the host trusts that label, so that caps go by it. It has no text form.
    pub is_vouched: bool,
    /// The holder whose lease it runs inside, taking nothing new.
    pub join: Option<String>,
    /// Its time, priority and so on.
    pub terms: Terms,
    /// The holder's own CPU and memory limits, for NUMA accounting. They have no text form.
    pub limits: numa::Limits,
}

/// Some devices of one pool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claim {
    /// The pool.
    pub pool: PoolName,
    /// How many.
    pub count: Count,
    /// If there are any, the ids or aliases to choose from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ids: Vec<String>,
    /// Words or a pattern that the model must match, in any letter case.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The least memory, in bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    /// The [`Device::profile`](super::Device::profile), in lower case. A request calls it `mig`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
    /// The board or part, in lower case.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub board: Option<String>,
    /// The cards that don't meet its image's requirements. They have no text form.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unfit: Vec<DeviceId>,
    /// The IP to program them with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ip: Option<IpId>,
    /// How they should be connected. The default is [`Topology::Pack`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topology: Option<Topology>,
    /// Whether a slot on each is enough.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
    /// Whether to go without, if the claim can't be met.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
    /// Whether it only opens the devices, as a monitor does, and holds none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub observe: bool,
}

impl Claim {
    /// A claim with no options.
    pub fn new(pool: PoolName, count: Count) -> Self {
        Self {
            pool,
            count,
            ids: Vec::new(),
            model: None,
            memory: None,
            profile: None,
            board: None,
            unfit: Vec::new(),
            ip: None,
            topology: None,
            shared: false,
            optional: false,
            observe: false,
        }
    }

    /// The bytes that it takes of each device, if it is a sharer that names them.
    pub(crate) fn portion(&self) -> Option<u64> {
        self.memory.filter(|_| self.shared)
    }

    /// Whether some devices may not suit it, whatever its IP.
    pub(crate) fn is_choosy(&self) -> bool {
        !self.ids.is_empty()
            || !self.unfit.is_empty()
            || self.memory.is_some()
            || [&self.model, &self.profile, &self.board].iter().any(|it| it.is_some())
    }

    /// The claim's options, as a request spells them. A flag has no value.
    pub fn options(&self) -> Vec<(&'static str, Option<String>)> {
        let ids = self.ids.iter().map(|id| ("id", Some(id.clone())));
        let values = [
            ("model", self.model.clone()),
            ("memory", self.memory.map(exact_size)),
            ("mig", self.profile.clone()),
            ("board", self.board.clone()),
            ("ip", self.ip.as_ref().map(IpId::to_string)),
            ("topology", self.topology.map(|topology| topology.to_string())),
        ];
        let flags =
            [("shared", self.shared), ("optional", self.optional), ("observe", self.observe)];
        ids.chain(values.into_iter().filter(|(_, value)| value.is_some()))
            .chain(flags.into_iter().filter(|(_, on)| *on).map(|(name, _)| (name, None)))
            .collect()
    }
}

/// How many devices a claim is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Count {
    /// This many.
    Exactly(usize),
    /// Every matching device that is in service.
    All,
}

/// How the devices of a claim should be connected.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Topology {
    /// As well as can be.
    #[default]
    Pack,
    /// As little as can be.
    Spread,
}

/// Whether a holder's CPUs and memory are bound to NUMA nodes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NumaMode {
    /// They are not.
    #[default]
    Off,
    /// They are if there is room.
    Prefer,
    /// They are, or the request is refused.
    Bind,
}

/// The shortest spelling that loses no byte.
fn exact_size(bytes: u64) -> String {
    let units =
        [("G", 1_000_000_000), ("Gi", 1 << 30), ("M", 1_000_000), ("Mi", 1 << 20), ("B", 1)];
    let (unit, size) =
        units.into_iter().find(|(_, size)| bytes.is_multiple_of(*size)).unwrap_or(("B", 1));
    format!("{}{unit}", bytes / size)
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pack => "pack",
            Self::Spread => "spread",
        })
    }
}

impl fmt::Display for NumaMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::Prefer => "prefer",
            Self::Bind => "bind",
        })
    }
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            Count::Exactly(count) if count == self.ids.len().max(1) => write!(f, "{}", self.pool)?,
            Count::Exactly(count) => write!(f, "{}={count}", self.pool)?,
            Count::All => write!(f, "{}=all", self.pool)?,
        }
        self.options().into_iter().try_for_each(|option| match option {
            (name, Some(value)) => write!(f, ",{name}={value}"),
            (name, None) => write!(f, ",{name}"),
        })
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<String> = (self.claims.iter().map(Claim::to_string))
            .chain(self.join.as_ref().map(|holder| format!("join={holder}")))
            .chain(self.wait.map(|wait| format!("wait={}", spell(wait))))
            .chain(self.terms.options())
            .chain(self.numa.map(|mode| format!("numa={mode}")))
            .chain(self.user.as_ref().map(|user| format!("user={user}")))
            .collect();
        f.pad(&items.join(","))
    }
}
