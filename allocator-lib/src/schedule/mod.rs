//! The scheduler: given the devices, the ledger and the time, it decides for the whole queue.
//!
//! It reads no disk, clock or /proc. Where it needs a fact, its decision is a [`Question`], and the
//! caller comes back with the answer in the next [`Snapshot`]. It walks the queue from its head:
//! each request is decided, and what is due to it is kept from those behind it.

mod availability;
pub(crate) mod blame;
mod calendar;
mod claim_view;
mod compact;
mod decision;
mod device_set;
mod forecast;
mod groups;
mod index;
mod keep;
mod lines;
mod matching;
pub(crate) mod numa;
pub(crate) mod placement;
mod planner;
mod pool_view;
pub(crate) mod promises;
mod prospect;
mod questions;
pub(crate) mod queue;
mod sharing;
mod slices;
mod snapshot;
mod tally;
mod tenure;
#[cfg(test)]
mod tests;
mod unplugged;
mod walk;
mod watch;
mod way;

pub(crate) use availability::{Availability, When};
pub(crate) use calendar::{is_live, may_name, slots};
pub(crate) use claim_view::ClaimView;
pub(crate) use decision::{Decision, Pick, Plan, Question, Reason, Schedule, Shortage, Wait};
pub(crate) use forecast::{Forecast, Outlook};
pub(crate) use index::sole_owners;
pub(crate) use lines::Blocker;
pub(crate) use matching::Mismatch;
pub(crate) use pool_view::{PoolView, Slot};
pub(crate) use snapshot::{Choices, Holders, Rules, Snapshot};
pub(crate) use tenure::{Tenure, length};
pub(crate) use unplugged::is_for_plugging_in;
pub(crate) use walk::{needless, schedule, uninspected};
