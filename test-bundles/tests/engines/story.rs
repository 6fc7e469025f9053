//! The one story that every way in must tell: lease, program, isolate, refuse and release.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{major, minor};
use test_bundles::{Host, Outcome, Run, Runtime, assert_mentions, wait_until};

/// Containers on one way in.
pub(crate) trait Containers {
    /// Starts an idle container that asks for a camera and an FPGA with `ip`, or for nothing.
    /// Returns its id, or the engine's message.
    fn start(&self, ip: Option<&str>) -> Result<String, String>;
    fn exec(&self, id: &str, script: &str) -> String;
    fn remove(&self, id: &str);
}

/// What a way in can do besides, as the table in docs/reference/hooks.md promises it.
#[derive(Clone, Copy)]
pub(crate) struct Way {
    pub(crate) sets_variables: bool,
}

pub(crate) const WRAPPER: Way = Way { sets_variables: true };
pub(crate) const PRECREATE: Way = Way { sets_variables: true };
pub(crate) const HOOKS: Way = Way { sets_variables: false };

/// A host with two simulated FPGAs and two cameras.
pub(crate) fn host_on(runtime: Runtime) -> Host {
    let host = Host::on(runtime);
    host.configure(&pools(&host));
    host
}

fn pools(host: &Host) -> String {
    host.simulated_pool("fpga", 2) + &host.static_pool("cam", 2)
}

/// The request of [`Containers::start`].
pub(crate) fn request(ip: &str) -> String {
    format!("fpga,ip={ip},cam")
}

/// `devlease configure ENGINE --path FILE`, where devlease knows of no special configuration.
pub(crate) fn configure(host: &Host, engine: &str, file: &Path) -> Command {
    let mut command = host.devlease(&["configure", engine, "--path"]);
    command.arg(file).env_remove("DEVLEASE_CONFIG");
    command
}

/// The id that a `run --detach` printed, or its message.
pub(crate) fn started(outcome: &Outcome) -> Result<String, String> {
    if outcome.status.success() { Ok(outcome.ok()) } else { Err(outcome.fails()) }
}

pub(crate) fn tell(host: &Host, way: Way, containers: &impl Containers) {
    let start = |ip| containers.start(ip).unwrap_or_else(|message| panic!("{ip:?}: {message}"));
    let assert_holds_only = |id: &str, index: usize, ip: &str| {
        assert_eq!(host.held_by(id), [format!("cam:cam{index}"), format!("fpga:sim{index}")]);
        let card = host.device("fpga", &format!("sim{index}"));
        let script = [
            format!("head -c9 {}; echo", card["nodes"][0]),
            ". /run/devlease/env; echo $DEVLEASE_DEVICES | tr , '\\n' | sort".into(),
            "tr '\\0' '\\n' </proc/1/environ | grep -c ^DEVLEASE_DEVICES=".into(),
            probe_camera(host, index),
            probe_camera(host, 1 - index),
        ];
        let variables = u8::from(way.sets_variables);
        let expected = format!(
            "{ip}-bits cam:cam{index} fpga:sim{index} {variables} allowed allowed missing denied"
        );
        assert_eq!(containers.exec(id, &script.join("\n")).replace('\n', " "), expected);
    };

    let [first, second] = ["vadd", "gzip"].map(|ip| start(Some(ip)));
    assert_holds_only(&first, 0, "vadd");
    assert_holds_only(&second, 1, "gzip");

    let refusal = containers.start(Some("vadd")).expect_err("a third container");
    assert_mentions(&refusal, &["cannot lease"]);
    assert_mentions(&host.syslog("refused").concat(), &["cannot lease", &first[..12]]);
    let bystander = start(None);
    assert_eq!(containers.exec(&bystander, &probe_camera(host, 0)), "missing\ndenied");
    assert_eq!(host.holders().len(), 2);

    // Status hides a dead holder anyway, so only the log shows that the engine called back.
    assert_eq!(host.syslog("released"), [""; 0]);
    containers.remove(&first);
    wait_until("the first lease is released", || host.syslog("released").len() == 1);
    let third = start(Some("gzip"));
    assert_holds_only(&third, 0, "gzip");

    for id in [second, third] {
        containers.remove(&id);
    }
    wait_until("every lease is released", || host.syslog("released").len() == 3);
    assert_eq!(host.holders(), [""; 0]);
}

/// A script that probes a camera at its own path, and then by a node that it makes itself.
fn probe_camera(host: &Host, index: usize) -> String {
    let node = host.node(&format!("cam{index}"));
    let number = Path::new(&node).metadata().expect("a node").rdev();
    let (major, minor) = (major(number), minor(number));
    format!("mknod /dev/own{index} c {major} {minor}; probe {node} /dev/own{index}")
}

/// Adds a pool with names that CDI forbids, and writes the specs into the host's `/etc/cdi`.
pub(crate) fn generate_cdi(host: &Host) {
    let odd = "[pools.\"acme.com/npu\"]\nvendor = \"static\"\ndevices = [{ id = \"0000:3b/0\" }]\n";
    host.configure(&(pools(host) + odd));
    host.devlease(&["cdi", "generate"]).ok();
}

/// The options of `docker run` and `podman run` that ask for [`request`] through CDI.
pub(crate) fn cdi_options(ip: &str) -> Vec<String> {
    vec![format!("--device=devlease.io/fpga=ip-{ip}"), "--device=devlease.io/cam=1".into()]
}

/// The options of `docker run` and `podman run` that ask for [`request`] through the environment.
pub(crate) fn env_options(ip: &str) -> Vec<String> {
    vec![format!("--env=DEVLEASE_REQUEST={}", request(ip))]
}

/// Checks each sort of CDI name, given a function that runs a script with some options.
pub(crate) fn assert_cdi_names_work(host: &Host, run: impl Fn(&[&str], &str) -> Command) {
    for (names, expected) in [
        (&["cam=2"][..], "cam:cam0,cam:cam1"),
        (&["cam=all"], "cam:cam0,cam:cam1"),
        (&["cam=id-cam1"], "cam:cam1"),
        (&["cam=1", "cam=id-cam0"], "cam:cam0,cam:cam1"),
        (&["fpga=2-ip-gzip"], "fpga:sim0,fpga:sim1"),
        (&["acme-com-npu=id-0000:3b_2f0"], "acme.com/npu:0000:3b/0"),
    ] {
        let options: Vec<_> = names.iter().map(|n| format!("--device=devlease.io/{n}")).collect();
        let options: Vec<_> = options.iter().map(String::as_str).chain(["--rm"]).collect();
        let devices = run(&options, ". /run/devlease/env; echo $DEVLEASE_DEVICES").ok();
        let mut devices: Vec<_> = devices.split(',').collect();
        devices.sort_unstable();
        assert_eq!(devices.join(","), expected, "{names:?}");
    }
    assert_eq!(host.device("fpga", "sim1")["ip"], "gzip");

    // Flags make one request, so one that can't be met leaves nothing held.
    let granted = host.syslog("granted").len();
    run(&["--device=devlease.io/cam=2", "--device=devlease.io/cam=1"], "true").fails();
    assert_eq!(host.syslog("granted").len(), granted);
}
