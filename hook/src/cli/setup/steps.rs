//! Which engines are registered and how, and what makes each take that up.

use std::os::unix::net::UnixStream;
use std::path::Path;

use allocator_lib::host::tool;
use anyhow::{Context as _, Result, ensure};

use super::container::Test;
use super::eventually;
use crate::cli::doctor::Finding;
use crate::cli::{Context, configure};
use crate::engines::{Dockerd, Engine, Place, Plan, Programs, RECORDS, Registration, Way};

/// The engines that were found, and what is to be done.
#[derive(Default)]
pub(super) struct Survey {
    pub(super) findings: Vec<Finding>,
    pub(super) steps: Vec<Step>,
}

/// One engine's registration.
pub(super) struct Step {
    engine: Engine,
    place: Place,
    way: Way,
    plan: Plan,
}

impl Survey {
    /// It only reads files. With none `named`, it is about all engines that are installed.
    pub(super) fn take(named: &[Engine], context: &Context) -> Result<Self> {
        ensure!(
            !named.contains(&Engine::Runc),
            "runc needs no set-up: run a bundle with devlease-runtime, or see `devlease help configure`"
        );
        let programs = Programs::installed(context.config_path())?;
        let mut survey = Self::default();
        for engine in Engine::OF_THE_HOST {
            let is_named = named.contains(&engine);
            if is_named || (named.is_empty() && engine.is_installed()) {
                let added = survey.add(engine, is_named, &programs);
                survey.findings.extend(added.err().map(|it| Finding::error(engine.name(), it)));
            }
        }
        if survey.findings.is_empty() {
            survey.findings.push(Finding::warning(
                "engine",
                "none is installed, which `devlease run` doesn't mind",
                "For containers, install Docker, Podman, containerd or CRI-O, and run this again",
            ));
        }
        Ok(survey)
    }

    pub(super) fn diff(&self) -> String {
        self.steps.iter().map(|step| step.plan.diff()).collect()
    }

    /// Where and how the operator has registered an engine stays so.
    fn add(&mut self, engine: Engine, is_named: bool, programs: &Programs) -> Result<()> {
        ensure!(engine.is_installed(), "it is not installed in {}", tool::PATH);
        let mut chosen = Vec::new();
        for place in
            Place::all(RECORDS.as_ref())?.into_iter().filter(|it| it.engine == Some(engine))
        {
            chosen.extend(engine.registrations(&place.path)?.first().map(|it| (place, it.way)));
        }
        if chosen.is_empty() && !is_named && serves_docker_alone(engine) {
            let text = "left alone, as it serves Docker. For pods too: devlease setup containerd";
            self.findings.push(Finding::ok(engine.name(), text));
            return Ok(());
        }
        if chosen.is_empty() {
            let place = Place::new(Some(engine), engine.default_path())?;
            let way = match engine.special_default(&place.path)? {
                Some(_) => Way::Wrapper,
                // Its options keep-groups and --cgroups=disabled need crun, under that name.
                None if engine == Engine::Podman => Way::Hooks,
                None => Way::DefaultWrapper,
            };
            chosen.push((place, way));
        }
        for (place, way) in chosen {
            if engine == Engine::Docker {
                Dockerd::find(&place.path)?.iter().try_for_each(Dockerd::check_command_line)?;
            }
            let plan = engine.register(&place.path, way, programs)?;
            let step = Step { engine, place, way, plan };
            self.findings.push(step.intention()?);
            self.steps.push(step);
        }
        Ok(())
    }
}

/// Docker brings a containerd, and ignores the runtimes in its configuration.
fn serves_docker_alone(engine: Engine) -> bool {
    engine == Engine::Containerd && Engine::Docker.is_installed() && tool::find("kubelet").is_none()
}

impl Step {
    fn intention(&self) -> Result<Finding> {
        let Self { engine, place, way, plan } = self;
        let text = format!("{} devlease as {way}", if plan.is_empty() { "has" } else { "gets" });
        Ok(match engine.special_default(&place.path)? {
            Some(runtime) if *way == Way::Wrapper => Finding::warning(
                engine.name(),
                format!("{text}. Its default stays {runtime:?}, so containers must name ours"),
                format!("To change that: {} --as-default", place.command()?),
            ),
            _ => Finding::ok(engine.name(), text),
        })
    }

    /// What the operator should know besides the diff.
    pub(super) fn remarks(&self) -> impl Iterator<Item = String> {
        let engine = self.engine;
        let uptake = match engine {
            Engine::Docker if self.plan.is_empty() => {
                Some("Docker is reloaded if it needs that, which stops no container.".into())
            }
            Engine::Docker => Some("Docker is reloaded, which stops no container.".into()),
            Engine::Containerd | Engine::Crio if !self.plan.is_empty() => {
                Some(format!("{engine} will need a restart, which is left to you."))
            }
            _ => None,
        };
        self.plan.notes.iter().map(move |note| format!("{engine}: {note}")).chain(uptake)
    }

    /// Returns how to test the engine, or else what keeps it from being ready.
    pub(super) fn carry_out(self) -> Result<Test, Finding> {
        let name = self.engine.name();
        self.register_and_reach().map_err(|error| Finding::error(name, error))?
    }

    fn register_and_reach(mut self) -> Result<Result<Test, Finding>> {
        if !self.plan.is_empty() {
            // These have been shown.
            (self.plan.notes, self.plan.restart) = Default::default();
            configure::register(&self.place, &self.plan, false)?;
        }
        let Self { engine, place, way, .. } = self;
        let registration = engine.registrations(&place.path)?.into_iter().next();
        let registration = registration.context("its registration has gone again")?;
        let awaiting = |what: &str, verb: &str| {
            let fix = format!("systemctl {verb} {engine}, and run this again");
            Ok(Err(Finding::warning(engine.name(), what, fix)))
        };
        let undo = format!("{} --remove", place.command()?);
        let Some(socket) = engine.cri_socket(&place.path)? else {
            let dockerd = match engine {
                Engine::Docker => match Dockerd::find(&place.path)? {
                    Some(dockerd) => Some(reloaded(dockerd)?),
                    None => {
                        let what = format!(
                            "it isn't running. If its unit passes --add-runtime or --default-runtime, \
                             move those to daemon.json, or undo this with {undo}"
                        );
                        return awaiting(&what, "start");
                    }
                },
                _ => None,
            };
            return Ok(Ok(Test::by_client(dockerd, way, undo)));
        };
        if UnixStream::connect(&socket).is_err() {
            return awaiting("it isn't running", "start");
        }
        if !has_started_since(&socket, &registration) {
            return awaiting("it takes the change up only at a restart", "restart");
        }
        Ok(Ok(Test::beside_cri(engine, socket, registration, undo)?))
    }
}

fn reloaded(dockerd: Dockerd) -> Result<Dockerd> {
    if !dockerd.is_up_to_date()? {
        dockerd.reload()?;
        ensure!(
            eventually(|| dockerd.is_up_to_date())?,
            "dockerd has not taken up its daemon.json. Mend what `journalctl -u docker` says of \
             the reload, or it may not start again"
        );
    }
    Ok(dockerd)
}

/// An engine's socket is as old as the engine.
fn has_started_since(socket: &Path, registration: &Registration) -> bool {
    let time = |path: &Path| path.metadata().and_then(|it| it.modified()).ok();
    time(socket) >= time(&registration.file)
}
