//! Bookings: devices that are promised for a later hour.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::names::BookingName;
use super::people::Account;
use super::request::{Claim, Request};

/// One booking. Its times are the wall clock's, since it outlasts a reboot.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Booking {
    /// Its name.
    pub name: BookingName,
    /// The name of its user.
    pub user: Option<String>,
    /// Whose it is.
    pub account: Account,
    /// The request, in its plainest spelling.
    pub request: String,
    /// What is booked.
    pub claims: Vec<Claim>,
    /// When it begins.
    #[serde(with = "humantime_serde")]
    pub from: SystemTime,
    /// When it ends.
    #[serde(with = "humantime_serde")]
    pub until: SystemTime,
    /// Whether a lease has taken it up, so that it doesn't lapse.
    #[serde(default)]
    pub is_taken_up: bool,
    /// When it was found to be over, by the time since boot. It is kept for a while after that,
    /// in case the wall clock was wrong.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) found_over: Option<Duration>,
}

impl Booking {
    /// A booking of the claims of `request`, for `time`.
    pub fn new(
        name: BookingName,
        user: Option<String>,
        account: Account,
        request: &Request,
        from: SystemTime,
        time: Duration,
    ) -> Self {
        Self {
            name,
            user,
            account,
            request: request.to_string(),
            claims: request.claims.clone(),
            from,
            until: from + time,
            is_taken_up: false,
            found_over: None,
        }
    }

    /// When it ends or, unless it is taken up, lapses. Nobody can take it up while the host is
    /// down, so its user's time for that runs from the boot at the earliest.
    pub fn ends(&self, (now, uptime): (SystemTime, Duration), lapse_after: Duration) -> SystemTime {
        let booted = now.checked_sub(uptime).filter(|_| self.found_over.is_none());
        let lapses = self.from.max(booted.unwrap_or(self.from)).checked_add(lapse_after);
        lapses.filter(|_| !self.is_taken_up).map_or(self.until, |at| at.min(self.until))
    }

    /// Whether it has ended or lapsed, by the wall clock and the time since boot.
    pub fn is_over(&self, clocks: (SystemTime, Duration), lapse_after: Duration) -> bool {
        self.ends(clocks, lapse_after) <= clocks.0
    }
}
