//! Owners and groups of nodes: for users other than root, and in user namespaces.

use serde_json::json;
use test_bundles::{Bundle, Generation, Host, Run, Runtime, assert_mentions};

use crate::{DEVICES, cameras, hooked, plugin, precreated};

/// A host whose camera belongs to user 5 and group 44 alone, and a bundle that describes and probes it.
fn guarded_camera(runtime: Runtime) -> (Host, Bundle) {
    let host = cameras(runtime, 1);
    let node = host.node("cam0");
    host.shell(&format!("chown 5:44 {node}; chmod 660 {node}")).ok();
    let script = format!("stat -c '%a %u:%g' {node}; probe {node}; {DEVICES}");
    let bundle = hooked(&host, &script).request("cam");
    (host, bundle)
}

/// Gives the bundle a user namespace, whose root is the host's user 100000.
pub(crate) fn mapped(host: &Host, bundle: Bundle) -> Bundle {
    host.command("chown").args(["-hR", "100000:100000"]).arg(bundle.rootfs()).ok();
    let map = json!([{"containerID": 0, "hostID": 100_000, "size": 65_536}]);
    bundle
        .push("/linux/namespaces", json!({"type": "user"}))
        .set("/linux/uidMappings", map.clone())
        .set("/linux/gidMappings", map)
}

#[test]
fn node_keeps_its_mode_owner_and_group_and_opens_for_a_user_outside_that_group() {
    for runtime in Runtime::runc_and_crun() {
        let (host, bundle) = guarded_camera(runtime);
        let member = json!({"uid": 1000, "gid": 1000, "additionalGids": [44]});
        let bundle = bundle.set("/process/user", member);
        assert_eq!(host.runtime().run(&bundle).ok(), "660 5:44\nallowed\ncam:cam0");
        let bundle = bundle.set("/process/user", json!({"uid": 1000, "gid": 1000}));
        assert_eq!(host.runtime().run(&bundle).ok(), "660 5:1000\nallowed\ncam:cam0");
    }
}

#[test]
fn node_has_its_owner_and_works_in_a_user_namespace() {
    for runtime in Runtime::all() {
        let (host, bundle) = guarded_camera(runtime);
        let bundle = mapped(&host, bundle).set("/process/user", json!({"uid": 5, "gid": 5}));
        assert_eq!(host.runtime().run(&bundle).ok(), "660 5:44\nallowed\ncam:cam0");
        let on_the_host = host.shell(&format!("stat -c '%a %u:%g' {}", host.node("cam0"))).ok();
        assert_eq!(on_the_host, "660 5:44");
    }
}

/// The newer crun is built without the mount calls that it needs for a spec's devices there.
fn with_devices_in_user_namespaces() -> impl Iterator<Item = Runtime> {
    Runtime::all().into_iter().filter(|it| it.name != "crun" || it.generation == Generation::Old)
}

#[test]
fn hook_finds_the_bundle_of_a_user_namespace_that_has_other_devices() {
    for runtime in with_devices_in_user_namespaces() {
        let (host, bundle) = guarded_camera(runtime);
        let other = json!({"path": "/dev/full", "type": "c", "major": 1, "minor": 7});
        let bundle = mapped(&host, bundle).push("/linux/devices", other);
        let bundle = bundle.set("/process/user", json!({"uid": 5, "gid": 5}));
        assert_eq!(host.runtime().run(&bundle).ok(), "660 5:44\nallowed\ncam:cam0");
    }
}

#[test]
fn closed_node_in_a_spec_works_in_a_user_namespace() {
    for runtime in with_devices_in_user_namespaces() {
        let (host, bundle) = guarded_camera(runtime);
        let bundle = mapped(&host, bundle).set("/hooks", json!({}));
        let bundle = bundle.set("/process/user", json!({"uid": 5, "gid": 5}));
        assert_eq!(host.wrapper().run(&bundle).ok(), "660 5:44\nallowed\ncam:cam0");
        let bundle = bundle.set("/process/user", json!({"uid": 1000, "gid": 1000}));
        assert_eq!(host.wrapper().run(&bundle).ok(), "660 5:1000\nallowed\ncam:cam0");
        let bundle = precreated(&host, bundle, &[]);
        assert_eq!(host.runtime().run(&bundle).ok(), "660 5:1000\nallowed\ncam:cam0");
        let on_the_host = host.shell(&format!("stat -c '%a %u:%g' {}", host.node("cam0"))).ok();
        assert_eq!(on_the_host, "660 5:44");
    }
}

#[test]
fn vendors_hook_runs_inside_a_user_namespace_as_the_containers_root() {
    for runtime in Runtime::runc_and_crun() {
        let host = plugin(runtime, |host| {
            let script = "echo $(id -u) $(id -G) $(ls rootfs/run/devlease) >rootfs/seen";
            let path = host.script("vendor-hook", script);
            json!({"hooks": [{"hookName": "createContainer", "path": path}]})
        });
        let bundle = mapped(&host, hooked(&host, "cat /seen").request("npu"));
        assert_eq!(host.runtime().run(&bundle).ok(), "0 0 env lease.json");
        let owner = host.command("stat").arg("-c%u:%g").arg(bundle.rootfs().join("seen")).ok();
        assert_eq!(owner, "100000:100000");
    }
}

#[test]
fn runtime_in_a_user_namespace_of_its_own_gets_the_hosts_node() {
    let host = cameras(Runtime::default(), 1);
    let bundle = hooked(&host, &format!("probe {}; {DEVICES}", host.node("cam0"))).request("cam");
    let bundle = bundle.set("/linux/resources", json!({}));
    let mut rootless = host.command("unshare");
    rootless.args(["--user", "--map-root-user", "--mount"]).arg(Runtime::default().path());
    rootless.args(["--rootless=true", "--root=root", "run", "--bundle"]).arg(bundle.path());
    assert_eq!(rootless.arg(host.id("rootless")).ok(), "allowed\ncam:cam0");
}

#[test]
fn hook_without_privileges_refuses_before_it_leases() {
    let host = cameras(Runtime::default(), 1);
    let bundle = host.idle_bundle().request("cam");
    let container = host.runtime().create(&bundle);
    let mut hook = host.command("setpriv");
    hook.args(["--bounding-set=-sys_admin", "--inh-caps=-all", "devlease-hook", "prestart"]);
    assert_mentions(
        &hook.input(container.state().to_string()).fails(),
        &["root", "devlease-runtime"],
    );
    assert_eq!(host.syslog("granted"), Vec::<String>::new());
}
