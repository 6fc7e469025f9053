//! A benchmark: the scheduler's time with 100 devices and as many waiters, and with ten times as many.

use std::hint::black_box;

use rustix::time::{ClockId, clock_gettime};

use super::*;
use crate::model::{NumaMode, numa};
use crate::report;

/// The goal: ten times the job takes at most so many times as long. Its square would take a hundred.
const MOST_GROWTH: f64 = 25.0;

/// The request of the holder or waiter with this number. With an empty one there is nobody.
type Text = fn(usize) -> String;

/// Each device has a holder, and there are as many waiters.
fn crowd(size: usize, holder: Text, waiter: Text) -> Host {
    let mut host = Host::new(size);
    for at in 0..size {
        host.device(at).model = Some(["NVIDIA A100", "NVIDIA H100"][2 * at / size].into());
        let text = holder(at);
        if !text.is_empty() {
            host.lease(&format!("h{at}"), &text, &[at]);
        }
    }
    for at in 0..size {
        let text = waiter(at);
        if !text.is_empty() {
            host.queue(&format!("w{at}"), &text);
        }
    }
    host
}

/// The least CPU time of several runs, in milliseconds.
fn fastest(run: impl Fn()) -> f64 {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let (began, mut least) = (used(), Duration::MAX);
    while used() - began < Duration::from_millis(50) {
        let before = used();
        run();
        least = least.min(used() - before);
    }
    least.as_secs_f64() * 1e3
}

/// The time for one more request, and for the status with every expected start.
fn times(host: &Host, text: &str) -> [f64; 2] {
    let (waiter, choices) = (host.arrival("new", text), Choices::new());
    let nodes = [numa::Node { id: 0, cpus: "0-63".parse().unwrap(), memory: 1 << 40 }];
    let snapshot = Snapshot { numa_nodes: Some(&nodes), ..host.snapshot(None) };
    let asking = Snapshot { asking: Some((&waiter, &choices)), ..snapshot };
    [
        fastest(|| drop(black_box(schedule(&asking)))),
        fastest(|| drop(black_box(report::status(&snapshot, &schedule(&snapshot), Vec::new())))),
    ]
}

fn only_if(condition: bool, text: &str) -> String {
    if condition { text.into() } else { String::new() }
}

/// A name, the holders' and the waiters' requests, what else is so, and the request to decide on.
type Case = (&'static str, Text, Text, fn(&mut Host), &'static str);

fn cases() -> Vec<Case> {
    let (none, plain): (Text, Text) = (|_| String::new(), |_| "gpu".into());
    let timed: Text = |at| format!("gpu,for={}m,user=u{at}", 30 + at * 7 % 90);
    let (but_first, first): (Text, Text) =
        (|at| only_if(at > 0, "gpu"), |at| only_if(at == 0, "gpu"));
    let by_model: Text = |at| format!("gpu,for=1h,model={}100", ["a", "h"][at % 2]);
    let all_first: Text = |at| ["gpu=all", "gpu"][at.min(1)].into();
    let (two, low): (Text, Text) =
        (|_| "gpu=2,gpu,for=1h".into(), |_| "gpu,for=1h,priority=low".into());
    let (one, all, as_is) = ("gpu,wait=1d", "gpu=all,wait=1d", |_: &mut Host| ());
    let bind = |host: &mut Host| {
        host.state.ledger.waiting.iter_mut().for_each(|waiter| waiter.numa = NumaMode::Bind);
    };
    let book =
        |host: &mut Host| host.state.bookings.push(host.booking("b", "gpu=4,for=1h", span("5h")));
    vec![
        ("The last free device", but_first, none, as_is, one),
        ("One of a free pool", none, none, as_is, one),
        ("All of a free pool", none, none, as_is, all),
        ("64 optional claims", none, none, as_is, "gpu,optional,".repeat(64).leak()),
        ("All, from holders with times", timed, none, as_is, all),
        ("64 claims, from the same", timed, none, as_is, ("gpu,".repeat(64) + "wait=1d").leak()),
        ("A full queue", plain, plain, as_is, one),
        ("With users and times", timed, timed, as_is, one),
        ("With a booking", timed, timed, book, one),
        ("Each waits for its own device", timed, |at| format!("gpu,id={at}"), as_is, one),
        ("Each waits for a model", timed, by_model, as_is, one),
        ("Each has two claims", timed, two, as_is, one),
        ("Each is low", timed, low, as_is, "gpu,priority=low,wait=1d"),
        ("Behind one that waits for all", first, all_first, as_is, one),
        (
            "Each is at its user's cap",
            timed,
            timed,
            |it| it.pool.policy.max_per_user = Some(1),
            one,
        ),
        ("Each binds to NUMA nodes", timed, timed, bind, one),
        ("The pool is cordoned", timed, timed, |it| it.cordon(None), one),
        ("Each is granted", none, timed, as_is, one),
        ("Each ends a holder", low, timed, as_is, one),
    ]
}

#[test]
#[ignore = "a benchmark, which `make bench` runs"]
fn growth_is_measured() {
    println!("| Case | A decision, at 100 | At 1,000 | The status, at 100 | At 1,000 |");
    println!("|---|---|---|---|---|");
    for (name, holder, waiter, change, text) in cases() {
        let [small, large] = [100, 1000].map(|size| {
            let mut host = crowd(size, holder, waiter);
            change(&mut host);
            times(&host, text)
        });
        let cells = [small[0], large[0], small[1], large[1]].map(|time| format!("{time:.3} ms"));
        let is_steep = small.iter().zip(large).any(|(small, large)| large > MOST_GROWTH * small);
        println!("| {name}{} | {} |", only_if(is_steep, " (MISSED)"), cells.join(" | "));
    }
}
