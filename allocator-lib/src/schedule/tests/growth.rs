//! A benchmark: the scheduler's time with 100 devices and as many waiters, and with ten times as many.

use std::hint::black_box;
use std::time::Instant;

use super::*;
use crate::report;

/// Ten times the job may take so many times as long. Its square would take a hundred.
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

/// The least of several runs, which other work on the machine can't inflate.
fn fastest(run: impl Fn()) -> f64 {
    let time = |_| {
        let start = Instant::now();
        run();
        start.elapsed()
    };
    (0..9).map(time).min().unwrap().as_secs_f64() * 1e3
}

/// The time for one more request, and for the status with every expected start.
fn times(host: &Host, text: &str) -> [f64; 2] {
    let (waiter, choices) = (host.arrival("new", text), Choices::new());
    let (asking, snapshot) = (host.snapshot(Some((&waiter, &choices))), host.snapshot(None));
    [
        fastest(|| drop(black_box(schedule(&asking)))),
        fastest(|| drop(black_box(report::status(&snapshot, &schedule(&snapshot), Vec::new())))),
    ]
}

fn only_if(condition: bool, text: &str) -> String {
    if condition { text.into() } else { String::new() }
}

#[test]
#[ignore = "a benchmark, which `make bench` runs"]
fn time_grows_as_the_devices_and_waiters_do() {
    let (none, plain): (Text, Text) = (|_| String::new(), |_| "gpu".into());
    let timed: Text = |at| format!("gpu,for={}m,user=u{at}", 30 + at * 7 % 90);
    let (many, all) = ("gpu,optional,".repeat(64), "gpu=all,wait=1d");
    let cases: [(&str, Text, Text, &str); 12] = [
        ("The last free device", |at| only_if(at > 0, "gpu"), none, "gpu"),
        ("One of a free pool", none, none, "gpu"),
        ("All of a free pool", none, none, all),
        ("64 optional claims", none, none, &many),
        ("All, from holders with times", timed, none, all),
        ("A full queue", plain, plain, "gpu,wait=1d"),
        ("The same, with users and times", timed, timed, "gpu,wait=1d"),
        ("Each waits for its own device", timed, |at| format!("gpu,id={at}"), "gpu,wait=1d"),
        (
            "Each waits for a model",
            timed,
            |at| format!("gpu,for=1h,model={}100", ["a", "h"][at % 2]),
            "gpu,wait=1d",
        ),
        ("Each has two claims", timed, |_| "gpu=2,gpu,for=1h".into(), "gpu,wait=1d"),
        ("Each waits at low priority", timed, |_| "gpu,for=1h,priority=low".into(), "gpu,wait=1d"),
        (
            "Behind one that waits for all",
            |at| only_if(at == 0, "gpu"),
            |at| ["gpu=all", "gpu"][at.min(1)].into(),
            "gpu,wait=1d",
        ),
    ];
    println!("| Case | A decision, at 100 | At 1,000 | The status, at 100 | At 1,000 |");
    println!("|---|---|---|---|---|");
    let mut steep = Vec::new();
    for (name, holder, waiter, text) in cases {
        let [small, large] = [100, 1000].map(|size| times(&crowd(size, holder, waiter), text));
        let cells = [small[0], large[0], small[1], large[1]].map(|time| format!("{time:.3} ms"));
        println!("| {name} | {} |", cells.join(" | "));
        if small.iter().zip(large).any(|(small, large)| large > MOST_GROWTH * small) {
            steep.push(name);
        }
    }
    assert!(steep.is_empty(), "these grow too fast: {steep:?}");
}
