//! Work that may block, on threads that the program's end waits for.

use std::sync::{RwLock, mpsc};
use std::thread;
use std::time::Instant;

/// Each thread reads it while it works.
static WORKING: RwLock<()> = RwLock::new(());

/// Starts `work`. Should the host have no thread to spare, it is dropped.
pub(crate) fn start(work: impl FnOnce() + Send + 'static) {
    let started = thread::Builder::new().spawn(|| {
        let _working = WORKING.read();
        work();
    });
    if let Err(error) = started {
        log::warn!("cannot start a thread: {error}");
    }
}

/// Returns what `work` does, or `None` at the `deadline`. The work then goes on.
pub(crate) fn until<T: Send + 'static>(
    deadline: Instant,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, outcome) = mpsc::channel();
    start(move || drop(sender.send(work())));
    receive(&outcome, deadline).ok()
}

/// The next message, if it comes by the `deadline`.
pub(crate) fn receive<T>(
    channel: &mpsc::Receiver<T>,
    deadline: Instant,
) -> Result<T, mpsc::RecvTimeoutError> {
    channel.recv_timeout(deadline.saturating_duration_since(Instant::now()))
}

/// Waits for all work, so that no load or clean-up is cut short.
pub(crate) fn finish() {
    drop(WORKING.write());
}
