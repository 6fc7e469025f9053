//! The fence in the life of a lease, and what an operator does to it.

mod grant;
mod holders;
pub(super) mod observe;
mod upkeep;

pub(super) use grant::{
    closed_to, may_need_entries, note_common, open_nodes, plan, record_entries, renote,
};
pub(super) use holders::{adopt, observers};
pub use upkeep::FenceState;
