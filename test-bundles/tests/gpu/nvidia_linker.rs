//! Which libraries glibc's loader and `ldconfig -p` find in a container that has leased a GPU.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::json;
use test_bundles::{Bundle, Run, Runtime, Way};

use crate::machine::Machine;
use crate::nvidia_files::{Image, libcuda_with_note, library, library_from, multiarch};
use crate::nvidia_machine::VERSION;

/// With no variable to help the loader. The second line is Triton's way.
const LOOK: &str = "env -i /bin/whose libcuda.so.1 libown.so.2
    ldconfig -p | awk '/libcuda.so.1/ { print $NF; exit }'";
const FOUND: &str = "host image\n/usr/local/nvidia/lib64/libcuda.so.1";

fn machine(runtime: Runtime) -> Machine {
    Machine::on(runtime).with_cards(&[0]).with_driver()
}

fn stale(machine: &Machine, way: Way, script: &str) -> (Bundle, Image) {
    let bundle = way.bundle(&machine.host, "gpu", script);
    let image = Image::of(&bundle).with_stale_driver();
    (bundle.env("NVIDIA_DRIVER_CAPABILITIES", "compute"), image)
}

#[test]
fn the_hosts_driver_is_in_the_cache_ahead_of_the_images_and_a_read_only_root_keeps_its_own() {
    for runtime in Runtime::runc_and_crun() {
        let machine = machine(runtime);
        for (way, is_read_only) in Way::BOTH.into_iter().flat_map(|way| [(way, false), (way, true)])
        {
            let (bundle, image) = stale(&machine, way, LOOK);
            let before = image.ldconfig(&["-p"]);
            let bundle = bundle.set("/root/readonly", json!(is_read_only));
            assert_eq!(way.runner(&machine.host).run(&bundle).ok(), FOUND);
            assert_eq!(image.ldconfig(&["-p"]) == before, is_read_only);
        }
    }
}

#[test]
fn precreate_gives_the_same_also_in_a_user_namespace() {
    for runtime in Runtime::runc_and_crun() {
        let machine = machine(runtime);
        let (bundle, image) = stale(&machine, Way::Wrapper, LOOK);
        Command::new("chown").args(["-hR", "100000:100000"]).arg(&image.0).ok();
        let map = json!([{"containerID": 0, "hostID": 100_000, "size": 65_536}]);
        let bundle = (bundle.push("/linux/namespaces", json!({"type": "user"})))
            .set("/linux/uidMappings", map.clone())
            .set("/linux/gidMappings", map);
        let printed = machine.host.hook("precreate").input(bundle.spec().to_string()).ok();
        let bundle = bundle.edit(|spec| *spec = serde_json::from_str(&printed).unwrap());
        assert_eq!(machine.host.runtime().run(&bundle).ok(), FOUND);
    }
}

#[test]
fn an_ordinary_users_container_gets_the_same() {
    const USERS: &str = "unshare --map-root-user --mount";
    // RootlessKit's /run has links to what was there when it started, which the store need not be.
    let copied_up = format!(
        "{USERS} sh -c 'mount --rbind /run ~ && mount -t tmpfs none /run && mkdir /run/.ro1 \
         && mount --move ~ /run/.ro1 && ln -s .ro1/devlease.sock .ro1/user /run && exec \"$@\"' sh"
    );
    for runtime in Runtime::runc_and_crun() {
        let machine = machine(runtime);
        // The tools' cache may be closed to other users.
        let copy = machine.host.path(runtime.name);
        Command::new("cp").arg(runtime.path()).arg(&copy).ok();
        machine.configure(&format!("runtime = {copy:?}\nstate_dir = '/run/devlease'"));
        let (ann, _broker) = (machine.host.person("ann"), machine.host.serve());
        // Rootless engines run the wrapper in a user namespace of their own.
        for (engine, uid) in [("", ann.uid()), (USERS, 0), (&copied_up, 0)] {
            let map = json!([{"containerID": 0, "hostID": uid, "size": 1}]);
            let (bundle, _) = stale(&machine, Way::Wrapper, LOOK);
            let bundle = (bundle.push("/linux/namespaces", json!({"type": "user"})))
                .set("/linux/uidMappings", map.clone())
                .set("/linux/gidMappings", map)
                .set("/linux/resources", json!({}))
                .set("/root/readonly", json!(true));
            let path = bundle.path();
            machine.host.shell(&format!("chown -hR {0}:{0} {path:?}", ann.uid())).ok();
            let run = format!("cd {path:?}; {engine} devlease-runtime --root ~/root run job{uid}");
            assert_eq!(ann.shell(&run).ok(), FOUND, "{engine}");
        }
    }
}

#[test]
fn a_container_can_run_ldconfig_itself_and_still_has_the_hosts_driver() {
    let machine = machine(Runtime::default());
    let (bundle, _) = stale(&machine, Way::Wrapper, &format!("ldconfig 2>&1 && {LOOK}"));
    assert_eq!(machine.host.wrapper().run(&bundle).ok(), FOUND);
}

#[test]
fn a_stale_driver_in_the_images_own_search_path_loses_where_no_variable_can_be_set() {
    let machine = machine(Runtime::default());
    let script = "LD_LIBRARY_PATH=/opt/lib whose libcuda.so.1 libown.so.2";
    let (bundle, image) = stale(&machine, Way::Prestart, script);
    let bundle = bundle.env("LD_LIBRARY_PATH", "/opt/lib");
    assert_eq!(machine.host.runtime().run(&bundle).ok(), "host image");
    let link = image.path("/opt/lib/libcuda.so.1").read_link().unwrap();
    assert_eq!(link.to_str(), Some("libcuda.so.470.1"));
}

#[test]
fn every_entry_of_every_format_of_cache_is_kept_and_a_later_start_leaves_none_of_ours() {
    let machine = machine(Runtime::default());
    for format in ["new", "compat", "old"] {
        let (bundle, image) =
            stale(&machine, Way::Wrapper, "whose libown.so.2 libcuda.so; ldconfig -p");
        if format == "new" {
            image.add(
                "/opt/lib/glibc-hwcaps/x86-64-v9/libown.so.2",
                library("libown.so.2", "future"),
            );
        }
        image.ldconfig(&["--format", format]);
        let entries = |text: &str| -> Vec<String> {
            text.lines()
                .filter(|it| it.contains("=>") && !it.contains("/nvidia/"))
                .map(Into::into)
                .collect()
        };
        let before = entries(&image.ldconfig(&["-p"]));
        let after = machine.host.wrapper().run(&bundle).ok();
        assert!(after.starts_with("image host\n"), "{after}");
        assert_eq!(entries(&after), before);
        let after =
            machine.host.wrapper().run(&bundle.env("NVIDIA_DRIVER_CAPABILITIES", "utility")).ok();
        assert!(after.starts_with("image none\n") && !after.contains("libcuda.so "), "{after}");
    }
}

#[test]
fn a_cache_that_is_no_cache_stops_nothing_and_nothing_outside_the_root_is_written() {
    let machine = machine(Runtime::default());
    let outside = machine.host.write("outside/ld.so.cache", "the host's");
    for fault in ["damaged", "fifo", "link", "kernel", "volume"] {
        let (mut bundle, image) = stale(&machine, Way::Wrapper, "env -i /bin/whose libcuda.so.1");
        let cache = image.path("/etc/ld.so.cache");
        fs::remove_file(&cache).unwrap();
        match fault {
            "damaged" => fs::write(&cache, b"glibc-ld.so.cache1.1\xff\xff\xff\x7f").unwrap(),
            "fifo" => drop(Command::new("mkfifo").arg(&cache).ok()),
            "kernel" => symlink("/sys/kernel/uevent_seqnum", &cache).unwrap(),
            "link" => symlink(&outside, &cache).unwrap(),
            _ => {
                fs::copy("/etc/ld.so.cache", &outside).unwrap();
                let source = outside.parent();
                let volume = json!({"destination": "/etc", "source": source, "options": ["rbind"]});
                bundle = bundle.push("/mounts", volume);
            }
        }
        let before = fs::read(&outside).unwrap();
        assert_eq!(machine.host.wrapper().run(&bundle).ok(), "host", "{fault}");
        assert_eq!(fs::read(&outside).unwrap(), before, "{fault}");
    }
}

#[test]
fn forward_compatibility_libraries_are_used_when_they_are_newer_and_fit_the_host() {
    let note = |series| libcuda_with_note(&format!(r#"{{"format":1,"driver":{series}}}"#));
    let plain = library("libcuda.so.1", "compat");
    let machine = machine(Runtime::default());
    machine.describe_cards("13.0", "NVIDIA", "9.0");
    let check = |machine: &Machine, way: Way, version, libcuda: &[u8], whose| {
        let names = "libcuda.so.1 libnvidia-ptxjitcompiler.so.1";
        let script = format!("whose {names}; env -i /bin/whose {names} libnvidia-ml.so.1");
        let bundle = way.bundle(&machine.host, "gpu", &script);
        Image::of(&bundle).add_compat("compat", version, libcuda);
        let bundle = bundle.env("NVIDIA_DRIVER_CAPABILITIES", "compute,utility");
        let seen = way.runner(&machine.host).run(&bundle).ok();
        assert_eq!(seen, format!("{whose} {whose}\n{whose} {whose} host"), "{version}");
    };
    check(&machine, Way::Prestart, "590.44.01", &note("[570,580,590]"), "compat");
    for (version, libcuda, whose) in [
        ("580.126.09", &note("[535,580]"), "compat"),
        ("580.65.06", &note("[535,580]"), "host"),
        ("610.43.02", &note("[590,610]"), "host"),
        ("590.44.01", &plain, "compat"),
        ("580.126.09", &plain, "host"),
    ] {
        check(&machine, Way::Wrapper, version, libcuda, whose);
    }
    let ngc = machine.host.bundle("whose libcuda.so.1").request("gpu");
    Image::of(&ngc).add_compat("compat/lib.real", "590.44.01", &plain);
    assert_eq!(machine.host.wrapper().run(&ngc).ok(), "compat");
    let desktop = self::machine(Runtime::default());
    desktop.describe_cards("13.0", "GeForce", "8.9");
    check(&desktop, Way::Wrapper, "590.44.01", &plain, "host");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn compat32_adds_the_32_bit_libraries_as_ldconfig_would_list_them() {
    let machine = machine(Runtime::default());
    let libcuda = library_from("libcuda.so.1", "narrow", "void f(void) {}", &["-m32"]);
    machine.write(&format!("/usr/lib/libcuda.so.{VERSION}"), libcuda);
    let list = "ldconfig -p | awk '/libcuda.so.1.*nvidia/ { print $2, $NF }'";
    let script = format!("env -i /bin/whose libcuda.so.1 {}/libcuda.so.1; {list}", multiarch());
    let wide = "host host\n(libc6,x86-64) /usr/local/nvidia/lib64/libcuda.so.1";
    let (bundle, _) = stale(&machine, Way::Wrapper, &script);
    assert_eq!(machine.host.wrapper().run(&bundle).ok(), wide);
    let bundle = bundle.env("NVIDIA_DRIVER_CAPABILITIES", "compute,compat32");
    let both = format!("{wide}\n(libc6) /usr/local/nvidia/lib32/libcuda.so.1");
    assert_eq!(machine.host.wrapper().run(&bundle).ok(), both);
}
