//! An applicant's stay in the queue.

use std::time::Duration;

use super::Applicant;
use crate::host::clock::uptime;
use crate::host::wake::{WakeFifo, Woken};
use crate::host::{crash_point, resources};
use crate::lifecycle::acquire::sleep::{self, Watch};
use crate::lifecycle::ending::{Duties, Heir, call_off_unwanted};
use crate::lifecycle::facts::Facts;
use crate::lifecycle::{liveness, release, wake};
use crate::model::{Lease, LeaseId, OwnCgroup, Process, State};
use crate::report::Standing;
use crate::schedule::queue::{self, Stay};
use crate::store::{self, StoreError, Transaction};

/// How often a waiter tries again while the disk is full.
const RETRY: Duration = Duration::from_secs(1);

/// A decision to wait.
pub(super) struct Waiting {
    pub(super) watch: Watch,
    pub(super) stay: Stay,
    pub(super) duties: Duties,
    /// Where it stands, if anybody asks.
    pub(super) standing: Option<Standing>,
}

impl Applicant<'_> {
    /// Stays in the queue, does what is due to the holders in its way, and sleeps. `woken` is what
    /// ended its last sleep.
    pub(super) fn wait(
        &mut self,
        mut transaction: Transaction<'_>,
        facts: &Facts<'_>,
        Waiting { mut watch, stay, duties, standing }: Waiting,
        woken: Woken,
    ) -> Result<Woken, StoreError> {
        let setup = self.setup;
        let recorded = Heir::record(setup, &mut transaction.state.ledger, &self.waiter, &duties);
        let state = self.enqueue(transaction, stay, recorded.is_changed)?;
        // Two that disagree on whose turn it is must not wake each other for ever.
        if woken != Woken::Call {
            wake::due(facts, &state, &self.waiter.id);
        }
        if let Some((tell, news)) = self.asking.on_wait.as_ref().zip(standing)
            && self.told.as_ref() != Some(&news)
        {
            tell(&self.told.insert(news).to_string());
        }
        watch.end_by(self.heir.act(facts, &state.ledger, &self.waiter, &duties, recorded)?);
        call_off_unwanted(setup, &state)?;
        drop(state);
        resources::shrink();
        if let Some(process) = self.asking.to_enclose.filter(|_| self.waited.is_none()) {
            self.enclosure = OwnCgroup::make(process, &self.waiter.id);
        }
        self.sleep(&watch)
    }

    /// Joins the queue, or renews its entry there. The FIFO is made under the same lock, so that no
    /// call is missed. `is_changed` says whether the ledger must be saved in any case.
    fn enqueue(
        &mut self,
        mut transaction: Transaction<'_>,
        stay: Stay,
        is_changed: bool,
    ) -> Result<State, StoreError> {
        if self.waiter.process.is_none() {
            self.waiter.process =
                Some(Process::current().map_err(StoreError::at("/proc/self".as_ref()))?);
        }
        let (ledger, order) = (&mut transaction.state.ledger, self.setup.policy.order);
        let joined = queue::join(ledger, &mut self.waiter, stay, order, uptime());
        if is_changed || joined.is_some() {
            transaction.save_ledger()?;
        }
        let path = self.setup.store.fifo(&self.waiter.id);
        if !self.fifo.as_ref().is_some_and(|fifo| fifo.is_at(&path)) {
            self.fifo = None;
            self.fifo = Some(WakeFifo::new(path.clone()).map_err(StoreError::at(&path))?);
        }
        crash_point("queued");
        let followers = joined.iter().flat_map(|joined| &joined.followers);
        followers.for_each(|follower| wake::call(self.setup, follower));
        let state = transaction.unlock();
        if joined.is_some_and(|joined| joined.concerns_others) {
            wake::concerned(self.setup, &state);
        }
        Ok(state)
    }

    fn sleep(&mut self, watch: &Watch) -> Result<Woken, StoreError> {
        let Some(fifo) = &self.fifo else { return Ok(Woken::Time) };
        let woken = watch.sleep(self.setup, fifo, &self.waiter.id, self.asking.cancel.as_ref());
        while liveness::is_asker_stopped(&self.waiter)
            && sleep::pause(RETRY / 4, self.asking.cancel.as_ref())
        {}
        self.waited = Some(uptime().saturating_sub(self.waiter.began));
        woken.map_err(StoreError::at(&self.setup.store.root))
    }

    /// Gives back a lease that could not be made ready, so that the vendors clean up after it. Nobody
    /// may hold devices while they queue. The request takes its place in the queue first, so that
    /// nobody who came later gets what it gives back.
    pub(super) fn give_back(&mut self) -> Result<(), StoreError> {
        let Some(lease) = self.lease.clone() else { return Ok(()) };
        self.is_first_try = false;
        // The time that a failed load took is not time that it has had to wait.
        let elapsed = uptime().saturating_sub(self.waiter.began);
        self.waiter.settle = elapsed + self.setup.policy.settle_of(self.request);
        if self.waiter.id == lease {
            self.waiter.id = LeaseId::random().map_err(StoreError::at(&self.setup.store.root))?;
        }
        let mut transaction = store::lock(&self.setup.store)?;
        transaction.state.ledger.lease_mut(&lease).into_iter().for_each(Lease::give_up);
        self.enqueue(transaction, Stay::default(), true)?;
        release::give_up(self.setup, &lease)?;
        self.lease = None;
        Ok(())
    }

    pub(super) fn leave(&mut self) -> Result<(), StoreError> {
        if self.fifo.take().is_some() {
            let mut transaction = store::lock(&self.setup.store)?;
            let followers = transaction.state.ledger.dequeue(&self.waiter.id);
            transaction.save_ledger()?;
            let state = transaction.unlock();
            wake::after(self.setup, &state, &followers);
            call_off_unwanted(self.setup, &state)?;
        }
        self.lease.take().map_or(Ok(()), |lease| release::give_up(self.setup, &lease).map(drop))
    }

    /// A full disk costs nobody the place that they have waited for. Returns whether to try again.
    pub(in crate::lifecycle::acquire) fn await_space(&mut self) -> bool {
        let stays = self.waited.is_some() && uptime() + RETRY < self.waiter.deadline();
        if stays {
            log::warn!("waiting for space in the store: {}", self.waiter.owner);
        }
        stays && sleep::pause(RETRY, self.asking.cancel.as_ref())
    }
}
