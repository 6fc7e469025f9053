//! A private Podman.

use std::path::PathBuf;
use std::process::Command;

use super::{Engine, IMAGE, shell};
use crate::{Generation, Host, Run};

/// A private Podman. It reads its config at each call from the host's `/etc/containers`, drop-ins
/// included, and CDI specs from the host's `/etc/cdi`. A host has room for one.
#[derive(Debug)]
pub struct Podman<'h>(Engine<'h>);

impl<'h> Podman<'h> {
    /// Writes [`Podman::config`], which makes runc the runtime, and loads [`IMAGE`].
    pub fn new(host: &'h Host, generation: Generation) -> Self {
        let podman = Self(Engine::new(host, "podman", generation));
        let data = podman.0.data.display();
        let config = format!(
            r#"[containers]
# Podman's own limits take CAP_SYS_RESOURCE, which a test machine may lack.
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
log_driver = "k8s-file"
# A test host's cgroup v2 may have no controllers.
pids_limit = 0

[engine]
cgroup_manager = "cgroupfs"
conmon_path = ["{conmon}"]
events_logger = "file"
runtime = "runc"
tmp_dir = "{data}/tmp"

[engine.runtimes]
crun = ["{crun}"]
runc = ["{runc}"]
"#,
            conmon = generation.tool("conmon").display(),
            crun = generation.tool("crun").display(),
            runc = generation.tool("runc").display(),
        );
        let storage = format!(
            "[storage]\ndriver = \"overlay\"\ngraphroot = \"{data}/graph\"\nrunroot = \"{data}/run\"\n"
        );
        host.write(podman.config(), config);
        host.write(host.inside("/etc/containers/storage.conf"), storage);
        // The only image is the one that the test has just built.
        let policy = r#"{ "default": [{ "type": "insecureAcceptAnything" }] }"#;
        host.write(host.inside("/etc/containers/policy.json"), policy);
        podman.command(&["load", "--input"]).arg(podman.0.image_archive()).ok();
        podman
    }

    /// The host's `/etc/containers/containers.conf`, as the test sees it.
    pub fn config(&self) -> PathBuf {
        self.0.host.inside("/etc/containers/containers.conf")
    }

    /// Which release it is.
    pub fn generation(&self) -> Generation {
        self.0.generation
    }

    /// `podman` with `args`.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.0.command("podman");
        // conda-forge's build looks for the system's config under its own prefix, not in /etc.
        command.env("XDG_CONFIG_HOME", "/etc").env("PODMAN_IGNORE_CGROUPSV1_WARNING", "1");
        if self.0.generation == Generation::Newest {
            let helpers = self.0.generation.tool("podman").with_file_name("../root/usr/lib/podman");
            command.env("CONTAINERS_HELPER_BINARY_DIR", helpers);
        }
        command.args(args);
        command
    }

    /// `podman run OPTIONS IMAGE sh -c SCRIPT`. Global options such as `--runtime` and
    /// `--hooks-dir` work here too. With `--detach` it prints the container's id.
    pub fn run(&self, options: &[&str], script: &str) -> Command {
        let parent = format!("--cgroup-parent=/{}", self.0.host.name());
        let mut command = self.command(&["run", "--network=none", &parent]);
        command.args(options).arg(IMAGE).args(shell(script));
        command
    }

    /// `podman exec CONTAINER sh -c SCRIPT`.
    pub fn exec(&self, container: &str, script: &str) -> Command {
        let mut command = self.command(&["exec", container]);
        command.args(shell(script));
        command
    }
}
