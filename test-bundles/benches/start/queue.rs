//! How quickly the queue moves, and what it costs while it stands.

use std::fs;
use std::process::Child;
use std::time::{Duration, Instant};

use crate::rig::{Holder, NO_OP, Rig};
use crate::timing::{median, medians, report, timed};

const WAITERS: usize = 200;
/// Long enough for every waiter to look around once.
const WATCHED: Duration = Duration::from_secs(30);
/// After a burst, the last to join are still working out whose turn it is.
const SETTLING: Duration = Duration::from_secs(1);
const BETWEEN_STARTS: Duration = Duration::from_millis(200);

pub(crate) fn hand_over() {
    let rig = Rig::with_devices(NO_OP, 1);
    let hand_over = |is_recorded: bool| {
        let [mut holder, heir] = [(); 2].map(|()| Holder::start());
        let bundles = [rig.bundle("holder", "cam"), rig.bundle("waiter", "cam,wait=1m")];
        if is_recorded {
            holder.write_pid(&bundles[0]);
            heir.write_pid(&bundles[1]);
        }
        timed(&mut rig.create(&bundles[0], "holder"));
        let waiter = rig.create(&bundles[1], "waiter").spawn();
        await_queue(&rig, 1);
        let began = Instant::now();
        let delete = rig.wrapper(&["delete", "holder"]).spawn();
        holder.end();
        succeeds(waiter.expect("a waiter"));
        let time = began.elapsed();
        succeeds(delete.expect("a delete"));
        drop(heir);
        rig.delete("waiter");
        time
    };
    let [floor, recorded, unrecorded] =
        medians(60, [&|| timed(&mut rig.floor()), &|| hand_over(true), &|| hand_over(false)]);
    println!(
        "from the start of a delete to the end of the next waiter's create, against the floor"
    );
    report("the holder's process ends, as under an engine", recorded, floor, Some(3.5));
    report("with no PID file, the runtime is asked", unrecorded, floor, Some(3.5));
}

pub(crate) fn long_queue() {
    let (rig, holder) = (Rig::with_devices(NO_OP, 8), Holder::start());
    let bundle = rig.bundle("holder", "cam=8");
    holder.write_pid(&bundle);
    timed(&mut rig.create(&bundle, "holder"));
    let join = |index| {
        let id = format!("waiter{index}");
        let mut run = rig.wrapper(&["run", "--bundle"]);
        run.arg(rig.bundle(&id, "cam,wait=10m")).arg(&id).spawn().expect("a waiter")
    };
    let waiters: Vec<Child> = (0..WAITERS).map(join).collect();
    await_queue(&rig, WAITERS);
    std::thread::sleep(SETTLING);

    let used = || waiters.iter().map(cpu_time).sum::<Duration>();
    let before = used();
    std::thread::sleep(WATCHED);
    let share = (used() - before).div_duration_f64(WATCHED) * 100.0;

    let began = Instant::now();
    drop(holder);
    waiters.into_iter().for_each(succeeds);
    println!("{WAITERS} waiters for 8 devices");
    println!("  use {share:.3}% of one CPU together while they wait");
    println!("  and are all served {:.2?} after the holder dies", began.elapsed());
}

/// A start in a pool of 8, beside another pool whose devices are all held and have a long queue.
pub(crate) fn other_pool() {
    [100, 1000].into_iter().for_each(beside_a_crowd);
}

fn beside_a_crowd(many: usize) {
    let [calm, busy] = [(); 2].map(|()| Rig::with_devices(NO_OP, many).with_pool("other", 61, 8));
    let small = Rig::new(NO_OP, "").with_pool("other", 61, 8);
    let holder = Holder::start();
    for index in 0..many {
        let bundle = busy.bundle("filler", "cam");
        holder.write_pid(&bundle);
        timed(&mut busy.create(&bundle, &format!("{index:064x}")));
    }
    let bundles = (0..many).map(|index| busy.bundle(&format!("waiter{index}"), "cam,wait=1h"));
    let (bundles, began) = (Vec::from_iter(bundles), Instant::now());
    let join = |(index, bundle)| {
        let mut run = busy.wrapper(&["run", "--bundle"]);
        run.arg(bundle).arg(format!("waiter{index}")).spawn().expect("a waiter")
    };
    let mut waiters: Vec<Child> = bundles.iter().enumerate().map(join).collect();
    let asking = [&calm, &busy, &small].map(|rig| rig.bundle("asking", "other"));
    let (mut arriving, mut leaving) = (Vec::new(), Vec::new());
    while busy.sleepers() < many {
        arriving.push(busy.time_create(&asking[1]));
        assert!(!waiters.iter_mut().any(has_ended), "a waiter has failed");
        std::thread::sleep(BETWEEN_STARTS);
    }
    let queued = began.elapsed();
    std::thread::sleep(SETTLING);
    let memory: u64 = waiters.iter().map(own_kilobytes).sum();
    let time = |rig: &Rig, at: usize| rig.time_create(&asking[at]);
    let [idle, beside, alone] =
        medians(100, [&|| time(&calm, 0), &|| time(&busy, 1), &|| time(&small, 2)]);
    println!(
        "a create beside a pool with {many} devices held and {many} waiters, against no such pool"
    );
    report("with that pool idle", idle, alone, None);
    report("once they have queued", beside, alone, Some(3.0));

    let began = Instant::now();
    drop(holder);
    while !waiters.iter_mut().all(has_ended) {
        leaving.push(busy.time_create(&asking[1]));
        std::thread::sleep(BETWEEN_STARTS);
    }
    waiters.into_iter().for_each(succeeds);
    for (times, phase) in
        [(arriving, "while all arrive at once"), (leaving, "while all are served")]
    {
        let slowest = times.iter().max().copied().unwrap_or_default();
        report(phase, median(times), alone, None);
        report("  the slowest", slowest, alone, None);
    }
    println!("  all had queued after {queued:.1?}, and had {} MB together", memory / 1000);
    println!("  all were served {:.1?} after the holders died", began.elapsed());
}

/// Its share of the memory, with pages that several processes have divided among them.
fn own_kilobytes(child: &Child) -> u64 {
    let text = fs::read_to_string(format!("/proc/{}/smaps_rollup", child.id())).expect("its maps");
    let size = text.lines().find_map(|line| line.strip_prefix("Pss:")?.strip_suffix("kB"));
    size.and_then(|size| size.trim().parse().ok()).expect("a size")
}

/// Also lets the last to join fall asleep.
fn await_queue(rig: &Rig, length: usize) {
    while rig.count("waiting") < length {
        std::thread::sleep(Duration::from_millis(5));
    }
    std::thread::sleep(Duration::from_millis(20));
}

fn has_ended(child: &mut Child) -> bool {
    child.try_wait().expect("its state").is_some()
}

fn succeeds(mut child: Child) {
    assert!(child.wait().expect("its end").success());
}

fn cpu_time(child: &Child) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{}/schedstat", child.id())).expect("schedstat");
    Duration::from_nanos(stat.split(' ').next().and_then(|it| it.parse().ok()).expect("a time"))
}
