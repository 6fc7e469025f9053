//! Podman, with the wrapper, precreate, CDI, and the hooks.d files that CRI-O gets.

use std::path::Path;

use serde_json::json;
use test_bundles::{Cgroups, Generation, Host, IDLE, Podman, Run, Runtime};

use crate::story::{self, Containers, HOOKS, PRECREATE, WRAPPER};

struct Client<'h> {
    podman: &'h Podman<'h>,
    options: &'h [&'h str],
    ask: fn(&str) -> Vec<String>,
}

impl<'h> Client<'h> {
    fn new(podman: &'h Podman<'h>, options: &'h [&'h str]) -> Self {
        Self { podman, options, ask: story::env_options }
    }
}

impl Containers for Client<'_> {
    fn start(&self, ip: Option<&str>) -> Result<String, String> {
        let asked = ip.map(self.ask).unwrap_or_default();
        let mut options = [&["--detach", "--cap-add=MKNOD"], self.options].concat();
        options.extend(asked.iter().map(String::as_str));
        story::started(&self.podman.run(&options, IDLE).outcome())
    }

    fn exec(&self, id: &str, script: &str) -> String {
        self.podman.exec(id, script).ok()
    }

    fn remove(&self, id: &str) {
        self.podman.command(&["rm", "--force", "--time=0", id]).ok();
    }
}

fn on_each_podman(test: impl Fn(&Host, &Podman)) {
    let anywhere = Generation::all().into_iter().map(|generation| (generation, Runtime::default()));
    let newest = Generation::Newest.is_installed().then(|| (Generation::Newest, Runtime::fenced()));
    for (generation, layout) in anywhere.chain(newest) {
        let host = story::host_on(Runtime { generation, ..layout });
        test(&host, &Podman::new(&host, generation));
    }
}

/// crun, which is Podman's own choice, where this machine can run the release. Otherwise runc.
fn usual_runtime(generation: Generation) -> &'static str {
    let is_v1 = Runtime::default().cgroups == Cgroups::V1;
    let has_crun = match generation {
        Generation::Old => true,
        // conda-forge builds crun without eBPF, which v2 needs.
        Generation::New => is_v1,
        // crun refuses a v2 hierarchy that has no controllers.
        Generation::Newest => !is_v1,
    };
    if has_crun { "crun" } else { "runc" }
}

fn configure(host: &Host, options: &[&str]) {
    host.devlease(&["configure", "podman"]).args(options).env_remove("DEVLEASE_CONFIG").ok();
}

#[test]
fn the_wrapper_leases() {
    on_each_podman(|host, podman| {
        configure(host, &[]);
        story::tell(host, WRAPPER, &Client::new(podman, &["--runtime=devlease"]));
    });
}

#[test]
fn precreate_leases() {
    on_each_podman(|host, podman| {
        configure(host, &["--hook"]);
        let options = ["--runtime", usual_runtime(podman.generation())];
        story::tell(host, PRECREATE, &Client::new(podman, &options));
    });
}

#[test]
fn hooks_folders_that_only_podman_6_finds_are_kept() {
    if !Generation::Newest.is_installed() {
        return;
    }
    let host = story::host_on(Runtime { generation: Generation::Newest, ..Runtime::fenced() });
    let podman = Podman::new(&host, Generation::Newest);
    let hook = json!({
        "version": "1.0.0",
        "hook": { "path": "/bin/touch", "args": ["touch", host.path("ran")] },
        "when": { "always": true },
        "stages": ["prestart"],
    });
    host.write(host.inside("/etc/site-hooks/site.json"), hook.to_string());
    let folders = "[engine]\nhooks_dir = [\"/etc/site-hooks\"]\n";
    host.write(host.inside("/etc/containers/containers.rootful.conf.d/10-site.conf"), folders);

    configure(&host, &["--hook"]);
    let run = podman.run(&["--rm", "--env=DEVLEASE_REQUEST=cam"], "echo $DEVLEASE_DEVICES").ok();
    assert_eq!(run, "cam:cam0");
    assert!(host.path("ran").exists(), "the site's own hook was dropped");
}

#[test]
fn the_hooks_that_crio_gets_lease() {
    on_each_podman(|host, podman| {
        story::configure(host, "crio", Path::new("/etc/crio")).arg("--hook").ok();
        // A container's clean-up is another process, which sees only the configured folders.
        let folders = "[engine]\nhooks_dir = [\"/etc/crio/devlease-hooks.d\"]\n";
        host.write(host.inside("/etc/containers/containers.conf.d/crio.conf"), folders);
        story::tell(host, HOOKS, &Client::new(podman, &[]));
    });
}

#[test]
fn cdi_alone_leases() {
    on_each_podman(|host, podman| {
        story::generate_cdi(host);
        let options = ["--runtime", usual_runtime(podman.generation())];
        let client = Client { ask: story::cdi_options, ..Client::new(podman, &options) };
        story::tell(host, HOOKS, &client);
        story::assert_cdi_names_work(host, |options, script| podman.run(options, script));
    });
}

#[test]
fn every_way_at_once_gives_one_lease_and_removal_takes_them_all_out() {
    on_each_podman(|host, podman| {
        let ask = |option| podman.run(&["--rm", option], "echo $DEVLEASE_DEVICES").ok();
        // With a configuration named, Podman reaches the wrapper through a launcher.
        host.devlease(&["configure", "podman", "--as-default"]).ok();
        assert_eq!(ask("--annotation=devlease.io/request=cam;id=cam1"), "cam:cam1");

        configure(host, &["--hook"]);
        story::generate_cdi(host);
        assert_eq!(ask("--env=DEVLEASE_REQUEST=cam=2"), "cam:cam0,cam:cam1");
        assert_eq!(ask("--device=devlease.io/cam=2"), "cam:cam0,cam:cam1");
        assert_eq!(host.syslog("granted").len(), 3);

        host.devlease(&["configure", "--remove", "--all"]).ok();
        podman.run(&["--rm", "--device=devlease.io/cam=1"], "true").fails();
        assert_eq!(ask("--env=DEVLEASE_REQUEST=cam"), "");
    });
}
