//! The hooks that let a claim's containers through the fence, and give them the driver.
//!
//! Only the engine sees each container start, and the node need have no other program of devlease's. So
//! the driver leaves a copy of itself there, and names that in each claim's CDI spec.

use std::fs;
use std::path::{Path, PathBuf};

use allocator_lib::{Hook, LeaseId, Process, files};
use anyhow::{Context, Result};
use devlease_config::Config;

use crate::DRIVER;

/// Puts this program where the engine can run it, and returns that path.
pub(crate) fn install(kubelet_dir: &Path) -> Result<PathBuf> {
    let folder = kubelet_dir.join("plugins").join(DRIVER);
    let path = folder.join("devlease-dra");
    files::make_dir(&folder, 0o755)
        .and_then(|()| files::replace(&path, &fs::read("/proc/self/exe")?, 0o755, |_| Ok(())))
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

/// How to call the `program` that [`install`] has left.
pub(crate) fn hook(program: &Path, config: Option<&Path>, lease: &LeaseId) -> Hook {
    let mut hook = Hook::new("createRuntime", program);
    hook.args = vec!["devlease-dra".into(), format!("--admit={lease}")];
    hook.args.extend(config.map(|file| format!("--config={}", file.display())));
    // With no environment, crun would give it the container's, which may name another config.
    hook.env = vec![format!("PATH={}", allocator_lib::host::tool::PATH)];
    hook
}

/// How to have that `program` give each container what depends on its variables and its image.
pub(crate) fn supply_hook(program: &Path, file: &Path) -> Hook {
    let mut hook = Hook::new("createRuntime", program);
    hook.args = vec!["devlease-dra".into(), format!("--supply={}", file.display())];
    hook.env = vec![format!("PATH={}", allocator_lib::host::tool::PATH)];
    hook
}

/// Reads the container's state on stdin.
pub(crate) fn run(config: Option<&Path>, lease: &LeaseId) -> Result<()> {
    let state: serde_json::Value = serde_json::from_reader(std::io::stdin().lock())?;
    let pid = state["pid"].as_u64().context("the container's state has no PID")?;
    let allocator = Config::load_undetected(config)?.allocator()?;
    allocator.admit(lease, Process::with_pid(pid.try_into()?)?)
}
