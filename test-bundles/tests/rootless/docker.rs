//! Rootless Docker, whose user registers the wrapper without root.

use std::process::Command;

use rustix::process::Signal;
use test_bundles::{
    Generation, IDLE, Job, PROBE, Person, Run, Runtime, assert_mentions, wait_until,
};

use crate::{DEVICES, IMAGE, await_none, image_files, only, shared_host};

/// One user's dockerd.
pub(crate) struct Docker<'p> {
    user: &'p Person<'p>,
    generation: Generation,
    daemon: Job,
}

impl<'p> Docker<'p> {
    /// Starts it as dockerd-rootless.sh does, but with no network.
    pub(crate) fn start(user: &'p Person<'p>, generation: Generation) -> Self {
        let tools = generation.tool("dockerd").with_file_name("");
        let script = format!(
            "PATH={tools:?}:$PATH:/usr/sbin exec rootlesskit --copy-up=/etc --copy-up=/run \
             --propagation=rslave sh -c 'rm -f /run/docker /run/containerd /run/xtables.lock && \
             exec dockerd --log-level=error --bridge=none --iptables=false --ip6tables=false \
             --ip-forward=false --userland-proxy=false'"
        );
        let mut docker = Self { user, generation, daemon: user.shell(&script).job() };
        wait_until("dockerd answers", || {
            assert!(docker.daemon.is_running(), "dockerd ended:\n{}", docker.daemon.stderr());
            docker.command(&["ps"]).outcome().status.success()
        });
        docker.command(&["import"]).arg(image_files(user.host())).arg(IMAGE).ok();
        docker
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = self.user.command(self.generation.tool("docker"));
        command.env("DOCKER_HOST", format!("unix:///run/user/{}/docker.sock", self.user.uid()));
        command.args(args);
        command
    }

    pub(crate) fn run(&self, request: &str, options: &[&str], script: &str) -> Command {
        let mut command = self.command(&["run", "--network=none", "--env"]);
        command.arg(format!("DEVLEASE_REQUEST={request}")).args(options);
        command.args([IMAGE, "sh", "-c", &format!("{PROBE}{script}")]);
        command
    }
}

fn story(generation: Generation) {
    let host = shared_host(Runtime { generation, ..Runtime::fenced() });
    let [ann, bo] = ["ann", "bo"].map(|name| host.person(name));
    let configure = || ann.devlease(&["configure", "docker", "--as-default"]);
    assert_mentions(&configure().fails(), &["/etc/docker"]);
    // As dockerd-rootless-setuptool.sh does.
    ann.shell("install -D /dev/null .config/systemd/user/docker.service").ok();
    assert_mentions(&configure().ok(), &[".config/docker/daemon.json", "systemctl --user"]);
    let docker = Docker::start(&ann, generation);
    let probe = format!("probe {} {}", host.node("cam0"), host.node("shut0"));
    let look = format!("{probe}; {DEVICES}");
    let seen = "allowed\nallowed\ncam:cam0,shut:shut0";
    let exec = || docker.command(&["exec", "train", "sh", "-c", &format!("{PROBE}{look}")]).ok();

    assert_eq!(docker.run("", &["--rm"], "echo plain").ok(), "plain");
    let _broker = host.serve();

    docker
        .run("cam,shut", &["--detach", "--name=train", "--user=1000"], &format!("{look}; {IDLE}"))
        .ok();
    let lease = only(&host, "leases");
    assert_eq!([&lease["name"], &lease["user"]], ["train", "ann"], "{lease:#}");
    assert_eq!(exec(), seen);
    assert_eq!(docker.command(&["logs", "train"]).ok(), seen);
    assert_eq!(bo.shell(&probe).ok(), "denied\nforbidden");
    assert_eq!(docker.run("join=train", &["--rm"], &look).ok(), seen);
    assert_mentions(&ann.devlease(&["configure", "docker", "--remove"]).fails(), &["train"]);

    docker.command(&["restart", "-t0", "train"]).ok();
    assert_eq!(exec(), seen);

    let mut first = bo.run(&["cam,wait=1h"], &format!("echo ready; {IDLE}")).job();
    only(&host, "waiting");
    docker.command(&["kill", "train"]).ok();
    first.wait_for("ready");

    let mut cancelled = docker.run("cam,wait=1h", &[], "true").job();
    assert_eq!(only(&host, "waiting")["user"], "ann");
    cancelled.signal(Signal::KILL);
    await_none(&host, "waiting");

    let fpga = "head -c9 ${DEVLEASE_NODES##*,}";
    let mut second = docker.run("cam,fpga,ip=vadd,wait=1h", &["--rm"], fpga).job();
    only(&host, "waiting");
    first.signal(Signal::TERM);
    assert_eq!(second.wait().ok(), "vadd-bits");
    await_none(&host, "leases");
}

#[test]
fn old_docker_shares_the_ledger_and_the_queue() {
    story(Generation::Old);
}

#[test]
fn new_docker_shares_the_ledger_and_the_queue() {
    if Generation::New.is_installed() {
        story(Generation::New);
    }
}
