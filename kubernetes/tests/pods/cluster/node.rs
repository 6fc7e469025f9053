//! One node: a private host with its own store, containerd, kubelet and driver.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;

use rustix::net::sockopt::socket_peercred;
use rustix::process::{Pid, Signal, kill_process};
use test_bundles::{Containerd, Generation, Host, Job, Run};

use super::components::{self, Component};

pub(crate) struct Node<'h> {
    pub(crate) name: String,
    pub(crate) address: String,
    pub(crate) host: &'h Host,
    containerd: Mutex<Containerd<'h>>,
    pub(super) running: Mutex<BTreeMap<Component, Job>>,
}

impl<'h> Node<'h> {
    /// Readies the node that has this number, and starts nothing. The first makes the keys in `pki`.
    pub(super) fn new(host: &'h Host, number: u8, pki: &Path) -> Self {
        let containerd = Containerd::new(host, Generation::New);
        add_wrapper(&containerd);
        let socket = containerd.socket();
        let node = Self {
            name: format!("lab-{number}.test"),
            address: format!("10.96.0.{number}"),
            host,
            containerd: Mutex::new(containerd),
            running: Mutex::default(),
        };
        components::prepare(&node, pki, &socket);
        node
    }

    pub(crate) fn run(&self, component: Component) {
        self.run_with(component, &[]);
    }

    /// These arguments come last, and so win.
    pub(crate) fn run_with(&self, component: Component, args: &[&str]) {
        self.running.lock().unwrap().insert(component, component.command(self).args(args).job());
    }

    pub(crate) fn kill(&self, component: Component) {
        self.running.lock().unwrap().remove(&component);
    }

    pub(crate) fn start_containerd(&self) {
        self.containerd.lock().unwrap().start();
    }

    /// Its containers run on.
    pub(crate) fn kill_containerd(&self) {
        let connection = UnixStream::connect(self.containerd.lock().unwrap().socket()).unwrap();
        kill_process(socket_peercred(connection).unwrap().pid, Signal::KILL).unwrap();
    }

    pub(crate) fn ctr(&self, args: &[&str]) -> Command {
        self.containerd.lock().unwrap().ctr(args)
    }

    /// Kills the containers that match a `ctr` filter, behind the kubelet's back.
    pub(crate) fn kill_containers(&self, filter: &str) {
        for id in self.ctr(&["containers", "list", "--quiet", filter]).ok().lines() {
            self.ctr(&["tasks", "kill", "--signal=KILL", id]).outcome();
        }
    }

    /// What the driver has written in those of its lives that the kubelet remembers.
    pub(crate) fn driver_log(&self) -> String {
        let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        let pods = entries(&self.host.inside("/var/log/pods"));
        let logs = pods.flat_map(|pod| entries(&pod.path().join("driver")));
        logs.filter_map(|log| fs::read_to_string(log.path()).ok()).collect()
    }

    /// The driver's process, if it runs.
    pub(crate) fn driver_pid(&self) -> Option<u32> {
        let tasks = self.ctr(&["tasks", "list"]).ok();
        let mut pids =
            tasks.lines().filter_map(|line| line.split_whitespace().nth(1)?.parse().ok());
        pids.find(|pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it == "devlease-dra\n")
        })
    }

    pub(crate) fn signal_driver(&self, signal: Signal) {
        let pid = self.driver_pid().expect("a driver").try_into().unwrap();
        kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
    }
}

/// Adds the runtime handler `devlease` beside the default one.
fn add_wrapper(containerd: &Containerd<'_>) {
    let table = r#"plugins."io.containerd.cri.v1.runtime".containerd.runtimes.devlease"#;
    let keys = "runtime_type = 'io.containerd.runc.v2'\noptions.BinaryName = 'devlease-runtime'";
    let config = fs::read_to_string(containerd.config()).expect("containerd's config");
    fs::write(containerd.config(), format!("{config}\n[{table}]\n{keys}\n")).expect("write it");
}
