//! The second floor, which shows how much of a create is the kernel's work on its files.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tempfile::{TempDir, tempdir_in};
use test_bundles::compiled;

use crate::rig::{Rig, refresh};
use crate::timing::timed;

pub(crate) struct Least<'a>(&'a Rig);

impl<'a> Least<'a> {
    pub(crate) fn install(rig: &'a Rig) -> Self {
        rig.install("least", compiled(include_str!("least.c"), &["-O2", "-static-pie"]));
        rig.write("least-store/lock", "");
        rig.write("least-store/ledger", "");
        Self(rig)
    }

    /// The command, and the folders that it fills. `what` is `lease` or `plain`.
    pub(crate) fn command(&self, what: &str, bundle: &Path) -> (Command, [TempDir; 2]) {
        let folders =
            [self.0.path("least-store"), "/run".into()].map(|it| tempdir_in(it).expect("a folder"));
        refresh(bundle);
        let mut least = Command::new(self.0.path("least"));
        least.env_clear().arg(what).arg(self.0.path("config.toml")).arg(bundle);
        least.args(folders.iter().map(TempDir::path));
        (least, folders)
    }

    pub(crate) fn time(&self, what: &str, bundle: &Path) -> Duration {
        let (mut command, _folders) = self.command(what, bundle);
        timed(&mut command)
    }
}
