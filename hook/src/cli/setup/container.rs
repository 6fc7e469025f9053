//! The test container. Its root is empty, and its program is devlease itself, mounted from the host.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, iter};

use allocator_lib::files;
use allocator_lib::host::tool::Tool;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::eventually;
use super::test_pool::{NAME, TestPool};
use crate::cli::doctor::Finding;
use crate::cli::output::say;
use crate::engines::{Dockerd, Engine, Registration, Way};

const PROGRAM: &str = "/devlease";
const COMMAND: [&str; 3] = [PROGRAM, "setup", "--in-container"];
const OPENED: &str = "opened";
const LIMIT: Duration = Duration::from_secs(120);

/// One engine's test.
pub(super) struct Test {
    name: &'static str,
    starter: Starter,
    /// The command that takes the registration back.
    undo: Option<String>,
}

/// Who starts the container.
enum Starter {
    /// Docker, or without a daemon Podman, which has the same commands.
    Client { dockerd: Option<Dockerd>, names_runtime: bool },
    /// containerd, with the program that its handler names.
    Ctr { socket: PathBuf, runtime: PathBuf },
    /// A wrapper, with no engine.
    Bare { runtime: PathBuf },
}

impl Test {
    pub(super) fn by_client(dockerd: Option<Dockerd>, way: Way, undo: String) -> Self {
        let name = if dockerd.is_some() { Engine::Docker } else { Engine::Podman }.name();
        let starter = Starter::Client { dockerd, names_runtime: way == Way::Wrapper };
        Self { name, starter, undo: Some(undo) }
    }

    /// A pod needs images, so this goes as much of its way as can be gone without any.
    pub(super) fn beside_cri(
        engine: Engine,
        socket: PathBuf,
        registration: Registration,
        undo: String,
    ) -> Result<Self> {
        let starter = match registration.entry {
            Some(runtime) if engine == Engine::Containerd => Starter::Ctr { socket, runtime },
            runtime => Self::bare(runtime)?.starter,
        };
        Ok(Self { name: engine.name(), starter, undo: Some(undo) })
    }

    /// On `runtime`, or else the wrapper beside this program.
    pub(super) fn bare(runtime: Option<PathBuf>) -> Result<Self> {
        let runtime = runtime.unwrap_or(us()?.with_file_name("devlease-runtime"));
        Ok(Self { name: "runtime", starter: Starter::Bare { runtime }, undo: None })
    }

    pub(super) fn run(&self, pool: &TestPool) -> Finding {
        let subject = match self.starter {
            Starter::Client { .. } => "a container",
            Starter::Ctr { .. } => "a container of ctr's",
            Starter::Bare { .. } => "a container of the wrapper's own",
        };
        let undo = self.undo.iter().map(|undo| format!(", or take devlease out: {undo}"));
        match self.lease_and_open(pool) {
            Ok(node) => Finding::ok(
                self.name,
                format!("{subject} leased {node}, opened it and gave it back"),
            ),
            Err(error) => Finding::failure(
                self.name,
                error.context("the test failed"),
                String::from_iter(iter::once("Mend that and run this again".into()).chain(undo)),
            ),
        }
    }

    fn lease_and_open(&self, pool: &TestPool) -> Result<String> {
        pool.allocator.diagnose(pool.allocator.pool(&NAME.parse()?).context("it has no pool")?)?;
        let container = Container::new(pool)?;
        let output = match &self.starter {
            Starter::Client { dockerd, names_runtime } => {
                container.by_client(dockerd.as_ref(), *names_runtime)
            }
            Starter::Ctr { socket, runtime } => container.by_ctr(socket, runtime),
            Starter::Bare { runtime } => container.bare(runtime),
        }?;
        let node = output.lines().find_map(|line| line.strip_prefix(OPENED));
        let node = node.with_context(|| format!("the container said {output:?}"))?;
        ensure!(
            eventually(|| Ok(!pool.is_leased()?))?,
            "the container has ended, but not its lease"
        );
        Ok(node.trim().to_owned())
    }
}

/// What the container's program does.
pub(super) fn open_device() -> Result<()> {
    let node = env::var("DEVLEASE_NODES")
        .context("the container got no lease, so its engine didn't start it through devlease")?;
    let read = File::open(&node).and_then(|mut device| device.read_exact(&mut [0; 512]));
    read.with_context(|| format!("the container has leased {node}, but can't read it"))?;
    say(format_args!("{OPENED} {node}"))
}

/// What a test container consists of, whoever starts it.
struct Container<'a> {
    pool: &'a TestPool,
    root: PathBuf,
    /// From the host, to the container.
    mounts: Vec<(PathBuf, &'static str)>,
}

impl<'a> Container<'a> {
    fn new(pool: &'a TestPool) -> Result<Self> {
        let root = pool.scratch().join("root");
        files::make_dir(&root, 0o755)?;
        // A build of one's own may need the C library.
        let libraries = ["/lib", "/lib64"].map(|folder| (PathBuf::from(folder), folder));
        let libraries = libraries.into_iter().filter(|(folder, _)| folder.exists());
        Ok(Self { pool, root, mounts: iter::once((us()?, PROGRAM)).chain(libraries).collect() })
    }

    /// Docker before 24 has no annotations, so they are for a host that demands them.
    fn request_option(&self) -> String {
        match self.pool.config.env_requests {
            true => format!("--env=DEVLEASE_REQUEST={NAME}"),
            false => format!("--annotation=devlease.io/request={NAME}"),
        }
    }

    fn by_client(&self, dockerd: Option<&Dockerd>, names_runtime: bool) -> Result<String> {
        let client = || dockerd.map_or_else(|| Tool::new("podman"), Dockerd::client);
        let image = format!("localhost/{NAME}");
        let removals = [&["rm", "--force", NAME][..], &["rmi", &image]];
        between_removals(client, &removals, || {
            let empty_tar = [0; 1024];
            run(client().args(["import", "-", &image]).input(empty_tar))?;
            let volume = |(from, to): &(PathBuf, _)| format!("--volume={}:{to}:ro", from.display());
            run(client()
                .args(["run", "--rm", "--name", NAME, "--network=none", "--log-driver=none"])
                .args(names_runtime.then_some("--runtime=devlease"))
                .arg(self.request_option())
                .args(self.mounts.iter().map(volume))
                .arg(&image)
                .args(COMMAND))
        })
    }

    fn by_ctr(&self, socket: &Path, runtime: &Path) -> Result<String> {
        let ctr = || Tool::new("ctr").arg("--address").arg(socket).args(["--namespace", NAME]);
        let removals = [
            &["tasks", "delete", "--force", NAME][..],
            &["containers", "delete", NAME],
            &["namespaces", "remove", NAME],
        ];
        let spec = self.write_spec()?;
        between_removals(ctr, &removals, || {
            run(ctr()
                .args(["run", "--rm", "--fifo-dir"])
                .arg(self.pool.scratch())
                .arg("--runc-root")
                .arg(self.pool.scratch().join("runc"))
                .arg("--runc-binary")
                .arg(runtime)
                .arg("--config")
                .arg(spec)
                .arg(NAME))
        })
    }

    fn bare(&self, runtime: &Path) -> Result<String> {
        let wrapper = || {
            let config = self.pool.config.path.as_deref().unwrap_or("".as_ref());
            let wrapper = Tool::new(runtime).env("DEVLEASE_CONFIG", config);
            wrapper.arg("--root").arg(self.pool.scratch().join("runc"))
        };
        self.write_spec()?;
        between_removals(wrapper, &[&["delete", "--force", NAME]], || {
            run(wrapper().args(["run", "--bundle"]).arg(self.pool.scratch()).arg(NAME))
        })
    }

    /// Makes the scratch folder a bundle, whose container can open only the devices that it is given.
    fn write_spec(&self) -> Result<PathBuf> {
        let bind = |(from, to): &(PathBuf, _)| {
            let options = ["bind", "ro"];
            json!({"destination": to, "type": "bind", "source": from, "options": options})
        };
        let own = [("/proc", "proc"), ("/dev", "tmpfs")]
            .map(|(to, kind)| json!({"destination": to, "type": kind, "source": kind}));
        let spec = json!({
            "ociVersion": "1.0.2",
            "annotations": {"devlease.io/request": NAME},
            "root": {"path": self.root},
            "process": {"args": COMMAND, "cwd": "/", "user": {"uid": 0, "gid": 0}},
            "mounts": Value::from_iter(own.into_iter().chain(self.mounts.iter().map(bind))),
            "linux": {
                "cgroupsPath": format!("/{NAME}"),
                "namespaces": [{"type": "mount"}, {"type": "pid"}],
                "resources": {"devices": [{"allow": false, "access": "rwm"}]},
            },
        });
        let path = self.pool.scratch().join("config.json");
        fs::write(&path, spec.to_string())?;
        Ok(path)
    }
}

/// Removes what an earlier test may have left, does `work`, and removes what that has left. Usually
/// there is nothing, which is an error to most tools.
fn between_removals(
    tool: impl Fn() -> Tool,
    removals: &[&[&str]],
    work: impl FnOnce() -> Result<String>,
) -> Result<String> {
    let remove = || removals.iter().for_each(|args| drop(run(tool().args(*args))));
    remove();
    let outcome = work();
    remove();
    outcome
}

fn run(tool: Tool) -> Result<String> {
    tool.output_within(LIMIT)?.success()
}

fn us() -> Result<PathBuf> {
    env::current_exe().context("cannot tell where devlease is")
}
