//! The store's lock, and the line in front of it.
//!
//! Reading a long ledger whole takes a hundred times as long as reading a part. Those who do so wait in
//! a line, of which only the first waits for the lock. So a crowd of them hardly holds up the others.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::error::StoreError;
use super::folders::{LEDGER, Store};
use crate::host::files;

/// Nobody holds the lock for more than a few writes, so one who has it for this long is stuck.
const LIMIT: Duration = Duration::from_secs(10);

pub(super) struct Lock(File);

/// Closing isn't enough: a child that another thread has just forked shares the descriptor.
impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Lock {
    /// Waits for as long as the lock keeps changing hands.
    pub(super) fn take(store: &Store) -> Result<Self, StoreError> {
        let lock = Self::open(store, &path(store))?;
        if lock.0.try_lock().is_ok() {
            return Ok(lock);
        }
        lock.wait(store, Patience::with_lock(store, LIMIT))
    }

    /// The same, from the end of the line.
    pub(super) fn take_in_line(store: &Store) -> Result<Self, StoreError> {
        Self::take_in_line_within(store, LIMIT)
    }

    /// The lock, if it can be had at once.
    pub(super) fn try_take(store: &Store) -> Option<Self> {
        let file = files::open_lock(&path(store)).ok()?;
        files::lock_within(file, Duration::from_millis(100)).ok().map(Self)
    }

    fn take_in_line_within(store: &Store, limit: Duration) -> Result<Self, StoreError> {
        let (lock, line_path) = (Self::open(store, &path(store))?, store.lock_file("line"));
        let patience = Patience::with_lock(store, limit);
        // The line only saves time, so nothing fails for it.
        let line = Self::open(store, &line_path).ok();
        let line = line.filter(|line| Patience::new(vec![line_path], limit).wait(&line.0).is_ok());
        let lock = lock.wait(store, patience)?;
        line.inspect(Self::touch);
        Ok(lock)
    }

    fn open(store: &Store, path: &Path) -> Result<Self, StoreError> {
        let file = files::open_lock(path).or_else(|_| {
            files::make_dir(&store.root, 0o755)?;
            files::open_lock(path)
        });
        file.map(Self).map_err(StoreError::at(&store.root))
    }

    fn wait(self, store: &Store, patience: Patience) -> Result<Self, StoreError> {
        let limit = patience.limit;
        patience.wait(&self.0).map_err(|error| match error.kind() {
            ErrorKind::TimedOut => StoreError::Locked { path: path(store), limit },
            _ => StoreError::at(&path(store))(error),
        })?;
        self.touch();
        Ok(self)
    }

    /// Tells those who wait that it has changed hands.
    fn touch(&self) {
        let _ = self.0.set_modified(SystemTime::now());
    }
}

fn path(store: &Store) -> PathBuf {
    store.root.join("lock")
}

/// Lasts until none of some files has changed for a time.
struct Patience {
    signs: Vec<PathBuf>,
    limit: Duration,
    seen: Vec<Option<SystemTime>>,
    since: Instant,
}

impl Patience {
    fn new(signs: Vec<PathBuf>, limit: Duration) -> Self {
        Self { seen: times_of(&signs), signs, limit, since: Instant::now() }
    }

    fn with_lock(store: &Store, limit: Duration) -> Self {
        Self::new(vec![path(store), store.boot.join(LEDGER)], limit)
    }

    /// Even if all of it was spent in the line, there is time for another's turn to end.
    fn wait(mut self, file: &File) -> io::Result<()> {
        loop {
            let left = self.limit.saturating_sub(self.since.elapsed()).max(self.limit / 10);
            match files::lock_within(file, left) {
                Err(error)
                    if error.kind() == ErrorKind::TimedOut
                        && times_of(&self.signs) != self.seen =>
                {
                    self = Self::new(self.signs, self.limit);
                }
                outcome => return outcome.map(drop),
            }
        }
    }
}

fn times_of(files: &[PathBuf]) -> Vec<Option<SystemTime>> {
    files.iter().map(|file| file.metadata().ok()?.modified().ok()).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::{fs, thread};

    use super::*;

    const SHORT: Duration = Duration::from_millis(50);

    fn waiting_for(file: &Path) -> usize {
        let inode = format!(":{} ", file.metadata().map_or(0, |it| it.ino()));
        let ours = format!(" {} ", std::process::id());
        let is_meant =
            |line: &&str| ["->", &inode, &ours].into_iter().all(|part| line.contains(part));
        fs::read_to_string("/proc/locks").unwrap().lines().filter(is_meant).count()
    }

    #[test]
    fn only_the_first_in_line_waits_for_the_lock() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path().into()).unwrap();
        let counts = || [path(&store), store.lock_file("line")].map(|it| waiting_for(&it));
        thread::scope(|scope| {
            let _held = Lock::take(&store).unwrap();
            for _ in 0..5 {
                scope.spawn(|| Lock::take_in_line(&store).map(drop).unwrap());
            }
            let began = Instant::now();
            while counts() != [1, 4] {
                assert!(
                    began.elapsed() < LIMIT / 2,
                    "{:?} wait for the lock and in line",
                    counts()
                );
                thread::sleep(Duration::from_millis(1));
            }
        });
    }

    #[test]
    fn a_line_that_is_stuck_is_passed_and_a_lock_that_is_stuck_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path().into()).unwrap();
        let first = Lock::open(&store, &store.lock_file("line")).unwrap();
        first.0.lock().unwrap();
        let _held = Lock::take_in_line_within(&store, SHORT).unwrap();
        let refused = Lock::take_in_line_within(&store, SHORT);
        assert!(matches!(refused, Err(StoreError::Locked { path: it, .. }) if it == path(&store)));
    }
}
