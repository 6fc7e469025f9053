//! The applicant: a request on its way through the queue, until it has devices reserved.

mod answers;
mod waiting;

use std::time::Duration;

use self::waiting::Waiting;
use super::asking::Asking;
use super::reservation::Reservation;
use super::sleep::Watch;
use super::{drivers, first_try, own_ip};
use crate::host::clock::uptime;
use crate::host::wake::{WakeFifo, Woken};
use crate::host::{Cancel, crash_point};
use crate::lifecycle::ending::{Duties, Heir, call_off_unwanted, own_holder};
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::facts::Facts;
use crate::lifecycle::resolve::{self, Means};
use crate::lifecycle::setup::Setup;
use crate::lifecycle::{booking_upkeep, release, wake};
use crate::model::{
    DeviceRef, Lease, LeaseId, OwnCgroup, Owner, PoolName, Process, Request, State, Waiter,
};
use crate::report::{self, Standing, Waited};
use crate::schedule::{Decision, Plan, Question, When, queue, schedule};
use crate::store::{self, Focus, Glance, StoreError, Transaction, records};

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
    /// Whether it is still trying for a grant on that part of the store which could be in its way.
    is_first_try: bool,
    /// What that try has seen of the ledger before it has the lock.
    glance: Option<Glance>,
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
            is_first_try: true,
            glance: None,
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
            let transaction = match self.is_first_try {
                true => store::lock_part_after(
                    &self.setup.store,
                    &Focus::grant(&self.waiter.owner, &facts.pools),
                    self.glance.take(),
                )?,
                false => store::lock(&self.setup.store)?,
            };
            crash_point("reserve-locked");
            let sees_all = transaction.is_whole() && !facts.leave_any_out();
            let next = first_try::can_decide(&facts, &transaction.state)
                .then(|| self.decide(&facts, &transaction.state))
                .filter(|next| match next {
                    Next::Answer(Question::Holders(_)) => !facts.leave_any_out(),
                    Next::Take(_) | Next::Answer(_) => true,
                    Next::Wait(_) | Next::Fail(_) => sees_all,
                });
            match next {
                None => {
                    drop(transaction);
                    (self.is_first_try, facts.holders) = (false, None);
                    if facts.leave_any_out() {
                        facts = self.gather(failed, None)?;
                    }
                }
                Some(Next::Take(plan)) => return Ok(self.take(transaction, facts, plan)?),
                Some(Next::Answer(question)) => {
                    facts = self.answer(question, facts, &transaction.unlock(), failed)?;
                }
                Some(Next::Wait(waiting)) => {
                    self.is_first_try = false;
                    woken = self.wait(transaction, &facts, *waiting, woken)?;
                    self.setup = self.setup.reloaded();
                    facts = self.gather(failed, Some(facts))?;
                }
                Some(Next::Fail(error)) => {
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

    fn gather(
        &mut self,
        failed: &[DeviceRef],
        earlier: Option<Facts<'a>>,
    ) -> Result<Facts<'a>, AcquireError> {
        let earlier =
            earlier.filter(|_| self.fifo.is_some()).map(|it| it.pools).unwrap_or_default();
        self.loads_in = own_ip::allowed_pools(self.setup, &self.waiter, self.request, self.asking)?;
        self.glance = self.is_first_try.then(|| Glance::at(&self.setup.store)).flatten();
        let taken = self
            .glance
            .as_ref()
            .map(|it| first_try::taken(self.setup, &self.waiter, self.request, it));
        let means =
            Means { earlier: &earlier, taken: &taken.unwrap_or_default(), is_preview: false };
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
