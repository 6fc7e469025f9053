//! The work for one container of a pod, which may outlast the call that has begun it.
//!
//! A load or a wait takes longer than an engine waits. That creation is then refused, the work goes on,
//! and one of the kubelet's next tries gets its outcome.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, SyncSender};
use std::time::Instant;

use allocator_lib::{Asking, Cancel, LeaseId, Owner};
use anyhow::{Error, Result};
use devlease::leasing::lease;
use devlease::oci::Spec;
use serde_json::Value;

use crate::background::{self, receive};
use crate::leases::{KEPT_FOR, Node};
use crate::messages::Adjustment;
use crate::spec;

/// Dropping it ends its wait, and gives back what no container has got.
pub(crate) struct Job {
    essence: Value,
    cancel: Cancel,
    reports: Receiver<Report>,
    orders: Sender<Order>,
    /// Its place in the queue, once it has had one.
    standing: Option<String>,
}

enum Report {
    Queued(String),
    /// The worker awaits an order.
    Ready,
    Ended(Result<()>),
}

/// The spec of the try that is to get the devices, and where to send its changes.
type Order = (Spec, SyncSender<Result<Served>>);

#[derive(Default)]
pub(crate) struct Served {
    pub(crate) adjustment: Option<Box<Adjustment>>,
    pub(crate) lease: Option<LeaseId>,
}

pub(crate) enum Outcome {
    Served(Served),
    Refused(Error),
    /// It goes on, perhaps with this place in the queue.
    Unfinished(Option<String>),
    /// Its devices have been given back, since nobody came for them in time.
    Lapsed,
    /// Its thread could not be started, or has ended without a verdict.
    Failed,
}

impl Job {
    pub(crate) fn start(node: Arc<Node>, owner: Owner, spec: Spec) -> Result<Self> {
        let (essence, cancel) = (spec::essence(&spec), Cancel::new()?);
        let ((reporter, reports), (orders, taker)) = (mpsc::channel(), mpsc::channel());
        let from_queue = reporter.clone();
        let on_wait = move |standing: &str| drop(from_queue.send(Report::Queued(standing.into())));
        let asking = Asking {
            cancel: Some(cancel.clone()),
            on_wait: Some(Arc::new(on_wait)),
            ..Asking::default()
        };
        background::start(move || work(&node, &owner, &spec, asking, &reporter, &taker));
        Ok(Self { essence, cancel, reports, orders, standing: None })
    }

    /// Whether `spec` is that of another try at the same container.
    pub(crate) fn is_for(&self, spec: &Spec) -> bool {
        self.essence == spec::essence(spec)
    }

    /// Waits for the work until `ready_by`, and for the changes to `spec` until `deadline`.
    pub(crate) fn outcome(
        &mut self,
        spec: &Spec,
        mut ready_by: Instant,
        deadline: Instant,
    ) -> Outcome {
        loop {
            match receive(&self.reports, ready_by) {
                Ok(Report::Queued(standing)) => {
                    (self.standing, ready_by) = (Some(standing), Instant::now());
                }
                Ok(Report::Ready) => return self.order(spec, deadline),
                Ok(Report::Ended(Ok(()))) => return Outcome::Served(Served::default()),
                Ok(Report::Ended(Err(error))) => return Outcome::Refused(error),
                Err(RecvTimeoutError::Timeout) => {
                    return Outcome::Unfinished(self.standing.clone());
                }
                Err(RecvTimeoutError::Disconnected) => return Outcome::Failed,
            }
        }
    }

    fn order(&self, spec: &Spec, deadline: Instant) -> Outcome {
        // With no buffer, the worker knows whether its answer has come in time.
        let (reply, answer) = mpsc::sync_channel(0);
        drop(self.orders.send((spec.clone(), reply)));
        match receive(&answer, deadline) {
            Ok(served) => served.map_or_else(Outcome::Refused, Outcome::Served),
            Err(_) => Outcome::Lapsed,
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.cancel.cancel("its pod has stopped or changed, or its engine has");
    }
}

fn work(
    node: &Node,
    owner: &Owner,
    spec: &Spec,
    asking: Asking,
    reporter: &Sender<Report>,
    orders: &Receiver<Order>,
) {
    let log = |error: &Error| lease::log_refusal(&owner.id, error);
    let prepared = match node.prepare(spec, owner, asking).inspect_err(log) {
        Ok(Some(prepared)) => prepared,
        ended => return drop(reporter.send(Report::Ended(ended.map(drop)))),
    };
    drop(reporter.send(Report::Ready));
    let Ok((spec, reply)) = orders.recv_timeout(KEPT_FOR) else { return };
    let served = |it| Served { adjustment: Some(Box::new(it)), lease: prepared.lease() };
    let served = prepared.adjust(&spec).inspect_err(log).map(served);
    let is_served = served.is_ok();
    if reply.send(served).is_ok() && is_served {
        prepared.keep();
    }
}
