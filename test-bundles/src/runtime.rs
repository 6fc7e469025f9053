//! The low-level runtimes and cgroup layouts that tests run on.

use std::path::{Path, PathBuf};

use crate::Generation;

/// What a host has under `/sys/fs/cgroup`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cgroups {
    /// The v1 hierarchies alone.
    V1,
    /// The v2 hierarchy alone. On a machine that runs v1, it has no controllers.
    V2,
    /// The v1 hierarchies, with v2 in `unified`. Only a machine that runs v1 has it.
    Hybrid,
}

impl Cgroups {
    fn of_machine() -> Self {
        if Path::new("/sys/fs/cgroup/devices").is_dir() { Self::V1 } else { Self::V2 }
    }
}

/// A low-level runtime on a cgroup layout. The default is the old runc on the machine's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Runtime {
    /// `runc` or `crun`.
    pub name: &'static str,
    /// Its release.
    pub generation: Generation,
    /// The layout that it finds.
    pub cgroups: Cgroups,
}

impl Runtime {
    /// Every combination that this machine can run.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        let both = [Generation::Old, Generation::Newest];
        for generation in both.into_iter().filter(|it| it.is_installed()) {
            let runc = Self { generation, ..Self::default() };
            all.extend([runc, Self { name: "crun", ..runc }]);
            // crun is left out, because it refuses a v2 hierarchy that has no controllers.
            if runc.cgroups == Cgroups::V1 {
                all.push(Self { cgroups: Cgroups::V2, ..runc });
            }
        }
        all
    }

    /// The old runc and the old crun, for behaviour that depends on neither release nor layout.
    pub fn runc_and_crun() -> [Self; 2] {
        [Self::default(), Self { name: "crun", ..Self::default() }]
    }

    /// The default runtime on cgroup v2, where the fence holds.
    pub fn fenced() -> Self {
        Self { cgroups: Cgroups::V2, ..Self::default() }
    }

    /// The runtime's program.
    pub fn path(self) -> PathBuf {
        self.generation.tool(self.name)
    }
}

impl Default for Runtime {
    fn default() -> Self {
        // Docker 29 gives containers a time namespace, which the old runc doesn't know.
        let has_own_engines = std::env::var_os("DEVLEASE_ENGINES").is_some();
        let generation = if has_own_engines { Generation::New } else { Generation::Old };
        Self { name: "runc", generation, cgroups: Cgroups::of_machine() }
    }
}
