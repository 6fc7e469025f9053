//! A private machine for one test: its config, store, devices and namespaces.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use serde_json::{Value, json};

use crate::sandbox::Sandbox;
use crate::syslog::Syslog;
use crate::tools::program_folder;
use crate::{Bundle, IDLE, Run, Runtime, program};

/// Reserved for local use, so no driver answers. Opening such a node gives ENXIO where the device
/// cgroup allows it, and EPERM where it doesn't.
const DRIVERLESS_MAJOR: u32 = 60;

/// A private machine for one test.
///
/// Its programs run in mount and network namespaces of their own, where `/run` starts empty and
/// changes to `/etc`, `/opt` and `/var/lib` stay private. If it has cgroup v2, its root there is a
/// subtree of the machine's, so that its fence binds nobody else. Its processes, containers, cgroups,
/// mounts, loop devices and files end with it, also after a panic or a kill.
#[derive(Debug)]
pub struct Host {
    name: String,
    dir: PathBuf,
    pub(crate) runtime: Runtime,
    serial: AtomicU32,
    syslog: Syslog,
    sandbox: Sandbox,
}

impl Host {
    /// A host with no pools, on the default [`Runtime`].
    #[expect(clippy::new_without_default, reason = "it starts processes")]
    pub fn new() -> Self {
        Self::on(Runtime::default())
    }

    /// A host with no pools, on `runtime`.
    pub fn on(runtime: Runtime) -> Self {
        assert!(rustix::process::geteuid().is_root(), "these tests need root: run make test");
        // Shown with a failure, to tell which turn of a loop it was.
        println!("on {runtime:?}");
        // Not $TMPDIR, which may be too long for the sockets below it.
        let dir = tempfile::Builder::new()
            .prefix("dltest-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir_in("/tmp")
            .expect("a temporary folder")
            .keep();
        let name = dir.file_name().expect("a name").to_string_lossy().into_owned();
        let host = Self {
            sandbox: Sandbox::new(&dir, &Path::new("/dev").join(&name), runtime.cgroups),
            syslog: Syslog::listen(&dir.join("syslog")),
            serial: AtomicU32::new(0),
            name,
            dir,
            runtime,
        };
        fs::create_dir(host.path("ip")).expect("create the IP folder");
        host.configure("");
        host
    }

    /// A name that no other host has. Cgroups whose names begin with it are removed with the host.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A new container id that contains `label`. It is unique on the machine, as it must be,
    /// because runtimes name cgroups after it.
    pub fn id(&self, label: &str) -> String {
        format!("{}-{}-{label}", self.name, self.next_serial())
    }

    /// A path in the host's folder, which holds `etc/config.toml`, `state`, `ip`, `bin` (first in
    /// `PATH`) and `root` (the runtime's). It is the same for the test and for the host's programs.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.dir.join(relative)
    }

    /// Where the test finds what the host's programs see at `absolute`, such as `/etc/cdi`.
    pub fn inside(&self, absolute: impl AsRef<Path>) -> PathBuf {
        let relative = absolute.as_ref().strip_prefix("/").expect("an absolute path");
        self.sandbox.root().join(relative)
    }

    /// The machine's folder for the host's root of cgroup v2. Its programs start in `session` there.
    pub fn cgroup_root(&self) -> &Path {
        self.sandbox.subtree.as_deref().expect("a host with cgroup v2")
    }

    /// Writes a file at [`Host::path`] or [`Host::inside`], with any folders that it needs.
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().expect("a parent"))
            .and_then(|()| fs::write(&path, contents))
            .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
        path
    }

    /// Writes a stand-in program, run by `/bin/sh`, into the folder that comes first in `PATH`.
    pub fn script(&self, name: &str, body: &str) -> PathBuf {
        let path = self.path("bin").join(name);
        // Were the file open in this process, another test's fork could make it "busy".
        Command::new("install")
            .args(["-D", "/dev/stdin"])
            .arg(&path)
            .input(format!("#!/bin/sh\n{body}\n"))
            .ok();
        path
    }

    /// A [`Host::script`] for a runtime to run as a hook. It reads the container's state first,
    /// because crun before 1.17 fails the start if a hook has ended before it could write that.
    pub fn hook_script(&self, name: &str, body: &str) -> PathBuf {
        self.script(name, &format!("while read -r _; do :; done\n{body}"))
    }

    /// The config file.
    pub fn config(&self) -> PathBuf {
        self.path("etc/config.toml")
    }

    /// Replaces the config with `toml`, after those of the host's own
    /// `state_dir`, `ip_dirs`, `runtime`, `syslog_socket`, `boot_grace` and `detect` that it lacks.
    pub fn configure(&self, toml: &str) {
        let defaults = [
            ("state_dir", json!(self.path("state"))),
            ("ip_dirs", json!([self.path("ip")])),
            ("runtime", json!(self.runtime.path())),
            ("syslog_socket", json!(self.path("syslog"))),
            ("boot_grace", json!("0s")),
            ("detect", json!(false)),
        ];
        let top_level = toml.lines().map(str::trim).take_while(|line| !line.starts_with('['));
        let given: Vec<_> = top_level.filter_map(|line| line.split([' ', '=']).next()).collect();
        let mut lines: Vec<_> = (defaults.iter())
            .filter(|(key, _)| !given.contains(key))
            .map(|(key, value)| format!("{key} = {value}"))
            .collect();
        lines.push(format!("{toml}\n"));
        self.write(self.config(), lines.join("\n"));
    }

    /// Makes the config the host's `/etc/devlease/config.toml` too, for programs that get neither
    /// `DEVLEASE_CONFIG` nor `--config`. Every engine does this.
    pub fn install_config(&self) {
        let link = self.inside("/etc/devlease");
        if !link.is_symlink() {
            symlink(self.path("etc"), link).expect("link /etc/devlease");
        }
    }

    /// The config of a static pool of `count` devices. Pool `cam` has the ids `cam0`, `cam1` and so
    /// on, each with the [`Host::node`] of that name. More keys of the pool may follow it.
    pub fn static_pool(&self, pool: &str, count: usize) -> String {
        let devices: Vec<_> = (0..count)
            .map(|index| format!("{pool}{index}"))
            .map(|id| format!("{{ id = \"{id}\", nodes = [\"{}\"] }}", self.node(&id)))
            .collect();
        format!("[pools.{pool}]\nvendor = \"static\"\ndevices = [{}]\n", devices.join(", "))
    }

    /// The config of a pool of simulated FPGAs, `sim0` and so on, that are programmed at once.
    /// Its IP `vadd` and `gzip` contain `vadd-bits` and `gzip-bits`.
    pub fn simulated_pool(&self, pool: &str, count: usize) -> String {
        for ip in ["vadd", "gzip"] {
            self.write(format!("ip/{ip}.bin"), format!("{ip}-bits"));
        }
        format!("[pools.{pool}]\nvendor = \"simulated\"\ncount = {count}\nprogram_time = \"0s\"\n")
    }

    /// The path of the character node `/dev/HOST/name`, which the first call makes, with mode 666
    /// and no driver. [`crate::PROBE`] tells whether a container may open it.
    pub fn node(&self, name: &str) -> String {
        let path = format!("/dev/{}/{name}", self.name);
        let node = Path::new(&path);
        if !node.exists() {
            fs::create_dir_all(node.parent().expect("a parent")).expect("create a folder in /dev");
            let number = makedev(DRIVERLESS_MAJOR, self.next_serial());
            mknodat(CWD, node, FileType::CharacterDevice, Mode::empty(), number).expect("mknod");
            fs::set_permissions(node, Permissions::from_mode(0o666)).expect("chmod");
        }
        path
    }

    /// The path of a new loop device that holds `contents`, followed by zeros.
    pub fn loop_device(&self, contents: &str) -> String {
        let padded = [contents.as_bytes(), &[0; 4096]].concat();
        let image = self.write(self.id("loop"), padded);
        Command::new("losetup").args(["--find", "--show"]).arg(image).ok()
    }

    /// Runs `program` on this host, with `DEVLEASE_CONFIG` set and the built programs in `PATH`.
    ///
    /// It starts as root in the host's folder, and `current_dir` and `uid` can't change that: run
    /// it through `env --chdir` or `setpriv` instead.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.command_of(self.runtime.generation, program.as_ref())
    }

    pub(crate) fn command_of(&self, generation: crate::Generation, program: &OsStr) -> Command {
        let path = [vec![self.path("bin"), program_folder()], generation.search_path()].concat();
        let mut command = self.sandbox.command(program, &self.dir);
        command
            .env("PATH", std::env::join_paths(path).expect("a valid PATH"))
            .env("DEVLEASE_CONFIG", self.config())
            // Where crun makes a file as it starts, which stays if it is killed just then.
            .env("_LIBCONTAINER_STATEDIR", &self.dir)
            .env_remove("XDG_RUNTIME_DIR")
            .stdin(File::open(self.inside("/dev/null")).expect("the host's /dev/null"));
        command
    }

    /// `sh -c script` on this host.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", script]);
        command
    }

    /// `devlease` with `args`.
    pub fn devlease(&self, args: &[&str]) -> Command {
        let mut command = self.command(program("devlease"));
        command.args(args);
        command
    }

    /// `devlease` with `args`, run by the user `nobody`.
    pub fn devlease_as_nobody(&self, args: &[&str]) -> Command {
        // The build folder may be closed to other users.
        let copy = self.path("devlease");
        if !copy.exists() {
            let programs = ["devlease", "devlease-hook", "devlease-runtime"].map(program);
            self.command("install").args(programs).arg(&self.dir).ok();
        }
        let mut command = self.command("setpriv");
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]).arg(copy).args(args);
        command
    }

    /// `devlease-hook STAGE`. Give it the container's state with [`Run::input`].
    pub fn hook(&self, stage: &str) -> Command {
        let mut command = self.command(program("devlease-hook"));
        command.arg(stage);
        command
    }

    /// A bundle whose container runs `script` in busybox's shell.
    pub fn bundle(&self, script: &str) -> Bundle {
        Bundle::new(self.path(format!("bundle-{}", self.next_serial())), script)
    }

    /// A bundle whose container does nothing until it is killed.
    pub fn idle_bundle(&self) -> Bundle {
        self.bundle(IDLE)
    }

    /// `devlease status --json`.
    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.devlease(&["status", "--json"]).ok()).expect("status as JSON")
    }

    /// One entry of the status's `devices`.
    #[track_caller]
    pub fn device(&self, pool: &str, id: &str) -> Value {
        let status = self.status();
        let found = list(&status["devices"]).find(|it| it["pool"] == pool && it["id"] == id);
        found.unwrap_or_else(|| panic!("no device {pool}:{id} in {status:#}")).clone()
    }

    /// The owner of each lease in the status, sorted.
    #[track_caller]
    pub fn holders(&self) -> Vec<String> {
        sorted(list(&self.status()["leases"]).map(|lease| text(&lease["owner"]).to_owned()))
    }

    /// The devices of `owner`'s leases in the status, as sorted `pool:id`.
    #[track_caller]
    pub fn held_by(&self, owner: &str) -> Vec<String> {
        let status = self.status();
        let leases = list(&status["leases"]).filter(|lease| lease["owner"] == owner);
        let devices = leases.flat_map(|lease| list(&lease["devices"]));
        sorted(devices.map(|device| format!("{}:{}", text(&device["pool"]), text(&device["id"]))))
    }

    /// The messages sent to syslog so far that begin with `prefix`, such as `granted`.
    pub fn syslog(&self, prefix: &str) -> Vec<String> {
        let mut messages = self.syslog.messages();
        messages.retain(|message| message.starts_with(prefix));
        messages
    }

    pub(crate) fn next_serial(&self) -> u32 {
        self.serial.fetch_add(1, Ordering::Relaxed)
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().expect("an array").iter()
}

fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}

fn sorted(items: impl Iterator<Item = String>) -> Vec<String> {
    let mut items: Vec<_> = items.collect();
    items.sort();
    items
}
