//! Docker's commands, and its shutdown, end the wait of a queued container.

use std::io::{self, Write};
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;
use test_bundles::{
    Docker, Generation, Host, IDLE, IMAGE, Job, Run, assert_mentions, tool, wait_until,
};

pub(crate) const WRAPPED: &str = "--runtime=devlease";
pub(crate) const NOW: &str = "--env=DEVLEASE_REQUEST=cam";
pub(crate) const WAIT: &str = "--env=DEVLEASE_REQUEST=cam,wait=1h";

pub(crate) fn cameras(count: usize) -> Host {
    let host = Host::new();
    host.configure(&host.static_pool("cam", count));
    host
}

/// A started Docker that knows devlease only by its CDI names, if the release for that is installed.
pub(crate) fn docker_with_cdi(host: &Host) -> Option<Docker<'_>> {
    let mut docker = Generation::New.is_installed().then(|| Docker::new(host, Generation::New))?;
    host.devlease(&["cdi", "generate"]).ok();
    docker.start();
    Some(docker)
}

/// Starts `client`, and waits until its container is the last of `length` in the queue.
pub(crate) fn queue(host: &Host, length: usize, mut client: Command) -> Job {
    let mut job = client.job();
    wait_until(&format!("{length} are queued"), || {
        assert!(job.is_running(), "the client has ended: {}", job.stderr());
        host.status()["waiting"].as_array().unwrap().len() == length
    });
    job
}

/// Runs a shell's `line` as a client of `docker`, on a terminal whose keyboard is the pipe.
fn on_terminal(host: &Host, docker: &Docker<'_>, line: &str) -> (Command, io::PipeWriter) {
    let (input, keys) = io::pipe().unwrap();
    let mut script = host.command("script");
    script.env("DOCKER_HOST", docker.address()).env("DOCKER_CONFIG", host.path("client"));
    script.args(["--quiet", "--command", line, "/dev/null"]).stdin(input);
    (script, keys)
}

#[test]
fn rm_stop_and_kill_end_the_wait_of_that_container_alone() {
    for generation in Generation::all() {
        let host = cameras(1);
        let docker = Docker::with_wrapper(&host, generation);
        let holder = docker.run(&["--detach", WRAPPED, NOW], IDLE).ok();
        let waiter = |name| docker.run(&["--detach", WRAPPED, WAIT, "--name", name], IDLE);
        let mut patient = queue(&host, 1, waiter("patient"));
        let mut inspect = docker.command(&["inspect", "patient"]).job();

        for (name, verb) in
            [("job-a", &["rm", "-f"][..]), ("job-b", &["stop"]), ("job-c", &["container", "kill"])]
        {
            let mut run = queue(&host, 2, waiter(name));
            docker.command(verb).arg(name).outcome();
            assert_mentions(&run.wait().fails(), &["being stopped or removed"]);
        }
        let names = docker.command(&["ps", "--all", "--format={{.Names}}"]).ok();
        assert!(!names.lines().any(|name| name == "job-a"), "{names}");

        docker.command(&["rm", "--force", &holder]).ok();
        assert_eq!(host.holders(), [patient.wait().ok()]);
        inspect.wait().ok();
    }
}

#[test]
fn ctrl_c_ends_the_wait_of_its_own_container() {
    for generation in Generation::all() {
        let host = cameras(1);
        let docker = Docker::with_wrapper(&host, generation);
        let mut holder = docker.run(&[WRAPPED, NOW], &format!("echo up; {IDLE}")).job();
        holder.wait_for("up");
        let mut patient = queue(&host, 1, docker.run(&[WRAPPED, WAIT], "echo served"));

        for (count, mode) in [(1, "--rm"), (2, "--detach")] {
            let mut run = queue(&host, 2, docker.run(&[WRAPPED, WAIT, mode], IDLE));
            run.signal(Signal::INT);
            // The client of a detached run may ignore two.
            wait_until("it leaves the queue", || {
                if mode == "--detach" {
                    run.signal(Signal::INT);
                }
                host.syslog("refused").len() == count
            });
            assert_mentions(&host.syslog("refused")[count - 1], &["was interrupted"]);
            run.wait();
        }
        docker.command(&["kill", &host.holders()[0]]).ok();
        assert_eq!(patient.wait().ok(), "served");
    }
}

#[test]
fn ctrl_c_in_a_terminal_ends_the_wait_and_other_keys_are_kept() {
    for generation in Generation::all() {
        let host = cameras(1);
        let docker = Docker::with_wrapper(&host, generation);
        let holder = docker.run(&["--detach", WRAPPED, NOW], IDLE).ok();
        let in_terminal = |length| {
            let line = format!(
                "{} run -it --network=none {WRAPPED} {WAIT} {IMAGE} sh",
                generation.tool("docker").display()
            );
            let (script, keys) = on_terminal(&host, &docker, &line);
            (queue(&host, length, script), keys)
        };
        let (mut patient, mut keys) = in_terminal(1);
        for key in "echo $((6 * 7)); exit\r".bytes() {
            keys.write_all(&[key]).unwrap();
            host.status();
        }
        let (mut impatient, mut keys) = in_terminal(2);
        wait_until("it gives up", || keys.write_all(&[3]).is_err() || !impatient.is_running());
        assert_mentions(&host.syslog("refused")[0], &["was interrupted"]);

        docker.command(&["rm", "--force", &holder]).ok();
        patient.wait_for("42");
    }
}

#[test]
fn compose_down_ends_the_waits_of_its_project() {
    let Some(compose) = tool("docker-compose").filter(|_| Generation::New.is_installed()) else {
        return;
    };
    let host = cameras(1);
    let docker = Docker::with_wrapper(&host, Generation::New);
    docker.run(&["--detach", WRAPPED, NOW], IDLE).ok();
    let service = json!({
        "image": IMAGE, "pull_policy": "never", "network_mode": "none", "runtime": "devlease",
        "environment": { "DEVLEASE_REQUEST": "cam,wait=1h" },
    });
    host.write("lab/compose.yaml", json!({ "services": { "train": service } }).to_string());
    let compose = |args: &[&str]| {
        let mut command = host.command("env");
        command.env("DOCKER_HOST", docker.address()).env("DOCKER_CONFIG", host.path("compose"));
        command.arg("--chdir=lab").arg(&compose).args(args);
        command
    };
    let mut other = queue(&host, 1, compose(&["-p", "other", "up", "--detach"]));
    let mut up = queue(&host, 2, compose(&["up", "--detach"]));

    compose(&["down"]).ok();
    assert_mentions(&up.wait().fails(), &["being stopped or removed"]);
    assert_eq!(host.status()["waiting"].as_array().unwrap().len(), 1);
    compose(&["-p", "other", "down"]).ok();
    other.wait().fails();
}

#[test]
fn rm_ends_the_wait_of_a_container_that_came_by_a_cdi_name() {
    let host = cameras(1);
    let Some(docker) = docker_with_cdi(&host) else { return };
    let by_cdi = "--device=devlease.io/cam=1";
    docker.run(&["--detach", by_cdi], IDLE).ok();
    let mut run = queue(&host, 1, docker.run(&[by_cdi, WAIT, "--name=late"], IDLE));
    docker.command(&["rm", "--force", "late"]).ok();
    assert_mentions(&run.wait().fails(), &["being stopped or removed"]);
}

#[test]
fn waiter_takes_no_device_while_docker_shuts_down() {
    for generation in Generation::all() {
        let host = cameras(1);
        let mut docker = Docker::with_wrapper(&host, generation);
        docker.run(&["--detach", WRAPPED, NOW], IDLE).ok();
        let _run = queue(&host, 1, docker.run(&["--detach", WRAPPED, WAIT, "--name=late"], IDLE));
        docker.start();
        let state = "--format={{.State.Status}}: {{.State.Error}}";
        let state = docker.command(&["inspect", state, "late"]).ok();
        assert_mentions(&state, &["created: ", "Docker is shutting down"]);
        assert_eq!(host.holders(), [""; 0]);
    }
}

#[test]
fn resized_terminal_ends_no_wait_wherever_the_streams_lead() {
    for generation in Generation::all() {
        let host = cameras(1);
        let docker = Docker::with_wrapper(&host, generation);
        let holder = docker.run(&["--detach", WRAPPED, NOW], IDLE).ok();
        let line = format!(
            "tty >terminal; {} run --network=none {WRAPPED} {WAIT} {IMAGE} echo served \
             </dev/null >log 2>&1; cat log",
            generation.tool("docker").display()
        );
        let (script, _keys) = on_terminal(&host, &docker, &line);
        let mut run = queue(&host, 1, script);

        host.command("sh").args(["-c", "stty -F $(cat terminal) rows 31"]).ok();
        docker.command(&["rm", "--force", &holder]).ok();
        assert_mentions(&run.wait().ok(), &["served"]);
    }
}

#[test]
fn start_of_an_id_ends_the_wait_only_if_it_fits_no_other() {
    for generation in Generation::all() {
        let host = cameras(1);
        let docker = Docker::with_wrapper(&host, generation);
        let holder = docker.run(&["--detach", WRAPPED, NOW], IDLE).ok();
        let create = || {
            let args = ["create", "--network=none", WRAPPED, WAIT, IMAGE, "echo", "served"];
            docker.command(&args).ok()
        };
        let mut ids = vec![create()];
        let patient = loop {
            let id = create();
            if ids.iter().any(|other| other[..1] == id[..1]) {
                break id;
            }
            ids.push(id);
        };
        let mut start = queue(&host, 1, docker.command(&["start", "--attach", &patient]));
        let mut other = queue(&host, 2, docker.command(&["start", &ids[0]]));

        // The second operand keeps the command alive until it has been seen.
        docker.command(&["stop", &patient[..1], &ids[0][..12]]).outcome();
        assert_mentions(&other.wait().fails(), &["being stopped or removed"]);
        docker.command(&["rm", "--force", &holder]).ok();
        assert_eq!(start.wait().ok(), "served");
    }
}
