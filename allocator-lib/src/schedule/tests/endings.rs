//! Whom a waiter ends, and whom it doesn't.

use super::*;
use crate::model::{EndReason, Ending, Observed, ReleaseCause, Stage};
use crate::schedule::walk::needless;

impl Host {
    /// Lets each waiter record what it has been told to end.
    fn begin_endings(&mut self) {
        for place in 0..self.state.ledger.waiting.len() {
            let (waiter, now) = (self.state.ledger.waiting[place].clone(), self.now);
            let (_, Decision::Wait(wait)) = schedule(&self.snapshot(None)).decisions.remove(place)
            else {
                continue;
            };
            let endings = wait.ends.iter().map(|end| {
                let ending = Ending::new(
                    end.reason,
                    &waiter,
                    now + end.notice,
                    now + end.notice + end.grace,
                );
                (end.lease.owner.id.clone(), ending)
            });
            let (endings, stay): (Vec<_>, _) = (endings.collect(), wait.stay);
            endings.into_iter().for_each(|(name, ending)| self.held(&name).ending = Some(ending));
            self.join(waiter, stay);
        }
    }

    pub(super) fn first_wait<T>(&self, look: impl FnOnce(&crate::schedule::Wait<'_>) -> T) -> T {
        match &schedule(&self.snapshot(None)).decisions[0].1 {
            Decision::Wait(wait) => look(wait),
            other => panic!("it must wait: {}", words(other)),
        }
    }
}

/// A host of `size` whose holders, the oldest first, are all overdue.
fn overdue(size: usize, holders: &[(&str, &[usize])]) -> Host {
    let mut host = Host::new(size);
    for (name, devices) in holders {
        host.lease(name, "gpu,for=1m", devices);
        host.pass("1m");
    }
    host
}

#[test]
fn waiter_wakes_when_a_holder_becomes_overdue_and_only_then_ends_it() {
    let mut host = Host::new(1);
    host.lease("slow", "gpu,for=1h", &[0]);
    host.queue("next", "gpu");
    assert_eq!(host.first_wait(|wait| (wait.ends.len(), wait.until)), (0, NOW + span("1h")));
    host.pass("1h");
    let end =
        host.first_wait(|wait| (wait.ends[0].reason, wait.ends[0].notice, wait.ends[0].grace));
    assert_eq!(end, (EndReason::Overdue, span("10m"), span("2m")));
}

#[test]
fn fewest_holders_are_ended_and_of_equals_the_youngest() {
    let host = overdue(5, &[("large", &[0, 1]), ("a", &[2]), ("b", &[3]), ("c", &[4])]);
    let ends = [1, 2, 3].map(|count| host.ask("new", &format!("gpu={count},wait=1h")));
    assert_eq!(ends, ["end c", "end large", "end c large"]);
}

#[test]
fn nobody_is_ended_for_a_request_that_would_still_not_start() {
    let mut host = overdue(2, &[("late", &[0])]);
    host.lease("endless", "gpu,user=ann", &[1]);
    assert_eq!(host.ask("new", "gpu=2,wait=1h"), "wait Later");
    assert_eq!(host.ask("new", "gpu,id=1,wait=1h"), "wait Later");
    assert_eq!(host.ask("new", "gpu,wait=11m"), "wait Later");
    assert_eq!(host.ask("new", "gpu"), "refuse Later");
    host.pool.policy.max_per_user = Some(1);
    assert_eq!(host.ask("new", "gpu,user=ann,wait=1h"), "wait Later");
    assert_eq!(host.ask("new", "gpu,user=bob,wait=13m"), "end late");
    host.device(0).set_unhealthy("lost");
    assert_eq!(host.ask("new", "gpu,user=bob,wait=13m"), "wait Later");
}

#[test]
fn claims_are_never_ended_and_a_pool_may_only_warn() {
    let mut host = overdue(1, &[("late", &[0])]);
    host.queue("next", "gpu");
    host.pool.policy.warn_only = true;
    assert_eq!(host.decisions(), ["wait Later"]);
    host.held("late").terms.priority = Some(crate::model::Priority::Low);
    assert_eq!(host.decisions(), ["end late"]);
    host.held("late").owner.kind = OwnerKind::Kubernetes;
    assert_eq!(host.decisions(), ["wait Later"]);
}

#[test]
fn request_waits_for_a_holder_that_has_outlived_its_kill_and_counts_on_nothing() {
    let mut host = overdue(1, &[("hung", &[0])]);
    host.queue("next", "gpu");
    host.begin_endings();
    host.held("hung").ending.as_mut().unwrap().stage = Stage::Stuck;
    let mark = r#"{"pool": "gpu", "id": "0", "kind": "quarantined", "reason": "hung", "since": "2026-01-01T00:00:00Z"}"#;
    host.state.marks.marks.push(serde_json::from_str(mark).unwrap());
    assert_eq!(host.first_wait(|wait| (wait.ends.len(), wait.leases.len())), (0, 1));
    host.release("hung");
    assert_eq!(host.decisions(), ["refuse Never"]);
}

#[test]
fn low_holder_gives_way_to_a_request_with_no_wait_but_not_to_a_low_or_hasty_one() {
    let mut host = Host::new(1);
    host.lease("filler", "gpu,priority=low", &[0]);
    assert_eq!(host.ask("new", "gpu"), "end filler");
    assert_eq!(host.ask("new", "gpu,wait=1s"), "end filler");
    assert_eq!(host.ask("new", "gpu,wait=0"), "refuse Later");
    assert_eq!(host.ask("new", "gpu,priority=low,wait=1h"), "wait Later");

    host.join(host.arrival("new", "gpu"), Stay::default());
    host.begin_endings();
    assert_eq!(host.held("filler").ending.as_ref().unwrap().signal_at, NOW);
    host.pass("2m");
    assert_eq!(host.decisions(), ["end filler"]);
    host.release("filler");
    assert_eq!(host.decisions(), ["0"]);
}

#[test]
fn low_holder_runs_on_while_another_has_its_notice() {
    let mut host = overdue(2, &[("late", &[0])]);
    host.lease("filler", "gpu,priority=low", &[1]);
    host.queue("both", "gpu=2");
    host.begin_endings();
    assert_eq!(host.decisions(), ["end late"]);
    assert_eq!(host.first_wait(|wait| wait.until), host.now + span("10m"));
    host.pass("10m");
    assert_eq!(host.decisions(), ["end filler late"]);
}

#[test]
fn idle_holder_is_spared_if_it_gets_busy_before_its_signal() {
    let mut host = Host::new(1);
    host.pool.policy.idle_after = Some(span("2h"));
    host.hold("notebook", 0);
    host.queue("next", "gpu");
    host.held("notebook").observed = Some(Observed::idle_since(NOW, span("1h")));
    assert_eq!(host.first_wait(|wait| (wait.ends.len(), wait.samples.len())), (0, 1));
    host.held("notebook").observed = Some(Observed::idle_since(NOW, span("2h")));
    host.begin_endings();
    assert_eq!(needless(&host.snapshot(None)), []);
    host.held("notebook").observed = None;
    assert_eq!(needless(&host.snapshot(None)), [id("notebook")]);
    host.held("notebook").ending.as_mut().unwrap().stage = Stage::Signalled;
    assert_eq!(host.decisions(), ["end notebook"]);
}

#[test]
fn waiters_end_holders_side_by_side_and_each_gets_the_devices_of_its_own() {
    let mut host = overdue(3, &[("a", &[0]), ("b", &[1]), ("c", &[2])]);
    ["first", "second"].into_iter().for_each(|name| host.queue(name, "gpu"));
    host.begin_endings();
    assert_eq!(host.decisions(), ["end c", "end b"]);
    host.release("b");
    assert_eq!(host.decisions(), ["end c", "1"]);
}

#[test]
fn one_ending_serves_two_waiters_and_passes_to_the_second_if_the_first_leaves() {
    let mut host = overdue(3, &[("small", &[0]), ("large", &[1, 2])]);
    ["first", "second"].into_iter().for_each(|name| host.queue(name, "gpu"));
    host.begin_endings();
    assert_eq!(host.decisions(), ["end large", "wait Later"]);
    host.state.ledger.dequeue(&id("first"));
    assert_eq!(host.decisions(), ["end large"]);
    host.state.ledger.dequeue(&id("second"));
    assert_eq!(needless(&host.snapshot(None)), [id("large")]);
}

#[test]
fn heir_goes_before_the_restarted_holder_and_a_request_of_high_priority() {
    let mut host = overdue(1, &[("late", &[0])]);
    host.queue("heir", "gpu");
    host.begin_endings();
    let mut lease = host.held("late").clone();
    lease.begin_release(None, ReleaseCause::Returned);
    host.state.ledger.remove(&lease, Some(Duration::MAX), host.now);
    assert_eq!(host.ask("late", "gpu"), "refuse Later");
    assert_eq!(host.ask("urgent", "gpu,priority=high"), "refuse Later");
    assert_eq!(host.decisions(), ["0"]);
}
