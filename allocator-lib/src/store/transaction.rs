//! Reading the store, and changing it under its lock.

use std::{fs, io};

use super::access::Belongings;
use super::error::StoreError;
use super::folders::{LEDGER, Store};
use super::ledger::{Focus, Glance, Unread};
use super::lock::Lock;
use super::{bookings, copies, fence, format_1, history, ledger, marks, records};
use crate::host::{crash_point, files};
use crate::model::State;

/// The state, under the lock. Changes are lost unless they are saved.
pub(crate) struct Transaction<'a> {
    store: &'a Store,
    pub(crate) state: State,
    /// What the state lacks of the ledger, if only a part was asked for.
    unread: Option<Unread>,
    /// Those of the ledger as it is on disk.
    belongings: Belongings,
    _lock: Lock,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(store: &'a Store, state: State, lock: Lock) -> Self {
        let belongings = Belongings::of(&state.ledger.leases);
        Self { store, belongings, state, unread: None, _lock: lock }
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.unread.is_none()
    }

    pub(crate) fn unlock(self) -> State {
        self.state
    }

    /// Also brings the host in step with it.
    pub(crate) fn save_ledger(&mut self) -> Result<(), StoreError> {
        self.save_ledger_alone()?;
        crash_point("fence-behind-ledger");
        self.reconcile();
        Ok(())
    }

    /// For a change that the fence doesn't go by.
    pub(crate) fn save_ledger_alone(&mut self) -> Result<(), StoreError> {
        let ledger = &mut self.state.ledger;
        if let Some(unread) =
            self.unread.as_ref().filter(|_| self.belongings.exceed(&ledger.leases))
        {
            let path = self.store.boot.join(LEDGER);
            let damaged =
                |error: io::Error| StoreError::Damaged { path, problem: error.to_string() };
            unread.add_to(ledger).map_err(damaged)?;
            self.unread = None;
        }
        self.belongings.reduce_to(ledger);
        ledger::write(self.store, ledger, self.unread.as_ref())
    }

    /// Without a fence, leases work all the same.
    pub(crate) fn reconcile(&self) {
        let unread = Vec::from_iter(self.unread.iter().flat_map(Unread::held));
        if let Err(error) = fence::reconcile(self.store, &self.state.ledger.leases, &unread) {
            log::warn!(
                "the fence is out of step with the leases: {error:#}. Run `devlease doctor`"
            );
        }
    }

    pub(crate) fn save_marks(&mut self) -> Result<(), StoreError> {
        marks::write(self.store, &mut self.state.marks)
    }

    /// Writes out a store that is new in this boot, new to its configuration or just migrated.
    fn establish(&mut self) -> Result<(), StoreError> {
        let store = self.store;
        files::make_dir(&store.boot, 0o755).map_err(StoreError::at(&store.boot))?;
        if self.state.ledger.version == 1 {
            format_1::recall_users(
                &mut self.state.ledger,
                history::read(store).unwrap_or_default(),
            );
        }
        fence::succeed(store);
        let begun = copies::begin(store);
        // The ledger comes last, since it is what says that the store has been written out.
        if !self.state.marks.marks.is_empty() {
            self.save_marks()?;
        }
        if !self.state.bookings.is_empty() {
            bookings::write(store, &self.state.bookings)?;
        }
        self.save_ledger()?;
        for boot in store.earlier_boots() {
            let _ = fs::remove_dir_all(boot);
        }
        self.state.ledger.leases.iter().try_for_each(|lease| records::write(store, lease))?;
        if let Err(error) = begun.and_then(|()| copies::finish(store)) {
            log::warn!("cannot keep copies of the leases outside the store: {error}");
        }
        Ok(())
    }
}

/// Reads without the lock, which works for any user.
pub(crate) fn read(store: &Store) -> Result<State, StoreError> {
    Ok(load(store)?.0)
}

/// Like [`read`], but the ledger may lack the queue and the leases that don't concern `focus`.
pub(crate) fn read_part(store: &Store, focus: &Focus) -> Result<State, StoreError> {
    load_part(store, focus, None).map_or_else(|| read(store), |(state, _)| Ok(state))
}

pub(crate) fn lock(store: &Store) -> Result<Transaction<'_>, StoreError> {
    let lock = Lock::take_in_line(store)?;
    let (state, is_established) = load(store)?;
    let mut transaction = Transaction::new(store, state, lock);
    if !is_established {
        transaction.establish()?;
    }
    Ok(transaction)
}

/// Like [`lock`], but the ledger may lack the queue and the leases that don't concern `focus`. Those
/// are saved as they are.
pub(crate) fn lock_part<'a>(
    store: &'a Store,
    focus: &Focus,
) -> Result<Transaction<'a>, StoreError> {
    lock_part_after(store, focus, None)
}

/// The same, for one who has had a `glance` at the ledger.
pub(crate) fn lock_part_after<'a>(
    store: &'a Store,
    focus: &Focus,
    glance: Option<Glance>,
) -> Result<Transaction<'a>, StoreError> {
    let lock = Lock::take(store)?;
    let Some((state, unread)) = load_part(store, focus, glance) else {
        drop(lock);
        return self::lock(store);
    };
    let unread = Some(unread).filter(Unread::has_any);
    Ok(Transaction { unread, ..Transaction::new(store, state, lock) })
}

/// The lock, if it can be had at once and the store is written out already.
pub(crate) fn try_lock(store: &Store) -> Option<Transaction<'_>> {
    let lock = Lock::try_take(store)?;
    let (state, is_established) = load(store).ok()?;
    is_established.then(|| Transaction::new(store, state, lock))
}

/// Also returns whether all of the state is in the store's own files, in today's format.
fn load(store: &Store) -> Result<(State, bool), StoreError> {
    let (marks, found) = (marks::read(store)?, ledger::read(store)?);
    let is_new = found.is_none();
    let ledger = found.map_or_else(|| ledger::first(store), Ok)?;
    let is_established = ledger::is_migrated(&ledger) && !copies::is_elsewhere(store);
    let mut state = State { ledger, marks, bookings: bookings::read(store)? };
    if !is_established {
        copies::recover(store, &mut state, is_new);
    }
    state.ledger.note_joiners();
    Ok((state, is_established))
}

/// There is none if anything is amiss, and [`load`] then says what.
fn load_part(store: &Store, focus: &Focus, glance: Option<Glance>) -> Option<(State, Unread)> {
    // Bookings tie pools together.
    let bookings =
        bookings::read(store).ok().filter(|all| all.is_empty() || !focus.has_rivals())?;
    let (marks, (mut ledger, unread)) =
        (marks::read(store).ok()?, ledger::read_part(store, focus, glance)?);
    ledger.note_joiners();
    (!copies::is_elsewhere(store)).then_some((State { ledger, marks, bookings }, unread))
}
