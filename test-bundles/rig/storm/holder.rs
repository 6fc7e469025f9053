//! A workload's life by each way in, with what is demanded of it on the way.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::thread::{Uid, set_thread_res_uid};
use serde_json::{Value, json};
use test_bundles::PROGRAMS;

use super::call::Victim::{self, Broker, BrokersWorkers, Hook, Program};
use super::call::{Call, End, devlease, installed, is_ready};
use super::{DEADLINE, Worker, saw};
use crate::{FOLDER, cards};

/// How long precreate's lease awaits its container. One whose start is killed keeps its cards so long.
const EXPIRY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    Wrapper,
    Hooks,
    Precreate,
    /// `devlease run`, by root or else through the broker.
    Command(Option<u32>),
}

pub(super) struct Ask {
    pub(super) request: String,
    pub(super) ip: &'static str,
    pub(super) count: u32,
    /// Whether it may be refused, or ended at any time.
    pub(super) may_lose: bool,
}

pub(super) struct Holder {
    way: Way,
    /// The `run` that stays with the workload.
    call: Option<Call>,
    container: Option<Container>,
    input: Option<PipeWriter>,
    output: BufReader<PipeReader>,
    may_lose: bool,
    /// The workload's nodes, if it has begun.
    pub(super) nodes: Option<String>,
}

pub(super) struct Container {
    way: Way,
    id: String,
}

impl Way {
    fn name(self) -> &'static str {
        match self {
            Self::Wrapper => "wrapper",
            Self::Hooks | Self::Precreate => "runtime",
            Self::Command(None) => "root's",
            Self::Command(Some(_)) => "user's",
        }
    }

    fn victims(self) -> &'static [Victim] {
        match self {
            Self::Wrapper => &[Program, Program, Hook],
            Self::Hooks | Self::Precreate => &[Hook],
            Self::Command(None) => &[Program],
            Self::Command(Some(_)) => &[Program, Program, BrokersWorkers, BrokersWorkers, Broker],
        }
    }
}

impl Worker<'_> {
    /// Returns when the workload has begun, or can't any more.
    pub(super) fn begin(&mut self, way: Way, ask: &Ask) -> Holder {
        let ((stdin, input), (output, stdout)) = (pipe(), pipe());
        let (input, output, may_lose) = (Some(input), BufReader::new(output), ask.may_lose);
        let mut it =
            Holder { way, call: None, container: None, input, output, may_lose, nodes: None };
        let began = Instant::now();
        let may_have_expired = || way == Way::Precreate && began.elapsed() >= EXPIRY;
        let is_run = matches!(way, Way::Command(_)) || self.one_in(5);
        let verb = if is_run { "run" } else { "create" };
        let mut command = if let Way::Command(user) = way {
            let mut command = devlease(user, &["run", &ask.request, "--"]);
            command.args(work(&FOLDER, ask));
            command
        } else {
            let Some(bundle) = self.bundle(way, ask) else { return it };
            let container = it.container.insert(Container { way, id: self.new_name() });
            let mut command = self.runtime(way, &[verb, "--bundle"]);
            command.arg(&bundle);
            if !self.one_in(4) {
                command.arg("--pid-file").arg(bundle.join(&container.id));
            }
            command.arg(&container.id);
            command
        };
        command.stdin(stdin).stdout(stdout);
        let mut call = self.call(&format!("{} {verb}", way.name()), command);
        self.strike(&mut call, "", way.victims(), Some(it.output.get_ref().as_fd()));

        let mut patience = DEADLINE;
        if let Some(container) = it.container.as_ref().filter(|_| !is_run) {
            let is_sound = !call.was_hit & is_done(&call.end(), may_lose || may_have_expired());
            // A container that a killed program has left must be as safe to start as any other.
            let start = self.tell(container, "start", &[]);
            if !is_done(&start, may_lose || !is_sound) {
                return it;
            }
            it.may_lose |= !is_sound;
        } else {
            if call.was_hit && it.container.is_some() {
                // A killed runtime may leave a container that never starts.
                (patience, it.may_lose) = (Duration::from_millis(20), true);
            }
            it.call = Some(call);
        }
        it.nodes = it.hear(patience);
        it.may_lose |= it.nodes.is_none() && may_have_expired();
        it
    }

    /// Demands that nobody else can open its nodes, and that it has been left to work.
    pub(super) fn watch(&mut self, holder: &mut Holder) {
        let Some(nodes) = holder.nodes.clone() else { return };
        let open = as_nobody(|| nodes.split_whitespace().find(|node| !cards::is_shut(node)));
        if let Some(container) = &holder.container
            && container.way == Way::Wrapper
            && self.one_in(8)
        {
            is_done(&self.tell(container, "state", &[]), holder.may_lose);
        }
        let _ = holder.input.as_ref().expect("a pipe").write_all(b"\n");
        // Only its answer shows that it was alive all that time.
        if holder.hear(DEADLINE).is_none() {
            assert!(holder.may_lose, "the holder of {nodes} has been ended");
        } else if self.storm.has_fence && !nodes.is_empty() {
            assert_eq!(open, None, "an outsider has opened a held card");
            saw("outsiders kept from held cards");
        }
    }

    /// Ends the workload in one of the ways that engines have, and takes its container away.
    pub(super) fn finish(&mut self, mut holder: Holder) {
        let Holder { way, may_lose, .. } = holder;
        let (container, mut is_left) = (holder.container.take(), true);
        if let Some(mut call) = holder.call.take() {
            holder.input = None;
            if !call.was_hit {
                self.strike(&mut call, " as it ends", way.victims(), None);
            }
            is_left = call.was_hit | !is_done(&call.end(), may_lose);
        } else if let Some(running) = container.as_ref().filter(|_| holder.nodes.is_some()) {
            match self.below(4) {
                // It is still at work when it is deleted.
                0 => return self.delete(running),
                1 => drop(is_done(&self.tell(running, "kill", &["KILL"]), may_lose)),
                _ => holder.input = None,
            }
            while holder.hear(DEADLINE).is_some() {}
            if way == Way::Wrapper && self.one_in(8) {
                self.tell(running, "state", &[]).is_done();
            }
            if self.one_in(4) {
                return self.delete_later(container);
            }
        }
        match &container {
            Some(container) if is_left => self.delete(container),
            Some(container) => self.forget(container),
            None => {}
        }
    }

    /// Deletes the container that was left last time. Whoever wants this one's cards must reclaim them.
    pub(super) fn delete_later(&mut self, container: Option<Container>) {
        if let Some(earlier) = std::mem::replace(&mut self.undeleted, container) {
            self.delete(&earlier);
        }
    }

    fn delete(&mut self, container: &Container) {
        let Container { way, id } = container;
        let kind = format!("{} delete", way.name());
        loop {
            let delete = self.runtime(*way, &["delete", "--force", id]);
            if self.run(&kind, delete, way.victims()).is_done() {
                return self.forget(container);
            }
        }
    }

    fn forget(&self, container: &Container) {
        let _ = fs::remove_file(self.bundle_folder().join(&container.id));
    }

    /// A command that the wrapper only passes on, so that a kill would be the runtime's.
    fn tell(&mut self, Container { way, id }: &Container, verb: &str, more: &[&str]) -> End {
        let mut command = self.runtime(*way, &[verb, id]);
        command.args(more).stdout(Stdio::null());
        self.run(&format!("{} {verb}", way.name()), command, &[])
    }

    fn runtime(&self, way: Way, args: &[&str]) -> Command {
        let mut command = match way {
            Way::Wrapper => installed("devlease-runtime"),
            _ => Command::new(&self.storm.runtime),
        };
        command.arg("--root").arg(self.storm.host.join("root")).args(args);
        command
    }

    fn bundle_folder(&self) -> PathBuf {
        self.storm.host.join(format!("bundle{}", self.index))
    }

    /// Writes the bundle, unless precreate doesn't get that far.
    fn bundle(&mut self, way: Way, ask: &Ask) -> Option<PathBuf> {
        let blank = include_str!("../../bundles/busybox/config.json");
        let mut spec: Value = serde_json::from_str(blank).expect("a spec");
        let bundle = self.bundle_folder();
        spec["root"]["path"] = json!(bundle.join("rootfs"));
        spec["annotations"] = json!({ "devlease.io/request": ask.request });
        spec["process"]["args"] = json!(work("/storm".as_ref(), ask));
        let mount = json!({"destination": "/storm", "source": *FOLDER, "options": ["bind"]});
        spec["mounts"].as_array_mut().expect("mounts").push(mount);
        if way == Way::Hooks {
            let hook = |stage| {
                let path = Path::new(PROGRAMS).join("devlease-hook");
                json!([{"path": path, "args": ["devlease-hook", stage], "env": ["PATH=/bin"]}])
            };
            spec["hooks"] = json!({"prestart": hook("prestart"), "poststop": hook("poststop")});
        }
        let file = bundle.join(if way == Way::Precreate { "given.json" } else { "config.json" });
        fs::create_dir_all(bundle.join("rootfs")).expect("create a bundle");
        fs::write(&file, spec.to_string()).expect("write a spec");
        if way != Way::Precreate {
            return Some(bundle);
        }
        let mut hook = installed("devlease-hook");
        hook.args(["precreate", &format!("--expire-after={EXPIRY:?}")]);
        hook.stdin(File::open(file).expect("the spec"));
        hook.stdout(File::create(bundle.join("config.json")).expect("a spec"));
        is_done(&self.run("hook precreate", hook, &[Program]), ask.may_lose).then_some(bundle)
    }
}

impl Holder {
    /// Whether its workload runs, and will until it is told to end.
    pub(super) fn is_settled(&self) -> bool {
        self.nodes.is_some() && !self.may_lose
    }

    /// Whether a kill may have cut the workload's input, which ends it.
    pub(super) fn was_hit(&self) -> bool {
        self.container.is_some() && self.call.as_ref().is_some_and(|call| call.was_hit)
    }

    /// The workload's next line, unless it has ended.
    fn hear(&mut self, patience: Duration) -> Option<String> {
        let has_news = !self.output.buffer().is_empty()
            || is_ready(&[self.output.get_ref().as_fd()], patience);
        assert!(has_news || patience < DEADLINE, "a workload neither speaks nor ends");
        has_news.then(|| (&mut self.output).lines().next())?.map(|line| line.expect("a line"))
    }
}

/// Like [`End::is_done`], unless the call `may_fail`.
#[track_caller]
fn is_done(end: &End, may_fail: bool) -> bool {
    if may_fail { matches!(end, End::Done) } else { end.is_done() }
}

fn work(rig: &Path, ask: &Ask) -> [String; 4] {
    [rig.join("rig").display().to_string(), "work".into(), ask.ip.into(), ask.count.to_string()]
}

fn pipe() -> (PipeReader, PipeWriter) {
    io::pipe().expect("a pipe")
}

/// To the kernel, each thread has its own user.
fn as_nobody<T>(work: impl FnOnce() -> T) -> T {
    let be = |uid| set_thread_res_uid(uid, uid, Uid::ROOT).expect("change the thread's user");
    be(Uid::from_raw(65534));
    let outcome = work();
    be(Uid::ROOT);
    outcome
}
