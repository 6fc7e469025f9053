//! Runs the storm in rounds on one store. After each the host must be clean, and the log is judged.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{fmt, fs, thread};

use test_bundles::{Cgroups, Run, Runtime, wait_until};

use super::{Rig, judge};

/// The calls that the storm makes in a round. The hooks that a runtime calls come on top.
const ROUND: u64 = 5_000;

/// A store at rest has its ledger, history, marks, bookings and caches, whatever it has been through.
const MOST_FILES: usize = 64;

/// A host for the storm, and what that has done so far.
pub(crate) struct Storm {
    rig: Rig,
    runtime: PathBuf,
    has_fence: bool,
    pub(crate) tally: Tally,
}

/// How many lines of the log there were with each first word and subject.
#[derive(Default)]
pub(crate) struct Tally(BTreeMap<(String, String), u64>);

impl Storm {
    /// On a real runtime, or else on the light one.
    pub(crate) fn on(real: Option<Runtime>) -> Self {
        let layout = real.unwrap_or_else(Runtime::fenced);
        let mut rig = Rig::without_pools(layout);
        let runtime = real.map_or_else(|| rig.host.path("rig/rig"), Runtime::path);
        let times = "notice = \"0s\"\ngrace = \"20ms\"\n";
        let (fpga, lab) = (rig.add_cards("fpga", "c", 6), rig.add_cards("lab", "l", 6));
        let farm = rig.add_cards("farm", "f", 48);
        // The same files and nodes, for pools that have no vendor to call.
        let [nic, cam] = [("nic", 48), ("cam", 3)].map(|(pool, count)| {
            rig.add_cards(pool, pool, count);
            rig.host.static_pool(pool, count)
        });
        let (host, pools) = (&rig.host, format!("{fpga}{times}{lab}{farm}{nic}{cam}"));
        host.configure(&format!("runtime = {runtime:?}\n{pools}max_shared = 2"));
        // This puts the programs and the config where ordinary users find them.
        host.person("operator");
        // The host's folder moves into memory, since a disk would take most of the time.
        let furnish = r#"set -e
            for uid in 62000 62001 62002; do echo "u$uid:x:$uid:$uid::/:/bin/sh" >>/etc/passwd; done
            chmod 666 rig/log
            mount --mkdir -t tmpfs -o mode=755 storm /run/storm
            cp -a . /run/storm
            mount --move /run/storm "$PWD""#;
        host.shell(furnish).ok();
        Self { rig, runtime, has_fence: layout.cgroups == Cgroups::V2, tally: Tally::default() }
    }

    /// Makes at least this many calls of devlease's programs, and panics if an invariant is broken.
    /// The seed settles the choices. Where a kill lands, and so what follows it, is up to the machine.
    pub(crate) fn rage(&mut self, operations: u64, seed: u64) {
        let began = Instant::now();
        for round in seed * 100_001.. {
            match operations.saturating_sub(self.tally.total("call")) {
                0 => return,
                left => self.round(left.min(ROUND), round),
            }
            let [done, kills] = ["call", "kill"].map(|verb| self.tally.total(verb));
            let cpu = self.cpu_seconds().map(|it| format!(", {it:.0} s of CPU"));
            let (time, cpu) = (began.elapsed(), cpu.unwrap_or_default());
            println!("{done:>9} operations, {kills} kills, {time:.0?}{cpu}");
        }
    }

    fn round(&mut self, calls: u64, seed: u64) {
        let Self { rig, runtime, has_fence, tally } = self;
        let mut storm = rig.host.command(rig.host.path("rig/rig"));
        storm.arg("storm").arg(runtime);
        storm.args([has_fence.to_string(), calls.to_string(), seed.to_string()]);
        let status = storm.status().unwrap();
        let fault = || rig.log().lines().find(|it| it.starts_with("fault")).map(String::from);
        assert!(status.success(), "{}", fault().unwrap_or(status.to_string()));

        // A killed program leaves hooks and vendors' calls that finish by themselves.
        let orphans = r"for it in /proc/[0-9]*; do
                [ $it/ns/net -ef /proc/$$/ns/net ] && grep -sxE 'devlease.*|rig' $it/comm
            done; true";
        wait_until("no process is left", || rig.host.shell(orphans).ok().is_empty());
        rig.assert_free();
        let log = rig.log();
        let (verdict, kills_before) = (judge(&log), tally.total("kill"));
        tally.count(&log);
        let kills = tally.total("kill") - kills_before;
        assert!(verdict.repeated as u64 <= kills, "more clean-ups were repeated than cut short");
        tally.add("saw", "leases cleaned up", verdict.cleaned_up as u64);
        tally.add("saw", "clean-ups repeated", verdict.repeated as u64);

        let files = rig.host.shell("find state /run/devlease.copies").ok();
        assert!(files.lines().count() <= MOST_FILES, "the store grows:\n{files}");
        if *has_fence {
            let cgroups = "find /sys/fs/cgroup -name 'devlease-*'";
            assert_eq!(rig.host.shell(cgroups).ok(), "", "cgroups are left");
        }
        fs::write(rig.host.inside(rig.host.path("rig/log")), "").unwrap();
    }

    /// What all the host's processes have used, the rig's too, if cgroup v2 can tell.
    fn cpu_seconds(&self) -> Option<f64> {
        let root = self.has_fence.then(|| self.rig.host.cgroup_root())?;
        let stat = fs::read_to_string(root.join("cpu.stat")).ok()?;
        let used = stat.lines().find_map(|line| line.strip_prefix("usage_usec "))?;
        Some(used.parse::<f64>().ok()? / 1e6)
    }
}

impl Drop for Storm {
    fn drop(&mut self) {
        let host = &self.rig.host;
        let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join(host.name());
        if thread::panicking() && host.command("cp").args(["-a", "."]).arg(&kept).status().is_ok() {
            eprintln!("The store, the specs and the round's rig/log are in {}", kept.display());
        }
    }
}

impl Tally {
    /// The number of lines that begin with `call`, `kill` or `saw`.
    pub(crate) fn total(&self, verb: &str) -> u64 {
        self.of(verb).map(|(_, count)| count).sum()
    }

    pub(crate) fn of(&self, verb: &str) -> impl Iterator<Item = (&str, u64)> {
        let entries = self.0.iter().filter(move |((it, _), _)| it == verb);
        entries.map(|((_, subject), count)| (subject.as_str(), *count))
    }

    fn add(&mut self, verb: &str, subject: &str, count: u64) {
        *self.0.entry((verb.into(), subject.into())).or_default() += count;
    }

    fn count(&mut self, log: &str) {
        for (verb, rest) in log.lines().filter_map(|line| line.split_once(' ')) {
            match verb {
                "call" | "kill" | "saw" => self.add(verb, rest.split(':').next().unwrap(), 1),
                "program" => self.add("saw", "loads", 1),
                "reset" => self.add("saw", "resets", 1),
                _ => {}
            }
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (operations, kills) = (self.total("call"), self.total("kill"));
        let titles = [format!("{operations} operations"), format!("{kills} kills"), "Seen".into()];
        for (verb, title) in ["call", "kill", "saw"].into_iter().zip(titles) {
            writeln!(f, "{title}")?;
            self.of(verb).try_for_each(|(subject, count)| writeln!(f, "{count:>9}  {subject}"))?;
        }
        Ok(())
    }
}
