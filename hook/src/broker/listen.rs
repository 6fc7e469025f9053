//! The broker's first process: it accepts connections, and forks a worker for each.
//!
//! It reads no message, and waits for no user. Each user has a few turns, so a flood queues only behind
//! itself.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, PipeReader, Read};
use std::os::fd::FromRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, process, thread};

use allocator_lib::files::make_dir;
use anyhow::{Context, Result, ensure};
use devlease_config::load_socket;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::message::{self, Reply};
use super::peer::{self, Party, Socket};
use super::worker::Worker;

/// The connections that one user may have. Each request in the queue has one.
const MAX_CONNECTIONS: usize = 1000;

/// How many of them are worked on at once.
const TURNS: usize = 2;

/// A worker that takes longer than this waits for a vendor or a holder, and needs no turn.
const LONGEST_TURN: Duration = Duration::from_secs(1);

/// How many connections are accepted before the workers are looked at again.
const BATCH: usize = 64;

/// One user's connections.
#[derive(Default)]
struct User {
    /// Those that wait for a turn, with when they came.
    waiting: VecDeque<(UnixStream, Instant)>,
    workers: Vec<Forked>,
}

struct Forked {
    /// A byte gives up its turn, and the end is the worker's.
    news: PipeReader,
    turn_until: Instant,
}

struct Broker {
    listeners: Vec<(UnixListener, Socket)>,
    users: HashMap<Party, User>,
}

/// Serves on systemd's sockets if it has passed any, until nobody has connected for `idle`. Otherwise it
/// serves on `socket` and on the one for loads for ever. Each worker reads the config at `config` anew.
///
/// The caller must have no other thread.
pub fn serve(socket: &Path, config: Option<&Path>, idle: Duration) -> Result<()> {
    let (listeners, idle) = match from_systemd()? {
        none if none.is_empty() => (bind_both(socket)?, None),
        passed => (passed, Some(idle)),
    };
    listeners.iter().try_for_each(|(listener, _)| listener.set_nonblocking(true))?;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;

    let mut broker = Broker { listeners, users: HashMap::new() };
    while broker.await_news(idle)? {
        (0..broker.listeners.len()).for_each(|index| broker.accept(index));
        while let Some((party, socket, since)) = broker.next_turn() {
            if let Some(worker) = broker.fork(party, socket, since) {
                drop(broker);
                let _ = setrlimit(Resource::Nofile, files);
                worker.run(config);
                process::exit(0);
            }
        }
    }
    Ok(())
}

/// See sd_listen_fds(3).
#[expect(unsafe_code, reason = "it takes over an inherited descriptor")]
fn from_systemd() -> io::Result<Vec<(UnixListener, Socket)>> {
    let number = |name| env::var(name).ok()?.parse::<u32>().ok();
    let count = number("LISTEN_FDS").filter(|_| number("LISTEN_PID") == Some(process::id()));
    let take = |index: u32| {
        // SAFETY: systemd has passed this descriptor to this very process, which takes it only here.
        let listener = unsafe { UnixListener::from_raw_fd(3 + index.cast_signed()) };
        fcntl_setfd(&listener, FdFlags::CLOEXEC)?;
        // By its path and not its place, since a drop-in may list them in any order.
        let address = listener.local_addr()?;
        let is_for_loads = address
            .as_pathname()
            .is_some_and(|path| path.parent().is_some_and(|folder| load_socket(folder) == path));
        Ok((listener, if is_for_loads { Socket::Loads } else { Socket::Main }))
    };
    (0..count.unwrap_or(0)).map(take).collect()
}

fn bind_both(main: &Path) -> Result<Vec<(UnixListener, Socket)>> {
    let loads = load_socket(main);
    let on = |path: &Path, socket| {
        path.parent().map_or(Ok(()), |folder| make_dir(folder, 0o755))?;
        anyhow::Ok((bind(path)?, socket))
    };
    let both = [(main, Socket::Main), (&loads, Socket::Loads)].into_iter();
    both.map(|(path, socket)| {
        on(path, socket).with_context(|| format!("cannot listen on {path:?}"))
    })
    .collect()
}

fn bind(path: &Path) -> Result<UnixListener> {
    if path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
        // A worker that was forked just as its broker was killed has the socket for a moment longer.
        let patience = Instant::now() + Duration::from_secs(1);
        while UnixStream::connect(path).is_ok() {
            ensure!(Instant::now() < patience, "a broker is listening there already");
            thread::sleep(Duration::from_millis(100));
        }
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

impl Broker {
    /// Sleeps until there is something to do. Returns false if there was nothing for `idle`.
    fn await_news(&mut self, idle: Option<Duration>) -> io::Result<bool> {
        let now = Instant::now();
        let held_up = self.users.values().filter(|user| !user.waiting.is_empty());
        let turns = held_up.flat_map(|user| &user.workers).map(|it| it.turn_until);
        let next_turn = turns.filter(|until| now < *until).min().map(|until| until - now);
        let is_due = self.users.values().any(User::is_due);
        let limit = match () {
            () if self.users.is_empty() => idle,
            () if is_due => Some(Duration::ZERO),
            () => next_turn,
        };
        let limit = limit.map(Timespec::try_from).transpose().map_err(io::Error::other)?;

        let workers = self.users.values().flat_map(|user| &user.workers);
        let mut fds: Vec<_> = workers.map(|it| PollFd::new(&it.news, PollFlags::IN)).collect();
        fds.extend(self.listeners.iter().map(|(it, _)| PollFd::new(it, PollFlags::IN)));
        if retry_on_intr(|| poll(&mut fds, limit.as_ref()))? == 0 && self.users.is_empty() {
            return Ok(false);
        }
        let has_news: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let mut has_news = has_news.into_iter();
        for user in self.users.values_mut() {
            user.workers.retain_mut(|worker| has_news.next() != Some(true) || worker.goes_on());
        }
        self.users.retain(|_, user| !user.waiting.is_empty() || !user.workers.is_empty());
        // A worker's pipe closes just before it can be reaped, so the last one waits for the next round.
        while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|it| it != WaitStatus::StillAlive)
        {
        }
        Ok(true)
    }

    fn accept(&mut self, index: usize) {
        let (listener, at) = &self.listeners[index];
        for _ in 0..BATCH {
            let socket = match listener.accept() {
                Ok((socket, _)) => socket,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    log::warn!("the broker cannot accept a connection: {error}");
                    return std::thread::sleep(LONGEST_TURN / 10);
                }
            };
            let Ok(party) = peer::party(&socket, *at) else { continue };
            let user = self.users.entry(party).or_default();
            if user.waiting.len() + user.workers.len() < MAX_CONNECTIONS {
                user.waiting.push_back((socket, Instant::now()));
            } else {
                refuse(
                    &socket,
                    format!(
                        "you have {MAX_CONNECTIONS} connections to the broker, which is the limit for one \
                     user. Each request in the queue has one"
                    ),
                );
            }
        }
    }

    fn next_turn(&mut self) -> Option<(Party, UnixStream, Instant)> {
        let (party, user) = self.users.iter_mut().find(|(_, user)| user.is_due())?;
        user.waiting.pop_front().map(|(socket, since)| (*party, socket, since))
    }

    /// Returns a worker only in the new process.
    #[expect(
        unsafe_code,
        reason = "a fork is quicker than a start, and a worker can be killed alone"
    )]
    fn fork(&mut self, party: Party, socket: UnixStream, since: Instant) -> Option<Worker> {
        // SAFETY: this process has no other thread, so the child's memory and locks are sound.
        let forked = io::pipe().and_then(|pipe| Ok((pipe, unsafe { fork() }?)));
        match forked {
            Ok(((_, news), ForkResult::Child)) => {
                return Some(Worker::new(socket, party, since, news));
            }
            Ok(((news, _), ForkResult::Parent { .. })) => {
                let worker = Forked { news, turn_until: Instant::now() + LONGEST_TURN };
                self.users.entry(party).or_default().workers.push(worker);
            }
            Err(error) => refuse(&socket, format!("the broker cannot start a worker: {error}")),
        }
        None
    }
}

impl User {
    fn is_due(&self) -> bool {
        let now = Instant::now();
        let at_work = self.workers.iter().filter(|worker| now < worker.turn_until);
        !self.waiting.is_empty() && at_work.count() < TURNS
    }
}

impl Forked {
    fn goes_on(&mut self) -> bool {
        self.turn_until = Instant::now();
        self.news.read(&mut [0; 64]).is_ok_and(|bytes| bytes > 0)
    }
}

/// A new connection has room for this, so it doesn't wait.
fn refuse(socket: &UnixStream, why: String) {
    let _ = message::send(socket, &Reply::Failed(why), &[]);
}
