//! What large requests, pools and queues cost: at the usual size, and at ten times that.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use crate::capped::{Cost, cost, single, tenfold};
use crate::rig::{Holder, NO_OP, Rig};
use crate::timing::timed;

const MOST_CLAIMS: usize = 64;
const MOST_DEVICES: usize = 4096;

/// The commands that only look. An optional claim is explained even where it can't be met.
const LOOKS: [&[&str]; 5] =
    [&["status"], &["status", "--json"], &["metrics"], &["top"], &["explain", "cam,optional"]];

pub(crate) fn all() {
    println!("large requests, under a cap of 256 MB");
    claims();
    whole_pools();
    many_pools();
    crowds();
}

/// What `make` gives for the usual size, and for ten times that.
struct Sizes<T>(usize, [T; 2]);

impl<T> Sizes<T> {
    fn new(usual: usize, make: impl Fn(usize) -> T) -> Self {
        Self(usual, [usual, usual * 10].map(make))
    }

    fn show(&self, label: &str, run: impl Fn(&T, usize) -> Cost) {
        let Self(usual, made) = self;
        tenfold(label, *usual, |size| run(&made[usize::from(size > *usual)], size));
    }
}

fn pool(size: usize) -> Rig {
    Rig::with_devices(NO_OP, size)
}

fn times(claim: &str, count: usize) -> String {
    vec![claim; count].join(",")
}

fn create(rig: &Rig, request: &str) -> Cost {
    let cost = cost(&rig.create(&rig.bundle("large", request), "box"));
    rig.delete("box");
    cost
}

fn claims() {
    let pools = Sizes::new(MOST_DEVICES / 10, pool);
    pools.show("64 optional claims, devices", |rig, _| {
        create(rig, &times("cam,optional", MOST_CLAIMS))
    });
    pools.show("64 claims that divide the pool, devices", |rig, size| {
        create(rig, &times(&format!("cam={}", size / MOST_CLAIMS), MOST_CLAIMS))
    });
    single("1,000 claims", || create(&pools.1[1], &times("cam", 1000)));
}

fn whole_pools() {
    let pools = Sizes::new(MOST_DEVICES / 10, pool);
    pools.show("create for cam=all, devices", |rig, _| create(rig, "cam=all"));
    pools.show("its delete", |rig, _| {
        timed(&mut rig.create(&rig.bundle("large", "cam=all"), "box"));
        cost(&rig.wrapper(&["delete", "box"]))
    });
    pools.show("devlease run cam=all", |rig, _| {
        cost(&rig.devlease(&["run", "cam=all", "--", NO_OP]))
    });
}

fn many_pools() {
    let hosts = Sizes::new(100, |size| {
        let nodes = pool(size);
        let table = |index: usize| {
            let name = if index == 0 { "cam".into() } else { format!("cam{index}") };
            let node = nodes.path(&format!("cam{index}"));
            format!(
                "[pools.{name}]\nvendor = 'static'\ndevices = [{{ id = '0', nodes = [{node:?}] }}]\n"
            )
        };
        (Rig::new(NO_OP, &(0..size).map(table).collect::<String>()), nodes)
    });
    for look in LOOKS {
        hosts.show(&format!("{}, pools", look.join(" ")), |(rig, _), _| cost(&rig.devlease(look)));
    }
    hosts.show("create, pools", |(rig, _), _| create(rig, "cam"));
}

fn crowds() {
    let crowds = Sizes::new(100, |size| Crowd::new(size, size, "cam"));
    for look in LOOKS {
        let label = format!("{}, holders and waiters", look.join(" "));
        crowds.show(&label, |crowd, _| cost(&crowd.rig.devlease(look)));
    }
    let decide = |crowd: &Crowd, _| create(&crowd.rig, "cam,optional");
    crowds.show("a decision, holders and waiters ahead", decide);
    let greedy = Sizes::new(100, |size| Crowd::new(size, 1, &times("cam", MOST_CLAIMS)));
    greedy.show("a decision behind 64 claims, holders", decide);
}

/// A pool with a holder for each device, and a queue. They are copies of one real lease and one real
/// waiter, so no process wakes and adds its work to what is measured.
struct Crowd {
    rig: Rig,
    /// It stands for all of them, and outlives the rig.
    _process: Holder,
}

impl Crowd {
    fn new(devices: usize, waiters: usize, request: &str) -> Self {
        let (rig, process) = (pool(devices), Holder::start());
        let bundle = rig.bundle("holder", "cam=all,for=1h");
        process.write_pid(&bundle);
        timed(&mut rig.create(&bundle, "holder"));
        let bundle = rig.bundle("waiter", &format!("{request},for=1h,wait=1h"));
        let mut real = rig.create(&bundle, "waiter").spawn().expect("a waiter");
        while rig.count("waiting") == 0 {
            assert!(real.try_wait().expect("its state").is_none(), "the waiter has failed");
            std::thread::sleep(Duration::from_millis(100));
        }
        real.kill().and_then(|()| real.wait()).expect("its end");

        let file = ledger_file(&rig);
        let mut ledger: Value =
            serde_json::from_slice(&fs::read(&file).expect("the ledger")).expect("JSON");
        let (mut lease, mut waiter) = (ledger["leases"][0].take(), ledger["waiting"][0].take());
        waiter["process"] = lease["owner"]["life"]["process"].clone();
        let held = lease["devices"].take();
        let holder = |index: usize| {
            let mut lease = copy(&lease, index);
            lease["devices"] = json!([held[index]]);
            lease
        };
        ledger["leases"] = (0..devices).map(holder).collect();
        ledger["waiting"] = (0..waiters).map(|index| copy(&waiter, devices + index)).collect();
        ledger.as_object_mut().expect("an object").remove("index");
        fs::write(file, ledger.to_string()).expect("write the ledger");
        assert_eq!([rig.count("leases"), rig.count("waiting")], [devices, waiters]);
        Self { rig, _process: process }
    }
}

/// A lease or a waiter, under ids of its own.
fn copy(entry: &Value, number: usize) -> Value {
    let (mut copy, id) = (entry.clone(), format!("{number:032x}"));
    copy["owner"]["id"] = id.repeat(2).into();
    copy["id"] = id.into();
    copy
}

fn ledger_file(rig: &Rig) -> PathBuf {
    let folders = fs::read_dir(rig.path("state")).expect("the store").flatten();
    folders.map(|it| it.path().join("ledger.json")).find(|it| it.exists()).expect("a ledger")
}
