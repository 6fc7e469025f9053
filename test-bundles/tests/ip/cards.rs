//! The cards that the tests program.

use std::fs;
use std::ops::Deref;
use std::process::Command;

use serde_json::json;
use test_bundles::{Bundle, Host, Job, Outcome, Run, wait_until};

/// Prints `card=design` for each of the container's cards.
pub(crate) const READ: &str =
    "for d in ${DEVLEASE_DEVICES//,/ }; do echo ${d#*:}=$(cat /cards/${d#*:}); done";

/// A host whose pool `fpga` is served by `plugin.sh`. Its IP `vadd`, `gzip` and `aes` each
/// contain their own name.
pub(crate) struct Cards(Host);

impl Deref for Cards {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.0
    }
}

impl Cards {
    /// Cards that can't say what they hold. `more` follows the pool's own keys.
    pub(crate) fn new(count: usize, more: &str) -> Self {
        Self::on(Host::new(), count, more)
    }

    pub(crate) fn on(host: Host, count: usize, more: &str) -> Self {
        let cards = Self(host);
        for name in (0..count).map(|n| format!("c{n}")).chain(["log".into(), "quirk".into()]) {
            cards.write(format!("cards/{name}"), "");
        }
        for ip in ["vadd", "gzip", "aes"] {
            cards.write(format!("ip/{ip}.bin"), ip);
        }
        cards.script("plugin", include_str!("plugin.sh"));
        cards.set_up("", more);
        cards
    }

    /// Cards whose holders can load designs of their own.
    pub(crate) fn unguarded(count: usize, more: &str) -> Self {
        let cards = Self::new(count, more);
        cards.write("cards/unguarded", "");
        cards
    }

    /// Cards that report the hash of what they hold.
    pub(crate) fn reporting(count: usize, more: &str) -> Self {
        let cards = Self::new(count, more);
        cards.write("cards/reports", "");
        cards
    }

    /// Replaces the config, with `top` before the pool and `more` after it.
    pub(crate) fn set_up(&self, top: &str, more: &str) {
        let path = self.path("bin/plugin");
        let pool = format!("[pools.fpga]\nvendor = 'plugin'\npath = {path:?}\ntimeout = '2m'");
        self.configure(&format!("{top}\n{pool}\n{more}"));
    }

    /// Shell that runs before each load or reset. It has `$card`, `$design` and `pause`.
    pub(crate) fn quirk(&self, script: &str) {
        self.write("cards/quirk", script);
    }

    /// Waits until a quirk has called `pause`.
    pub(crate) fn await_pause(&self) {
        wait_until("the tool pauses", || self.path("cards/paused").exists());
    }

    pub(crate) fn resume(&self) {
        self.write("cards/resume", "");
    }

    /// The loads begun since the last call, as `card=design`. A reset loads the empty design.
    pub(crate) fn loads(&self) -> String {
        let log = fs::read_to_string(self.path("cards/log")).unwrap();
        self.write("cards/log", "");
        log.lines().collect::<Vec<_>>().join(" ")
    }

    /// A container that makes `request`, and runs [`READ`].
    pub(crate) fn reader(&self, request: &str) -> Bundle {
        let source = self.path("cards");
        let mount = json!({"destination": "/cards", "source": source, "options": ["bind"]});
        self.bundle(READ).push("/mounts", mount).request(request)
    }

    pub(crate) fn run(&self, request: &str) -> Outcome {
        self.wrapper().run(&self.reader(request))
    }

    /// Like [`Cards::run`], in the background.
    pub(crate) fn launch(&self, request: &str) -> Job {
        self.wrapper().launch("run", &self.reader(request), &self.id("job")).job()
    }

    pub(crate) fn state(&self, card: &str) -> String {
        self.device("fpga", card)["state"].as_str().unwrap().to_owned()
    }
}

/// A host whose pools `a10` and `s10` each have the Intel OpenCL card `acl0`, of that board, and
/// whose pool `any` has one that names no board. Each file that `aocl` is given goes into `loaded`.
pub(crate) fn boards(top: &str) -> Host {
    let host = Host::new();
    let aocl = host.script("aocl", &format!("cp \"$3\" {:?}", host.path("loaded")));
    let pool = |name: &str| {
        // Nodes are looked up by their numbers, in the pool's own `/dev`.
        let root = host.path(format!("machine-{name}"));
        fs::create_dir_all(root.join("dev")).unwrap();
        let node = host.node(name);
        Command::new("cp").args(["-a", &node]).arg(root.join("dev/acl0")).ok();
        let number = Command::new("stat").args(["-c", "%Hr:%Lr", &node]).ok();
        let board = if name == "any" { String::new() } else { format!("board = '{name}'") };
        format!(
            "[pools.{name}]\nvendor = 'intel-opencl'\naocl = {aocl:?}\nsysroot = {root:?}\n\
             available_devices = 'acl0/{number}'\n{board}\n"
        )
    };
    host.configure(&format!("{top}\n{}", ["a10", "any", "s10"].map(pool).concat()));
    host
}

pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> String {
    Command::new("sha256sum").input(bytes).ok()[..64].to_owned()
}
