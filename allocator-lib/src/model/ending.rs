//! The record of a lease that is being ended for somebody who waits.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::names::LeaseId;
use super::owner_name::OwnerName;
use super::waiter::Waiter;

/// How late a waiter may be with a step, before the ending counts as forsaken.
const LENIENCE: Duration = Duration::from_secs(5);

/// It is in the ledger before the holder gets any notice or signal. Times count from the boot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    /// Why the holder may be ended.
    pub reason: EndReason,
    /// The waiter that the devices are for.
    pub heir: LeaseId,
    /// What that waiter is called.
    pub heir_name: OwnerName,
    /// When the main process gets its signal.
    pub signal_at: Duration,
    /// When whatever is left is killed.
    pub kill_at: Duration,
    /// How far it has come.
    pub stage: Stage,
}

/// How far an [`Ending`] has come. A step is recorded once it is done, so a waiter that is killed
/// leaves it to be done again, and never skipped.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// The holder doesn't know yet.
    Recorded,
    /// It has had its notice.
    Noticed,
    /// Its signal is on the way, and it can no longer be extended.
    Signalling,
    /// It has had its signal.
    Signalled,
    /// Its processes have outlived SIGKILL, and its devices are quarantined.
    Stuck,
}

impl Ending {
    /// One of which the holder doesn't know yet.
    pub(crate) fn new(
        reason: EndReason,
        heir: &Waiter,
        signal_at: Duration,
        kill_at: Duration,
    ) -> Self {
        let heir_name = OwnerName::new(&heir.owner, &heir.user, &heir.caller);
        let (heir, stage) = (heir.id.clone(), Stage::Recorded);
        Self { reason, heir, heir_name, signal_at, kill_at, stage }
    }

    /// When its next step is long overdue. The holder has then seen that nothing came of it, so
    /// another waiter must begin again with a notice.
    pub(crate) fn forsaken_at(&self) -> Duration {
        let due = match self.stage {
            Stage::Recorded | Stage::Noticed | Stage::Signalling => self.signal_at,
            Stage::Signalled => self.kill_at,
            Stage::Stuck => Duration::MAX,
        };
        due.saturating_add(LENIENCE)
    }
}

/// What has been said about a lease, so that it is said once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Reported {
    pub(crate) overdue: bool,
    pub(crate) idle: bool,
    /// Whether its holder has been warned, in a pool that only warns.
    pub(crate) warned: bool,
    /// Whether a load of its holder's has held up a waiter's signal.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_delayed: bool,
}

impl Reported {
    pub(crate) fn is_nothing(&self) -> bool {
        *self == Self::default()
    }
}

/// Why a holder may be ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EndReason {
    /// It is past its time.
    Overdue,
    /// It has been idle for the pool's `idle_after`.
    Idle,
    /// It has low priority.
    Low,
}

impl fmt::Display for EndReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
