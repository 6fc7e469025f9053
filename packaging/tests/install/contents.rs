//! What the packages hold besides the programs, judged by the tools that read it.

use std::fs;
use std::path::Path;

use serde_json::Value;
use test_bundles::{Generation, Podman, Run, assert_mentions};

use crate::machine::{Kind, Machine};

#[test]
fn the_programs_run_in_a_root_without_any_library() {
    let machine = Machine::with(Kind::Deb);
    machine.sh("install -Dt empty /usr/bin/devlease*").ok();
    for program in ["devlease", "devlease-hook", "devlease-nri"] {
        let version = machine.sh(&format!("chroot empty /{program} --version")).ok();
        assert_eq!(version, format!("{program} {}", env!("CARGO_PKG_VERSION")));
    }
    let complaint = machine.sh("chroot empty /devlease-runtime list").fails();
    assert_mentions(&complaint, &["devlease:", "runc"]);
}

#[test]
fn every_command_has_a_man_page_with_its_examples() {
    let machine = Machine::with(Kind::Tarball);
    let page = |name: &str| machine.sh("man \"$0\"").arg(name).env("MANWIDTH", "200").ok();
    let help = machine.sh("devlease --help").ok();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = (listed.take_while(|line| !line.is_empty()))
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|command| !["", "help"].contains(command))
        .collect();
    assert!(commands.contains(&"status"), "{help}");
    for command in commands {
        let example = format!("  devlease {command}");
        assert_mentions(&page(&format!("devlease-{command}")), &["EXAMPLES", &example]);
    }
    assert_mentions(&page("devlease-cdi-generate"), &["devlease cdi generate [", "--dir"]);
    assert_mentions(&page("devlease-hook"), &["prestart", "poststop", "precreate"]);
    assert_mentions(&page("devlease-runtime"), &["--devlease-config", env!("CARGO_PKG_VERSION")]);
}

#[test]
fn the_readme_links_only_to_files_that_are_installed() {
    let machine = Machine::with(Kind::Deb);
    let folder = machine.inside("/usr/share/doc/devlease");
    let readme = fs::read_to_string(folder.join("README.md")).unwrap();
    let links = readme.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
    for link in links.filter(|link| !link.contains("://")) {
        assert!(folder.join(link).exists(), "{link}");
    }
}

#[test]
fn bash_completes_commands_and_options() {
    let machine = Machine::with(Kind::Deb);
    let complete = |words: &[&str]| {
        let script = r#". /usr/share/bash-completion/completions/devlease
            COMP_WORDS=(devlease "$@") COMP_CWORD=$#
            _devlease devlease "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
            echo "${COMPREPLY[@]}""#;
        machine.command("bash").args(["-c", script, "bash"]).args(words).ok()
    };
    assert_eq!(complete(&["stat"]), "status");
    assert_eq!(complete(&["configure", "dock"]), "docker");
    assert_eq!(complete(&["configure", "docker", "--as"]), "--as-default");
}

#[test]
fn the_example_config_is_valid_with_every_setting_in_use() {
    let machine = Machine::with(Kind::Deb);
    let example = machine.inside("/usr/share/doc/devlease/examples/config.toml");
    let example = fs::read_to_string(example).unwrap();
    let is_prose = |line: &&str| line.starts_with("# ");
    let settings = example.lines().filter(|line| !is_prose(line));
    let settings: Vec<_> = settings.map(|line| line.trim_start_matches('#')).collect();
    machine.configure(&settings.join("\n"));
    assert_mentions(&machine.sh("devlease status").ok(), &["sim0", "sim1"]);
}

#[test]
fn the_hooks_d_files_are_those_that_configure_writes() {
    for kind in [Kind::Deb, Kind::Tarball] {
        let machine = Machine::with(kind);
        for (engine, folder) in [("crio", "/etc/crio"), ("podman", "/etc/containers")] {
            machine.sh(&format!("devlease configure {engine} --hook")).ok();
            let hooks = |folder: &Path| {
                let text = machine.sh("cat \"$0\"/*").arg(folder).ok();
                let hooks = serde_json::Deserializer::from_str(&text).into_iter::<Value>();
                hooks.map(Result::unwrap).collect::<Vec<_>>()
            };
            assert_eq!(
                hooks(&machine.installed(&format!("share/devlease/hooks.d/{engine}"))),
                hooks(format!("{folder}/devlease-hooks.d").as_ref()),
            );
        }
    }
}

#[test]
fn podman_uses_the_hooks_d_files_only_when_it_is_told_to() {
    let machine = Machine::with(Kind::Deb);
    machine.configure(&machine.static_pool("cam", 1));
    let podman = Podman::new(&machine, Generation::Old);
    let devices = |options: &[&str]| {
        let options = [options, &["--rm", "--env=DEVLEASE_REQUEST=cam"]].concat();
        podman.run(&options, "grep -s DEVLEASE_DEVICES /run/devlease/env || echo none").ok()
    };
    let from =
        |engine: &str| devices(&[&format!("--hooks-dir=/usr/share/devlease/hooks.d/{engine}")]);

    assert_eq!(devices(&[]), "none");
    assert_mentions(&from("podman"), &["cam:cam0"]);
    assert_mentions(&from("crio"), &["cam:cam0"]);
    machine.remove().ok();
    assert_eq!(from("podman"), "none");
}

#[test]
fn systemd_accepts_the_units_and_starts_them_at_boot_before_docker() {
    let machine = Machine::with(Kind::Tarball);
    let stand_in = "[Service]\nExecStart=/bin/true\n";
    machine.write(machine.inside("/etc/systemd/system/docker.service"), stand_in);
    let verdict = machine
        .sh("systemd-analyze verify devlease-refresh.service devlease-cdi.service")
        .outcome();
    assert_eq!((verdict.ok().as_str(), verdict.stderr.as_str()), ("", ""));

    let plan = "setpriv --reuid 65534 --regid 65534 --clear-groups \
                /lib/systemd/systemd --test --system --no-pager --unit multi-user.target";
    let plan = machine.sh(plan).ok();
    for unit in ["devlease-refresh.service", "devlease-cdi.service"] {
        let about = plan.split("-> Unit ").find(|part| part.starts_with(unit)).expect(unit);
        assert_mentions(about, &["Before: docker.service", &format!("Action: {unit} -> start")]);
    }
}

#[test]
fn the_units_offer_new_devices_and_keep_the_names_of_a_pool_that_is_late() {
    let machine = Machine::with(Kind::Deb);
    machine.configure(&(machine.static_pool("cam", 1) + &machine.static_pool("late", 1)));
    machine.sh("devlease cdi generate").ok();
    machine.configure(&machine.static_pool("cam", 2));

    let boot = "cd /usr/lib/systemd/system
        sed -n 's/^ExecStart=//p' devlease-refresh.service devlease-cdi.service | sh -e";
    assert_mentions(&machine.sh(boot).ok(), &["Pool cam: 2 devices"]);

    machine.configure(&(machine.static_pool("cam", 2) + &machine.static_pool("late", 1)));
    let podman = Podman::new(&machine, Generation::Old);
    let options = ["--rm", "--device=devlease.io/cam=2", "--device=devlease.io/late=1"];
    let devices = podman.run(&options, ". /run/devlease/env; echo $DEVLEASE_DEVICES").ok();
    assert_mentions(&devices, &["cam:cam0", "cam:cam1", "late:late0"]);
}
