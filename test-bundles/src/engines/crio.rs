//! A private CRI-O.

use std::path::PathBuf;

use super::{Engine, IMAGE, Podman};
use crate::{Host, from_source};

/// A private CRI-O, which can run pods that use the host's network. A host has room for one.
#[derive(Debug)]
pub struct Crio<'h> {
    engine: Engine<'h>,
    program: PathBuf,
}

impl<'h> Crio<'h> {
    /// Writes a drop-in like that of CRI-O's packages, for the host's runtime, and starts nothing.
    /// Without `crio` and `pinns` in `PATH`, this says aloud that the test is skipped.
    pub fn new(host: &'h Host) -> Option<Self> {
        let (program, pinns) = (from_source("crio")?, from_source("pinns")?);
        let (runtime, generation) = (host.runtime, host.runtime.generation);
        // CRI-O can't import an image, but shares Podman's store.
        Podman::new(host, generation);
        let crio = Self { engine: Engine::new(host, "crio", generation), program };
        let config = format!(
            r#"[crio]
log_dir = "{data}/logs"
internal_repair = false

[crio.api]
listen = "{socket}"

[crio.image]
pause_image = "{IMAGE}"
signature_policy = "/etc/containers/policy.json"

[crio.runtime]
cgroup_manager = "cgroupfs"
default_capabilities = ["MKNOD"]
default_runtime = "{name}"
disable_hostport_mapping = true
enable_criu_support = false
irqbalance_config_restore_file = "disable"
pinns_path = "{pinns}"

[crio.runtime.runtimes.{name}]
runtime_path = "{path}"
runtime_root = "{data}/{name}"
monitor_path = "{conmon}"
monitor_cgroup = "pod"
"#,
            data = crio.engine.data.display(),
            socket = crio.socket().display(),
            pinns = pinns.display(),
            name = runtime.name,
            path = runtime.path().display(),
            conmon = generation.tool("conmon").display(),
        );
        host.write(crio.config().join("crio.conf.d/10-crio.conf"), config);
        host.write(crio.config().join("crio.conf"), "");
        Some(crio)
    }

    /// The folder that stands for `/etc/crio`.
    pub fn config(&self) -> PathBuf {
        self.engine.dir.join("etc")
    }

    /// The socket that serves CRI.
    pub fn socket(&self) -> PathBuf {
        self.engine.socket()
    }

    /// Starts or restarts the daemon.
    pub fn start(&mut self) {
        let Engine { host, generation, .. } = self.engine;
        let mut daemon = host.command_of(generation, self.program.as_os_str());
        daemon.arg("--config").arg(self.config().join("crio.conf"));
        daemon.arg("--config-dir").arg(self.config().join("crio.conf.d"));
        let mut ping = host.command("curl");
        ping.args([
            "--silent",
            "--fail",
            "--noproxy",
            "*",
            "http://localhost/info",
            "--unix-socket",
        ]);
        ping.arg(self.socket());
        self.engine.serve(daemon, ping);
    }

    /// Stops the daemon, as `systemctl stop` would.
    pub fn stop(&mut self) {
        self.engine.stop();
    }
}
