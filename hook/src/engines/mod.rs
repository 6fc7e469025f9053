//! Registering devlease with container engines.
//!
//! Each engine's module turns the files as they are into a [`Plan`], and writes nothing itself.

pub mod cdi;
mod conmon;
mod containerd;
mod crio;
mod dependents;
mod docker;
mod dockerd;
mod drop_in;
mod json;
pub mod nri;
mod places;
mod plan;
mod podman;
mod programs;
mod rootless_docker;
mod runc;
#[cfg(test)]
mod tests;
mod text_file;
mod toml;

use std::fmt;
use std::path::{Path, PathBuf};

use allocator_lib::host::tool;
use anyhow::{Result, ensure};

pub(crate) use dependents::dependents;
pub(crate) use dockerd::Dockerd;
pub use places::{Place, RECORDS};
pub(crate) use plan::Plan;
pub(crate) use programs::Programs;

/// What the engines call the wrapper.
const NAME: &str = "devlease";

/// Something that starts containers, and that devlease can be registered with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Engine {
    /// Docker's daemon.json
    Docker,
    /// containerd's config.toml, for Kubernetes and other users of its CRI plugin
    Containerd,
    /// A drop-in for CRI-O
    #[value(alias = "cri-o")]
    Crio,
    /// A drop-in for Podman
    Podman,
    /// One bundle's config.json, for runc or crun
    #[value(alias = "crun")]
    Runc,
}

/// How an engine reaches devlease.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Way {
    /// Through the wrapper, for containers that name it.
    Wrapper,
    /// Through the wrapper, for every container.
    DefaultWrapper,
    /// Through hooks, for every container.
    Hooks,
    /// Through the NRI plugin, for every container.
    Plugin,
}

/// One mention of devlease in an engine's configuration.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Registration {
    /// How the engine reaches devlease.
    pub way: Way,
    /// The file that says so.
    pub file: PathBuf,
    /// The program that the engine runs. It may no longer exist.
    pub program: PathBuf,
    /// What the engine takes for a runtime: the wrapper, or a launcher in front of it.
    pub entry: Option<PathBuf>,
}

impl Engine {
    /// The engines that have one configuration for the whole host.
    pub const OF_THE_HOST: [Self; 4] = [Self::Docker, Self::Containerd, Self::Crio, Self::Podman];

    /// What the command line calls it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::Containerd => "containerd",
            Self::Crio => "crio",
            Self::Podman => "podman",
            Self::Runc => "runc",
        }
    }

    /// Whether the host has it. `docker` is only a client, and may be Podman under that name.
    pub(crate) fn is_installed(self) -> bool {
        tool::find(if self == Self::Docker { "dockerd" } else { self.name() }).is_some()
    }

    /// The folder in which the engine's configuration usually is.
    pub fn default_path(self) -> &'static Path {
        Path::new(match self {
            Self::Docker => "/etc/docker",
            Self::Containerd => "/etc/containerd",
            Self::Crio => "/etc/crio",
            Self::Podman => "/etc/containers",
            Self::Runc => ".",
        })
    }

    /// The same for whoever runs this program, who may have a Docker of their own.
    pub(crate) fn callers_path(self) -> PathBuf {
        let own = (self == Self::Docker).then(rootless_docker::config_folder).flatten();
        own.unwrap_or_else(|| self.default_path().into())
    }

    /// How devlease is registered in the file or folder `path`, such as [`Self::default_path`].
    /// It only reads files, and finds nothing where the engine isn't installed.
    pub fn registrations(self, path: &Path) -> Result<Vec<Registration>> {
        let path = &std::path::absolute(path)?;
        match self {
            Self::Docker => docker::registrations(path),
            Self::Containerd => containerd::registrations(path),
            Self::Crio => crio::registrations(path),
            Self::Podman => podman::registrations(path),
            Self::Runc => runc::registrations(path),
        }
    }

    /// Its default runtime, if that does more than the wrapper would in its place, as a sandbox or
    /// NVIDIA's does.
    pub(crate) fn special_default(self, path: &Path) -> Result<Option<String>> {
        let name = match self {
            Self::Docker => docker::default_runtime(&docker::read(path)?).map(String::from),
            Self::Containerd => Some(containerd::default_program(path)?),
            Self::Crio => crio::read(path)?.default_runtime(),
            Self::Podman => podman::read(path)?.default_runtime(),
            Self::Runc => None,
        };
        let is_plain = |name: &str| {
            let last = name.rsplit('/').next().unwrap_or(name);
            ["", "runc", "crun", containerd::RUNC_SHIM].contains(&last) || last.starts_with(NAME)
        };
        Ok(name.filter(|name| !is_plain(name)))
    }

    /// Where it listens, if it is one of those that run pods.
    pub(crate) fn cri_socket(self, path: &Path) -> Result<Option<PathBuf>> {
        Ok(match self {
            Self::Containerd => Some(containerd::socket(path)?),
            Self::Crio => Some(crio::socket(&crio::read(path)?)),
            Self::Docker | Self::Podman | Self::Runc => None,
        })
    }

    /// The changes that add `way`. Ways that are already there stay.
    pub(crate) fn register(self, path: &Path, way: Way, programs: &Programs) -> Result<Plan> {
        let path = &std::path::absolute(path)?;
        ensure!(
            way != Way::Plugin || [Self::Containerd, Self::Crio].contains(&self),
            "only containerd and CRI-O take the NRI plugin. For {self}, leave --nri out"
        );
        let plan = match self {
            Self::Docker => docker::register(path, way, programs),
            Self::Containerd => containerd::register(path, way, programs),
            Self::Crio => crio::register(path, way, programs),
            Self::Podman => podman::register(path, way, programs),
            Self::Runc => runc::register(path, way, programs),
        };
        Ok(plan?.or_restart(self.restart()))
    }

    /// The changes that take every way out.
    pub(crate) fn remove(self, path: &Path) -> Result<Plan> {
        let path = &std::path::absolute(path)?;
        let plan = match self {
            Self::Docker => docker::remove(path),
            Self::Containerd => containerd::remove(path),
            Self::Crio => crio::remove(path),
            Self::Podman => podman::remove(path),
            Self::Runc => runc::remove(path),
        };
        Ok(plan?.or_restart(self.restart()))
    }

    /// What makes a change take effect.
    fn restart(self) -> &'static str {
        match self {
            Self::Docker => "Reload Docker, which stops no container: systemctl reload docker",
            Self::Containerd => "Restart containerd: systemctl restart containerd",
            Self::Crio => "Restart CRI-O: systemctl restart crio",
            Self::Podman => {
                "The podman command needs no restart. For its API service: systemctl try-restart podman"
            }
            Self::Runc => "Nothing needs a restart: the bundle's next container is affected.",
        }
    }
}

impl Registration {
    /// The wrapper that `file` names as `program`, which may be a launcher.
    fn wrapper(file: &Path, program: &str, is_default: bool) -> Self {
        let way = if is_default { Way::DefaultWrapper } else { Way::Wrapper };
        let (entry, program) = (Some(program.into()), programs::behind_launcher(program.as_ref()));
        Self { way, file: file.to_owned(), program, entry }
    }

    fn hooks(file: &Path, program: &str) -> Self {
        Self { way: Way::Hooks, file: file.to_owned(), program: program.into(), entry: None }
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Wrapper => "a runtime",
            Self::DefaultWrapper => "the default runtime",
            Self::Hooks => "hooks",
            Self::Plugin => "an NRI plugin",
        })
    }
}

/// Whether `path` is a folder or, where nothing exists yet, is named like one.
fn is_folder(path: &Path) -> bool {
    path.metadata().map_or(path.extension().is_none(), |found| found.is_dir())
}

/// The file `name` in `path` if that is a folder, and otherwise `path` itself.
fn file_at(path: &Path, name: &str) -> PathBuf {
    if is_folder(path) { path.join(name) } else { path.to_owned() }
}
