//! Ends leases before their holders do: for a waiter, or at a person's word. Also puts that off.
//!
//! A waiter's part begins in `heir.rs`, and a person's in `evict.rs` and `extend.rs`.

mod call_off;
mod evict;
mod extend;
mod heir;
mod leftovers;
mod loading;
mod notice;
mod step;
mod workload;

pub(super) use call_off::{call_off_endings, call_off_unwanted};
pub use evict::Evicted;
pub(super) use evict::{evict, evict_strays};
pub use extend::Extended;
pub(super) use extend::extend;
pub(super) use heir::{Duties, Heir, own_holder};
