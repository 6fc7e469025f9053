//! What the driver costs while nothing changes, on a real cluster with 8 simulated FPGAs.

#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../tests/pods/cluster/mod.rs"]
mod cluster;

use std::fs;
use std::time::Duration;

use test_bundles::Host;

use cluster::{Cluster, RESOURCES};

/// Long enough for a watch to end and be renewed.
const IDLE: Duration = Duration::from_secs(330);

fn main() {
    let host = Host::new();
    host.configure(&host.simulated_pool("fpga", 8));
    let cluster = Cluster::start(std::slice::from_ref(&host));
    let slices = format!("{RESOURCES}/resourceslices");
    cluster.until("the pool is published", || cluster.fetch(&slices).contains("sim7"));
    std::thread::sleep(Duration::from_secs(5));

    let pid = cluster.driver_pid().expect("a driver");
    let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).expect("the same driver");
    // utime and stime, in hundredths of a second. See proc_pid_stat(5).
    let ticks =
        || -> u32 { read("stat").split(' ').skip(13).take(2).flat_map(str::parse::<u32>).sum() };
    let before = (cluster.driver_calls().len(), cluster.driver_writes(), ticks());
    std::thread::sleep(IDLE);

    println!("idle for\t{} s", IDLE.as_secs());
    println!("API calls\t{}", cluster.driver_calls().len() - before.0);
    println!("API writes\t{}", cluster.driver_writes() - before.1);
    println!("CPU\t{:.2}% of a core", f64::from(ticks() - before.2) / IDLE.as_secs_f64());
    let status = read("status");
    let memory = |line: &&str| ["VmRSS", "VmHWM", "RssAnon"].iter().any(|it| line.starts_with(it));
    status.lines().filter(memory).for_each(|line| println!("{line}"));
}
