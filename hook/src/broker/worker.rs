//! A worker: root's process for one connection. For a request in the queue, it is the waiter.

use std::io::{PipeWriter, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use allocator_lib::host::person_behind;
use allocator_lib::{
    Account, AcquireError, Allocator, Asking, Caller, Cancel, Lease, LeaseId, LifeSigns, Liveness,
    Load, Owner, OwnerKind, Process, Progress, Request, crash_point,
};
use anyhow::{Context, Result, ensure};
use devlease_config::Config;
use devlease_ip::{HandedCatalogue, HandedFile};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use serde_json::{Value, to_value};

use super::message::{self, Ask, Holder, Kind, PATIENCE, Reply};
use super::operations;
use super::peer::{self, Party};
use crate::oci;
use crate::progress::has_room;
use crate::replug::Live;

/// How long a pending lease waits for its container.
const PENDING_TIME: Duration = Duration::from_secs(30);

/// The leases that one user may have besides those with devices. Every start on the host reads them.
const MAX_EMPTY: usize = 100;

pub(super) struct Worker {
    line: Arc<Line>,
    party: Party,
    /// When its connection came.
    since: Instant,
}

/// The ways to the user's program, and to the broker's first process.
struct Line {
    socket: UnixStream,
    news: PipeWriter,
    /// Keeps the lines of cards that are loaded side by side apart.
    is_sending: Mutex<()>,
}

/// A worker that knows who asks.
struct Session {
    line: Arc<Line>,
    caller: Caller,
    allocator: Allocator,
    config: Config,
}

impl Worker {
    pub(super) fn new(socket: UnixStream, party: Party, since: Instant, news: PipeWriter) -> Self {
        Self { line: Arc::new(Line { socket, news, is_sending: Mutex::default() }), party, since }
    }

    pub(super) fn run(self, config: Option<&Path>) {
        let Err(error) = self.serve(config) else { return };
        let why = format!("{error:#}");
        let is_refusal =
            error.downcast_ref().is_some_and(|it| !matches!(it, AcquireError::Store(_)));
        let _ = self.line.reply(if is_refusal { Reply::Refused(why) } else { Reply::Failed(why) });
    }

    fn serve(&self, config: Option<&Path>) -> Result<()> {
        let socket = &self.line.socket;
        socket.set_write_timeout(Some(PATIENCE))?;
        let (ask, descriptors) = Ask::receive(socket, self.since + PATIENCE)?;
        let mut descriptors = descriptors.into_iter();
        let is_users = matches!(self.party, Party::User(_));
        ensure!(
            is_users || matches!(ask, Ask::Load { .. } | Ask::MaxIpSize),
            "this socket takes only loads"
        );
        let (caller, config) = (peer::caller(socket)?, Config::load(config)?);
        let session = Session {
            line: self.line.clone(),
            caller,
            allocator: oci::allocator(&config)?,
            config,
        };
        let mut process = || peer::process(descriptors.next().as_ref(), &session.caller);
        let answer = match ask {
            Ask::Lease { kind, holder, request, limits, unfit, ip, signatures } => {
                let mut request = session.allocator.request(&request)?;
                request.limits = limits;
                request.claims.iter_mut().zip(unfit).for_each(|(claim, it)| claim.unfit = it);
                let process = process()?;
                let file = ip
                    .map(|ip| HandedFile::received(ip, signatures, descriptors.next()))
                    .transpose()?;
                return session.lease(kind, holder, &request, process, file);
            }
            Ask::Load { ip, devices, signatures } => {
                let file = HandedFile::received(ip.clone(), signatures, descriptors.next())?;
                let (process, progress) =
                    (peer::sender(socket, &file)?, Some(self.line.progress()));
                let caller = is_users.then(|| session.caller.clone());
                let (allocator, load) = (
                    session.allocator_with(file)?,
                    Load { ip, devices, process, caller, progress },
                );
                to_value(allocator.load(&load, &Live(&allocator))?)?
            }
            Ask::MaxIpSize => session.config.max_ip_size.into(),
            Ask::Start { lease, holder } => session.start(&lease, holder, process()?)?.into(),
            Ask::Enter { lease } => to_value(session.enter(&lease, process()?)?)?,
            Ask::Do(operation) => {
                operations::perform(operation, &session.allocator, &session.caller)?
            }
        };
        self.line.reply(Reply::Done(answer))
    }
}

impl Line {
    fn reply(&self, reply: Reply) -> Result<()> {
        Ok(message::send(&self.socket, &reply, &[])?)
    }

    /// A program that has been stopped misses lines, and holds up no load.
    fn progress(self: &Arc<Self>) -> Progress {
        let line = self.clone();
        Progress::new(move |words| {
            let _turn = line.is_sending.lock();
            if has_room(&line.socket) {
                let _ = line.reply(Reply::Progress(words.into()));
            }
        })
    }

    fn give_up_turn(&self) {
        let _ = (&self.news).write(&[0]);
    }
}

impl Session {
    /// An allocator that also knows `file`, and keeps that in memory for as long as it lives.
    fn allocator_with(&self, file: HandedFile) -> Result<Allocator> {
        let catalogue = HandedCatalogue::new(self.config.catalogue(), file);
        Ok(oci::allocator(&self.config)?.with_catalogue(Arc::new(catalogue)))
    }

    fn lease(
        &self,
        kind: Kind,
        holder: Holder,
        request: &Request,
        process: Process,
        file: Option<HandedFile>,
    ) -> Result<()> {
        self.check_room()?;
        let asking = self.asking(process.watch().context("the process has ended")?)?;
        let asking = Asking { own_ip: file.as_ref().map(|file| file.name().clone()), ..asking };
        let with_file = file.map(|file| self.allocator_with(file)).transpose()?;
        let allocator = with_file.as_ref().unwrap_or(&self.allocator);
        let (id, answer) = if kind == Kind::Hold {
            let lease = allocator.hold(process, holder.name, request, &asking)?;
            (lease.id.clone(), to_value(lease)?)
        } else {
            let to_enclose = (kind == Kind::Command).then_some(process);
            let asking = Asking { is_pending: kind == Kind::Pending, to_enclose, ..asking };
            let grant =
                allocator.acquire_with(&self.owner(kind, holder, process), request, &asking)?;
            (grant.lease.clone(), to_value(grant)?)
        };
        drop(with_file);
        crash_point("broker-leased");
        // Until it has the answer, the user's program has not touched the devices.
        self.deliver(kind, &id, process, answer)
            .inspect_err(|_| drop(self.allocator.release(&id)))?;
        self.stay_while_nodes_are_open(&id)
    }

    fn check_room(&self) -> Result<()> {
        let is_counted =
            |it: &&Lease| it.devices.is_empty() && it.account == Account::Uid(self.caller.uid);
        let is_full =
            || anyhow::Ok(self.allocator.leases()?.iter().filter(is_counted).count() >= MAX_EMPTY);
        if is_full()? {
            self.allocator.reclaim()?;
            ensure!(
                !is_full()?,
                "you have {MAX_EMPTY} leases that hold no device, such as joiners, which is the limit"
            );
        }
        Ok(())
    }

    /// The wait ends when the program hangs up, or its process `exit`s.
    fn asking(&self, exit: OwnedFd) -> Result<Asking> {
        let (cancel, line) = (Cancel::new()?, self.line.clone());
        let (sign, watched) = (cancel.clone(), line.clone());
        thread::Builder::new().spawn(move || {
            let mut fds =
                [PollFd::new(&watched.socket, PollFlags::RDHUP), PollFd::new(&exit, PollFlags::IN)];
            let _ = retry_on_intr(|| poll(&mut fds, None));
            sign.cancel("whoever asked has gone");
        })?;
        let tell = move |words: &str| {
            line.give_up_turn();
            let _ = line.reply(Reply::Waiting(words.into()));
        };
        let (caller, cancel) = (Some(self.caller.clone()), Some(cancel));
        let progress = Some(self.line.progress());
        Ok(Asking { caller, cancel, progress, on_wait: Some(Arc::new(tell)), ..Asking::default() })
    }

    /// Its life signs are the broker's own findings, since root acts on them.
    fn owner(&self, kind: Kind, holder: Holder, process: Process) -> Owner {
        let mut owner = match kind {
            Kind::Command => Owner::new(
                OwnerKind::Process,
                format!("pid-{}", process.pid()),
                LifeSigns::of(process),
            ),
            _ => Owner::new(OwnerKind::Container, holder.id, LifeSigns::starting(process)),
        };
        owner.scope = match kind {
            Kind::Command => holder.scope,
            _ => format!("user-{}", self.caller.uid),
        };
        (owner.name, owner.image, owner.program) = (holder.name, holder.image, holder.program);
        let uid = self.caller.uid;
        owner.runs_as = holder.runs_as.filter(|id| *id != uid && person_behind(*id) == uid);
        // Its user can bind any node of the host into it.
        owner.unconfined = true;
        owner
    }

    fn deliver(&self, kind: Kind, id: &LeaseId, process: Process, answer: Value) -> Result<()> {
        let is_held = match kind {
            Kind::Command => self.allocator.enclose(id, process).map(|()| true)?,
            Kind::Pending => self.allocator.bind(id, LifeSigns::default().or_for(PENDING_TIME))?,
            Kind::Container | Kind::Hold => true,
        };
        ensure!(is_held, "the lease was ended before its holder began");
        self.line.reply(Reply::Done(answer))
    }

    /// Gives the caller's lease to the container whose first process is `init`, unless it has one.
    fn start(&self, id: &LeaseId, holder: Option<Holder>, init: Process) -> Result<bool> {
        let Some(lease) = self.allocator.lease(id)? else { return Ok(false) };
        if !self.caller.may_change(&lease.account) {
            return Err(AcquireError::not_yours(&lease.owner).into());
        }
        if lease.owner.kind != OwnerKind::Container || lease.owner.life.process().is_some() {
            return Ok(lease.owner.life.process() == Some(init));
        }
        let is_its = match holder.filter(|_| lease.is_pending()) {
            Some(holder) => {
                let mut heir = self.owner(Kind::Container, holder, init);
                heir.life = LifeSigns::of(init);
                self.allocator.hand_over(id, &heir)?
            }
            None => {
                !lease.is_pending() && self.allocator.bind(id, lease.owner.life.or_process(init))?
            }
        };
        if is_its {
            self.allocator.admit(id, init)?;
        }
        Ok(is_its)
    }

    fn enter(&self, id: &LeaseId, process: Process) -> Result<()> {
        match self.allocator.lease(id)? {
            Some(lease) if !self.caller.may_change(&lease.account) => {
                Err(AcquireError::not_yours(&lease.owner).into())
            }
            _ => self.allocator.let_in(id, process),
        }
    }

    /// A right to open a node and a limiter must end with their lease, even if the user's own devlease is killed.
    fn stay_while_nodes_are_open(&self, id: &LeaseId) -> Result<()> {
        if self
            .allocator
            .lease(id)?
            .is_some_and(|it| it.access.opens_nodes() || it.access.is_limited())
        {
            self.line.give_up_turn();
            let _ = self.line.socket.shutdown(std::net::Shutdown::Both);
            let is_inside = |it: &Lease| it.id == *id || it.joins.as_ref() == Some(id);
            let lives = |it: &Lease| self.allocator.liveness(&it.owner) != Liveness::Dead;
            while let Some(live) =
                self.allocator.leases()?.iter().find(|it| is_inside(it) && lives(it))
            {
                self.allocator.outwait(&live.id, None)?;
            }
            self.allocator.release(id)?;
        }
        Ok(())
    }
}
