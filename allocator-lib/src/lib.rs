//! The core of devlease: devices, requests, placement and the life of a lease.
//!
//! An [`Allocator`] leases the devices of its [`Pool`]s to [`Owner`]s, and keeps the leases in a
//! store on disk that any number of processes may share. What is particular to a kind of device
//! lies behind the [`Vendor`] trait. This crate knows no container runtime: a [`Grant`] is plain
//! data, for the caller to apply. What the example shows is promised. The rest serves devlease's own
//! programs, and may change in any release.
//!
//! ```
//! use std::sync::Arc;
//! use allocator_lib::{AcquireError, Allocator, Call, Device, Inventory, Owner, Pool, Vendor};
//!
//! struct Licences;
//!
//! impl Vendor for Licences {
//!     fn kind(&self) -> &str {
//!         "licences"
//!     }
//!
//!     fn discover(&self, _: &Call) -> anyhow::Result<Inventory> {
//!         Ok(Inventory::new(vec![Device::new("seat-1".parse()?)]))
//!     }
//! }
//!
//! let state_dir = tempfile::tempdir()?;
//! let pool = Pool::new("cad".parse()?, Arc::new(Licences));
//! let allocator = Allocator::new(state_dir.path(), vec![pool])?;
//! let owner = Owner::current_process()?;
//!
//! let grant = allocator.acquire(&owner, &"cad".parse()?)?;
//! assert_eq!(grant.env["DEVLEASE_DEVICES"], "cad:seat-1");
//! assert!(matches!(allocator.acquire(&owner, &"cad".parse()?), Err(AcquireError::Busy(_))));
//!
//! // Had this process died instead, the next request would have reclaimed the seat.
//! allocator.release(&grant.lease)?;
//! # anyhow::Ok(())
//! ```

pub mod host;
mod lifecycle;
mod model;
mod report;
mod schedule;
mod store;
mod vendor;

pub use host::clock::{age, span, uptime};
pub use host::{Call, Cancel, Found, Liveness, Probe, Progress, crash_point, files};
pub use lifecycle::bookings::*;
pub use lifecycle::ending::*;
pub use lifecycle::fence::*;
pub use lifecycle::{
    AcquireError, Allocator, Asking, Configuration, Configured, Load, OnWait, Rebuilt,
};
pub use lifecycle::{Containers, Followed, Occasion};
pub use model::*;
pub use report::*;
pub use store::StoreError;
pub use store::history::{EVENT_TARGET, History};
pub use vendor::{
    Catalogue, Cleared, Holding, Limiter, Pool, PowerCycle, Sharing, Unavailable, Vendor,
    VendorError, check_choice,
};

/// NUMA nodes, and a holder's binding to them.
pub mod numa {
    pub use crate::host::host_nodes;
    pub use crate::model::numa::{Binding, Limits, Node, NumaError, Share};
    pub use crate::model::{IdList, IdListError};
    pub use crate::schedule::numa::bind;
}

/// Which devices each claim gets.
pub mod placement {
    pub use crate::host::locate;
    pub use crate::model::Demand;
    pub use crate::schedule::placement::{Candidate, Need, Offer, Unmet, link, place};
}
