//! Every place on the host in which devlease may be registered, so that one command can undo it all.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use allocator_lib::files::make_dir;
use anyhow::{Context, Result};
use clap::ValueEnum;

use super::text_file::entries_of;
use super::{Engine, Plan, cdi};

/// Holds a link to each place that isn't a default one, named after its engine. It isn't under
/// `state_dir`, because removal has to work without a configuration.
pub const RECORDS: &str = "/var/lib/devlease/registered";

const CDI: &str = "cdi";

/// An engine's configuration, or a folder of CDI specs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Place {
    /// Whose configuration it is, or `None` for CDI.
    pub engine: Option<Engine>,
    /// The file or folder, as an absolute path.
    pub path: PathBuf,
}

impl Place {
    pub(crate) fn new(engine: Option<Engine>, path: &Path) -> Result<Self> {
        Ok(Self { engine, path: std::path::absolute(path)? })
    }

    /// The default places, then those in `records`, which is [`RECORDS`] on a real host.
    pub fn all(records: &Path) -> Result<Vec<Self>> {
        Ok(Self::defaults().chain(recorded(records)?.into_iter().map(|(_, place)| place)).collect())
    }

    /// How `devlease configure` is told of this place.
    pub(crate) fn command(&self) -> Result<String> {
        let engine = self.engine.context("CDI specs belong to no engine")?;
        let mut command = format!("devlease configure {engine}");
        if self.path != engine.default_path() {
            command += &format!(" --path {}", shlex::try_quote(&self.path.to_string_lossy())?);
        }
        Ok(command)
    }

    /// The changes that take devlease out of this place.
    pub(crate) fn removal(&self) -> Result<Plan> {
        match self.engine {
            Some(engine) => engine.remove(&self.path),
            None => cdi::removal(&self.path),
        }
    }

    /// Makes [`Self::all`] list this place. A bundle is its owner's, not the host's, and is left out.
    pub(crate) fn remember(&self, records: &Path) -> Result<()> {
        if self.engine == Some(Engine::Runc) || Self::all(records)?.contains(self) {
            return Ok(());
        }
        let cannot = || format!("cannot note {} in {}", self.path.display(), records.display());
        make_dir(records, 0o755).with_context(cannot)?;
        let name = self.engine.map_or(CDI.into(), |engine| engine.to_string()) + ".";
        let mut link = tempfile::Builder::new();
        link.prefix(&name).disable_cleanup(true);
        link.make_in(records, |link| symlink(&self.path, link)).map(drop).with_context(cannot)
    }

    /// Undoes [`Self::remember`].
    pub(crate) fn forget(&self, records: &Path) -> Result<()> {
        for (link, _) in recorded(records)?.iter().filter(|(_, place)| place == self) {
            fs::remove_file(link).with_context(|| format!("cannot remove {}", link.display()))?;
        }
        // This fails until the last record has gone.
        let _ = fs::remove_dir(records);
        Ok(())
    }

    fn defaults() -> impl Iterator<Item = Self> {
        let engines = Engine::OF_THE_HOST.map(|engine| (Some(engine), engine.default_path()));
        let places = engines.into_iter().chain([(None, cdi::DEFAULT_DIR.as_ref())]);
        places.map(|(engine, path)| Self { engine, path: path.to_owned() })
    }
}

/// Each link in `records`, with the place that it stands for.
fn recorded(records: &Path) -> Result<Vec<(PathBuf, Place)>> {
    let place = |link: &Path| {
        let engine = match link.file_stem().and_then(OsStr::to_str)? {
            CDI => None,
            name => Some(Engine::from_str(name, false).ok()?),
        };
        Some(Place { engine, path: link.read_link().ok()? })
    };
    let links = entries_of(records)?.into_iter();
    Ok(links.filter_map(|link| place(&link).map(|place| (link, place))).collect())
}
