//! What is said on the broker's socket: lines of JSON, and with the first perhaps a pidfd and a file.
//!
//! No field is a path, a PID or a variable, and texts are only requests and names to show.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant, SystemTime};

use allocator_lib::{BookingName, DeviceId, DeviceRef, IpId, LeaseId, Owner, OwnerKind, numa};
use anyhow::{Context, Result, bail, ensure};
use devlease_ip::Signature;
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The longest message that the broker reads.
pub const MAX_BYTES: usize = 16 << 10;

/// How long a program has to send its message, and to take each reply.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// The longest name of a holder, or of its image or program.
const MAX_NAME_CHARS: usize = 200;

/// A pidfd and a file.
const MAX_DESCRIPTORS: usize = 2;

/// What a user asks of the broker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[allow(missing_docs, reason = "the fields are the arguments of the allocator's methods")]
pub enum Ask {
    /// A lease, for the process whose pidfd comes with it. With an `ip`, that file comes second.
    Lease {
        kind: Kind,
        holder: Holder,
        request: String,
        limits: numa::Limits,
        /// For each claim, if any has some.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        unfit: Vec<Vec<DeviceId>>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        ip: Option<IpId>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        signatures: Vec<Signature>,
    },
    /// Loads the file that comes with it onto cards of the process that has connected.
    Load {
        ip: IpId,
        devices: Vec<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        signatures: Vec<Signature>,
    },
    /// The size of the largest file, for a container, which has no config to look in.
    MaxIpSize,
    /// Gives a lease to the container whose first process's pidfd comes with it. A pending lease also
    /// learns whose it is.
    Start { lease: LeaseId, holder: Option<Holder> },
    /// Lets the process whose pidfd comes with it into the cgroup that was made for a lease's container.
    Enter { lease: LeaseId },
    /// Anything that concerns no process.
    Do(Operation),
}

/// What a user can have done without naming a process.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[allow(missing_docs, reason = "they are the allocator's methods, with their arguments")]
pub enum Operation {
    Status,
    Explain { request: String },
    GiveBack { lease: LeaseId },
    Cancel { waiter: LeaseId },
    CallOffEndings,
    Extend { lease: LeaseId, time: Duration },
    Book { request: String, from: SystemTime, name: Option<BookingName> },
    Unbook { name: BookingName },
    Evict { lease: LeaseId, grace: Duration, timeout: Duration, force: bool },
    EvictStrays { device: DeviceRef, grace: Duration, timeout: Duration },
}

/// What the process that asks for a lease is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// It will become the command.
    Command,
    /// It is about to create the container.
    Container,
    /// It writes the spec of a container that another program will create.
    Pending,
    /// It waits for a hold.
    Hold,
}

/// What a holder says of itself. It is shown, and never acted on unless the broker can verify it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs, reason = "the fields are those of Owner")]
pub struct Holder {
    pub id: String,
    /// What a command's supervisor finds its lease by.
    pub scope: String,
    pub name: Option<String>,
    pub image: Option<String>,
    pub program: Option<String>,
    pub runs_as: Option<u32>,
}

impl From<&Owner> for Holder {
    fn from(owner: &Owner) -> Self {
        let Owner { id, name, image, program, runs_as, .. } = owner.clone();
        let scope =
            if owner.kind == OwnerKind::Process { owner.scope.clone() } else { String::new() };
        Self { id, scope, name, image, program, runs_as }
    }
}

/// What the broker answers. All but the first two are its last word.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reply {
    /// Where the request stands in the queue.
    Waiting(String),
    /// A line on how a load goes.
    Progress(String),
    Done(Value),
    /// The host's rules or its devices stood in the way.
    Refused(String),
    /// The message, the config or the store was at fault.
    Failed(String),
}

impl Ask {
    /// Reads one message, without its line break.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= MAX_BYTES, "the message is longer than {MAX_BYTES} bytes");
        let ask = serde_json::from_slice(bytes).context(
            "the broker cannot read the message. Is this devlease the one that root installed?",
        )?;
        if let Self::Lease { holder, .. } | Self::Start { holder: Some(holder), .. } = &ask {
            let names = [&holder.name, &holder.image, &holder.program].into_iter().flatten();
            let longest =
                names.chain([&holder.id, &holder.scope]).map(|name| name.chars().count()).max();
            ensure!(
                longest <= Some(MAX_NAME_CHARS),
                "a holder's name has more than {MAX_NAME_CHARS} characters"
            );
        }
        Ok(ask)
    }

    /// Waits for a message until `deadline`. Of the descriptors that come with it, the first two are kept.
    pub(super) fn receive(socket: &UnixStream, deadline: Instant) -> Result<(Self, Vec<OwnedFd>)> {
        let (mut bytes, mut length, mut descriptors) = (vec![0; MAX_BYTES + 1], 0, Vec::new());
        while length < bytes.len() && !bytes[..length].contains(&b'\n') {
            // A message that has waited for its turn is read even after the deadline.
            let left = deadline.saturating_duration_since(Instant::now());
            socket.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
            let mut space =
                [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
            let mut extra = RecvAncillaryBuffer::new(&mut space);
            let rest = &mut [IoSliceMut::new(&mut bytes[length..])];
            length += match recvmsg(socket, rest, &mut extra, RecvFlags::CMSG_CLOEXEC) {
                Ok(received) if received.bytes == 0 => bail!("the message ends too early"),
                Ok(received) => received.bytes,
                Err(Errno::AGAIN) => bail!("no whole message came within {PATIENCE:?}"),
                Err(Errno::INTR) => 0,
                Err(error) => return Err(error.into()),
            };
            if let Some(RecvAncillaryMessage::ScmRights(all)) = extra.drain().next() {
                descriptors.extend(all);
                descriptors.truncate(MAX_DESCRIPTORS);
            }
        }
        let line = bytes[..length].split(|byte| *byte == b'\n').next().unwrap_or_default();
        Ok((Self::parse(line)?, descriptors))
    }
}

/// Sends one line, and `descriptors` with it.
pub(super) fn send(
    socket: &UnixStream,
    message: &impl Serialize,
    mut descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    let mut rest = &line[..];
    while !rest.is_empty() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut extra = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            extra.push(SendAncillaryMessage::ScmRights(std::mem::take(&mut descriptors)));
        }
        rest = &rest[sendmsg(socket, &[IoSlice::new(rest)], &mut extra, SendFlags::NOSIGNAL)?..];
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_broker_message() {
        devlease_fuzz::seeds(include_str!("../../../fuzz/messages.jsonl").lines()).bytes(|bytes| {
            let Ok(ask) = Ask::parse(bytes) else { return false };
            assert_eq!(
                serde_json::from_slice::<Ask>(&serde_json::to_vec(&ask).unwrap()).unwrap(),
                ask
            );
            true
        });
    }
}
