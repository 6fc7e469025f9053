//! A host on which packages can be installed.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use test_bundles::{Host, Run, Runtime, assert_mentions, program};

pub(crate) const PROGRAMS: [&str; 3] = ["devlease", "devlease-hook", "devlease-runtime"];

/// A kind of package.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Deb,
    Rpm,
    Tarball,
}

impl Kind {
    pub(crate) const ALL: [Self; 3] = [Self::Deb, Self::Rpm, Self::Tarball];

    /// The one package of this kind in `folder`.
    pub(crate) fn file_in(self, folder: &Path) -> PathBuf {
        let extension = match self {
            Self::Deb => "deb",
            Self::Rpm => "rpm",
            Self::Tarball => "gz",
        };
        let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let mut files: Vec<_> =
            files.filter(|it| it.extension() == Some(extension.as_ref())).collect();
        assert_eq!(files.len(), 1, "{self:?} in {}: {files:?}", folder.display());
        files.remove(0)
    }

    pub(crate) fn prefix(self) -> &'static str {
        if self == Self::Tarball { "/usr/local" } else { "/usr" }
    }
}

/// A [`Host`] whose `/usr` and `/var` are private too, and start without devlease.
pub(crate) struct Machine {
    host: Host,
    kind: Kind,
}

impl Machine {
    pub(crate) fn new(kind: Kind) -> Self {
        Self::on(Host::new(), kind)
    }

    /// With the package installed, on cgroup v2.
    pub(crate) fn fenced(kind: Kind) -> Self {
        let machine = Self::on(Host::on(Runtime::fenced()), kind);
        machine.install();
        machine
    }

    /// On cgroup v2, and without any engine that the tests' own machine may have.
    pub(crate) fn without_engines(kind: Kind) -> Self {
        let machine = Self::on(Host::on(Runtime::fenced()), kind);
        let hide = "rm -f /usr/{,local/}{,s}bin/{containerd,crio,docker,dockerd,kubelet,podman}";
        machine.command("bash").args(["-c", hide]).ok();
        machine
    }

    /// On cgroup v2, with the root of Debian's `suite` in place of the machine's.
    pub(crate) fn of_release(suite: &str, kind: Kind) -> Self {
        println!("with the {kind:?} on {suite}");
        let host = Host::on(Runtime::fenced());
        let pivot = r#"set -e
            layer=/run/layers/release new=$PWD/release
            mkdir -p $layer/upper $layer/work "$new"
            mount -t overlay -o "lowerdir=$0,upperdir=$layer/upper,workdir=$layer/work" layer "$new"
            for folder in /dev /proc /run /sys; do mount --rbind $folder "$new$folder"; done
            for folder in "$PWD" "$@"; do mount --mkdir --bind "$folder" "$new$folder"; done
            # From now on it is the root of every process of this host.
            cd "$new" && mkdir machine && pivot_root . machine && busybox umount -l /machine"#;
        let root = prepared("DEVLEASE_CACHE").join(format!("root-{suite}/root"));
        let programs = program("devlease").with_file_name("");
        let shared = [in_checkout(""), programs, packages(), prepared("DEVLEASE_EARLIER_PACKAGES")];
        host.shell(pivot).arg(root).args(shared.map(|it| it.canonicalize().unwrap())).ok();
        host.install_config();
        Self { host, kind }
    }

    pub(crate) fn on(host: Host, kind: Kind) -> Self {
        println!("with the {kind:?}");
        let overlay = r#"set -e
            for folder in /usr /var/cache /var/log; do
                layer=/run/layers$folder
                mkdir -p $layer/upper $layer/work
                mount -t overlay -o lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work layer $folder
            done
            rm -rf /var/lib/devlease /usr/bin/devlease* /usr/local/bin/devlease*
            # Images for containers often tell dpkg to drop man pages. Indexing them is slow.
            rm -f /etc/dpkg/dpkg.cfg.d/* /var/lib/man-db/auto-update"#;
        host.shell(overlay).ok();
        host.install_config();
        Self { host, kind }
    }

    pub(crate) fn with(kind: Kind) -> Self {
        let machine = Self::new(kind);
        machine.install();
        machine
    }

    /// Installs the package, also over itself. That runs the same scripts as an upgrade.
    pub(crate) fn install(&self) -> String {
        let script = match self.kind {
            Kind::Deb => "dpkg --install \"$0\"",
            // This host's rpm doesn't know that there is a /bin/sh.
            Kind::Rpm => "rpm --dbpath /run/rpm --nodeps --reinstall \"$0\"",
            Kind::Tarball => "tar -xf \"$0\" && devlease-*/install && rm -r devlease-*",
        };
        self.sh(script).arg(self.kind.file_in(&packages())).ok()
    }

    pub(crate) fn remove(&self) -> Command {
        self.sh(match self.kind {
            Kind::Deb => "dpkg --remove devlease",
            Kind::Rpm => "rpm --dbpath /run/rpm --erase devlease",
            Kind::Tarball => "/usr/local/libexec/devlease/uninstall",
        })
    }

    /// An installed file, such as `bin/devlease`.
    pub(crate) fn installed(&self, file: &str) -> PathBuf {
        Path::new(self.kind.prefix()).join(file)
    }

    /// Runs `script` as an operator would: without the checkout's programs or a named config.
    pub(crate) fn sh(&self, script: &str) -> Command {
        let mut command = self.host.shell(script);
        command.env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        command.env_remove("DEVLEASE_CONFIG");
        command
    }
}

impl Deref for Machine {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// Runs `scripts/demo`, which checks each of its steps, on the programs in `folder`.
pub(crate) fn assert_the_demo_runs(host: &Host, folder: &Path, args: &[&str]) {
    let mut demo = host.command(in_checkout("scripts/demo"));
    demo.args(args).env("DEVLEASE_BIN_DIR", folder).env("TMPDIR", host.path(""));
    assert_mentions(&demo.ok(), &["holds: the vadd design", "Done."]);
}

pub(crate) fn in_checkout(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file)
}

pub(crate) fn packages() -> PathBuf {
    prepared("DEVLEASE_PACKAGES")
}

/// A folder that `scripts/test-package` has filled.
pub(crate) fn prepared(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("no {variable}: run make test-package")).into()
}
