//! What is remembered of a device between leases: its design, its last user and its failed loads.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::device::Device;
use super::ip::LoadedIp;
use super::names::IpId;
use super::pool::Reprogram;

/// Only devices that can be programmed or must be cleared have one.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Card {
    pub(crate) design: Design,
    /// Whose data may be in its memory. With none, the ledger has no word on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) last_user: Option<LastUser>,
    /// The nodes that it had for that user. With others, it may be another card.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) nodes: Vec<PathBuf>,
    /// Its [`Device::connection`] when it was last seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) connection: Option<String>,
    /// Whether it has been power-cycled out of a quarantine since it last took a design.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) was_revived: bool,
    /// The hashes of files that failed here, while it is open whether file or card is at fault.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) failures: Vec<String>,
    /// Failures, since its last success, of files that another card took.
    pub(crate) strikes: usize,
    /// Set from when a holder's own file is to be loaded, until one of the operator's has been.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) brought: Option<Brought>,
}

/// What is known of a card that holders have loaded with their own files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Brought {
    /// Whose design may be on it.
    pub(crate) by: LastUser,
    /// The operator's IP that it had before, which can wipe that.
    pub(crate) replaced: Option<IpId>,
}

impl Brought {
    /// Whether the card may hold a design that is not `user`'s.
    pub(crate) fn is_foreign_to(&self, user: &LastUser) -> bool {
        self.by != LastUser::Nobody && self.by != *user
    }
}

impl Card {
    /// For a card that may have been used behind the ledger's back.
    pub(crate) fn forget(&mut self) {
        self.last_user = None;
        self.design.forget();
    }

    /// For a card that has nobody's data any more, and no holder's design.
    pub(crate) fn note_cleared(&mut self) {
        self.last_user = Some(LastUser::Nobody);
        self.brought.iter_mut().for_each(|it| it.by = LastUser::Nobody);
    }

    /// Whether a holder's own design may be on it.
    pub(crate) fn has_own_design(&self) -> bool {
        self.brought.as_ref().is_some_and(|it| it.by != LastUser::Nobody)
    }

    /// Returns whether `device` has been unplugged since the last look, and so has lost its design.
    pub(crate) fn note_connection(&mut self, device: &Device) -> bool {
        let before = std::mem::replace(&mut self.connection, device.connection.clone());
        let has_left = before.is_some() && before != device.connection;
        if has_left {
            self.design.forget();
        }
        has_left
    }

    pub(crate) fn is_forgotten(&self) -> bool {
        self.last_user.is_none() && self.design.ip().is_none()
    }
}

/// Whose data may be in a device's memory.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LastUser {
    /// It has been cleared.
    Nobody,
    /// Requests with no user count as one.
    One(Option<String>),
    /// Several users have shared it.
    Several,
}

/// What devlease knows of the design on a card. `nodes` are those that the card had when it got the
/// IP: with others, it may be another card.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Design {
    #[default]
    Unknown,
    /// A load or reset began and didn't succeed, or it has been cleared, and on many cards only a load
    /// wipes the on-chip memory. So not even the hardware is believed.
    Changing,
    /// It has this IP, and no holder since had a way to change that.
    Certain { ip: LoadedIp, nodes: Vec<PathBuf> },
    /// Its last holder asked for this IP, and could have loaded another.
    Likely { ip: LoadedIp, nodes: Vec<PathBuf> },
    /// It had this IP before a holder that named none, and so probably loaded its own.
    Former { ip: LoadedIp },
}

impl Design {
    /// The IP that it is taken to hold.
    pub(crate) fn ip(&self) -> Option<&LoadedIp> {
        match self {
            Self::Certain { ip, .. } | Self::Likely { ip, .. } => Some(ip),
            _ => None,
        }
    }

    /// The IP that devlease last loaded, whatever has become of it.
    pub(crate) fn last_loaded(&self) -> Option<&LoadedIp> {
        if let Self::Former { ip } = self { Some(ip) } else { self.ip() }
    }

    /// Stops relying on what was loaded. A load that was cut short still counts.
    pub(crate) fn forget(&mut self) {
        if let Self::Certain { ip, .. } | Self::Likely { ip, .. } = self {
            *self = Self::Former { ip: ip.clone() };
        }
    }

    /// Notes that the card goes to a holder who can load designs.
    pub(crate) fn lend(&mut self, names_an_ip: bool) {
        if let Self::Certain { ip, nodes } | Self::Likely { ip, nodes } = self.clone() {
            *self = if names_an_ip { Self::Likely { ip, nodes } } else { Self::Former { ip } };
        }
    }

    /// The best guess at what `device` holds, which steers placement. `is_fresh` says whether its
    /// vendor has just been asked.
    pub(crate) fn guess<'a>(&'a self, device: &'a Device, is_fresh: bool) -> Option<&'a LoadedIp> {
        let reported = device.ip.as_ref().filter(|_| is_fresh);
        match (self.ip(), reported) {
            _ if *self == Self::Changing => None,
            (Some(remembered), Some(reported)) if !reported.contradicts(remembered) => {
                Some(remembered)
            }
            (remembered, reported) => reported.or(remembered),
        }
    }

    /// Whether the load of `wanted` can be skipped. `answer` is the hardware's on whether it holds it.
    pub(crate) fn holds(
        &self,
        wanted: &LoadedIp,
        device: &Device,
        answer: Option<bool>,
        rule: Reprogram,
    ) -> bool {
        let is_remembered = |ip: &LoadedIp, nodes| ip.is_build(wanted) && device.nodes == nodes;
        match (self, answer) {
            (Self::Changing, _) | (_, Some(false)) => false,
            (Self::Unknown, answer) => answer.is_some(),
            (
                Self::Certain { ip, .. } | Self::Likely { ip, .. } | Self::Former { ip },
                Some(true),
            ) => !ip.looks_like(wanted),
            (Self::Certain { ip, nodes }, None) => is_remembered(ip, &nodes[..]),
            (Self::Likely { ip, nodes }, None) => {
                rule == Reprogram::UnlessRemembered && is_remembered(ip, &nodes[..])
            }
            (Self::Former { .. }, None) => false,
        }
    }
}
