//! Reads the command line of a running `docker` or Compose, for what it wants of one container.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use allocator_lib::uptime;

use super::docker_flags::{self, COMPOSE, DOCKER, Given};
use crate::oci::docker::Record;

const COMPOSE_FILES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];

/// What a client wants of a container.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Intent {
    /// To stop, kill or remove it.
    End,
    /// To start it. Compose has other work besides.
    Start { by_compose: bool },
    /// To run a container of its image, which may be another one.
    RunImage,
}

/// A client's command.
pub(super) struct Command {
    pid: u32,
    /// When its process began.
    pub(super) began: SystemTime,
    is_compose: bool,
    global: Given,
    verb: String,
    flags: Given,
    /// For `run` only the image or service, since the rest is the container's own command.
    operands: Vec<String>,
}

impl Command {
    /// That of the process `pid`, if it is one of Docker's clients.
    pub(super) fn of(pid: u32) -> Option<Self> {
        let line = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let line = String::from_utf8_lossy(&line);
        Self::parse(pid, began(pid)?, &line.split_terminator('\0').collect::<Vec<_>>())
    }

    fn parse(pid: u32, began: SystemTime, line: &[&str]) -> Option<Self> {
        // The first Compose is a script, and so comes second.
        let is = |name| line.iter().take(2).position(|word| Path::new(word).ends_with(name));
        let (is_compose, mut args) = match (is("docker"), is("docker-compose")) {
            (_, Some(at)) => (true, &line[at + 1..]),
            (Some(0), _) => (false, &line[1..]),
            _ => return None,
        };
        // As a plugin, Compose is given Docker's flags and its own name first.
        let known = if is_compose { &[DOCKER, COMPOSE][..] } else { &[DOCKER] };
        let mut global = Given::default();
        let verb = loop {
            args = global.take(args, known)?;
            let verb = *args.split_off_first()?;
            if verb != if is_compose { "compose" } else { "container" } {
                break verb;
            }
        };
        let known = [docker_flags::of_verb(verb, is_compose)?];
        let (mut flags, mut operands) = (Given::default(), Vec::new());
        while let [operand, rest @ ..] = flags.take(args, &known)? {
            operands.push(operand.to_string());
            args = if verb == "run" { &[] } else { rest };
        }
        Some(Self { pid, began, is_compose, global, verb: verb.into(), flags, operands })
    }

    /// What it wants of the container of `record`.
    pub(super) fn intent(&self, record: &Record) -> Option<Intent> {
        let is_unasked = || self.flags.is_on("-f --force") || self.flags.is_on("-s --stop");
        let intent = match self.verb.as_str() {
            "kill" if !self.flags.value("-s --signal").is_none_or(is_ending_signal) => return None,
            // Compose asks first, and the answer may be no.
            "rm" if self.is_compose && !is_unasked() => return None,
            "rm" | "remove" | "stop" | "kill" | "down" => Intent::End,
            "run" if !self.is_compose => return self.runs(record),
            _ => Intent::Start { by_compose: self.is_compose },
        };
        let is_meant = match self.is_compose {
            true => self.has_service(record) && self.has_project(record).unwrap_or(false),
            false => self.operands.iter().any(|word| names(word, record)),
        };
        is_meant.then_some(intent)
    }

    fn runs(&self, record: &Record) -> Option<Intent> {
        if self.operands != [record.image()] || record.has_run() || self.began > record.created() {
            return None;
        }
        match self.flags.value("--name") {
            Some(name) => (name == record.name()).then_some(Intent::Start { by_compose: false }),
            None => Some(Intent::RunImage),
        }
    }

    fn has_service(&self, record: &Record) -> bool {
        let label = |name| record.label(&format!("com.docker.compose.{name}"));
        let is_named = self.operands.iter().any(|word| Some(word.as_str()) == label("service"));
        let is_one_off = label("oneoff") == Some("True");
        match self.verb.as_str() {
            "run" => is_one_off && is_named,
            "down" | "kill" if is_one_off && !self.flags.is_on("--remove-orphans") => false,
            "down" | "kill" => is_named || self.operands.is_empty(),
            _ => !is_one_off && (is_named || self.operands.is_empty()),
        }
    }

    /// <https://docs.docker.com/compose/how-tos/project-name/>
    fn has_project(&self, record: &Record) -> Option<bool> {
        let project = record.label("com.docker.compose.project")?;
        let environment = fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let environment = String::from_utf8_lossy(&environment);
        let setting = |variable: &str| {
            let mut values = environment.split('\0').filter_map(|it| it.strip_prefix(variable));
            values.next().filter(|value| !value.is_empty())
        };
        let named = self.global.value("-p --project-name").filter(|name| !name.is_empty());
        if let Some(name) = named.or(setting("COMPOSE_PROJECT_NAME=")) {
            return Some(name == project);
        }
        let here = fs::read_link(format!("/proc/{}/cwd", self.pid)).ok()?;
        let given = self.global.value("--project-directory").map(|folder| here.join(folder));
        let file = match self.global.values("-f --file").next().or(setting("COMPOSE_FILE=")) {
            Some(files) => here.join(files.split(':').next()?),
            None => (given.as_ref().unwrap_or(&here).ancestors())
                .flat_map(|folder| COMPOSE_FILES.map(|name| folder.join(name)))
                .find(|file| file.exists())?,
        };
        let folder = given.or(file.parent().map(PathBuf::from))?.canonicalize().ok()?;
        let its_folder = Path::new(record.label("com.docker.compose.project.working_dir")?);
        // One folder can serve several projects, and this command means the one that it names.
        let name = [(folder.join(".env"), "COMPOSE_PROJECT_NAME="), (file, "name:")]
            .iter()
            .find_map(|(file, key)| top_level_value(file, key))
            .or_else(|| Some(folder.file_name()?.to_str()?.to_lowercase()))?;
        let plain = |name: &str| name.replace(|it: char| !it.is_ascii_alphanumeric(), "");
        Some(its_folder.canonicalize().ok()? == folder && plain(&name) == plain(project))
    }
}

/// Whether a signal, as `kill` takes it, is sent to end a container and not to tell it something.
pub fn is_ending_signal(signal: &str) -> bool {
    let signal = signal.to_ascii_uppercase();
    ["INT", "QUIT", "KILL", "TERM", "2", "3", "9", "15"].contains(&signal.trim_start_matches("SIG"))
}

/// As in Docker, the start of an id counts only if it is no other container's name, or fits no other id.
fn names(word: &str, record: &Record) -> bool {
    let fits = |other: Record| {
        other.name() == word || (other.id() != record.id() && other.id().starts_with(word))
    };
    let is_anothers = || Record::all(record.data_root()).any(fits);
    word.trim_start_matches('/') == record.name()
        || (!word.is_empty() && record.id().starts_with(word) && !is_anothers())
}

fn top_level_value(file: &Path, key: &str) -> Option<String> {
    let text = fs::read_to_string(Some(file).filter(|file| file.is_file())?).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.split('#').next()).map(String::from)
}

/// A number in /proc/PID/stat, counted from 1 as in proc_pid_stat(5).
pub(super) fn stat_field(pid: u32, field: usize) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.split(' ').nth(field - 3)?.parse().ok()
}

fn began(pid: u32) -> Option<SystemTime> {
    let ticks = stat_field(pid, 22)?;
    let since_boot = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
    SystemTime::now().checked_sub(uptime().saturating_sub(since_boot))
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    fn intent(line: &str) -> Option<Intent> {
        let labels = json!({
            "com.docker.compose.project": "lab", "com.docker.compose.service": "train",
        });
        let config = json!({ "Image": "cuda", "Labels": labels });
        let record = Record::deserialize(json!({ "ID": "5ab1", "Name": "/job", "Config": config }));
        let line: Vec<_> = line.split(' ').collect();
        Command::parse(std::process::id(), SystemTime::UNIX_EPOCH, &line)?.intent(&record.unwrap())
    }

    #[test]
    fn commands_that_end_the_container_are_told_from_others() {
        for line in [
            "docker rm -f other job",
            "/usr/bin/docker -H unix:///s container stop --time=1 5a",
            "docker kill -sSIGTERM /job",
            "/plugins/docker-compose --context c compose -p lab down -t 5",
            "python3 /usr/bin/docker-compose --project-name=lab stop train",
            "docker-compose -p lab rm -s train",
            "docker-compose -p lab rm -fsv",
        ] {
            assert_eq!(intent(line), Some(Intent::End), "{line}");
        }
        for line in [
            "docker inspect job",
            "docker stop -t 5 other",
            "docker kill --signal HUP job",
            "docker volume rm job",
            "docker exec other docker rm job",
            "docker run --name other cuda rm job",
            "docker-compose -p other down",
            "docker-compose -p lab stop web",
            "docker-compose -p lab rm -s web",
            "docker-compose -p lab rm train",
            "docker-compose -p lab rm --force=false train",
            "docker-compose -p lab --dry-run down",
            "docker-compose -p lab down --dry-run",
            "docker-compose -p lab up --exit-code-from train web",
            "docker rm --link job",
            "echo docker rm job",
        ] {
            assert_eq!(intent(line), None, "{line}");
        }
    }

    #[test]
    fn run_is_known_by_the_name_before_its_image() {
        let start = Some(Intent::Start { by_compose: false });
        assert_eq!(intent("docker run -e A=b --name=job cuda"), start);
        assert_eq!(intent("docker run cuda train --name other"), Some(Intent::RunImage));
    }

    #[test]
    fn only_the_first_operand_is_the_image() {
        for flags in ["-it", "-dp 80:80", "-itv/a:/b --rm", "--init=false -w cuda", "-t=false --"] {
            assert_eq!(intent(&format!("docker run {flags} cuda")), Some(Intent::RunImage));
            assert_eq!(intent(&format!("docker run {flags} ubuntu cuda")), None, "{flags}");
        }
        assert_eq!(intent("docker run --unheard-of ubuntu cuda"), None);
        assert_eq!(intent("docker run --unheard-of cuda ubuntu"), None);
    }

    #[test]
    fn fuzz_docker_command_line() {
        let seeds = [
            "docker -H unix:///s container run -itv/data --name=job --rm=false -- cuda sh -c true",
            "python3 /usr/bin/docker-compose --context c compose -p lab rm -fsv train",
        ];
        devlease_fuzz::seeds(seeds).text(|text| {
            let words = Vec::from_iter(text.split(' '));
            let Some(command) = Command::parse(1, SystemTime::UNIX_EPOCH, &words) else {
                return false;
            };
            assert!(command.operands.iter().all(|operand| words.contains(&&**operand)));
            command.flags.value("-s --signal").is_none_or(|it| !is_ending_signal(it))
        });
    }
}
