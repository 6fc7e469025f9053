//! A time limit for a system call that has none, such as `flock`.

#![allow(unsafe_code)]

use std::io;
use std::time::Duration;

use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, SigmaskHow, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

/// It is ignored by default, and so a handler that does nothing changes nothing else.
const SIGNAL: Signal = Signal::SIGURG;

/// The signal is repeated, since the first may come before the call has begun.
const AGAIN: Duration = Duration::from_millis(10);

/// Runs `work`, whose system calls are interrupted from `limit` on.
pub(super) fn interrupted_after<T>(limit: Duration, work: impl FnOnce() -> T) -> io::Result<T> {
    extern "C" fn nothing(_: nix::libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(nothing), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(SIGNAL, &action) }?;
    let thread_id = rustix::thread::gettid().as_raw_nonzero().get();
    let to_us = SigevNotify::SigevThreadId { signal: SIGNAL, thread_id, si_value: 0 };
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(to_us))?;
    let first = limit.clamp(Duration::from_nanos(1), Duration::from_secs(u32::MAX.into()));
    timer
        .set(Expiration::IntervalDelayed(first.into(), AGAIN.into()), TimerSetTimeFlags::empty())?;
    let mask = SigSet::from(SIGNAL).thread_swap_mask(SigmaskHow::SIG_UNBLOCK)?;
    let outcome = work();
    drop(timer);
    mask.thread_set_mask()?;
    Ok(outcome)
}
