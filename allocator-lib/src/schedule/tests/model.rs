//! The scheduler's promises, checked on seeded histories by rules that share no code with it.

use super::pieces::PROFILES;
use super::world::{Dice, Job, Observer, Step, World};
use super::*;
use crate::model::{Count, Order};
use crate::schedule::promises;

const DEVICES: usize = 4;
const NOTICE: Duration = Duration::from_secs(600);
const GRACE: Duration = Duration::from_secs(120);
const JOBS: usize = 40;

/// `DEVLEASE_SEEDS=5000` makes a longer search.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("DEVLEASE_SEEDS").map_or(25, |count| count.parse().unwrap())
}

fn minutes(count: u64) -> Duration {
    Duration::from_secs(count * 60)
}

fn count(waiter: &Waiter) -> usize {
    let Count::Exactly(count) = waiter.claims[0].claim.count else { unreachable!() };
    count
}

/// A job of one of three users. With a time, it runs for `tenths` tenths of that.
fn job(dice: &mut Dice, options: &[&str], tenths: &[u32]) -> Job {
    let (time, size) = (1 + dice.below(90), dice.pick(&[1, 1, 1, 2, 3, 4]));
    let (user, options) = (dice.pick(&["ann", "ann", "bob", "cy"]), dice.pick(options));
    let limit = if dice.below(4) > 0 { format!(",for={time}m") } else { String::new() };
    Job {
        request: format!("gpu={size},user={user}{limit},{options}"),
        runs: minutes(time) * dice.pick(tenths) / 10,
        saves: minutes(dice.below(4)),
        ..Job::default()
    }
}

/// Plays one history. `turn` is called before each pause between arrivals.
fn play(
    seed: u64,
    order: Order,
    observer: Observer<'_>,
    mut turn: impl FnMut(&mut World, &mut Dice, Observer<'_>) -> Duration,
) {
    let (mut world, mut dice) = (World::new(Host::new(DEVICES)), Dice(seed));
    world.host.policy.order = order;
    world.host.pool.policy.max_booked = Duration::MAX;
    let mut checked = |world: &mut World, step: Step<'_>| {
        let leases = world.host.state.ledger.leases.iter();
        let mut held: Vec<_> = leases.flat_map(|lease| lease.device_refs()).collect();
        held.sort();
        assert!(held.is_sorted_by(|a, b| a != b), "seed {seed}: a device has two holders");
        observer(world, step);
    };
    for _ in 0..JOBS {
        let pause = turn(&mut world, &mut dice, &mut checked);
        world.run_until(world.host.now + pause, &mut checked);
    }
    world.run_until(Duration::MAX, &mut checked);
    assert!(world.host.state.ledger.waiting.is_empty(), "seed {seed}: a waiter sleeps for ever");
}

fn order(seed: u64) -> Order {
    if seed.is_multiple_of(2) { Order::Fifo } else { Order::Fair }
}

/// A holder asks for more time, and gets it if the scheduler agrees.
fn extend(world: &mut World, dice: &mut Dice, observer: Observer<'_>) {
    let leases = &world.host.state.ledger.leases;
    let Some(lease) = leases.get(dice.pick(&[0, 1, 2, 3])) else { return };
    let Some(old) = lease.until.filter(|_| !lease.is_signalled()) else { return };
    let until = old.max(world.host.now) + minutes(1 + dice.below(60));
    if promises::extension(&world.host.snapshot(None), lease, until).is_ok() {
        let id = lease.id.clone();
        world.host.state.ledger.lease_mut(&id).unwrap().until = Some(until);
        let job = world.jobs.get_mut(&id).unwrap();
        job.leaves = job.leaves.max(Some(until));
        world.settle(observer);
    }
}

#[test]
fn oldest_waiter_is_passed_only_so_often_by_high_priority_and_the_fair_order() {
    let mut most = 0;
    for seed in seeds() {
        let mut passed = BTreeMap::<LeaseId, u32>::new();
        let mut observer = |world: &mut World, step: Step<'_>| match step {
            Step::Grant(served) => {
                let queue = world.host.state.ledger.waiting.iter();
                let oldest = queue.min_by_key(|it| it.began).filter(|it| it.began < served.began);
                if let Some(oldest) = oldest {
                    *passed.entry(oldest.id.clone()).or_default() += 1;
                }
            }
            _ => panic!("seed {seed}: a job is refused or ended"),
        };
        play(seed, order(seed), &mut observer, |world, dice, observer| {
            let (user, size) = (dice.pick(&["ann", "bob", "cy"]), dice.pick(&[1, 1, 1, 4]));
            let priority = if size == 1 { dice.pick(&["high", "normal"]) } else { "normal" };
            let request = format!("gpu={size},user={user},priority={priority},wait=30d");
            world.submit(
                Job { request, runs: minutes(1 + dice.below(60)), ..Job::default() },
                observer,
            );
            minutes(dice.below(10))
        });
        most = passed.into_values().fold(most, u32::max);
        assert!(most <= 4, "seed {seed}: the oldest waiter was passed {most} times");
    }
    assert_eq!(most, 4, "no history has come near the limit");
}

/// When the first waiter starts if every holder keeps to its time or is ended, if that is known.
fn due(world: &World, waiter: &Waiter) -> Option<Duration> {
    let (now, mut free) = (world.host.now, Vec::new());
    for lease in &world.host.state.ledger.leases {
        let leaves = match lease.until {
            _ if lease.terms.is_low() => now + GRACE,
            Some(until) if until <= now => now + NOTICE + GRACE,
            Some(until) if world.jobs[&lease.id].leaves > Some(until) => until + NOTICE + GRACE,
            until => until.unwrap_or(Duration::MAX),
        };
        free.extend(lease.devices.iter().map(|_| leaves));
    }
    free.resize(DEVICES, now);
    free.sort();
    Some(free[count(waiter) - 1]).filter(|at| *at < Duration::MAX)
}

#[test]
fn first_waiter_starts_when_it_is_due_although_borrowers_overstay_and_holders_extend() {
    let mut borrowers = 0;
    for seed in seeds() {
        let promised = std::cell::RefCell::new(BTreeMap::<LeaseId, Duration>::new());
        let note = |world: &World| {
            let first = world.host.state.ledger.waiting.first().filter(|it| !it.terms.is_low())?;
            // An heir is bound to the devices of the holders that it ends.
            world.host.state.ledger.turn(&first.id).inherits.is_empty().then_some(())?;
            promised.borrow_mut().entry(first.id.clone()).or_insert(due(world, first)?);
            Some(())
        };
        let mut observer = |world: &mut World, step: Step<'_>| {
            let Step::Grant(served) = step else { return };
            let (now, first) = (world.host.now, world.host.state.ledger.waiting.first());
            let due = promised.borrow().get(&served.id).copied().unwrap_or(now);
            assert!(now <= due, "seed {seed}: {} starts {:?} late", served.request, now - due);
            if first.is_some_and(|first| first.began < served.began && !first.terms.is_low()) {
                note(world);
                world.jobs.get_mut(&served.id).unwrap().runs *= 20;
                borrowers += 1;
            }
        };
        play(seed, Order::Fifo, &mut observer, |world, dice, observer| {
            let options = ["wait=90d", "wait=90d", "wait=90d", "wait=90d,priority=low"];
            world.submit(job(dice, &options, &[10, 10, 5]), observer);
            note(world);
            extend(world, dice, observer);
            minutes(dice.below(40))
        });
    }
    assert!(borrowers > seeds().end, "only {borrowers} jobs have backfilled");
}

/// Any mixture of priorities, patience and punctuality.
fn any_job(dice: &mut Dice) -> Job {
    let options = ["wait=9d", "wait=9d", "wait=20m", "wait=5m", "", "wait=0"];
    let mut job = job(dice, &options, &[5, 10, 11, 30, 100]);
    job.request += dice.pick(&["", "", "", ",priority=low", ",priority=high"]);
    job
}

/// Asks for a booking, and returns when it begins and the job that is to take it up.
fn book(world: &mut World, dice: &mut Dice, observer: Observer<'_>) -> Option<(Duration, Job)> {
    let (name, time) = (format!("b{}", world.host.state.bookings.len()), 30 * (1 + dice.below(3)));
    let devices = dice.pick(&["gpu", "gpu", "gpu=2", "gpu=4", "gpu,id=0", "gpu,id=3"]);
    let text = format!("{devices},for={time}m,user=dee");
    let hour = minutes((world.host.now.as_secs() / 1800 + 1 + dice.below(12)) * 30);
    let booking = world.host.booking(&name, &text, hour - world.host.now);
    promises::booking(&world.host.snapshot(None), &booking).ok()?;
    world.host.state.bookings.push(booking);
    world.settle(observer);
    let (request, runs) = (format!("{devices},user=dee,booking={name}"), minutes(dice.below(150)));
    Some((hour, Job { request, runs, saves: GRACE, ..Job::default() }))
}

/// A history with everything in it. Most bookings are taken up on the hour.
fn play_everything(seed: u64, observer: Observer<'_>) {
    let mut booked: Vec<(Duration, Job)> = Vec::new();
    play(seed, order(seed), observer, |world, dice, observer| {
        world.submit(any_job(dice), observer);
        extend(world, dice, observer);
        if seed % 4 < 3 && dice.below(3) == 0 {
            booked.extend(book(world, dice, observer).filter(|_| dice.below(5) > 0));
        }
        let end = world.host.now + minutes(dice.below(80));
        booked.sort_by_key(|(hour, _)| *hour);
        for (hour, job) in booked.extract_if(.., |(hour, _)| *hour <= end) {
            world.run_until(hour.max(world.host.now), observer);
            world.submit(job, observer);
        }
        end.saturating_sub(world.host.now)
    });
}

#[test]
fn holder_is_signalled_only_with_cause_and_for_a_waiter_that_lacks_devices_and_then_starts() {
    let mut signals = 0;
    for seed in seeds() {
        let mut heirs = BTreeMap::<LeaseId, Duration>::new();
        play_everything(seed, &mut |world, step| match (step, world.host.now) {
            (Step::Signal(lease), now) => {
                let (ledger, ending) = (&world.host.state.ledger, lease.ending.as_ref().unwrap());
                let heir = ledger.waiter(&ending.heir).expect("the heir waits");
                let is_overdue = lease.until.is_some_and(|until| until <= now);
                assert!(is_overdue || lease.terms.is_low(), "seed {seed}: ended without cause");
                assert!(!heir.terms.is_low(), "seed {seed}: a low request ends a holder");
                assert_eq!(ending.kill_at, now + GRACE, "seed {seed}");
                let theirs = &ledger.turn(&heir.id).inherits;
                let is_needed = lease.device_refs().iter().any(|device| theirs.contains(device));
                assert!(is_needed, "seed {seed}: {} can do without", heir.request);
                // A holder whose time is up by then may overstay in its turn.
                heirs.entry(heir.id.clone()).or_insert(now + GRACE + NOTICE + GRACE);
                signals += 1;
            }
            (Step::Grant(waiter), now) => {
                let patience = waiter.wait + 3 * GRACE;
                let is_patient = waiter.unsaid.wait || now <= waiter.began + patience;
                assert!(is_patient, "seed {seed}: {} has outstayed its wait", waiter.request);
                let due = heirs.remove(&waiter.id).unwrap_or(now);
                assert!(now <= due, "seed {seed}: {} starts {:?} late", waiter.request, now - due);
            }
            (Step::Notice(_), _) => {}
            (Step::Refusal(waiter), _) => {
                assert!(
                    !heirs.contains_key(&waiter.id),
                    "seed {seed}: in vain for {}",
                    waiter.request
                );
            }
        });
    }
    assert!(signals > seeds().end, "only {signals} holders were ended");
}

#[test]
fn booking_starts_at_its_hour_or_after_the_ending_of_a_holder_that_overstays() {
    let mut taken_up = 0;
    for seed in seeds() {
        // A holder that is being ended for somebody else has its whole notice.
        let mut others_until = Duration::ZERO;
        play_everything(seed, &mut |world, step| match step {
            Step::Notice(ending) => {
                let heir = world.host.state.ledger.waiter(&ending.heir).unwrap();
                if heir.terms.booking.is_none() {
                    others_until = others_until.max(ending.kill_at);
                }
            }
            Step::Grant(waiter) if waiter.terms.booking.is_some() => {
                let waited = world.host.now - waiter.began;
                let is_in_time = waited <= minutes(1) + GRACE || world.host.now <= others_until;
                assert!(is_in_time, "seed {seed}: {} waited {waited:?}", waiter.request);
                taken_up += 1;
            }
            Step::Refusal(waiter) => {
                assert!(
                    waiter.terms.booking.is_none(),
                    "seed {seed}: {} is refused",
                    waiter.request
                );
            }
            _ => {}
        });
    }
    assert!(taken_up > seeds().end / 2, "only {taken_up} bookings were taken up");
}

#[test]
fn requests_with_no_new_option_start_as_they_came_and_nobody_is_ended() {
    for seed in seeds() {
        let mut last = Duration::ZERO;
        let mut observer = |_: &mut World, step: Step<'_>| {
            let Step::Grant(waiter) = step else {
                panic!("seed {seed}: a job is refused or ended")
            };
            assert!(waiter.began > std::mem::replace(&mut last, waiter.began), "seed {seed}");
        };
        play(seed, Order::Fifo, &mut observer, |world, dice, observer| {
            let request = format!("gpu={},wait=30d", dice.pick(&[1, 1, 2, 4]));
            world.submit(
                Job { request, runs: minutes(dice.below(900)), ..Job::default() },
                observer,
            );
            minutes(dice.below(60))
        });
    }
}

/// Plays histories of requests for pieces of cards, and has `check` look at the leases before each step.
/// Every job gets its turn, and in half of the histories, which have no times, just as they came.
fn play_pieces(
    host: fn() -> Host,
    claim: fn(&mut Dice) -> String,
    mut check: impl FnMut(&Host, u64),
) {
    for seed in seeds() {
        let (mut world, mut dice, is_plain) = (World::new(host()), Dice(seed), seed % 2 == 0);
        let mut heirs = Vec::new();
        let mut observer = |world: &mut World, step: Step<'_>| {
            check(&world.host, seed);
            match step {
                Step::Refusal(waiter) => panic!("seed {seed}: {} is refused", waiter.request),
                Step::Signal(lease) => {
                    let is_overdue = lease.until.is_some_and(|until| until <= world.host.now);
                    assert!(is_overdue || lease.terms.is_low(), "seed {seed}: ended without cause");
                    heirs.push((lease.ending.as_ref().unwrap().heir.clone(), world.host.now));
                }
                Step::Grant(waiter) => {
                    let first = heirs.iter().find(|(heir, _)| *heir == waiter.id);
                    let due = first.map_or(Duration::MAX, |(_, at)| *at + GRACE + NOTICE + GRACE);
                    assert!(world.host.now <= due, "seed {seed}: in vain for {}", waiter.request);
                    let queue = world.host.state.ledger.waiting.iter();
                    let mut passed = queue.filter(|it| is_plain && it.began < waiter.began);
                    let is_alike = |other: &Waiter| other.request == waiter.request;
                    assert!(
                        !passed.any(is_alike),
                        "seed {seed}: {} jumps the queue",
                        waiter.request
                    );
                }
                Step::Notice(_) => {}
            }
        };
        for _ in 0..JOBS / 2 {
            let terms = if is_plain { "" } else { dice.pick(&["", "for=20m", "priority=low"]) };
            let request = format!("{},wait=90d,{terms}", claim(&mut dice));
            let runs = minutes(1 + dice.below(60));
            world.submit(Job { request, runs, ..Job::default() }, &mut observer);
            world.run_until(world.host.now + minutes(dice.below(15)), &mut observer);
        }
        world.run_until(Duration::MAX, &mut observer);
        assert!(
            world.host.state.ledger.waiting.is_empty(),
            "seed {seed}: a waiter sleeps for ever"
        );
    }
}

#[test]
fn no_slice_has_two_holders_and_every_profile_gets_its_turn() {
    let claim = |dice: &mut Dice| {
        let (profile, more) = (dice.pick(&PROFILES).0, dice.pick(&["", "", "", ",gpu,mig=1g"]));
        format!(
            "gpu={},mig={profile}{more}",
            if more.is_empty() { dice.pick(&[1, 1, 2]) } else { 1 }
        )
    };
    let mut most = 0;
    play_pieces(
        || Host::divisible(2),
        claim,
        |host, seed| {
            let mut slices = Vec::new();
            for device in host.state.ledger.leases.iter().flat_map(|lease| &lease.devices) {
                let [card, profile, start] =
                    Vec::from_iter(device.id.as_str().split(['/', '@']))[..]
                else {
                    unreachable!()
                };
                let (size, start): (_, u32) =
                    (PROFILES.iter().find(|it| it.0 == profile).unwrap().1, start.parse().unwrap());
                slices.extend((start..start + size).map(|slice| (card, slice)));
            }
            slices.sort_unstable();
            assert!(slices.is_sorted_by(|a, b| a != b), "seed {seed}: a slice has two holders");
            most = most.max(host.state.ledger.leases.len());
        },
    );
    assert!(most >= 5, "at most {most} had a piece at once");
}

#[test]
fn no_cards_memory_is_overbooked_and_every_sharer_gets_its_turn() {
    let claim = |dice: &mut Dice| match dice.below(8) {
        0 => "gpu".to_owned(),
        1 | 2 => "gpu,shared".to_owned(),
        _ => format!("gpu={},shared,memory={}G", dice.pick(&[1, 1, 2]), dice.pick(&[2, 8, 16, 24])),
    };
    let mut most = 0;
    play_pieces(
        || Host::shareable(&[24, 40]),
        claim,
        |host, seed| {
            for card in host.pool.devices() {
                let held = host.state.ledger.leases.iter().flat_map(|lease| &lease.devices);
                let (held, all) = (held.filter(|it| it.id == card.id), card.memory.unwrap());
                let taken =
                    held.map(|it| if it.shared { it.memory.unwrap_or(all / 4) } else { all });
                let taken = Vec::from_iter(taken);
                assert!(
                    taken.len() <= 4 && taken.iter().sum::<u64>() <= all,
                    "seed {seed}: {taken:?}"
                );
                most = most.max(taken.len());
            }
        },
    );
    assert_eq!(most, 4, "no history has filled a card's slots");
}
