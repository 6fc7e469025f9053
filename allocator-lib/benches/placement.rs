//! How long a choice takes, and how often cards are reprogrammed. It fails if a target is missed.

#[path = "../tests/placement/pools.rs"]
mod pools;

use std::collections::VecDeque;
use std::hint::black_box;
use std::process::ExitCode;
use std::slice::from_ref;
use std::time::{Duration, Instant};

use allocator_lib::placement::{Demand, Need, place};
use allocator_lib::{IpId, LinkKind, Topology};
use pools::{Pool, Random};

const CARDS: usize = 8;
const IN_USE: usize = 3;
const IPS: usize = 32;
const JOBS: usize = 200_000;

fn main() -> ExitCode {
    let met = [choice_times(), reprogrammings()];
    if met.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

/// Prints one row, and says whether it meets its target.
fn report(what: &str, figure: f64, target: f64, unit: &str) -> bool {
    let verdict = if figure <= target { "ok" } else { "MISSED" };
    println!("  {what:<56}{figure:>9.4}{unit}  target {target}{unit}  {verdict}");
    figure <= target
}

fn choice_times() -> bool {
    println!("Time for one choice, at the slowest count and topology");
    let mut random = Random(1);
    let mut met = true;
    let mut time = |name: &str, pool: Pool, counts: &[usize], target| {
        let needs = counts.iter().flat_map(|&count| {
            [Topology::Pack, Topology::Spread].map(|topology| pool.need(count, topology))
        });
        let (time, count) =
            needs.map(|need| (fastest(&pool, from_ref(&need)), need.count)).max().unwrap();
        let what = format!("{count} of {}, {name}", pool.devices.len());
        met &= report(&what, time.as_secs_f64() * 1e3, target, " ms");
    };
    for (size, target) in [(8, 0.1), (16, 2.0), (64, 5.0)] {
        let counts: Vec<usize> = (1..=size).collect();
        let islands = |a, b| (a / 4 == b / 4).then_some(LinkKind::Nv(4));
        time("NVLink islands", Pool::tree(size, 2).linked(islands), &counts, target);
        time("random links", Pool::tree(size, 2).linked(|_, _| random.link()), &counts, target);
    }
    for (size, target) in [(8, 0.1), (80, 0.5)] {
        time("no links", Pool::plain(size), &[1], target);
        time("all linked", Pool::tree(size, 2).linked(|_, _| Some(LinkKind::Nv(18))), &[1], target);
    }
    time("no links", Pool::plain(4096), &[1, 8, 2048, 4095, 4096], 50.0);
    time("PCI tree", Pool::tree(4096, 32), &[1, 2, 8], 50.0);
    time("PCI tree", Pool::tree(4096, 32), &[64, 2048, 4095, 4096], 500.0);

    // A request has at most 64 claims.
    for (size, claims, count, target) in [(16, 2, 8, 2.0), (64, 4, 16, 10.0), (4096, 64, 1, 150.0)]
    {
        let pool = Pool::tree(size, (size / 128).max(2));
        let time = fastest(&pool, &vec![pool.need(count, Topology::Pack); claims]);
        let what = format!("{claims} claims for {count} of {size}, PCI tree");
        met &= report(&what, time.as_secs_f64() * 1e3, target, " ms");
    }
    met
}

/// The least of several runs, which other work on the machine can't inflate.
fn fastest(pool: &Pool, needs: &[Need]) -> Duration {
    let offers = [pool.offer()];
    let run = |_| {
        let start = Instant::now();
        black_box(place(black_box(&offers), black_box(needs))).unwrap();
        start.elapsed()
    };
    (0..if pool.devices.len() > 100 { 3 } else { 15 }).map(run).min().unwrap()
}

fn reprogrammings() -> bool {
    println!("Reprogrammings against overwriting the longest-idle card, as YARN does");
    println!("({JOBS} jobs, {CARDS} cards, {IN_USE} in use, {IPS} IPs of Zipf popularity)");
    let mut met = true;
    for (name, period, target) in [("steady", JOBS, 0.80), ("reshuffled every 1,000", 1000, 0.88)] {
        let trace = trace(period);
        let (ours, yarn) = (replay(&trace, least_demanded()), replay(&trace, longest_idle));
        let what = format!("{name}: {ours} against {yarn}");
        met &= report(&what, f64::from(ours) / f64::from(yarn), target, "×");
    }
    met
}

/// The IP of each job. The IPs change ranks every `period` jobs.
fn trace(period: usize) -> Vec<IpId> {
    let mut random = Random(1);
    let mut ips: Vec<IpId> = (0..IPS).map(|ip| format!("ip{ip}").parse().unwrap()).collect();
    let tickets: Vec<usize> = (0..IPS).flat_map(|rank| vec![rank; 100_000 / (rank + 1)]).collect();
    let job = |job: usize| {
        if job.is_multiple_of(period) {
            (1..IPS).for_each(|ip| ips.swap(ip, random.below(ip + 1)));
        }
        ips[tickets[random.below(tickets.len())]].clone()
    };
    (0..JOBS).map(job).collect()
}

/// What each card holds.
type Loaded<'a> = [Option<&'a IpId>; CARDS];

/// Counts the loads. `choose` picks from the free cards, which come longest idle first.
fn replay(trace: &[IpId], mut choose: impl FnMut(&IpId, &[usize], &Loaded) -> usize) -> u32 {
    let mut loaded: Loaded = [None; CARDS];
    let (mut free, mut busy): (Vec<usize>, _) = ((0..CARDS).collect(), VecDeque::new());
    let mut loads = 0;
    for ip in trace {
        if busy.len() == IN_USE {
            free.extend(busy.pop_front());
        }
        let card = choose(ip, &free, &loaded);
        loads += u32::from(loaded[card].replace(ip) != Some(ip));
        free.retain(|&other| other != card);
        busy.push_back(card);
    }
    loads
}

fn longest_idle(ip: &IpId, free: &[usize], loaded: &Loaded) -> usize {
    *free.iter().find(|&&card| loaded[card] == Some(ip)).unwrap_or(&free[0])
}

fn least_demanded() -> impl FnMut(&IpId, &[usize], &Loaded) -> usize {
    let (pool, mut demand) = (Pool::plain(CARDS), Demand::default());
    move |ip, free, loaded| {
        let mut offer = pool.offer();
        for (card, cost) in demand.overwrite_costs(loaded).into_iter().enumerate() {
            offer.devices[card].free = free.contains(&card);
            offer.devices[card].demand = cost;
        }
        let eligible: Vec<usize> = (0..CARDS).filter(|card| free.contains(card)).collect();
        let warm = eligible.iter().copied().filter(|&card| loaded[card] == Some(ip)).collect();
        demand.note(ip);
        place(&[offer], &[Need { count: 1, eligible, warm, ..Need::default() }]).unwrap()[0][0]
    }
}
