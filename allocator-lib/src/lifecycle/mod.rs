//! The life of a lease: gathers facts, asks the scheduler, records, calls vendors and waits.
//!
//! Start at [`Allocator`], whose methods each lead to one file here.

mod acquire;
mod admin;
mod allocator;
mod booking_upkeep;
pub(crate) mod bookings;
mod discovery;
pub(crate) mod ending;
mod error;
mod facts;
pub(crate) mod fence;
mod hold;
mod insider;
mod inspection;
mod liveness;
mod look;
mod marking;
mod node_names;
mod outwait;
mod overlap;
mod parallel;
mod people;
mod reclaim;
mod release;
mod renames;
mod replug;
mod resolve;
mod revive;
mod seen;
mod setup;
pub(crate) mod usage;
mod wake;

pub use acquire::{Asking, Load, OnWait};
pub use admin::Rebuilt;
pub use error::AcquireError;
pub use replug::{Containers, Followed, Occasion};
pub use setup::{Allocator, Configuration, Configured};
