//! What devlease adds to a container's start, as ratios within one run.
//!
//! Name sections to run only those: `cargo bench --bench start -- wrapper growth`.

mod capped;
mod fence;
mod large_inputs;
mod large_requests;
mod least;
mod nvidia;
mod queue;
mod real;
mod rig;
mod timing;

use std::fs;
use std::process::Child;
use std::time::{Duration, Instant};

use least::Least;
use rig::{NO_OP, Rig};
use test_bundles::Run;
use timing::{medians, report, timed};

const ROUNDS: usize = 300;

fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    if words.first().is_some_and(|word| word == real::AS_HOOK) {
        return real::time_hook(&words[1..]);
    }
    rig::isolate();
    let sections: [(&str, fn()); _] = [
        ("wrapper", wrapper),
        ("seccomp", seccomp),
        ("memory", memory),
        ("nvidia", nvidia::grant),
        ("toolkit", nvidia::toolkit),
        ("prestart", real::prestart),
        ("run", real::whole_run),
        ("outsiders", outsiders),
        ("fence", fence::opening),
        ("burst", burst),
        ("growth", growth),
        ("long-config", long_config),
        ("large-requests", large_requests::all),
        ("programming", programming),
        ("hand-over", queue::hand_over),
        ("queue", queue::long_queue),
        ("large-inputs", large_inputs::all),
        ("other-pool", queue::other_pool),
    ];
    for (name, section) in sections {
        if words.is_empty() || words.iter().any(|word| word == name) {
            section();
        }
    }
}

fn wrapper() {
    let rig = Rig::with_devices(NO_OP, 8);
    let (asking, plain) = (rig.bundle("asking", "cam"), rig.bundle("plain", ""));
    timed(&mut rig.create(&rig.bundle("held", "cam"), "held"));
    let least = Least::install(&rig);
    let [floor, leasing, bound, least_bound, asks_nothing, least_plain, known, unknown] = medians(
        ROUNDS,
        [
            &|| timed(&mut rig.floor()),
            &|| rig.time_create(&asking),
            &|| rig.time_create_with_process(&asking),
            &|| least.time("lease", &asking),
            &|| rig.time_create(&plain),
            &|| least.time("plain", &plain),
            &|| timed(&mut rig.wrapper(&["state", "held"])),
            &|| timed(&mut rig.wrapper(&["state", "unknown"])),
        ],
    );
    println!("the wrapper over a no-op runtime, with 8 devices, against the exec-only floor");
    report("the floor", floor, floor, None);
    report("create that leases", leasing, floor, None);
    report("  and records a process from --pid-file", bound, floor, Some(1.8));
    report("  its files, spawn and wait alone", least_bound, floor, None);
    report("create that asks for nothing", asks_nothing, floor, Some(1.15));
    report("  its files and exec alone", least_plain, floor, None);
    report("pass-through (state)", known, floor, Some(1.3));
    report("  of an unknown container, by the config", unknown, floor, Some(1.3));
}

/// The wrapper keeps the profile as text. Under another key it is parsed as the rest of a spec is.
fn seccomp() {
    let rig = Rig::with_devices(NO_OP, 8);
    let as_text = rig.bundle("text", "cam");
    let spec = fs::read_to_string(as_text.join("fresh.json")).expect("a spec");
    let spec = serde_json::from_str(&spec.replace("seccomp", "profile")).expect("JSON");
    let parsed = rig.bundle_of("parsed", &spec);
    let [parsed, as_text] =
        medians(ROUNDS, [&|| rig.time_create(&parsed), &|| rig.time_create(&as_text)]);
    println!("a create that leases, against one that parses the seccomp profile too");
    report("with the profile kept as text", as_text, parsed, Some(1.0));
}

/// The runtime reads its parent's peak: the kernel's own account would include this program's.
fn memory() {
    let folder = tempfile::tempdir().expect("a folder");
    let runtime = folder.path().join("peak");
    let script = "#!/bin/sh\nawk '/^VmHWM/ { print $2 }' /proc/$PPID/status\n";
    std::process::Command::new("install").arg("/dev/stdin").arg(&runtime).input(script).ok();
    let rig = Rig::with_devices(runtime.to_str().expect("a path"), 8);
    let [first, later] = ["first", "later"].map(|id| {
        let peak = rig.create(&rig.bundle("asking", "cam"), id).ok();
        peak.parse::<f64>().expect("a size") * 1024.0 / 1e6
    });
    println!("peak resident memory of a create that leases: {later:.1} MB (goal: 4)");
    println!("  of the first, which raises the fence: {first:.1} MB");
}

/// The search for processes that use a device without a lease.
fn outsiders() {
    let driverless = Rig::with_devices(NO_OP, 8);
    let cards =
        |keys| Rig::new(NO_OP, &format!("[pools.cam]\nvendor = 'simulated'\ncount = 8\n{keys}"));
    let rigs = [cards("skip_open = false"), cards(""), driverless]
        .map(|rig| (rig.bundle("asking", "cam"), rig));
    for more in [0, 2000] {
        let _crowd: Vec<_> = (0..more).map(|_| rig::Holder::start()).collect();
        let runs = rigs.each_ref().map(|(bundle, rig)| || rig.time_create(bundle));
        let [blind, searching, spared] =
            medians(60, runs.each_ref().map(|run| run as &dyn Fn() -> Duration));
        println!("a create beside {more} more processes, against one with skip_open = false");
        report("loop devices, with skip_open = false", blind, blind, None);
        report("loop devices, which need the search", searching, blind, None);
        report("nodes that the kernel says nobody has", spared, blind, None);
    }
}

fn burst() {
    let rig = Rig::with_devices(NO_OP, 64);
    let ids: Vec<String> = (0..64).map(|index| format!("box{index}")).collect();
    let all_at_once = |commands: Vec<std::process::Command>| {
        let began = Instant::now();
        let children = commands.into_iter().map(|mut it| it.spawn().expect("a child"));
        for mut child in children.collect::<Vec<Child>>() {
            assert!(child.wait().expect("its end").success());
        }
        began.elapsed()
    };
    let creates = || {
        let time =
            all_at_once(ids.iter().map(|id| rig.create(&rig.bundle(id, "cam"), id)).collect());
        assert_eq!(rig.count("leases"), 64);
        ids.iter().for_each(|id| rig.delete(id));
        time
    };
    let floors = || all_at_once(ids.iter().map(|_| rig.floor()).collect());
    let least = Least::install(&rig);
    let leasts = || {
        let (commands, _folders): (_, Vec<_>) =
            ids.iter().map(|id| least.command("lease", &rig.bundle(id, "cam"))).unzip();
        all_at_once(commands)
    };
    let [floor, creates, leasts] = medians(9, [&floors, &creates, &leasts]);
    println!("a burst of 64, against 64 floors");
    report("64 creates for 64 devices", creates, floor, Some(1.8));
    report("  their files, spawns and waits alone", leasts, floor, None);
}

/// Each rig has all its devices leased but one, which the timed create takes.
fn growth() {
    let rigs = [8, 80, 250, 500, 1000].map(|count| {
        let rig = Rig::with_devices(NO_OP, count);
        let holder = rig::Holder::start();
        for index in 1..count {
            let bundle = rig.bundle("filler", "cam");
            holder.write_pid(&bundle);
            timed(&mut rig.create(&bundle, &format!("{index:064x}")));
        }
        assert_eq!(rig.count("leases"), count - 1);
        (count, rig.bundle("asking", "cam"), rig, holder)
    });
    let runs = rigs.each_ref().map(|(_, bundle, rig, _)| || rig.time_create(bundle));
    let times = medians(100, runs.each_ref().map(|run| run as &dyn Fn() -> Duration));
    println!("a create that takes the last free device, against one of 8");
    for ((count, ..), time) in rigs.iter().zip(times) {
        let label = format!("{count} devices and leases");
        report(&label, time, times[0], (*count == 1000).then_some(1.5));
    }
}

/// What a long list of devices costs the starts that have no use for it.
fn long_config() {
    let rigs = [8, 1000].map(|count| {
        let rig = Rig::with_devices(NO_OP, count);
        rig.write("conf.d/seats.toml", "[pools.seat]\nvendor = 'static'\ndevices = [{ id = 'a' }]");
        rig
    });
    println!("a start beside a pool that lists 1,000 devices, against one that lists 8");
    for (label, request) in [("create that asks for nothing", ""), ("in another pool", "seat")] {
        let [short, long] = rigs.each_ref().map(|rig| {
            let bundle = rig.bundle("timed", request);
            move || rig.time_create(&bundle)
        });
        let [short, long] = medians(ROUNDS, [&short, &long]);
        report(label, long, short, None);
    }
}

fn programming() {
    let pool =
        "[pools.fpga]\nvendor = 'simulated'\ncount = 4\nprogram_time = '500ms'\nreprogram = true";
    let rig = Rig::new(NO_OP, pool);
    fs::write(rig.path("ip/vadd.bin"), vec![1; 1 << 20]).expect("write the IP");
    let (one, four) = (rig.bundle("one", "fpga,ip=vadd"), rig.bundle("four", "fpga=4,ip=vadd"));
    let [one, four] = medians(5, [&|| rig.time_create(&one), &|| rig.time_create(&four)]);
    println!("programming simulated cards that take 0.5 s each, against one");
    report("four cards", four, one, Some(1.2));
}
