//! Why a request failed, in words for whoever made it.

use crate::model::{IpId, PoolName};
use crate::report::Refusal;
use crate::store::StoreError;
use crate::vendor::VendorError;

/// A request was not granted, and holds nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AcquireError {
    /// What it needs is taken now, and could come free. The refusal says by whom.
    #[error("{0}")]
    Busy(Refusal),
    /// The host doesn't have what it needs, or doesn't allow it.
    #[error("{0}")]
    Impossible(Refusal),
    /// Its wait was ended, by an operator or for the reason given.
    #[error("the wait for devices was cancelled{}", .0.iter().map(|why| format!(": {why}")).collect::<String>())]
    Cancelled(Option<String>),
    /// Its IP is missing or unfit.
    #[error("cannot use IP \"{ip}\" on pool \"{pool}\": {error:#}")]
    #[non_exhaustive]
    Ip {
        /// The IP.
        ip: IpId,
        /// The pool that it was for.
        pool: PoolName,
        /// What the catalogue said.
        error: anyhow::Error,
    },
    /// No suitable card took its IP. The text has each attempt.
    #[error("{0}")]
    Programming(String),
    /// A vendor failed.
    #[error(transparent)]
    Vendor(#[from] VendorError),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl AcquireError {
    /// For a user who would change what `owner` has.
    pub fn not_yours(owner: &impl std::fmt::Display) -> Self {
        Self::Impossible(
            format!("{owner} is not yours. Only its own user or root can do that").into(),
        )
    }

    pub(super) fn released_early() -> Self {
        Self::Programming("the lease was released before its grant".into())
    }
}
