//! The invariants of docs/architecture.md, under seeded random histories and under threads.

mod history;
mod parts;
mod world;

use std::collections::BTreeSet;
use std::sync::Mutex;

use history::{History, Step};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use world::{CARDS, POOLS, Verb, World};

fn step() -> impl Strategy<Value = Step> {
    use Verb::*;
    let pool = || select(&POOLS[..]);
    let options = ["", ",ip=a", ",ip=b", ",shared", ",shared,ip=a", ",shared,ip=a", ",shared,ip=b"];
    let claim = (pool(), select(&[1, 1, 1, 2, 3][..]), select(options.to_vec()));
    let claim = claim.prop_map(|(pool, count, more)| format!("{pool}={count}{more}"));
    let rest = (select(&["", ",user=x", ",user=y"][..]), select(&["", "", ",wait=1h"][..]));
    let request = (prop::collection::vec(claim, 1..=2), rest);
    let verb =
        || select(&[Holds, Holds, Program, Program, Clear, Reset, Prepare, Release, Cleanup][..]);
    let number = || 0..100_usize;
    prop_oneof![
        12 => request.prop_map(|(claims, (user, wait))| Step::Acquire(claims.join(",") + user + wait)),
        10 => number().prop_map(Step::Release),
        2 => number().prop_map(Step::Die),
        1 => number().prop_map(Step::Cancel),
        1 => (pool(), 0..CARDS).prop_map(|(pool, card)| Step::Cordon(pool, card)),
        2 => number().prop_map(Step::Uncordon),
        2 => pool().prop_map(Step::Cleanup),
        3 => verb().prop_map(Step::Fail),
        3 => verb().prop_map(Step::Stall),
        2 => Just(Step::Resume),
    ]
}

proptest! {
    #![proptest_config(Config {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    })]

    #[test]
    fn any_history_keeps_the_invariants(steps in prop::collection::vec(step(), 10..50)) {
        History::play(steps);
    }
}

fn ask(request: &str) -> Step {
    Step::Acquire(request.into())
}

#[test]
fn card_whose_load_failed_is_cleaned_up_before_its_next_holder() {
    History::play([Step::Fail(Verb::Program), ask("left,ip=a"), ask("left=3")]);
}

#[test]
fn shared_card_is_not_loaded_under_a_sharer_that_came_meanwhile() {
    let sharer = || ask("right,shared,ip=a");
    let slow_failure = [Step::Fail(Verb::Holds), Step::Stall(Verb::Holds)];
    let warm = [sharer(), Step::Release(0)];
    History::play([&warm[..], &slow_failure, &[sharer(), sharer(), Step::Resume]].concat());
}

#[test]
fn nobody_starts_on_a_pool_while_its_vendor_cleans_it_up() {
    let slow_clean_up = [Step::Stall(Verb::Cleanup), Step::Cleanup("left")];
    History::play([&[ask("right")][..], &slow_clean_up, &[ask("left"), Step::Resume]].concat());
}

#[test]
fn threads_that_queue_for_two_pools_are_all_served_and_never_share() {
    let (world, held) = (World::new(), Mutex::new(BTreeSet::new()));
    let work = |thread: usize| {
        let texts = ["left=3,right=2", "right=3,left=2,ip=a", "left,ip=b", "right=3"];
        for text in texts.iter().cycle().skip(thread).take(8) {
            let (allocator, owner) = (world.allocator(), world.owner(&format!("{thread}-{text}")));
            let grant = allocator.acquire(&owner, &format!("{text},wait=2m").parse().unwrap());
            let grant = grant.unwrap();
            for device in &grant.devices {
                assert!(held.lock().unwrap().insert(device.clone()), "{device} has two holders");
            }
            std::thread::yield_now();
            held.lock().unwrap().retain(|device| !grant.devices.contains(device));
            assert!(allocator.release(&grant.lease).unwrap());
        }
    };
    std::thread::scope(|scope| (0..8).for_each(|thread| drop(scope.spawn(move || work(thread)))));
    assert_eq!(world.allocator().leases().unwrap(), []);
}
