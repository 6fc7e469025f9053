//! A history: steps that are taken one by one, each on a thread of its own as on a real host.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use allocator_lib::{
    AcquireError, Allocator, Asking, Cancel, Count, DeviceRef, Grant, Lease, LeaseId, LeaseState,
    Request,
};

use crate::world::{CAP, CARDS, HANG, POOLS, Verb, Workload, World};

/// Numbers pick from what there is at the time, and wrap around.
#[derive(Debug, Clone)]
pub(crate) enum Step {
    Acquire(String),
    /// Of any lease so far, so also of one that has ended.
    Release(usize),
    Die(usize),
    Cancel(usize),
    Cordon(&'static str, usize),
    /// Lifts one cordon or quarantine.
    Uncordon(usize),
    Cleanup(&'static str),
    /// The next such call fails.
    Fail(Verb),
    /// The next such call lasts until `Resume`.
    Stall(Verb),
    Resume,
}

#[derive(Clone)]
struct Holder {
    id: String,
    lease: LeaseId,
}

pub(crate) struct History {
    world: Arc<World>,
    holders: Arc<Mutex<Vec<Holder>>>,
    cancels: Vec<Cancel>,
    threads: Vec<JoinHandle<()>>,
}

impl History {
    /// Takes the steps, checks the invariants after each, and then sees that every request ends.
    pub(crate) fn play(steps: impl IntoIterator<Item = Step>) {
        let (holders, cancels, threads) = Default::default();
        let mut history = Self { world: World::new(), holders, cancels, threads };
        for (number, step) in steps.into_iter().enumerate() {
            history.take(step, format!("owner-{number}"));
            history.settle();
            history.check();
        }
        history.end();
    }

    fn take(&mut self, step: Step, id: String) {
        let (world, allocator) = (self.world.clone(), self.world.allocator());
        let holders = self.holders.lock().unwrap().clone();
        match step {
            Step::Acquire(text) => {
                let mut request: Request = text.parse().unwrap();
                request.is_vouched = true;
                self.acquire(id, request);
            }
            Step::Release(number) => {
                pick(&holders, number).into_iter().for_each(|it| self.release(it))
            }
            Step::Die(number) => {
                pick(&holders, number).into_iter().for_each(|it| world.truth().stop(&it.id))
            }
            Step::Cancel(number) => {
                pick(&self.cancels, number).into_iter().for_each(|it| it.cancel("test"))
            }
            Step::Cordon(pool, card) => {
                let card = card.to_string().parse().unwrap();
                allocator.cordon(&pool.parse().unwrap(), Some(&card), None).unwrap();
            }
            Step::Uncordon(number) => {
                if let Some(mark) = pick(&allocator.marks().unwrap(), number) {
                    assert!(!allocator.uncordon(&mark.pool, mark.id.as_ref()).unwrap().is_empty());
                }
            }
            Step::Cleanup(pool) => self.spawn(move |allocator| {
                let _ = allocator.cleanup(allocator.pool(&pool.parse().unwrap()).unwrap());
            }),
            Step::Fail(verb) => world.truth().to_fail.push(verb),
            Step::Stall(verb) => world.truth().to_stall.push(verb),
            Step::Resume => world.resume(),
        }
    }

    fn spawn(&mut self, work: impl FnOnce(Allocator) + Send + 'static) {
        let allocator = self.world.allocator();
        self.threads.push(std::thread::spawn(move || work(allocator)));
    }

    fn acquire(&mut self, id: String, request: Request) {
        let (world, holders) = (self.world.clone(), self.holders.clone());
        let (must_fit, marked) = (self.must_fit(&request), self.marked());
        let is_alone =
            self.running() == 0 && world.truth().to_stall.is_empty() && request.wait.is_none();
        let asking = Asking { cancel: Some(Cancel::new().unwrap()), ..Asking::default() };
        self.cancels.extend(asking.cancel.clone());
        self.spawn(move |allocator| {
            match allocator.acquire_with(&world.owner(&id), &request, &asking) {
                Ok(grant) => {
                    assert!(
                        !is_alone || grant.devices.iter().all(|device| !marked.contains(device))
                    );
                    start(&world, &id, &request, &grant);
                    holders.lock().unwrap().push(Holder { id, lease: grant.lease });
                }
                Err(error) => {
                    let is_shortage =
                        matches!(error, AcquireError::Busy(_) | AcquireError::Impossible(_));
                    assert!(
                        !(must_fit && is_shortage),
                        "{request} was refused beside free cards: {error}"
                    );
                    assert!(!matches!(error, AcquireError::Store(_)), "{error}");
                    // A waiter may have taken over its release, and still be at it.
                    let is_left = |lease: &Lease| {
                        lease.owner.id == id
                            && !matches!(lease.state(), LeaseState::Releasing { by: Some(_), .. })
                    };
                    assert_eq!(allocator.leases().unwrap().into_iter().find(is_left), None);
                }
            }
        });
    }

    /// Whether whole cards are free for all of `request`, with nothing else going on.
    fn must_fit(&self, request: &Request) -> bool {
        let (marked, truth) = (self.marked(), self.world.truth());
        let is_calm = self.running() == 0 && truth.to_fail.is_empty() && truth.to_stall.is_empty();
        is_calm
            && POOLS.into_iter().all(|pool| {
                let name = |card: usize| DeviceRef {
                    pool: pool.parse().unwrap(),
                    id: card.to_string().parse().unwrap(),
                };
                let taken =
                    (0..CARDS).map(name).filter(|it| truth.is_in_use(it) || marked.contains(it));
                let claims = request.claims.iter().filter(|claim| claim.pool.as_str() == pool);
                let (wanted, taken) = (claims.map(count).sum::<usize>(), taken.count());
                wanted == 0
                    || wanted + taken <= CARDS && (pool == "left" || wanted + 2 * taken <= CAP)
            })
    }

    fn marked(&self) -> BTreeSet<DeviceRef> {
        let marks = self.world.allocator().marks().unwrap().into_iter();
        marks.map(|mark| DeviceRef { pool: mark.pool, id: mark.id.unwrap() }).collect()
    }

    fn release(&mut self, holder: Holder) {
        self.world.truth().stop(&holder.id);
        self.spawn(move |allocator| _ = allocator.release(&holder.lease).unwrap());
    }

    fn running(&self) -> usize {
        self.threads.iter().filter(|thread| !thread.is_finished()).count()
    }

    /// Waits until each thread has ended, is queued or is stalled. A waiter that has just been called
    /// counts as queued, so steps still overlap at times, as they do on a host.
    fn settle(&self) {
        let began = Instant::now();
        while self.running()
            > self.world.allocator().waiting().unwrap().len() + self.world.truth().stalled
        {
            assert!(began.elapsed() < HANG, "a request neither ends nor queues");
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn check(&self) {
        let holders = self.holders.lock().unwrap().clone();
        let leases = self.world.allocator().leases().unwrap();
        let truth = self.world.truth();
        assert_eq!(truth.breaches, [""; 0]);
        for holder in holders.iter().filter(|holder| truth.alive.contains(&holder.id)) {
            assert!(leases.iter().any(|lease| lease.id == holder.lease), "a lease was lost");
        }
    }

    /// With every holder ending and every card in service, each waiter must be served in its turn.
    fn end(mut self) {
        let (allocator, began) = (self.world.allocator(), Instant::now());
        self.world.truth().to_fail.clear();
        self.world.resume();
        while self.running() > 0 || !allocator.leases().unwrap().is_empty() {
            assert!(began.elapsed() < HANG, "{:#?}", allocator.status().unwrap());
            for mark in allocator.marks().unwrap() {
                allocator.uncordon(&mark.pool, mark.id.as_ref()).unwrap();
            }
            let holders = std::mem::take(&mut *self.holders.lock().unwrap());
            holders.into_iter().for_each(|holder| self.release(holder));
            std::thread::sleep(Duration::from_micros(200));
        }
        self.check();
        self.threads.into_iter().for_each(|thread| thread.join().unwrap());
        let clean_ups = &self.world.truth().clean_ups;
        assert!(clean_ups.values().all(|times| *times == 1), "{clean_ups:?}");
    }
}

fn pick<T: Clone>(all: &[T], number: usize) -> Option<T> {
    all.get(number.checked_rem(all.len())?).cloned()
}

fn count(claim: &allocator_lib::Claim) -> usize {
    let Count::Exactly(count) = claim.count else { unreachable!("no step asks for all") };
    count
}

fn start(world: &World, id: &str, request: &Request, grant: &Grant) {
    let claims: Vec<_> =
        request.claims.iter().flat_map(|it| std::iter::repeat_n(it, count(it))).collect();
    assert_eq!(grant.devices.len(), claims.len());
    let mut truth = world.truth();
    for (device, claim) in grant.devices.iter().zip(claims) {
        assert_eq!(device.pool, claim.pool);
        let (owner, user) = (id.to_owned(), request.user.clone().unwrap_or_default());
        truth.start(device, Workload { owner, user, ip: claim.ip.clone(), shared: claim.shared });
    }
}
