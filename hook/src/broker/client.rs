//! One exchange with the broker.

use std::io::{self, BufRead, BufReader};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use allocator_lib::{AcquireError, Asking};
use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use serde_json::Value;

use super::message::{self, Ask, Reply};

/// The broker didn't get as far as judging a request.
#[derive(Debug, thiserror::Error)]
pub enum BrokerError {
    /// It isn't there.
    #[error(
        "cannot reach the broker at {0:?}, which ordinary users need: {1}. Ask the operator to run \
         `systemctl start devlease.socket` or, without systemd, `devlease serve`"
    )]
    Absent(PathBuf, io::Error),
    /// It has gone.
    #[error("the broker ended before it had answered. Try again")]
    Gone,
    /// It has said why.
    #[error("{0}")]
    Failed(String),
}

/// Sends `ask`, and returns the answer. `asking` hears of a wait and of a load, and can end the wait.
pub(super) fn ask(
    path: &Path,
    ask: &Ask,
    descriptors: &[BorrowedFd<'_>],
    asking: &Asking,
) -> Result<Value> {
    let socket =
        UnixStream::connect(reachable(path)).map_err(|it| BrokerError::Absent(path.into(), it))?;
    // If the broker has refused already, its reason is there to be read.
    let _ = message::send(&socket, ask, descriptors);
    let (mut replies, mut cancel) = (BufReader::new(&socket), asking.cancel.as_ref());
    loop {
        if let Some(sign) = cancel.filter(|_| replies.buffer().is_empty()) {
            let mut fds = [PollFd::new(&socket, PollFlags::IN), PollFd::new(sign, PollFlags::IN)];
            retry_on_intr(|| poll(&mut fds, None))?;
            if sign.reason().is_some() {
                // The broker answers once the request has left the queue.
                let _ = socket.shutdown(std::net::Shutdown::Write);
                cancel = None;
            }
        }
        let mut line = String::new();
        let _ = replies.read_line(&mut line);
        match serde_json::from_str(&line).map_err(|_| BrokerError::Gone)? {
            Reply::Waiting(words) => asking.on_wait.iter().for_each(|tell| tell(&words)),
            Reply::Progress(line) => asking.progress.iter().for_each(|it| it.tell(&line)),
            Reply::Done(answer) => return Ok(answer),
            Reply::Failed(why) => return Err(BrokerError::Failed(why).into()),
            Reply::Refused(why) => {
                let reason = asking.cancel.as_ref().and_then(|cancel| cancel.reason());
                let cancelled = reason.map(|reason| AcquireError::Cancelled(Some(reason.into())));
                return Err(cancelled.unwrap_or(AcquireError::Impossible(why.into())).into());
            }
        }
    }
}

/// Where this process finds the host's `path`. Rootless Docker's `/run` has links to what was there at
/// its start, and the real one in `.ro*`.
pub(super) fn reachable(path: &Path) -> PathBuf {
    let elsewhere = |below: &Path| {
        let entries = std::fs::read_dir("/run").into_iter().flatten().flatten();
        let real = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b".ro"));
        real.map(|it| it.path().join(below)).find(|it| it.exists())
    };
    let missing = path.strip_prefix("/run").ok().filter(|_| !path.exists());
    missing.and_then(elsewhere).unwrap_or_else(|| path.into())
}
