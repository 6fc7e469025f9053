//! The data: pools, devices, requests, leases and the ledger. Nothing here touches the host.

mod board;
mod booking;
mod card;
mod demand;
mod device;
mod edits;
mod ending;
mod event;
mod fence;
mod grammar;
mod grant;
mod id_list;
mod ip;
pub mod json;
mod lease;
mod ledger;
mod marks;
mod names;
pub(crate) mod numa;
mod owner;
mod owner_name;
mod people;
mod pool;
mod request;
mod terms;
mod usage;
mod waiter;

pub use board::is_same_part;
pub use booking::*;
pub(crate) use card::{Brought, Card, Design, LastUser};
pub use demand::Demand;
pub(crate) use device::are_one_device;
pub use device::{Condition, Device, Inventory, Link, LinkKind, MAX_DEVICES, Parent};
pub use edits::{
    Edits, Hook, MountEdit, NodeEdit, NodeNumber, Permissions, VolumeEdit, VolumeOperation,
};
pub use ending::*;
pub use event::*;
pub use fence::*;
pub use grammar::{LONGEST_LEASE, MAX_REQUEST_BYTES, RequestError, lease_length, user_label};
pub use grant::{Cpuset, Grant, LEASE_DIR, LOAD_DIR, LOAD_SOCKET, Mount, Node};
pub use id_list::{IdList, IdListError};
pub use ip::{Ip, LoadedIp};
pub use lease::{Lease, LeaseState, LeasedDevice, LeasedIp, ReleaseCause};
pub(crate) use ledger::{FormerHolder, Ledger, State};
pub use marks::{Mark, MarkKind};
pub(crate) use marks::{MarkedNode, Marks, StoredMark};
pub use names::answers_to;
pub use names::{
    BookingName, DeviceId, DeviceRef, IpId, LeaseId, NameError, PoolName, VolumeName, least_unlike,
    nearest, printable,
};
pub(crate) use names::{LATER_OPTIONS, OPTIONS, list, short_hash};
pub(crate) use owner::Cgroup;
pub use owner::{LifeSigns, Owner, OwnerKind, Process};
pub use people::{Account, Allowed, Caller, People};
pub(crate) use people::{Identity, is_verified, tenant};
pub(crate) use pool::PoolDevices;
pub use pool::{Capabilities, Order, Policy, PoolPolicy, Reprogram, Reset};
pub use request::{Claim, Count, NumaMode, Request, Topology};
pub use terms::*;
pub use usage::*;
pub(crate) use waiter::{Build, ResolvedClaim, Waiter};
