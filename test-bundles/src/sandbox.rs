//! A host's private mount, network and cgroup namespaces, and the processes that keep and clear them.

use std::ffi::OsStr;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::Cgroups;
use crate::namespaces::{self, CGROUPS, UNIFIED};

/// Joins the cgroup `$0`, and becomes the program in the arguments.
const JOIN: &str = r#"echo 0 >"$0/cgroup.procs" && exec "$@""#;

/// Cargo sets it, and every program would search its folders for every library.
const CARGO_LIBRARIES: &str = "LD_LIBRARY_PATH";

#[derive(Debug)]
pub(crate) struct Sandbox {
    /// Runs `sandbox.sh`, outside the namespaces.
    keeper: Child,
    /// A process inside the namespaces.
    holder: Child,
    cgroups: Cgroups,
    /// The machine's folder for what the host sees as the root of cgroup v2, if it has that.
    pub(crate) subtree: Option<PathBuf>,
}

impl Sandbox {
    /// Takes over `dir` and `nodes`, and every cgroup whose name begins with `dir`'s.
    pub(crate) fn new(dir: &Path, nodes: &Path, cgroups: Cgroups) -> Self {
        let mut keeper = background("bash")
            .args(["-c", include_str!("sandbox.sh"), "sandbox"])
            .args([dir, nodes])
            .args(namespaces::private_folders())
            .stdin(Stdio::piped())
            .spawn()
            .expect("run bash");
        let subtree = (cgroups != Cgroups::V1).then(|| make_subtree(dir));
        let mut holder = holder(cgroups);
        // So it ends with the keeper at the latest.
        holder.stdin(keeper.stdout.take().expect("a pipe"));
        let holder = namespaces::in_new(cgroups, subtree.as_deref(), || holder.spawn());
        let mut holder = holder.expect("run sh");
        writeln!(keeper.stdin.as_ref().expect("a pipe"), "{}", holder.id()).expect("a keeper");
        holder.stdout.take().expect("a pipe").read_exact(&mut [0]).expect("the sandbox to start");
        Self { keeper, holder, cgroups, subtree }
    }

    /// `nsenter` execs `program`, so its process id, descriptors and exit status are the child's.
    pub(crate) fn command(&self, program: &OsStr, folder: &Path) -> Command {
        let mut command = Command::new("/usr/bin/env");
        // Under nohup or in the background, the tests inherit signals that are ignored.
        command.arg("--default-signal").env_remove(CARGO_LIBRARIES);
        if let Some(subtree) = &self.subtree {
            command.args(["/bin/sh", "-c", JOIN]).arg(subtree.join("session"));
        }
        command
            .arg("/usr/bin/nsenter")
            .args((self.cgroups == Cgroups::V2).then_some("--cgroup"))
            .args(["--mount", "--net", "--target", &self.holder.id().to_string()])
            .arg(format!("--wdns={}", folder.display()))
            .arg(program);
        command
    }

    pub(crate) fn root(&self) -> PathBuf {
        format!("/proc/{}/root", self.holder.id()).into()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // `wait` first closes the keeper's standard input, which is its cue.
        drop(self.keeper.wait());
        drop(self.holder.wait());
    }
}

/// The fence is attached to the root of cgroup v2, so no host sees the machine's. One that has v2 gets
/// a subtree as its root, and its programs start in a cgroup below that, as a login's do.
fn make_subtree(dir: &Path) -> PathBuf {
    let root = if Path::new(CGROUPS).join("cgroup.procs").exists() { CGROUPS } else { UNIFIED };
    let subtree = Path::new(root).join(dir.file_name().expect("a name"));
    fs::create_dir_all(subtree.join("session")).expect("create a cgroup");
    subtree
}

/// Finishes the namespaces, answers the keeper's line with one, and stays in them until its input closes.
fn holder(cgroups: Cgroups) -> Command {
    let mut command = background("sh");
    if cgroups == Cgroups::V2 {
        // The root of a new cgroup namespace is the cgroup that its maker is in.
        command.args(["-c", JOIN, CGROUPS, "unshare", "--cgroup", "sh"]);
        command.args(["-c", JOIN, &format!("{CGROUPS}/session"), "sh"]);
    }
    command.args(["-c", "busybox ip link set lo up && read -r _ && echo && read -r _"]);
    command
}

fn background(program: &str) -> Command {
    let mut command = Command::new(program);
    // Ctrl-C must end the test alone, so that the keeper still cleans up.
    command.process_group(0).env_remove(CARGO_LIBRARIES).env("LC_ALL", "C").stdout(Stdio::piped());
    command
}

#[cfg(test)]
mod tests {
    use std::fs;

    use crate::{Host, Run, Runtime, wait_until};

    #[test]
    fn loop_devices_on_private_folders_end_with_their_host_and_no_other() {
        let hosts = [Host::on(Runtime::fenced()), Host::new()];
        let [ours, theirs] = hosts.each_ref().map(|host| {
            ["/run", "/var/lib"].map(|folder| {
                let image = format!("{}.img", host.name());
                let attach = r#"truncate -s 4K "$0" && losetup --find --show "$0" && rm "$0""#;
                let node = host.shell(attach).arg(format!("{folder}/{image}")).ok();
                (node.replace("/dev", "/sys/block") + "/loop/backing_file", image)
            })
        });
        let is_attached = |(file, image): &(String, String)| {
            fs::read_to_string(file).is_ok_and(|path| path.contains(image))
        };
        let [first, _second] = hosts;
        drop(first);
        wait_until("its loop devices are detached", || !ours.iter().any(is_attached));
        assert!(theirs.iter().all(is_attached));
    }
}
