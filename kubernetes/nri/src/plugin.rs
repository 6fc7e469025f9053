//! Answers an engine's calls. It drops a plugin that is late, and goes on without it.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allocator_lib::{LeaseId, Owner};
use anyhow::{Result, anyhow, bail, ensure};
use devlease::engines::nri::{INDEX, NAME};
use devlease::leasing::lease;
use devlease::oci::{self, Spec, request};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use prost::Message;

use crate::job::{Job, Outcome, Served};
use crate::leases::Node;
use crate::messages::{
    Container, Created, Pod, Registration, StateChange, Subject, Subscription, Synchronize,
    Synchronized,
};
use crate::ttrpc::{Answer, Call, Connection};
use crate::{background, spec};

/// Both engines' default.
const LIMIT: Duration = Duration::from_secs(2);

/// The events that we want, by their numbers and the names of their own calls.
const EVENTS: [(i32, &str); 6] = [
    (2, "StopPodSandbox"),
    (3, "RemovePodSandbox"),
    (4, "CreateContainer"),
    (6, "StartContainer"),
    (10, "StopContainer"),
    (11, "RemoveContainer"),
];

pub(crate) struct Plugin {
    node: Arc<Node>,
    /// By a pod's id and a container's name. They outlast a connection.
    jobs: HashMap<(String, String), Job>,
    /// The containers that this connection has served, and that have yet to start.
    created: HashMap<String, Option<LeaseId>>,
    /// What a synchronisation in several parts has listed so far.
    listed: Synchronize,
}

/// The time that the engine gives one call.
#[derive(Clone, Copy)]
struct Time {
    began: Instant,
    limit: Duration,
}

impl Time {
    fn after_percent(self, percent: u32) -> Instant {
        self.began + self.limit * percent / 100
    }
}

impl Plugin {
    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self { node, jobs: HashMap::new(), created: HashMap::new(), listed: Synchronize::default() }
    }

    /// Registers on `socket`, and answers until the engine hangs up or the plugin isn't wanted.
    pub(crate) fn serve(&mut self, socket: UnixStream, is_wanted: impl Fn() -> bool) -> Result<()> {
        (self.created, self.listed) = Default::default();
        let mut connection = Connection::new(socket);
        let us = Registration { name: NAME.into(), index: INDEX.into() };
        connection.call("nri.pkg.api.v1alpha1.Runtime", "RegisterPlugin", &us)?;
        let mut has_served = false;
        while let Some(call) = connection.next_call()? {
            if !is_wanted() {
                return connection.answer(&call, Answer::Done(Vec::new()));
            }
            has_served |= !["Configure", "Synchronize"].contains(&call.method.as_str());
            let answer =
                self.answer(&call).unwrap_or_else(|it| Answer::Refused(lease::message(&it)));
            if connection.answer(&call, answer).is_err() {
                break;
            }
        }
        ensure!(has_served, "the engine has hung up");
        Ok(())
    }

    fn answer(&mut self, call: &Call) -> Result<Answer> {
        let time = Time { began: Instant::now(), limit: call.limit.unwrap_or(LIMIT) };
        let payload = &*call.payload;
        match call.method.as_str() {
            "Configure" => {
                let events = EVENTS.iter().map(|(number, _)| 1 << (number - 1)).sum();
                Ok(Answer::Done(Subscription { events }.encode_to_vec()))
            }
            "Synchronize" => {
                self.listed.more = false;
                self.listed.merge(payload)?;
                let more = self.listed.more;
                if !more {
                    self.synchronize(time);
                }
                Ok(Answer::Done(Synchronized { more }.encode_to_vec()))
            }
            "StateChange" => {
                let StateChange { event, pod, container } = StateChange::decode(payload)?;
                let name = EVENTS.iter().find(|(number, _)| *number == event);
                self.event(name.map_or("", |(_, name)| name), &pod, &container, time)
            }
            name if EVENTS.iter().any(|(_, ours)| *ours == name) => {
                let Subject { pod, container } = Subject::decode(payload)?;
                self.event(name, &pod, &container, time)
            }
            "Shutdown" => Ok(Answer::Done(Vec::new())),
            _ => Ok(Answer::Unimplemented),
        }
    }

    fn event(
        &mut self,
        name: &str,
        pod: &Pod,
        container: &Container,
        time: Time,
    ) -> Result<Answer> {
        let spec = spec::of(pod, container);
        match name {
            "CreateContainer" => {
                let Served { adjustment, lease } = self.create(container, spec, time)?;
                self.created.insert(container.id.clone(), lease);
                return Ok(Answer::Done(
                    Created { adjustment: adjustment.map(|it| *it) }.encode_to_vec(),
                ));
            }
            "StartContainer" => {
                self.start(&container.id, spec, time).inspect_err(|_| abort(container))?;
            }
            "StopContainer" | "RemoveContainer" => self.stop(&container.id, &spec, time),
            "StopPodSandbox" | "RemovePodSandbox" => self.jobs.retain(|(id, _), _| *id != pod.id),
            _ => {}
        }
        Ok(Answer::Done(Vec::new()))
    }

    fn create(&mut self, container: &Container, spec: Spec, time: Time) -> Result<Served> {
        // Another copy of the plugin has come first.
        if oci::is_edited(&spec) {
            return Ok(Served::default());
        }
        let key = (container.pod_id.clone(), container.name.clone());
        let (owner, deadline) = (self.node.owner(container, &spec), time.after_percent(80));
        // Only the first try waits, since the engine's other containers wait with it.
        let earlier = self.jobs.remove(&key).filter(|job| job.is_for(&spec));
        let earlier = earlier.map(|mut job| (job.outcome(&spec, time.began, deadline), job));
        let (outcome, job) = match earlier {
            None | Some((Outcome::Lapsed, _)) => {
                let mut job = match Job::start(self.node.clone(), owner.clone(), spec.clone()) {
                    Err(_) if needs_nothing(&spec, &owner) => return Ok(Served::default()),
                    job => job?,
                };
                (job.outcome(&spec, time.after_percent(60), deadline), job)
            }
            Some(earlier) => earlier,
        };
        let state = match outcome {
            Outcome::Served(served) => return Ok(served),
            Outcome::Refused(error) => return Err(error),
            _ if needs_nothing(&spec, &owner) => return Ok(Served::default()),
            Outcome::Failed => bail!("the NRI plugin's thread has failed. See the system's log"),
            Outcome::Lapsed => "the store is slow".into(),
            Outcome::Unfinished(standing) => {
                self.jobs.insert(key, job);
                standing.unwrap_or_else(|| "they are being prepared".into())
            }
        };
        bail!(
            "the container's devices are not ready yet ({state}). \
             Create it again to get them, as the kubelet does by itself"
        )
    }

    /// Keeps a container that was created without us from running without its devices.
    fn start(&mut self, id: &str, spec: Spec, time: Time) -> Result<()> {
        if self.created.remove(id).is_some() || oci::is_edited(&spec) {
            return Ok(());
        }
        let (node, own_id, asks) = (self.node.clone(), id.to_owned(), request::is_made(&spec));
        let check = move || node.ensure_served(&spec, &own_id);
        let late = || asks.then(|| Err(anyhow!("cannot tell in time whether it has its lease")));
        let checked = background::until(time.after_percent(60), check).or_else(late);
        checked.unwrap_or(Ok(())).inspect_err(|error| lease::log_refusal(id, error))
    }

    /// Poststop never runs for a container that hasn't started, and on CRI-O only at its removal.
    fn stop(&mut self, id: &str, spec: &Spec, time: Time) {
        // An engine that undoes a creation shows the spec without our changes.
        let lease = self.created.remove(id).flatten().or_else(|| oci::granted_lease(spec));
        let Some(lease) = lease else { return };
        let (node, id) = (self.node.clone(), id.to_owned());
        background::until(time.after_percent(25), move || {
            if let Err(error) = node.release(&lease, &id) {
                log::warn!("lease {lease} will be reclaimed later: {error:#}");
            }
        });
    }

    /// Catches up with what has happened while the plugin was away.
    fn synchronize(&mut self, time: Time) {
        let Synchronize { pods, containers, .. } = std::mem::take(&mut self.listed);
        let pods: HashMap<_, _> = pods.iter().map(|pod| (&pod.id, pod)).collect();
        self.jobs.retain(|(pod, _), _| pods.contains_key(pod));
        let with_spec = |it: &Container| Some((it.id.clone(), spec::of(pods.get(&it.pod_id)?, it)));
        let mut specs: Vec<_> = containers.iter().filter_map(with_spec).collect();
        let known: HashSet<_> = specs.iter().filter_map(|(_, it)| oci::granted_lease(it)).collect();
        specs.retain(|(_, spec)| request::is_made(spec) && !oci::is_edited(spec));

        // This comes before the answer, after which there are leases that aren't listed.
        let (node, same_node) = (self.node.clone(), self.node.clone());
        let lost = background::until(time.after_percent(50), move || same_node.lost(&known));
        background::start(move || {
            if let Err(error) = lost.unwrap_or(Ok(Vec::new())).and_then(|it| node.reclaim(&it)) {
                log::warn!("any leases of ended containers will be reclaimed later: {error:#}");
            }
            for (id, spec) in specs {
                if let Err(error) = node.ensure_served(&spec, &id) {
                    log::warn!("unserved {id}: {error:#}");
                }
            }
            log::info!("connected to the engine as an NRI plugin");
        });
    }
}

/// Kills the process that awaits a container's start, since CRI-O only logs a plugin's refusal.
fn abort(Container { id, pid, .. }: &Container) {
    let is_its = fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|it| it.contains(id));
    if is_its && let Ok(pid) = i32::try_from(*pid) {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
}

/// Whether the container can start even if the config, the store or a vendor hangs.
fn needs_nothing(spec: &Spec, owner: &Owner) -> bool {
    !request::is_made(spec) && !owner.unconfined && spec.list("/linux/devices").is_empty()
}
