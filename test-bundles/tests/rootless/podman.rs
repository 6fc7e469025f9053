//! Rootless Podman, with nothing set up but what root's `devlease configure podman` does.

use std::process::Command;

use rustix::process::Signal;
use test_bundles::{
    Generation, Host, IDLE, PROBE, PROGRAMS, Person, Run, Runtime, assert_mentions, wait_until,
};

use crate::{DEVICES, IMAGE, await_none, image_files, only, shared_host};

/// One user's Podman.
pub(crate) struct Podman<'p> {
    user: &'p Person<'p>,
    generation: Generation,
    /// A cgroup of the user's, in which its commands start.
    delegated: Option<String>,
}

/// Writes the host's settings, as a distribution would, and registers devlease with `options`.
pub(crate) fn install(host: &Host, runtime: Runtime, options: &[&str]) {
    let config = format!(
        "[network]\nnetwork_config_dir = \"/dev/shm\"\n\
         [containers]\ndefault_ulimits = []\nlog_driver = \"k8s-file\"\nnetns = \"none\"\n\
         [engine]\ncgroup_manager = \"cgroupfs\"\nconmon_path = [{:?}]\nevents_logger = \"file\"\n\
         runtime = {name:?}\n[engine.runtimes]\n{name} = [{:?}]\n",
        runtime.generation.tool("conmon"),
        runtime.path(),
        name = runtime.name,
    );
    host.write(host.inside("/etc/containers/containers.conf"), config);
    let policy = r#"{ "default": [{ "type": "insecureAcceptAnything" }] }"#;
    host.write(host.inside("/etc/containers/policy.json"), policy);
    if runtime.generation == Generation::New {
        // conda-forge's build looks for the host's settings under its own prefix.
        let own = runtime.generation.tool("podman").with_file_name("../etc/containers");
        host.command("mount").args(["--bind", "/etc/containers"]).arg(own).ok();
    }
    host.install_config();
    host.devlease(&["configure", "podman"]).args(options).env_remove("DEVLEASE_CONFIG").ok();
}

impl<'p> Podman<'p> {
    pub(crate) fn new(user: &'p Person<'p>, generation: Generation, is_delegated: bool) -> Self {
        let (uid, host) = (user.uid(), user.host());
        let delegated = is_delegated.then(|| format!("/sys/fs/cgroup/user-{uid}/shell"));
        if let Some(shell) = &delegated {
            host.shell(&format!("mkdir -p {shell} && chown -R {uid} {shell}/..")).ok();
        }
        let podman = Self { user, generation, delegated };
        podman.command(&["import"]).arg(image_files(host)).arg(IMAGE).ok();
        podman
    }

    pub(crate) fn command(&self, args: &[&str]) -> Command {
        let mut own = self.user.command(self.generation.tool("podman"));
        own.args(args);
        let Some(cgroup) = &self.delegated else { return own };
        // Only root can move a process in from outside, so this comes just before `setpriv`.
        let mut words: Vec<_> = own.get_args().map(|it| it.to_str().unwrap()).collect();
        let at = words.iter().position(|word| word.ends_with("setpriv")).unwrap();
        words.splice(at..at, ["sh", "-c", r#"echo 0 >"$0/cgroup.procs" && exec "$@""#, cgroup]);
        let mut command = Command::new(own.get_program());
        command.args(words).env_clear().envs(own.get_envs().filter_map(|(k, v)| Some((k, v?))));
        command
    }

    pub(crate) fn run(&self, request: &str, options: &[&str], script: &str) -> Command {
        let mut command = self.command(&["run", &format!("--env=DEVLEASE_REQUEST={request}")]);
        command.args(options).args([IMAGE, "sh", "-c", &format!("{PROBE}{script}")]);
        command
    }

    pub(crate) fn exec(&self, container: &str, script: &str) -> Command {
        self.command(&["exec", container, "sh", "-c", &format!("{PROBE}{script}")])
    }
}

/// Probes the open node and the closed one.
fn probe(host: &Host) -> String {
    format!("probe {} {}", host.node("cam0"), host.node("shut0"))
}

const SEEN: &str = "allowed\nallowed\ncam:cam0,shut:shut0";

fn story(runtime: Runtime, way: &str, is_delegated: bool) {
    let host = shared_host(runtime);
    install(&host, runtime, &[way]);
    let [ann, bo] = ["ann", "bo"].map(|name| host.person(name));
    let podman = Podman::new(&ann, runtime.generation, is_delegated);
    let probe = probe(&host);
    let look = format!("{probe}; {DEVICES}");

    assert_eq!(podman.run("", &["--rm"], "echo plain").ok(), "plain");
    let _broker = host.serve();

    let user = if is_delegated { "--userns=keep-id" } else { "--user=1000" };
    let held = ["--detach", "--name=train", user];
    podman.run("cam,shut,user=bo", &held, &format!("{look}; {IDLE}")).ok();
    let lease = only(&host, "leases");
    assert_eq!([&lease["name"], &lease["user"]], ["train", "ann"], "{lease:#}");
    assert_eq!(podman.exec("train", &look).ok(), SEEN);
    assert_eq!(podman.command(&["logs", "train"]).ok(), SEEN);
    assert_eq!(bo.shell(&probe).ok(), "denied\nforbidden");
    assert_mentions(&host.wrapper().run(&host.bundle("true").request("cam")).fails(), &["train"]);

    podman.command(&["restart", "--time=0", "train"]).ok();
    assert_eq!(podman.exec("train", &look).ok(), SEEN);

    let mut first = bo.run(&["cam,wait=1h"], &format!("echo ready; {IDLE}")).job();
    only(&host, "waiting");
    podman.command(&["stop", "--time=0", "train"]).ok();
    first.wait_for("ready");
    assert_eq!(ann.shell(&probe).ok(), "denied\nforbidden");

    let mut cancelled = podman.run("cam,wait=1h", &[], "true").job();
    assert_eq!(only(&host, "waiting")["user"], "ann");
    cancelled.signal(Signal::KILL);
    await_none(&host, "waiting");

    let fpga = format!("{probe}; head -c9 ${{DEVLEASE_NODES##*,}}");
    let mut second = podman.run("cam,fpga,ip=vadd,wait=1h", &["--rm"], &fpga).job();
    only(&host, "waiting");
    first.signal(Signal::TERM);
    assert_eq!(second.wait().ok(), "allowed\nmissing\nvadd-bits");
    await_none(&host, "leases");
}

#[test]
fn old_podman_leases_through_the_wrapper_with_no_cgroup() {
    story(Runtime::fenced(), "--as-default", false);
}

#[test]
fn old_podman_leases_through_the_hook_with_no_cgroup() {
    story(Runtime { name: "crun", ..Runtime::fenced() }, "--hook", false);
}

#[test]
fn new_podman_leases_through_the_hook_in_a_delegated_cgroup() {
    if Generation::New.is_installed() {
        story(Runtime { generation: Generation::New, ..Runtime::fenced() }, "--hook", true);
    }
}

#[test]
fn killed_wrapper_leaves_nothing_held_or_open() {
    let host = shared_host(Runtime::fenced());
    install(&host, Runtime::fenced(), &[]);
    let _broker = host.serve();
    let [ann, bo] = ["ann", "bo"].map(|name| host.person(name));
    let podman = Podman::new(&ann, Generation::Old, true);
    let probe = probe(&host);
    for point in ["spec-written", "runtime-ended"] {
        // The shell reports the kill. conmon would otherwise wait for minutes to read a reason.
        let body = format!("DEVLEASE_CRASH_AT={point} {PROGRAMS}/devlease-runtime \"$@\"; exit");
        let runtime = format!("--runtime={}", host.script(point, &body).display());
        podman.run("cam,shut", &["--rm", &runtime], IDLE).fails();
        wait_until("the nodes are as they were", || ann.shell(&probe).ok() == "allowed\nforbidden");
        assert_eq!(bo.run(&["cam,shut"], &probe).ok(), "allowed\nallowed");
    }
    assert_eq!(host.syslog("granted").len(), 4);
    let look = format!("{probe}; {DEVICES}");
    assert_eq!(podman.run("cam,shut", &["--rm", "--runtime=devlease"], &look).ok(), SEEN);
}

#[test]
fn cdi_names_make_one_lease() {
    let host = shared_host(Runtime::fenced());
    install(&host, Runtime::fenced(), &[]);
    host.devlease(&["cdi", "generate"]).ok();
    let _broker = host.serve();
    let ann = host.person("ann");
    let podman = Podman::new(&ann, Generation::Old, false);
    let names = ["--rm", "--device=devlease.io/cam=1", "--device=devlease.io/shut=1"];
    assert_eq!(podman.run("", &names, &probe(&host)).ok(), "allowed\nallowed");
    wait_until("its devices are back", || !host.syslog("released").is_empty());
    assert_eq!(host.syslog("granted").len(), 1);
}
