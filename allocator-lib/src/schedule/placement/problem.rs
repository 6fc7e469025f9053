//! What placement is given, and how it can fail.

use crate::model::{Device, Link, Topology};

/// One pool, as placement sees it.
#[derive(Debug, Clone)]
pub struct Offer<'a> {
    /// Every device of the pool, taken or not.
    pub devices: Vec<Candidate<'a>>,
    /// The links that its vendor reports.
    pub links: &'a [Link],
}

/// One device of an [`Offer`].
#[derive(Debug, Clone)]
pub struct Candidate<'a> {
    /// The device.
    pub device: &'a Device,
    /// Whether it is wholly free, and so could serve the next request.
    pub free: bool,
    /// How much of it sharers have: their number, or a finer measure.
    pub sharers: usize,
    /// What overwriting it would cost, from the demand for its IP.
    pub demand: f64,
}

/// One claim, as placement sees it.
#[derive(Debug, Clone, Default)]
pub struct Need {
    /// The index of its pool among the offers.
    pub offer: usize,
    /// How many devices it takes.
    pub count: usize,
    /// The indices, in ascending order, of the devices that it could have now.
    pub eligible: Vec<usize>,
    /// Those of them that already hold its IP.
    pub warm: Vec<usize>,
    /// Whether it takes a slot on each, and so should join other sharers.
    pub shared: bool,
    /// How its devices should be connected.
    pub topology: Topology,
}

/// The needs can't all be met.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("too few devices for claim {need}")]
pub struct Unmet {
    /// The index of the first need that can't be met along with those before it.
    pub need: usize,
}
