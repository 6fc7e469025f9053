//! Sharers that name their memory, and the MPS daemon that holds each to it.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};
use test_bundles::{
    Docker, Generation, PROBE, Podman, Run, Runtime, Way, assert_mentions, program, wait_until,
};

use crate::machine::Machine;
use crate::nvidia_machine::uuid;

const POOL: &str = "[pools.gpu]\nvendor = 'nvidia'\nmax_shared = 4";

/// Prints what the holder's daemon has noted.
const ASK: &str = "cat $CUDA_MPS_PIPE_DIRECTORY/control";

/// A machine with one card of 40 GiB. Its daemon notes its user, its limit and whether it can open the
/// card, in the place of its socket. Like the real one, it has a server.
fn machine() -> Machine {
    let machine = Machine::on(Runtime::fenced()).with_cards(&[0]);
    let card = machine.path("/dev/nvidia0");
    let daemon = format!(
        "#!/bin/sh\n{PROBE}[ \"$*\" = -f ] && cd \"$CUDA_MPS_PIPE_DIRECTORY\" || exit\n\
         setsid sleep 600 &\n\
         touch \"/dev/shm/cuda.shm.$$\"\n\
         echo \"$(id -u) $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT $(probe {card:?})\" >new\n\
         mv new control\nwait\n"
    );
    machine.install("/usr/bin/nvidia-cuda-mps-control", &daemon);
    machine.configure(POOL);
    machine
}

impl Machine {
    /// How many daemons' cgroups and folders there are. A cgroup can only go once it has no process.
    fn daemons(&self) -> usize {
        let host = &self.host;
        let folders = [host.cgroup_root().into(), host.inside("/dev/shm"), host.inside("/run")];
        let all = folders.into_iter().flat_map(|folder| fs::read_dir(folder).unwrap().flatten());
        all.filter(|it| it.file_name().to_string_lossy().starts_with("devlease-limiter-")).count()
    }
}

#[test]
fn a_container_is_held_to_its_memory_by_a_daemon_that_goes_with_it() {
    let machine = machine();
    for way in Way::BOTH {
        let script = format!(
            "{ASK}; echo $CUDA_VISIBLE_DEVICES $DEVLEASE_MEMORY; ls /dev/shm | cut -d. -f1"
        );
        let expected = format!("0 {0}=9536M allowed\n{0} 10000000000\ncuda", uuid(0));
        assert_eq!(machine.run(way, "gpu,shared,memory=10G", &script), expected);
        assert_eq!(machine.daemons(), 0);
    }
    for request in ["gpu,shared", "gpu,memory=10G"] {
        assert_eq!(
            machine.run(Way::Wrapper, request, "echo ${CUDA_MPS_PIPE_DIRECTORY-none}"),
            "none"
        );
    }
}

#[test]
fn a_container_keeps_the_shared_memory_that_its_engine_has_given_it() {
    let machine = machine();
    let host = &machine.host;
    let run = |way: Way, mounts: &[Value], script: &str| {
        let bundle = way.bundle(host, "gpu,shared,memory=1G", script);
        let bundle = mounts.iter().fold(bundle, |it, mount| it.push("/mounts", mount.clone()));
        let said = way.runner(host).run(&bundle).ok();
        assert_eq!(machine.daemons(), 0);
        said
    };
    let tmpfs = |at: &str, options: &[&str]| json!({"destination": at, "type": "tmpfs", "source": "shm", "options": options});
    // As with --shm-size.
    let sized = tmpfs("/dev/shm", &["nosuid", "noexec", "nodev", "mode=1777", "size=3m"]);
    let script = "ls /dev/shm | cut -d. -f1; stat -fc %b,%S /dev/shm";
    for way in Way::BOTH {
        assert_eq!(run(way, std::slice::from_ref(&sized), script), "cuda\n768,4096");
    }
    // As with --ipc=host, and in a pod.
    fs::create_dir(host.inside("/run/pod")).unwrap();
    for (way, folder) in Way::BOTH.into_iter().zip(["/dev/shm", "/run/pod"]) {
        fs::write(host.inside(folder).join("theirs"), "seen\n").unwrap();
        let mount = json!({"destination": "/dev/shm", "type": "bind", "source": folder, "options": ["rbind"]});
        let script =
            format!("cd /dev/shm; cat theirs cuda.*; echo kept >ours; {ASK} | cut -d= -f2");
        assert_eq!(run(way, &[mount], &script), "seen\n953M allowed");
        assert_eq!(fs::read_to_string(host.inside(folder).join("ours")).unwrap(), "kept\n");
    }
    // Where the daemon can't have it too, there is no daemon.
    let script =
        "echo ${CUDA_MPS_PIPE_DIRECTORY-none}; grep -c 'not enforced' /run/devlease/lease.json";
    for mounts in [vec![tmpfs("/dev/shm", &["mode=700"])], vec![sized, tmpfs("/dev/shm/a", &[])]] {
        assert_eq!(run(Way::Wrapper, &mounts, script), "none\n1");
    }
}

#[test]
fn docker_and_podman_keep_their_shm_size_beside_the_daemon() {
    let machine = machine();
    let options = ["--rm", "--shm-size=3m", "--env=DEVLEASE_REQUEST=gpu,shared,memory=1G"];
    let script = "ls /dev/shm | cut -d. -f1; stat -fc %b,%S /dev/shm";
    let docker = Docker::with_wrapper(&machine.host, Generation::Old);
    let by_docker = docker.run(&[&options[..], &["--runtime=devlease"]].concat(), script).ok();
    let podman = Podman::new(&machine.host, Generation::Old);
    let wrapper = format!("--runtime={}", program("devlease-runtime").display());
    let by_podman = podman.run(&[&options[..], &[&wrapper]].concat(), script).ok();
    assert_eq!([by_docker, by_podman], ["cuda\n768,4096"; 2]);
    wait_until("the daemons have gone", || machine.daemons() == 0);
}

#[test]
fn a_container_starts_as_it_is_if_its_daemon_dies_or_never_gets_ready() {
    let machine = machine();
    let script = "echo ${CUDA_MPS_PIPE_DIRECTORY-none}; grep -c ' /dev/shm ' /proc/mounts; true";
    for daemon in ["exit 1", "exec sleep 600"] {
        machine.install("/usr/bin/nvidia-cuda-mps-control", &format!("#!/bin/sh\n{daemon}\n"));
        assert_eq!(machine.run(Way::Wrapper, "gpu,shared,memory=1G", script), "none\n0");
        assert_eq!(machine.daemons(), 0);
    }
}

#[test]
fn each_user_has_a_daemon_of_their_own_and_the_card_is_not_overbooked() {
    let machine = machine();
    let host = &machine.host;
    let (ann, bob, _broker) = (host.person("ann"), host.person("bob"), host.serve());
    let script = format!("{ASK}; echo $CUDA_MPS_PIPE_DIRECTORY ready; exec sleep 600");
    let mut first = ann.run(&["gpu,shared,memory=30Gi"], &script).job();
    first.wait_for("ready");
    let said = first.stdout();
    assert_mentions(&said, &[&format!("{} {}=30720M allowed", ann.uid(), uuid(0))]);
    assert_eq!(machine.column("memory_left"), json!([10_u64 << 30]));
    assert_eq!(host.status()["leases"][0]["memory_enforced"], true);

    assert_mentions(&bob.run(&["gpu,shared,memory=11Gi"], "true").fails(), &["10.7 GB left"]);
    let hers = said.split_whitespace().rev().nth(1).unwrap();
    let seen = bob.run(&["gpu,shared,memory=10Gi"], &format!("{ASK}; probe {hers}/control")).ok();
    assert_eq!(seen, format!("{} {}=10240M allowed\nforbidden", bob.uid(), uuid(0)));
    first.signal(Signal::TERM);
    // Her own devlease dies, and so can't release it.
    ann.run(&["gpu,shared,memory=1Gi"], "kill -KILL $PPID").outcome();
    wait_until("hers have gone too", || machine.daemons() == 0);
}

#[test]
fn a_hold_has_no_daemon_until_something_runs_in_it() {
    let machine = machine();
    machine.host.devlease(&["hold", "--name", "work", "gpu,shared,memory=1Gi,for=1h"]).ok();
    assert_eq!(machine.daemons(), 0);
    assert_mentions(&machine.run(Way::Wrapper, "join=work", ASK), &["=1024M allowed"]);
    assert_eq!(machine.daemons(), 0);
}

#[test]
fn the_daemon_of_a_start_that_was_killed_goes_at_the_next_look() {
    let machine = machine();
    let host = &machine.host;
    for point in ["limiter-started", "prepared"] {
        let bundle = host.bundle("true").request("gpu,shared,memory=1G");
        let mut run = host.wrapper().launch("run", &bundle, &host.id("killed"));
        run.env("DEVLEASE_CRASH_AT", point).outcome();
        assert_eq!(machine.daemons(), 2, "{point}");
        host.status();
        assert_eq!(machine.daemons(), 0, "{point}");
    }
}

#[test]
fn a_sharer_is_told_where_nothing_holds_it_to_its_memory() {
    let machine = machine();
    let run = || {
        let script = "grep -c 'not enforced' $DEVLEASE_DIR/lease.json";
        let mut run =
            machine.host.devlease(&["run", "gpu,shared,memory=10G", "--", "sh", "-c", script]);
        let outcome = run.outcome();
        assert_eq!((outcome.ok().as_str(), machine.daemons()), ("1", 0));
        outcome.stderr
    };
    machine.install("/usr/bin/nvidia-cuda-mps-control", "#!/bin/sh\nexit 1\n");
    assert_mentions(&run(), &["counted, but not enforced", "ended as soon as it had started"]);
    machine.configure(&format!("{POOL}\nmps = false"));
    assert_mentions(&run(), &["counted, but not enforced", "has no means"]);
    let explanation = machine.host.devlease(&["explain", "gpu,shared,memory=10G"]).ok();
    assert_mentions(&explanation, &["not enforced"]);
    let _sharer =
        machine.host.wrapper().start(&machine.host.idle_bundle().request("gpu,shared,memory=10G"));
    assert_mentions(
        &machine.host.devlease(&["status"]).ok(),
        &["memory not enforced", "left to share"],
    );
}
