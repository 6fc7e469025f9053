//! CRI-O, with the wrapper, with hooks.d and with CDI names. It runs wherever `crio` is in `PATH`.

use std::thread;

use test_bundles::{Crio, Generation, Host, Run, Runtime, assert_mentions, wait_until};

use crate::cri::{Cri, Options, Pods};
use crate::story::{self, Containers, HOOKS, WRAPPER};

/// Runs `test` with crun, which is CRI-O's default, and with runc.
fn on_each_runtime(test: impl Fn(&Host, &mut Crio, &Cri)) {
    if !Generation::New.is_installed() {
        return;
    }
    let is_wanted =
        |it: &Runtime| it.generation == Generation::New && it.cgroups == Runtime::default().cgroups;
    for runtime in Runtime::all().into_iter().filter(is_wanted) {
        let host = story::host_on(runtime);
        let Some(mut crio) = Crio::new(&host) else { return };
        let cri = Cri { host: &host, socket: crio.socket() };
        test(&host, &mut crio, &cri);
    }
}

fn configure_and_start(host: &Host, crio: &mut Crio, options: &[&str]) {
    story::configure(host, "crio", &crio.config()).args(options).ok();
    crio.start();
}

/// CRI-O has its runtime delete a container only when that is removed, long after it is replaced.
fn assert_the_dead_make_way(host: &Host, cri: &Cri, handler: &str) {
    let pod = cri.run_pod(handler, &[("devlease.io/request", "cam=all")]);
    let start = || cri.start(&pod, "main", &Options::default()).unwrap();
    let dead = start();
    cri.stop(&dead);
    let heir = start();
    let released = host.syslog("released").len();
    cri.remove(&dead);
    assert_eq!(host.syslog("released").len(), released);
    assert_eq!(host.holders(), [heir.as_str()]);
    assert_eq!(cri.exec(&heir, &format!("probe {}", host.node("cam0"))), "allowed");
    cri.remove(&heir);
    assert_eq!(host.syslog("released").len(), released + 1);
}

#[test]
fn the_wrapper_leases_by_name_and_then_as_the_default_with_hooks_too() {
    on_each_runtime(|host, crio, cri| {
        configure_and_start(host, crio, &[]);
        story::tell(host, WRAPPER, &Pods(cri, "devlease"));
        assert_the_dead_make_way(host, cri, "devlease");
        Pods(cri, "").start(Some("vadd")).unwrap();
        assert_eq!(host.holders(), [""; 0], "the default is as it was");

        story::configure(host, "crio", &crio.config()).arg("--as-default").ok();
        configure_and_start(host, crio, &["--hook"]);
        let pod = cri.run_pod("", &[("devlease.io/request.main", "cam=2")]);
        let [_, main] =
            ["sidecar", "main"].map(|name| cri.start(&pod, name, &Options::default()).unwrap());
        assert_eq!(host.holders(), [main.as_str()]);
        assert_eq!(cri.exec(&main, "echo $DEVLEASE_DEVICES"), "cam:cam0,cam:cam1");
        let lease = &host.status()["leases"][0];
        assert_eq!(lease["user"], "default");
        assert!(lease["name"].as_str().unwrap().ends_with("-pod/main"), "{lease}");

        let removal = story::configure(host, "crio", &crio.config()).arg("--remove").fails();
        assert_mentions(&removal, &["-pod/main"]);
    });
}

#[test]
fn containers_outlast_restarts_that_change_the_default_runtime() {
    on_each_runtime(|host, crio, cri| {
        // As with CRI-O's packages, only its own files know the runtime.
        let config = std::fs::read_to_string(host.config()).unwrap();
        let lines = config.lines().filter(|line| !line.starts_with("runtime = "));
        host.write(host.config(), lines.collect::<Vec<_>>().join("\n"));
        crio.start();
        let earlier = Pods(cri, "").start(None).unwrap();
        configure_and_start(host, crio, &["--as-default"]);
        assert_eq!(cri.exec(&earlier, "echo here"), "here");
        let holder = Pods(cri, "").start(Some("vadd")).unwrap();
        crio.start();
        assert_eq!(cri.exec(&holder, "echo $DEVLEASE_DEVICES"), "fpga:sim0,cam:cam0");
        cri.remove(&holder);
        let (wrapped, config) = (Pods(cri, "").start(None).unwrap(), crio.config());
        let remove = || story::configure(host, "crio", &config).arg("--remove").ok();
        assert_mentions(&remove(), &["devlease-launcher stays"]);
        assert_eq!(cri.exec(&wrapped, "echo here"), "here");
        crio.start();
        remove();
        assert!(!config.join("devlease-launcher").exists());
        for id in [earlier, wrapped] {
            assert_eq!(cri.exec(&id, "echo here"), "here");
            cri.remove(&id);
        }
        assert_eq!(host.syslog("released").len(), 1);
    });
}

#[test]
fn hooks_lease_and_queue() {
    on_each_runtime(|host, crio, cri| {
        configure_and_start(host, crio, &["--hook"]);
        story::tell(host, HOOKS, &Pods(cri, ""));
        assert_the_dead_make_way(host, cri, "");

        let start = |request| cri.start(&cri.run_pod_for(request), "main", &Options::default());
        let holder = start("cam=all").unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| start("cam,wait=1h"));
            wait_until("it queues", || host.status()["waiting"][0].is_object());
            cri.stop(&holder);
            assert_eq!(host.held_by(&waiter.join().unwrap().unwrap()), ["cam:cam0"]);
        });
    });
}

/// Asks as a device plugin or a DRA driver does.
struct ByCdi<'c>(&'c Cri<'c>);

impl Containers for ByCdi<'_> {
    fn start(&self, ip: Option<&str>) -> Result<String, String> {
        let card = format!("devlease.io/fpga=ip-{}", ip.unwrap_or_default());
        let names = [&card, "devlease.io/cam=1"];
        let cdi_names = if ip.is_some() { &names[..] } else { &[] };
        self.0.start(&self.0.run_pod("", &[]), "main", &Options { cdi_names, ..Options::default() })
    }

    fn exec(&self, id: &str, script: &str) -> String {
        self.0.exec(id, script)
    }

    fn remove(&self, id: &str) {
        self.0.remove(id);
    }
}

#[test]
fn cdi_names_lease_with_no_change_to_the_engine() {
    on_each_runtime(|host, crio, cri| {
        story::generate_cdi(host);
        crio.start();
        story::tell(host, HOOKS, &ByCdi(cri));
    });
}
