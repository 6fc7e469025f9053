//! The NRI plugin, as containerd 2 and CRI-O launch it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::PathBuf;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use test_bundles::{
    Cgroups, Containerd, Crio, Generation, Host, Run, Runtime, assert_mentions, program, wait_until,
};

use crate::cri::{Cri, NOT_READY, Options, Pods};
use crate::story::{self, WRAPPER};

/// An engine's time limit that no busy machine reaches.
const AMPLE: &str = "60s";

enum Daemon<'h> {
    Containerd(Containerd<'h>),
    Crio(Crio<'h>),
}

/// An engine with the plugin.
struct Rig<'h> {
    host: &'h Host,
    cri: Cri<'h>,
    daemon: Daemon<'h>,
}

/// Runs `test` behind the fence, on each engine, with `limit` for the plugin's answers.
fn on_each_engine(limit: &str, test: impl Fn(&mut Rig)) {
    if !Generation::New.is_installed() {
        return;
    }
    let is_v1 = Runtime::default().cgroups == Cgroups::V1;
    let cgroups = if is_v1 { Cgroups::Hybrid } else { Cgroups::V2 };
    for is_crio in [false, true] {
        let host = &story::host_on(Runtime { generation: Generation::New, cgroups, name: "runc" });
        let folder = json!(host.path("plugins"));
        let (socket, daemon) = if is_crio {
            let Some(crio) = Crio::new(host) else { return };
            let keys = format!("nri_plugin_dir = {folder}\nnri_plugin_request_timeout = '{limit}'");
            host.write(crio.config().join("crio.conf"), format!("[crio.nri]\n{keys}\n"));
            (crio.socket(), Daemon::Crio(crio))
        } else {
            let containerd = Containerd::new(host, Generation::New);
            let config = fs::read_to_string(containerd.config()).unwrap();
            let keys = format!("plugin_path = {folder}\nplugin_request_timeout = '{limit}'");
            let table = "[plugins.'io.containerd.nri.v1.nri']";
            host.write(containerd.config(), format!("{config}\n{table}\n{keys}\n"));
            (containerd.socket(), Daemon::Containerd(containerd))
        };
        let mut rig = Rig { host, cri: Cri { host, socket }, daemon };
        rig.configure("--nri");
        assert_mentions(&rig.doctor(), &["an NRI plugin", "isn't running"]);
        rig.restart();
        test(&mut rig);
    }
}

impl Rig<'_> {
    fn configure(&self, option: &str) {
        let (engine, path) = match &self.daemon {
            Daemon::Containerd(containerd) => ("containerd", containerd.config()),
            Daemon::Crio(crio) => ("crio", crio.config()),
        };
        story::configure(self.host, engine, &path).arg(option).ok();
    }

    fn doctor(&self) -> String {
        self.host.devlease(&["doctor"]).outcome().stdout
    }

    fn restart(&mut self) {
        let connections = self.connections();
        match &mut self.daemon {
            Daemon::Containerd(containerd) => containerd.start(),
            Daemon::Crio(crio) => crio.start(),
        }
        wait_until("the plugin connects", || self.connections() > connections);
    }

    fn connections(&self) -> usize {
        self.host.syslog("connected").len()
    }

    /// The plugin's processes, of which the first is the one that answers.
    fn processes(&self) -> Vec<Pid> {
        let script = format!("--script={}/", self.host.path("plugins").display());
        let ours = |folder: PathBuf| {
            let line = fs::read_to_string(folder.join("cmdline")).ok()?;
            let pid = Pid::from_raw(folder.file_name()?.to_str()?.parse().ok()?)?;
            line.contains(&script).then_some((!line.contains("--kept"), pid))
        };
        let all = fs::read_dir("/proc").unwrap().flatten();
        let mut found: Vec<_> = all.filter_map(|entry| ours(entry.path())).collect();
        found.sort_by_key(|(is_keeper, _)| *is_keeper);
        found.into_iter().map(|(_, pid)| pid).collect()
    }

    /// Sends `signal` to the plugin, and waits until it is back.
    fn await_return_after(&self, signal: Signal) {
        let connections = self.connections();
        kill_process(self.processes()[0], signal).unwrap();
        wait_until("the plugin is back", || self.connections() > connections);
    }

    fn start(&self, request: &str) -> Result<String, String> {
        self.cri.start(&self.cri.run_pod_for(request), "main", &Options::default())
    }

    fn start_with(&self, options: &Options) -> Result<String, String> {
        self.cri.start(&self.cri.run_pod("", &[]), "main", options)
    }

    /// Makes `npu` a plugin's pool of one device, whose `prepare` runs `script`.
    fn add_npu(&self, settings: &str, script: &str) {
        let register =
            json!({"api_version": "1.0.0", "name": "npu", "version": "1", "verbs": ["prepare"]});
        let device = json!({"id": "npu0", "nodes": [self.host.node("npu0")], "healthy": true});
        let body = format!(
            "case $1 in\nregister) echo '{register}';;\ndiscover) echo '{{\"devices\": [{device}]}}';;\n\
             prepare) {script};;\nesac"
        );
        let path = json!(self.host.script("npu", &body));
        let cameras = self.host.static_pool("cam", 2);
        self.host.configure(&format!(
            "{settings}\n{cameras}[pools.npu]\nvendor = 'plugin'\ntimeout = '3m'\npath = {path}"
        ));
    }
}

#[test]
fn the_plugin_leases_alone_and_once_beside_the_wrapper_and_hooks() {
    on_each_engine(AMPLE, |rig| {
        let (host, cri) = (rig.host, &rig.cri.clone());
        assert!(!rig.doctor().contains("isn't running"));
        story::tell(host, WRAPPER, &Pods(cri, ""));

        // A dead container's devices come back long before it is removed.
        let dead = rig.start("cam").unwrap();
        cri.stop(&dead);
        wait_until("its lease is released", || host.syslog("released").len() == 4);

        // Were the plugin's nodes taken for the pod's own, this would refuse them.
        host.configure(&format!("named_devices = 'deny'\n{}", host.static_pool("cam", 2)));
        rig.configure("--as-default");
        rig.configure("--hook");
        rig.restart();
        let pod = cri.run_pod("", &[("devlease.io/request.main", "cam")]);
        let [_, main] =
            ["sidecar", "main"].map(|name| cri.start(&pod, name, &Options::default()).unwrap());
        assert_eq!((host.holders(), host.syslog("granted").len()), (vec![main.clone()], 5));
        assert_eq!(cri.exec(&main, "echo $DEVLEASE_DEVICES"), "cam:cam0");
        wait_until("the earlier engine's plugin ends", || rig.processes().len() == 2);

        cri.remove(&main);
        rig.configure("--remove");
        rig.start("").unwrap();
        wait_until("the plugin ends", || rig.processes().is_empty());
    });
}

#[test]
fn a_grant_arrives_whole_and_the_guards_hold() {
    on_each_engine(AMPLE, |rig| {
        let (host, cri) = (rig.host, &rig.cri);
        let [npu, control, camera] = ["npu0", "control", "cam0"].map(|name| host.node(name));
        chown(&npu, Some(0), Some(44)).unwrap();
        fs::set_permissions(&npu, fs::Permissions::from_mode(0o660)).unwrap();
        let hook =
            host.hook_script("vendor-hook", &format!(": >{}/hooked", host.path("").display()));
        let edits = json!({
            "prepend_env": {"PATH": "/opt/npu"},
            "devices": [{"host": control, "container": "/dev/ctl", "permissions": "r"}],
            "hooks": [{"hookName": "createContainer", "path": hook, "timeout": 100}],
        });
        let settings = "numa_nodes = [{ id = 0, cpus = '0', memory = '1Gi' }]\nprivileged = 'hide'";
        rig.add_npu(settings, &format!("echo '{edits}'"));

        let env = &[("DEVLEASE_REQUEST", "npu,numa=bind")];
        let holder = rig.start_with(&Options { env, user: 100, ..Options::default() }).unwrap();
        let script = format!(
            "echo $PATH $(grep Cpus_allowed_list /proc/1/status) $(probe {npu} /dev/ctl); echo >/dev/ctl"
        );
        let expected = ["/opt/npu:/bin", "Cpus_allowed_list: 0 allowed allowed", "not permitted"];
        assert_mentions(&cri.exec(&holder, &script), &expected);
        assert!(host.path("hooked").exists());
        let env = &[("DEVLEASE_REQUEST", &*format!("join={holder}"))];
        let joiner = rig.start_with(&Options { env, ..Options::default() }).unwrap();
        assert_eq!(cri.exec(&joiner, "echo $DEVLEASE_DEVICES"), "npu:npu0");

        let naming = Options { nodes: &[&camera], ..Options::default() };
        assert_eq!(host.held_by(&rig.start_with(&naming).unwrap()), ["cam:cam0"]);
        assert_mentions(&rig.start_with(&naming).unwrap_err(), &["names cam:cam0", "cannot lease"]);
        // CRI-O would give it capabilities that a test machine may lack.
        if matches!(rig.daemon, Daemon::Containerd(_)) {
            let privileged = Options { is_privileged: true, ..Options::default() };
            let privileged = cri.start(&cri.run_privileged_pod(), "main", &privileged).unwrap();
            let probes = cri.exec(&privileged, &format!("probe {} {control}", host.node("cam1")));
            assert_eq!(probes, "forbidden\nallowed");
        }

        host.write(host.config(), "broken");
        rig.start("").unwrap();
        assert_mentions(&rig.start("cam").unwrap_err(), &["config.toml"]);
    });
}

#[test]
fn a_request_keeps_its_place_between_tries_until_its_pod_stops() {
    on_each_engine(AMPLE, |rig| {
        let (host, cri, plain) = (rig.host, &rig.cri, &Options::default());
        let waiting = || host.status()["waiting"].as_array().unwrap().len();
        let holder = rig.start("cam=all").unwrap();
        let pods = ["cam=all,wait=1h"; 3].map(|request| cri.run_pod_for(request));
        for pod in pods.iter().chain(pods.iter().rev()) {
            assert_mentions(&cri.create_once(pod, "main", plain).unwrap_err(), &[NOT_READY]);
        }
        assert_eq!(waiting(), 3);
        cri.stop_pod(&pods[0]);
        wait_until("the first has left the queue", || waiting() == 2);

        // The devices are kept for the next try, but not for a pod that has stopped.
        cri.stop(&holder);
        wait_until("the second is granted", || host.syslog("granted").len() == 2);
        cri.stop_pod(&pods[1]);
        let last = cri.start(&pods[2], "main", plain).unwrap();
        assert_eq!(cri.exec(&last, "echo $DEVLEASE_DEVICES"), "cam:cam0,cam:cam1");
        assert_eq!((host.holders(), host.syslog("granted").len()), (vec![last.clone()], 3));
        cri.remove(&last);

        let unstarted = cri.create(&cri.run_pod_for("cam=all"), "main", plain).unwrap();
        rig.await_return_after(Signal::KILL);
        assert_mentions(&rig.start("cam").unwrap_err(), &["cannot lease"]);
        cri.remove(&unstarted);
        assert_eq!(host.holders(), [""; 0]);

        // Only containerd leaves a container without a process until it is started.
        if matches!(rig.daemon, Daemon::Containerd(_)) {
            let pod = cri.run_pod_for("cam=all");
            let abandoned = cri.create(&pod, "main", plain).unwrap();
            let heir = cri.start(&pod, "main", plain).unwrap();
            cri.start_created(&abandoned).unwrap_err();
            assert_eq!(host.holders(), [heir]);
        }
    });
}

#[test]
fn slow_work_and_a_plugin_that_is_dropped_or_killed_lose_nothing() {
    on_each_engine("2s", |rig| {
        let (host, cri, plain) = (rig.host, &rig.cri, &Options::default());
        let gate = host.path("gate");
        rig.add_npu("", &format!("until [ -e {} ]; do sleep 0.1; done; echo {{}}", gate.display()));
        let pod = cri.run_pod_for("npu");
        assert_mentions(&cri.create_once(&pod, "main", plain).unwrap_err(), &[NOT_READY]);
        rig.start("").unwrap();
        host.write(&gate, "");
        wait_until("the work ends", || host.syslog("granted").len() == 1);
        rig.await_return_after(Signal::KILL);
        wait_until("what nobody has got is released", || host.syslog("released").len() == 1);
        let holder = cri.start(&pod, "main", plain).unwrap();

        // The engine gives up on the plugin, and creates the container as it is.
        let late = cri.run_pod_for("cam=all");
        kill_process(rig.processes()[0], Signal::STOP).unwrap();
        let unserved = cri.create_once(&late, "main", plain).unwrap();
        rig.start("").unwrap();
        rig.await_return_after(Signal::CONT);
        cri.start_created(&unserved).unwrap_err();
        assert_eq!(host.syslog(&format!("refused {unserved}: ")).len(), 1);
        let mut holders = [holder, cri.start(&late, "main", plain).unwrap()];
        holders.sort();
        assert_eq!(host.holders(), holders);
    });
}

#[test]
fn a_link_in_the_engine_s_folder_serves_and_nvidia_s_driver_reaches_the_linker_s_cache() {
    on_each_engine(AMPLE, |rig| {
        let (host, link) = (rig.host, rig.host.path("plugins/90-devlease"));
        fs::remove_file(&link).unwrap();
        symlink(program("devlease-nri"), link).unwrap();
        rig.restart();

        let card = "GPU UUID: GPU-00000000-1111-2222-3333-444444444444\nDevice Minor: 0\n";
        host.write("machine/proc/driver/nvidia/gpus/0000:1a:00.0/information", card);
        host.write("machine/proc/driver/nvidia/version", "NVRM version: 580.95.05\n");
        let script = r#"set -e; cd machine; mkdir -p dev usr/lib64; cp -a "$0" "$1" dev
            for name in libcuda libnvidia-ml; do
                cc -shared -xc /dev/null -Wl,-soname,$name.so.1 -o usr/lib64/$name.so.580.95.05
            done"#;
        host.shell(script).args(["nvidia0", "nvidiactl"].map(|name| host.node(name))).ok();
        let root = json!(host.path("machine"));
        host.configure(&format!("sysroot = {root}\n[pools.gpu]\nvendor = 'nvidia'"));

        let look = "echo $(probe /dev/nvidia0) $(strings /etc/ld.so.cache | grep -c ^libcuda.so.1)";
        assert_eq!(rig.cri.exec(&rig.start("gpu").unwrap(), look), "allowed 1");
    });
}
