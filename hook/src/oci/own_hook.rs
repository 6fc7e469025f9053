//! The hooks that we add to a spec. The poststop hook is also the undo record: its arguments
//! carry the lease's id, and its environment the changes to take back. Neither an image nor a
//! pod can write there, as they can in annotations.

use std::iter;
use std::path::{Path, PathBuf};

use allocator_lib::host::tool;
use allocator_lib::{Grant, LeaseId, Node, NodeNumber};
use anyhow::{Context, Result, ensure};
use devlease_config::Config;
use oci_spec::runtime::Hook;
use serde_json::{Value, json};

use super::journal::{Change, Journal};
use super::spec::{Spec, arguments, flag_values, is_own, items};

/// The changes are one text, cut into the variables that start with this.
const CHANGE: &str = "DEVLEASE_CHANGE_";

/// The kernel starts no program with a variable of 128 KiB.
const BYTES_PER_VARIABLE: usize = 64 << 10;

/// Nor one with, as a rule, 2 MiB in all its arguments and variables. So a long record takes several hooks.
const VARIABLES_PER_HOOK: usize = 16;

/// Likewise for a list of nodes. Its hook also has a file open for each.
const NODES_PER_HOOK: usize = 512;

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
        nodes.chunks(NODES_PER_HOOK).try_for_each(|some| {
            journal
                .push(CREATE_RUNTIME, self.entry(about_nodes(some.iter().copied(), groups, None)))
        })
    }

    /// The same hooks for a grant, where a spec can't be given `groups`. With their `lease` they also
    /// allow `nodes`, which the spec then needn't have.
    pub fn giving(
        &self,
        nodes: &[Node],
        groups: &[u32],
        lease: Option<&LeaseId>,
    ) -> Vec<allocator_lib::Hook> {
        let hook = |some: &[Node]| {
            let entry = self.entry(about_nodes(some.iter(), groups, lease));
            let mut hook = allocator_lib::Hook::new("createRuntime", entry.path());
            hook.args = entry.args().clone().unwrap_or_default();
            hook
        };
        nodes.chunks(NODES_PER_HOOK).map(hook).collect()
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
        let changes = journal.changes.iter().map(serde_json::to_string);
        let text = changes.collect::<Result<String, _>>()?;
        let (mut rest, hooks) = (text.as_str(), journal.list(self.last_stage)?);
        loop {
            let mut hook = self.entry(words("poststop", lease));
            let pieces = iter::from_fn(|| cut_piece(&mut rest)).take(VARIABLES_PER_HOOK);
            let variables = pieces.enumerate().map(|(at, piece)| format!("{CHANGE}{at}={piece}"));
            hook.env_mut().get_or_insert_default().extend(variables);
            hooks.push(serde_json::to_value(hook)?);
            if rest.is_empty() {
                return Ok(());
            }
        }
    }
}

/// Takes from the start of `text` what fits into a variable.
fn cut_piece<'a>(text: &mut &'a str) -> Option<&'a str> {
    let end = (1..=BYTES_PER_VARIABLE.min(text.len())).rfind(|end| text.is_char_boundary(*end))?;
    let piece;
    (piece, *text) = text.split_at(end);
    Some(piece)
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
    for stage in [POSTSTOP, DISABLED] {
        let Some(hooks) = spec.0.pointer_mut(stage).and_then(Value::as_array_mut) else { continue };
        let record: Vec<_> = hooks.extract_if(.., |hook| is_undo_record(hook)).collect();
        let text: String = record.iter().flat_map(pieces).collect();
        let changes = serde_json::Deserializer::from_str(&text).into_iter().map_while(Result::ok);
        for change in Vec::from_iter(changes).into_iter().rev() {
            Change::undo(change, &mut spec.0);
        }
    }
}

fn last_hooks(spec: &Spec) -> impl Iterator<Item = &Value> {
    spec.list(POSTSTOP).iter().chain(spec.list(DISABLED))
}

/// What a hook has of the record's text.
fn pieces(hook: &Value) -> impl Iterator<Item = &str> {
    let env = items(hook, "/env").iter().filter_map(Value::as_str);
    env.filter_map(|entry| Some(entry.strip_prefix(CHANGE)?.split_once('=')?.1))
}

fn is_undo_record(hook: &Value) -> bool {
    lease_of(hook).is_some() || (is_own(hook) && pieces(hook).next().is_some())
}

fn lease_of(hook: &Value) -> Option<LeaseId> {
    let args = is_own(hook).then(|| arguments(hook))?;
    flag_values(&args, "--lease").first()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use allocator_lib::NodeEdit;

    use super::*;

    #[test]
    fn hooks_for_thousands_of_nodes_can_be_run_and_taken_back() {
        let (program, last_stage) = ("/devlease-hook".into(), POSTSTOP);
        let own = OwnHook { program, config: None, hands_over: false, last_stage };
        let mut node = Node::resolve(&NodeEdit::new("/dev/null")).unwrap();
        node.container = format!("/dev/{}", "€".repeat(150)).into();
        let before = json!({ "hooks": { "poststop": [{ "path": "/bin/true" }] } });
        let (mut spec, lease) = (Spec(before.clone()), LeaseId::random().unwrap());
        let mut journal = Journal::new(&mut spec.0);
        own.copy_nodes(&mut journal, &[&node; 4096], &[]).unwrap();
        own.add_undo_record(journal, Some(&lease)).unwrap();

        let given = own.giving(&vec![node; 4096], &[], Some(&lease));
        let given = Vec::from_iter(given.iter().map(|hook| json!({ "args": hook.args })));
        let count = |hook| flag_values(&arguments(hook), "--node").len();
        assert_eq!(given.iter().map(count).sum::<usize>(), 4096);
        for hook in spec.list(CREATE_RUNTIME).iter().chain(spec.list(POSTSTOP)).chain(&given) {
            let env = items(hook, "/env").iter().filter_map(|it| it.as_str()?.split_once('='));
            Command::new("/bin/true").args(arguments(hook)).envs(env).status().unwrap();
        }
        let nodes = spec.creation_hooks().map(|args| flag_values(&args, "--node").len());
        assert_eq!(nodes.sum::<usize>(), 4096);
        assert_eq!(granted_lease(&spec), Some(lease));
        revert(&mut spec);
        assert!(spec.0 == before);
    }

    #[test]
    fn a_record_with_a_variable_for_each_change_is_taken_back() {
        let mut spec = Spec(json!({
            "process": { "env": ["A=new"] },
            "hooks": { "poststop": [{ "path": "/devlease-hook", "env": [
                r#"DEVLEASE_CHANGE_0={"at":"/process/env","item":true,"old":"A=old","new":"A=new"}"#,
                r#"DEVLEASE_CHANGE_1={"at":"/hooks","new":{}}"#,
                r#"DEVLEASE_CHANGE_2={"at":"/hooks/poststop","new":[]}"#,
            ] }] },
        }));
        revert(&mut spec);
        assert_eq!(spec.0, json!({ "process": { "env": ["A=old"] } }));
    }
}
