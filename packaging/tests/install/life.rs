//! Installing, upgrading and removing.

use std::fs;

use test_bundles::{Host, Run, Runner, Runtime, assert_mentions, wait_until};

use crate::machine::{Kind, Machine, PROGRAMS, assert_the_demo_runs, prepared};

const DAEMON_JSON: &str = "{\n  \"log-level\": \"warn\"\n}\n";

const REGISTER_EVERYWHERE: &str = "set -e
    for engine in docker containerd crio podman; do devlease configure $engine --as-default; done
    for engine in containerd crio podman; do devlease configure $engine --hook; done
    devlease configure containerd --nri
    devlease configure docker --path /etc/second-docker/daemon.json
    devlease cdi generate
    devlease cdi generate --dir /run/cdi";

/// Every file that engines read on this machine, after its checksum.
fn engine_files(machine: &Machine) -> String {
    let folders = "/etc/cdi /etc/containerd /etc/containers /etc/crio /etc/docker \
                   /etc/second-docker /opt/nri /run/cdi /usr/share/containers";
    let find = "-type f ! -name '*.bak' ! -name '*.removed' -exec md5sum {} +";
    machine.sh(&format!("find {folders} {find} | sort")).ok()
}

#[test]
fn the_main_job_runs_from_each_package() {
    for kind in Kind::ALL {
        let machine = Machine::fenced(kind);
        assert_the_demo_runs(&machine, &machine.installed("bin"), &[]);
    }
}

#[test]
#[ignore = "it builds the programs again: run make test-package DIST=dist"]
fn cargo_install_gives_the_three_programs_and_the_main_job_runs() {
    let folder = prepared("DEVLEASE_CARGO_ROOT").join("bin");
    let host = Host::on(Runtime::fenced());
    assert_eq!(host.command("ls").arg(&folder).env("LC_ALL", "C").ok(), PROGRAMS.join("\n"));
    // Most of a quick start comes from needing no loader.
    assert_mentions(
        &host.command("chroot").arg(&folder).args(["/devlease-hook", "--version"]).ok(),
        &["devlease-hook"],
    );
    assert_the_demo_runs(&host, &folder, &[]);
}

#[test]
fn installing_changes_no_engines_config() {
    for kind in Kind::ALL {
        let machine = Machine::new(kind);
        machine.write(machine.inside("/etc/docker/daemon.json"), DAEMON_JSON);
        let before = engine_files(&machine);
        assert_mentions(&machine.install(), &["sudo devlease setup"]);
        assert_eq!(engine_files(&machine), before);
        assert_eq!(machine.sh("devlease configure --remove --all").ok(), "Nothing to remove");
    }
}

#[test]
fn an_upgrade_keeps_leases_and_registrations() {
    for kind in Kind::ALL {
        let machine = Machine::with(kind);
        let pool = machine.static_pool("cam", 1);
        machine.configure(&format!("state_dir = \"/var/lib/devlease\"\n{pool}"));
        machine.sh(REGISTER_EVERYWHERE).ok();
        let registered = engine_files(&machine);
        let program = machine.installed("bin/devlease-runtime");
        let wrapper = Runner::new(&machine, program.clone());
        let holder = wrapper.start(&machine.idle_bundle().request("cam"));
        let inode = || machine.sh("stat -c %i \"$0\"").arg(&program).ok();
        let old = inode();

        machine.install();

        assert_ne!(inode(), old, "the program was not replaced");
        assert_eq!(engine_files(&machine), registered);
        assert_eq!(holder.exec(". /run/devlease/env; echo $DEVLEASE_DEVICES").ok(), "cam:cam0");
        let next = || machine.bundle("echo $DEVLEASE_DEVICES").request("cam");
        assert_mentions(&wrapper.refusal(&next()), &["0 of 1", "held by"]);
        holder.delete();
        assert_eq!(wrapper.run(&next()).ok(), "cam:cam0");
    }
}

#[test]
fn the_fence_outlasts_an_upgrade_and_goes_with_the_package() {
    for kind in Kind::ALL {
        let machine = Machine::fenced(kind);
        machine.configure(&machine.static_pool("cam", 1));
        let outsider = machine.person("ann");
        let access = || outsider.shell(&format!("probe {}", machine.node("cam0"))).ok();
        machine.sh("devlease hold cam,for=1h").ok();
        machine.install();
        assert_eq!(access(), "denied");
        machine.remove().ok();
        assert_eq!(access(), "allowed");
    }
}

#[test]
fn an_upgrade_of_the_tarball_deletes_only_the_files_of_the_earlier_version() {
    let machine = Machine::with(Kind::Tarball);
    let earlier = "cd /usr/local && touch bin/devlease-earlier bin/devlease-of-my-own
        echo bin/devlease-earlier >>share/devlease/files";
    machine.sh(earlier).ok();
    machine.install();
    assert!(!machine.inside("/usr/local/bin/devlease-earlier").exists());
    assert!(machine.inside("/usr/local/bin/devlease-of-my-own").exists());
}

#[test]
fn removal_leaves_no_engine_pointing_at_the_programs_and_no_file() {
    for kind in Kind::ALL {
        let machine = Machine::with(kind);
        machine.configure(&machine.static_pool("cam", 1));
        let daemon_json = machine.write(machine.inside("/etc/docker/daemon.json"), DAEMON_JSON);
        machine.sh(REGISTER_EVERYWHERE).ok();
        let copy = "install -Dt /etc/containers/oci/hooks.d \"$0\"/*";
        machine.sh(copy).arg(machine.installed("share/devlease/hooks.d/crio")).ok();
        let naming_devlease = || {
            let files = engine_files(&machine);
            let files = files.lines().filter_map(|line| line.split(' ').next_back());
            let text = |file: &str| fs::read_to_string(machine.inside(file)).unwrap();
            files
                .filter(|file| text(file).contains("devlease"))
                .map(String::from)
                .collect::<Vec<_>>()
        };
        assert!(naming_devlease().len() >= 12, "{:#?}", naming_devlease());

        let removal = machine.remove().outcome();

        assert_mentions(&removal.ok(), &["systemctl restart docker"]);
        assert!(!removal.stderr.contains("still leased"), "{}", removal.stderr);
        assert_eq!(naming_devlease(), [""; 0]);
        assert_eq!(fs::read_to_string(daemon_json).unwrap(), DAEMON_JSON);
        // The overlay's upper layer has all that was added, and a device node for what was deleted.
        let left = machine.sh("find /run/layers/usr/upper -path '*devlease*' ! -type c").ok();
        assert_eq!(left, "");
    }
}

#[test]
fn removal_stops_while_an_engines_config_cannot_be_mended() {
    for kind in Kind::ALL {
        let machine = Machine::with(kind);
        machine.sh("devlease configure docker --as-default").ok();
        let file = machine.inside("/etc/docker/daemon.json");
        let good = fs::read_to_string(&file).unwrap();
        machine.write(&file, good.trim_end().trim_end_matches('}'));

        assert_mentions(&machine.remove().fails(), &["daemon.json", "stays installed"]);
        machine.sh("devlease --version && devlease-runtime --version").ok();

        machine.write(&file, good);
        machine.remove().ok();
    }
}

#[test]
fn removal_needs_no_sound_config_and_passes_over_engines_without_devlease() {
    let machine = Machine::with(Kind::Deb);
    machine.configure("not TOML");
    // What Docker's own package of containerd has, which is version 1 of the format.
    machine.write(machine.inside("/etc/containerd/config.toml"), "disabled_plugins = [\"cri\"]\n");
    assert_mentions(&machine.remove().ok(), &["Nothing to remove"]);
}

#[test]
fn removal_warns_of_leases_and_installing_again_finds_them() {
    let machine = Machine::with(Kind::Deb);
    machine.configure(&machine.static_pool("cam", 1));
    let wrapper = Runner::new(&machine, machine.installed("bin/devlease-runtime"));
    let holder = wrapper.start(&machine.idle_bundle().request("cam"));

    let removal = machine.remove().outcome();
    removal.ok();
    assert_mentions(&removal.stderr, &["still leased"]);

    machine.install();
    assert_eq!(machine.held_by(holder.id()), ["cam:cam0"]);
    holder.delete();
}

#[test]
fn a_purge_deletes_the_store_and_its_loop_devices_and_keeps_ip_files() {
    let machine = Machine::with(Kind::Deb);
    // The pool's name is in the path of its card's file, and tells that from other tests'.
    let name = machine.name().to_lowercase();
    let pools = machine.static_pool("cam", 2) + &machine.simulated_pool(&name, 1);
    machine.configure(&format!("state_dir = \"/var/lib/devlease\"\n{pools}"));
    machine.write(machine.inside("/var/lib/devlease/ip/vadd.bin"), "bits");
    machine.sh("devlease run cam -- true && devlease cordon cam:cam1").ok();
    machine.sh("devlease refresh && devlease run \"$0,ip=vadd\" -- true").arg(&name).ok();
    let is_attached = || machine.sh("losetup --list").ok().contains(&name);
    assert!(is_attached());

    machine.sh("dpkg --purge devlease").ok();

    wait_until("its loop device is detached", || !is_attached());
    assert_eq!(
        machine.sh("cd /var/lib/devlease && find . -mindepth 1").ok(),
        "./ip\n./ip/vadd.bin"
    );
}
