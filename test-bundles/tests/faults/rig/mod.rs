//! Cards whose holders and vendor write one log, and the invariants, judged by that log, by the kernel
//! and by the files that are left. Their programs are in `test-bundles/rig`.

mod judge;
pub(crate) mod storm;

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use test_bundles::{Host, PROBE, Run, Runtime};

pub(crate) use self::judge::judge;

/// A host whose pool `fpga` has the cards `c0`, `c1` and so on, and the IPs `vadd` and `gzip`.
pub(crate) struct Rig {
    pub(crate) host: Host,
    /// Each pool's name and size.
    pools: Vec<(&'static str, usize)>,
    nodes: Vec<String>,
    /// How long a card may take to come free, before that counts as a leak.
    pub(crate) patience: &'static str,
}

impl Rig {
    pub(crate) fn new(runtime: Runtime, cards: usize) -> Self {
        let mut rig = Self::without_pools(runtime);
        let pool = rig.add_cards("fpga", "c", cards);
        rig.host.configure(&pool);
        rig
    }

    fn without_pools(runtime: Runtime) -> Self {
        let host = Host::on(runtime);
        host.write("rig/log", "");
        for ip in ["vadd", "gzip"] {
            host.write(format!("ip/{ip}.bin"), ip);
        }
        host.command("install").args([env!("CARGO_BIN_EXE_rig"), "rig/rig"]).ok();
        Self { host, pools: Vec::new(), nodes: Vec::new(), patience: "2m" }
    }

    /// Returns the config of the new pool. More of its keys may follow.
    fn add_cards(&mut self, pool: &'static str, prefix: &str, count: usize) -> String {
        let device = |index| {
            let id = format!("{prefix}{index}");
            self.host.write(format!("rig/{id}"), "");
            self.nodes.push(self.host.node(&id));
            json!({"nodes": [self.nodes.last()], "id": id, "healthy": true})
        };
        let devices: Value = (0..count).map(device).collect();
        self.host.write(format!("rig/{pool}"), json!({ "devices": devices }).to_string());
        self.pools.push((pool, count));
        let plugin = self.host.path("rig/rig");
        format!("[pools.{pool}]\nvendor = \"plugin\"\npath = {plugin:?}\ntimeout = \"2m\"\n")
    }

    /// Panics unless every card is free, and every invariant has held so far. Returns how many
    /// leases have had a workload.
    #[track_caller]
    pub(crate) fn check(&self) -> usize {
        self.assert_free();
        judge(&self.log()).used
    }

    #[track_caller]
    fn assert_free(&self) {
        let claims = self.pools.iter().map(|(pool, count)| format!("{pool}={count},"));
        let everything = format!("{}wait={}", String::from_iter(claims), self.patience);
        let outcome = self.host.devlease(&["run", &everything, "--", "true"]).outcome();
        assert!(outcome.status.success(), "a card has leaked: {}", outcome.stderr);
        let probe = format!("{PROBE}probe {} | uniq", self.nodes.join(" "));
        assert_eq!(
            self.host.command("setpriv").args(["--reuid=65534", "sh", "-c", &probe]).ok(),
            "allowed",
            "a free card stays shut"
        );
        assert_eq!(leftovers(&self.host), Vec::<String>::new(), "these have leaked");
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.host.inside(self.host.path("rig/log"))).unwrap()
    }
}

/// A container's script that logs what its one card holds, and stays until its input ends.
pub(crate) fn workload(ip: &str) -> String {
    format!("/rig/rig work {ip} 1")
}

/// The folder of this boot's ledger.
pub(crate) fn boot_folder(host: &Host) -> PathBuf {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    host.path(format!("state/boot-{}", boot.trim()))
}

/// What a host on which nothing is held should not have: leases, waiters, marks, leases' files,
/// volumes and the wrapper's notes.
pub(crate) fn leftovers(host: &Host) -> Vec<String> {
    let (boot, path) = (host.inside(boot_folder(host)), |it| host.inside(host.path(it)));
    let (ledger, marks) = (boot.join("ledger.json"), path("state/marks.json"));
    let mut left = Vec::new();
    for (file, list) in [(&ledger, "leases"), (&ledger, "waiting"), (&marks, "marks")] {
        if let Ok(bytes) = fs::read(file) {
            let content: Value = serde_json::from_slice(&bytes).unwrap();
            left.extend(content[list].as_array().unwrap().iter().map(Value::to_string));
        }
    }
    let folders = [boot.clone(), path("state/volumes"), path("root.devlease")];
    let files = folders.iter().flat_map(fs::read_dir).flatten().map(|entry| entry.unwrap().path());
    // A draft of the fence's notes stays after a kill, until they next change.
    let lasting =
        ["ledger.json", "pools", "fence.json", "fence.json.devlease-new"].map(|it| boot.join(it));
    let strays = files.filter(|path| !lasting.contains(path));
    left.extend(strays.map(|path| path.display().to_string()));
    left
}
