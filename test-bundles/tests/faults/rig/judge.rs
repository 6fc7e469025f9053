//! Judges the log that the cards' holders and their vendor have written.

use std::collections::{BTreeMap, BTreeSet};

/// One card's story.
#[derive(Default)]
struct Card<'l> {
    /// The lease that last touched it, and whether the vendor has cleaned up after that.
    now: Option<(&'l str, bool)>,
    past: BTreeSet<&'l str>,
}

impl<'l> Card<'l> {
    fn touch(&mut self, lease: &'l str, cleans: bool) -> Result<(), &'static str> {
        match self.now.replace((lease, cleans)) {
            _ if self.past.contains(lease) => Err("a later lease has had the card meanwhile"),
            Some((last, true)) if last == lease && !cleans => Err("it was cleaned up while in use"),
            Some((last, _)) if last == lease => Ok(()),
            Some((_, false)) => Err("the card's last holder has not been cleaned up after"),
            last => {
                self.past.extend(last.map(|(last, _)| last));
                Ok(())
            }
        }
    }
}

/// What a sound log has had.
pub(crate) struct Verdict {
    /// The leases on which a workload ran.
    pub(crate) used: usize,
    pub(crate) cleaned_up: usize,
    /// The clean-ups of leases that had had one.
    pub(crate) repeated: usize,
}

/// Panics at the first line that breaks an invariant, and if a lease is left without its clean-up.
#[track_caller]
pub(crate) fn judge(log: &str) -> Verdict {
    let mut cards: BTreeMap<&str, Card<'_>> = BTreeMap::new();
    let [mut used, mut prepared, mut released] = [(); 3].map(|()| BTreeSet::new());
    let (lines, mut repeated) = (Vec::from_iter(log.lines()), 0);
    for (number, line) in lines.iter().enumerate() {
        let mut touch = |card, lease, cleans| cards.entry(card).or_default().touch(lease, cleans);
        let outcome = match Vec::from_iter(line.split(' '))[..] {
            ["fault", ..] => Err("a witness has seen a fault"),
            ["use", lease, card, wanted, found] if wanted == found => {
                used.insert(lease);
                touch(card, lease, false)
            }
            ["use", ..] => Err("a card held the wrong IP"),
            ["prepare", lease, ..] => {
                prepared.insert(lease);
                Ok(())
            }
            ["release", lease, ref held @ ..] => {
                repeated += usize::from(!released.insert(lease));
                held.iter().try_for_each(|card| touch(card, lease, true))
            }
            _ => Ok(()),
        };
        if let Err(fault) = outcome {
            let story = lines[number.saturating_sub(20)..=number].join("\n");
            panic!("{story}\n{fault}, in line {} of the log", number + 1);
        }
    }
    assert!(used.is_subset(&prepared), "a workload ran on a lease that was never prepared");
    assert_eq!(prepared.difference(&released).next(), None, "a lease was never cleaned up after");
    Verdict { used: used.len(), cleaned_up: released.len(), repeated }
}
