//! Where the store keeps what.

use std::fs;
use std::path::{Path, PathBuf};

use super::error::StoreError;
use crate::model::{FenceMode, FenceSettings, LeaseId, PoolName, VolumeName};

/// The ending of the FIFO that wakes a waiter.
pub(super) const FIFO: &str = ".bell";
/// The ending of a lease's record.
pub(super) const RECORD: &str = ".json";
pub(super) const LEDGER: &str = "ledger.json";

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Store {
    pub(crate) root: PathBuf,
    pub(crate) boot_id: String,
    pub(super) boot: PathBuf,
    pub(super) copies: Option<Copies>,
    /// The program that gets each event.
    pub(crate) notify: Option<PathBuf>,
    /// The fence, if this process has a say in it and the host can have one.
    pub(crate) fence: Option<FenceSettings>,
}

/// Where a store's leases and marks are kept a second time, outside it.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Copies {
    /// This store's own.
    pub(super) folder: PathBuf,
    /// A link to the folder of the store that this configuration named last.
    pub(super) last_used: PathBuf,
}

impl Store {
    pub(crate) fn open(root: PathBuf) -> Result<Self, StoreError> {
        let source = Path::new("/proc/sys/kernel/random/boot_id");
        let boot_id = fs::read_to_string(source).map_err(StoreError::at(source))?.trim().to_owned();
        Ok(Self {
            boot: root.join(format!("boot-{boot_id}")),
            root,
            boot_id,
            copies: None,
            notify: None,
            fence: None,
        })
    }

    /// Keeps copies in `folder`. `config` is the file that names this store.
    pub(crate) fn with_copies(self, folder: &Path, config: &Path) -> Self {
        let name = |kind, path: &Path| {
            let bytes = path.as_os_str().as_encoded_bytes().iter().chain(self.boot_id.as_bytes());
            // FNV-1a, since the name must be the same in every release.
            let mix =
                |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
            folder.join(format!("{kind}-{:016x}", bytes.fold(0xcbf2_9ce4_8422_2325, mix)))
        };
        let copies =
            Copies { folder: name("store", &self.root), last_used: name("config", config) };
        Self { copies: Some(copies), ..self }
    }

    /// Whether the fence is to close the leased devices of `pool`.
    pub(crate) fn is_fenced(&self, pool: &PoolName) -> bool {
        self.fence.as_ref().is_some_and(|fence| fence.modes.of(pool) != FenceMode::Off)
    }

    /// What the fence is made from, besides the ledger.
    pub(super) fn fence_file(&self) -> PathBuf {
        self.boot.join("fence.json")
    }

    /// A vendor's own files.
    pub(crate) fn pool_dir(&self, pool: &PoolName) -> PathBuf {
        self.root.join("pools").join(pool.file_name())
    }

    /// What builds a pool again that has left the configuration.
    pub(crate) fn definition_file(&self, pool: &PoolName) -> PathBuf {
        self.root.join("definitions").join(pool.file_name())
    }

    pub(crate) fn volume_dir(&self, volume: &VolumeName) -> PathBuf {
        self.root.join("volumes").join(volume.as_str())
    }

    /// Whether it has been written to in this boot.
    pub(crate) fn has_begun(&self) -> bool {
        self.boot.exists()
    }

    /// A lock for slow work that must not run twice at once.
    pub(crate) fn lock_file(&self, work: &str) -> PathBuf {
        self.root.join(format!("{work}.lock"))
    }

    /// A pool's cached discovery.
    pub(crate) fn inventory_file(&self, pool: &PoolName) -> PathBuf {
        self.boot.join("pools").join(pool.file_name() + ".json")
    }

    /// The FIFO that wakes a waiter.
    pub(crate) fn fifo(&self, waiter: &LeaseId) -> PathBuf {
        self.boot.join(format!("{waiter}{FIFO}"))
    }

    /// The folder that the holder sees as /run/devlease.
    pub(crate) fn lease_dir(&self, id: &LeaseId) -> PathBuf {
        self.boot.join(id.as_str())
    }

    /// Where the holder's own files lie while they are loaded.
    pub(crate) fn copies_dir(&self, id: &LeaseId) -> PathBuf {
        self.boot.join(format!("{id}.ip"))
    }

    pub(super) fn record_file(&self, id: &LeaseId) -> PathBuf {
        self.boot.join(format!("{id}{RECORD}"))
    }

    /// The waiters that have a FIFO, whatever the ledger says.
    pub(crate) fn sleepers(&self) -> Vec<LeaseId> {
        ids_in(&self.boot, FIFO)
    }

    pub(super) fn earlier_boots(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.root).into_iter().flatten().flatten();
        let boots =
            entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("boot-"));
        boots.map(|entry| entry.path()).filter(|path| *path != self.boot).collect()
    }
}

/// The ids that have a file with this ending in `folder`.
pub(super) fn ids_in(folder: &Path, ending: &str) -> Vec<LeaseId> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|e| e.file_name().to_str()?.strip_suffix(ending)?.parse().ok()).collect()
}
