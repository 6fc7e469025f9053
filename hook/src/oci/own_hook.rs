//! The hooks that we add to a spec. The poststop hook is also the undo record: its arguments
//! carry the lease's id, and its environment the changes to take back. Neither an image nor a
//! pod can write there, as they can in annotations.

use std::path::{Path, PathBuf};

use allocator_lib::host::tool;
use allocator_lib::{Grant, LeaseId, Node, NodeNumber};
use anyhow::{Context, Result, ensure};
use devlease_config::Config;
use oci_spec::runtime::Hook;
use serde_json::{Value, json};

use super::journal::{Change, Journal};
use super::spec::{Spec, arguments, flag_values, is_own, items};

/// Each change has a variable of its own, since the kernel limits one variable to 128 KiB.
const CHANGE: &str = "DEVLEASE_CHANGE_";

const CREATE_RUNTIME: &str = "/hooks/createRuntime";
const POSTSTOP: &str = "/hooks/poststop";

/// A stage that runtimes don't know, and so ignore.
const DISABLED: &str = "/hooks/devleaseDormant";

/// How to call `devlease-hook` so that it finds the same store as this program.
#[derive(Debug)]
pub struct OwnHook {
    program: PathBuf,
    config: Option<PathBuf>,
    hands_over: bool,
    last_stage: &'static str,
}

impl OwnHook {
    /// The hook beside the running program.
    pub fn new(config: &Config) -> Result<Self> {
        let us = std::env::current_exe().context("cannot tell where devlease is installed")?;
        let program = us.with_file_name("devlease-hook");
        ensure!(program.exists(), "{program:?} is missing. Install it beside {us:?}");
        Ok(Self { program, config: config.path.clone(), hands_over: false, last_stage: POSTSTOP })
    }

    /// For a pending lease, which the hook is to give to the container.
    pub fn handing_over(self) -> Self {
        Self { hands_over: true, ..self }
    }

    /// Keeps the poststop hook from being run, for a caller that sees the container's end itself.
    /// Running it would take as long as all our other work.
    pub fn without_poststop(self) -> Self {
        Self { last_stage: DISABLED, ..self }
    }

    /// An entry for a spec's `hooks`, which runs `devlease-hook` with `words`.
    fn entry(&self, words: impl IntoIterator<Item = String>) -> Hook {
        let config = self.config.iter().map(|file| file.to_string_lossy().into_owned());
        let config = config.flat_map(|file| ["--config".into(), file]);
        let args = ["devlease-hook".into()].into_iter().chain(config).chain(words);
        let mut hook = Hook::default();
        hook.set_path(self.program.to_string_lossy().into_owned().into());
        hook.set_args(Some(args.collect())).set_env(Some(vec![default_path()]));
        hook
    }

    /// Adds the hook that stops any container but the lease's own, such as one from a copy of the
    /// bundle. It comes before the vendors' hooks of its stage, which work on the devices.
    pub(crate) fn add_check(&self, journal: &mut Journal<'_>, grant: &Grant) -> Result<()> {
        let more = match &grant.runtime {
            _ if !self.hands_over => Some("--wrapped".into()),
            runtime => runtime.as_ref().map(|runtime| format!("--runtime={runtime}")),
        };
        journal.push(CREATE_RUNTIME, self.entry(words("prestart", Some(&grant.lease)).chain(more)))
    }

    /// Adds the hook that gives a user namespace its own copies of `nodes`, if there are any.
    pub(crate) fn copy_nodes(
        &self,
        journal: &mut Journal<'_>,
        nodes: &[&Node],
        groups: &[u32],
    ) -> Result<()> {
        if nodes.is_empty() {
            return Ok(());
        }
        journal.push(CREATE_RUNTIME, self.entry(about_nodes(nodes.iter().copied(), groups, None)))
    }

    /// The same hook for a grant, where a spec can't be given `groups`. With their `lease` it also
    /// allows `nodes`, which the spec then needn't have.
    pub fn giving(
        &self,
        nodes: &[Node],
        groups: &[u32],
        lease: Option<&LeaseId>,
    ) -> allocator_lib::Hook {
        let entry = self.entry(about_nodes(nodes.iter(), groups, lease));
        let mut hook = allocator_lib::Hook::new("createRuntime", entry.path());
        hook.args = entry.args().clone().unwrap_or_default();
        hook
    }

    /// Adds the hook that gives what depends on the image. A user who can't enter the container's
    /// namespaces has it started in there.
    pub(crate) fn supply(&self, journal: &mut Journal<'_>, file: &Path) -> Result<()> {
        let words = words("supply", None).chain([file.to_string_lossy().into_owned()]);
        if caps::has_cap(None, caps::CapSet::Effective, caps::Capability::CAP_SYS_ADMIN)? {
            journal.push(CREATE_RUNTIME, self.entry(words))
        } else {
            journal.push("/hooks/createContainer", self.entry(words.chain(["--inside".into()])))
        }
    }

    /// Adds the hook that has the container's cgroup deny `numbers`, if there are any.
    pub(crate) fn hide(&self, journal: &mut Journal<'_>, numbers: &[NodeNumber]) -> Result<()> {
        if numbers.is_empty() {
            return Ok(());
        }
        let numbers = numbers.iter().map(|number| json!(number).to_string());
        journal.push(CREATE_RUNTIME, self.entry(words("hide", None).chain(numbers)))
    }

    /// Adds the poststop hook, with all that `journal` has changed.
    pub(crate) fn add_undo_record(
        &self,
        mut journal: Journal<'_>,
        lease: Option<&LeaseId>,
    ) -> Result<()> {
        journal.list(self.last_stage)?;
        let mut hook = self.entry(words("poststop", lease));
        let env = hook.env_mut().get_or_insert_default();
        for (index, change) in journal.changes.iter().enumerate() {
            env.push(format!("{CHANGE}{index}={}", serde_json::to_string(change)?));
        }
        journal.list(self.last_stage)?.push(serde_json::to_value(hook)?);
        Ok(())
    }
}

/// `VERB [--lease ID]`.
fn words<'a>(verb: &'a str, lease: Option<&'a LeaseId>) -> impl Iterator<Item = String> {
    let lease = lease.into_iter().flat_map(|it| ["--lease", it.as_str()]);
    [verb].into_iter().chain(lease).map(String::from)
}

fn about_nodes<'a>(
    nodes: impl Iterator<Item = &'a Node>,
    groups: &[u32],
    lease: Option<&LeaseId>,
) -> Vec<String> {
    let nodes = nodes.map(|node| format!("--node={}", json!(node)));
    let groups = groups.iter().map(|gid| format!("--group={gid}"));
    words("nodes", lease).chain(nodes).chain(groups).collect()
}

/// A hook without an environment of its own inherits the runtime's or, on crun, the container's.
pub(crate) fn default_path() -> String {
    format!("PATH={}", tool::PATH)
}

/// The lease whose grant is written into `spec`. Only the store can say whether it still holds.
pub fn granted_lease(spec: &Spec) -> Option<LeaseId> {
    last_hooks(spec).find_map(lease_of)
}

/// Whether `spec` has changes of ours, which the guards also make without a lease.
pub fn is_edited(spec: &Spec) -> bool {
    last_hooks(spec).any(is_undo_record)
}

/// Takes our earlier changes out of `spec`.
pub fn revert(spec: &mut Spec) {
    while let Some(hook) =
        [POSTSTOP, DISABLED].iter().find_map(|stage| take_undo_record(spec, stage))
    {
        let env = hook["env"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let texts = env.filter_map(|entry| entry.strip_prefix(CHANGE)?.split_once('='));
        for change in texts.rev().filter_map(|(_, text)| serde_json::from_str(text).ok()) {
            Change::undo(change, &mut spec.0);
        }
    }
}

fn last_hooks(spec: &Spec) -> impl Iterator<Item = &Value> {
    spec.list(POSTSTOP).iter().chain(spec.list(DISABLED))
}

fn take_undo_record(spec: &mut Spec, stage: &str) -> Option<Value> {
    let hooks = spec.0.pointer_mut(stage)?.as_array_mut()?;
    Some(hooks.remove(hooks.iter().rposition(is_undo_record)?))
}

fn is_undo_record(hook: &Value) -> bool {
    let is_change = |entry: &Value| entry.as_str().is_some_and(|entry| entry.starts_with(CHANGE));
    lease_of(hook).is_some() || (is_own(hook) && items(hook, "/env").iter().any(is_change))
}

fn lease_of(hook: &Value) -> Option<LeaseId> {
    let args = is_own(hook).then(|| arguments(hook))?;
    flag_values(&args, "--lease").first()?.parse().ok()
}
