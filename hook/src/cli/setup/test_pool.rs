//! The pool that test containers lease from. It is in the host's own configuration and store, so that
//! they go the way of any other container, and its card is simulated, so that no real one is touched.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use allocator_lib::{Allocator, files};
use anyhow::{Context as _, Result, ensure};
use devlease_config::Config;

use crate::cli::Context;
use crate::cli::init::MainFile;

/// The name of the pool, and of all that a test makes in an engine.
pub(super) const NAME: &str = "devlease-setup-test";

/// As every run uses the same names, each clears up after one that was killed.
const SCRATCH: &str = "/run/devlease.setup";

/// How the pool's file begins, by which it is told from one of the operator's.
const HEADING: &str = "# For the test of `devlease setup`. If this is left over, run that again.\n";

/// While it exists, the host has the pool.
pub(super) struct TestPool {
    pub(super) config: Config,
    pub(super) allocator: Allocator,
    _drop_in: DropIn,
}

/// The pool's file, and the folders that go with it.
struct DropIn {
    path: PathBuf,
    made: Vec<PathBuf>,
    _lock: File,
}

impl TestPool {
    pub(super) fn add(context: &Context) -> Result<Self> {
        let path = MainFile::of(context)?.0.with_file_name(format!("conf.d/{NAME}.toml"));
        let drop_in = DropIn::write(&path).with_context(|| {
            format!("cannot add the test's pool as {}, so nothing was tested", path.display())
        })?;
        let config = Config::load(context.config_path())?;
        Ok(Self { allocator: crate::oci::allocator(&config)?, config, _drop_in: drop_in })
    }

    /// A folder of root's for the test's files.
    pub(super) fn scratch(&self) -> &Path {
        SCRATCH.as_ref()
    }

    pub(super) fn is_leased(&self) -> Result<bool> {
        let leases = self.allocator.leases()?;
        Ok(leases.iter().flat_map(|lease| &lease.devices).any(|it| it.pool.as_str() == NAME))
    }

    /// Takes the pool away, and says if its card could not be. Dropping it does the same in silence.
    pub(super) fn remove(self, context: &Context) -> Result<()> {
        self.discard_card().with_context(|| {
            format!("cannot clear up after the test. Run this again to remove {NAME}'s loop device")
        })?;
        drop(self);
        // With fence = "all", the card's numbers would stay closed, whichever loop device gets them next.
        Ok(crate::oci::allocator(&Config::load(context.config_path())?)?.tidy()?)
    }

    fn discard_card(&self) -> Result<()> {
        let folder = self.config.state_dir.join("pools").join(NAME);
        if let Some(pool) = self.allocator.pool(&NAME.parse()?).filter(|_| folder.exists()) {
            self.allocator.reclaim()?;
            self.allocator.cleanup(pool)?;
            fs::remove_dir_all(folder)?;
            let _ = fs::remove_file(self.config.state_dir.join("definitions").join(NAME));
        }
        Ok(())
    }
}

impl Drop for TestPool {
    fn drop(&mut self) {
        let _ = self.discard_card();
    }
}

impl DropIn {
    fn write(path: &Path) -> Result<Self> {
        let is_ours = || fs::read(path).is_ok_and(|text| text.starts_with(HEADING.as_bytes()));
        ensure!(!path.exists() || is_ours(), "another file has that name. Rename it");
        files::make_dir(SCRATCH.as_ref(), 0o700)?;
        let lock = File::open(SCRATCH)?;
        ensure!(lock.try_lock().is_ok(), "another devlease setup is testing");
        let folder = path.parent().context("it is in no folder")?;
        let made = folder.ancestors().take_while(|it| !it.exists()).map(PathBuf::from).collect();
        let drop_in = Self { path: path.to_owned(), made, _lock: lock };
        let text = format!(
            "{HEADING}[pools.{NAME}]\nvendor = \"simulated\"\ncount = 1\nprogram_time = \"0s\"\nusers = [\"root\"]\n"
        );
        files::make_dir(folder, 0o755)?;
        files::replace(path, text.as_bytes(), 0o644, File::sync_all)?;
        Ok(drop_in)
    }
}

impl Drop for DropIn {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        self.made.iter().for_each(|folder| drop(fs::remove_dir(folder)));
        let _ = fs::remove_dir_all(SCRATCH);
    }
}
