//! Who is at the other end of a connection, as the kernel reports it.

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use allocator_lib::host::{first_of_range, person_behind};
use allocator_lib::{Caller, Process};
use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{getsockopt, sockopt};
use rustix::fs::{fstat, stat};

/// `NGROUPS_MAX`.
const MAX_GROUPS: usize = 65536;

/// Which of the broker's sockets a connection has come to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Socket {
    /// The one for the host's users.
    Main,
    /// The one for containers' loads.
    Loads,
}

/// Whose turns and limits a connection counts against.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Party {
    User(u32),
    /// A user's connections to the socket for loads, where a container can have the same id.
    Loader(u32),
    /// One of root's containers, which can take any id, by its PID namespace.
    Container(u64),
}

pub(super) fn party(socket: &UnixStream, at: Socket) -> io::Result<Party> {
    let user = first_of_range(getsockopt(socket, sockopt::PeerCredentials)?.uid());
    if at == Socket::Main {
        return Ok(Party::User(user));
    }
    let (peer, us) = (connected(socket)?, Process::current()?);
    let is_ours = |kind| peer.namespace(kind) == us.namespace(kind);
    let container = peer.namespace("pid").filter(|_| is_ours("user") && !is_ours("pid"));
    Ok(container.map_or(Party::Loader(user), Party::Container))
}

/// The process that now has the PID of the one that connected.
fn connected(socket: &UnixStream) -> io::Result<Process> {
    Process::with_pid(getsockopt(socket, sockopt::PeerCredentials)?.pid().cast_unsigned())
}

/// The process that connected, and has sent `file`. One that has only come to have its PID lacks that.
pub(super) fn sender(socket: &UnixStream, file: impl AsFd) -> Result<Process> {
    let (process, sent) = (connected(socket)?, fstat(file)?);
    let is_it = |entry: fs::DirEntry| {
        // Only files in memory are looked at, as any other could be on a file system that hangs.
        fs::read_link(entry.path())
            .is_ok_and(|it| it.as_os_str().as_encoded_bytes().starts_with(b"/memfd:"))
            && stat(entry.path())
                .is_ok_and(|it| (it.st_dev, it.st_ino) == (sent.st_dev, sent.st_ino))
    };
    let has_it = fs::read_dir(format!("/proc/{}/fd", process.pid()))?.flatten().any(is_it);
    ensure!(has_it && process.watch().is_some(), "the process that sent the file has gone");
    Ok(process)
}

/// The user behind that process, with the groups that it had.
pub(super) fn caller(socket: &UnixStream) -> io::Result<Caller> {
    let peer = getsockopt(socket, sockopt::PeerCredentials)?;
    let mut gids = groups(socket)?;
    gids.push(peer.gid());
    Ok(Caller::new(person_behind(peer.uid()), gids))
}

#[expect(unsafe_code, reason = "no crate of ours wraps this option")]
fn groups(socket: &UnixStream) -> io::Result<Vec<u32>> {
    let mut gids = vec![0_u32; MAX_GROUPS];
    let mut bytes = libc::socklen_t::try_from(size_of_val(&gids[..])).map_err(io::Error::other)?;
    let (fd, buffer) = (socket.as_raw_fd(), gids.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `bytes` bytes, which `gids` has, and any are valid ids.
    Errno::result(unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &raw mut bytes)
    })?;
    gids.truncate(bytes as usize / size_of::<u32>());
    Ok(gids)
}

/// The process that `pidfd` pins, which must be the caller's own.
pub(super) fn process(pidfd: Option<&OwnedFd>, caller: &Caller) -> Result<Process> {
    let path = format!("/proc/self/fdinfo/{}", pidfd.context("no pidfd came with it")?.as_raw_fd());
    let pid = || {
        let info = fs::read_to_string(&path).ok()?;
        // It is -1 once the process has ended, and 0 for one that we can't see.
        let pid = info.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim().parse().ok();
        pid.filter(|pid| *pid > 0)
    };
    let process = pid().and_then(|pid| Process::with_pid(pid).ok());
    // Still pinned afterwards, it is no later process with the same PID.
    let process = process.filter(|_| pid().is_some());
    let process = process.context("the descriptor is no pidfd of a running process")?;
    ensure!(
        (caller.is_root || caller.owns(&process)) && process != Process::current()?,
        "process {} is not yours",
        process.pid()
    );
    Ok(process)
}
