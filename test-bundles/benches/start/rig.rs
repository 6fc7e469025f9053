//! A config, a store and bundles in one folder. Unlike a test's host it has no namespaces, since
//! entering them would cost more than what is measured.

use std::fs;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use serde_json::{Value, json};
use tempfile::TempDir;
use test_bundles::{Run, program};

use crate::timing::timed;

pub(crate) const NO_OP: &str = "/bin/true";

/// Names the subtree of cgroup v2 that the benchmarks run in, and that their fences are attached to.
const SUBTREE: &str = "DEVLEASE_BENCH_CGROUP";

/// Starts this program again in that subtree, and with a `/run` of its own for the copies of leases.
pub(crate) fn isolate() {
    if std::env::var_os(SUBTREE).is_none() {
        let mut again = Command::new("unshare");
        again.args(["--mount", "bash", "-c", include_str!("isolate.sh"), "bench"]);
        panic!("cannot run unshare: {}", again.args(std::env::args_os()).exec());
    }
}

pub(crate) fn subtree() -> PathBuf {
    std::env::var_os(SUBTREE).expect("a subtree").into()
}

pub(crate) struct Rig {
    folder: TempDir,
}

impl Rig {
    pub(crate) fn new(runtime: &str, pools: &str) -> Self {
        let rig = Self { folder: tempfile::tempdir().expect("a folder") };
        fs::create_dir(rig.path("ip")).expect("make a folder");
        for name in ["devlease-runtime", "devlease-hook", "exec-only"] {
            // A file as the linker leaves it in the page cache is slower to map than an installed one.
            fs::copy(program(name), rig.path(name)).expect("install a program");
        }
        rig.configure(runtime, pools);
        let syslog = UnixDatagram::bind(rig.path("syslog")).expect("bind a socket");
        std::thread::spawn(move || while syslog.recv(&mut [0; 4096]).is_ok() {});
        rig
    }

    /// A rig whose static pool `cam` has `count` devices.
    pub(crate) fn with_devices(runtime: &str, count: usize) -> Self {
        Self::new(runtime, "").with_pool("cam", 60, count)
    }

    /// Adds a static pool, whose nodes have a `major` number that no driver has.
    pub(crate) fn with_pool(self, name: &str, major: u32, count: usize) -> Self {
        let device = |index: u32| {
            let node = self.make_node(&format!("{name}{index}"), major, index);
            format!("{{ id = '{name}{index}', nodes = [{node:?}] }}")
        };
        let devices = Vec::from_iter((0..).take(count).map(device)).join(",\n");
        let config = fs::read_to_string(self.path("config.toml")).expect("the config");
        let config = format!("{config}[pools.{name}]\nvendor = 'static'\ndevices = [{devices}]\n");
        fs::write(self.path("config.toml"), config).expect("write the config");
        self
    }

    pub(crate) fn configure(&self, runtime: &str, pools: &str) {
        let [state, ip, syslog] = ["state", "ip", "syslog"].map(|name| self.path(name));
        let config = format!(
            "runtime = {runtime:?}\nstate_dir = {state:?}\nip_dirs = [{ip:?}]\n\
             syslog_socket = {syslog:?}\nfence_cgroup = {:?}\n{pools}\n",
            subtree()
        );
        fs::write(self.path("config.toml"), config).expect("write the config");
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The path of a file, once its folder exists.
    fn place(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().expect("a folder")).expect("make a folder");
        path
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.place(name), contents).expect("write a file");
    }

    pub(crate) fn install(&self, name: &str, program: impl AsRef<[u8]>) {
        self.write(name, program);
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).expect("chmod");
    }

    /// Makes a character device.
    pub(crate) fn make_node(&self, name: &str, major: u32, minor: u32) -> PathBuf {
        let (node, number) = (self.place(name), makedev(major, minor));
        mknodat(CWD, &node, FileType::CharacterDevice, Mode::RUSR, number).expect("mknod");
        node
    }

    /// Writes a bundle afresh, as an engine does for each start.
    pub(crate) fn bundle(&self, name: &str, request: &str) -> PathBuf {
        self.bundle_of(name, &docker_sized_spec(request))
    }

    pub(crate) fn bundle_of(&self, name: &str, spec: &Value) -> PathBuf {
        let bundle = self.path(&format!("bundle-{name}"));
        let _ = fs::remove_dir_all(&bundle);
        fs::create_dir(&bundle).expect("make a bundle");
        fs::write(bundle.join("fresh.json"), spec.to_string()).expect("write a spec");
        refresh(&bundle);
        bundle
    }

    /// `program`, called as Docker calls a runtime.
    pub(crate) fn runtime(&self, program: &Path, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").stdin(Stdio::null());
        command.env("DEVLEASE_CONFIG", self.path("config.toml"));
        command.arg("--root").arg(self.path("root")).arg("--log").arg(self.path("log.json"));
        command.args(["--log-format", "json"]).args(args);
        command
    }

    pub(crate) fn floor(&self) -> Command {
        self.runtime(&self.path("exec-only"), &["state", "box"])
    }

    pub(crate) fn wrapper(&self, args: &[&str]) -> Command {
        self.runtime(&self.path("devlease-runtime"), args)
    }

    pub(crate) fn create(&self, bundle: &Path, id: &str) -> Command {
        let mut command = self.wrapper(&["create", "--bundle"]);
        command.arg(bundle).arg("--pid-file").arg(bundle.join("init.pid")).arg(id);
        command
    }

    pub(crate) fn delete(&self, id: &str) {
        timed(&mut self.wrapper(&["delete", id]));
    }

    /// Times a create, and then undoes it.
    pub(crate) fn time_create(&self, bundle: &Path) -> Duration {
        self.time_create_then(bundle, || ())
    }

    pub(crate) fn time_create_with_process(&self, bundle: &Path) -> Duration {
        let holder = Holder::start();
        holder.write_pid(bundle);
        self.time_create_then(bundle, || drop(holder))
    }

    fn time_create_then(&self, bundle: &Path, end: impl FnOnce()) -> Duration {
        refresh(bundle);
        let time = timed(&mut self.create(bundle, "box"));
        end();
        self.delete("box");
        let _ = fs::remove_file(bundle.join("init.pid"));
        time
    }

    /// The length of one of the status's lists.
    pub(crate) fn count(&self, list: &str) -> usize {
        let status: Value = serde_json::from_str(&self.devlease(&["status", "--json"]).ok())
            .expect("status as JSON");
        status[list].as_array().expect("a list").len()
    }

    /// The number of waiters, by their FIFOs. On a long ledger, `status` would take much of the machine.
    pub(crate) fn sleepers(&self) -> usize {
        let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
        let files = list(self.path("state")).flat_map(|folder| list(folder.path()));
        files.filter(|file| file.file_type().is_ok_and(|it| it.is_fifo())).count()
    }

    pub(crate) fn devlease(&self, args: &[&str]) -> Command {
        let mut command = Command::new(program("devlease"));
        command.arg("--config").arg(self.path("config.toml")).args(args);
        command
    }
}

/// Detaches the loop devices of simulated cards, and the fence.
impl Drop for Rig {
    fn drop(&mut self) {
        self.devlease(&["cleanup"]).outcome();
        self.devlease(&["unfence"]).outcome();
    }
}

/// A process that stands for a container's first one.
pub(crate) struct Holder(Child);

impl Holder {
    pub(crate) fn start() -> Self {
        let mut cat = Command::new("cat");
        let mut cat = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("cat");
        // Its own start must be over before anything is timed.
        std::io::Write::write_all(cat.stdin.as_mut().expect("a pipe"), b".").expect("write");
        std::io::Read::read_exact(cat.stdout.as_mut().expect("a pipe"), &mut [0]).expect("read");
        Self(cat)
    }

    /// Has it end, without waiting for that.
    pub(crate) fn end(&mut self) {
        self.0.stdin = None;
    }

    pub(crate) fn write_pid(&self, bundle: &Path) {
        fs::write(bundle.join("init.pid"), self.0.id().to_string()).expect("write a PID");
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.0.wait().expect("its end, once its input is closed");
    }
}

pub(crate) fn refresh(bundle: &Path) {
    let _ = fs::remove_file(bundle.join("config.json"));
    fs::copy(bundle.join("fresh.json"), bundle.join("config.json")).expect("copy a spec");
}

pub(crate) fn small_spec(request: &str) -> Value {
    let mut spec: Value =
        serde_json::from_str(include_str!("../../bundles/busybox/config.json")).expect("JSON");
    spec["process"]["env"] = json!(["PATH=/bin", format!("DEVLEASE_REQUEST={request}")]);
    spec
}

/// Docker's spec has 9 kB, most of it in a list of system calls.
pub(crate) fn docker_sized_spec(request: &str) -> Value {
    let mut spec = small_spec(request);
    let names: Vec<String> = (0..400).map(|index| format!("syscall_{index:03}")).collect();
    let syscalls = [json!({ "names": names, "action": "SCMP_ACT_ALLOW" })];
    spec["linux"]["seccomp"] = json!({ "defaultAction": "SCMP_ACT_ERRNO", "syscalls": syscalls });
    while spec.to_string().len() < 9000 {
        let options = ["rbind", "rprivate"];
        let mount =
            json!({ "destination": "/m", "type": "bind", "source": "/m", "options": options });
        spec["mounts"].as_array_mut().expect("mounts").push(mount);
    }
    spec
}
