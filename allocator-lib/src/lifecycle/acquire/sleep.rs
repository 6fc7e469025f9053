//! A waiter's sleep: until it is called, a process that it watches ends, or it is time to look again.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::host::clock::uptime;
use crate::host::resources::ManyFiles;
use crate::host::wake::{WakeFifo, Woken};
use crate::host::{Cancel, Liveness};
use crate::lifecycle::liveness;
use crate::lifecycle::setup::Setup;
use crate::model::{Lease, LeaseId, LeaseState, Process, Waiter};
use crate::schedule::Wait;

/// How soon to look again after a death that came too early to be watched.
const AT_ONCE: Duration = Duration::from_millis(5);
/// How often to look at a holder that gives no event, such as one in another PID namespace.
const RECHECK: Duration = Duration::from_secs(1);
/// How often to look at a device that is unhealthy, or in use without a lease.
const POLL: Duration = Duration::from_secs(3);
/// How often the head of the queue looks in any case, should a killed process have owed it a call.
const HEAD: Duration = Duration::from_secs(30);
/// How often a waiter makes the cheap checks of [`Watch::is_outdated`]: near the head, and behind.
const GLANCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];
const NEAR_THE_HEAD: usize = 8;
/// Each that is watched takes a descriptor, and the usual limit is 1,024.
const FEW_HOLDERS: usize = 256;

/// What the scheduler has told a waiter to watch.
pub(super) struct Watch {
    until: Duration,
    leases: Vec<Lease>,
    waiters: Vec<Waiter>,
    glance: Duration,
}

/// The descriptors to sleep on, and the longest sleep that they allow.
struct Exits {
    pidfds: Vec<OwnedFd>,
    limit: Duration,
}

impl Watch {
    /// `place` is how many are ahead in the queue.
    pub(super) fn new(wait: &Wait<'_>, place: usize) -> Self {
        let again =
            [(wait.polls, POLL), (wait.waiters.is_empty(), HEAD)].into_iter().find(|it| it.0);
        let expiries = wait.waiters.iter().map(|waiter| liveness::expiry(waiter));
        Self {
            until: expiries
                .chain(again.map(|(_, time)| uptime() + time))
                .fold(wait.until, Duration::min),
            leases: wait.leases.iter().copied().cloned().collect(),
            waiters: wait.waiters.iter().copied().cloned().collect(),
            glance: GLANCE[usize::from(place >= NEAR_THE_HEAD)],
        }
    }

    /// Makes the sleep end at `moment` since boot, at the latest.
    pub(super) fn end_by(&mut self, moment: Duration) {
        self.until = self.until.min(moment);
    }

    pub(super) fn sleep(
        &self,
        setup: &Setup,
        fifo: &WakeFifo,
        id: &LeaseId,
        cancel: Option<&Cancel>,
    ) -> io::Result<Woken> {
        let _limit = (self.leases.len() > FEW_HOLDERS).then(ManyFiles::allow);
        let mut exits = Exits { pidfds: Vec::new(), limit: Duration::MAX };
        self.leases.iter().for_each(|lease| exits.add_lease(lease));
        self.waiters.iter().filter_map(|waiter| waiter.process).for_each(|it| exits.add(it));
        let until = self.until.min(uptime().saturating_add(exits.limit));
        let events: Vec<_> =
            exits.pidfds.iter().map(AsFd::as_fd).chain(cancel.map(AsFd::as_fd)).collect();
        loop {
            let woken = fifo.sleep(&events, until.saturating_sub(uptime()).min(self.glance))?;
            if woken != Woken::Time || uptime() >= until || self.is_outdated(setup, fifo, id) {
                return Ok(woken);
            }
        }
    }

    /// Whether something has happened that calls nobody: the store is gone, the configuration has
    /// changed, or a waiter ahead has been stopped.
    fn is_outdated(&self, setup: &Setup, fifo: &WakeFifo, id: &LeaseId) -> bool {
        !fifo.is_at(&setup.store.fifo(id))
            || !std::ptr::eq(setup, setup.reloaded())
            || self.waiters.iter().any(|waiter| liveness::is_absent(setup, waiter))
    }
}

impl Exits {
    fn add_lease(&mut self, lease: &Lease) {
        let life = &lease.owner.life;
        match lease.state() {
            LeaseState::Releasing { by: Some(releaser), .. } => self.add(releaser),
            // A vendor's tool has outlived its devlease.
            LeaseState::Releasing { by: None, .. } => self.look_within(RECHECK),
            _ => match life.running().first() {
                Some(process) => self.add(*process),
                None if life.is_pinned() || lease.is_joined => {}
                None if life.liveness() == Liveness::Dead => self.look_within(AT_ONCE),
                None => self.look_within(RECHECK),
            },
        }
    }

    fn add(&mut self, process: Process) {
        match process.watch() {
            Some(pidfd) => self.pidfds.push(pidfd),
            None if process.liveness() == Liveness::Dead => self.look_within(AT_ONCE),
            None => self.look_within(RECHECK),
        }
    }

    fn look_within(&mut self, time: Duration) {
        self.limit = self.limit.min(time);
    }
}

/// Sleeps outside the queue. Returns false if the wait was cancelled.
pub(super) fn pause(time: Duration, cancel: Option<&Cancel>) -> bool {
    let Some(cancel) = cancel else {
        std::thread::sleep(time);
        return true;
    };
    let limit = Timespec::try_from(time).unwrap_or_default();
    let _ = poll(&mut [PollFd::new(cancel, PollFlags::IN)], Some(&limit));
    cancel.reason().is_none()
}
