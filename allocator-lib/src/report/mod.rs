//! Puts the scheduler's decisions into words and tables. It gathers nothing itself.

mod explain;
mod on_demand;
mod outlook;
mod promises;
mod refusal;
mod status;

pub(crate) use explain::explain;
pub use explain::{ClaimExplanation, DeviceExplanation, Explanation};
pub(crate) use on_demand::fold_on_demand;
pub(crate) use outlook::{Standing, standing};
pub(crate) use promises::{may_book, may_extend};
pub use refusal::Refusal;
pub(crate) use refusal::{Waited, refuse};
pub use status::{DeviceState, DeviceStatus, LeaseStatus, PoolStatus, Status, WaiterStatus};
pub(crate) use status::{queue, status};
