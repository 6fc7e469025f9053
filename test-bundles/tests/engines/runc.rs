//! Hooks in a bundle's config.json.

use test_bundles::{Host, IDLE, PROBE, Run, Runtime};

use crate::story::{self, Containers};

struct Bundles<'h>(&'h Host);

impl Containers for Bundles<'_> {
    fn start(&self, ip: Option<&str>) -> Result<String, String> {
        let Self(host) = self;
        let bundle = host.bundle(IDLE).request(&ip.map(story::request).unwrap_or_default());
        host.devlease(&["configure", "runc", "--path"]).arg(bundle.path()).ok();
        let id = host.id("box");
        story::started(&host.runtime().launch("create", &bundle, &id).outcome())?;
        host.runtime().command(&["start", &id]).ok();
        Ok(id)
    }

    fn exec(&self, id: &str, script: &str) -> String {
        self.0.runtime().command(&["exec", id, "sh", "-c", &format!("{PROBE}{script}")]).ok()
    }

    fn remove(&self, id: &str) {
        self.0.runtime().command(&["delete", "--force", id]).ok();
    }
}

#[test]
fn hooks_alone_lease_on_every_runtime() {
    for runtime in Runtime::all() {
        let host = story::host_on(runtime);
        story::tell(&host, story::HOOKS, &Bundles(&host));
    }
}

#[test]
fn a_bundle_that_ran_through_the_wrapper_keeps_nothing_of_that_grant() {
    let host = story::host_on(Runtime::default());
    let bundle = host.bundle(&format!("probe {}", host.node("cam0"))).request("cam");
    host.install_config();
    let original = bundle.spec();
    let configure = || story::configure(&host, "runc", bundle.path());

    assert_eq!(host.wrapper().run(&bundle).ok(), "allowed");
    configure().arg("--remove").ok();
    assert_eq!(bundle.spec(), original);

    host.wrapper().run(&bundle).ok();
    configure().ok();
    let _holder = host.wrapper().start(&host.idle_bundle().request("cam,id=cam0"));
    assert_eq!(host.runtime().run(&bundle).ok(), "missing");
}
