//! Reads what a tool prints, for as long as it runs and may.

use std::io::{PipeReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::MAX_OUTPUT_BYTES;
use crate::host::{Lines, Progress};

/// The longest time between two looks at whether the tool has exited.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

const SHORTEST_PAUSE: Duration = Duration::from_micros(100);

/// A tool's standard output or error.
pub(super) struct Stream {
    /// There is none after its end.
    pipe: Option<PipeReader>,
    printed: Vec<u8>,
    shown: Option<Lines>,
}

impl Stream {
    pub(super) fn new(pipe: PipeReader, progress: Option<&Progress>) -> Self {
        Self { pipe: Some(pipe), printed: Vec::new(), shown: progress.cloned().map(Lines::new) }
    }

    /// All that it has printed.
    pub(super) fn into_text(mut self) -> String {
        self.shown.iter_mut().for_each(|lines| lines.add(b"\n"));
        String::from_utf8_lossy(&self.printed).into_owned()
    }

    fn read(&mut self) -> Result<()> {
        let mut buffer = [0; 1 << 14];
        let count = self.pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut buffer))?;
        self.pipe.take_if(|_| count == 0);
        self.printed.extend_from_slice(&buffer[..count]);
        self.shown.iter_mut().for_each(|lines| lines.add(&buffer[..count]));
        ensure!(
            self.printed.len() <= MAX_OUTPUT_BYTES,
            "printed more than {} MiB, and was killed",
            MAX_OUTPUT_BYTES >> 20
        );
        Ok(())
    }
}

/// Reads both streams until the child has exited and they hold no more. Something that the child
/// left behind may keep them open, so their end is not waited for.
pub(super) fn collect(
    child: &mut Child,
    streams: &mut [Stream; 2],
    deadline: Instant,
    limit: Duration,
) -> Result<()> {
    let mut pause = SHORTEST_PAUSE;
    loop {
        let exited = child.try_wait()?;
        let is_late = Instant::now() >= deadline;
        let timeout = Timespec::try_from(if exited.is_some() { Duration::ZERO } else { pause })?;
        let pipes = streams.iter().filter_map(|stream| stream.pipe.as_ref());
        let mut fds: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut fds, Some(&timeout)))?;
        let ready: Vec<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        if !ready.contains(&true) {
            // A signal after the deadline is the supervisor's.
            if exited.is_some_and(|status| status.signal().is_none() || !is_late) {
                return Ok(());
            }
            if pause == LONGEST_PAUSE {
                streams.iter_mut().filter_map(|it| it.shown.as_mut()).for_each(Lines::pause);
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        let open = streams.iter_mut().filter(|stream| stream.pipe.is_some());
        for (stream, _) in open.zip(ready).filter(|(_, ready)| *ready) {
            stream.read()?;
            if stream.pipe.is_none() {
                pause = SHORTEST_PAUSE;
            }
        }
        if is_late {
            bail!("did not finish in {}, and was killed", rounded(limit));
        }
    }
}

/// A limit may be what was left of another, down to the nanosecond.
fn rounded(limit: Duration) -> humantime::FormattedDuration {
    let step = if limit < Duration::from_secs(1) { 1 } else { 100 };
    let millis = u64::try_from(limit.as_millis()).unwrap_or(u64::MAX);
    humantime::format_duration(Duration::from_millis(millis.saturating_add(step / 2) / step * step))
}
