//! Reads as much of runc's and crun's command lines as the wrapper needs, and changes nothing.
//!
//! runc's parser takes one dash or two before any flag. crun's takes short flags joined to each
//! other and to a value, and any unique prefix of a long one.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// The flags of one command: each long name, with its letter if it has one.
struct Flags {
    valued: &'static [(&'static str, u8)],
    /// Only those that could be mistaken for others.
    switches: &'static [(&'static str, u8)],
}

const HELP: (&str, u8) = ("help", b'h');

const GLOBAL: Flags = Flags {
    valued: &[
        ("root", 0),
        ("rootless", 0),
        ("log", 0),
        ("log-format", 0),
        ("log-level", 0),
        ("criu", 0),
        ("cgroup-manager", 0),
    ],
    switches: &[HELP, ("version", b'v'), ("debug", 0), ("systemd-cgroup", 0)],
};

const LAUNCH: Flags = Flags {
    valued: &[
        ("bundle", b'b'),
        ("config", b'f'),
        ("console-socket", 0),
        ("pid-file", 0),
        ("pidfd-socket", 0),
        ("preserve-fds", 0),
        ("image-path", 0),
        ("work-path", 0),
        ("empty-ns", 0),
        ("manage-cgroups-mode", 0),
        ("lsm-profile", 0),
        ("lsm-mount-context", 0),
        ("network-lock", 0),
        ("user-log", 0),
    ],
    switches: &[HELP, ("detach", b'd'), ("keep", 0), ("file-locks", 0)],
};

const EXEC: Flags = Flags {
    valued: &[
        ("process", b'p'),
        ("process-label", 0),
        ("env", b'e'),
        ("user", b'u'),
        ("additional-gids", b'g'),
        ("cap", b'c'),
        ("cwd", 0),
        ("cgroup", 0),
        ("apparmor", 0),
        ("console-socket", 0),
        ("pid-file", 0),
        ("pidfd-socket", 0),
        ("preserve-fds", 0),
    ],
    switches: &[HELP, ("detach", b'd'), ("tty", b't')],
};

const PLAIN: Flags = Flags { valued: &[], switches: &[HELP] };

const OF_ONE_CONTAINER: [&str; 15] = [
    "checkpoint",
    "create",
    "delete",
    "events",
    "exec",
    "kill",
    "mounts",
    "pause",
    "ps",
    "restore",
    "resume",
    "run",
    "start",
    "state",
    "update",
];

/// A flag that was recognised.
#[derive(Debug, Clone, Copy)]
pub(super) struct Flag<'a> {
    name: &'static str,
    pub(super) value: &'a OsStr,
    /// The argument that ends with the value.
    pub(super) index: usize,
    /// Whether it was given by its letter.
    pub(super) is_short: bool,
}

/// A runtime's command line.
#[derive(Debug)]
pub(super) struct CommandLine<'a> {
    pub(super) args: &'a [OsString],
    /// The command, if it is one that concerns a container, and its place among the arguments.
    pub(super) command: Option<(&'a str, usize)>,
    /// The arguments after the command that are neither a known flag nor its value.
    pub(super) operands: Vec<&'a OsStr>,
    flags: Vec<Flag<'a>>,
}

impl<'a> CommandLine<'a> {
    pub(super) fn parse(args: &'a [OsString]) -> Self {
        let mut line = Self { args, command: None, operands: Vec::new(), flags: Vec::new() };
        let (mut flags, mut index, mut after_unknown) = (&GLOBAL, 0, false);
        while let Some(arg) = args.get(index) {
            match (arg.as_bytes(), line.command) {
                (b"--", Some(_)) => {
                    line.operands.extend(args[index + 1..].iter().map(OsString::as_os_str));
                    break;
                }
                ([b'-', _, ..], _) => {
                    let end = line.read_flag(flags, index);
                    after_unknown = end.is_none() && !arg.as_bytes().contains(&b'=');
                    index = end.unwrap_or(index);
                }
                (_, None) => match arg.to_str().filter(|word| OF_ONE_CONTAINER.contains(word)) {
                    Some(word) => (line.command, flags) = (Some((word, index)), flags_of(word)),
                    // It may be the value of another runtime's flag, as in `--platform kvm`.
                    None if std::mem::take(&mut after_unknown) => {}
                    None => break,
                },
                (_, Some((command, _))) => {
                    line.operands.push(arg);
                    // The rest is the program to run, and its own flags.
                    if command == "exec" {
                        break;
                    }
                }
            }
            index += 1;
        }
        if line.is_on("help") || line.is_on("version") {
            line.command = None;
        }
        line
    }

    /// The flag with this long name. The last one counts.
    pub(super) fn flag(&self, name: &str) -> Option<Flag<'a>> {
        self.flags.iter().rfind(|flag| flag.name == name).copied()
    }

    /// A flag's value, unless it is empty.
    pub(super) fn value(&self, name: &str) -> Option<&'a OsStr> {
        self.flag(name).map(|flag| flag.value).filter(|value| !value.is_empty())
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        let off = ["0", "f", "false"];
        self.flag(name)
            .is_some_and(|flag| !off.iter().any(|it| flag.value.eq_ignore_ascii_case(it)))
    }

    /// The container of a command whose flags are all known, such as `create` or `exec`.
    pub(super) fn id(&self) -> Option<&'a OsStr> {
        self.operands.last().copied()
    }

    /// Records the flags in the argument at `index`, and returns the last index that they use.
    fn read_flag(&mut self, flags: &Flags, index: usize) -> Option<usize> {
        let arg = self.args[index].as_bytes();
        let body = arg.strip_prefix(b"--").unwrap_or(&arg[1..]);
        let mut parts = body.splitn(2, |byte| *byte == b'=');
        let (word, joined) = (parts.next()?, parts.next());
        let is_long = arg.starts_with(b"--");
        if let Some(name) = flags.named(word).or_else(|| flags.begun(word).filter(|_| is_long)) {
            return Some(self.record(flags, name, joined, index));
        }
        for (at, letter) in body.iter().enumerate().filter(|_| !is_long) {
            let name = flags.named(&[*letter])?;
            if flags.takes_value(name) {
                let rest = Some(&body[at + 1..]).filter(|rest| !rest.is_empty());
                return Some(self.record(flags, name, rest, index));
            }
            self.record(flags, name, None, index);
        }
        None
    }

    fn record(
        &mut self,
        flags: &Flags,
        name: &'static str,
        joined: Option<&'a [u8]>,
        index: usize,
    ) -> usize {
        let word =
            self.args[index].as_bytes().split(|byte| *byte == b'-').find(|it| !it.is_empty());
        let is_short = word.is_none_or(|word| !word.starts_with(&name.as_bytes()[..2]));
        let (value, index) = match (joined, self.args.get(index + 1)) {
            (None, Some(next)) if flags.takes_value(name) => (next.as_os_str(), index + 1),
            _ => (OsStr::from_bytes(joined.unwrap_or_default()), index),
        };
        self.flags.push(Flag { name, value, index, is_short });
        index
    }
}

impl Flags {
    fn all(&self) -> impl Iterator<Item = &(&'static str, u8)> {
        self.valued.iter().chain(self.switches)
    }

    fn named(&self, word: &[u8]) -> Option<&'static str> {
        self.all().find(|(name, letter)| word == name.as_bytes() || word == [*letter]).map(|f| f.0)
    }

    fn begun(&self, word: &[u8]) -> Option<&'static str> {
        let mut matches = self.all().filter(|(name, _)| name.as_bytes().starts_with(word));
        matches.next().filter(|_| matches.next().is_none()).map(|flag| flag.0)
    }

    fn takes_value(&self, name: &str) -> bool {
        self.valued.iter().any(|flag| flag.0 == name)
    }
}

fn flags_of(command: &str) -> &'static Flags {
    match command {
        "create" | "run" | "restore" => &LAUNCH,
        "exec" => &EXEC,
        _ => &PLAIN,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The command, the id and the value of `flag`.
    fn read(line: &str, flag: &str) -> String {
        let args: Vec<OsString> = line.split(' ').map(OsString::from).collect();
        let line = CommandLine::parse(&args);
        let text = |word: Option<&OsStr>| word.map_or("-".into(), |it| it.display().to_string());
        let command = line.command.map_or("-", |(word, _)| word);
        format!("{command} {} {}", text(line.id()), text(line.value(flag)))
    }

    #[test]
    fn flags_of_other_runtimes_are_passed_over() {
        assert_eq!(
            read("--platform kvm --net=host create --odd 5 -b /b c", "bundle"),
            "create c /b"
        );
        assert_eq!(read("--nvproxy run -db/b c", "bundle"), "run c /b");
    }

    #[test]
    fn words_of_another_command_are_no_command() {
        assert_eq!(read("--root /r help create", "root"), "- - /r");
        assert_eq!(read("--log run list", "log"), "- - run");
        assert_eq!(read("run -h", "bundle"), "- - -");
    }

    #[test]
    fn flags_of_the_program_that_exec_runs_are_its_own() {
        assert_eq!(read("exec -t -eA=b c sh -p x --help", "process"), "exec c -");
        assert_eq!(read("exec -dp/p.json c", "process"), "exec c /p.json");
    }

    #[test]
    fn fuzz_runc_command_line() {
        let seeds = [
            "--root /r --log=/l --platform kvm create -db/b --pid-file /p -- box",
            "--systemd-cgroup exec -tp /process --user=0 box sh -c true",
        ];
        devlease_fuzz::seeds(seeds).bytes(|bytes| {
            let args = Vec::from_iter(
                bytes.split(|byte| *byte == b' ').map(|it| OsStr::from_bytes(it).into()),
            );
            let line = CommandLine::parse(&args);
            // The wrapper replaces a flag's value in the word that it was found in.
            assert!(
                line.flags
                    .iter()
                    .all(|it| args[it.index].as_bytes().ends_with(it.value.as_bytes()))
            );
            line.command
                .inspect(|(word, index)| assert_eq!(args[*index], *word))
                .and(line.id())
                .is_some()
        });
    }
}
