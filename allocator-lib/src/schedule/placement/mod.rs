//! Placement: which devices each claim gets. It is a pure function, and deterministic.

mod choice;
mod fabric;
mod links;
mod matching;
mod plan;
mod problem;
mod ranking;
mod search;

pub use links::link;
pub use problem::{Candidate, Need, Offer, Unmet};
pub(super) use ranking::Ranking;

/// Gives each need its devices, as ascending indices into its offer. No device goes to two needs,
/// and an assignment is found whenever one exists.
///
/// Each of these breaks the ties of the one before:
///
/// 1. sharers gather on the devices that have the most;
/// 2. as many devices as can be are warm;
/// 3. each need's devices are packed or spread;
/// 4. they are near those of the other needs;
/// 5. they are on one NUMA node;
/// 6. the IPs that they hold are the least in demand;
/// 7. the best links stay free;
/// 8. low indices come first.
///
/// The first two are settled for all needs together, and the rest need by need, largest first.
///
/// # Panics
///
/// If a need names an offer or a device that isn't there.
pub fn place(offers: &[Offer<'_>], needs: &[Need]) -> Result<Vec<Vec<usize>>, Unmet> {
    Ok(plan::Plan::new(offers, needs)?.settle())
}
