//! Private container engines on a host, each with a busybox image.
//!
//! `new` writes an engine's config file, in which devlease isn't registered yet. A test may edit
//! that file before `start`.

mod containerd;
mod crio;
mod docker;
mod podman;

use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

pub use containerd::Containerd;
pub use crio::Crio;
pub use docker::Docker;
pub use podman::Podman;

use crate::bundle::make_busybox_root;
use crate::{Generation, Host, Job, PROBE, Run, wait_until};

/// The image that every engine has. By default it idles, so it also serves as a pod's sandbox.
pub const IMAGE: &str = "localhost/busybox:test";

/// What engines have in common: a place on a host, and perhaps a daemon.
#[derive(Debug)]
struct Engine<'h> {
    host: &'h Host,
    generation: Generation,
    /// For the config and sockets, which the test must see.
    dir: PathBuf,
    /// For images and containers: in memory, and gone with the host's namespace.
    data: PathBuf,
    daemon: Option<Job>,
}

impl<'h> Engine<'h> {
    fn new(host: &'h Host, kind: &str, generation: Generation) -> Self {
        println!("on {kind}, {generation:?}");
        host.install_config();
        let name = format!("{kind}-{}", host.next_serial());
        let data = PathBuf::from("/run").join(&name);
        Self { host, generation, dir: host.path(name), data, daemon: None }
    }

    fn command(&self, program: &str) -> Command {
        self.host.command_of(self.generation, self.generation.tool(program).as_os_str())
    }

    /// Starts the daemon, and waits until `ping` succeeds.
    fn serve(&mut self, mut daemon: Command, mut ping: Command) {
        self.stop();
        let mut job = daemon.job();
        wait_until("the engine answers", || {
            assert!(job.is_running(), "the engine ended:\n{}", job.stderr());
            self.socket().exists() && ping.outcome().status.success()
        });
        self.daemon = Some(job);
    }

    fn stop(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.signal(Signal::TERM);
            daemon.wait();
        }
    }

    fn socket(&self) -> PathBuf {
        self.dir.join("socket")
    }

    /// Builds [`IMAGE`] in the format of `docker save`, which every engine loads.
    fn image_archive(&self) -> PathBuf {
        let archive = self.host.path("image.tar");
        if archive.exists() {
            return archive;
        }
        make_busybox_root(&self.host.path("image/root"));
        let layer = "tar -C image/root -cf image/layer.tar . && sha256sum <image/layer.tar";
        let digest = self.host.shell(layer).ok();
        let config = json!({
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "os": "linux",
            "config": { "Env": ["PATH=/bin"], "Cmd": ["sleep", "86400"], "StopSignal": "SIGKILL" },
            "rootfs": { "type": "layers", "diff_ids": [format!("sha256:{}", &digest[..64])] },
        });
        let manifest =
            json!([{ "Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"] }]);
        self.host.write("image/config.json", config.to_string());
        self.host.write("image/manifest.json", manifest.to_string());
        self.host.shell("tar -C image -cf image.tar manifest.json config.json layer.tar").ok();
        archive
    }
}

impl Drop for Engine<'_> {
    fn drop(&mut self) {
        if let Some(daemon) = self.daemon.as_ref().filter(|_| std::thread::panicking()) {
            let log = daemon.stderr();
            let lines: Vec<_> = log.lines().collect();
            println!("-- the engine's log\n{}", lines[lines.len().saturating_sub(20)..].join("\n"));
        }
    }
}

/// The arguments that run `script` in [`IMAGE`], where it can call [`PROBE`]'s function.
fn shell(script: &str) -> [String; 3] {
    ["sh".into(), "-c".into(), format!("{PROBE}{script}")]
}
