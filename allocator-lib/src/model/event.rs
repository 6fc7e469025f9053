//! Events, as the history keeps them and as the log shows them.

use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::booking::Booking;
use super::ending::EndReason;
use super::lease::{Lease, LeasedIp, ReleaseCause};
use super::marks::{Mark, MarkKind};
use super::names::{BookingName, DeviceId, DeviceRef, IpId, LeaseId, PoolName, printable};
pub use super::owner_name::OwnerName;

/// Something that happened.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// When.
    #[serde(with = "humantime_serde")]
    pub time: SystemTime,
    /// What.
    #[serde(flatten)]
    pub kind: EventKind,
}

/// The lease that an [`Event`] is about, while it is held.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Held {
    /// Its id.
    pub lease: LeaseId,
    /// Its holder.
    #[serde(flatten)]
    pub who: OwnerName,
    /// Its devices.
    pub devices: Vec<DeviceRef>,
}

/// The booking that an [`Event`] is about.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    /// Its name.
    pub booking: BookingName,
    /// The name of its user.
    pub user: Option<String>,
    /// What is booked.
    pub request: String,
    /// When it begins.
    #[serde(with = "humantime_serde")]
    pub from: SystemTime,
    /// When it ends.
    #[serde(with = "humantime_serde")]
    pub until: SystemTime,
}

/// What an [`Event`] was.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
#[allow(missing_docs, reason = "the fields are named as in Lease")]
pub enum EventKind {
    /// A lease was made, after this long in the queue.
    Granted {
        lease: LeaseId,
        #[serde(flatten)]
        who: OwnerName,
        request: String,
        devices: Vec<DeviceRef>,
        waited_seconds: f64,
        #[serde(default)]
        image: Option<String>,
        #[serde(default)]
        program: Option<String>,
        #[serde(default)]
        ips: Vec<LeasedIp>,
    },
    /// A request failed, after this long in the queue.
    Refused {
        #[serde(flatten)]
        who: OwnerName,
        request: String,
        reason: String,
        #[serde(default)]
        waited_seconds: f64,
    },
    /// A load took this long, and failed if there is an error.
    Programmed {
        device: DeviceRef,
        vendor: String,
        ip: IpId,
        sha256: Option<String>,
        digest: Option<String>,
        load_seconds: f64,
        error: Option<String>,
    },
    /// A device was cleared of its last user's data, unless there is an error.
    Cleared { device: DeviceRef, clear_seconds: f64, error: Option<String> },
    /// A lease was found to be past its time, by this much.
    Overdue {
        #[serde(flatten)]
        held: Held,
        overdue_seconds: f64,
    },
    /// A lease was found to have been idle for its pool's `idle_after`.
    Idle {
        #[serde(flatten)]
        held: Held,
        idle_seconds: f64,
    },
    /// A holder was given notice, and gets its signal after this long. Its devices are for `heir`.
    Ending {
        #[serde(flatten)]
        held: Held,
        reason: EndReason,
        heir: OwnerName,
        notice_seconds: f64,
    },
    /// Its ending was called off.
    Spared {
        #[serde(flatten)]
        held: Held,
    },
    /// A lease was lengthened.
    Extended {
        #[serde(flatten)]
        held: Held,
        #[serde(with = "humantime_serde")]
        until: SystemTime,
    },
    /// A lease ended. If that was for a waiter, it has a `reason` and an `heir`. Samples covered
    /// `observed_seconds` of it, and found it at work for `used_seconds` of those.
    Released {
        lease: LeaseId,
        #[serde(flatten)]
        who: OwnerName,
        devices: Vec<DeviceRef>,
        held_seconds: f64,
        cause: ReleaseCause,
        #[serde(default)]
        reason: Option<EndReason>,
        #[serde(default)]
        heir: Option<OwnerName>,
        #[serde(default)]
        observed_seconds: f64,
        #[serde(default)]
        used_seconds: f64,
    },
    /// Devices were booked.
    Booked(Slot),
    /// A booking was given up.
    Unbooked(Slot),
    /// A booking was dropped, since nobody had taken it up.
    Lapsed(Slot),
    /// An operator took a device or, with no `id`, a pool out of service.
    Cordoned { pool: PoolName, id: Option<DeviceId>, reason: String },
    /// devlease took a device out of service.
    Quarantined { pool: PoolName, id: Option<DeviceId>, reason: String },
    /// A device or pool was put back into service.
    Uncordoned { pool: PoolName, id: Option<DeviceId> },
}

impl From<Mark> for EventKind {
    fn from(Mark { kind, pool, id, reason, .. }: Mark) -> Self {
        match kind {
            MarkKind::Cordoned => Self::Cordoned { pool, id, reason },
            MarkKind::Quarantined => Self::Quarantined { pool, id, reason },
        }
    }
}

impl From<&Lease> for Held {
    fn from(lease: &Lease) -> Self {
        let who = OwnerName::new(&lease.owner, &lease.user, &lease.caller);
        Self { lease: lease.id.clone(), who, devices: lease.device_refs() }
    }
}

impl From<&Booking> for Slot {
    fn from(booking: &Booking) -> Self {
        let Booking { name, user, request, from, until, .. } = booking.clone();
        Self { booking: name, user, request, from, until }
    }
}

impl fmt::Display for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} lease={}", list(&self.devices), self.who, self.lease)
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [from, until] = [self.from, self.until].map(humantime::format_rfc3339_seconds);
        write!(f, "{}", self.booking)?;
        self.user.iter().try_for_each(|user| write!(f, " user={user:?}"))?;
        write!(f, " request={:?} from={from} until={until}", self.request)
    }
}

fn list(devices: &[DeviceRef]) -> String {
    match devices {
        [] => "no device".to_owned(),
        _ => devices.iter().map(DeviceRef::to_string).collect::<Vec<_>>().join(","),
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = |pool: &PoolName, id: &Option<DeviceId>| match id {
            Some(id) => format!("{pool}:{id}"),
            None => format!("pool {pool}"),
        };
        match self {
            Self::Granted { lease, who, request, devices, waited_seconds: waited, .. } => {
                write!(f, "granted {} to {who} request={request:?} ", list(devices))?;
                write!(f, "waited={waited:.1}s lease={lease}")
            }
            Self::Refused { who, request, reason, .. } => {
                let reason = reason.split_whitespace().collect::<Vec<_>>().join(" ");
                write!(f, "refused {who} request={request:?}: {}", printable(&reason))
            }
            Self::Programmed { device, vendor, ip, load_seconds, error: None, .. } => {
                write!(f, "programmed {device} ({vendor}) with {ip} in {load_seconds:.2}s")
            }
            Self::Programmed { device, vendor, ip, error: Some(error), .. } => {
                write!(f, "failed to program {device} ({vendor}) with {ip}: {}", printable(error))
            }
            Self::Cleared { device, clear_seconds, error: None } => {
                write!(f, "cleared {device} for another user in {clear_seconds:.2}s")
            }
            Self::Cleared { device, error: Some(error), .. } => {
                write!(f, "failed to clear {device}: {}", printable(error))
            }
            Self::Overdue { held, overdue_seconds } => {
                write!(f, "overdue {held} by={overdue_seconds:.0}s")
            }
            Self::Idle { held, idle_seconds } => write!(f, "idle {held} for={idle_seconds:.0}s"),
            Self::Ending { held, reason, heir, notice_seconds } => {
                write!(f, "ending {held} notice={notice_seconds:.0}s reason={reason} for {heir}")
            }
            Self::Spared { held } => write!(f, "spared {held}"),
            Self::Extended { held, until } => {
                write!(f, "extended {held} until={}", humantime::format_rfc3339_seconds(*until))
            }
            Self::Booked(slot) => write!(f, "booked {slot}"),
            Self::Unbooked(slot) => write!(f, "unbooked {slot}"),
            Self::Lapsed(slot) => write!(f, "lapsed {slot}"),
            Self::Released { lease, who, devices, held_seconds, cause, reason, heir, .. } => {
                let how = match cause {
                    ReleaseCause::Returned => "",
                    ReleaseCause::Reclaimed => " reclaimed",
                    ReleaseCause::Evicted => " evicted",
                    ReleaseCause::Ended => " ended",
                };
                write!(
                    f,
                    "released {} from {who} held={held_seconds}s lease={lease}{how}",
                    list(devices)
                )?;
                reason.iter().try_for_each(|reason| write!(f, " reason={reason}"))?;
                heir.iter().try_for_each(|heir| write!(f, " for {heir}"))
            }
            Self::Cordoned { pool, id, reason } => {
                write!(f, "cordoned {}: {reason:?}", target(pool, id))
            }
            Self::Quarantined { pool, id, reason } => {
                write!(f, "quarantined {}: {reason:?}", target(pool, id))
            }
            Self::Uncordoned { pool, id } => write!(f, "uncordoned {}", target(pool, id)),
        }
    }
}
