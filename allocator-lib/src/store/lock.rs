//! The store's lock, and the line in front of it.
//!
//! Reading a long ledger whole takes a hundred times as long as reading a part. Those who do so wait in
//! a line, of which only the first waits for the lock. So a crowd of them hardly holds up the others.

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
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
        lock.wait(Patience::new(store, LIMIT))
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
        let (lock, mut patience) = (Self::open(store, &path(store))?, Patience::new(store, limit));
        // The line only saves time, so nothing fails for it.
        let Ok(line) = Self::open(store, &store.lock_file("line")) else {
            return lock.wait(patience);
        };
        let turn = limit / 10;
        while let Err(TryLockError::WouldBlock) = line.0.try_lock() {
            // The first in line may have been stopped.
            if !line.was_touched_within(turn) && lock.0.try_lock().is_ok() {
                return lock.wait(patience);
            }
            if files::lock_within(&line.0, turn).is_err() {
                patience.check()?;
            }
        }
        line.touch();
        lock.wait(patience)
    }

    fn open(store: &Store, path: &Path) -> Result<Self, StoreError> {
        let file = files::open_lock(path).or_else(|_| {
            files::make_dir(&store.root, 0o755)?;
            files::open_lock(path)
        });
        file.map(Self).map_err(StoreError::at(&store.root))
    }

    fn wait(self, mut patience: Patience<'_>) -> Result<Self, StoreError> {
        while let Err(error) = files::lock_within(&self.0, patience.left()) {
            if error.kind() != ErrorKind::TimedOut {
                return Err(StoreError::at(&path(patience.store))(error));
            }
            patience.check()?;
        }
        self.touch();
        Ok(self)
    }

    /// Tells those who wait that it has changed hands.
    fn touch(&self) {
        let _ = self.0.set_modified(SystemTime::now());
    }

    fn was_touched_within(&self, time: Duration) -> bool {
        let age = self.0.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok());
        age.is_some_and(|age| age < time)
    }
}

fn path(store: &Store) -> PathBuf {
    store.root.join("lock")
}

/// Lasts until the lock has not changed hands for a time. That shows in its own time, or the ledger's.
struct Patience<'a> {
    store: &'a Store,
    limit: Duration,
    seen: [Option<SystemTime>; 2],
    since: Instant,
}

impl<'a> Patience<'a> {
    fn new(store: &'a Store, limit: Duration) -> Self {
        let seen =
            [path(store), store.boot.join(LEDGER)].map(|it| it.metadata().ok()?.modified().ok());
        Self { store, limit, seen, since: Instant::now() }
    }

    fn left(&self) -> Duration {
        self.limit.saturating_sub(self.since.elapsed())
    }

    fn check(&mut self) -> Result<(), StoreError> {
        let now = Self::new(self.store, self.limit);
        if now.seen != self.seen {
            *self = now;
        } else if self.left().is_zero() {
            return Err(StoreError::Locked { path: path(self.store), limit: self.limit });
        }
        Ok(())
    }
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
        first.0.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let _held = Lock::take_in_line(&store).unwrap();
        let refused = Lock::take_in_line_within(&store, SHORT);
        assert!(matches!(refused, Err(StoreError::Locked { path: it, .. }) if it == path(&store)));
    }
}
