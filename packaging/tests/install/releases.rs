//! An install, an upgrade and a removal with the tools of other releases, and with dnf.

use std::path::PathBuf;

use test_bundles::{Run, Runner, assert_mentions};

use crate::machine::{Kind, Machine, assert_the_demo_runs, packages, prepared};

/// The oldest Debian that the archive serves, and the newest. `scripts/setup releases` makes their roots.
const SUITES: [&str; 2] = ["bullseye", "sid"];

/// A package manager's commands. The first takes a file, and the second prints what differs from it.
struct Tools {
    kind: Kind,
    install: &'static str,
    verify: &'static str,
    remove: &'static str,
}

const APT: Tools = Tools {
    kind: Kind::Deb,
    install: "apt-get --no-install-recommends --yes install \"$0\"",
    verify: "dpkg --verify devlease",
    remove: "apt-get --yes purge devlease",
};

const RPM: Tools = Tools {
    kind: Kind::Rpm,
    install: "rpm --upgrade \"$0\"",
    verify: "rpm --verify devlease",
    remove: "rpm --erase devlease",
};

const DNF: Tools = Tools {
    install: "dnf --releasever=1 --assumeyes install \"$0\"",
    remove: "dnf --releasever=1 --assumeyes --noautoremove remove devlease",
    ..RPM
};

/// On Debian no RPM owns the shell that scriptlets need, and rpm keeps its database in the home folder.
const PREPARE_RPM: &str = r#"set -e
    mkdir -p /etc/rpm
    echo '%_dbpath /run/rpm' >/etc/rpm/macros.db
    printf '%s\n' 'Name: shell' 'Version: 1' 'Release: 1' 'Summary: sh' 'License: MIT' \
        'BuildArch: noarch' 'Provides: /bin/sh' %description %files >shell.spec
    rpmbuild --quiet -bb -D "_topdir $PWD/rpmbuild" shell.spec
    rpm --install rpmbuild/RPMS/noarch/*.rpm"#;

fn go_through_its_life(machine: &Machine, tools: &Tools) {
    let install = |folder: PathBuf| {
        let outcome = machine.sh(tools.install).arg(tools.kind.file_in(&folder)).outcome();
        outcome.ok() + &outcome.stderr
    };
    if tools.kind == Kind::Rpm {
        machine.sh(PREPARE_RPM).ok();
    }
    machine.configure(&format!("runtime = \"runc\"\n{}", machine.static_pool("cam", 1)));

    assert_mentions(&install(prepared("DEVLEASE_EARLIER_PACKAGES")), &["sudo devlease setup"]);
    assert_mentions(&machine.sh("devlease setup --yes").ok(), &["gave it back", "Ready"]);
    machine.sh("devlease configure docker --as-default").ok();
    let wrapper = Runner::new(machine, machine.installed("bin/devlease-runtime"));
    let holder = wrapper.start(&machine.idle_bundle().request("cam"));

    let upgrade = install(packages());
    assert!(!upgrade.contains("devlease setup"), "{upgrade}");
    assert_eq!(machine.sh(tools.verify).ok(), "");
    assert_eq!(machine.held_by(holder.id()), ["cam:cam0"]);
    machine.sh("grep -q devlease-runtime /etc/docker/daemon.json").ok();
    holder.delete();
    assert_the_demo_runs(machine, &machine.installed("bin"), &[]);

    machine.sh("echo >>/usr/libexec/devlease/after-install").ok();
    assert_mentions(&machine.sh(tools.verify).outcome().stdout, &["after-install"]);
    assert_mentions(&machine.sh(&format!("{} 2>&1", tools.remove)).ok(), &["restart docker"]);
    let left = "find /usr -name '*devlease*'; grep -s devlease /etc/docker/daemon.json; true";
    assert_eq!(machine.sh(left).ok(), "");
}

#[test]
#[ignore = "it needs roots of other releases: run make test-package DIST=dist"]
fn the_deb_works_on_the_oldest_and_the_newest_debian() {
    for suite in SUITES {
        go_through_its_life(&Machine::of_release(suite, Kind::Deb), &APT);
    }
}

#[test]
#[ignore = "it needs roots of other releases: run make test-package DIST=dist"]
fn the_rpm_works_with_an_old_and_a_new_rpm() {
    for suite in SUITES {
        go_through_its_life(&Machine::of_release(suite, Kind::Rpm), &RPM);
    }
}

#[test]
#[ignore = "it needs dnf: run make test-package DIST=dist"]
fn the_rpm_works_with_dnf() {
    go_through_its_life(&Machine::without_engines(Kind::Rpm), &DNF);
}
