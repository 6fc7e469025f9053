//! Finds the built programs, and what `scripts/setup test` installed.

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Which releases of the runtimes and engines a test runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    /// Debian 12's: runc 1.1, crun 1.8, containerd 1.6, Docker 20.10 and Podman 4.
    Old,
    /// containerd 2, Docker 28 and Podman 5, with runc 1.4 and crun 1.27, or later. Programs in
    /// `$DEVLEASE_ENGINES` take their place.
    New,
    /// The newest runc, crun and Podman that Debian has. That Podman needs cgroup v2.
    Newest,
}

impl Generation {
    /// The generations of engines that are installed, and run on any cgroup layout.
    pub fn all() -> Vec<Self> {
        let both = [Self::Old, Self::New];
        both.into_iter().filter(|it| it.is_installed()).collect()
    }

    /// Whether this generation is installed, with a [`skip`] if it isn't.
    pub fn is_installed(self) -> bool {
        let missing = self.folders().into_iter().find(|folder| !folder.is_dir());
        if let Some(folder) = &missing {
            skip(&format!("{} is missing", folder.display()));
        }
        missing.is_none()
    }

    /// This generation's `name`, such as `containerd`, or else the machine's.
    pub fn tool(self, name: &str) -> PathBuf {
        find(name, self.search_path())
            .unwrap_or_else(|| panic!("{name} is missing: run scripts/setup test"))
    }

    pub(crate) fn search_path(self) -> Vec<PathBuf> {
        [self.folders(), machine_path()].concat()
    }

    fn folders(self) -> Vec<PathBuf> {
        match self {
            Self::Old => vec![cached("debian-old")],
            Self::New => {
                let own = env::var_os("DEVLEASE_ENGINES").map(PathBuf::from);
                own.into_iter().chain([cached("debian-new"), cached("conda-new")]).collect()
            }
            Self::Newest => [vec![cached("debian-newest")], Self::New.folders()].concat(),
        }
    }
}

/// Leaves a test out for want of a prerequisite: fails when `CI` is set, and elsewhere says so.
pub fn skip(reason: &str) {
    let in_ci = env::var_os("CI").is_some_and(|value| !value.is_empty());
    assert!(!in_ci, "{reason}: run scripts/setup test");
    announce_skip(reason);
}

/// A program such as `promtool`, `xclbinutil` or `docker-compose`, or `None` after a [`skip`].
pub fn tool(name: &str) -> Option<PathBuf> {
    let unpacked = [
        "debian-tools",
        "debian-fpga",
        "debian-slurm",
        "debian-sysfs",
        "conda-rocm",
        "debian-registry",
        "conda-registry",
        "conda-apptainer",
        "conda-new",
        "conda-kubernetes",
    ]
    .map(cached)
    .to_vec();
    let found = find(name, [unpacked, machine_path()].concat());
    if found.is_none() {
        skip(&format!("{name} is missing"));
    }
    found
}

/// A program in `PATH` that no package has, such as `fpgaconf`. Without it this says aloud that the
/// test is skipped, even in CI.
pub fn from_source(name: &str) -> Option<PathBuf> {
    let found = find(name, machine_path());
    if found.is_none() {
        announce_skip(&format!("{name} is not in PATH"));
    }
    found
}

/// A file under `$DEVLEASE_CORPUS`. The corpus isn't part of the project, so where that is unset
/// this says aloud that the test is skipped, even in CI.
pub fn corpus(file: &str) -> Option<PathBuf> {
    let Some(folder) = env::var_os("DEVLEASE_CORPUS") else {
        announce_skip("DEVLEASE_CORPUS is not set");
        return None;
    };
    let path = Path::new(&folder).join(file);
    assert!(path.exists(), "the corpus lacks {}", path.display());
    Some(path)
}

/// The folder of the last release's programs. They are built from the project's history, so in a
/// copy without that, this says aloud that the test is skipped.
pub fn last_release() -> Option<PathBuf> {
    let folder = Some(cached("last-release")).filter(|folder| folder.is_dir());
    if folder.is_none() {
        announce_skip("the last release has not been built");
    }
    folder
}

/// One of the built programs, from `$DEVLEASE_BIN_DIR` or else the test's own target folder.
pub fn program(name: &str) -> PathBuf {
    let path = program_folder().join(name);
    assert!(path.is_file(), "{} is missing: run cargo build", path.display());
    path
}

pub(crate) fn program_folder() -> PathBuf {
    if let Some(folder) = env::var_os("DEVLEASE_BIN_DIR") {
        return folder.into();
    }
    let test = env::current_exe().expect("the test's own path");
    test.ancestors().nth(2).expect("a test in target/PROFILE/deps").into()
}

/// Says aloud that a test is left out for want of what `scripts/setup` can't install.
pub fn announce_skip(reason: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    // The test runner would swallow `eprintln!`.
    writeln!(io::stderr(), "SKIPPED in {test}: {reason}").expect("stderr");
}

/// The programs that `scripts/lib.sh` put in its cache under `name`.
fn cached(name: &str) -> PathBuf {
    let cache = env::var_os("DEVLEASE_CACHE").map_or_else(
        || env::home_dir().expect("a home folder").join(".cache/devlease"),
        PathBuf::from,
    );
    cache.join(name).join("bin")
}

fn machine_path() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect()
}

fn find(name: &str, folders: Vec<PathBuf>) -> Option<PathBuf> {
    folders.into_iter().map(|folder| folder.join(name)).find(|path| path.is_file())
}
