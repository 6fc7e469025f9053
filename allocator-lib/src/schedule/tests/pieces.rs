//! Pieces of a card: devices that are made on demand, and shares of its memory.

use super::*;
use crate::model::{Mark, MarkKind, Parent};
use crate::schedule::{Forecast, promises};

const GB: u64 = 1_000_000_000;

/// Those of a card of eight slices: each name, how many slices it takes, and where it can start.
pub(super) const PROFILES: [(&str, u32, &[u32]); 5] = [
    ("1g", 1, &[0, 1, 2, 3, 4, 5, 6]),
    ("2g", 2, &[0, 2, 4]),
    ("3g", 4, &[0, 4]),
    ("4g", 4, &[0]),
    ("7g", 8, &[0]),
];

impl Host {
    /// Cards `a`, `b` and so on, whose devices are called `a/3g@4`.
    pub(super) fn divisible(cards: usize) -> Self {
        let mut host = Self::new(0);
        for card in ["a", "b", "c", "d", "e", "f", "g", "h"].into_iter().take(cards) {
            for (profile, size, starts) in PROFILES {
                starts.iter().for_each(|it| host.add(card, profile, *it, ((1 << size) - 1) << it));
            }
        }
        host
    }

    /// Cards of so many gigabytes, with four slots each.
    pub(super) fn shareable(sizes: &[u64]) -> Self {
        let mut host = Self::new(sizes.len());
        sizes.iter().enumerate().for_each(|(at, size)| host.device(at).memory = Some(size * GB));
        host.pool.policy.max_shared = 4;
        host
    }

    fn add(&mut self, card: &str, profile: &str, start: u32, slices: u64) {
        Arc::make_mut(&mut self.pool.inventory).devices.push(Device {
            parent: Some(Parent::new(card.parse().unwrap(), Vec::new())),
            profile: Some(profile.into()),
            slices,
            ..Device::new(format!("{card}/{profile}@{start}").parse().unwrap())
        });
        self.pool.numbers.push(Vec::new());
    }

    /// Grants a request and names its devices, or else gives the decision in words.
    fn take(&mut self, name: &str, text: &str) -> String {
        let (waiter, choices) = (self.arrival(name, text), Choices::new());
        let devices = match schedule(&self.snapshot(Some((&waiter, &choices)))).take_last() {
            Decision::Grant(plan) => Vec::from_iter(plan.picks.iter().map(|pick| pick.device)),
            other => return words(&other),
        };
        let lease = self.grant(&waiter, &devices);
        Vec::from_iter(lease.devices.iter().map(|device| device.id.as_str())).join(" ")
    }

    fn take_each<const N: usize>(&mut self, options: [&str; N]) -> [String; N] {
        options.map(|it| {
            self.take(&format!("n{}", self.state.ledger.leases.len()), &format!("gpu,{it}"))
        })
    }
}

#[test]
fn small_ones_go_where_they_leave_large_ones_possible() {
    let taken = Host::divisible(2).take_each(["mig=1g", "mig=2g", "mig=7g", "mig=4g", "mig=1g"]);
    assert_eq!(taken, ["a/1g@6", "a/2g@4", "b/7g@0", "a/4g@0", "refuse Later"]);
    assert_eq!(Host::divisible(1).take_each(["mig=3g", "mig=4g"]), ["a/3g@4", "a/4g@0"]);
}

#[test]
fn one_request_gets_devices_that_fit_together_or_is_refused_for_good() {
    let take = |cards, text| Host::divisible(cards).take("new", text);
    assert_eq!(take(1, "gpu,mig=1g,gpu=3,mig=2g"), "a/1g@6 a/2g@0 a/2g@2 a/2g@4");
    // The best place for the first alone is the only one for the second.
    assert_eq!(take(1, "gpu,mig=3g,gpu,id=a/1g@5"), "a/3g@0 a/1g@5");
    assert_eq!(take(1, "gpu=all,mig=3g"), "a/3g@0 a/3g@4");
    assert_eq!(take(2, "gpu=2,mig=3g,topology=spread"), "a/3g@4 b/3g@4");
    assert_eq!(take(2, "gpu=2,id=b,mig=3g"), "b/3g@0 b/3g@4");
    assert_eq!(take(8, "gpu=8,mig=4g,gpu=24,mig=1g").split(' ').count(), 32);
    for text in ["gpu,mig=7g,gpu,mig=1g", "gpu=3,mig=3g", "gpu", "gpu,mig=1g,shared"] {
        assert_eq!(take(1, text), "refuse Never", "{text}");
    }
    assert_eq!(take(8, "gpu=9,mig=3g,gpu=25,mig=1g,gpu,mig=7g"), "refuse Never");
}

#[test]
fn devices_that_have_only_an_engine_in_common_exclude_each_other_too() {
    let mut host = Host::new(0);
    for card in ["a", "b"] {
        (0..3).for_each(|start| host.add(card, "me", start, 1 << start | 1 << 63));
    }
    assert_eq!(host.take("new", "gpu=3,mig=me,wait=1h"), "refuse Never");
    assert_eq!(host.take("new", "gpu=all,mig=me"), "a/me@0 b/me@0");
}

#[test]
fn one_that_exists_is_taken_first_unless_another_claim_needs_it() {
    let host = || {
        let mut host = Host::divisible(1);
        host.add("z", "3g", 0, 0);
        host
    };
    assert_eq!(host().take_each(["mig=3g", "mig=3g"]), ["z/3g@0", "a/3g@4"]);
    assert_eq!(host().take("new", "gpu,mig=3g,gpu"), "a/3g@4 z/3g@0");
}

#[test]
fn slices_are_kept_for_a_large_waiter_whose_start_is_known() {
    let mut host = Host::divisible(1);
    host.take("small", "gpu,mig=1g,for=1h");
    host.queue("large", "gpu,mig=7g,for=1h");
    host.queue("next", "gpu,mig=2g");
    assert_eq!(host.decisions(), ["wait Later", "wait Later"]);
    let snapshot = host.snapshot(None);
    let schedule = schedule(&snapshot);
    let starts = Forecast::new(&snapshot, &schedule).outlooks.into_iter().map(|it| it.start);
    assert_eq!(Vec::from_iter(starts), ["1h", "2h"].map(|it| Some(NOW + span(it))));
}

#[test]
fn only_those_who_have_the_slices_that_a_waiter_needs_are_ended() {
    let mut host = Host::divisible(1);
    host.take("high", "gpu,mig=3g,priority=low");
    host.take("left", "gpu,mig=2g,priority=low");
    assert_eq!(host.take("new", "gpu,mig=4g"), "end left");
    assert_eq!(host.take("new", "gpu,mig=7g"), "end high left");
}

#[test]
fn a_mark_or_a_booking_covers_what_its_device_overlaps() {
    let mut host = Host::divisible(1);
    let (pool, id) = (host.pool.name.clone(), Some("a/2g@4".parse().unwrap()));
    let (kind, reason, since) = (MarkKind::Quarantined, String::new(), host.wall());
    host.state.marks.set(Mark { kind, pool, id, reason, since }.into());
    assert_eq!(host.take_each(["mig=7g", "mig=3g"]), ["refuse Never", "a/3g@0"]);

    let mut host = Host::divisible(1);
    host.state.bookings.push(host.booking("demo", "gpu,mig=4g,for=1h,user=dee", span("1h")));
    let another = host.booking("more", "gpu=2,mig=2g,for=1h,user=cy", span("1h"));
    assert!(promises::booking(&host.snapshot(None), &another).is_err());
    assert_eq!(host.take_each(["mig=7g", "mig=3g"]), ["refuse Later", "a/3g@4"]);
}

#[test]
fn sharers_go_to_the_fullest_card_that_has_their_memory_left() {
    let mut host = Host::shareable(&[40, 40]);
    let sizes =
        ["25G", "30G", "10G", "10G", "6G", "5G", "41G"].map(|it| format!("shared,memory={it}"));
    let taken = host.take_each(sizes.each_ref().map(String::as_str));
    assert_eq!(taken, ["0", "1", "1", "0", "refuse Later", "0", "refuse Never"]);
}

#[test]
fn a_sharer_that_names_no_memory_takes_what_falls_to_a_slot() {
    let taken = Host::shareable(&[41]).take_each(["shared"; 5]);
    assert_eq!(taken, ["0", "0", "0", "0", "refuse Later"]);
    let taken = Host::shareable(&[40]).take_each([
        "shared",
        "shared,memory=25G",
        "shared",
        "shared,memory=5G",
    ]);
    assert_eq!(taken, ["0", "0", "refuse Later", "0"]);
}

#[test]
fn waiters_count_the_memory_of_those_ahead_and_small_ones_starve_no_large_one() {
    let mut host = Host::shareable(&[40]);
    host.take("first", "gpu,shared,memory=20G");
    host.queue("fits", "gpu,shared,memory=15G");
    host.queue("large", "gpu,shared,memory=15G");
    host.queue("small", "gpu,shared,memory=1G");
    assert_eq!(host.decisions(), ["0", "wait Later", "wait Later"]);
}
