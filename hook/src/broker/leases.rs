//! The host's leases as this program can reach them: in the store if it may write there, and otherwise
//! through the broker. Reading needs neither.

use std::ops::Deref;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use allocator_lib::host::is_host_root;
use allocator_lib::{
    Allocator, Asking, Caller, Catalogue, Grant, Lease, LeaseId, LeasedIp, LifeSigns, Load, Owner,
    OwnerKind, Process, Request, Status,
};
use anyhow::{Context, Result, ensure};
use devlease_config::Config;
use devlease_ip::{HandedCatalogue, HandedFile};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use serde::de::DeserializeOwned;
use serde_json::from_value;

use super::client::{self, BrokerError};
use super::message::{Ask, Holder, Kind, Operation};
use super::{load, operations};
use crate::oci;
use crate::replug::Live;

/// An allocator whose changes take the way that is open to this program.
pub struct Leases {
    allocator: Allocator,
    /// The broker's socket, if that is the way.
    broker: Option<PathBuf>,
    /// The file that its requests come with.
    file: Option<HandedFile>,
}

/// For looking. The methods that change something have their namesakes on [`Leases`].
impl Deref for Leases {
    type Target = Allocator;

    fn deref(&self) -> &Allocator {
        &self.allocator
    }
}

impl Leases {
    /// Those of the host that `config` describes.
    pub fn of(config: &Config) -> Result<Self> {
        let is_direct = is_host_root() || can_write(&config.state_dir);
        Ok(Self {
            allocator: oci::allocator(config)?,
            broker: (!is_direct).then(|| config.socket.clone()),
            file: None,
        })
    }

    /// Whether changes go through the broker.
    pub fn is_brokered(&self) -> bool {
        self.broker.is_some()
    }

    /// Sets where IP is found. The broker has only the operator's.
    pub fn with_catalogue(self, catalogue: Arc<dyn Catalogue>) -> Self {
        Self { allocator: self.allocator.with_catalogue(catalogue), ..self }
    }

    /// Has the cards of its requests loaded with `file`.
    pub fn with_file(self, config: &Config, file: HandedFile) -> Self {
        let catalogue = HandedCatalogue::new(config.catalogue(), file.clone());
        Self { file: Some(file), ..self.with_catalogue(Arc::new(catalogue)) }
    }

    /// See [`Allocator::load`], for this process.
    pub fn load(
        self,
        config: &Config,
        file: HandedFile,
        devices: Vec<String>,
        asking: &Asking,
    ) -> Result<Vec<LeasedIp>> {
        if let Some(socket) = &self.broker {
            return load::send(socket, &file, devices, asking);
        }
        let (ip, process) = (file.name().clone(), Process::current()?);
        let (caller, progress) = (asking.caller.clone(), asking.progress.clone());
        let Self { allocator, .. } = self.with_file(config, file);
        Ok(allocator.load(&Load { ip, devices, process, caller, progress }, &Live(&allocator))?)
    }

    /// Leases what `request` asks for to `owner`, which this process is or is about to create.
    pub fn acquire_with(&self, owner: &Owner, request: &Request, asking: &Asking) -> Result<Grant> {
        let kind = match owner.kind {
            OwnerKind::Process => Kind::Command,
            _ if asking.is_pending => Kind::Pending,
            _ => Kind::Container,
        };
        match &self.broker {
            Some(socket) => {
                let mut grant: Grant =
                    self.lease_by(socket, kind, owner.into(), request, asking)?;
                self.find_paths(&mut grant);
                Ok(grant)
            }
            None => Ok(self.allocator.acquire_with(owner, request, &self.with_its_file(asking))?),
        }
    }

    /// Has `grant` name the host's files as this process can reach them.
    pub(crate) fn find_paths(&self, grant: &mut Grant) {
        let paths = grant.mounts.iter_mut().map(|it| &mut it.host).chain(&mut grant.supply_file);
        paths.filter(|_| self.broker.is_some()).for_each(|path| *path = client::reachable(path));
    }

    /// See [`Allocator::hold`].
    pub fn hold(&self, name: Option<String>, request: &Request, asking: &Asking) -> Result<Lease> {
        match &self.broker {
            Some(socket) => self.lease_by(
                socket,
                Kind::Hold,
                Holder { name, ..Holder::default() },
                request,
                asking,
            ),
            None => Ok(self.allocator.hold(
                Process::current()?,
                name,
                request,
                &self.with_its_file(asking),
            )?),
        }
    }

    /// See [`Allocator::bind`]. The broker takes only a container's process, and knows the other signs
    /// itself.
    pub fn bind(&self, id: &LeaseId, life: LifeSigns) -> Result<bool> {
        match (&self.broker, life.process()) {
            (Some(socket), Some(init)) => start(socket, id, None, init),
            (Some(_), None) => Ok(true),
            (None, _) => Ok(self.allocator.bind(id, life)?),
        }
    }

    /// See [`Allocator::hand_over`].
    pub fn hand_over(&self, id: &LeaseId, heir: &Owner) -> Result<bool> {
        match (&self.broker, heir.life.process()) {
            (Some(socket), Some(init)) => start(socket, id, Some(heir.into()), init),
            (Some(_), None) => self.release(id),
            (None, _) => Ok(self.allocator.hand_over(id, heir)?),
        }
    }

    /// See [`Allocator::admit`]. The broker does that when it first hears of a container's process.
    pub fn admit(&self, id: &LeaseId, init: Process) -> Result<()> {
        let Some(socket) = &self.broker else { return self.allocator.admit(id, init) };
        ensure!(start(socket, id, None, init)?, "the lease was ended before its holder began");
        Ok(())
    }

    /// See [`Allocator::let_in`].
    pub fn let_in(&self, id: &LeaseId, process: Process) -> Result<()> {
        match &self.broker {
            None => self.allocator.let_in(id, process),
            Some(socket) if self.lease(id)?.is_some_and(|it| it.access.is_enclosed()) => {
                let ask = Ask::Enter { lease: id.clone() };
                let pidfd = process.watch().context("the process has ended")?;
                client::ask(socket, &ask, &[pidfd.as_fd()], &Asking::default()).map(drop)
            }
            Some(_) => Ok(()),
        }
    }

    /// See [`Allocator::release`]. The broker takes nobody's word that a holder has ended.
    pub fn release(&self, id: &LeaseId) -> Result<bool> {
        match self.broker {
            Some(_) => self.perform(Operation::GiveBack { lease: id.clone() }),
            None => Ok(self.allocator.release(id)?),
        }
    }

    /// See [`Allocator::release_if_dead`].
    pub fn release_if_dead(&self, id: &LeaseId) -> Result<bool> {
        if self.is_brokered() {
            self.release(id)
        } else {
            Ok(self.allocator.release_if_dead(id)?)
        }
    }

    /// See [`Allocator::status`].
    pub fn status(&self) -> Result<Status> {
        self.look(Operation::Status)
    }

    /// Has `operation` done for the user of this process.
    pub fn perform<T: DeserializeOwned>(&self, operation: Operation) -> Result<T> {
        Ok(from_value(match &self.broker {
            Some(socket) => client::ask(socket, &Ask::Do(operation), &[], &Asking::default())?,
            None => operations::perform(operation, &self.allocator, &Caller::current())?,
        })?)
    }

    /// The same for one that only looks. Root sees more, but without a broker the user's own eyes will do.
    pub fn look<T: DeserializeOwned>(&self, operation: Operation) -> Result<T> {
        match self.perform(operation.clone()) {
            Err(error) if error.is::<BrokerError>() => Ok(from_value(operations::perform(
                operation,
                &self.allocator,
                &Caller::current(),
            )?)?),
            answer => answer,
        }
    }

    fn with_its_file(&self, asking: &Asking) -> Asking {
        Asking { own_ip: self.file.as_ref().map(|file| file.name().clone()), ..asking.clone() }
    }

    fn lease_by<T: DeserializeOwned>(
        &self,
        socket: &Path,
        kind: Kind,
        holder: Holder,
        request: &Request,
        asking: &Asking,
    ) -> Result<T> {
        let mut unfit: Vec<_> = request.claims.iter().map(|claim| claim.unfit.clone()).collect();
        while unfit.pop_if(|last| last.is_empty()).is_some() {}
        let (limits, request) = (request.limits.clone(), request.to_string());
        let pidfd =
            Process::current()?.watch().context("the broker needs Linux 5.3, for pidfds")?;
        let ip = self.with_its_file(asking).own_ip;
        let signatures = self.file.iter().flat_map(HandedFile::signatures).cloned().collect();
        let ask = Ask::Lease { kind, holder, request, limits, unfit, ip, signatures };
        let descriptors: Vec<_> =
            [pidfd.as_fd()].into_iter().chain(self.file.as_ref().map(AsFd::as_fd)).collect();
        Ok(from_value(client::ask(socket, &ask, &descriptors, asking)?)?)
    }
}

fn start(socket: &Path, id: &LeaseId, holder: Option<Holder>, init: Process) -> Result<bool> {
    let Some(pidfd) = init.watch() else { return Ok(false) };
    let ask = Ask::Start { lease: id.clone(), holder };
    Ok(from_value(client::ask(socket, &ask, &[pidfd.as_fd()], &Asking::default())?)?)
}

/// Whether this process can write to `folder`, or make it.
fn can_write(folder: &Path) -> bool {
    let nearest = folder.ancestors().find(|it| it.exists());
    nearest.is_some_and(|it| accessat(CWD, it, Access::WRITE_OK, AtFlags::EACCESS).is_ok())
}
