//! The packages for arm64, under qemu-user.

use test_bundles::{Host, Run, Runtime};

use crate::machine::{Kind, PROGRAMS, assert_the_demo_runs, packages};

#[test]
#[ignore = "it needs the output of make package: run make test-package DIST=dist"]
fn the_main_job_runs_on_the_arm64_programs() {
    let [deb, rpm, tarball] = Kind::ALL.map(|kind| kind.file_in(&packages().join("arm64")));
    let host = Host::on(Runtime::fenced());
    assert_eq!(host.command("dpkg-deb").arg("--field").arg(&deb).arg("Architecture").ok(), "arm64");
    let query = ["--dbpath=/run/rpm", "--query", "--queryformat=%{ARCH}", "--package"];
    assert_eq!(host.command("rpm").args(query).arg(rpm).ok(), "aarch64");
    host.shell("tar -xf \"$0\" --strip-components=1").arg(tarball).ok();

    // The wrapper looks for the hook beside itself, so the scripts take the programs' places. That
    // spares the machine a handler in binfmt_misc.
    for program in PROGRAMS {
        let real = host.path(format!("bin/{program}.arm64"));
        std::fs::rename(real.with_extension(""), &real).unwrap();
        host.script(program, &format!("exec /usr/bin/qemu-aarch64 {} \"$@\"", real.display()));
    }
    // qemu-user has no bpf(2) for the fence, and without that handler `devlease run` can't start itself again.
    assert_the_demo_runs(&host, &host.path("bin"), &["--no-users"]);
}
