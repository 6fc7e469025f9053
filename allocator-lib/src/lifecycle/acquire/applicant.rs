//! The applicant: a request on its way through the queue, until it has devices reserved.

use std::time::Duration;

use super::asking::Asking;
use super::reservation::Reservation;
use super::sleep::{self, Watch};
use super::{drivers, own_ip};
use crate::host::clock::uptime;
use crate::host::wake::{WakeFifo, Woken};
use crate::host::{Cancel, crash_point};
use crate::lifecycle::ending::{Duties, Heir, call_off_unwanted, own_holder};
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::facts::Facts;
use crate::lifecycle::resolve::{self, Means};
use crate::lifecycle::setup::Setup;
use crate::lifecycle::{
    booking_upkeep, inspection, liveness, people, reclaim, release, renames, wake,
};
use crate::model::{
    DeviceRef, Lease, LeaseId, OwnCgroup, Owner, PoolName, Process, Request, State, Waiter,
};
use crate::report::{self, Standing, Waited};
use crate::schedule::queue::{self, Stay};
use crate::schedule::{Decision, Plan, Question, When, schedule};
use crate::store::{self, StoreError, Transaction, records};
use crate::vendor::{VendorError, check_choice};

/// How often a waiter tries again while the disk is full.
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Applicant<'a> {
    /// The configuration at its last look.
    setup: &'a Setup,
    pub(super) request: &'a Request,
    pub(super) asking: &'a Asking,
    waiter: Waiter,
    /// The host's limit on waits when it arrived.
    max_wait: Duration,
    /// How long it has waited, if it has.
    pub(super) waited: Option<Duration>,
    /// It has this while it is in the queue.
    fifo: Option<WakeFifo>,
    /// Its lease, from when that is in the ledger until it is kept or given back.
    lease: Option<LeaseId>,
    /// Whether its IP has been counted as in demand.
    is_counted: bool,
    heir: Heir,
    /// The cgroup of [`Asking::to_enclose`], until its lease is kept.
    enclosure: Option<OwnCgroup>,
    /// The pools that let it load files of its own, at its last look.
    loads_in: Vec<PoolName>,
    /// What [`Asking::on_wait`] was told last.
    told: Option<Standing>,
    /// The processes that its user has on free cards already.
    pub(super) on_cards: Vec<(DeviceRef, Process)>,
}

/// A decision, in a form that outlasts the ledger that it was made on.
enum Next {
    Take(Plan),
    Answer(Question),
    Wait(Box<Waiting>),
    Fail(AcquireError),
}

struct Waiting {
    watch: Watch,
    stay: Stay,
    duties: Duties,
    /// Where it stands, if anybody asks.
    standing: Option<Standing>,
}

impl<'a> Applicant<'a> {
    pub(super) fn new(
        setup: &'a Setup,
        owner: &Owner,
        request: &'a Request,
        asking: &'a Asking,
    ) -> Result<Self, AcquireError> {
        let max_wait = setup.policy.max_wait;
        let mut waiter = resolve::arrive(setup, owner, request, asking.caller.as_ref())?;
        let setup = drivers::wait_for(setup, request, asking.cancel.as_ref());
        waiter.began = uptime();
        let (waited, fifo, lease, is_counted, heir, enclosure, told, on_cards) = Default::default();
        Ok(Self {
            setup,
            request,
            asking,
            waiter,
            max_wait,
            waited,
            fifo,
            lease,
            is_counted,
            heir,
            enclosure,
            loads_in: Vec::new(),
            told,
            on_cards,
        })
    }

    /// Does what the scheduler decides, until that is a grant. `failed` are the cards to avoid.
    pub(super) fn reserve(
        &mut self,
        failed: &[DeviceRef],
    ) -> Result<Reservation<'a>, AcquireError> {
        self.give_back()?;
        let (mut facts, mut woken) = (self.gather(failed, None)?, Woken::Time);
        loop {
            let transaction = store::lock(&self.setup.store)?;
            crash_point("reserve-locked");
            match self.decide(&facts, &transaction.state) {
                Next::Take(plan) => return Ok(self.take(transaction, facts, plan)?),
                Next::Answer(question) => {
                    facts = self.answer(question, facts, &transaction.unlock(), failed)?;
                }
                Next::Wait(waiting) => {
                    woken = self.wait(transaction, &facts, *waiting, woken)?;
                    self.setup = self.setup.reloaded();
                    facts = self.gather(failed, Some(facts))?;
                }
                Next::Fail(error) => {
                    wake::due(&facts, &transaction.unlock(), &self.waiter.id);
                    return Err(error);
                }
            }
        }
    }

    /// Keeps the lease.
    pub(super) fn keep(&mut self) {
        (self.lease, self.enclosure) = (None, None);
    }

    /// A full disk costs nobody the place that they have waited for. Returns whether to try again.
    pub(super) fn await_space(&mut self) -> bool {
        let stays = self.waited.is_some() && uptime() + RETRY < self.waiter.deadline();
        if stays {
            log::warn!("waiting for space in the store: {}", self.waiter.owner);
        }
        stays && sleep::pause(RETRY, self.asking.cancel.as_ref())
    }

    fn gather(
        &mut self,
        failed: &[DeviceRef],
        earlier: Option<Facts<'a>>,
    ) -> Result<Facts<'a>, AcquireError> {
        let earlier =
            earlier.filter(|_| self.fifo.is_some()).map(|it| it.pools).unwrap_or_default();
        self.loads_in = own_ip::allowed_pools(self.setup, &self.waiter, self.request, self.asking)?;
        let means = Means { earlier: &earlier, ..Means::default() };
        let facts = resolve::resolve(self.setup, &mut self.waiter, self.request, means)?;
        for resolved in &mut self.waiter.claims {
            let in_its_pool = failed.iter().filter(|device| device.pool == resolved.claim.pool);
            resolved.failed = in_its_pool.map(|device| device.id.clone()).collect();
        }
        Ok(facts)
    }

    fn decide(&mut self, facts: &Facts<'_>, state: &State) -> Next {
        if let Some(why) = self.asking.cancel.as_ref().and_then(Cancel::reason) {
            return Next::Fail(AcquireError::Cancelled(Some(why.to_owned())));
        }
        self.waiter.cancelled = state.ledger.waiter(&self.waiter.id).is_some_and(|it| it.cancelled);
        let snapshot = facts.snapshot(state, Some(&self.waiter));
        let mut schedule = schedule(&snapshot);
        match schedule.take_last() {
            Decision::Grant(plan) => Next::Take(plan),
            Decision::Ask(question) => Next::Answer(question),
            Decision::Wait(wait) => {
                // Were it to stay, it would shield that holder from all who are behind it.
                if let Some(Lease { owner, .. }) = own_holder(&state.ledger, &self.waiter, &wait) {
                    let why = format!(
                        "this request runs inside {owner}, which would have to be ended for it. \
                         Join that lease, or ask from outside it"
                    );
                    return Next::Fail(AcquireError::Impossible(why.into()));
                }
                let standing = |_| report::standing(&snapshot, &schedule, &self.waiter, &wait);
                Next::Wait(Box::new(Waiting {
                    watch: Watch::new(&wait, schedule.decisions.len()),
                    duties: Duties::new(&wait),
                    standing: self.asking.on_wait.as_ref().map(standing),
                    stay: wait.stay,
                }))
            }
            Decision::Refuse(shortage) => {
                let waited = Waited { time: self.waited, limit: self.max_wait };
                let refusal = report::refuse(&snapshot, &schedule, &self.waiter, &shortage, waited);
                Next::Fail(match shortage.when {
                    When::Never => AcquireError::Impossible(refusal),
                    _ => AcquireError::Busy(refusal),
                })
            }
            Decision::Cancelled | Decision::Absent => Next::Fail(AcquireError::Cancelled(None)),
        }
    }

    /// Adds to `facts` what the scheduler has asked for. The store is not locked.
    fn answer(
        &mut self,
        question: Question,
        mut facts: Facts<'a>,
        state: &State,
        failed: &[DeviceRef],
    ) -> Result<Facts<'a>, AcquireError> {
        let setup = self.setup;
        match question {
            Question::Queue => facts.add_queue(state),
            Question::Holders(leases) => {
                facts.holders = Some(reclaim::check_and_release(setup, state, &leases)?)
            }
            Question::CleanUp(leases) => {
                reclaim::clean_up(setup, state, &leases)?;
                // A reset can change a card's nodes and its health.
                let mut holders = facts.holders.take().unwrap_or_default();
                holders.dead.retain(|dead| !leases.contains(dead));
                facts = Facts { holders: Some(holders), ..self.gather(failed, Some(facts))? };
            }
            Question::Inspect { pool, devices } => {
                inspection::inspect(setup, &mut facts.pools[pool], &devices);
                self.on_cards.extend(people::overlook_own(&mut facts.pools[pool], &self.waiter));
            }
            Question::Renames => {
                renames::check(setup, state)?;
                facts.knows_renames = true;
            }
            Question::Choose { claim, pool, free, count } => {
                let (found, asked) = (&facts.pools[pool], self.waiter.claims[claim].claim.clone());
                let pool =
                    setup.pool(&found.name).expect("only a configured pool has free devices");
                let free: Vec<_> = free.iter().map(|it| found.devices()[*it].clone()).collect();
                let choice = pool.call(setup.call(found), move |vendor, call| {
                    let ids = vendor.choose(call, &free, count, &asked)?;
                    check_choice(&ids, &free, count).map(|()| ids)
                });
                facts.choices.insert(claim, choice.map_err(VendorError::of(pool, "choose"))?);
            }
        }
        Ok(facts)
    }

    fn take(
        &mut self,
        mut transaction: Transaction<'_>,
        facts: Facts<'a>,
        plan: Plan,
    ) -> Result<Reservation<'a>, StoreError> {
        let (setup, ledger) = (self.setup, &mut transaction.state.ledger);
        let mut reservation =
            Reservation::new(facts, ledger, &self.waiter, plan, self.asking.is_pending);
        own_ip::plan(&mut reservation, &self.loads_in, ledger);
        for found in reservation.pools.iter().filter(|found| reservation.lease.uses(&found.name)) {
            setup
                .pool(&found.name)
                .map_or(Ok(()), |it| release::keep_definition(setup, it, found))?;
        }
        // Most leases need nothing done to their devices, and so are ready with this one write.
        if !reservation.may_need_work() {
            reservation.make_ready(ledger);
        }
        for device in reservation.lease.devices.iter().filter(|_| !self.is_counted) {
            if let Some(ip) = &device.ip {
                ledger.demand.entry(device.pool.clone()).or_default().note(ip);
            }
        }
        ledger.add(reservation.lease.clone());
        let followers = queue::serve(ledger, &self.waiter, setup.policy.order, uptime());
        transaction.save_ledger()?;
        crash_point("reserve-saved");
        let was_queued = self.fifo.take().is_some();
        (self.lease, self.is_counted) = (Some(self.waiter.id.clone()), true);
        records::write(&setup.store, &reservation.lease)?;
        crash_point("reserved");
        let booking = reservation.lease.terms.booking.as_ref();
        booking_upkeep::note_grant(setup, &mut transaction.state, booking);
        if was_queued || !followers.is_empty() {
            let state = transaction.unlock();
            wake::after(setup, &state, &followers);
            // A holder that keeps its notice for now is no reason to lose a grant.
            let _ = call_off_unwanted(setup, &state).inspect_err(|error| log::warn!("{error}"));
        }
        Ok(reservation)
    }

    /// Stays in the queue, does what is due to the holders in its way, and sleeps. `woken` is what
    /// ended its last sleep.
    fn wait(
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
    fn give_back(&mut self) -> Result<(), StoreError> {
        let Some(lease) = self.lease.clone() else { return Ok(()) };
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

    fn leave(&mut self) -> Result<(), StoreError> {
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
}

impl Drop for Applicant<'_> {
    fn drop(&mut self) {
        self.enclosure
            .iter()
            .zip(self.asking.to_enclose)
            .for_each(|(it, process)| it.unmake(process));
        if let Err(error) = self.leave() {
            log::warn!("{} keeps its place until it is found dead: {error}", self.waiter.owner);
        }
    }
}
