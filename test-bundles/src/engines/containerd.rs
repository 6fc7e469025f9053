//! A private containerd.

use std::path::PathBuf;
use std::process::Command;

use super::{Engine, IMAGE, shell};
use crate::{Generation, Host, Run};

/// A private containerd, whose CRI plugin can run pods that use the host's network.
#[derive(Debug)]
pub struct Containerd<'h>(Engine<'h>);

impl<'h> Containerd<'h> {
    /// Writes [`Containerd::config`], and starts nothing.
    pub fn new(host: &'h Host, generation: Generation) -> Self {
        let containerd = Self(Engine::new(host, "containerd", generation));
        let (version, cri, sandbox_image) = match generation {
            Generation::Old => (2, "io.containerd.grpc.v1.cri", "sandbox_image"),
            Generation::New | Generation::Newest => (
                3,
                "io.containerd.cri.v1.runtime",
                "\n[plugins.\"io.containerd.cri.v1.images\".pinned_images]\nsandbox",
            ),
        };
        let config = format!(
            r#"version = {version}
root = "{data}/root"
state = "{data}/state"

[grpc]
address = "{socket}"

[plugins."{cri}"]
# Lowering a process's score takes CAP_SYS_RESOURCE, which a test machine may lack.
restrict_oom_score_adj = true
{sandbox_image} = "{IMAGE}"
"#,
            data = containerd.0.data.display(),
            socket = containerd.socket().display(),
        );
        host.write(containerd.config(), config);
        containerd
    }

    /// The daemon's `config.toml`: version 2 for the old generation, and 3 for the new.
    pub fn config(&self) -> PathBuf {
        self.0.dir.join("config.toml")
    }

    /// The socket that serves containerd's own API and CRI.
    pub fn socket(&self) -> PathBuf {
        self.0.socket()
    }

    /// Starts or restarts the daemon, and imports [`IMAGE`] for `ctr` and for CRI.
    pub fn start(&mut self) {
        let mut daemon = self.0.command("containerd");
        daemon.arg("--config").arg(self.config());
        self.0.serve(daemon, self.ctr(&["version"]));
        self.ctr(&["images", "import"]).arg(self.0.image_archive()).ok();
    }

    /// Stops the daemon, as `systemctl stop` would.
    pub fn stop(&mut self) {
        self.0.stop();
    }

    /// `ctr` with `args`, in the namespace that CRI uses.
    pub fn ctr(&self, args: &[&str]) -> Command {
        let mut command = self.0.command("ctr");
        command.arg("--address").arg(self.socket()).args(["--namespace", "k8s.io"]).args(args);
        command
    }

    /// `ctr run OPTIONS IMAGE ID sh -c SCRIPT`. Take the id from [`Host::id`].
    ///
    /// `ctr` ignores the runtimes in the config, which are CRI's: name one with `--runc-binary`.
    pub fn run(&self, options: &[&str], id: &str, script: &str) -> Command {
        let mut command = self.ctr(&["run", "--cgroup", &format!("/{id}")]);
        command.args(options).args([IMAGE, id]).args(shell(script));
        command
    }

    /// `ctr tasks exec ID sh -c SCRIPT`.
    pub fn exec(&self, id: &str, script: &str) -> Command {
        let mut command = self.ctr(&["tasks", "exec", "--exec-id", &self.0.host.id("exec"), id]);
        command.args(shell(script));
        command
    }
}
