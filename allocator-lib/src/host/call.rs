//! One call to a vendor: its time limit, its folder and its lock.

use std::fmt::Debug;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::files;
use super::progress::Progress;
use crate::model::PoolName;

/// The circumstances of one call to a vendor.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Call {
    /// The pool that the vendor serves.
    pub pool: PoolName,
    /// A folder for the pool's own files. It may not exist yet.
    pub dir: PathBuf,
    /// The call's time limit.
    pub limit: Duration,
    /// When that runs out. A tool that still runs then must be killed.
    pub deadline: Instant,
    /// The vendor's own facts of the latest discovery, or null during one.
    pub facts: Arc<Value>,
    /// A locked file that is held while a tool runs. Should devlease be killed, the devices stay taken until
    /// the last such tool has ended.
    pub lock: Option<Arc<File>>,
    /// Whether it is only for a look, as `status` takes. A discovery must then set nothing up. For
    /// `usage` it means that none of the devices is leased, so that costly figures can be left out.
    pub looking: bool,
    /// Is told what its tools print, while they run.
    pub progress: Option<Progress>,
    pub(crate) unwanted: Option<Arc<dyn DeviceIds>>,
}

/// Some devices of one pool.
pub(crate) trait DeviceIds: Debug + Send + Sync {
    fn has(&self, id: &str) -> bool;
}

impl Call {
    /// A call that starts now.
    pub fn new(pool: PoolName, dir: PathBuf, limit: Duration) -> Self {
        Self {
            pool,
            dir,
            limit,
            deadline: Instant::now() + limit,
            facts: Arc::default(),
            lock: None,
            looking: false,
            progress: None,
            unwanted: None,
        }
    }

    /// Whether a discovery must find the device with this id. It may save itself the work on others.
    pub fn is_wanted(&self, id: &str) -> bool {
        self.unwanted.as_ref().is_none_or(|unwanted| !unwanted.has(id))
    }

    /// Makes [`dir`](Self::dir). An earlier release left it, its parent and its files to the umask,
    /// so others lose any right to write to them.
    pub fn make_dir(&self) -> io::Result<()> {
        files::make_dir(&self.dir, 0o755)?;
        let mode = |found: &fs::Metadata| found.permissions().mode();
        let protect = |path: PathBuf| match path.symlink_metadata() {
            Ok(found) if !found.is_symlink() && mode(&found) & 0o022 != 0 => {
                fs::set_permissions(path, Permissions::from_mode(mode(&found) & !0o022))
            }
            _ => Ok(()),
        };
        self.dir.ancestors().take(2).map(PathBuf::from).try_for_each(protect)?;
        fs::read_dir(&self.dir)?.try_for_each(|entry| protect(entry?.path()))
    }
}
